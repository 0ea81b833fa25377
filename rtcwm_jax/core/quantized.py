"""Runs a call on an 8-bit cache. Its last segment, the step's own, is rounded as the cache would store it."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import eight_bit
from rtcwm_jax.backends.eight_bit import EightBit, refuse_gradient
from rtcwm_jax.backends.interface import Call, Segment


def with_checked_cache(call: Call) -> Call:
    """Raises if the cache is being differentiated. A step with no keys of its own is widened at once."""
    if call.calibration is None:
        return call
    segments = tuple(
        Segment(refuse_gradient(k), refuse_gradient(v), mask)
        if isinstance(k, EightBit)
        else Segment(k, v, mask)
        for k, v, mask in call.segments
    )
    call = call._replace(segments=segments, calibration=refuse_gradient(call.calibration))
    return widened(call) if isinstance(segments[-1].k, EightBit) else call


def widened(call: Call) -> Call:
    """Returns the same call on arrays of q's dtype."""
    if (calibration := lax.stop_gradient(call.calibration)) is None:
        return call

    def widen(segment: Segment) -> Segment:
        k, v, mask = segment
        if isinstance(k, EightBit):
            k, v = (eight_bit.widen(lax.stop_gradient(x), calibration) for x in (k, v))
        else:
            k, v = eight_bit.rounded(k, v, calibration)
        return Segment(k, v, mask)

    return call._replace(segments=tuple(map(widen, call.segments)), calibration=None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def in_8_bits(attend: Callable[[Call], Outputs], call: Call) -> Outputs:
    """Runs `attend` on the call as it is. No derivative has an 8-bit kernel, so those widen it."""
    return attend(call)


in_8_bits.defjvp(lambda attend, call, tangent: jax.jvp(lambda x: attend(widened(x)), call, tangent))
