"""What `hopper` and `ampere` share: the limits of our Mosaic GPU kernels, and the padding of head dims."""

import contextlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.private_jax import interpreting
from pallas_kernels.tables import count_tiles
from rtcwm_jax import devices
from rtcwm_jax.backends.float16 import Float16Passes
from rtcwm_jax.backends.float32 import Float32Passes
from rtcwm_jax.backends.interface import Backend, Call, Passes

_OLDEST_JAX = (0, 11, 2)
_DIMS = (64, 128)  # Other head dims are padded to the next of these.
_FINEST_TILE = 64


class MosaicGpu(Backend):
    """A backend on Mosaic GPU kernels. Its passes import them late, since an older JAX cannot import them.

    Attributes:
        gpus: the GPUs that it runs on, in words.
        generations: the major compute capabilities of those GPUs.
        max_tiles: how many tiles of 128 x 64 all of a mask's tables may have.
    """

    gpus: str
    generations: range
    max_tiles = 2**31 - 1
    needs_rounding_error = True

    def refusal(self, call: Call) -> str | None:
        _, rows, _, dim = call.q.shape
        if jax.__version_info__ < _OLDEST_JAX:
            return f"it needs jax 0.11.2 or later, and so Python 3.12; this is jax {jax.__version__}"
        if (gpu := call.options.gpu) and gpu[0] not in self.generations:
            return f"it needs {self.gpus}, and this GPU's is {gpu[0]}"
        if call.q.dtype.itemsize > 2 and call.options.precision == lax.Precision.HIGHEST:
            return "it computes float32 with TF32's accuracy, and the precision asked for is 'highest'"
        if dim > _DIMS[-1]:
            return f"it takes head dims up to {_DIMS[-1]}, got {dim}"
        tables = math.prod(map(max, zip(*(segment.mask.shape[:2] for segment in call.segments), strict=True)))
        kv_tiles = sum(count_tiles(segment.k.shape[1], _FINEST_TILE) for segment in call.segments)
        entries = tables * count_tiles(rows, 2 * _FINEST_TILE) * kv_tiles
        if entries > self.max_tiles:
            return f"its tables hold up to {self.max_tiles} tiles, and this mask has {entries}"
        return None

    def platform_refusal(self, platform: str) -> str | None:
        return None if platform == "cuda" or interpreting() else f"it runs only on {self.gpus}"

    def is_interpreted(self) -> bool:
        return interpreting()

    def adapt(self, call: Call) -> Call:
        dim = call.q.shape[3]

        def pad(x: Array) -> Array:
            return jnp.pad(x, [(0, 0)] * 3 + [(0, next(size for size in _DIMS if size >= dim) - dim)])

        return call.map_kv(pad)._replace(q=pad(call.q))

    def passes_for(self, call: Call) -> Passes:
        if call.q.dtype == jnp.bfloat16:
            return self
        return Float16Passes(self) if call.q.dtype == jnp.float16 else Float32Passes(self)

    @contextlib.contextmanager
    def _compiling(self, call: Call) -> Iterator[None]:
        """Surrounds each pass, so that its kernels are written for the call's GPU."""
        self.refuse(self.refusal(call))  # `vmap` may have grown the batch since the call was checked.
        with devices.lowering_for(call.options.gpu):
            yield
