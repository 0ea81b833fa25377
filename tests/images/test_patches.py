"""`rj.patchify` against a plain NumPy recipe, bit for bit. parity/ compares it with the original itself."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import rtcwm_jax as rj
from rtcwm_jax.images import patches, resize
from rtcwm_jax.images.exact_blend import blend

pytestmark = pytest.mark.optimised  # The bits must survive what the optimiser does.


def fma(a, b, c):
    """Rounds once: the float64 sum is made odd when inexact, so the cast cannot round it a second time."""
    product, c = a.astype(np.float64) * b, np.asarray(c, np.float64)
    total = product + c
    error = np.minimum(product, c) - (total - np.maximum(product, c))
    is_even = total.view(np.int64) % 2 == 0
    return np.where((error != 0) & is_even, np.nextafter(total, np.copysign(np.inf, error)), total).astype(
        "f4"
    )


def resize_first_axis(image, prepare):
    """Only the lines that are read go through `prepare`: widening all of a tall image would take 20 GB."""
    size = len(image)
    source = np.float32(float(np.float32(size / 1008)) * np.arange(0.5, 1008) - 0.5).clip(0)
    weight, first = (source % 1)[:, None, None], source.astype(int)
    return fma(prepare(image[first]), 1 - weight, prepare(image[(first + 1).clip(0, size - 1)]) * weight)


def widened(rows):
    return resize_first_axis(rows.swapaxes(0, 1), lambda columns: columns / np.float32(255)).swapaxes(0, 1)


def expected_patches(rgb):
    pixels = (resize_first_axis(rgb[..., :3], widened) - 0.5) / 0.5
    rows = np.einsum("aiybjxc->abijcyx", pixels.reshape(3, 24, 14, 3, 24, 14, 3)).reshape(9, 576, 588)
    return np.pad(rows, [(0, 0), (0, 0), (0, 20)])


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert np.count_nonzero(np.asarray(got).view(np.uint32) != expected.view(np.uint32)) == 0


IMAGE = noise(33, 51, 4)


@pytest.fixture(scope="module")
def expected():
    return expected_patches(IMAGE)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 3, 3), (5, 2017, 4), (701, 1001, 3)])
def test_any_size(shape):
    assert_same_bits(rj.patchify(noise(*shape)), expected_patches(noise(*shape)))


def test_every_byte_is_divided_exactly():
    levels = np.arange(256, dtype=np.uint8)
    assert_same_bits(jax.jit(resize._unit_scale)(levels), levels / np.float32(255))


def png_rows(image):
    """Returns rows as a PNG decoder leaves them, each after a filter byte."""
    return np.pad(image.reshape(len(image), -1), [(0, 0), (1, 0)])[:, 1:].reshape(image.shape)[..., :3]


VIEWS = {
    "rgb_of_rgba": lambda image: image[..., :3],
    "png_rows": png_rows,
    "bottom_up_bgr": lambda image: image[::-1, :, 2::-1].copy()[::-1, :, ::-1],
    "planar": lambda image: image.transpose(2, 0, 1).copy().transpose(1, 2, 0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_host_view_is_uploaded_without_a_copy(name, expected):
    view = VIEWS[name](IMAGE)
    uploaded, _ = patches._buffer(view)
    assert uploaded.flags.c_contiguous and np.shares_memory(uploaded, view)
    assert_same_bits(rj.patchify(view), expected)


def test_small_crop_does_not_upload_the_whole_picture(expected):
    crop = np.pad(IMAGE, [(5, 5), (200, 200), (0, 0)])[5:-5, 200:-200]
    assert patches._buffer(crop)[0].size == IMAGE.size
    assert_same_bits(rj.patchify(crop), expected)


def test_an_image_uploaded_in_pieces_is_whole(monkeypatch, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(patches, "_PIECE_BYTES", 100)
    assert len({piece.size for piece in patches._pieces(IMAGE)}) == 2
    assert_same_bits(rj.patchify(IMAGE), expected)


def aligned(image):
    """Returns a copy at a multiple of 64, which JAX reads where it lies."""
    memory = np.zeros(image.size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: image.size].reshape(image.shape)
    copy[:] = image
    return copy


def test_a_decoder_may_reuse_its_frame_buffer_at_once():
    image = noise(701, 1001, 3)
    frame = aligned(image)
    results = []
    for _ in range(3):
        frame[:] = image
        results.append(rj.patchify(frame))
        frame[:] = 0
    assert_same_bits(np.stack(results), np.stack([expected_patches(image)] * 3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "RGBX", "RGBa", "CMYK", "YCbCr", "HSV", "LAB", "P", "PA"])
def test_a_pil_image_gives_the_patches_of_its_colours(mode):
    colours = np.uint8(
        [[[204, 102, 51], [102, 102, 204], [102, 153, 102]]] * 2
    )  # These are all in PIL's default palette.
    image = Image.fromarray(colours).convert({"PA": "P", "RGBa": "RGBA"}.get(mode, mode)).convert(mode)
    if mode == "P":
        image.info["transparency"] = bytes([128] * 256)
    # The other colour spaces lose a few levels on the way there and back.
    np.testing.assert_allclose(rj.patchify(image), rj.patchify(colours), atol=12 / 255)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "La"])
def test_a_grey_pil_image_fills_all_three_channels(mode):
    grey = np.uint8([[0, 255, 0], [255, 255, 0]])
    image = Image.fromarray(grey).convert({"La": "LA"}.get(mode, mode)).convert(mode)
    assert_same_bits(rj.patchify(image), np.asarray(rj.patchify(np.stack([grey] * 3, axis=-1))))


def test_bands(expected):
    assert_same_bits(np.concatenate([rj.patchify(jnp.asarray(IMAGE), band) for band in range(3)]), expected)


def test_under_vmap(expected):
    first, second = jax.vmap(rj.patchify)(np.stack([IMAGE, np.full_like(IMAGE, 255)]))
    assert_same_bits(first, expected)
    np.testing.assert_allclose(second[..., :588], 1, atol=1e-6)


def test_inside_a_larger_jit(expected):
    @jax.jit
    def embed(inverted, weights):
        rows = rj.patchify(255 - inverted)
        return rows, rows + 0.3, rows @ weights

    rows, shifted, _ = embed(255 - IMAGE, np.ones((608, 2), np.float32))
    assert_same_bits(rows, expected)
    assert_same_bits(shifted, expected + np.float32(0.3))


def test_where_no_compiler_fuses_a_multiply_add(expected):
    folded_as_a_constant = jax.jit(lambda: rj.patchify(IMAGE, 1))()
    with jax.disable_jit():
        one_operation_at_a_time = rj.patchify(IMAGE, 1)
    assert_same_bits(folded_as_a_constant, expected[3:6])
    assert_same_bits(one_operation_at_a_time, expected[3:6])


def test_with_64_bit_types_and_strict_promotion(expected):
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same_bits(rj.patchify(IMAGE), expected)


def test_blend_rounds_once_with_and_without_contraction():
    random = np.random.default_rng(0)
    a, w, c = (random.random((3, 1 << 16)) * 2.0 ** -random.integers(0, 30, (3, 1 << 16))).astype(np.float32)
    # These sums are close to a tie, where rounding twice goes wrong: (1 + x)(1 - x) is just below 1.
    hair = np.arange(1, 257) * 2.0**-23
    a[:256], w[:256], c[:256] = (1 + hair) * 2.0**-24, 1 - hair, 1 + hair
    assert (np.float32(a.astype(np.float64) * w + c) != fma(a, w, c)).sum() > 50
    operands = [jnp.asarray(x) for x in (a, w, c, np.where(np.arange(c.size) < 256, 1, w[::-1]))]
    one_operation_at_a_time, fused = blend(*operands), jax.jit(blend)(*operands)
    for got in (one_operation_at_a_time, fused):
        assert_same_bits(got, fma(a, w, c * np.asarray(operands[3])))


@pytest.mark.parametrize(
    ("rgb", "error", "advice"),
    [
        (IMAGE / np.float32(255), TypeError, "got float32. Pass the decoded bytes"),
        (IMAGE.astype(np.uint16), TypeError, "must be uint8, got uint16"),
        ("picture.png", TypeError, "Pass the decoded bytes"),
        (IMAGE[..., 0], ValueError, "For a grey image, pass np.stack"),
        (np.asarray(Image.new("P", (3, 2))), ValueError, "pass the image itself"),
        *((Image.new(mode, (3, 2)), TypeError, f"mode {mode!r}") for mode in ("I", "I;16", "F")),
        (IMAGE[..., :1], ValueError, "For a grey image"),
        (IMAGE[..., :2], ValueError, "Convert the image to RGB"),
        (IMAGE.transpose(2, 0, 1), ValueError, "pass rgb.transpose(1, 2, 0)"),
        (IMAGE[None], ValueError, "use jax.vmap"),
        (IMAGE[:0], ValueError, "at least one pixel"),
        (np.broadcast_to(np.uint8(0), (2**15, 2**15, 3)), ValueError, "less than 2 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_image_says_what_to_pass(rgb, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        rj.patchify(rgb)


@pytest.mark.parametrize("band", [-1, 3, 1.0, "0"])
def test_wrong_band(band):
    with pytest.raises(ValueError, match="band must be None or a static integer from 0 to 2"):
        rj.patchify(IMAGE, band)
