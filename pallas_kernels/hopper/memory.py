"""Moving tiles between global and shared memory with TMA.

TMA reads zeros past an array's end and drops writes there, so ragged lengths need no padding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ptx import TILE, Ref
from pallas_kernels.gpu.tiles import SLAB, clean_edge, tile_type
from pallas_kernels.hopper.order import Index
from pallas_kernels.hopper.tiling import WARPGROUP_ROWS
from pallas_kernels.operands import RealRows
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles

_STMATRIX = "stmatrix.sync.aligned.m8n8.x4.shared"

# Waits until a tile may be overwritten. A load calls it last, when nothing is left to look up.
Wait = Callable[[], None] | None


def own_rows(warpgroup: Index | int, rows: int = WARPGROUP_ROWS) -> Any:
    """A warpgroup's part of a tile's rows."""
    first = warpgroup * rows
    return pl.ds(first if isinstance(first, int) else pl.multiple_of(first, rows), rows)


def _in_array(array: Ref, sample: Index, head: Index, row: Index | int, tile: Ref, slab: Any) -> Ref:
    return array.at[sample, pl.ds(row, tile.shape[1]), head, pl.ds(slab * SLAB, SLAB)]


class Source(NamedTuple):
    """Arrays that are read in tiles, which are numbered through them all as in `tables.join_keys`."""

    arrays: tuple[Float[Array, "batch rows heads dim"], ...]
    real_rows: tuple[RealRows, ...]
    # A cleaned tile for each array that has padding. They are joined because with a dozen TMA descriptors
    # ptxas stops using uniform registers in the main loop, which costs 2%.
    edges: Float[Array, "batch edge_rows heads dim"] | None

    @classmethod
    def of(
        cls, arrays: Sequence[Array], real_rows: Sequence[RealRows] | None = None, block: int = 0
    ) -> "Source":
        """Without `real_rows`, padding is read as it is."""
        batch = arrays[0].shape[:1]
        real = tuple(
            x if x is None else jnp.broadcast_to(x, batch) for x in real_rows or [None] * len(arrays)
        )
        edges = [clean_edge(x, rows, block) for x, rows in zip(arrays, real, strict=True) if rows is not None]
        return cls(tuple(arrays), real, jnp.concatenate(edges, axis=1) if edges else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    def load(
        self,
        sample: Index,
        head: Index,
        tile: Index,
        into: Ref,
        barrier: Ref,
        wait: Wait = None,
        *,
        lean: bool = False,
    ) -> None:
        """Starts copying a tile. The barrier gets one arrival for each slab.

        `lean` is for a kernel with no register to spare. It makes ptxas's main loop for the forward slower.
        """
        block = into.shape[1]

        def copy(array: Ref, row: Index | int) -> None:
            if wait:
                wait()
            for slab in range(into.shape[0]):
                part = _in_array(array, sample, head, row, into, slab)
                plgpu.copy_gmem_to_smem(part, into.at[slab], barrier)
            if lean and array is self.edges:
                ptx.keep_apart()

        def copy_from(index: int, tile: Index) -> None:
            array, real_rows = self.arrays[index], self.real_rows[index]
            whole = functools.partial(copy, array, tile * block)
            if real_rows is None:
                return whole()
            edge_row = block * sum(rows is not None for rows in self.real_rows[:index])
            return lax.cond(
                (tile + 1) * block <= real_rows[sample], whole, lambda: copy(self.edges, edge_row)
            )

        def search(index: int, tile: Index) -> None:
            if index == len(self.arrays) - 1:
                return copy_from(index, tile)
            tiles = count_tiles(self.arrays[index].shape[1], block)
            return lax.cond(
                tile < tiles, lambda: copy_from(index, tile), lambda: search(index + 1, tile - tiles)
            )

        search(0, tile)

    def prefetch(self, sample: Index, head: Index, tile: Index, into: Ref) -> None:
        """Brings a tile of its only array to L2."""
        (array,) = self.arrays
        for slab in range(into.shape[0]):
            plgpu.async_prefetch(_in_array(array, sample, head, tile * into.shape[1], into, slab))


def _write_squares(
    tile: Ref, values: Array, row: list[str], chunk: str, stores: Callable[[int], list[str]]
) -> None:
    """stmatrix takes four 8 x 8 squares, and from each thread the address of one of their 32 stored rows.

    Its first is in the 16-byte `chunk` of `row`, and `stores(slab_bytes)` finds that address in `own`.
    Pallas's stores keep such addresses in registers from the kernel's start, and they spill.
    """
    lines = [
        ".reg .b32 thread, warp, low, bit3, bit4, row, chunk, own, at",
        "mov.u32 thread, %tid.x",
        "bfe.u32 warp, thread, 5, 2",
        "and.b32 low, thread, 7",
        "bfe.u32 bit3, thread, 3, 1",
        "bfe.u32 bit4, thread, 4, 1",
        *row,
        chunk,
        "xor.b32 chunk, chunk, low",  # the swizzle
        "mad.lo.s32 own, row, 128, $0",
        "mad.lo.s32 own, chunk, 16, own",
    ]

    def emit(tile: Any, values: Any) -> None:
        ptx.assemble(lines + stores(ptx.slab_bytes(tile)), [ptx.address(tile), *ptx.registers(values)])

    ptx.inlined(emit, tile, values.astype(tile.dtype))


def write(tile: Ref, values: Float[Array, "64 columns"]) -> None:
    """Registers to a [slabs, 64, 64] tile. Others may read it after a fence and a barrier."""
    if interpreting():
        tile[...] = values.astype(tile.dtype).reshape(WARPGROUP_ROWS, -1, SLAB).swapaxes(0, 1)
        return

    def stores(slab_bytes: int) -> list[str]:
        return [
            f"xor.b32 at, own, {i % 4 * 32}; "
            f"{_STMATRIX}.b16 [at + {i // 4 * slab_bytes}], {ptx.operands(1 + 4 * i, 4)}"
            for i in range(values.shape[1] // 16)
        ]

    row = ["mad.lo.s32 row, bit3, 8, low", "mad.lo.s32 row, warp, 16, row"]
    _write_squares(tile, values, row, "mov.b32 chunk, bit4", stores)


def write_transposed(tile: Ref, values: Float[Array, "64 rows"]) -> None:
    """`write`, to a [1, rows, 64] tile."""
    if interpreting():
        tile[0] = values.astype(tile.dtype).T
        return

    def stores(_: int) -> list[str]:
        squares = range(values.shape[1] // 16)
        return [f"{_STMATRIX}.trans.b16 [own + {2048 * i}], {ptx.operands(1 + 4 * i, 4)}" for i in squares]

    _write_squares(tile, values, ["mad.lo.s32 row, bit4, 8, low"], "mad.lo.s32 chunk, warp, 2, bit3", stores)


def read(tile: Ref) -> Float[Array, "64 columns"]:
    return jnp.concatenate([plgpu.load(tile.at[slab], layout=TILE) for slab in range(tile.shape[0])], axis=1)


def store(
    values: Float[Array, "64 dim"], via: Ref, array: Ref, sample: Index, head: Index, row: Index
) -> None:
    """Registers to global memory, through a tile that is no longer needed."""
    write(via, values)
    plgpu.commit_smem()
    for slab in range(via.shape[0]):
        plgpu.copy_smem_to_gmem(via.at[slab], _in_array(array, sample, head, row, via, slab))


class Ring(NamedTuple):
    """Tiles that pass from the loader to the compute warpgroups. Both count their turns from 0."""

    tiles: Ref  # [stages, slabs, rows, 64]
    filled: Ref
    freed: Ref

    @classmethod
    def type(cls, stages: int, rows: int, columns: int, dtype: Any, *, copies: int, readers: int) -> "Ring":
        return cls(
            tile_type(stages, rows=rows, columns=columns, dtype=dtype),
            *(plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (copies, readers)),
        )

    @property
    def stages(self) -> int:
        return self.tiles.shape[0]

    def stage(self, turn: Index) -> Index:
        # Unsigned, the remainder by a power of two is one instruction.
        return lax.rem(turn.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)

    def claim(self, turn: Index) -> tuple[Ref, Ref, Callable[[], None]]:
        """For the loader: the stage's tile, the copies' barrier, and the wait for its last readers."""

        def wait() -> None:
            pl.when(turn >= self.stages)(lambda: plgpu.barrier_wait(self.freed.at[self.stage(turn)]))

        return self.tile(turn), self.filled.at[self.stage(turn)], wait

    def tile(self, turn: Index) -> Ref:
        return self.tiles.at[self.stage(turn)]

    def take(self, turn: Index) -> Ref:
        """Waits for the turn's copies, and gives their tile."""
        plgpu.barrier_wait(self.filled.at[self.stage(turn)])
        return self.tile(turn)

    def release(self, turn: Index) -> None:
        plgpu.barrier_arrive(self.freed.at[self.stage(turn)])
