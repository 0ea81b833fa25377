"""The demo: attention over the real span, forward and backward, checked against float64 and timed."""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import rtcwm_jax as rj
from rtcwm_jax.reference.dense import NAMES, exact
from rtcwm_jax.reference.tolerance import BFLOAT16_TOLERANCE
from rtcwm_jax.reference.visibility import span_visibility

HEAD_ROWS, DUV_ROWS, AUDIO_ROWS, CHUNKS, HEADS, DIM = 3655, 1980, 340, 6, 56, 128
CHECKED_ROWS = 256


@jax.jit
def _forward_and_backward(q: Array, k: Array, v: Array, dout: Array, mask: object) -> tuple[Array, ...]:
    out, pullback = jax.vjp(lambda q, k, v: rj.attention(q, k, v, mask), q, k, v)
    return out, *pullback(dout)


def demonstrate(span: tuple[int, int, int, int], geometry: rj.Geometry, heads: int, calls: int) -> bool:
    """Prints the backend, the speed and the error on `span`; returns whether the error is in bounds."""
    visibility = span_visibility(*span, geometry=geometry)
    rows, pairs = len(visibility.query_group), visibility.pairs()
    shape = (1, rows, heads, DIM)
    q, k, v, dout = (jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16) for seed in range(4))
    mask = rj.df_mask(*span, geometry=geometry)
    _say("device", f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    _say("span", f"{rows} rows, {pairs / rows**2:.0%} of pairs allowed, {heads} x {DIM}, bfloat16")
    _say("backend", rj.backend_for(q, k, v, mask))

    step = _forward_and_backward.lower(q, k, v, dout, mask).compile()
    # In the last call only the checked queries have a cotangent, so that dk and dv follow from those alone.
    checked = np.unique(np.linspace(0, rows - 1, CHECKED_ROWS).astype(int))
    sparse = dout * np.isin(np.arange(rows), checked)[:, None, None].astype(dout.dtype)
    durations = []
    for cotangent in jax.block_until_ready([*[dout] * (calls - 1), sparse]):
        start = time.perf_counter()
        results = jax.block_until_ready(step(q, k, v, cotangent, mask))
        durations.append(time.perf_counter() - start)
    seconds = statistics.median(durations)
    # Two matmuls run forward and five backward, each with 2 * DIM operations for an allowed pair.
    teraflops = 14 * pairs * heads * DIM / seconds / 1e12
    _say("speed", f"{seconds * 1e3:.1f} ms forward with backward, {teraflops:.3g} TFLOP/s")

    errors = _errors([q, k, v, dout, *results], checked, visibility.sees(checked))
    right = all(error <= BFLOAT16_TOLERANCE for error in errors.values())
    _say("error", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    verdict = "OK: within" if right else "WRONG: not within"
    _say("check", f"{verdict} {BFLOAT16_TOLERANCE:.0e} of float64 attention, relative, on sampled rows")
    return right


def _errors(arrays: Sequence[Array], checked: np.ndarray, allowed: np.ndarray) -> dict[str, float]:
    """Returns the relative L2 errors in the last head."""
    q, k, v, dout, out, dq, dk, dv = (np.asarray(x[:, :, -1:], np.float64) for x in arrays)
    wanted = exact(q[:, checked], k, v, dout[:, checked], allowed)
    found = out[:, checked], dq[:, checked], dk, dv
    return {
        name: float(np.linalg.norm(got - true) / np.linalg.norm(true))
        for name, got, true in zip(NAMES, found, wanted, strict=False)
    }


def _say(label: str, text: str) -> None:
    print(f"{label:<9}{text}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m rtcwm_jax", description=__doc__)
    parser.add_argument("--heads", type=int, help=f"default: {HEADS}, or 1 on a CPU")
    heads = parser.parse_args(argv).heads
    if heads is not None and heads < 1:
        parser.error(f"--heads must be at least 1, got {heads}")
    default_heads, calls = (1, 1) if jax.default_backend() == "cpu" else (HEADS, 7)
    span = (HEAD_ROWS, DUV_ROWS, AUDIO_ROWS, CHUNKS)
    return 0 if demonstrate(span, rj.Geometry(), heads or default_heads, calls) else 1


if __name__ == "__main__":
    sys.exit(main())
