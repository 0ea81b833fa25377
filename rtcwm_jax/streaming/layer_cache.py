"""What both caches share: storing keys and values as they come or in 8 bits, and attending over them.

Each has rings, and one pair of arrays that is pinned: the sink, or the static rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
from jax import lax
from jaxtyping import Array

from pallas_kernels.operands import Keys, Queries
from rtcwm_jax.backends import eight_bit
from rtcwm_jax.backends.eight_bit import Calibration, EightBit, Stored
from rtcwm_jax.core.arguments import check_call
from rtcwm_jax.core.attention import attend_segments
from rtcwm_jax.sharding.placement import sharded_like
from rtcwm_jax.streaming.base import Cache
from rtcwm_jax.streaming.budget import Budget, KeyArray, QueryRuns, checked_budget, within_budget
from rtcwm_jax.streaming.calibration import calibrate
from rtcwm_jax.streaming.ring import check_pair


class LayerCache(Cache):
    _PINNED: ClassVar[tuple[str, str]]  # These fields hold the pinned keys and values.
    _calibration: Calibration | None = None

    @property
    def _pinned(self) -> tuple[Stored, Stored]:
        return getattr(self, self._PINNED[0]), getattr(self, self._PINNED[1])

    def _with(self, pinned: Sequence[Stored] = (), **fields: Any) -> Self:
        return dataclasses.replace(self, **dict(zip(self._PINNED, pinned, strict=False)), **fields)  # type: ignore[type-var]

    def _check_pair(self, k: Keys, v: Keys) -> None:
        check_pair(k, v, self._pinned)

    def _placed(self, x: Keys) -> Keys:
        return sharded_like(x, jax.tree.leaves(self._pinned)[0])

    def _calibrated(self, where: Any, k: Keys, v: Keys, **rows: Any) -> Self:
        """Returns the cache with the samples in `where`, which must hold nothing, calibrated for k and v."""
        return self

    def _stored(self, k: Keys, v: Keys) -> tuple[Stored, Stored]:
        return k, v

    def _with_pinned_keys(self, k: Keys) -> Self:
        return self._with([k])

    def _read_after(self, x: Array) -> tuple[Array, Self]:
        """Returns both, tied so that the pinned arrays are widened only once `x` exists."""
        return x, self

    def _attend(
        self,
        q: Queries,
        arrays: Sequence[KeyArray],
        budget: Budget,
        options: dict[str, Any],
        q_runs: QueryRuns = None,
    ) -> Any:
        """The last array has the step's own keys."""
        if (budget := checked_budget(budget)) is not None and 0 not in q.shape[:2]:
            flags = {"is_causal": options.get("is_causal", False), "return_lse": False, "reproducible": False}
            call = check_call(q, (arrays[-1][:3],), None, **flags)
            arrays = [*arrays[:-1], arrays[-1]._replace(mask=call.segments[0].mask)]
            q, arrays = within_budget(q, arrays, self._calibration, budget, q_runs, call.options.is_causal)
        return attend_segments(q, tuple(array[:3] for array in arrays), self._calibration, **options)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedCache(LayerCache):
    """A subclass of this and of a cache holds `EightBit`s, and makes its pinned fields `widened`."""

    _pinned_k: EightBit
    _pinned_v: EightBit
    _calibration: Calibration

    _PINNED = ("_pinned_k", "_pinned_v")

    def _calibrated(self, where: Any, k: Keys, v: Keys, **rows: Any) -> Self:
        if 0 in k.shape:
            return self
        return self._with(_calibration=calibrate(self._calibration, where, k, v, **rows))

    def _stored(self, k: Keys, v: Keys) -> tuple[Stored, Stored]:
        return eight_bit.quantize(self._placed(k), self._placed(v), self._calibration)

    def _with_pinned_keys(self, k: Keys) -> Self:
        return self._with([eight_bit.quantize_keys(self._placed(k), self._calibration)])

    def _read_after(self, x: Array) -> tuple[Array, Self]:
        # XLA would otherwise widen those of all layers at the start, and hold them together.
        x, pinned = lax.optimization_barrier((x, eight_bit.refuse_gradient(self._pinned)))
        return x, self._with(lax.stop_gradient(pinned))

    def _sizes(self) -> dict[str, int | str]:
        return super()._sizes() | {"dtype": self._pinned_k.dtype_name}  # type: ignore[safe-super]


def widened(index: int) -> Any:
    """Returns the property that gives a `QuantizedCache`'s pinned keys, for index 0, or values."""
    return property(
        lambda cache: eight_bit.widen(*eight_bit.refuse_gradient((cache._pinned[index], cache._calibration)))
    )


def leaf_names(*fields: str) -> tuple[str, ...]:
    """Names the leaves of a `QuantizedCache`, in which keys and values have scales."""
    names = ((name, f"{name}_scales") if name.split("_")[-1] in ("k", "v") else (name,) for name in fields)
    return *sum(names, ()), "center", "spread", "level"
