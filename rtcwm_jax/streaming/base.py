"""The caches' base class, with their stored format (see docs/streaming.md) and their notebook picture."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from rtcwm_jax.checks import is_traced
from rtcwm_jax.streaming.checksum import checksum
from rtcwm_jax.streaming.timeline import TimelineRow, timeline_html

VERSION = 2
# These are the keys of each version. Version 1 also holds its text as strings, and keeps empty arrays.
_KEYS = {1: ("version", "kind", "sizes", "arrays"), 2: ("version", "kind", "sizes", "arrays", "checksums")}
_COUNTS = {"frames", "chunk", "proxy_chunk"}  # These leaves count what was pushed.


class Cache(abc.ABC):
    """A pytree that `flax.serialization` stores as its kind, its sizes, and its leaves with checksums."""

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


def _leaves(cache: Cache) -> dict[str, Any]:
    return dict(zip(cache._LEAF_NAMES, jax.tree.leaves(cache), strict=True))


def _not_empty(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if 0 not in getattr(x, "shape", ())}


def _encoded(value: int | str) -> int | np.ndarray:
    return np.array(list(value.encode()), np.uint8) if isinstance(value, str) else value


def _decoded(value: Any) -> Any:
    is_text = getattr(value, "dtype", None) == np.uint8
    return np.asarray(value).tobytes().decode(errors="replace") if is_text else value


def _to_state(cache: Cache) -> dict[str, Any]:
    """Returns a dict with no string and no empty array among its values, since Orbax stores neither."""
    arrays = _not_empty(_leaves(cache))
    return {
        "version": VERSION,
        "kind": _encoded(type(cache).__name__),
        "sizes": {name: _encoded(size) for name, size in cache._sizes().items()},
        "arrays": arrays,
        # An abstract cache has nothing to sum. Its dict is only a target to restore into.
        "checksums": {
            name: checksum(x) if isinstance(x, jax.Array | np.ndarray) else np.zeros((), np.uint32)
            for name, x in arrays.items()
        },
    }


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


def _check_layout(kind: str, state: Any) -> None:
    """Raises unless `state` has the keys of a stored `kind`, in a version that this release reads."""
    if not isinstance(state, Mapping) or "version" not in state:
        came = f"the keys {list(state)[:5]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"a stored {kind} must have the keys {list(_KEYS[VERSION])}, got {came}")
    keys = next((keys for version, keys in _KEYS.items() if np.array_equal(state["version"], version)), None)
    if keys is None:
        raise ValueError(
            f"the stored cache has version {state['version']!r}, and this release reads 1 to {VERSION}"
        )
    if state.keys() != set(keys):
        raise ValueError(f"the stored {kind} is damaged: it must have the keys {keys}, got {list(state)}")
    if not np.array_equal(stored_kind := _decoded(state["kind"]), kind):
        raise ValueError(f"the target is a {kind}, but what is stored is a {stored_kind}")
    for part in keys[2:]:
        if not isinstance(state[part], Mapping):
            raise ValueError(
                f"the stored {kind} is damaged: its {part} must be a dict, got {type(state[part]).__name__}"
            )


def _check_sizes(target: Cache, state: Mapping[str, Any]) -> None:
    sizes = {name: _decoded(size) for name, size in state["sizes"].items()}
    stored = sizes | _types(_not_empty(state["arrays"]))
    wanted = target._sizes() | _types(_not_empty(_leaves(target)))
    if differing := [
        name for name in wanted | stored if not np.array_equal(stored.get(name, ()), wanted.get(name, ()))
    ]:
        theirs, ours = (", ".join(f"{name}={x.get(name)}" for name in differing) for x in (stored, wanted))
        raise ValueError(
            f"the stored {type(target).__name__} has other sizes than the target: {theirs}, against {ours}"
        )


def _check_values(kind: str, arrays: Mapping[str, jax.Array], checksums: Mapping[str, Any] | None) -> None:
    for name, x in arrays.items():
        if name in _COUNTS and (x < 0).any():
            raise ValueError(f"the stored {kind} is damaged: {name} must not be negative, got {x}")
        if checksums is not None and not np.array_equal(checksum(x), checksums.get(name, ())):
            raise ValueError(f"the stored {kind} is damaged: {name} does not match its checksum")


def _from_state(target: Cache, state: Any) -> Cache:
    kind = type(target).__name__
    _check_layout(kind, state)
    _check_sizes(target, state)
    leaves = {
        name: jax.device_put(
            np.zeros(like.shape, like.dtype) if 0 in like.shape else state["arrays"][name],
            _sharding_of_leaf(like),
        )
        for name, like in _leaves(target).items()
    }
    if not is_traced(leaves):
        _check_values(kind, _not_empty(leaves), state.get("checksums"))
    return jax.tree.unflatten(jax.tree.structure(target), leaves.values())


@functools.cache
def _register(kind: type[Cache]) -> None:
    from flax import serialization  # Flax is slow to import, so this waits for the first cache.

    serialization.register_serialization_state(kind, _to_state, _from_state, override=True)
