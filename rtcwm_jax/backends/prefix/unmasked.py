"""One call with no mask: by cuDNN, or where there is none by XLA."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.operands import Keys, Queries, pad_rows
from rtcwm_jax.backends.call import Call

MAX_CALLS = 64  # each is compiled on its own
_MAX_SCORES = 2**25  # held at once without cuDNN: 128 MiB of float32
_CUDNN_DIM_STEP = 8


class Lengths(NamedTuple):
    """The rows that count, at least one each. The rest must be finite, and their results may be anything."""

    queries: Int32[Array, " batch"]
    keys: Int32[Array, " batch"]


class Unmasked(Protocol):
    def __call__(self, call: Call, q: Queries, k: Keys, v: Keys, lengths: Lengths | None = None) -> Queries:
        """Attention with `call`'s options. A causal one has no `lengths`, and no more queries than keys."""


def _one_dim(q: Queries, k: Keys, v: Keys, step: int = 1) -> list[Float[Array, "batch rows heads dim"]]:
    """jax.nn takes one head dim for all three. Channels of zeros change no score."""
    dim = -(-max(q.shape[3], v.shape[3]) // step) * step
    return [jnp.pad(x, [(0, 0)] * 3 + [(0, dim - x.shape[3])]) for x in (q, k, v)]


def cudnn(call: Call, q: Queries, k: Keys, v: Keys, lengths: Lengths | None = None) -> Queries:
    """cuDNN refuses odd lengths under `grad`, so they are padded, and the true ones passed."""
    rows, is_causal = q.shape[1], call.options.is_causal and q.shape[1] > 1
    made_up = k.shape[1] - rows if is_causal else 0  # jax.nn aligns the first query with the first key
    if lengths is None and k.shape[1] % 2 and not is_causal:
        lengths = Lengths(*(jnp.full(len(q), n, jnp.int32) for n in (rows + rows % 2, k.shape[1])))
    q = jnp.pad(q, [(0, 0), (made_up, 0), (0, 0), (0, 0)])
    out = jax.nn.dot_product_attention(
        *(pad_rows(x.astype(q.dtype), 2) for x in _one_dim(q, k, v, _CUDNN_DIM_STEP)),
        scale=call.options.known_scale,
        is_causal=is_causal,
        query_seq_lengths=lengths and lengths.queries,
        key_value_seq_lengths=lengths and lengths.keys,
        implementation="cudnn",
    )
    return out[:, made_up : made_up + rows, :, : v.shape[3]]


def in_blocks(call: Call, q: Queries, k: Keys, v: Keys, lengths: Lengths | None = None) -> Queries:
    """XLA builds all the scores of a call, so it gets a block of queries at a time, in float32."""
    batch, rows, heads, _ = q.shape
    block = int(np.clip(_MAX_SCORES // (batch * heads * k.shape[1]), 1, rows))
    queries, keys, values = (x.astype(jnp.float32) for x in _one_dim(q, k, v))

    @jax.checkpoint
    def attend_block(queries: Queries, first_row: Int32[Array, ""]) -> Queries:
        diagonal = first_row + k.shape[1] - rows
        past = (
            jnp.arange(k.shape[1], dtype=jnp.int32) <= jnp.arange(block, dtype=jnp.int32)[:, None] + diagonal
        )
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(
                queries,
                keys,
                values,
                mask=past if call.options.is_causal else None,
                scale=call.options.known_scale,
                key_value_seq_lengths=lengths and lengths.keys,
                implementation="xla",
            )

    if block == rows:
        out = attend_block(queries, jnp.int32(0))
    else:
        blocks = pad_rows(queries, block).reshape(batch, -1, block, *queries.shape[2:]).swapaxes(0, 1)
        first_rows = jnp.arange(0, rows, block, dtype=jnp.int32)
        out = lax.collapse(lax.map(lambda x: attend_block(*x), (blocks, first_rows)).swapaxes(0, 1), 1, 3)
    return out[:, :rows, :, : v.shape[3]].astype(q.dtype)
