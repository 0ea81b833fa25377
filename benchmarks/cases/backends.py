"""Times the backends that other GPUs get, on this GPU, beside the peers that those have: FA2 and cuDNN."""

from typing import Any

import jax
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.cases.selection import TITLE, SelectionProblem, selection_arrays
from benchmarks.cases.spans import RunProblem
from benchmarks.cases.streaming import StepProblem
from benchmarks.harness import BenchmarkCase
from benchmarks.jax_programs import JaxProgram
from benchmarks.layouts import capacity_for, training_span
from benchmarks.peers import libraries
from benchmarks.sizes import Sizes


def _flash2(peers: bool) -> list[libraries.Library]:
    return [libraries.flash2()] if peers else []


def _ampere_forms() -> dict[str, str]:
    """Maps contenders' names to backends. A GPU that has TMA also runs the instructions of an A100."""
    from rtcwm_jax import devices
    from rtcwm_jax.backends import ampere, registry

    if (devices.gpu_generation() or 0) < devices.HOPPER:
        return {"rtcwm_jax, ampere": "ampere"}
    registry.BACKENDS["ampere_sm80"] = ampere.Ampere(as_gpu=(8, 0))
    return {"rtcwm_jax, ampere with cp.async": "ampere_sm80", "rtcwm_jax, ampere with TMA": "ampere"}


class _CapacityProblem(RunProblem):
    """Our contenders get the training span padded to whole tiles, with traced lengths."""

    def __init__(self, sizes: Sizes) -> None:
        self.span = training_span(sizes)
        super().__init__([self.span], sizes.heads, sizes.dim)
        rows = capacity_for(self.span.rows)
        self._mask, self._padded = self.span.mask(rows), self.padded(rows)
        self.shape += f", padded to {rows}"

    def on(self, backend: str, name: str) -> None:
        self.ours(self._mask, name, self._padded, backend=backend)


def ampere_span(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = _CapacityProblem(sizes)
    for name, backend in _ampere_forms().items():
        problem.on(backend, name)
    problem.add_prefix_calls(_flash2(peers))
    return problem.case("Training span on ampere", problem.shape)


def ampere_streaming(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = StepProblem(sizes)
    for name, backend in _ampere_forms().items():
        problem.from_the_cache(name, backend=backend)
    problem.add_joined(_flash2(peers))
    return problem.case("Streaming step on ampere", problem.shape)


def prefix_capacity(sizes: Sizes, _peers: bool) -> BenchmarkCase:
    problem = _CapacityProblem(sizes)
    problem.on("prefix", "rtcwm_jax, prefix")

    def static(q: Array, k: Array, v: Array, mask: Any) -> Array:
        return rj.attention(q, k, v, mask, backend="prefix")

    problem.add("prefix with static lengths", "yardstick", problem.in_jax(problem.span.mask(), static))
    return problem.case("Training span on prefix", problem.shape)


def prefix_cache(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = StepProblem(sizes)
    problem.from_the_cache("rtcwm_jax, prefix", backend="prefix")
    if peers:
        problem.add_joined([libraries.cudnn()])
    if jax.default_backend() == "gpu":
        joined = JaxProgram(
            lambda *qkv: jax.nn.dot_product_attention(*qkv, implementation="cudnn"), *problem.arrays
        )
        problem.add("cuDNN on one buffer (jax.nn)", "peer", [joined])
    return problem.case("Streaming step on prefix", problem.shape)


def xla_span(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = _CapacityProblem(sizes)
    problem.on("xla", "rtcwm_jax, xla")
    problem.add_prefix_calls(_flash2(peers))
    return problem.case("Training span on xla", problem.shape, most_turns=1)


def xla_selection(sizes: Sizes, peers: bool) -> BenchmarkCase:
    problem = SelectionProblem(selection_arrays(sizes)[:3])
    problem.ours(problem.selection, "rtcwm_jax, xla", backend="xla")
    problem.add_unmasked(" on every tile", problem.arrays[0].shape[1], _flash2(peers))
    return problem.case(f"{TITLE} on xla", problem.shape, most_turns=1)
