"""H3's AdaLN, which modulates each row by its own time and modality, and its folding into tables.

A pass has a few distinct times, of which the first is 1. A modulation table has a row for text and one for
audio at that time, and then a row for video at each of the times.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from rtcwm_jax import checks
from rtcwm_jax.models.parts import FLOAT32, MLP, silu, sinusoids
from rtcwm_jax.nn.torch_module import TorchModule

CONDITION_TIMES = np.array([1, 0.999], np.float32)  # These are the text's and audio's, and the proxy's.
# These are the rows of a pass's table, if its times start with `CONDITION_TIMES`.
TEXT, AUDIO, VISION_TOKEN, PICTURE_OR_PROXY, FIRST_FRAME = range(5)
FIRST_TIME = VISION_TOKEN  # This is the row for video at the first time, whichever that is.
_SAME_TIME = 1e-6

Times = Float32[Array, "#batch times"]
# This is the times' embedding or, once folded, each one's place among the folded times.
Embedded = Float32[Array, "#batch times time_features"] | Int32[Array, "#batch times"]
Table = Float[Array, "#batch levels parts features"]


def folded_times(sigmas: Sequence[float]) -> Float32[np.ndarray, " times"]:
    return np.concatenate([CONDITION_TIMES, 1 - np.array(sigmas, np.float32)])


class FoldedTimes(nnx.Variable):
    """The times of the tables' rows. It is stored with them, so that no other schedule can read them."""

    def is_for(self, sigmas: Sequence[float]) -> Any:
        stored, wanted = self.get_value(), folded_times(sigmas)
        stored = stored if checks.is_traced(stored) else np.asarray(stored)
        # A user may have cast the whole model.
        return stored.shape == wanted.shape and (stored == wanted.astype(stored.dtype)).all()


def places_among(times: Times, sigmas: Sequence[float], stored: FoldedTimes) -> Int32[Array, "#batch times"]:
    """Returns each time's place among the folded ones, or a place past the tables' end."""
    same = (jnp.abs(times[..., None] - folded_times(sigmas)) <= _SAME_TIME) & stored.is_for(sigmas)
    return jnp.where(same.any(-1), same.argmax(-1), stored.size).astype(jnp.int32)


def check_folded(name: str, sigma: Any, sigmas: Sequence[float] | None, stored: FoldedTimes) -> None:
    """Raises if a folded model has no table for `sigma`. What is traced gives NaN later."""
    if sigmas is None:
        return
    if not checks.is_traced(stored.get_value()) and not stored.is_for(sigmas):
        levels = 1 - np.asarray(stored.get_value(), np.float32)[len(CONDITION_TIMES) :]
        raise ValueError(
            f"AdaLN's tables were folded for the levels ({', '.join(f'{x:g}' for x in levels)}), "
            f"but this model has folded_sigmas={sigmas}: build it with the checkpoint's"
        )
    if checks.is_traced(sigma):
        return
    if not (np.abs(1 - sigma[..., None] - folded_times(sigmas)) <= _SAME_TIME).any(-1).all():
        raise ValueError(
            f"{name} must be 0 or among {sigmas}, for which this model's AdaLN is folded, got {sigma}"
        )


class TimeEmbedding(MLP):
    TORCH_NAMES: ClassVar = {"proj_in": "fc1", "proj_out": "fc2"}

    def __init__(self, freq_dim: int, hidden: int, features: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(freq_dim, hidden, features, silu, **FLOAT32, rngs=rngs)

    def __call__(self, times: Times) -> Float32[Array, "#batch times time_features"]:
        return silu(super().__call__(sinusoids(times, self.fc1.in_features)))


class AdaLN(TorchModule):
    """Gives a pass's modulation table: from a linear or, once folded, from a stored table.

    Args:
        inputs: the features of the time embedding.
        shape: (modalities, parts, features). The modalities are video, text and audio, or video alone.
        sigmas: those for which it is folded, or None.
    """

    TORCH_NAMES: ClassVar = {"linear": "projection"}

    projection: Any  # Exactly one of these two is None.
    table: Any

    def __init__(
        self, inputs: int, shape: tuple[int, int, int], sigmas: Sequence[float] | None, **common: Any
    ) -> None:
        super().__init__()
        self.shape = shape
        if sigmas is None:
            self.projection, self.table = nnx.data(nnx.LinearGeneral(inputs, shape, **common)), nnx.data(None)
        else:
            size = (shape[0] - 1 + len(folded_times(sigmas)), *shape[1:])
            table = jax.random.normal(common["rngs"].params(), size, common["param_dtype"]) * inputs**-0.5
            self.projection, self.table = nnx.data(None), nnx.data(nnx.Param(table))

    def __call__(self, time: Embedded) -> Table:
        if self.table is None:
            return self.table_of(self.linear("projection", time))
        others, table = self.shape[0] - 1, self.table[...]
        video = table.at[time + others].get(mode="fill", fill_value=np.nan)
        return jnp.concatenate(
            [jnp.broadcast_to(table[:others], (len(time), others, *table.shape[1:])), video], 1
        )

    def table_of(self, projected: Float[Array, "#batch times *outputs"]) -> Table:
        """Keeps the pairs of time and modality that rows can have."""
        projected = projected.reshape(*projected.shape[:2], *self.shape)
        return jnp.concatenate([projected[:, 0, 1:], projected[:, :, 0]], 1)
