"""The caches' base class, with their stored format (see docs/streaming.md) and their notebook picture."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from rtcwm_jax.checks import is_traced
from rtcwm_jax.streaming.timeline import TimelineRow, timeline_html

VERSION = 1
_COUNTS = {"frames", "chunk", "proxy_chunk"}  # These leaves count what was pushed.


class Cache(abc.ABC):
    """A pytree that `flax.serialization` stores as its kind, its sizes and its leaves by name."""

    _LEAF_NAMES: tuple[str, ...]  # These are in the order of the pytree's leaves.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _register(cls)
        return super().__new__(cls)

    @abc.abstractmethod
    def _sizes(self) -> dict[str, int | str]:
        """Returns the static sizes that a stored cache must share with its target, besides shapes."""

    @abc.abstractmethod
    def _timeline(self) -> list[TimelineRow]:
        """Returns the rows of the picture of this cache, which must be concrete."""

    def _timeline_html(self, unit: str) -> str | None:
        if is_traced(self) or not all(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(self)):
            return None
        return timeline_html(self._timeline(), unit, repr(self))


def _to_state(cache: Cache) -> dict[str, Any]:
    arrays = dict(zip(cache._LEAF_NAMES, jax.tree.leaves(cache), strict=True))
    return {"version": VERSION, "kind": type(cache).__name__, "sizes": cache._sizes(), "arrays": arrays}


def _types(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{np.result_type(x.dtype)}{list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
        for name, x in arrays.items()
    }


def _sharding_of_leaf(like: Any) -> Any:
    """Returns the sharding of a target's leaf, concrete or abstract, or None if JAX is free to choose."""
    sharding = (
        getattr(like, "sharding", None) if not is_traced(like) and getattr(like, "committed", True) else None
    )
    if sharding is not None and isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else sharding.spec
    return sharding


def _from_state(target: Cache, state: Any) -> Cache:
    own = _to_state(target)
    kind = own["kind"]
    if not isinstance(state, Mapping) or "version" not in state:
        came = f"the keys {list(state)[:5]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"a stored {kind} must have the keys {list(own)}, got {came}")
    if not np.array_equal(state["version"], VERSION):
        raise ValueError(
            f"the stored cache has version {state['version']!r}, and this release reads {VERSION}"
        )
    if state.get("kind") != kind or state.keys() != own.keys():
        raise ValueError(
            f"the target is a {kind}, but what is stored is a {state.get('kind')}: {list(state)}"
        )
    for part in ("sizes", "arrays"):
        if not isinstance(state[part], Mapping):
            raise ValueError(
                f"the stored {kind} is damaged: its {part} must be a dict, got {type(state[part]).__name__}"
            )
    stored, wanted = ({**x["sizes"], **_types(x["arrays"])} for x in (state, own))
    if differing := [
        name for name in wanted | stored if not np.array_equal(stored.get(name, ()), wanted.get(name, ()))
    ]:
        theirs, ours = (", ".join(f"{name}={x.get(name)}" for name in differing) for x in (stored, wanted))
        raise ValueError(f"the stored {kind} has other sizes than the target: {theirs}, against {ours}")
    for name in _COUNTS & own["arrays"].keys():
        if isinstance(count := state["arrays"][name], np.ndarray) and (count < 0).any():
            raise ValueError(f"the stored {kind} is damaged: {name} must not be negative, got {count}")
    leaves = (
        jax.device_put(state["arrays"][name], _sharding_of_leaf(like)) for name, like in own["arrays"].items()
    )
    return jax.tree.unflatten(jax.tree.structure(target), leaves)


@functools.cache
def _register(kind: type[Cache]) -> None:
    from flax import serialization  # Flax is slow to import, so this waits for the first cache.

    serialization.register_serialization_state(kind, _to_state, _from_state, override=True)
