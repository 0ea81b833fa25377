"""Computes block-masked attention as unmasked calls of a library, like the PyTorch original."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.harness import Program
from benchmarks.layouts import RunLayout
from benchmarks.peers.libraries import Library


class PrefixCalls:
    """Each query run sees a prefix of one of the layout's key orders.

    Runs that see the same keys share a call. The gradient of a slice is as large as what it was cut from, so
    runs come from one `split`, and each prefix is cut from the next longer one.
    """

    def __init__(self, layout: RunLayout, library: Library) -> None:
        self._lengths, self._library = layout.lengths, library
        waiting: dict[frozenset[int], list[int]] = {}
        for run, seen in enumerate(layout.allows):
            waiting.setdefault(frozenset(np.flatnonzero(seen).tolist()), []).append(run)
        # For each order: its key runs, then its calls as (key rows, query runs), longest first.
        self._plan: list[tuple[list[int], list[tuple[int, list[int]]]]] = []
        for order in layout.orders:
            prefixes = [list(order[:count]) for count in range(len(order), 0, -1)]
            used = [prefix for prefix in prefixes if frozenset(prefix) in waiting]
            calls = [(sum(self._lengths[run] for run in each), waiting.pop(frozenset(each))) for each in used]
            if used:
                self._plan.append((used[0], calls))
        if waiting:
            raise ValueError(
                f"orders must hold each run's keys as a prefix; none does for {[*waiting.values()]}"
            )

    def __call__(self, q: Any, k: Any, v: Any) -> Any:
        library, lengths = self._library, self._lengths
        q_runs, k_runs, v_runs = (library.split(x, lengths) for x in (q, k, v))

        def join(pieces: Any, runs: Sequence[int]) -> Any:
            return library.join([pieces[run] for run in runs])

        outputs: dict[int, Any] = {}
        for order, calls in self._plan:
            in_place = order == list(range(len(lengths)))
            keys, values = (k, v) if in_place else (join(k_runs, order), join(v_runs, order))
            for key_rows, runs in calls:
                if key_rows < keys.shape[1]:
                    keys, values = keys[:, :key_rows], values[:, :key_rows]
                out = library.attend(join(q_runs, runs), keys, values)
                pieces = library.split(out, [lengths[run] for run in runs]) if len(runs) > 1 else [out]
                outputs.update(zip(runs, pieces, strict=True))
        return join(outputs, range(len(lengths)))


def programs(library: Library, layouts: Sequence[RunLayout], arrays: Sequence[Array]) -> list[Program | None]:
    """Returns both passes on (q, k, v, dout). They run sample by sample, without the padding."""
    calls = [PrefixCalls(layout, library) for layout in layouts]
    batch, capacity = arrays[0].shape[:2]
    if [layout.rows for layout in layouts] == [capacity]:
        return library.both_passes(calls[0], arrays)
    q, k, v, dout = (
        [array[sample : sample + 1, : layout.rows] for sample, layout in enumerate(layouts)]
        for array in arrays
    )

    def attend(*inputs: Any) -> list[Any]:
        return [calls[sample](*inputs[sample::batch]) for sample in range(batch)]

    def stack(results: Sequence[Array]) -> list[Array]:
        def pad(x: Array) -> Array:
            return jnp.pad(x, ((0, 0), (0, capacity - x.shape[1]), (0, 0), (0, 0)))

        starts = range(0, len(results), batch)
        return [jnp.concatenate([pad(x) for x in results[start : start + batch]]) for start in starts]

    forward = library.program(attend, q + k + v, arrange=stack)
    return [forward, library.program(attend, q + k + v, dout, stack) if library.has_backward else None]
