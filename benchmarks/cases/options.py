"""Times what float32, a soft cap and sinks cost, beside the plain call in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.cases.spans import RunProblem
from benchmarks.harness import BenchmarkCase, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, normal, reference_check
from benchmarks.layouts import block_causal
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import run_visibility

# Both are chosen to change the result, so that the check would miss neither.
SOFT_CAP, SINK = 3.0, 8.0


def _training(
    arrays: list[Array],
    mask: Any,
    sinks: Array | None = None,
    soft_cap: float | None = None,
    same_as: Any = None,
) -> JaxProgram:
    def step(q: Array, k: Array, v: Array, dout: Array, mask: Any, sinks: Array | None) -> list[Array]:
        def attend(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
            return rj.attention(q, k, v, mask, sinks=sinks, soft_cap=soft_cap)

        out, pullback = jax.vjp(attend, q, k, v, sinks)
        return [out, *pullback(dout)]

    return JaxProgram(step, *arrays, mask, sinks, same_as=same_as, arrange=lambda results: results[:4])


def options(sizes: Sizes, _peers: bool) -> BenchmarkCase:
    runs = block_causal(sizes.self_forcing_blocks, sizes.self_forcing_block_rows)
    problem = RunProblem([runs], sizes.self_forcing_heads, sizes.dim)
    arrays, mask = list(problem.arrays), rj.run_mask(runs.lengths, runs.allows)
    wide = [normal(seed, x.shape, dtype=jnp.float32) for seed, x in enumerate(arrays)]
    plain, comparisons = _training(arrays, mask), []
    for name, inputs, given in [
        ("float32", wide, {}),
        ("soft cap", arrays, {"soft_cap": SOFT_CAP}),
        ("sinks", arrays, {"sinks": jnp.full(sizes.self_forcing_heads, SINK)}),
    ]:
        check = reference_check(*inputs, visibility=run_visibility(runs.lengths, runs.allows), **given)
        again = _training(arrays, mask, same_as=plain) if comparisons else plain
        contenders = [
            Contender(f"rtcwm_jax, {name}", "ours", _training(inputs, mask, **given), check),
            Contender("rtcwm_jax, plain bfloat16", "yardstick", again, problem.check),
        ]
        comparisons.append(Comparison(f"{name}, with backward", contenders, problem.flops[1]))
    return BenchmarkCase("float32, soft cap and sinks", f"block-causal, {problem.shape}", comparisons)
