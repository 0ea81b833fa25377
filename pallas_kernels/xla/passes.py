"""The forward and backward passes. `jax.jvp` can see through both, which gives every other derivative."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.operands import Gradients, Operands, Outputs, Residuals, split_rows, zero_padding
from pallas_kernels.tables import TileMap
from pallas_kernels.xla.walk import Allowed, KeyTiles, QueryTile, Walk

Scores = Float32[Array, "samples kv_heads group block_q keys"]


def _weights(walk: Walk, p: Scores) -> Array:
    """Wide steps wait for memory, so they round bfloat16's weights for a product, as `jax.nn` does."""
    return p.astype(jnp.bfloat16) if walk.wide and walk.v.dtype == jnp.bfloat16 else p


def _each_score(queries: QueryTile, visit: Callable[[KeyTiles, Scores, Any], Any], carry: Any) -> Any:
    """Folds `visit(tiles, masked scores, carry)` over the live key tiles."""
    q = queries.read(queries.walk.q)

    def step(tiles: KeyTiles, allowed: Allowed, carry: Any) -> Any:
        scores = queries.scaled(
            queries.matmul("shgqd,shkd->shgqk", q, queries.read_keys(queries.walk.k, tiles))
        )
        return visit(tiles, jnp.where(allowed, scores, -jnp.inf), carry)

    return queries.each_step(step, carry)


def forward(operands: Operands, maps: tuple[TileMap, ...], wide: bool) -> Residuals:
    walk = Walk(operands, maps, wide)

    def attend(queries: QueryTile, results: Outputs) -> Outputs:
        def absorb(tiles: KeyTiles, scores: Scores, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            old_peak, total, weighted = carry
            peak = jnp.maximum(old_peak, scores.max(-1))
            p, decay = jnp.exp(scores - peak[..., None]), jnp.exp(old_peak - peak)
            values = queries.matmul("shgqk,shkd->shgqd", _weights(walk, p), queries.read_keys(walk.v, tiles))
            return peak, total * decay + p.sum(-1), weighted * decay[..., None] + values

        zeros = jnp.zeros(queries.read(walk.q).shape, jnp.float32)
        # A finite first peak keeps a row that has seen no key yet from making inf - inf.
        lowest = jnp.full(zeros.shape[:-1], jnp.finfo(jnp.float32).min)
        peak, total, weighted = _each_score(queries, absorb, (lowest, zeros[..., 0], zeros))
        blind = total == 0
        total = jnp.where(blind, 1, total)
        out, lse = weighted / total[..., None], jnp.where(blind, -jnp.inf, peak + jnp.log(total))
        return Outputs(queries.write(results.out, out), queries.write(results.lse, lse))

    blank = Outputs(jnp.zeros_like(walk.q), jnp.zeros(walk.q.shape[:-1], jnp.float32))
    return Residuals(*(walk.by_row(x, operands.q.shape[1]) for x in walk.each_query_tile(attend, blank)))


def backward(
    operands: Operands, maps: tuple[TileMap, ...], wide: bool, residuals: Residuals, cotangents: Outputs
) -> Gradients:
    walk = Walk(operands, maps, wide)
    blind = residuals.lse == -jnp.inf
    per_query = (
        walk.q,
        walk.by_head(zero_padding(cotangents.out, operands.q_rows)),
        walk.by_head(jnp.where(blind, jnp.inf, residuals.lse), jnp.inf),
        walk.by_head(jnp.where(blind, 0, cotangents.lse)),
    )

    def pull_back(queries: QueryTile, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        q, dout, lse, dlse = map(queries.read, per_query)

        def p_and_dp(tiles: KeyTiles, scores: Scores) -> tuple[Scores, Scores]:
            dp = queries.matmul("shgqd,shkd->shgqk", dout, queries.read_keys(walk.v, tiles))
            return jnp.exp(scores - lse[..., None]), dp

        def weigh(tiles: KeyTiles, scores: Scores, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            p, dp = p_and_dp(tiles, scores)
            return carry[0] + p.sum(-1), carry[1] + (p * dp).sum(-1)

        # The mean of dp is also out . dout, but only a mean of these very numbers cancels against them.
        total, weighted = _each_score(queries, weigh, (jnp.zeros_like(lse), jnp.zeros_like(lse)))
        # The LSE is only an offset here: next to a large logit, float32 has rounded away part of the total.
        total = jnp.where(lse == jnp.inf, 1, total)
        share, delta = 1 / total, weighted / total - dlse

        def absorb(tiles: KeyTiles, scores: Scores, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (dq, dk, dv), (p, dp) = carry, p_and_dp(tiles, scores)
            p *= share[..., None]
            ds = p * (dp - delta[..., None])
            return (
                dq + queries.matmul("shgqk,shkd->shgqd", ds, queries.read_keys(walk.k, tiles)),
                queries.add_to_keys(dk, tiles, queries.scaled(queries.matmul("shgqk,shgqd->shkd", ds, q))),
                queries.add_to_keys(dv, tiles, queries.matmul("shgqk,shgqd->shkd", _weights(walk, p), dout)),
            )

        dq, dk, dv = _each_score(queries, absorb, (jnp.zeros(q.shape, jnp.float32), *sums[1:]))
        return queries.write(sums[0], queries.scaled(dq)), dk, dv

    key_sums = jnp.zeros(walk.k.shape, jnp.float32)
    dq, dk, dv = walk.each_query_tile(pull_back, (jnp.zeros_like(walk.q), key_sums, key_sums))
    dk, dv = (split_rows(x.swapaxes(1, 2), operands.k, walk.block_kv) for x in (dk, dv))
    return Gradients(walk.by_row(dq, operands.q.shape[1]), dk, dv)
