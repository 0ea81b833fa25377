"""Run a recording of Self-Forcing's layer through `WanAttention`, and measure how far apart they are."""

import functools
import itertools
import math
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import rtcwm_jax as rj
from parity.fixture_format import Case
from rtcwm_jax.backends.registry import BACKENDS
from rtcwm_jax.reference.tolerance import max_error, tolerance

RUNS = ("stream", "block_causal", "teacher_forcing")

_HALF_ONLY = ("hopper", "ampere")
_QUICK_ANYWHERE = ("*/window_7_sink_2-xla-float32-*", "*/history_gradient-xla-float32-*")
_QUICK_ON = {"cpu": (), "gpu": ("*-hopper-*", "*-ampere-*"), "tpu": ("*-splash-*",)}


class LayerCheck(NamedTuple):
    """One way to run a case. What was recorded as a stream can also run under `block_causal`."""

    case: Case
    backend: str
    dtype: str
    run: str

    def __str__(self) -> str:
        return "-".join([self.case.name, *self[1:]])

    @property
    def is_quick(self) -> bool:
        return any(
            fnmatchcase(str(self), quick) for quick in _QUICK_ANYWHERE + _QUICK_ON[jax.default_backend()]
        )


def checks(cases: list[Case]) -> list[LayerCheck]:
    """Lists each backend in the finest dtype that it takes, and on `xla` a stream's other forms."""
    found = []
    for case in cases:
        run, has_bound = case["run"], case["bfloat16_errors"] is not None
        for backend in BACKENDS:
            if has_bound or backend not in _HALF_ONLY:
                found.append(
                    LayerCheck(case, backend, "bfloat16" if backend in _HALF_ONLY else "float32", run)
                )
        if run == "stream" and case["clean"] is None:
            found.append(LayerCheck(case, "xla", "float32", "block_causal"))
        if has_bound and case["gradients"] is not None:
            found.append(LayerCheck(case, "xla", "bfloat16", run))
    return found


def _layer(check: LayerCheck, weights: Any) -> rj.nn.WanAttention:
    sizes = check.case.shape("x")[2], check.case["heads"]
    options: dict[str, Any] = {"dtype": check.dtype, "backend": check.backend}
    layer = nnx.eval_shape(lambda: rj.nn.WanAttention(*sizes, **options, rngs=nnx.Rngs(0)))
    layer.load_torch(weights)
    return layer


def _stream(case: Case, layer: rj.nn.WanAttention, x: Any, clean: Any) -> Any:
    grid, chunks, frame_rows = tuple(case["grid"]), case["chunks"], math.prod(case["grid"])
    rule = {"frame_rows": frame_rows, "window": case["window"] or sum(chunks), "sink": case["sink"]}
    cache = rj.RollingCache.create(len(x), layer.heads, layer.head_dim, x.dtype, **rule)

    def advance(cache: rj.RollingCache, inputs: Any) -> tuple[rj.RollingCache, Any]:
        x, clean = inputs
        positions = rj.nn.frame_positions(x.shape[1] // frame_rows, grid)
        out, kv = layer.step(x, cache, positions)
        if clean is not None:  # The values are the clean pass's, and their cotangents go to the first pass.
            stop = jax.lax.stop_gradient
            kv = jax.tree.map(
                lambda a, b: stop(b) + (a - stop(a)), kv, layer.step(clean, cache, positions)[1]
            )
        return cache.push(*kv), out

    def by_chunk(start: int, count: int, rows: int, x: Any) -> Any:
        return x[:, start : start + count * rows].reshape(len(x), count, rows, -1).swapaxes(0, 1)

    outs, start = [], 0
    for frames, alike in itertools.groupby(chunks):
        count, rows = len(list(alike)), frames * frame_rows
        inputs = jax.tree.map(functools.partial(by_chunk, start, count, rows), (x, clean))
        cache, out = jax.lax.scan(advance, cache, inputs)
        outs.extend(out)
        start += count * rows
    return jnp.concatenate(outs, 1)


def _mask(check: LayerCheck) -> rj.Mask | None:
    case = check.case
    if check.run not in RUNS:
        raise ValueError(f"{case.name}: run must be one of {RUNS}, got {check.run!r}")
    if check.run == "stream":
        return None
    build = getattr(rj.masks, check.run)
    return build(math.prod(case["grid"]), case["chunks"], window=case["window"], sink=case["sink"])


def _output(check: LayerCheck, layer: rj.nn.WanAttention, x: Any, clean: Any) -> Any:
    if check.run == "stream":
        return _stream(check.case, layer, x, clean)
    positions = rj.nn.frame_positions(sum(check.case["chunks"]), tuple(check.case["grid"]))
    return layer(x, _mask(check), jnp.tile(positions, (1, 1 + (check.run == "teacher_forcing"), 1)))


def refusal(check: LayerCheck) -> str | None:
    """Returns why the backend cannot run this check here, if it cannot."""
    (batch, rows, features), heads = check.case.shape("x"), check.case["heads"]
    x: Any = jax.ShapeDtypeStruct((batch, rows, heads, features // heads), check.dtype)
    try:
        rj.backend_for(x, x, x, _mask(check), backend=check.backend, precision="highest")
    except NotImplementedError as error:
        return str(error)
    return None


def _replay(check: LayerCheck) -> dict[str, tuple[Any, Any]]:
    """Returns our result and the recorded one, by the recording's names."""
    case = check.case
    graph, weights = nnx.split(_layer(check, case["weights"]))
    inputs = jax.tree.map(lambda x: x.astype(check.dtype), [case[name] for name in ("x", "clean", "dout")])

    @jax.jit
    def run(weights: Any, x: Any, clean: Any, dout: Any) -> Any:
        def forward(weights: Any, x: Any) -> Any:
            return _output(check, nnx.merge(graph, weights), x, clean)

        if dout is None:
            return forward(weights, x), None
        out, pull_back = jax.vjp(forward, weights, x)
        return out, pull_back(dout)

    with jax.default_matmul_precision("highest" if check.dtype == "float32" else "default"):
        out, gradients = run(weights, *inputs)
    pairs = {"out": (out, case["out"])}
    if gradients is not None:
        recorded = dict(case["gradients"])
        pairs["x"] = gradients[1], recorded.pop("x")
        for name, weight in nnx.merge(graph, gradients[0])._torch_weights().items():
            pairs[name] = weight.read(), recorded[name]
    return pairs


def errors(check: LayerCheck) -> dict[str, tuple[float, float]]:
    """Returns each result's largest error and its tolerance, relative to the largest value.

    In bfloat16 the baseline is the original layer, whose errors were recorded.
    """
    found = {}
    for name, pair in _replay(check).items():
        got, expected = (np.asarray(x, np.float64) for x in pair)
        if got.shape != expected.shape:
            raise ValueError(f"{check.case.name}: {name} must be {got.shape}, got {expected.shape}")
        largest = float(np.abs(expected).max()) or 1.0
        baseline_error = check.case["bfloat16_errors"][name] if check.dtype == "bfloat16" else 0.0
        bound = tolerance(check.dtype, largest, baseline_error)
        found[name] = max_error(got, expected) / largest, bound / largest
    return found
