"""Draw the glossary's picture of a span: `python docs/images/make_span.py`."""

from pathlib import Path

from matplotlib.figure import Figure

import rtcwm_jax as rj

COLOURS = {rj.STATIC: "#8a8f98", rj.DUV: "#d98e2b", rj.VIDEO: "#2f6fb3"}
# Not to scale: at the real size the proxy chunks would be too thin to number.
runs, rows = rj.span_runs(5, 6, 2, 6, geometry=rj.Geometry(frame_rows=4, chunk_frames=1))
capacity = rows + 4
askers = {"The span": None, "Video chunk 2 sees": (rj.VIDEO, 2), "Proxy chunk 2 sees": (rj.DUV, 2)}

figure = Figure(figsize=(10, 2.9), layout="constrained")
axes = figure.subplots()
for line, asker in enumerate(askers.values()):
    for start, end, role, chunk in runs:
        is_seen = asker is None or rj.df_allows(*asker, role, chunk, True)
        axes.barh(line, end - start, 0.7, left=start, color=COLOURS[role] if is_seen else "#eceef1", ec="w")
        name = str(chunk) if role != rj.STATIC else "audio" if start else "head"
        axes.text((start + end) / 2, line, name, ha="center", va="center", color="w" if is_seen else "#999")
    axes.barh(line, capacity - rows, 0.7, left=rows, color="w", ec="#bbb", hatch="//")
for x, text in [
    (2.5, "caption and\npicture"),
    (8, "proxy chunks\n(DUV)"),
    (25, "video chunks"),
    (rows + 2, "padding, up to\nthe capacity"),
]:
    axes.text(x, -0.45, text, ha="center", va="bottom")
axes.set(xlim=(0, capacity + 0.5), ylim=(2.5, -1.1), xticks=[], xlabel="rows (not to scale)")
axes.set_yticks(range(len(askers)), askers)
axes.tick_params(length=0)
axes.spines[:].set_visible(False)
figure.savefig(Path(__file__).with_name("span.png"), dpi=130)
