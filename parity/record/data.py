"""Cases from the original validators and image path."""

import hashlib
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from parity.fixture_format import noise
from parity.record.attention import Cases

IMAGE_SHAPES = (
    (1080, 1920, 4),
    (1008, 1008, 3),
    (720, 1280, 3),
    (1500, 1100, 4),
    (333, 517, 3),
    (1008, 2000, 3),
)
LATENT, HIDDEN, TEXT = (1, 3, 16, 60, 104), (1, 4680, 1536), (1, 512, 12, 128)

Tensors = dict[str, Any]


def _schema() -> Any:
    return importlib.import_module("self_forcing.predictor_schema")


def constants() -> Cases:
    yield "schema", {"values": {name: value for name, value in vars(_schema()).items() if name.isupper()}}


def _filled(shape: tuple[int, ...], last: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Returns ones but for the last element. All strides are 1, so it takes only a few kilobytes."""
    storage = torch.ones(sum(shape) - len(shape) + 1, dtype=dtype)
    storage[-1] = last
    return storage.as_strided(shape, [1] * len(shape))


def _bf16_variants(shape: tuple[int, ...]) -> Tensors:
    return {
        "nan": _filled(shape, math.nan),
        "inf": _filled(shape, math.inf),
        "minus_inf": _filled(shape, -math.inf),
        "largest": _filled(shape, torch.finfo(torch.bfloat16).max),
        "subnormal": _filled(shape, -1e-40),
        "float16": _filled(shape, dtype=torch.float16),
        "float32": _filled(shape, dtype=torch.float32),
        "no_batch": _filled(shape[1:]),
        "two_samples": _filled((2, *shape[1:])),
        "shorter": _filled((1, shape[1] - 1, *shape[2:])),
        "transposed": _filled(shape).mT,
    }


def _int64_variants(good: torch.Tensor) -> Tensors:
    differing = good.clone()
    differing[..., -1] += 2**32  # This is the same number once narrowed to int32.
    return {
        "int32": good.int(),
        "float64": good.double(),
        "squeezed": good[0],
        "negative": good * 0 - 1,
        "zero": good * 0,
        "huge": good * 0 + 2**31,
        "last_differs": differing,
        "list": good.tolist(),
    }


def _changed(good: Tensors, *keys: str) -> Iterator[tuple[str, Tensors]]:
    yield "good", good
    yield "empty", {}
    yield "extra_key", good | {"note": torch.zeros(1)}
    for key in keys:
        yield f"{key}_missing", {name: value for name, value in good.items() if name != key}
        is_integer = good[key].dtype == torch.int64
        variants = _int64_variants(good[key]) if is_integer else _bf16_variants(good[key].shape)
        for change, value in variants.items():
            yield f"{key}_{change}", good | {key: value}


def _validator_calls() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    latent, hidden, text = _filled(LATENT), _filled(HIDDEN), _filled(TEXT)
    fields = {
        "noisy_latent": latent,
        "flow": latent,
        "final_hidden": hidden,
        "timestep": torch.full((1, 3), 750),
    }
    steps = {f"step_{step}_{name}": value for step in range(4) for name, value in fields.items()}
    for name, tensors in _changed(
        steps, "step_0_noisy_latent", "step_1_timestep", "step_2_final_hidden", "step_3_flow"
    ):
        yield "validate_step_tensors", name, (tensors,)

    clean = {"self_attn_input": hidden, "start_frame": torch.tensor([6]), "num_frames": torch.tensor([3])}
    for name, tensors in _changed(clean, *clean):
        yield "validate_clean_prefeature", name, (28, tensors)
    for block_id in (0, 1, 29, 2, -1, 30, "29", 1.5, True):
        yield "validate_clean_prefeature", f"block_{type(block_id).__name__}_{block_id}", (block_id, clean)

    def caption(*block_ids: int, value: torch.Tensor = text) -> Tensors:
        return {f"block_{block:02}_cross_{part}": value for block in block_ids for part in "kv"}

    for name, tensors in _changed(caption(0, 1, 28, 29), "block_29_cross_v"):
        yield "validate_case_tensors", name, (tensors,)
    yield "validate_case_tensors", "all_shorter", (caption(0, 1, 28, 29, value=text[:, :77]),)
    yield "validate_case_tensors", "own_blocks", (caption(5, 100), (100, 5, 5))
    yield "validate_case_tensors", "fewer_blocks", (caption(0, 1, 28, 29), (0, 1))
    yield "validate_case_tensors", "no_blocks", ({}, ())


def verdicts() -> Cases:
    for validator, name, arguments in _validator_calls():
        try:
            getattr(_schema(), validator)(*arguments)
            accepted = True
        except (ValueError, AttributeError):  # It raises AttributeError for a list.
            accepted = False
        yield (
            f"{validator.split('_')[1]}_{name}",
            {"validator": validator, "arguments": arguments, "accepted": accepted},
        )


def patches() -> Cases:
    fused = importlib.import_module("tt_sam3.server.fused_input")
    fused.configure(2)
    if not fused.self_check():
        raise RuntimeError(
            "the original's self_check fails here: it needs numba and a CPU with fused multiply-add"
        )
    for shape in IMAGE_SHAPES:
        name = "x".join(map(str, shape))
        rgb: dict[str, Any] = {"seed": name, "shape": shape, "dtype": "uint8"}
        result = fused.fused_bands(noise(**rgb)[..., :3])
        positions = torch.randint(result.size, (4096,), dtype=torch.int32)
        sample, digest = torch.tensor(result.take(positions.numpy())), hashlib.sha256(result).hexdigest()
        yield name, {"rgb": rgb, "patches": sample, "positions": positions, "sha256": digest}
