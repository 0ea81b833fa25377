"""Draw the manual's picture of the released model's mask: `python docs/images/make_mask.py`."""

from pathlib import Path

from matplotlib.figure import Figure

import rtcwm_jax as rj

mask = rj.df_mask(head_rows=3655, duv_rows=1980, audio_rows=340, n_chunks=6)
figure = Figure(figsize=(11.5, 6.2), layout="constrained")
whole, corner = figure.subplots(1, 2)
rj.plot_mask(mask, ax=whole)
rj.plot_mask(mask, ax=corner, queries=(3200, 6656), keys=(3200, 6656))
corner.set_title("Closer: the proxy chunks, between the caption and the audio", fontsize=9)
figure.savefig(Path(__file__).with_name("mask.png"), dpi=130)
