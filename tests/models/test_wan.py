"""`Wan`'s stream against its own masked forward. Agreement with the torch models is in parity/."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import rtcwm_jax as rj
from rtcwm_jax.models.wan_block import modulated
from tests.helpers.toy_models import CHANNELS, TEXT_FEATURES, assert_same, normal, toy_wan, with_other_weights

SIZE, ROWS, WINDOW, SINK, FRAMES = (2, 4), 2, 5, 1, 2
TEXT, OTHER_TEXT = normal(0, 2, 2, 4, TEXT_FEATURES)
SIGMAS = (1.0, 0.6)
NOISE = normal(1, 6, len(SIGMAS), 2, CHANNELS, FRAMES, *SIZE)
X = NOISE[0, 0]
FIRST = np.array([True, False])


@pytest.fixture(scope="module")
def wan():
    return toy_wan()


def start(wan, text=TEXT):
    return wan.start(text, SIZE, window=WINDOW, sink=SINK)


def rollout(wan, stream, noises, **options):
    chunks = []
    for noise in noises:
        chunk, stream = wan.generate(stream, noise, sigmas=SIGMAS, **options)
        chunks.append(chunk)
    return np.concatenate(chunks, 2), stream


def test_a_stream_past_its_window_is_the_teacher_forced_forward(wan):
    video, stream = rollout(wan, start(wan), NOISE)
    mask, guess = rj.masks.teacher_forcing(ROWS, [FRAMES] * 6, window=WINDOW, sink=SINK), 0
    for sigma, noise in zip(SIGMAS, np.concatenate(NOISE, 3), strict=True):
        noisy = (1 - sigma) * guess + sigma * noise
        guess = noisy - sigma * np.asarray(wan(noisy, sigma, TEXT, mask, clean=video))
    assert_same(video, guess)
    assert stream.frames.tolist() == [12, 12]


def test_generate_consumes_its_stream_and_compiles_once(wan):
    first, text = start(wan), jnp.asarray(TEXT)
    stream = rollout(wan, first, NOISE[:1])[1]
    with jax.no_tracing():
        rollout(wan, stream, NOISE)
    assert all(x.is_deleted() for x in jax.tree.leaves(first)) and not text.is_deleted()
    with pytest.raises(ValueError, match="consumed by an earlier call"):
        rollout(wan, first, NOISE)


def test_a_restarted_sample_starts_anew_while_the_other_goes_on(wan):
    wanted = (
        rollout(wan, start(wan), NOISE)[0][1, :, 6:],
        rollout(wan, start(wan, OTHER_TEXT), NOISE[3:])[0][0],
    )
    spoiled = np.where(FIRST[:, None, None, None, None], np.nan, NOISE[:3])
    stream = wan.restart(rollout(wan, start(wan), spoiled)[1], FIRST, OTHER_TEXT)
    video, stream = rollout(wan, stream, NOISE[3:])
    assert_same((video[1], video[0]), wanted)
    assert stream.frames.tolist() == [6, 12]


def test_a_stream_reads_its_prompt_with_the_weights_of_each_call(wan):
    other = with_other_weights(wan)
    restarted = wan.restart(rollout(wan, start(wan), NOISE[:1])[1], np.array([True, True]), OTHER_TEXT)
    for stream, text in ((start(wan), TEXT), (restarted, OTHER_TEXT)):
        assert_same(*(rollout(other, x, NOISE[:2])[0] for x in (stream, start(other, text))), 0)


def test_a_stream_s_own_prompt_may_be_given_again(wan):
    for again in (wan.new_prompt, lambda stream, text: wan.restart(stream, FIRST, text)):
        stream = start(wan)
        text = np.array(stream.text)
        np.testing.assert_array_equal(again(stream, stream.text).text, text)


def test_a_traced_sigma_out_of_range_gives_nan_for_its_sample(wan):
    forward = jax.jit(lambda sigma: wan(X, sigma, TEXT))
    for wrong in (750, -0.5):
        flow = np.asarray(forward(np.float32([[wrong], [1 + 2e-7]])))
        assert np.isnan(flow[0]).all() and np.isfinite(flow[1]).all()
    assert_same(wan(X, np.float32([[1], [1 + 2e-7]]), TEXT)[1], flow[1])


def test_a_stored_stream_goes_on_with_the_same_bits(wan):
    stream = rollout(wan, start(wan), NOISE[:3])[1]
    state, stored = serialization.to_state_dict(stream), serialization.to_bytes(stream)
    assert {"caches.1.sink_k", "caches.0.frames", "text", "latents"} <= state["arrays"].keys()
    restored = serialization.from_bytes(start(wan, OTHER_TEXT), stored)
    np.testing.assert_array_equal(*(rollout(wan, x, NOISE[3:])[0] for x in (restored, stream)))
    with pytest.raises(ValueError, match="has version 99"):
        serialization.from_state_dict(start(wan), state | {"version": 99})


def test_a_pickled_model_and_stream_go_on_with_the_same_bits(wan):
    pair = wan, rollout(wan, start(wan), NOISE[:1])[1]
    np.testing.assert_array_equal(
        *(rollout(*x, NOISE[1:2])[0] for x in (pickle.loads(pickle.dumps(pair)), pair))
    )


def test_an_export_takes_a_stream(wan):
    stream = jax.eval_shape(start, wan)
    stored = jax.export.export(jax.jit(lambda stream: stream))(stream).serialize()
    assert jax.export.deserialize(stored).out_tree == jax.tree.structure(stream)


@pytest.mark.parametrize(
    ("keep_sink", "chunks"),
    [(False, 4), (False, 0), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(True, 4), (True, 1)])],
)
def test_a_new_prompt_runs_the_last_frames_again_unmasked(wan, keep_sink, chunks):
    frames = chunks * FRAMES
    past, unchanged = np.split(rollout(wan, start(wan), NOISE[: chunks + 1])[0], [frames], 2)
    stream = rollout(wan, start(wan), NOISE[:chunks])[1] if chunks else start(wan)
    old_sinks = jax.device_get([(cache.sink_k, cache.sink_v) for cache in stream.caches])
    stream = wan.new_prompt(stream, OTHER_TEXT, keep_sink=keep_sink, where=FIRST)
    assert stream.frames.tolist() == [frames] * 2

    # Only differences of time count, so the frames can start a stream, with the old sink moved back as far.
    rerun, fresh = past[:, :, -WINDOW:], start(wan, OTHER_TEXT)
    if keep_sink and frames > WINDOW:
        rope, back = wan.blocks[0].self_attn.rope, rerun.shape[2] - frames
        moved = [(rope(k, np.zeros((1, ROWS, 3)), start=back), v) for k, v in old_sinks]
        fresh, rerun = wan.push(fresh, rerun[:, :, :SINK], moved), rerun[:, :, SINK:]
    fresh = wan.push(fresh, rerun) if frames else fresh
    got, wanted = (rollout(wan, x, [NOISE[chunks]])[0] for x in (stream, fresh))
    assert_same((got[0], got[1]), (wanted[0], unchanged[1]))


def test_the_modulation_s_own_derivative_is_that_of_its_formula():
    def formula(x, shift, scale):
        normed = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return normed * (1 + scale.repeat(3, 1)) + shift.repeat(3, 1)

    primals, tangents = ((normal(n, 2, 6, 8) + 1, *normal(n + 1, 2, 1, 2, 8)) for n in (4, 6))
    assert_same(*(jax.jit(jax.jvp, static_argnums=0)(f, primals, tangents) for f in (modulated, formula)))


class Steered(nnx.Module):
    def __init__(self, block):
        self.block = block

    def __call__(self, x, context):
        x, kept = self.block(x, context)
        return x + context.extra, kept


@pytest.mark.slow
def test_a_wrapped_block_gets_extra_a_key_gives_normal_noise_and_samples_can_wait():
    wan, action, key = toy_wan({"blocks": 1}), normal(3, 24), jax.random.key(3)
    wan.blocks[0], x = Steered(wan.blocks[0]), jax.random.normal(key, (1, *X.shape))[0]
    flow = wan(x, 1.0, TEXT, extra=action)
    assert np.abs(flow - wan(x, 1.0, TEXT, extra=0 * action)).max() > 0.1
    chunk, stream = wan.generate(start(wan), key, frames=FRAMES, sigmas=[1], where=FIRST, extra=action)
    assert_same(chunk, x - flow)
    assert stream.frames.tolist() == [FRAMES, 0] and not stream.latents[1].any()


class Miswired(nnx.Module):
    def __init__(self, blocks, call):
        self.blocks, self.call, self.rngs = nnx.List(blocks), call, nnx.Rngs(0)

    def __call__(self, x, context):
        return self.call(x, self.rngs)


@pytest.mark.parametrize(
    ("inner", "call", "error", "message"),
    [
        (2, lambda x, _: (x, None), ValueError, r"blocks\[0\] holds several WanBlocks"),
        (1, lambda x, _: x, TypeError, r"blocks\[0\] must return \(x, kept\)"),
        (0, lambda x, rngs: (rngs.normal(x.shape), None), ValueError, "changed its own state"),
        (0, lambda x, _: (x, None), ValueError, r"what blocks\[0\] kept must be the \(k, v\)"),
    ],
)
def test_a_block_that_breaks_the_contract_is_named(wan, inner, call, error, message):
    wan = nnx.clone(wan)
    wan.blocks = nnx.List([Miswired([*wan.blocks][:inner], call)])
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: wan.denoise(start(wan), X, 1))


@pytest.mark.slow
def test_remat_saves_less():
    def saved(wan):
        return jax.vjp(lambda wan: wan(X, 0.5, TEXT), wan)[1]

    models = (toy_wan({"blocks": 1}, remat=remat) for remat in (False, True))
    plain, remat = (len(jax.tree.leaves(jax.eval_shape(saved, wan))) for wan in models)
    assert remat < plain


def test_the_released_size_has_the_released_count_and_bfloat16_stays_bfloat16():
    config = rj.models.WanConfig(blocks=1)
    wan = nnx.eval_shape(lambda: rj.models.Wan(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    whole, block = (sum(x.size for x in jax.tree.leaves(part)) for part in (wan, wan.blocks))
    assert whole + 29 * block == 1_418_996_800
    stream = jax.eval_shape(lambda wan: wan.start(np.zeros((1, 9, 4096), np.float32), (60, 104)), wan)
    assert (stream.text.dtype, stream.text.shape) == (jnp.bfloat16, (1, 512, 4096))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda wan: wan(X, np.ones(2), TEXT), ValueError, r"pass sigma\[:, None\] for each sample"),
        (lambda wan: wan(X, 937.5, TEXT), ValueError, "is not a timestep"),
        (lambda wan: wan(X, np.ones((), jnp.bfloat16), TEXT), TypeError, "too coarse for a timestep"),
        (lambda wan: wan(X.swapaxes(1, 2), 1, TEXT), ValueError, r"latents must be \[batch, channels=3,"),
        (lambda wan: wan(X[..., :3], 1, TEXT), ValueError, "even height and width, got 2 x 3"),
        (lambda wan: wan(X, 1, TEXT, clean=X), ValueError, "clean needs a mask"),
        (lambda wan: wan(X, 1, np.tile(TEXT, (1, 2, 1))), ValueError, "at most text_len=6 rows, got 8"),
        (lambda wan: wan.generate(None, NOISE[0]), TypeError, "must be the WanStream"),
        (lambda wan: wan.generate(start(wan), NOISE[0]), ValueError, r"\[steps=4, batch=2,"),
        (lambda wan: wan.push(start(toy_wan({"text_len": 7})), X), ValueError, "text_len=7, not 6"),
        (lambda wan: wan.generate(start(wan), 0), TypeError, "if it is not one PRNG key"),
        (lambda wan: wan.denoise(start(wan), X.swapaxes(3, 4), 1), ValueError, "height=2, width=4"),
        (lambda wan: wan.push(start(wan), X, [(np.ones((2, 2, 2, 12)),) * 2] * 2), ValueError, "'s 4 rows"),
        (lambda wan: wan.restart(start(wan), [0, 1]), TypeError, "a boolean for each sample"),
        (lambda wan: rj.models.WanConfig(blocks=0), ValueError, "blocks must be between 1"),
    ],
)
def test_bad_arguments_are_named(wan, call, error, message):
    with pytest.raises(error, match=message):
        call(wan)


@pytest.mark.slow
def test_a_budget_reaches_every_pass_of_a_chunk(wan):
    """A step that keeps only its own blocks is a stream whose window is one chunk."""

    def own_chunk(scores, key_frames):
        return (key_frames > key_frames.max(1, keepdims=True) - FRAMES)[:, None, None]

    video, stream = rollout(wan, start(wan), NOISE[:2], budget=own_chunk)
    alone, short = rollout(wan, wan.start(TEXT, SIZE, window=FRAMES), NOISE[:2])
    assert_same(video, alone)
    assert_same(stream.caches[1]._recent.v[:, FRAMES * ROWS :], short.caches[1]._recent.v)


@pytest.mark.slow
def test_an_8_bit_stream_stays_close_resumes_and_lets_a_sample_keep_its_prompt(wan):
    wanted = rollout(wan, start(wan), NOISE[:4])[0]
    video, stream = rollout(wan, wan.start(TEXT, SIZE, window=WINDOW, sink=SINK, quantize=True), NOISE[:4])
    assert 1e-4 < np.linalg.norm(video - wanted) / np.linalg.norm(wanted) < 0.02
    before = jax.device_get(serialization.from_bytes(stream, serialization.to_bytes(stream)))
    after = wan.new_prompt(stream, OTHER_TEXT, where=FIRST)
    for old, new in zip(*map(jax.tree.leaves, jax.device_get((before, after))), strict=True):
        np.testing.assert_array_equal(old[1], new[1])
