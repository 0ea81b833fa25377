"""Computes patches on the CPU with numba, band by band, and uploads them with torch.

This is the method of the PyTorch original, written anew. Each band goes into a pinned buffer that lives as
long as the peer, and its upload overlaps the work on the next band.

    peer = PatchesPeer(threads=8, device="cuda")
    patches = peer(rgb)  # torch.float32 [9, 576, 608], complete on return; the next call overwrites it
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Float32, UInt8
from numba.extending import intrinsic

SIDE, PATCH, WINDOW, BANDS, COLUMNS = 1008, 14, 24, 3, 608
LEVELS = np.arange(256, dtype=np.float32) / np.float32(255)


@intrinsic
def _fma(_context: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, y, z), lambda _target, builder, _signature, operands: builder.fma(*operands)


@cache
def _taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two source indices and the two weights of each output position, both [SIDE, 2]."""
    step = float(np.float32(size) / np.float32(SIDE))
    centre = np.float32((np.arange(SIDE) + 0.5) * step - 0.5).clip(min=0)
    fraction, whole = np.modf(centre)
    indices = np.stack([whole, whole + 1], 1).clip(max=size - 1).astype(np.uint32)
    return indices, np.stack([1 - fraction, fraction], 1)


@numba.njit(inline="always")
def _blend(first: float, second: float, first_weight: float, second_weight: float) -> float:
    return _fma(first, first_weight, second * second_weight)


@numba.njit(parallel=True, nogil=True)
def _fill_band(
    rgb: np.ndarray,
    ys: np.ndarray,
    y_weights: np.ndarray,
    xs: np.ndarray,
    x_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    for line in numba.prange(len(ys)):
        above, below = rgb[ys[line, 0]], rgb[ys[line, 1]]
        up, down = y_weights[line, 0], y_weights[line, 1]
        for across in range(SIDE // PATCH):
            token = out[across // WINDOW, line // PATCH * WINDOW + across % WINDOW, line % PATCH * PATCH :]
            for pixel in range(PATCH):
                x = across * PATCH + pixel
                x0, x1, left, right = xs[x, 0], xs[x, 1], x_weights[x, 0], x_weights[x, 1]
                for colour in range(3):
                    top = _blend(LEVELS[above[x0, colour]], LEVELS[above[x1, colour]], left, right)
                    bottom = _blend(LEVELS[below[x0, colour]], LEVELS[below[x1, colour]], left, right)
                    centred = _blend(top, bottom, up, down) - np.float32(0.5)
                    token[colour * PATCH * PATCH + pixel] = centred + centred


class PatchesPeer:
    """Holds the buffers. `threads` is capped at the number numba has; on "cpu" nothing is uploaded."""

    def __init__(self, threads: int = 8, device: str = "cuda") -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._uploads = device != "cpu"
        self._host = torch.zeros(BANDS * BANDS, WINDOW * WINDOW, COLUMNS, pin_memory=self._uploads)
        self._patches = self._host.to(device)

    def _writer(self, rgb: UInt8[np.ndarray, "height width 3"]) -> Callable[[int, np.ndarray], None]:
        numba.set_num_threads(self.threads)
        ys, y_weights = (table.reshape(BANDS, -1, 2) for table in _taps(rgb.shape[0]))
        return lambda band, out: _fill_band(rgb, ys[band], y_weights[band], *_taps(rgb.shape[1]), out)

    def __call__(self, rgb: UInt8[np.ndarray, "height width 3"]) -> Float32[torch.Tensor, "9 576 608"]:
        write = self._writer(rgb)
        for band, (host, target) in enumerate(
            zip(self._host.chunk(BANDS), self._patches.chunk(BANDS), strict=True)
        ):
            write(band, host.numpy())
            if self._uploads:
                target.copy_(host, non_blocking=True)
        if self._uploads:
            torch.cuda.synchronize()
        return self._patches


class OriginalPatches(PatchesPeer):
    """Uses the same buffers and uploads, but the PyTorch original itself writes the bands."""

    def _writer(self, rgb: UInt8[np.ndarray, "height width 3"]) -> Callable[[int, np.ndarray], None]:
        original = importlib.import_module("tt_sam3.server.fused_input")
        original.configure(self.threads)
        return original.BandWriter(rgb).write
