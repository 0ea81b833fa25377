"""`H3`'s stream against its own masked forward. Agreement with the torch code is in parity/."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import rtcwm_jax as rj
from tests.helpers.toy_models import CHANNELS, TEXT_FEATURES, assert_same, normal, toy_h3, with_other_weights

SIZE, PROXY_SIZE, CHUNKS, SIGMAS = (2, 4), (2, 2), 8, (1.0, 0.625)
TEXT, OTHER_TEXT = normal(0, 2, 2, 5, TEXT_FEATURES)
TEXT[1, 3:] = np.nan
CAPTION = {"text_tags": np.array([[1, 0, 0, 1, 1], [0, 1, 1, 9, 9]]), "text_rows": np.array([5, 3])}
STATIC = {"picture": normal(1, 2, CHANNELS, 1, 4, 2), "audio": normal(2, 1, 5, 2, 3)}
NOISE = normal(3, CHUNKS, len(SIGMAS), 2, CHANNELS, 5, *SIZE)
PROXY = normal(4, CHUNKS, 2, CHANNELS, 5, *PROXY_SIZE)
X = NOISE[0, 0]
SMALL = {"blocks": 1, "refiner_blocks": 0}


@pytest.fixture(scope="module")
def h3():
    return toy_h3()


@pytest.fixture(scope="module")
def small():
    return toy_h3(SMALL)


def start(h3, **options):
    return h3.start(TEXT, SIZE, **STATIC, **CAPTION, **options)


def rollout(h3, stream, numbers):
    chunks = []
    for number in numbers:
        chunk, stream = h3.generate(stream, NOISE[number], PROXY[number], sigmas=SIGMAS)
        chunks.append(chunk)
    return np.stack(chunks), stream


def joined(chunks):
    return np.concatenate(chunks, 2)


def test_a_span_of_the_stream_is_the_masked_forward_on_the_history_that_it_keeps(h3):
    """Chunk 0 is kept clean, and each later one as its last step saw it."""
    video, stream = rollout(h3, start(h3), range(6))
    sigma = np.repeat([0, *[SIGMAS[1]] * 5], 5)[None].astype(np.float32)

    def last_guess(history):
        given = {"proxy": joined(PROXY[:6]), **STATIC, **CAPTION}
        return np.split(np.asarray(h3(joined(history), sigma, TEXT, **given)), 6, 2)

    history = [video[0], *NOISE[1:6, 0]]
    for number in range(1, 6):
        sigma[0, 5 * number : 5 * number + 5] = 1
        guess = NOISE[number, 0] + last_guess(history)[number]
        sigma[0, 5 * number : 5 * number + 5] = SIGMAS[1]
        history[number] = (1 - SIGMAS[1]) * guess + SIGMAS[1] * NOISE[number, 1]
        assert_same(video[number], history[number] + SIGMAS[1] * last_guess(history)[number])
    assert stream.chunk == 6


def test_a_stream_reads_its_prompt_with_the_weights_of_its_first_chunk(h3):
    other = with_other_weights(h3)
    assert_same(*(rollout(other, start(model), [0])[0] for model in (h3, other)), 0)


def test_a_stream_slides_with_the_same_bits_after_being_stored_or_after_an_error(h3):
    stream = rollout(h3, start(h3), range(3))[1]
    restored = serialization.from_bytes(start(h3, proxy_size=PROXY_SIZE), serialization.to_bytes(stream))
    with jax.no_tracing():
        stream = rollout(h3, stream, range(3, 6))[1]
    with pytest.raises(ZeroDivisionError):
        h3.generate(stream, NOISE[6], PROXY[6], sigmas=SIGMAS, budget=lambda *_: 1 / 0)
    with jax.no_tracing():
        wanted = rollout(h3, stream, range(6, CHUNKS))[0]
    np.testing.assert_array_equal(rollout(h3, restored, range(3, CHUNKS))[0][3:], wanted)


@pytest.mark.slow
def test_the_public_calls_under_scan_are_generate(h3):
    def chunk(stream, given):
        noise, proxy = given
        stream = h3.push_proxy(stream, proxy)

        def step(guess, level):
            sigma, own = level
            noisy = (1 - sigma) * guess + sigma * own
            velocity, kept = h3.denoise(stream, noisy, sigma)
            return noisy + sigma * velocity, kept

        guess, kept = jax.lax.scan(step, 0 * X, (np.float32(SIGMAS), noise))
        return h3.push(stream, guess, jax.tree.map(lambda x: x[-1], kept)), guess

    scanned = jax.lax.scan(chunk, start(h3, proxy_size=PROXY_SIZE), (NOISE, PROXY))[1]
    assert_same(scanned, rollout(h3, start(h3), range(CHUNKS))[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_new_prompt_replaces_the_conditions_and_keeps_the_video(small):
    """With one block, the video's keys do not depend on the caption, so they are those of a new stream."""
    streams = start(small), small.start(OTHER_TEXT, SIZE, **STATIC, text_rows=4)
    old, new = (small.push(small.push_proxy(stream, PROXY[0]), X) for stream in streams)
    changed = small.new_prompt(old, OTHER_TEXT[:, :4])
    chex.assert_trees_all_equal_shapes(changed, new)
    assert_same(*(rollout(small, x, [1])[0] for x in (changed, new)))
    longer = small.new_prompt(start(small), np.tile(OTHER_TEXT, (1, 2, 1)))
    assert longer.conditions.text_rows.tolist() == [10, 10]


@pytest.mark.parametrize("chunks", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_traced_push_without_its_proxy_gives_nan_from_the_next_chunk(h3, chunks):
    stream = rollout(h3, start(h3), [0])[1] if chunks else start(h3, proxy_size=PROXY_SIZE)
    kept = [(np.ones((2, 10, 2, 16), np.float32),) * 2] * 2
    stream = jax.jit(rj.models.H3.push)(h3, stream, X, kept)
    assert np.isnan(rollout(h3, stream, [1])[0]).all()


def test_folding_is_exact_and_other_levels_are_refused(small):
    folded, sigma = toy_h3(SMALL), np.array([[0, 1, 0.625, 1, 0]], np.float32)
    folded.fold_adaln(SIGMAS)
    given = {"proxy": PROXY[0], **STATIC, **CAPTION, "causal": False}
    run = jax.jit(lambda h3, sigma: h3(X, sigma, TEXT, **given))
    assert_same(run(folded, sigma), run(small, sigma), 1e-6)
    built = nnx.eval_shape(lambda: rj.models.H3(folded.config, backend="xla", rngs=nnx.Rngs(0)))
    assert jax.tree.map(jnp.shape, nnx.state(built)) == jax.tree.map(jnp.shape, nnx.state(folded))
    with pytest.raises(ValueError, match=r"must be 0 or among \(1.0, 0.625\)"):
        folded(X, 0.5, TEXT, **given)
    assert np.isnan(run(folded, sigma / 2)).all()


def test_tables_that_were_folded_for_other_levels_are_refused():
    saved, same, other = (toy_h3(SMALL) for _ in range(3))
    for model, sigmas in ((saved, SIGMAS), (same, SIGMAS), (other, (1.0, 0.5))):
        model.fold_adaln(sigmas)
        nnx.update(model, nnx.state(saved))
    run = jax.jit(lambda h3, sigma: h3(X, sigma, TEXT, proxy=PROXY[0], **STATIC, **CAPTION, causal=False))
    assert np.isnan(run(other, 0.5)).all()
    assert np.isfinite(run(same, 0.625)).all()
    with pytest.raises(ValueError, match=r"folded for the levels \(1, 0.625\).*\(1.0, 0.5\)"):
        forward(other)
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), same)
    assert np.isfinite(forward(rounded, causal=False, **CAPTION)).all()


def test_an_adapter_of_adaln_must_be_merged_before_folding():
    h3 = toy_h3()
    h3.add_lora(rank=1, targets=".*0.adaln.*", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="merge them first"):
        h3.fold_adaln()
    assert h3.config.folded_sigmas is None


@pytest.mark.parametrize(("sigmas", "billions"), [(None, 33.12), (rj.models.SIGMAS, 20.08)])
def test_the_released_size_has_the_released_count(sigmas, billions):
    config = rj.models.H3Config(blocks=1, folded_sigmas=sigmas)
    h3 = nnx.eval_shape(lambda: rj.models.H3(config, rngs=nnx.Rngs(0)))
    whole, block = (sum(x.size for x in jax.tree.leaves(part)) for part in (h3, h3.blocks))
    assert round((whole + 49 * block) / 1e9, 2) == billions


def forward(h3, latents=X, **options):
    return h3(latents, 1, TEXT, **{"proxy": PROXY[0], **STATIC} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h3: forward(h3, X[:, :, :4]), "whole chunks of 5 frames, got 4"),
        (lambda h3: forward(h3, joined(NOISE[:2, 0])), "from 10 to 30 frames for this video, got 5"),
        (lambda h3: forward(h3, proxy=PROXY[0, ..., :1]), "even height and width, got 2 x 1; pad with zeros"),
        (lambda h3: forward(h3, picture=X), "frames=1"),
        (lambda h3: forward(h3, audio=np.ones((1, 5, 6))), "audio_channels=5, stereo=2"),
        (lambda h3: forward(h3, text_tags=[2] * 5), "1 for text and 0 for vision tokens"),
        (lambda h3: forward(h3, text_rows=6), "text_rows must be between 0 and 5"),
        (
            lambda h3: serialization.from_bytes(
                start(h3), serialization.to_bytes(start(h3, proxy_size=PROXY_SIZE))
            ),
            "proxy_size=left out of start",
        ),
        (lambda h3: h3.denoise(start(h3), X, 1), "chunk 0 has no proxy yet"),
        (lambda h3: jax.jit(rj.models.H3.push)(h3, start(h3), X), "chunk 0 has no proxy yet"),
        (lambda h3: h3.generate(start(h3, proxy_size=PROXY_SIZE), NOISE[0], X), "height=2, width=2"),
    ],
)
def test_bad_arguments_are_named(h3, call, message):
    with pytest.raises(ValueError, match=message):
        call(h3)


@pytest.mark.slow
def test_a_budget_applies_from_the_second_chunk_on(small):
    wanted, stream = rollout(small, start(small), range(2))[0], start(small)
    for number in range(2):
        chunk, stream = small.generate(stream, NOISE[number], PROXY[number], sigmas=SIGMAS, budget=0)
        assert (np.abs(chunk - wanted[number]).max() < 1e-5) == (number == 0)


@pytest.mark.slow
def test_an_8_bit_stream_stays_close_past_the_first_slide(small):
    wanted = rollout(small, start(small), range(7))[0]
    video, stream = rollout(small, start(small, quantize=True), range(7))
    assert 1e-4 < np.linalg.norm(video[-1] - wanted[-1]) / np.linalg.norm(wanted[-1]) < 0.02
    assert "quantize=True" in repr(stream)


@pytest.mark.slow
def test_a_step_on_an_8_bit_stream_has_a_gradient(h3):
    def loss(trained):
        stream = h3.push(h3.push_proxy(start(h3, quantize=True), PROXY[0]), X)
        return trained.denoise(h3.push_proxy(stream, PROXY[1]), X, 1.0)[0].sum()

    assert jax.tree.structure(jax.eval_shape(jax.grad(loss), h3)) == jax.tree.structure(h3)
