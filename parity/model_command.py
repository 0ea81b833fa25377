"""`python -m parity model`: runs a user's checkpoint here and in diffusers, on the same random inputs."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import rtcwm_jax as rj
from rtcwm_jax.checkpoints.state_dicts import select, some
from rtcwm_jax.models.pretrained import _locate

SIGMA, FRAMES, SIZE, TEXT_ROWS = 5 / 8, 3, (8, 12), 16
# These bound the relative L2 error. They leave room for rounding through 50 blocks.
LIMITS = {"float32": 1e-3, "bfloat16": 5e-2}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compare(path: Path, dtype: str, **options: Any) -> bool:
    """Prints how far our output is from diffusers' in float32, and returns whether they agree.

    `options` go to `from_pretrained`. Both sides share the reading of the file and the choice of its network.
    """
    from parity import diffusers_model

    source, config = _locate(path, {})
    tensors = {name: tensor for name, (_, tensor) in select(source, network=options.get("network")).items()}
    is_wan = "patch_embedding.weight" in tensors
    if not is_wan and "token_refiner.final_norm.weight" not in tensors:
        raise ValueError(f"{path} must hold a Wan or an H3 transformer, but its keys are {some(tensors)}")
    if foreign := options.keys() & {"qkv_order" if is_wan else "heads"}:
        raise ValueError(f"--{foreign.pop().replace('_', '-')} is not for {'Wan' if is_wan else 'H3'}")
    kind: Any = rj.models.Wan if is_wan else rj.models.H3
    model = kind.from_pretrained(path, dtype=dtype, **options)
    sizes = model.config
    print(sizes, flush=True)
    latents, text = _normal(1, sizes.channels, FRAMES, *SIZE), _normal(1, TEXT_ROWS, sizes.text_features)
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        if is_wan:
            text = text[:, : sizes.text_len]
            ours = np.asarray(model(latents, SIGMA, text), np.float64)
            del model
            # diffusers' pipeline pads the prompt, where ours leaves that to the model.
            padded = np.pad(text, [(0, 0), (0, sizes.text_len - text.shape[1]), (0, 0)])
            config |= {"num_heads": options["heads"]} if "heads" in options else {}
            theirs = diffusers_model.wan(tensors, config, latents, SIGMA, padded)
        else:
            given = {
                "picture": _normal(1, sizes.channels, 1, *SIZE),
                "proxy": _normal(1, sizes.channels, FRAMES, 4, 6),
                "audio": _normal(1, sizes.audio_channels, 2, 5),
            }
            ours = np.asarray(model(latents, SIGMA, text, **given, causal=False), np.float64)
            del model
            interleaved = options.get("qkv_order") == "interleaved"
            theirs = diffusers_model.h3(
                tensors, config, latents, SIGMA, text, interleaved=interleaved, **given
            )
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    largest, agrees = np.abs(ours - theirs).max() / np.abs(theirs).max(), bool(error <= LIMITS[dtype])
    print(f"{kind.__name__} in {dtype}, against diffusers in float32")
    print(f"relative L2 error {error:.1e}, largest error {largest:.1e} of the largest value")
    print(f"they {'agree' if agrees else 'DIFFER'}: the limit is {LIMITS[dtype]:g}")
    for name in sorted(options.keys() & {"heads", "qkv_order"}):
        print(f"both sides took your --{name.replace('_', '-')}, so this does not show that it is right")
    return agrees
