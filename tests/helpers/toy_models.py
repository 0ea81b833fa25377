"""Whole models at toy size, with every parameter random."""

import jax
import numpy as np
from flax import nnx

import rtcwm_jax as rj

CHANNELS, TEXT_FEATURES = 3, 10
_SHARED = {"features": 24, "ffn_features": 40, "heads": 2, "blocks": 2, "freq_dim": 16}
_SHARED |= {"channels": CHANNELS, "text_features": TEXT_FEATURES}
_H3 = {"head_dim": 16, "refiner_blocks": 1, "audio_channels": 5, "time_hidden": 20, "time_features": 12}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _random(kind, config, options):
    model = nnx.eval_shape(lambda: kind(config, **{"backend": "xla"} | options, rngs=nnx.Rngs(0)))
    weights = {}
    for seed, (key, weight) in enumerate(sorted(model._torch_weights().items())):
        is_matrix, is_gain = len(weight.shape) > 1, "norm" in key and key.endswith("weight")
        weights[key] = normal(seed, *weight.shape) * (np.prod(weight.shape[1:]) ** -0.5 if is_matrix else 0.3)
        weights[key] += is_gain
    model.load_torch(weights)
    return model


def toy_wan(sizes=None, **options):
    return _random(rj.models.Wan, rj.models.WanConfig(**_SHARED | {"text_len": 6} | (sizes or {})), options)


def toy_h3(sizes=None, **options):
    return _random(rj.models.H3, rj.models.H3Config(**_SHARED | _H3 | (sizes or {})), options)


def with_other_weights(model):
    """Returns a changed copy that needs no new compilation."""
    return jax.tree.map(lambda x: jax.device_put(0.9 * np.asarray(x)), model)


def assert_same(got, wanted, tolerance=1e-5):
    """Compares two pytrees, each array against its own largest value."""
    for ours, theirs in zip(*map(jax.tree.leaves, jax.device_get((got, wanted))), strict=True):
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).max(initial=0) <= tolerance * np.abs(theirs).max(initial=0)
