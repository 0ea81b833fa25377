"""Times turning a uint8 image on the host into patches on the device, beside the original's method."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float64, UInt8

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase, Comparison, Contender, Program, from_peer
from benchmarks.sizes import Sizes

SIDE, PATCH, WINDOW, COLUMNS = 1008, 14, 24, 608
# Sampling positions are rounded to float32, which moves a pixel of noise by up to 3e-4.
TOLERANCE = 1e-3


def on_device(sizes: Sizes, peers: bool) -> BenchmarkCase:
    return _case("Patches, upload included", jax.devices()[0], sizes, peers)


def on_cpu(sizes: Sizes, peers: bool) -> BenchmarkCase:
    return _case("Patches on the CPU", jax.devices("cpu")[0], sizes, peers)


def _case(title: str, device: Any, sizes: Sizes, peers: bool) -> BenchmarkCase:
    rgb = np.random.default_rng(0).integers(0, 256, (*sizes.image, 3), np.uint8)
    expected = _in_float64(rgb)

    def check(values: Sequence[Any]) -> dict[str, float]:
        return {"patches": float(np.abs(np.asarray(values[0]) - expected).max())}

    def patchify() -> jax.Array:
        with jax.default_device(device):
            return rj.patchify(rgb).block_until_ready()

    contenders = [Contender("rtcwm_jax", "ours", Program(patchify), check, TOLERANCE)]
    # The original uses 8 threads beside an upload. On the CPU both sides get every core.
    cores = os.cpu_count() or 1
    threads, target = (cores, "cpu") if device.platform == "cpu" else (min(8, cores), "cuda")

    def build(module: Any) -> list[Program]:
        kinds = module.PatchesPeer, module.OriginalPatches
        return [Program(partial(kind(threads, target), rgb)) for kind in kinds]

    names = ["the original's method, rewritten", *["the original"] * sizes.originals]
    for name, program in zip(names, from_peer("patches", build) if peers else [], strict=False):
        program.warm_up = 5  # numba's threads take most of a second to reach their speed.
        label = f"{name}, {threads} threads"
        contenders.append(Contender(label, "peer", program, lambda got: check([got[0].cpu()]), TOLERANCE))
    height, width = sizes.image
    return BenchmarkCase(
        title, f"one {width}x{height} uint8 image", [Comparison("image to patches", contenders)]
    )


def _in_float64(rgb: UInt8[np.ndarray, "height width 3"]) -> Float64[np.ndarray, "9 576 608"]:
    image = rgb / 127.5 - 1
    for _ in range(2):
        source = ((np.arange(SIDE) + 0.5) * len(image) / SIDE - 0.5).clip(0, len(image) - 1)
        below, above = image[np.floor(source).astype(int)], image[np.ceil(source).astype(int)]
        image = (below + (above - below) * (source % 1)[:, None, None]).swapaxes(0, 1)
    windows = SIDE // (PATCH * WINDOW)
    grid = image.reshape(windows, WINDOW, PATCH, windows, WINDOW, PATCH, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    rows = grid.reshape(windows**2, WINDOW**2, -1)
    return np.pad(rows, ((0, 0), (0, 0), (0, COLUMNS - rows.shape[-1])))
