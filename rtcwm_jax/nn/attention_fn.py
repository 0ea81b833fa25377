"""`attention_fn`: `attention` with the calling convention of Flax's own attention layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rtcwm_jax.core.attention import attention
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.causal import causal


def _flat_mask(mask: Any, batch: tuple[int, ...]) -> Any:
    """Returns `mask` for the batch axes flattened into one. It lines up with them as NumPy broadcasts."""
    if isinstance(mask, Mask):
        if len(batch) < 2 or mask.shape[0] != batch[-1]:
            return mask

        def repeat(leaf: Any) -> Any:
            return (
                leaf
                if leaf.shape[0] == 1
                else jnp.tile(leaf, (math.prod(batch[:-1]), *[1] * (leaf.ndim - 1)))
            )

        return jax.tree.map(repeat, mask._with_batch_axis())
    if not isinstance(mask, np.ndarray | jax.Array):
        return mask  # It is None, or something that `attention` will refuse.
    shape = (1,) * (len(batch) + 3 - mask.ndim) + mask.shape
    own, rest = shape[:-3], shape[-3:]
    if len(own) > len(batch) or any(size not in (1, full) for size, full in zip(own, batch, strict=True)):
        raise ValueError(f"mask must broadcast to [*{batch}, heads, q rows, kv rows], got shape {mask.shape}")
    allowed = mask.reshape(shape).astype(bool)
    own = own if math.prod(own) == 1 else batch
    return jnp.broadcast_to(allowed, own + rest).reshape(math.prod(own), *rest)


def _check_causal_lengths(q_rows: int, kv_rows: int) -> None:
    if q_rows != kv_rows:
        raise ValueError(
            f"is_causal is ambiguous for {q_rows} queries and {kv_rows} keys, so leave it out. To line up "
            f"the first ones as Flax does, pass mask=np.tri({q_rows}, {kv_rows}); for the last ones, "
            f"mask=rj.masks.causal({q_rows}, kv_rows={kv_rows}). A layer with decode=True needs neither"
        )


def _names_an_algorithm(precision: Any) -> bool:
    presets = lax.DotAlgorithmPreset
    if isinstance(precision, str):
        precision = presets.__members__.get(precision)
    return isinstance(precision, lax.DotAlgorithm | presets) and precision != presets.DEFAULT


def attention_fn(
    query: Float[Array, "*batch q_rows heads dim"],
    key: Float[Array, "*batch kv_rows kv_heads dim"],
    value: Float[Array, "*batch kv_rows kv_heads dim"],
    *,
    # linen passes only the options that are named here, so none may be left to a **kwargs.
    mask: Any = None,
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    force_fp32_for_softmax: bool = False,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    module: Any = None,
    input_positions: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    backend: str = "auto",
    sharding: NamedSharding | None = None,
    reproducible: bool = False,
    soft_cap: float | None = None,
    sinks: Any = None,
) -> Float[Array, "*batch q_rows heads dim"]:
    """The `attention_fn=` for `nnx.MultiHeadAttention` and linen's `MultiHeadDotProductAttention`.

    `mask` is one of this library's masks, or an array that broadcasts to `[*batch, heads, q rows, kv rows]`
    and is nonzero where a pair is allowed. Set `backend`, `sharding`, `reproducible`, `soft_cap` and
    `sinks` with `functools.partial`. The layer's `precision` goes to `attention`, and softmax is always
    float32. Options that need the attention weights, which are never built, raise `NotImplementedError`.
    `is_causal` needs as many queries as keys.
    """
    unsupported = {
        f"dropout on the attention weights (dropout_rate={dropout_rate})": dropout_rate and not deterministic,
        "sow_weights=True": module is not None,
        "input_positions (rotate q and k before the call)": input_positions is not None,
        "qk_attn_weights_einsum": qk_attn_weights_einsum is not None,
        "attn_weights_value_einsum": attn_weights_value_einsum is not None,
        f"a dot algorithm as precision ({precision})": _names_an_algorithm(precision),
    }
    if asked := [name for name, is_asked in unsupported.items() if is_asked]:
        raise NotImplementedError(f"attention_fn cannot honour {', or '.join(asked)}")
    batch = np.shape(query)[:-3]
    for name, x in (("query", query), ("key", key), ("value", value)):
        if np.ndim(x) < 3 or x.shape[:-3] != batch:
            raise ValueError(
                f"{name} must be [*batch, rows, heads, dim] with batch {batch}, got {np.shape(x)}"
            )

    if is_causal:
        _check_causal_lengths(query.shape[-3], key.shape[-3])
        # `attention` lines up a padded mask's last real rows, where Flax would line up the first ones.
        if isinstance(mask, Mask) and jax.tree.leaves(mask):
            mask, is_causal = mask & causal(query.shape[-3]), False

    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (jnp.asarray(x, dtype).reshape(math.prod(batch), *x.shape[-3:]) for x in (query, key, value))
    options: dict[str, Any] = {"backend": backend, "sharding": sharding, "reproducible": reproducible}
    options |= {"precision": precision, "soft_cap": soft_cap, "sinks": sinks}
    out = attention(q, k, v, _flat_mask(mask, batch), is_causal=is_causal, **options)
    return out.reshape(*batch, *out.shape[1:])
