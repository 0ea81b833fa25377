"""Makes random inputs, programs from JAX functions, and checks against the float64 reference."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from benchmarks.harness import Check, Program
from rtcwm_jax.reference.sampled import sample_attention

# The results of queued calls may all be alive at once: never more than twice this, or than two calls'.
_QUEUED_BYTES = 1 << 30


@partial(jax.jit, static_argnames=("shape", "dtype"))
def normal(
    seed: int, shape: tuple[int, ...], deviation: float = 1.0, dtype: Any = jnp.bfloat16
) -> Float[Array, "..."]:
    """Draws in float32. A draw in bfloat16 has few distinct values, which could save the card power."""
    return (jax.random.normal(jax.random.key(seed), shape) * deviation).astype(dtype)


def with_backward(attend: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    """From (q, k, v, mask) -> out, makes (q, k, v, dout, mask) -> (out, dq, dk, dv)."""

    def step(q: Array, k: Array, v: Array, dout: Array, mask: Any) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
        return out, *pullback(dout)

    return step


def attention_flops(pairs: int, dim: int, *, backward: bool) -> float:
    """Counts two matmuls forward and five backward, over the allowed pairs of all heads."""
    return (14.0 if backward else 4.0) * pairs * dim


def reference_check(*arrays: Array, **options: Any) -> Check:
    """Returns a check against float64 attention on (q, k, v) or (q, k, v, dout)."""
    expected = sample_attention(*arrays, **options)
    # Compiles the comparison now, beside other cases' work.
    expected.errors([arrays[0], arrays[0], *arrays[1:3]][: len(expected.values)])
    return expected.errors


class JaxProgram(Program):
    """Runs `function(*arguments)` under `jit`.

    With `same_as` it runs that earlier program's executable. `arrange` turns results into what the check
    expects, untimed.
    """

    def __init__(
        self,
        function: Callable,
        *arguments: Any,
        same_as: "JaxProgram | None" = None,
        arrange: Callable[[list[Array]], list[Array]] = list,
    ) -> None:
        super().__init__(lambda: self.executable(*arguments))
        self._function, self._arguments, self._same_as, self._arrange = function, arguments, same_as, arrange

    def compile(self) -> jax.stages.Compiled:
        return jax.jit(self._function).lower(*self._arguments).compile()

    def prepare(self) -> None:
        start = time.perf_counter()
        self.executable: Any = self._same_as.executable if self._same_as else self.compile()
        if not self._same_as:
            self.facts["compile_seconds"] = round(time.perf_counter() - start, 2)
        memory = self.executable.memory_analysis()
        self.facts["temporary_bytes"] = memory.temp_size_in_bytes
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        self.facts["peak_bytes"] = held + memory.temp_size_in_bytes
        self._depth = max(
            1, _QUEUED_BYTES // max(1, memory.output_size_in_bytes - memory.alias_size_in_bytes)
        )

    def queue(self, calls: int) -> Any:
        earlier = latest = None
        for start in range(0, calls, self._depth):
            jax.block_until_ready(earlier)  # The device still has the calls after it to work on.
            earlier, latest = latest, super().queue(min(self._depth, calls - start))
        return latest

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def values(self) -> Sequence[Array]:
        return self._arrange(jax.tree.leaves(jax.block_until_ready(self.call())))


class StreamProgram(JaxProgram):
    """Runs `step(state, ...) -> (y, state)` with the state donated. The first step's y is checked."""

    def __init__(self, step: Callable, start: Callable[[], Any], *arguments: Any) -> None:
        self._start, self.state = start, start()
        super().__init__(step, jax.eval_shape(lambda: self.state), *arguments)

        def call() -> Array:
            y, self.state = self.executable(self.state, *arguments)
            return y

        self.call = call

    def compile(self) -> jax.stages.Compiled:
        return jax.jit(self._function, donate_argnums=0).lower(*self._arguments).compile()

    def values(self) -> Sequence[Array]:
        del self.state  # Two of them may not fit.
        self.state = self._start()
        return super().values()


def pullback_program(attend: Callable[..., Array], q: Array, k: Array, v: Array, dout: Array) -> JaxProgram:
    """Runs `attend(q, k, v)` once, and returns its backward. The values start with the output."""
    out, pullback = jax.jit(partial(jax.vjp, attend))(q, k, v)
    return JaxProgram(
        lambda pullback, dout: pullback(dout), pullback, dout, arrange=lambda found: [out, *found]
    )
