"""Times unmasked and causal attention, for which a peer needs one call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jaxtyping import Array

from benchmarks.harness import BenchmarkCase
from benchmarks.peers import libraries
from benchmarks.problem import Problem, random_arrays
from benchmarks.sizes import Sizes
from rtcwm_jax.reference.visibility import full_visibility


@dataclass(frozen=True)
class Shape:
    title: str
    batch: int
    q_rows: int
    kv_rows: int
    heads: int
    kv_heads: int | None = None
    dim: int = 128
    causal: bool = False
    backward: bool = False

    def at(self, sizes: Sizes) -> "Shape":
        if sizes.shrink == 1:
            return self
        rows = {name: -(-getattr(self, name) // sizes.shrink) for name in ("q_rows", "kv_rows")}
        return replace(self, batch=min(self.batch, 2), heads=2, kv_heads=self.kv_heads and 1, **rows)

    def __str__(self) -> str:
        heads = f"{self.heads}:{self.kv_heads}" if self.kv_heads else self.heads
        return f"{self.batch} x {self.q_rows} queries x {self.kv_rows} keys, {heads} heads x {self.dim}"


SHAPES = {
    "unmasked": Shape("Unmasked, 32k tokens", 1, 32000, 32000, 12, backward=True),
    "causal": Shape("Causal, 16k tokens", 2, 16384, 16384, 16, causal=True, backward=True),
    "short-causal": Shape("Causal, 1024 tokens", 16, 1024, 1024, 16, causal=True, backward=True),
    "cross": Shape("Cross attention, 512 keys", 1, 32000, 512, 12, backward=True),
    "frame": Shape("Chunked prefill, 1560 queries x 32k keys", 1, 1560, 32760, 12),
    "small-frame": Shape("Chunked prefill, 256 queries x 32k keys", 1, 256, 32768, 16, 4),
    "one-row": Shape("Decode, batch 4, 32k keys", 4, 1, 32768, 32, 8),
}
# These are further sizes of the same kinds.
SIBLINGS = {
    "unmasked-64": Shape("Unmasked, head dim 64", 1, 17920, 17920, 24, dim=64, backward=True),
    "few-rows": Shape("Decode, 4 queries x 100k keys", 1, 4, 100000, 64, 8),
    "causal-few-kv-heads": Shape(
        "Causal GQA, 12k tokens", 1, 12000, 12000, 32, 4, causal=True, backward=True
    ),
    "shortest-causal": Shape("Causal, 512 tokens", 32, 512, 512, 16, causal=True),
    "cross-short": Shape("Cross attention, 77 keys", 2, 16000, 77, 16),
    "one-row-one-sample": Shape("Decode, batch 1, 64k keys", 1, 1, 65536, 32, 8),
}


def causal_rule(query: Array, key: Array) -> Array:
    return key <= query


def _case(shape: Shape, sizes: Sizes, peers: bool) -> BenchmarkCase:
    shape = shape.at(sizes)
    axes = (shape.batch, shape.q_rows, shape.kv_rows, shape.heads, shape.kv_heads or shape.heads, shape.dim)
    seen = full_visibility(shape.q_rows, shape.kv_rows, causal_rule if shape.causal else None)
    problem = Problem(random_arrays(*axes, backward=shape.backward), [[seen]])
    problem.ours(None, is_causal=shape.causal)
    found = libraries.flash3(peers, shared_kv_heads=shape.kv_heads is not None)
    problem.add_libraries([*found, libraries.cudnn()] if peers else found, causal=shape.causal)
    return problem.case(shape.title, str(shape))


def overflow(sizes: Sizes, peers: bool) -> BenchmarkCase:
    """Times hopper's worst input: a row's maximum jumps in every work tile, so each is recomputed."""
    shape = SHAPES["unmasked"].at(sizes)
    axes = (shape.batch, shape.q_rows, shape.kv_rows, shape.heads, shape.heads, shape.dim)
    q, k, v = usual = random_arrays(*axes, backward=False)
    # The first keys are visited last. For every 64th query, their logits are 181 above the others'.
    q = q.at[..., 0].set(0).at[:, ::64, :, 0].set(32)
    k = k.at[..., 0].set(0).at[:, :64, :, 0].set(64)
    problem = Problem([q, k, v], [[full_visibility(shape.q_rows, shape.kv_rows)]])
    problem.ours(None)
    problem.add_libraries(libraries.flash3(peers))
    problem.add("rtcwm_jax on usual logits", "yardstick", problem.in_jax(None, arrays=usual), checked=False)
    return problem.case("Unmasked, row maximum jumps by 181", f"{shape}, a jump for every 64th query")


CASES: dict[str, Callable[[Sizes, bool], BenchmarkCase]] = {
    name: partial(_case, each) for name, each in SHAPES.items()
}
SIBLING_CASES = {name: partial(_case, each) for name, each in SIBLINGS.items()} | {"overflow": overflow}
