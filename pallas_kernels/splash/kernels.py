"""Splash's three kernels.

They take one sample, head-major, in whole tiles, with q already scaled. Calling them directly, and not
through splash's own gradient rule, is what makes the LSE differentiable and rows with no key silent.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels.private_jax import splash_insides

QueryRows = Float[Array, "heads q_rows dim"]
KeyRows = Float[Array, "kv_heads kv_rows dim"]
PerRow = Float32[Array, "heads q_rows"]

# What splash does at a step.
SKIP, MASKED, UNMASKED = 0, 1, 2
# The score of a hidden pair. With -inf, a row whose first tile is all hidden would be NaN.
_HIDDEN = -0.7 * float(jnp.finfo(jnp.float32).max)
# Keys that go through the matrix unit at once.
KEYS_AT_ONCE = 512


class Steps(NamedTuple):
    """For each row of tiles, what the kernel does at each step. For dk and dv the rows are the keys."""

    tile: Int[Array, "#heads rows steps"]
    action: Int[Array, "#heads rows steps"]
    partial_mask: Int[Array, "#heads rows steps"] | None
    partial_masks: Bool[Array, "patterns block_rows block_columns"] | None


class SplashBackwardInputs(NamedTuple):
    q: QueryRows
    k: KeyRows
    v: KeyRows
    lse: PerRow
    dout: QueryRows
    delta: PerRow


def _mask_info(steps: Steps) -> Any:
    info = splash_insides().mask_info
    return info(
        data_next=steps.tile,
        mask_next=steps.partial_mask,
        block_mask=steps.action,
        partial_mask_blocks=steps.partial_masks,
        q_sequence=None,
    )


@dataclasses.dataclass(frozen=True)
class Kernels:
    block_q: int
    block_kv: int
    interpret: bool

    @property
    def _block_compute(self) -> int:
        return min(self.block_kv, KEYS_AT_ONCE)

    def _common(self) -> dict[str, Any]:
        unused = dict.fromkeys(("segment_ids", "sinks", "mask_function", "attn_logits_soft_cap"))
        return {**unused, "mask_value": _HIDDEN, "is_mqa": False, "interpret": self.interpret}

    def _backward(self, inputs: SplashBackwardInputs) -> dict[str, Any]:
        return {
            **self._common(),
            **dict(zip(("q", "k", "v", "logsumexp", "do", "di"), inputs, strict=True)),
            **dict.fromkeys(("q_layout", "k_layout", "v_layout"), splash.QKVLayout.HEAD_DIM_MINOR),
            "bq": self.block_q,
            "bkv": self.block_kv,
        }

    def forward(self, q: QueryRows, k: KeyRows, v: KeyRows, steps: Steps) -> tuple[QueryRows, PerRow]:
        """(out, lse)"""
        out, (lse,) = splash_insides().forward(
            _mask_info(steps),
            q,
            k,
            v,
            block_sizes=splash.BlockSizes(self.block_q, self.block_kv, self._block_compute),
            residual_checkpoint_name=None,
            save_residuals=True,
            **self._common(),
        )
        # For a row that sees no key, splash gives NaN or the mean of the hidden values.
        blind = lse <= _HIDDEN
        return jnp.where(blind[..., None], 0, out), jnp.where(blind, -jnp.inf, lse)

    def dq(self, inputs: SplashBackwardInputs, steps: Steps) -> tuple[QueryRows]:
        return (splash_insides().dq(mask_info=_mask_info(steps), **self._backward(inputs)),)

    def dkv(self, inputs: SplashBackwardInputs, steps: Steps) -> tuple[KeyRows, KeyRows]:
        """(dk, dv). The fused kernel would save two matmuls, but stores a dq for every tile of keys."""
        *tables, partial_masks = steps
        by_column: list[Any] = [table if table is None else table.swapaxes(1, 2) for table in tables]
        _, dk, dv = splash_insides().dkv(
            mask_info=_mask_info(Steps._make([*by_column, partial_masks])),
            bkv_compute=self._block_compute,
            use_fused_bwd_kernel=False,
            **self._backward(inputs),
        )
        return dk, dv
