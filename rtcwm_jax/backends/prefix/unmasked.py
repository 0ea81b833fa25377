"""Runs one unmasked call in cuDNN, or in XLA where cuDNN cannot take it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.operands import Keys, Outputs, Queries, pad_rows, trusted
from pallas_kernels.private_jax import cudnn_attention
from rtcwm_jax.backends.interface import Options
from rtcwm_jax.backends.prefix.plan import CallLengths, HeadRows

_MAX_SCORES = 2**25  # XLA holds this many scores at once, which is 128 MiB of float32.
_CUDNN_DIM_MULTIPLE = 8
_CUDNN_BLOCK_KV = 128


class _Unmasked(NamedTuple):
    """The arguments of one call. A causal one has no `lengths`, and no more queries than keys."""

    options: Options
    q: Queries
    k: Keys
    v: Keys
    lengths: CallLengths | None

    def _pad_head_dim(self, x: HeadRows, multiple: int = 1) -> HeadRows:
        """Pads `x` with zeros, which change no score, to a common head dim that `multiple` divides."""
        dim = -(-max(self.q.shape[3], self.v.shape[3]) // multiple) * multiple
        return jnp.pad(x, [(0, 0)] * 3 + [(0, dim - x.shape[3])])


class Cudnn(_Unmasked):
    @property
    def _is_causal(self) -> bool:
        return self.options.is_causal and self.q.shape[1] > 1

    @property
    def _dummy_queries(self) -> int:
        """Counts the zero queries to prepend, since cuDNN aligns the first query with the first key."""
        return self.k.shape[1] - self.q.shape[1] if self._is_causal else 0

    def _pad_sequence(self, x: HeadRows, front: int = 0) -> HeadRows:
        """Prepends `front` rows, and pads a single row to the two that cuDNN needs."""
        return jnp.pad(x, [(0, 0), (front, int(x.shape[1] == 1)), (0, 0), (0, 0)])

    def _run(self, *for_backward: Array) -> list[Array]:
        q, k, v = (self._pad_head_dim(x, _CUDNN_DIM_MULTIPLE) for x in (self.q, self.k, self.v))
        q, lengths = self._pad_sequence(q, self._dummy_queries), self.lengths
        k, v = self._pad_sequence(k), self._pad_sequence(v)
        # If the keys end in the middle of a tile, cuDNN's backward leaves the other half unmasked. Under an
        # LSE below -88.7 its weights overflow, and dq is NaN. A causal mask hides that half already.
        if for_backward and not self._is_causal and k.shape[1] % _CUDNN_BLOCK_KV == _CUDNN_BLOCK_KV // 2:
            k, v = pad_rows(k, _CUDNN_BLOCK_KV), pad_rows(v, _CUDNN_BLOCK_KV)
        if lengths is None and k.shape[1] > self.k.shape[1]:
            lengths = CallLengths(*(jnp.full(len(q), x.shape[1], jnp.int32) for x in (q, self.k)))
        assert self.options.known_scale is not None
        return cudnn_attention((q, k, v), lengths, for_backward, self.options.known_scale, self._is_causal)

    def forward(self) -> Outputs:
        out, lse = self._run()
        rows = slice(self._dummy_queries, self._dummy_queries + self.q.shape[1])
        return Outputs(out[:, rows, :, : self.v.shape[3]], lse.mT[:, rows])

    def backward(self, residuals: Outputs, dout: Queries) -> tuple[Queries, Keys, Keys]:
        lse = self._pad_sequence(trusted(residuals.lse)[..., None], self._dummy_queries)[..., 0].mT
        out, dout = (
            self._pad_sequence(self._pad_head_dim(x, _CUDNN_DIM_MULTIPLE), self._dummy_queries)
            for x in (residuals.out, dout)
        )
        dq, dk, dv = self._run(lse, out, dout)
        gradients = zip((dq[:, self._dummy_queries :], dk, dv), (self.q, self.k, self.v), strict=True)
        dq, dk, dv = (gradient[:, : x.shape[1], :, : x.shape[3]] for gradient, x in gradients)
        return dq, dk, dv


class InXla(_Unmasked):
    """A call in float32 XLA. It takes a block of queries at a time, since XLA materialises the scores."""

    def _attend(self, q: Queries, k: Keys, v: Keys) -> Queries:
        (batch, rows, heads, _), kv_rows = q.shape, k.shape[1]
        block = int(np.clip(_MAX_SCORES // (batch * heads * kv_rows), 1, rows))
        queries, keys, values = (self._pad_head_dim(x).astype(jnp.float32) for x in (q, k, v))

        @jax.checkpoint
        def attend_block(queries: Queries, first_row: Int32[Array, ""]) -> Queries:
            past = jnp.arange(kv_rows) <= jnp.arange(block)[:, None] + first_row + kv_rows - rows
            with jax.default_matmul_precision("highest"):
                return jax.nn.dot_product_attention(
                    queries,
                    keys,
                    values,
                    mask=past if self.options.is_causal else None,
                    scale=self.options.known_scale,
                    key_value_seq_lengths=self.lengths and self.lengths.keys,
                    implementation="xla",
                )

        if block == rows:
            out = attend_block(queries, jnp.int32(0))
        else:
            blocks = pad_rows(queries, block).reshape(batch, -1, block, *queries.shape[2:]).swapaxes(0, 1)
            outs = lax.map(lambda x: attend_block(*x), (blocks, jnp.arange(0, rows, block)))
            out = lax.collapse(outs.swapaxes(0, 1), 1, 3)
        return out[:, :rows, :, : v.shape[3]].astype(q.dtype)

    def forward(self) -> Outputs:
        """Returns zeros for the LSE, which `backward` does not need."""
        return Outputs(self._attend(self.q, self.k, self.v), jnp.zeros(self.q.shape[:3], jnp.float32))

    def backward(self, residuals: Outputs, dout: Queries) -> tuple[Queries, Keys, Keys]:
        return jax.vjp(self._attend, self.q, self.k, self.v)[1](dout)
