"""Attention over tables in plain JAX: a loop over query tiles, and inside it one over their live keys.

Heads that share a table go through the matmuls together. Memory is linear in the rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import bits
from pallas_kernels.operands import (
    Gradients,
    Kept,
    Operands,
    Outputs,
    join_rows,
    pad_rows,
    split_rows,
    zero_padding,
)
from pallas_kernels.tables import TileMap, join_keys, list_tiles

Index = Int[Array, ""]
QueryTile = Float[Array, "kv_heads group block_q dim"]
KeyTile = Float[Array, "kv_heads block_kv dim"]


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    """In float32. `right` is an input; if it has 16 bits, an accelerator's fast float32 mode is enough."""
    precision = "highest" if right.dtype == jnp.float32 else "high"
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


class _Walk:
    """The operands, padded and head-major, and the order in which their tiles are visited."""

    def __init__(self, operands: Operands, maps: tuple[TileMap, ...]) -> None:
        tiles = join_keys(maps)
        self.block_q, self.block_kv = tiles.block_q, tiles.block_kv
        self.lists = jax.tree.map(jnp.asarray, list_tiles(tiles))
        self.scale = operands.scale
        self.k, self.v = (
            join_rows(arrays, operands.kv_rows, self.block_kv).swapaxes(1, 2)
            for arrays in (operands.k, operands.v)
        )
        self.q = self.by_head(zero_padding(operands.q, operands.q_rows))
        batch, kv_heads, self.group = self.q.shape[:3]
        _, tables, q_tiles = self.lists.live.shape
        self.grid = (batch, tables, q_tiles)
        self.heads_at_once = (kv_heads, self.group) if tables == 1 else (1, 1)

    def by_head(self, x: Float[Array, "batch rows heads *dim"], fill: float = 0) -> Array:
        """-> [batch, kv heads, group, padded rows, *dim]"""
        x = pad_rows(x, self.block_q, fill).swapaxes(1, 2)
        return x.reshape(len(x), self.k.shape[1], -1, *x.shape[2:])

    def by_row(self, x: Float[Array, "batch kv_heads group padded *dim"], rows: int) -> Array:
        return x.reshape(len(x), -1, *x.shape[3:]).swapaxes(1, 2)[:, :rows]

    def each_query_tile(self, visit: Callable[["_QueryTile", Any], Any], carry: Any) -> Any:
        def step(item: Index, carry: Any) -> Any:
            return visit(_QueryTile(self, *jnp.unravel_index(item, self.grid)), carry)

        batch, tables, q_tiles = self.grid
        return lax.fori_loop(0, batch * tables * q_tiles, step, carry)


@dataclasses.dataclass(frozen=True)
class _QueryTile:
    walk: _Walk
    sample: Index
    head: Index
    tile: Index

    def _start(self, ndim: int) -> list[Index]:
        start = [self.sample, *divmod(self.head, self.walk.group), self.tile * self.walk.block_q]
        return start + [jnp.zeros_like(self.tile)] * (ndim - 4)

    def _key_start(self, tile: Index) -> list[Index]:
        row = (tile * self.walk.block_kv).astype(self.tile.dtype)
        return [self.sample, self.head // self.walk.group, row, jnp.zeros_like(row)]

    def read(self, x: Array) -> Array:
        size = (1, *self.walk.heads_at_once, self.walk.block_q, *x.shape[4:])
        return lax.dynamic_slice(x, self._start(x.ndim), size)[0]

    def write(self, x: Array, value: Array) -> Array:
        return lax.dynamic_update_slice(x, value[None].astype(x.dtype), self._start(x.ndim))

    def read_keys(self, x: Array, tile: Index) -> KeyTile:
        size = (1, self.walk.heads_at_once[0], self.walk.block_kv, x.shape[3])
        return lax.dynamic_slice(x, self._key_start(tile), size)[0]

    def add_to_keys(self, x: Array, tile: Index, value: KeyTile) -> Array:
        return lax.dynamic_update_slice(x, (self.read_keys(x, tile) + value)[None], self._key_start(tile))

    def each_key_tile(
        self,
        visit: Callable[[Index, Float32[Array, "kv_heads group block_q block_kv"], Any], Any],
        carry: Any,
    ) -> Any:
        """Folds `visit(tile, masked scores, carry)` over the live key tiles."""
        walk, lists = self.walk, self.walk.lists
        row = (self.sample % len(lists.live), self.head, self.tile)
        q, scale = self.read(walk.q), walk.scale[self.sample]

        def step(entry: Index, carry: Any) -> Any:
            tile = lists.tiles[*row, entry]
            pattern = lists.patterns[self.sample % len(lists.patterns), lists.slots[*row, entry]]
            scores = _matmul("hgqd,hkd->hgqk", q, self.read_keys(walk.k, tile)) * scale
            return visit(tile, jnp.where(bits.unpack(pattern, walk.block_kv), scores, -jnp.inf), carry)

        return lax.fori_loop(0, lists.live[row], step, carry)


def forward(operands: Operands, maps: tuple[TileMap, ...]) -> Kept:
    walk = _Walk(operands, maps)

    def attend(queries: _QueryTile, results: Outputs) -> Outputs:
        def absorb(tile: Index, scores: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            old_peak, total, weighted = carry
            peak = jnp.maximum(old_peak, scores.max(-1))
            p, decay = jnp.exp(scores - peak[..., None]), jnp.exp(old_peak - peak)
            values = _matmul("hgqk,hkd->hgqd", p, queries.read_keys(walk.v, tile))
            return peak, total * decay + p.sum(-1), weighted * decay[..., None] + values

        zeros = jnp.zeros(queries.read(walk.q).shape, jnp.float32)
        # A finite first peak keeps a row that has seen no key yet from making inf - inf.
        lowest = jnp.full(zeros.shape[:-1], jnp.finfo(jnp.float32).min)
        peak, total, weighted = queries.each_key_tile(absorb, (lowest, zeros[..., 0], zeros))
        blind = total == 0
        total = jnp.where(blind, 1, total)
        out, lse = weighted / total[..., None], jnp.where(blind, -jnp.inf, peak + jnp.log(total))
        return Outputs(queries.write(results.out, out), queries.write(results.lse, lse))

    blank = Outputs(jnp.zeros_like(walk.q), jnp.zeros(walk.q.shape[:-1], jnp.float32))
    return Kept(*(walk.by_row(x, operands.q.shape[1]) for x in walk.each_query_tile(attend, blank)))


def backward(operands: Operands, maps: tuple[TileMap, ...], kept: Kept, cotangents: Outputs) -> Gradients:
    walk = _Walk(operands, maps)
    blind = kept.lse == -jnp.inf
    per_query = (
        walk.q,
        walk.by_head(zero_padding(cotangents.out, operands.q_rows)),
        walk.by_head(jnp.where(blind, jnp.inf, kept.lse), jnp.inf),
        walk.by_head(jnp.where(blind, 0, cotangents.lse)),
    )

    def pull_back(queries: _QueryTile, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        q, dout, lse, dlse = map(queries.read, per_query)
        scale = walk.scale[queries.sample]

        def p_and_dp(tile: Index, scores: Array) -> tuple[Array, Array]:
            dp = _matmul("hgqd,hkd->hgqk", dout, queries.read_keys(walk.v, tile))
            return jnp.exp(scores - lse[..., None]), dp

        def weigh(tile: Index, scores: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            p, dp = p_and_dp(tile, scores)
            return carry[0] + p.sum(-1), carry[1] + (p * dp).sum(-1)

        # The mean of dp is also out . dout, but only a mean of these very numbers cancels against them.
        total, weighted = queries.each_key_tile(weigh, (jnp.zeros_like(lse), jnp.zeros_like(lse)))
        # The LSE is only an offset here: next to a large logit, float32 has rounded away part of the total.
        share = 1 / jnp.where(total == 0, 1, total)
        delta = weighted * share - dlse

        def absorb(tile: Index, scores: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (dq, dk, dv), (p, dp) = carry, p_and_dp(tile, scores)
            p *= share[..., None]
            ds = p * (dp - delta[..., None])
            return (
                dq + _matmul("hgqk,hkd->hgqd", ds, queries.read_keys(walk.k, tile)),
                queries.add_to_keys(dk, tile, _matmul("hgqk,hgqd->hkd", ds, q) * scale),
                queries.add_to_keys(dv, tile, _matmul("hgqk,hgqd->hkd", p, dout)),
            )

        dq, dk, dv = queries.each_key_tile(absorb, (jnp.zeros(q.shape, jnp.float32), *sums[1:]))
        return queries.write(sums[0], dq * scale), dk, dv

    key_sums = jnp.zeros(walk.k.shape, jnp.float32)
    dq, dk, dv = walk.each_query_tile(pull_back, (jnp.zeros_like(walk.q), key_sums, key_sums))
    dk, dv = (split_rows(x.swapaxes(1, 2), operands.k, walk.block_kv) for x in (dk, dv))
    return Gradients(walk.by_row(dq, operands.q.shape[1]), dk, dv)
