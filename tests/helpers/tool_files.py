"""The toy models and adapters that diffusers and PEFT wrote (torch_files/make_models.py)."""

import functools

import numpy as np

import parity
import rtcwm_jax as rj
from tests.helpers.paths import TORCH_FILES

FOLDER = TORCH_FILES / "models"
KINDS = {"wan": rj.models.Wan, "h3": rj.models.H3}
RECORDED = parity.load(FOLDER / "outputs.safetensors")


def pretrained(name, path=None, **options):
    sizes = {"heads": 2, "text_len": 3} if name == "wan" else {}
    usual = {"dtype": np.float32, "backend": "xla"} | sizes
    return KINDS[name].from_pretrained(FOLDER / name if path is None else path, **usual | options)


def output(model):
    is_h3 = isinstance(model, rj.models.H3)
    conditions = {"picture": None, "proxy": None, "audio": None, "causal": False} if is_h3 else {}
    return model(RECORDED["latents"], 0.625, RECORDED["text"], **conditions)


def torch_weights(model):
    return {key: np.ascontiguousarray(weight.read()) for key, weight in model._torch_weights().items()}


@functools.cache
def native_weights(name):
    return torch_weights(pretrained(name))


def interleaved(tensors):
    """Puts the rows of each qkv, or of its `up`, in the order of MiniMaxAI's shards."""
    rows = np.arange(48).reshape(3, 2, 8).swapaxes(0, 1).ravel()
    return {key: x[rows] if "qkv" in key and x.shape[:1] == (48,) else x for key, x in tensors.items()}
