"""`plot_mask`: a picture of a mask's tiles."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rtcwm_jax.masks.base import Mask, chart
from rtcwm_jax.masks.block_selection import BlockSelection, pair_mask
from rtcwm_jax.masks.pictures.chart import Range
from rtcwm_jax.masks.tables.layout import TILE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_mask(
    mask: Any,
    *,
    block_q: int | None = None,
    block_kv: int | None = None,
    queries: Range | None = None,
    keys: Range | None = None,
    sample: int = 0,
    head: int = 0,
    head_dim: int = 128,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draws a mask's full, partial and skipped tiles, under a summary of the work in the whole mask.

    Args:
        mask: any concrete mask that `attention` takes.
        block_q, block_kv: the rows in a tile. By default a `BlockSelection`'s own, and otherwise 128.
        queries, keys: `(first row, end row)` to zoom to. Up to 1024 rows, single pairs are drawn.
        sample, head: which to draw, if the mask has several.
        head_dim: for the FLOPs, which are 4 * allowed pairs * head_dim.
        ax: axes to draw in. By default a new figure that pyplot does not know of.
    """
    from rtcwm_jax.masks.pictures.drawing import draw  # matplotlib is slow to import.

    own = (mask.block_q, mask.block_kv) if isinstance(mask, BlockSelection) else (TILE, TILE)
    if not isinstance(mask, Mask):
        mask = pair_mask(mask, *(1, 1, *np.shape(mask))[-2:])
    blocks = own[0] if block_q is None else block_q, own[1] if block_kv is None else block_kv
    return draw(chart(mask, blocks, queries, keys, sample, head, head_dim), ax)
