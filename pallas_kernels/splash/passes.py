"""The forward and backward passes on splash's kernels, one sample and one group of heads at a time.

The kernels need head-major, padded copies of their operands. Making those a group at a time bounds the memory
that they take.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Float, Int

from pallas_kernels.bits import AnyArray
from pallas_kernels.operands import (
    Gradients,
    Operands,
    Outputs,
    RealRows,
    Residuals,
    join_rows,
    lse_and_delta,
    pad_rows,
    split_rows,
    zero_padding,
)
from pallas_kernels.private_jax import exporting
from pallas_kernels.splash.kernels import (
    HeadMajorKeys,
    HeadMajorQueries,
    Kernels,
    SplashBackwardInputs,
    Steps,
)
from pallas_kernels.splash.plan import Plan
from pallas_kernels.splash.steps import Results, in_rounds
from pallas_kernels.tables import TileMap, join_keys


def kernel_dtype(dtype: Any) -> jnp.dtype:
    """Returns the dtype in which the kernels compute. TPUs have no float16 matmul."""
    return jnp.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)


_row_major_p = Primitive("rtcwm_row_major")
_row_major_p.def_abstract_eval(lambda x: x)


def _lower_row_major(context: Any, x: Any) -> Any:
    if exporting(context):  # `jax.export` refuses a layout constraint, which may change between versions.
        return [x]
    return mlir.lower_fun(lambda x: [with_layout_constraint(x, Layout((0, 1, 2, 3)))])(context, x)


mlir.register_lowering(_row_major_p, _lower_row_major)


def _row_major(x: Array) -> Array:
    """Pins the layout, or XLA would transpose whole arrays before the loop and not a group at a time."""
    return _row_major_p.bind(x) if x.ndim == 4 else x


def _tables(maps: tuple[TileMap, ...]) -> tuple[AnyArray, AnyArray]:
    """Returns the mask index and the partial masks, of which each sample's are as `in_rounds` takes them."""
    tiles = join_keys(maps)
    return tiles.mask_index, tiles.partial_masks.swapaxes(2, 3)


@dataclasses.dataclass(frozen=True)
class _HeadGroup:
    """One group of heads of one sample, which goes through the kernels together."""

    operands: Operands
    plan: Plan
    sample: Int[Array, ""]
    index: Int[Array, ""]
    groups: int

    def _of_sample(self, x: AnyArray) -> Any:
        return x if x is None or len(x) == 1 else lax.dynamic_slice_in_dim(x, self.sample, 1)

    def _start(self, x: Array) -> list[Array]:
        zero = jnp.zeros_like(self.index)
        return [self.sample, zero, self.index * (x.shape[2] // self.groups), zero][: x.ndim]

    def read(self, x: Float[Array, "batch rows heads *dim"]) -> Array:
        size = (1, x.shape[1], x.shape[2] // self.groups, *x.shape[3:])
        return _row_major(lax.dynamic_slice(x, self._start(x), size))

    def write(self, x: Float[Array, "batch rows heads *dim"], part: Array) -> Array:
        return lax.dynamic_update_slice(x, _row_major(part[:, : x.shape[1]].astype(x.dtype)), self._start(x))

    def scaled(self, x: Array) -> Array:
        return x.astype(jnp.float32) * self.operands.scale[self.sample]

    def by_head(self, x: Float[Array, "1 q_rows heads *dim"], fill: float = 0) -> Array:
        return pad_rows(x, self.plan.tile.q, fill)[0].swapaxes(0, 1)

    def like_q(self, x: Float[Array, "1 q_rows heads dim"]) -> HeadMajorQueries:
        x = zero_padding(x, self._of_sample(self.operands.q_rows))
        return self.by_head(x.astype(kernel_dtype(self.operands.q.dtype)))

    def qkv(self) -> tuple[HeadMajorQueries, HeadMajorKeys, HeadMajorKeys]:
        q = self.like_q(self.scaled(self.read(self.operands.q)))
        rows: tuple[RealRows, ...] = tuple(map(self._of_sample, self.operands.kv_rows))
        k, v = (
            join_rows(tuple(map(self.read, arrays)), rows, self.plan.tile.kv)[0].swapaxes(0, 1)
            for arrays in (self.operands.k, self.operands.v)
        )
        return q, k.astype(q.dtype), v.astype(q.dtype)

    def run(
        self,
        kernel: Callable[[Steps], Results],
        tables: tuple[AnyArray, AnyArray],
        *like: Array,
        by_key: bool = False,
    ) -> list[Array]:
        """Runs `kernel` over this group's tables, and returns its results as [1, padded rows, heads, ...]."""
        mask_index, partial_masks = (self._of_sample(x)[0] for x in tables)
        if len(mask_index) > 1:
            heads = len(mask_index) // self.groups
            mask_index = lax.dynamic_slice_in_dim(mask_index, self.index * heads, heads)
        with jax.default_matmul_precision("default" if self.plan.in_bfloat16 else "highest"):
            results = in_rounds(
                kernel,
                mask_index,
                partial_masks,
                by_key,
                self.plan.max_unpacked,
                tuple(map(jnp.zeros_like, like)),
            )
        return [x.swapaxes(0, 1)[None] for x in results]


def _each_group(operands: Operands, plan: Plan, compute: Callable[[_HeadGroup], Any], like: Any) -> Any:
    """Assembles every group's results into arrays shaped `like`."""
    groups = plan.kv_heads // plan.kv_heads_at_once

    def step(index: Array, whole: Any) -> Any:
        group = _HeadGroup(operands, plan, *divmod(index, groups), groups)
        return jax.tree.map(group.write, whole, compute(group))

    return lax.fori_loop(0, len(operands.q) * groups, step, jax.tree.map(jnp.zeros_like, like))


def forward(
    operands: Operands, maps: tuple[TileMap, ...], plan: Plan, interpret: bool, keep_rounding_error: bool
) -> Residuals:
    kernels, tables = Kernels(*plan.tile, interpret, operands.soft_cap), _tables(maps)

    def attend(group: _HeadGroup) -> Residuals:
        q, k, v = group.qkv()
        if keep_rounding_error:
            q = q.astype(jnp.float32)  # The kernel's output has q's dtype.
        lse = jnp.zeros(q.shape[:2], jnp.float32)
        out, lse = group.run(functools.partial(kernels.forward, q, k, v), tables, q, lse)
        if not keep_rounding_error:
            return Residuals(out, lse)
        # Without the barrier, XLA may skip the rounding.
        rounded = lax.optimization_barrier(out.astype(operands.q.dtype))
        return Residuals(rounded, lse, out - rounded.astype(jnp.float32))

    lse = jnp.zeros(operands.q.shape[:3], jnp.float32)
    return _each_group(
        operands, plan, attend, Residuals(operands.q, lse, operands.q if keep_rounding_error else None)
    )


def backward(
    operands: Operands,
    maps: tuple[TileMap, ...],
    plan: Plan,
    interpret: bool,
    residuals: Residuals,
    cotangents: Outputs,
) -> Gradients:
    kernels, tables = Kernels(*plan.tile, interpret, operands.soft_cap), _tables(maps)
    if plan.in_bfloat16 and operands.q.dtype == jnp.float32:
        # delta cancels against dP only if both come from the same rounded dO.
        cotangents = cotangents._replace(
            out=lax.reduce_precision(cotangents.out, exponent_bits=8, mantissa_bits=7)
        )
    # This comes before the loop, so that the output and its rounding error need not stay in memory through
    # it.
    stats = lse_and_delta(residuals, cotangents)

    def pull_back(group: _HeadGroup) -> Gradients:
        lse, delta, dout = map(group.read, (*stats, cotangents.out))
        inputs = SplashBackwardInputs(
            *group.qkv(),
            lse=group.by_head(lse, jnp.inf),
            dout=group.like_q(dout),
            delta=group.by_head(delta),
        )
        (dq,) = group.run(functools.partial(kernels.dq, inputs), tables, inputs.q)
        dk, dv = group.run(functools.partial(kernels.dkv, inputs), tables, inputs.k, inputs.v, by_key=True)
        return Gradients(group.scaled(dq), *(split_rows(x, operands.k, plan.tile.kv) for x in (dk, dv)))

    return _each_group(operands, plan, pull_back, Gradients(operands.q, operands.k, operands.v))
