"""Draw the README's picture of three masks: `python docs/images/make_masks.py`."""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import rtcwm_jax as rj

COLOURS = {"skipped": "#f0f0ec", "computed": "#2e6fb0", "computed under the mask": "#f5a342"}
FRAME_ROWS, CHUNKS = 200, [3] * 7
ROWS = FRAME_ROWS * sum(CHUNKS)

causal = rj.masks.block_causal(FRAME_ROWS, CHUNKS)
tiles = -(-ROWS // 128)
keep = (np.random.default_rng(0).random((tiles, tiles)) < 0.3) | np.eye(tiles, dtype=bool)
masks = {
    "Block-causal": causal,
    "A window with a sink": rj.masks.block_causal(FRAME_ROWS, CHUNKS, window=9, sink=3),
    "Block-sparse": causal & rj.BlockSelection(keep[None, None], 128, 128, ROWS, ROWS),
}
figure = Figure(figsize=(8.6, 2.2), layout="constrained")
for axes, (title, mask) in zip(figure.subplots(1, 3), masks.items(), strict=True):
    full, partial = (np.asarray(each)[0, 0] for each in mask.tiles())
    axes.imshow(full + 2 * partial, cmap=ListedColormap(list(COLOURS.values())), vmin=0, vmax=2)
    axes.set(xticks=[], yticks=[], xlabel="keys", ylabel="queries", title=title)
handles = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
figure.legend(handles=handles, loc="outside right center", title="Tiles of 128 x 128", frameon=False)
figure.savefig(Path(__file__).with_name("masks.png"), dpi=110)
