"""Wrappers of splash attention's forward, dq and dkv kernels.

They take one sample, head-major and padded to whole tiles, with q already scaled. We call them directly, and
not through splash's own VJP, so that the LSE is differentiable and fully masked rows get no gradient.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels.private_jax import splash_internals

HeadMajorQueries = Float[Array, "heads q_rows dim"]
HeadMajorKeys = Float[Array, "kv_heads kv_rows dim"]
HeadMajorStats = Float32[Array, "heads q_rows"]

# These are the values of splash's `block_mask`, which says what to do at a step.
SKIP, MASKED, UNMASKED = 0, 1, 2
# Masked scores get this value. With -inf, a row that is fully masked in its first tile would be NaN.
_MASK_VALUE = -0.7 * float(jnp.finfo(jnp.float32).max)
# This many keys go through the MXU at once. It is splash's `block_kv_compute`.
KEYS_AT_ONCE = 512


class Steps(NamedTuple):
    """The arrays of splash's `MaskInfo`: the steps of each query block, or for dkv of each key block."""

    tile: Int[Array, "#heads blocks steps"]
    action: Int[Array, "#heads blocks steps"]
    mask_index: Int[Array, "#heads blocks steps"] | None
    partial_masks: Bool[Array, "masks block_rows block_columns"] | None


class SplashBackwardInputs(NamedTuple):
    q: HeadMajorQueries
    k: HeadMajorKeys
    v: HeadMajorKeys
    lse: HeadMajorStats
    dout: HeadMajorQueries
    delta: HeadMajorStats


def _mask_info(steps: Steps) -> Any:
    info = splash_internals().mask_info
    return info(
        data_next=steps.tile,
        mask_next=steps.mask_index,
        block_mask=steps.action,
        partial_mask_blocks=steps.partial_masks,
        q_sequence=None,
    )


@dataclasses.dataclass(frozen=True)
class Kernels:
    block_q: int
    block_kv: int
    interpret: bool
    soft_cap: float | None

    @property
    def _block_compute(self) -> int:
        return min(self.block_kv, KEYS_AT_ONCE)

    def _common(self) -> dict[str, Any]:
        unused = dict.fromkeys(("segment_ids", "sinks", "mask_function"))
        return {
            **unused,
            "mask_value": _MASK_VALUE,
            "is_mqa": False,
            "interpret": self.interpret,
            "attn_logits_soft_cap": self.soft_cap,
        }

    def _backward(self, inputs: SplashBackwardInputs) -> dict[str, Any]:
        return {
            **self._common(),
            **dict(zip(("q", "k", "v", "logsumexp", "do", "di"), inputs, strict=True)),
            **dict.fromkeys(("q_layout", "k_layout", "v_layout"), splash.QKVLayout.HEAD_DIM_MINOR),
            "bq": self.block_q,
            "bkv": self.block_kv,
        }

    def forward(
        self, q: HeadMajorQueries, k: HeadMajorKeys, v: HeadMajorKeys, steps: Steps
    ) -> tuple[HeadMajorQueries, HeadMajorStats]:
        """Returns the output and the LSE."""
        out, (lse,) = splash_internals().forward(
            _mask_info(steps),
            q,
            k,
            v,
            block_sizes=splash.BlockSizes(self.block_q, self.block_kv, self._block_compute),
            residual_checkpoint_name=None,
            save_residuals=True,
            **self._common(),
        )
        # For a fully masked row, splash gives NaN or the mean of the masked values.
        fully_masked = lse <= _MASK_VALUE
        return jnp.where(fully_masked[..., None], 0, out), jnp.where(fully_masked, -jnp.inf, lse)

    def dq(self, inputs: SplashBackwardInputs, steps: Steps) -> tuple[HeadMajorQueries]:
        return (splash_internals().dq(mask_info=_mask_info(steps), **self._backward(inputs)),)

    def dkv(self, inputs: SplashBackwardInputs, steps: Steps) -> tuple[HeadMajorKeys, HeadMajorKeys]:
        """Returns dk and dv. The fused kernel would save two matmuls, but stores a dq for every key block."""
        *tables, partial_masks = steps
        transposed: list[Any] = [table if table is None else table.swapaxes(1, 2) for table in tables]
        _, dk, dv = splash_internals().dkv(
            mask_info=_mask_info(Steps._make([*transposed, partial_masks])),
            bkv_compute=self._block_compute,
            use_fused_bwd_kernel=False,
            **self._backward(inputs),
        )
        return dk, dv
