"""`teacher_forcing`: noisy chunks that see a clean copy of the earlier ones."""

from collections.abc import Sequence

from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.block_causal import checked_chunk_mask


def teacher_forcing(
    frame_rows: int, chunks: Sequence[int], *, window: int | None = None, sink: int = 0
) -> Mask:
    """The mask of [clean | noisy], two copies of the same frames. The arguments are `block_causal`'s.

    The clean rows are block-causal. A noisy chunk sees itself, and the earlier clean frames that its clean
    copy sees.
    """
    return checked_chunk_mask(frame_rows, chunks, window, sink, forced=True)
