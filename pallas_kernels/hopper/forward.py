"""The forward pass: online softmax in base 2, with P passed to the second product in registers.

Per thread, at head dim 128: 64 registers of output, 96 of scores and 48 of P. Shared memory: 32 KiB of Q
and 192 KiB for two stages of K and V. Barriers that make the warpgroups take turns gained nothing.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.hopper import key_stream, matmul
from pallas_kernels.hopper.key_stream import Group, Tiling
from pallas_kernels.hopper.matmul import GROUP_ROWS, PER_ROW, Product, Ref, along_rows
from pallas_kernels.hopper.memory import Index
from pallas_kernels.hopper.schedule import LOG2_E
from pallas_kernels.operands import Kept, Operands, TileSource
from pallas_kernels.tables import count_tiles

PerRow = Float32[Array, " 64"]

# The widest step that fits. It rescales and synchronises a third less often than 128, and is 4% faster.
_STEP_KEYS = 192


def choose_tiling(dim: int, selective: bool) -> Tiling:
    """A `selective` mask keeps scattered blocks, so it gets the finest tiles: 128 x 64."""
    if selective:
        return Tiling(groups=2, block_kv=64, per_step=_STEP_KEYS // 64)
    # At head dim 64 softmax takes as long as the products, and a third warpgroup gains 10%.
    return Tiling(groups=3 if dim == 64 else 2, block_kv=_STEP_KEYS, per_step=1)


class _Softmax(NamedTuple):
    peak: PerRow  # the largest scaled score so far, in base 2
    total: PerRow

    @classmethod
    def empty(cls) -> "_Softmax":
        # A finite peak keeps a row that has seen no key yet from making inf - inf.
        values = (jnp.full(GROUP_ROWS, value, jnp.float32) for value in (jnp.finfo(jnp.float32).min, 0))
        return cls(*(plgpu.layout_cast(x, PER_ROW) for x in values))

    def absorb(self, group: Group, step: Index, scores: Product) -> tuple["_Softmax", Product, PerRow]:
        """The new state, the step's weights, and the factor by which earlier sums shrink."""
        scale = group.scale * LOG2_E

        def update(scores: Product) -> tuple[_Softmax, Product, PerRow]:
            peak = jnp.maximum(self.peak, scores.max(1) * scale)
            p, decay = (
                jnp.exp2(scores * scale - along_rows(peak, scores.shape[1])),
                jnp.exp2(self.peak - peak),
            )
            return _Softmax(peak, self.total * decay + p.sum(1)), p, decay

        return group.visits.masked(step, group.number, scores, update)


def _start_scores(group: Group, step: Index) -> Product:
    k = group.k.take(step)
    return matmul.start(matmul.zeros(k.shape[1]), group.resident[0], k, flip_b=True)


def _weights(group: Group, step: Index, softmax: _Softmax) -> tuple[_Softmax, Product, PerRow]:
    scores = matmul.finish(_start_scores(group, step))
    group.k.release(step)
    return softmax.absorb(group, step, scores)


def _add_values(group: Group, step: Index, weighted: Product, p: Array) -> Product:
    weighted = matmul.finish(matmul.start(weighted, p, group.v.take(step)))
    group.v.release(step)
    return weighted


def _shrink(weighted: Product, decay: PerRow) -> Product:
    return weighted * along_rows(decay, weighted.shape[1])


def _in_turn(group: Group, dim: int) -> tuple[_Softmax, Product]:
    """Scores, softmax and values one after another: other warpgroups keep the tensor cores busy."""

    def step(index: Index, carry: tuple[_Softmax, Product]) -> tuple[_Softmax, Product]:
        softmax, p, decay = _weights(group, index, carry[0])
        return softmax, _add_values(group, index, _shrink(carry[1], decay), p.astype(group.v.tiles.dtype))

    return lax.fori_loop(0, group.visits.steps, step, (_Softmax.empty(), matmul.zeros(dim)))


def _overlapped(group: Group, dim: int) -> tuple[_Softmax, Product]:
    """Each step's softmax runs while the tensor cores add the step before's values."""
    dtype = group.v.tiles.dtype

    def step(index: Index, carry: tuple[_Softmax, Product, Array]) -> tuple[_Softmax, Product, Array]:
        softmax, weighted, earlier_p = carry
        scores = _start_scores(group, index)
        weighted = matmul.start(weighted, earlier_p, group.v.take(index - 1))
        scores = matmul.finish(scores, later=1)
        group.k.release(index)
        softmax, p, decay = softmax.absorb(group, index, scores)
        weighted = matmul.finish(weighted)
        group.v.release(index - 1)
        return softmax, _shrink(weighted, decay), p.astype(dtype)

    softmax, p, _ = _weights(group, jnp.int32(0), _Softmax.empty())
    softmax, weighted, p = lax.fori_loop(
        1, group.visits.steps, step, (softmax, matmul.zeros(dim), p.astype(dtype))
    )
    return softmax, _add_values(group, group.visits.steps - 1, weighted, p)


def _sweep(group: Group, lse: Ref, out: Ref, remainder: Ref | None = None, *, overlap: bool) -> None:
    (peak, total), weighted = (_overlapped if overlap else _in_turn)(group, out.shape[3])
    mean = weighted * along_rows(1 / jnp.where(total == 0, 1.0, total), out.shape[3])
    group.store(mean, out)
    group.own_rows(lse)[...] = peak * (1 / LOG2_E) + jnp.log(total)
    if remainder is not None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # it leaves through the same tile
        group.store(mean - mean.astype(out.dtype).astype(jnp.float32), remainder)


def forward(operands: Operands, tiles: TileSource, *, selective: bool, keep_remainder: bool) -> Kept:
    q = operands.q
    batch, rows, heads, dim = q.shape
    tiling = choose_tiling(dim, selective)
    overlap = tiling.groups == 2  # three cover for each other, and lack the registers
    lse_shape = (batch, heads, count_tiles(rows, tiling.block_q) * tiling.block_q)
    like_q = (jax.ShapeDtypeStruct(q.shape, q.dtype),) * (1 + keep_remainder)
    lse, out, *remainder = key_stream.run(
        "attention_forward",
        functools.partial(_sweep, overlap=overlap),
        operands,
        tiles,
        tiling,
        resident=(q,),
        outputs=(jax.ShapeDtypeStruct(lse_shape, jnp.float32), *like_q),
        keys_ahead=int(overlap),
    )
    return Kept(out, lse.swapaxes(1, 2)[:, :rows], *remainder)
