"""Tells whether this process has the GPU to itself.

Processes that share a GPU get time slices of about 2 ms. So a tiny kernel, which takes 0.1 to 0.2 ms to
return from an idle GPU, stalls on a busy one.
"""

import time
from collections.abc import Callable

import jax

_STALL_SECONDS, _WINDOW_SECONDS = 1e-3, 0.03
# One busy process takes half of the time or more.
_MOST_STALLED = 0.3

_tiny = jax.jit(lambda x: x + 1)


def gpu_watch() -> Callable[[float], bool]:
    """Returns a function that waits up to that many seconds for an idle GPU. Other devices count as idle."""
    if jax.default_backend() != "gpu":
        return lambda _seconds: True
    one = _tiny(_tiny(0))
    return lambda seconds: falls_idle(lambda: _tiny(one).block_until_ready(), seconds)


def falls_idle(
    round_trip: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> bool:
    """Returns after the first window with few stalls, or when `seconds` are over."""
    deadline = clock() + seconds
    while (start := clock()) < deadline:
        stalled, now = 0.0, start
        while now < start + _WINDOW_SECONDS:
            round_trip()
            before, now = now, clock()
            stalled += (now - before) * (now - before > _STALL_SECONDS)
        if stalled < _MOST_STALLED * (now - start):
            return True
    return False
