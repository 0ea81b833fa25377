"""Most cases are one attention problem, whose contenders are timed forward and with the backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxtyping import Array

import rtcwm_jax as rj
from benchmarks.harness import BenchmarkCase, Check, Comparison, Contender, Program, Role
from benchmarks.jax_programs import JaxProgram, attention_flops, normal, reference_check, with_backward
from benchmarks.peers import libraries
from benchmarks.records import FORWARD, TRAINING
from rtcwm_jax.reference.visibility import Visibility, full_visibility


def random_arrays(
    batch: int, q_rows: int, kv_rows: int, heads: int, kv_heads: int, dim: int, *, backward: bool = True
) -> list[Array]:
    """Returns q, k and v, and with `backward` a cotangent."""
    queries, keys = (batch, q_rows, heads, dim), (batch, kv_rows, kv_heads, dim)
    return [normal(seed, shape) for seed, shape in enumerate([queries, keys, keys, queries][: 3 + backward])]


class Problem:
    """A problem holds (q, k, v) or (q, k, v, dout), their float64 reference, and the contenders.

    `seen` is the reference's mask, by [sample][head]. An axis of length 1 broadcasts.
    """

    def __init__(self, arrays: Sequence[Array], seen: Sequence[Sequence[Visibility]]) -> None:
        def visibility(sample: int, head: int) -> Visibility:
            return seen[sample % len(seen)][head % len(seen[0])]

        batch, _, heads, dim = arrays[0].shape
        self.arrays = arrays
        self.check = reference_check(*arrays, visibility=visibility)
        repeats = batch // len(seen) * (heads // len(seen[0]))
        self.pairs = repeats * sum(each.pairs() for sample in seen for each in sample)
        self.flops = [attention_flops(self.pairs, dim, backward=flag) for flag in (False, True)]
        self._passes: list[list[Contender]] = [[] for _ in arrays[2:]]

    def in_jax(
        self, mask: Any, attend: Callable = rj.attention, arrays: Sequence[Array] = ()
    ) -> list[Program]:
        """Returns a program of `attend(q, k, v, mask)` for each pass."""
        arrays = arrays or self.arrays
        forward = JaxProgram(attend, *arrays[:3], mask)
        return [forward, *(JaxProgram(with_backward(attend), *arrays, mask) for _ in arrays[3:])]

    def ours(self, mask: Any, name: str = "rtcwm_jax", arrays: Sequence[Array] = (), **options: Any) -> None:
        """Adds `rj.attention`, which gets `options`."""
        self.add(name, "ours", self.in_jax(mask, partial(rj.attention, **options), arrays))

    def add(self, name: str, role: Role, programs: Sequence[Program | None], *, checked: bool = True) -> None:
        """Adds a forward and a training program. Either may be missing."""
        for contenders, program in zip(self._passes, programs, strict=False):
            if program is not None:
                contenders.append(Contender(name, role, program, self.check if checked else None))

    def add_libraries(self, found: Sequence[libraries.Library], **options: Any) -> None:
        """Adds each library as a peer, in one call. `options` go to its `attend`."""
        for library in found:
            attend = partial(library.attend, **options)
            self.add(library.name(), "peer", library.both_passes(attend, self.arrays))

    def unmasked(self, rows: int) -> tuple[list[Array], Check]:
        """Returns the arrays cut to `rows` tokens, and a check of attention on them with no mask."""
        # This is at most 0.3% less work at the real sizes, which favours the yardstick.
        q_rows = rows - rows % 80 if libraries.overruns(rows) and rows > 80 else rows
        counts = (q_rows, rows, rows, q_rows)
        arrays = [
            x if count == x.shape[1] else x[:, :count] for x, count in zip(self.arrays, counts, strict=False)
        ]
        return arrays, reference_check(*arrays, visibility=full_visibility(q_rows, rows))

    def add_unmasked(self, method: str, rows: int, found: Sequence[libraries.Library]) -> None:
        """Adds a yardstick to each pass: the first library that has the pass, unmasked on `rows` tokens."""
        if not found:
            return
        arrays, check = self.unmasked(rows)
        for backward, contenders in enumerate(self._passes):
            for library in [each for each in found if each.has_backward or not backward][:1]:
                program = library.program(library.attend, arrays[:3], arrays[3 : 3 + backward])
                contenders.append(Contender(library.name(method), "yardstick", program, check))

    def comparisons(self, **options: Any) -> list[Comparison]:
        passes = zip((FORWARD, TRAINING), self._passes, self.flops, strict=False)
        return [Comparison(name, contenders, flops, **options) for name, contenders, flops in passes]

    def case(self, title: str, shape: str, **options: Any) -> BenchmarkCase:
        return BenchmarkCase(title, shape, self.comparisons(**options))
