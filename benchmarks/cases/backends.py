"""The backends that other GPUs get, named on this one, beside what those GPUs have: FA2 and cuDNN."""

from typing import Any

import jax
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks import libraries
from benchmarks.cases.selection import TITLE, SelectionRace, selection_arrays
from benchmarks.cases.spans import RunRace
from benchmarks.cases.streaming import StepRace
from benchmarks.harness import Case
from benchmarks.jax_programs import JaxProgram
from benchmarks.layouts import capacity_for, training_span
from benchmarks.sizes import Sizes


def _flash2(peers: bool) -> list[libraries.Library]:
    return [libraries.flash2()] if peers else []


def _ampere_forms() -> dict[str, str]:
    """Contenders' names and their backends. A GPU that has TMA also runs the instructions of an A100."""
    from rtcwm_jax import devices
    from rtcwm_jax.backends import ampere, registry

    if (devices.gpu_generation() or 0) < devices.HOPPER:
        return {"rtcwm_jax, ampere": "ampere"}
    registry.BACKENDS["ampere_sm80"] = ampere.Ampere(as_gpu=(8, 0))
    return {"rtcwm_jax, ampere with cp.async": "ampere_sm80", "rtcwm_jax, ampere with TMA": "ampere"}


class _CapacityRace(RunRace):
    """The real span. Our contenders get it in the next whole number of tiles, with traced lengths."""

    def __init__(self, sizes: Sizes) -> None:
        self.span = training_span(sizes)
        super().__init__([self.span], sizes.heads, sizes.dim)
        rows = capacity_for(self.span.rows)
        self._mask, self._padded = self.span.mask(rows), self.padded(rows)
        self.shape += f", in a capacity of {rows}"

    def on(self, backend: str, name: str) -> None:
        self.ours(self._mask, name, self._padded, backend=backend)


def ampere_span(sizes: Sizes, peers: bool) -> Case:
    race = _CapacityRace(sizes)
    for name, backend in _ampere_forms().items():
        race.on(backend, name)
    race.add_prefix_calls(_flash2(peers))
    return race.case("Span on ampere", race.shape)


def ampere_streaming(sizes: Sizes, peers: bool) -> Case:
    race = StepRace(sizes)
    for name, backend in _ampere_forms().items():
        race.from_the_cache(name, backend=backend)
    race.add_libraries(_flash2(peers))
    return race.case("Streaming step on ampere", race.shape)


def prefix_capacity(sizes: Sizes, _peers: bool) -> Case:
    race = _CapacityRace(sizes)
    race.on("prefix", "rtcwm_jax, prefix")

    def static(q: Array, k: Array, v: Array, mask: Any) -> Array:
        return rj.attention(q, k, v, mask, backend="prefix")

    race.add("prefix with static lengths", "yardstick", race.in_jax(race.span.mask(), static))
    return race.case("Span on prefix", race.shape)


def prefix_cache(sizes: Sizes, peers: bool) -> Case:
    race = StepRace(sizes)
    race.from_the_cache("rtcwm_jax, prefix", backend="prefix")
    if peers:
        race.add_libraries([libraries.cudnn()])
    if jax.default_backend() == "gpu":
        joined = JaxProgram(
            lambda *qkv: jax.nn.dot_product_attention(*qkv, implementation="cudnn"), *race.arrays
        )
        race.add("cuDNN on one buffer (jax.nn)", "peer", [joined])
    return race.case("Streaming step on prefix", race.shape)


def xla_span(sizes: Sizes, peers: bool) -> Case:
    race = _CapacityRace(sizes)
    race.on("xla", "rtcwm_jax, xla")
    race.add_prefix_calls(_flash2(peers))
    return race.case("Span on xla", race.shape, most_turns=1)


def xla_selection(sizes: Sizes, peers: bool) -> Case:
    race = SelectionRace(selection_arrays(sizes)[:3])
    race.ours(race.selection, "rtcwm_jax, xla", backend="xla")
    race.add_unmasked(" on every tile", race.arrays[0].shape[1], _flash2(peers))
    return race.case(f"{TITLE} on xla", race.shape, most_turns=1)
