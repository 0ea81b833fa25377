"""The forward and backward passes. `jax.jvp` can differentiate both, which gives every other derivative."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.operands import Gradients, Operands, Outputs, Residuals, split_rows, zero_padding
from pallas_kernels.tables import TileMap
from pallas_kernels.xla.walk import Allowed, KeyTiles, QueryTile, Walk

Scores = Float32[Array, "samples kv_heads group block_q keys"]


def _round_p(walk: Walk, p: Scores) -> Array:
    """Rounds P to bfloat16 for a matmul, as `jax.nn` does, but only in wide steps, which are memory-bound."""
    return p.astype(jnp.bfloat16) if walk.wide and walk.v.dtype == jnp.bfloat16 else p


def _each_score(queries: QueryTile, visit: Callable[[KeyTiles, Scores, Any], Any], carry: Any) -> Any:
    """Folds `visit(tiles, masked scores, carry)` over the active key tiles."""
    q = queries.read(queries.walk.q)

    def step(tiles: KeyTiles, allowed: Allowed, carry: Any) -> Any:
        scores = queries.scaled(
            queries.matmul("shgqd,shkd->shgqk", q, queries.read_keys(queries.walk.k, tiles))
        )
        if cap := queries.walk.soft_cap:
            scores = cap * jnp.tanh(scores / cap)
        return visit(tiles, jnp.where(allowed, scores, -jnp.inf), carry)

    return queries.each_step(step, carry)


def forward(operands: Operands, maps: tuple[TileMap, ...], wide: bool, precision: lax.Precision) -> Residuals:
    walk = Walk(operands, maps, wide, precision)

    def attend(queries: QueryTile, results: Outputs) -> Outputs:
        def online_step(tiles: KeyTiles, scores: Scores, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            old_max, row_sum, o = carry
            row_max = jnp.maximum(old_max, scores.max(-1))
            p, rescale = jnp.exp(scores - row_max[..., None]), jnp.exp(old_max - row_max)
            pv = queries.matmul("shgqk,shkd->shgqd", _round_p(walk, p), queries.read_keys(walk.v, tiles))
            return row_max, row_sum * rescale + p.sum(-1), o * rescale[..., None] + pv

        zeros = jnp.zeros(queries.read(walk.q).shape, jnp.float32)
        # With an initial max of -inf, a row that has seen no key yet would make inf - inf.
        initial_max = jnp.full(zeros.shape[:-1], jnp.finfo(jnp.float32).min)
        row_max, row_sum, o = _each_score(queries, online_step, (initial_max, zeros[..., 0], zeros))
        fully_masked = row_sum == 0
        row_sum = jnp.where(fully_masked, 1, row_sum)
        out, lse = o / row_sum[..., None], jnp.where(fully_masked, -jnp.inf, row_max + jnp.log(row_sum))
        return Outputs(queries.write(results.out, out), queries.write(results.lse, lse))

    initial = Outputs(jnp.zeros_like(walk.q), jnp.zeros(walk.q.shape[:-1], jnp.float32))
    return Residuals(*(walk.by_row(x, operands.q.shape[1]) for x in walk.each_query_tile(attend, initial)))


def backward(
    operands: Operands,
    maps: tuple[TileMap, ...],
    wide: bool,
    precision: lax.Precision,
    residuals: Residuals,
    cotangents: Outputs,
) -> Gradients:
    walk = Walk(operands, maps, wide, precision)
    fully_masked = residuals.lse == -jnp.inf
    per_query = (
        walk.q,
        walk.by_head(zero_padding(cotangents.out, operands.q_rows)),
        walk.by_head(jnp.where(fully_masked, jnp.inf, residuals.lse), jnp.inf),
        walk.by_head(jnp.where(fully_masked, 0, cotangents.lse)),
    )

    def pull_back(queries: QueryTile, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        q, dout, lse, dlse = map(queries.read, per_query)

        def p_and_dp(tiles: KeyTiles, scores: Scores) -> tuple[Scores, Scores]:
            dp = queries.matmul("shgqd,shkd->shgqk", dout, queries.read_keys(walk.v, tiles))
            return jnp.exp(scores - lse[..., None]), dp

        def add_row_sums(tiles: KeyTiles, scores: Scores, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            p, dp = p_and_dp(tiles, scores)
            return carry[0] + p.sum(-1), carry[1] + (p * dp).sum(-1)

        # delta also equals O . dO, but only a sum over these same values of dP cancels against them.
        row_sum, p_dp_sum = _each_score(queries, add_row_sums, (jnp.zeros_like(lse), jnp.zeros_like(lse)))
        # P is renormalised, since next to a large logit the float32 LSE has lost part of the row sum.
        row_sum = jnp.where(lse == jnp.inf, 1, row_sum)
        inverse_sum, delta = 1 / row_sum, p_dp_sum / row_sum - dlse

        def add_gradients(tiles: KeyTiles, scores: Scores, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (dq, dk, dv), (p, dp) = carry, p_and_dp(tiles, scores)
            p *= inverse_sum[..., None]
            ds = p * (dp - delta[..., None])
            if cap := walk.soft_cap:
                tanh = jnp.where(scores == -jnp.inf, 0, scores) / cap
                ds *= (1 - tanh) * (1 + tanh)
            return (
                dq + queries.matmul("shgqk,shkd->shgqd", ds, queries.read_keys(walk.k, tiles)),
                queries.add_to_keys(dk, tiles, queries.scaled(queries.matmul("shgqk,shgqd->shkd", ds, q))),
                queries.add_to_keys(dv, tiles, queries.matmul("shgqk,shgqd->shkd", _round_p(walk, p), dout)),
            )

        dq, dk, dv = _each_score(queries, add_gradients, (jnp.zeros(q.shape, jnp.float32), *sums[1:]))
        return queries.write(sums[0], queries.scaled(dq)), dk, dv

    zeros = jnp.zeros(walk.k.shape, jnp.float32)
    dq, dk, dv = walk.each_query_tile(pull_back, (jnp.zeros_like(walk.q), zeros, zeros))
    dk, dv = (split_rows(x.swapaxes(1, 2), operands.k, walk.block_kv) for x in (dk, dv))
    return Gradients(walk.by_row(dq, operands.q.shape[1]), dk, dv)
