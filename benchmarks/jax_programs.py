"""The JAX side of the harness: random data, programs and the check against the oracle."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16

from benchmarks.harness import ALONE, IN_BACKGROUND, Check, Program
from benchmarks.records import Record
from rtcwm_jax.demo.oracle import sample_attention

_BACKGROUND = ThreadPoolExecutor()
# Lowering holds the interpreter, so more threads would only delay the first compilation.
_ONE_LOWERING_AT_A_TIME = threading.Lock()


@partial(jax.jit, static_argnames="shape")
def normal(seed: int, shape: tuple[int, ...], deviation: float = 1.0) -> BFloat16[Array, "..."]:
    """Drawn in float32: a draw in bfloat16 has few distinct values, which could save the card power."""
    return (jax.random.normal(jax.random.key(seed), shape) * deviation).astype(jnp.bfloat16)


def with_backward(attend: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    """From (q, k, v, mask) -> out, makes (q, k, v, dout, mask) -> (out, dq, dk, dv)."""

    def step(q: Array, k: Array, v: Array, dout: Array, mask: Any) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
        return out, *pullback(dout)

    return step


def attention_flops(pairs: int, dim: int, *, backward: bool) -> float:
    """Two matmuls forward and five backward, over the allowed pairs of all heads."""
    return (14.0 if backward else 4.0) * pairs * dim


def oracle_check(*arrays: Array, visibility: Any) -> Check:
    """Starts the float64 oracle on (q, k, v) or (q, k, v, dout) in the background."""
    expected = _BACKGROUND.submit(sample_attention, *arrays, visibility=visibility)
    return lambda values: expected.result().errors(values)


class JaxProgram(Program):
    """`function(*arguments)` under `jit`, compiled in the background.

    With `time_compilation` it compiles before the others and reports how long that took. With `same_as` it
    runs that earlier program's executable.
    """

    def __init__(
        self,
        function: Callable,
        *arguments: Any,
        time_compilation: bool = False,
        same_as: "JaxProgram | None" = None,
    ) -> None:
        super().__init__(lambda: jax.block_until_ready(self._executable(*arguments)))
        self.stage = ALONE if time_compilation else IN_BACKGROUND
        self._function, self._arguments, self._same_as = function, arguments, same_as
        self._facts: Record = {}

    def prepare(self) -> None:
        if self._same_as is not None:
            self._compilation: Future = self._same_as._compilation
            return
        start = time.perf_counter()
        self._compilation = _BACKGROUND.submit(self._compile)
        if self.stage == ALONE:
            self._compilation.result()
            self._facts["compile_seconds"] = round(time.perf_counter() - start, 2)

    def _compile(self) -> jax.stages.Compiled:
        with _ONE_LOWERING_AT_A_TIME:
            lowered = jax.jit(self._function).lower(*self._arguments)
        return lowered.compile()

    def values(self) -> Sequence[Array]:
        self._executable: jax.stages.Compiled = self._compilation.result()
        return jax.tree.leaves(self.call())

    def facts(self) -> Record:
        memory: Any = self._executable.memory_analysis()
        return self._facts | {"temporary_bytes": memory.temp_size_in_bytes}
