"""The ring buffer in which both caches keep their keys and values, and which attention reads in place."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import Keys
from rtcwm_jax import checks
from rtcwm_jax.backends.eight_bit import Stored, blank
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.sharding.placement import sharded_like
from rtcwm_jax.streaming.budget import KeyArray, Timing

Count = Int32[Array, " *batch"]  # There is one count for all samples, or one for each.
Samples = Bool[Array, " *batch"]

_ROWS_OF_EACH_SAMPLE = lax.ScatterDimensionNumbers(
    update_window_dims=(2, 3, 4),
    inserted_window_dims=(),
    scatter_dims_to_operand_dims=(1,),
    operand_batching_dims=(0,),
    scatter_indices_batching_dims=(0,),
)


def check_pair(k: Keys, v: Keys, like: tuple[Stored, Stored], names: tuple[str, str] = ("k", "v")) -> None:
    """Raises unless k and v have equal rows, and the dtype, batch, heads and head dims of `like`."""
    for name, x, held in zip(names, (k, v), like, strict=True):
        checks.check_array(name, x)
        if jax.dtypes.canonicalize_dtype(x.dtype) != jax.dtypes.canonicalize_dtype(like[0].dtype):
            raise TypeError(f"{name} must have the cache's dtype {like[0].dtype}, got {x.dtype}")
        (batch, _, heads, _), dim = like[0].shape, held.shape[3]
        if (x.shape[0], *x.shape[2:]) != (batch, heads, dim):
            raise ValueError(f"{name} must be [{batch}, rows, {heads}, {dim}] like the cache, got {x.shape}")
    if v.shape[1] != k.shape[1]:
        raise ValueError(f"{names[1]} must have {names[0]}'s shape {k.shape}, got {v.shape}")


def blank_rows(like: Stored, rows: int) -> Stored:
    """Returns unwritten rows. Repeating one row keeps the sharding of `like`, which `jnp.zeros` would not."""
    rows = checks.static_int("the rows of a cache", rows)
    return jax.tree.map(lambda x, fill: jnp.full_like(x[:, :1], fill).repeat(rows, axis=1), like, blank(like))


@functools.partial(jax.jit, static_argnames=("unit_rows", "wraps"))
def write(
    held: Stored, new: Stored, first: Count, where: Samples | None, *, unit_rows: int, wraps: bool
) -> Stored:
    """Writes each sample's units from its place `first` on. Past the end they wrap round or are dropped.

    Samples that are not in `where` keep what they hold.
    """
    batch, rows = new.shape[:2]
    places, units = held.shape[1] // unit_rows, rows // unit_rows
    if not (written := min(units, places)):
        return held
    skipped = units - written if wraps else 0
    is_one_slice = wraps and where is None and written == 1 and jnp.size(first) == 1
    # Reducing `first` before adding to it keeps the sum from overflowing.
    first = jnp.reshape(first % places if wraps else jnp.minimum(first, places), (-1, 1))
    place = first + np.arange(skipped, skipped + written, dtype=np.int32)[None]
    place = place % places if wraps else place
    if where is not None:  # Aiming past the end leaves the write in place, as a select of the array may not.
        place = jnp.where(where[:, None], place, np.arange(places, places + written, dtype=np.int32)[None])
    starts = jnp.broadcast_to(place, (batch, written)) * unit_rows

    def scatter(held: Array, new: Array) -> Array:
        new = sharded_like(new, held)[:, skipped * unit_rows : (skipped + written) * unit_rows]
        # For a scatter of one slice, XLA first copies what is there, and may keep that long.
        if is_one_slice:
            return lax.dynamic_update_slice_in_dim(
                held, new, place[0, 0] * unit_rows, 1, allow_negative_indices=False
            )
        updates = new.reshape(batch, written, unit_rows, *new.shape[2:])
        return lax.scatter(
            held, starts[..., None], updates, _ROWS_OF_EACH_SAMPLE, unique_indices=True, mode="drop"
        )

    return jax.tree.map(scatter, held, new)


def erase(held: Any, where: Bool[AnyArray, "*batch #rows 1 1"]) -> Any:
    """Returns keys, values or a calibration as if nothing had been written in `where`."""
    return jax.tree.map(lambda x, fill: jnp.where(where, np.array(fill, x.dtype), x), held, blank(held))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """A ring buffer of a stream's newest units, which are its chunks or its frames.

    Unit u is in place u % places, so the places not yet written are always the arrays' tail.
    """

    k: Stored
    v: Stored
    pushed: Count
    places: int = dataclasses.field(metadata={"static": True})
    unit_rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, like: tuple[Stored, Stored], pushed: Count, places: int, unit_rows: int) -> "Ring":
        k, v = (blank_rows(x, places * unit_rows) for x in like)
        return cls(k, v, pushed, places, unit_rows)

    def seen_through(self, mask: Mask, unit_frames: int = 1) -> KeyArray:
        first_frame, first_place = (self.pushed - self.places) * unit_frames, self.pushed % self.places
        timing = Timing(self.places * unit_frames, first_frame, first_place * self.unit_rows)
        return KeyArray(self.k, self.v, mask, timing)

    def count_units(self, k: Keys, unit: str) -> int:
        units, leftover = divmod(k.shape[1], self.unit_rows)
        if leftover:
            raise ValueError(f"k and v must be whole {unit}s of {self.unit_rows} rows, got {k.shape[1]} rows")
        return units

    def push(self, k: Stored, v: Stored, unit: str, where: Samples | None = None) -> "Ring":
        """Appends whole units. `unit` is what an error calls them: "chunk" or "frame"."""
        units = np.int32(self.count_units(k, unit))
        pushed = self.pushed + (units if where is None else jnp.where(where, units, 0))
        k, v = (
            write(held, new, self.pushed, where, unit_rows=self.unit_rows, wraps=True)
            for held, new in ((self.k, k), (self.v, v))
        )
        return dataclasses.replace(self, k=k, v=v, pushed=pushed)


def unit_at(place: Int32[np.ndarray, "*places"], places: int, pushed: Count) -> Int32[Array, "*places"]:
    """Returns the number of the unit in each place, which is negative where none has been written."""
    return pushed - 1 - (pushed - 1 - place) % places
