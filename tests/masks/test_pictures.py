"""`plot_mask` and the notebook display, read back from the figure."""

import base64
import re
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import rtcwm_jax as rj
from rtcwm_jax.masks.block_selection import pair_mask
from tests.helpers.attention import REAL_SPAN, TOY, TOY_SPAN, dense_runs, dense_span
from tests.helpers.paths import ROOT

REAL = rj.df_mask(*REAL_SPAN)
KEEP = np.random.default_rng(0).random((2, 3, 4, 7)) < 0.5
ALLOWS = [[1, 0, 1], [0, 1, 0]]


def drawn(figure, word):
    """Returns which cells have a colour whose name in the legend starts with `word`."""
    (ax,) = figure.axes
    colours = [
        patch.get_facecolor() for patch in ax.get_legend().get_patches() if patch.get_label().startswith(word)
    ]
    pixels = np.asarray(ax.images[0].get_array())
    return (pixels[:, :, None] == np.round(255 * np.reshape(colours, (-1, 4)))).all(-1).any(-1)


def names(axis):
    return [
        label.get_text()
        for _, label in sorted(zip(axis.get_minorticklocs(), axis.get_minorticklabels(), strict=False))
    ]


def test_the_real_span_shows_its_tiles_labels_and_work():
    figure = rj.plot_mask(REAL)
    for word, tiles in zip(("full", "partial"), REAL.tiles(), strict=True):
        np.testing.assert_array_equal(drawn(figure, word), tiles[0, 0])
    assert names(figure.axes[0].yaxis) == ["static", "proxy 0-5", "static", *(f"video {c}" for c in range(6))]
    for figures in (
        "56.2% of pairs",
        "45,405 of 80,089 tiles",
        "1,040 partial",
        "377.2 GFLOP",
        "1.0% of tile work",
    ):
        assert figures in figure.axes[0].get_title()


@pytest.mark.parametrize(
    ("mask", "options", "wanted"),
    [
        (rj.DenseDF(*TOY_SPAN, geometry=TOY), {}, dense_span(*TOY_SPAN)),
        (
            rj.df_mask(
                [37, 2],
                60,
                5,
                7,
                first_chunk=[0, 2],
                static_sees_first=[1, 0],
                geometry=TOY,
                capacity=460,
            ),
            {"sample": 1},
            dense_span(2, 60, 5, 7, 2, False, capacity=460),
        ),
        (rj.df_mask(0, 0, 0, 0, capacity=5), {}, np.zeros((5, 5), bool)),
        (rj.run_mask([3, 4], ALLOWS, kv_lengths=[2, 0, 5]), {}, dense_runs([3, 4], [2, 0, 5], ALLOWS)),
        (
            rj.run_mask([[3, 4], [1, 2]], ALLOWS, kv_lengths=[2, 1, 5], capacity=9),
            {"sample": 1},
            dense_runs([1, 2], [2, 1, 5], ALLOWS, 9, 9),
        ),
        (
            rj.BlockSelection(KEEP, 8, 4, 30, 25),
            {"sample": 1, "head": 2},
            np.kron(KEEP[1, 2], np.ones((8, 4)))[:30, :25],
        ),
        (
            ~rj.masks.documents([[3, 4], [1, 2]], capacity=7) & rj.masks.causal(7),
            {"sample": 1},
            dense_runs([1, 2], [1, 2], [[0, 0], [1, 0]], 7, 7),
        ),
        (rj.masks.documents(segment_ids=[7, 7, 3]), {}, dense_runs([2, 1], [2, 1], np.eye(2))),
        (KEEP & rj.masks.causal(4, kv_rows=7), {"sample": 1, "head": 2}, KEEP[1, 2] & np.tri(4, 7, 3, bool)),
        (KEEP, {"head": 1, "block_q": 2}, KEEP[0, 1]),
        (REAL, {"queries": (3983, 3987), "keys": (3984, 3986)}, [[1, 0], [1, 0], [1, 1], [1, 1]]),
    ],
)
def test_up_close_every_kind_of_mask_shows_its_pairs(mask, options, wanted):
    np.testing.assert_array_equal(drawn(rj.plot_mask(mask, **options), "allowed"), wanted)


def test_more_tiles_than_pixels_are_thinned_and_still_counted():
    figure = rj.plot_mask(rj.run_mask([4680] * 7, np.tri(7, dtype=bool)), block_q=8, block_kv=8)
    assert max(figure.axes[0].images[0].get_array().shape) <= 1024
    assert f"{28 * 585**2:,} of {4095**2:,} tiles" in figure.axes[0].get_title()


def test_labels_name_the_runs_of_a_combination_and_stay_text():
    labels = ["$\\nonsense$", "<b>", "a $5 bill"]
    mask = rj.masks.causal(40) & rj.run_mask([10, 10, 10], np.tri(3, dtype=bool), labels=labels, capacity=40)
    (ax,) = rj.plot_mask(mask).axes
    assert names(ax.xaxis) == names(ax.yaxis) == [*labels, "padding"]
    assert f"{465 / 1600:.1%} of pairs" in ax.get_title()
    assert "<b>" not in mask._repr_html_()  # Drawing the first label as mathematics would raise.


def test_many_runs_and_boolean_arrays_take_few_bytes_an_entry():
    allows = np.tri(1024, dtype=bool)
    for mask in (pair_mask(allows[None, None], 1024, 1024), rj.run_mask([2] * 1024, allows)):
        tracemalloc.start()
        mask._outline(0, 0).layout.tile_map(128, 128)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * allows.size


def test_it_draws_into_given_axes():
    figure = Figure()
    assert rj.plot_mask(REAL, ax=figure.subplots()) is figure


def test_a_notebook_shows_the_summary_and_a_png():
    page = REAL._repr_html_()
    assert f"<code>{REAL!r}</code>" in page
    assert base64.b64decode(re.search('base64,(.*?)"', page)[1]).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": 1}, "sample must be between 0 and 0, got 1"),
        ({"keys": (5, 5)}, "the end row of keys must be between 6 and 36215, got 5"),
        ({"queries": 100}, r"queries must be \(first row, end row\)"),
        ({"block_q": 1, "block_kv": 1}, "zoom with queries="),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        rj.plot_mask(REAL, **options)


def test_traced_and_invalid_masks_are_refused():
    with pytest.raises(ValueError, match="must be concrete"):
        jax.eval_shape(rj.plot_mask, rj.run_mask([3], [[1]], capacity=4))
    with pytest.raises(ValueError, match="fit in 4 rows"):
        rj.plot_mask(jax.jit(lambda rows: rj.run_mask([rows], [[1]], capacity=4))(5))


def test_flax_and_matplotlib_load_only_when_asked_for():
    script = """
import sys, rtcwm_jax as rj
assert not {"flax", "matplotlib"} & set(sys.modules) and {"nn", "plot_mask"} <= set(dir(rj))
rj.plot_mask(rj.run_mask([3], [[1]]))
assert "matplotlib" in sys.modules and not {"flax", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
