"""What the backends on our Mosaic GPU kernels share: their limits, and the way from a call to the kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import Outputs
from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles
from rtcwm_jax import devices
from rtcwm_jax.backends import tabled
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.core.primitive import Backward, Forward, Tangent

_OLDEST_JAX = (0, 11, 2)
_DIMS = (64, 128)  # others are padded to the next
_FINEST_TILE = 64


class Family:
    """One family of kernels, as a backend. Its passes import the kernels late, since older JAX cannot."""

    def __init__(
        self,
        name: str,
        gpus: str,
        generations: range,
        forward: Forward,
        backward: Backward,
        tangent: Tangent | None = None,
        max_tiles: int = 2**31 - 1,  # of 128 x 64, in all of a mask's tables
    ) -> None:
        self._max_tiles = max_tiles
        self._name, self._gpus, self._generations = name, gpus, generations
        passes = self._guarded(forward), self._guarded(backward)
        tangent = tangent and self._guarded(tangent)
        # The interpreter's callbacks are effects, which must be seen while tracing.
        self._compiled = tabled.differentiable(*passes, lazy=True, needs_remainder=True, tangent=tangent)
        self._interpreted = tabled.differentiable(*passes, needs_remainder=True, tangent=tangent)

    def refusal(self, call: Call) -> str | None:
        _, rows, _, dim = call.q.shape
        if jax.__version_info__ < _OLDEST_JAX:
            return f"it needs jax 0.11.2 or later, and so Python 3.12; this is jax {jax.__version__}"
        if (gpu := call.options.gpu) and gpu[0] not in self._generations:
            return f"it needs {self._gpus}, and this GPU's is {gpu[0]}"
        if call.q.dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 or float16, got {call.q.dtype}"
        if dim > _DIMS[-1]:
            return f"it takes head dims up to {_DIMS[-1]}, got {dim}"
        tables = math.prod(map(max, zip(*(segment.mask.shape[:2] for segment in call.segments), strict=True)))
        kv_tiles = sum(count_tiles(segment.k.shape[1], _FINEST_TILE) for segment in call.segments)
        entries = tables * count_tiles(rows, 2 * _FINEST_TILE) * kv_tiles
        if entries > self._max_tiles:
            return f"its tables hold up to {self._max_tiles} tiles, and this mask has {entries}"
        return None

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise NotImplementedError(f"backend {self._name!r} cannot take this call: {reason}")

    def _guarded(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def checked(call: Call, *arrays: Any) -> Any:
            self._refuse(self.refusal(call))  # `vmap` may have grown the batch since the call was checked
            with devices.lowering_for(call.options.gpu):
                return run(call, *arrays)

        return checked

    def check_platform(self, platform: str) -> None:
        if platform != "cuda" and not interpreting():
            self._refuse(f"it runs only on {self._gpus}")

    def attend(self, call: Call) -> Outputs:
        dim = call.q.shape[3]

        def widen(x: Any) -> Any:
            return jnp.pad(x, [(0, 0)] * 3 + [(0, next(size for size in _DIMS if size >= dim) - dim)])

        scale = call.scale
        if not interpreting() and call.options.platform != "cuda":
            elsewhere = functools.partial(
                devices.when_lowered, action=functools.partial(self.check_platform, "other")
            )
            scale = lax.platform_dependent(scale, cuda=lambda scale: scale, default=elsewhere)
        segments = tuple(
            segment._replace(k=widen(segment.k), v=widen(segment.v)) for segment in call.segments
        )
        passes = self._interpreted if interpreting() else self._compiled
        out, lse = passes(Call(widen(call.q), segments, scale, call.options))
        return Outputs(out[..., :dim], lse)
