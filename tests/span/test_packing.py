"""`pack_span` against samples packed one by one."""

import copy
import dataclasses

import chex
import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers.attention import dense_span

GEOMETRY = rj.Geometry(frame_rows=8, chunk_frames=2, span_chunks=3)
GRIDS = {"grid": (2, 4), "proxy_grid": (1, 2), "geometry": GEOMETRY}
HEAD, DUV, AUDIO, VIDEO = (
    np.random.default_rng(rows).normal(size=(2, rows, 3)).astype("f") for rows in (7, 12, 3, 32)
)


@jax.jit
def packed(head, head_rows):
    span = rj.pack_span(head, DUV, AUDIO, VIDEO, head_rows=head_rows, capacity=60, **GRIDS)
    return span, span.unpack(span.x), span.pack(video=VIDEO[:1, :, 0])


@pytest.mark.parametrize("head_rows", [(7, 2), (0, 7)])
def test_each_sample_is_its_parts_then_zeros_and_unpacks_again(head_rows):
    real = (np.arange(7) < np.array(head_rows)[:, None])[..., None]
    span, parts, levels = packed(np.where(real, HEAD, np.nan), np.array(head_rows))
    x, levels, dense = np.asarray(span.x), np.asarray(levels), np.asarray(span.mask.to_dense())
    for sample, rows in enumerate(head_rows):
        alone = np.concatenate([HEAD[sample, :rows], DUV[sample], AUDIO[sample], VIDEO[sample]])
        np.testing.assert_array_equal(x[sample], np.pad(alone, [(0, 13 - rows), (0, 0)]))
        np.testing.assert_array_equal(levels[sample], np.pad(VIDEO[0, :, 0], (rows + 15, 13 - rows)))
        wanted = dense_span(rows, 12, 3, 2, geometry=GEOMETRY, capacity=60)
        np.testing.assert_array_equal(dense[sample, 0], wanted)
    chex.assert_trees_all_equal(
        tuple(parts), (np.pad(HEAD * real, [(0, 0), (0, 6), (0, 0)]), DUV, AUDIO, VIDEO)
    )


def test_positions_put_the_proxy_over_its_video_whatever_the_caption():
    span = packed(HEAD, np.array([7, 2]))[0]
    head, duv, audio, video = map(np.asarray, jax.jit(type(span).unpack)(span, span.positions))
    assert head[1, :3].tolist() == [[-2, 0, 0], [-1, 0, 0], [0, 0, 0]]
    assert audio[1, :, 0].tolist() == [0, 2, 4]
    assert duv[1].tolist() == [[frame, 0.5, x] for frame in range(6) for x in (0.5, 2.5)]
    assert video[0].tolist() == video[1].tolist() == [list(cell) for cell in np.ndindex(4, 2, 4)]
    np.testing.assert_array_equal(span.chunk_positions(), video[:1, :16])
    np.testing.assert_array_equal(span.chunk_positions(rj.DUV), duv[:1, :4])


def test_heads_of_any_length_give_one_pytree_structure():
    def structure(rows):
        span = jax.eval_shape(lambda: rj.pack_span(HEAD[:, :rows], DUV, AUDIO, VIDEO, capacity=60, **GRIDS))
        return jax.tree.flatten(span)

    assert structure(1) == structure(7)


def test_fixed_lengths_give_a_static_mask_and_missing_parts_are_empty():
    @jax.jit
    def pack():
        span = rj.pack_span(None, DUV[:, :4], None, VIDEO[:, :16], static_sees_first=False, **GRIDS)
        return span.mask, span.unpack(span.x)

    mask, parts = pack()
    assert mask == rj.df_mask(0, 12, 0, 1, static_sees_first=False, geometry=GEOMETRY)
    chex.assert_trees_all_equal(tuple(parts), (HEAD[:, :0], DUV[:, :4], AUDIO[:, :0], VIDEO[:, :16]))


@pytest.mark.parametrize("wrong", [8, -1])
def test_a_traced_length_that_the_head_lacks_spoils_that_sample(wrong):
    span = packed(HEAD, np.array([3, wrong]))[0]
    x = span.x[:, :, None]
    out = np.asarray(rj.attention(x, x, x, span.mask, backend="xla"))
    assert np.isfinite(out[0]).all() and np.isnan(out[1]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"video": VIDEO[:, :20]},
            ValueError,
            "video must be whole chunks of 2 frames of 2 x 4 rows, got 20",
        ),
        ({"duv": DUV[:, :4]}, ValueError, "duv must have 2 to 3 chunks for 2 of video, got 1"),
        ({"proxy_grid": None}, ValueError, "proxy_grid must be a frame's"),
        ({"grid": (3, 3)}, ValueError, "8 rows a frame"),
        ({"audio": AUDIO[..., :2]}, ValueError, "audio must be .* same features"),
        ({"audio": np.zeros((3, 3, 3))}, ValueError, "same batch size"),
        ({"head": [HEAD[0], HEAD[1]]}, TypeError, "head must be an array or None, got list"),
        ({"head_rows": [8, 1]}, ValueError, "head_rows must be between 0 and 7, got 8"),
        ({"head_rows": [1, 1, 1]}, ValueError, r"\[batch\] = \[2\], got 3"),
        ({"capacity": 50}, ValueError, "at most capacity=50, got 54"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        rj.pack_span(**{"head": HEAD, "duv": DUV, "audio": AUDIO, "video": VIDEO, **GRIDS, **change})


@pytest.mark.parametrize("rows", [2, 7])
def test_pack_takes_the_head_that_pack_span_took_even_if_its_padding_does_not_fit(rows):
    @jax.jit
    def both(head):
        span = rj.pack_span(head, DUV, AUDIO, VIDEO, head_rows=[2, 1], capacity=50, **GRIDS)
        return span.x, span.pack(head, DUV, AUDIO, VIDEO)

    np.testing.assert_array_equal(*both(HEAD[:, :rows]))


def test_a_short_proxy_leaves_filler_that_no_other_row_sees():
    @jax.jit
    def pack():
        span = rj.pack_span(HEAD, DUV[:, :4], AUDIO, VIDEO[:, :16], **GRIDS)
        return span, span.pack(*(np.ones(part.shape[:2], bool) for part in span.unpack(span.x)))[0]

    span, real = jax.device_get(pack())
    assert isinstance(span, rj.PackedSpan) and np.flatnonzero(~real).tolist() == list(range(11, 19))
    assert not span.x[:, ~real].any() and not np.asarray(span.mask.to_dense())[0, 0][real][:, ~real].any()


def test_pack_and_unpack_refuse_other_sizes():
    span = packed(HEAD, np.array([7, 2]))[0]
    with pytest.raises(ValueError, match=r"\(2, 60\), got \(2, 32, 3\)"):
        span.unpack(VIDEO)
    with pytest.raises(ValueError, match="video must have the span's 32 rows, got 16"):
        span.pack(video=VIDEO[:, :16])


def test_conditions_share_a_compilation_only_if_their_proxies_are_as_long():
    options = {"static_sees_first": False, "geometry": rj.Geometry(1, 1, 3)}

    def structure(proxies, chunks=0, **more):
        parts = (np.zeros((1, rows, 1), np.float32) for rows in (2, proxies, 0, chunks))
        span = jax.eval_shape(lambda: rj.pack_span(*parts, grid=(1, 1), proxy_grid=(1, 1), **options, **more))
        return jax.tree.structure(span.mask)

    # `refresh` reads the proxy's length from the mask, but it takes no span that has video.
    assert len({structure(proxies) for proxies in (1, 2, 2, 3)}) == 3
    assert len({structure(proxies, 1, capacity=9) for proxies in (1, 3)}) == 1


def positions_under(geometry, audio=None):
    video = np.zeros((1, 2 * geometry.chunk_frames, 1), np.float32)
    return jax.jit(lambda: rj.pack_span(None, None, audio, video, grid=(1, 2), geometry=geometry).positions)()


def test_positions_must_be_named_where_both_kinds_are_possible():
    named, unnamed = rj.Geometry(2, positions="frames"), rj.Geometry(2)
    derived = dataclasses.replace(rj.Geometry(chunk_frames=3), frame_rows=2, chunk_frames=10)
    for geometry in (unnamed, copy.deepcopy(unnamed), derived):
        with pytest.raises(ValueError, match=r"positions='h3'\) for the released .* or positions='frames'"):
            positions_under(geometry)
    assert (unnamed, hash(unnamed), unnamed.positions) == (named, hash(named), "frames")
    odd_audio = np.zeros((1, 1, 1), np.float32)
    for positions in (
        positions_under(named),
        positions_under(rj.Geometry(2, 3)),
        positions_under(unnamed, odd_audio),
    ):
        assert np.diff(positions[0, -6::2, 0]).tolist() == [1, 1]
