"""What all masks share."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from rtcwm_jax.checks import is_traced, static_int
from rtcwm_jax.layouts.base import Layout


class Mask(abc.ABC):
    """A frozen pytree that says which keys each query sees.

    Every leaf has the batch as its first axis. Leaves of four axes have the heads as their second.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of `to_dense()`: (batch or 1, heads or 1, q rows, kv rows)."""

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    def _with_batch_axis(self) -> "Mask":
        """Restores the axis that `vmap` or `scan` over a mask takes off its leaves."""
        return self

    def to_dense(self) -> Bool[Array, "batch heads q_rows kv_rows"]:
        """Every pair, for small cases and tests. Attention never builds this."""
        return _evaluate(_dense, self)

    def tiles(
        self, block_q: int = 128, block_kv: int = 128
    ) -> tuple[Bool[Array, "batch heads q_tiles kv_tiles"], Bool[Array, "batch heads q_tiles kv_tiles"]]:
        """(full, partial): the tiles in which all pairs inside the array are allowed, and only some are."""
        return _evaluate(_tiles, self, static_int("block_q", block_q, 1), static_int("block_kv", block_kv, 1))

    def _repr_html_(self) -> str | None:
        if is_traced(self):
            return None
        from rtcwm_jax.pictures import mask_html  # matplotlib loads lazily

        return mask_html(self)


def layout_of(mask: Mask) -> Layout:
    return mask._with_batch_axis()._layout()


def _where_sound(layout: Layout, flags: Any) -> Any:
    """Booleans have no NaN, so an unsound sample shows as one that sees nothing."""
    return jax.tree.map(lambda x: x & layout.sound()[:, None, None, None], flags)


def _dense(mask: Mask) -> Any:
    layout = layout_of(mask)
    return _where_sound(layout, layout.allowed(*(np.arange(rows, dtype=np.int32) for rows in mask.shape[2:])))


def _tiles(mask: Mask, block_q: int, block_kv: int) -> Any:
    layout = layout_of(mask)
    return _where_sound(layout, layout.tiles(block_q, block_kv))


@functools.partial(jax.jit, static_argnums=(0, 2))
@jax.numpy_rank_promotion("allow")
def _compiled(function: Any, mask: Mask, sizes: tuple[int, ...]) -> Any:
    return function(mask, *sizes)


def _evaluate(function: Any, mask: Mask, *sizes: int) -> Any:
    if jax.tree.leaves(mask):
        return _compiled(function, mask, sizes)
    return jax.tree.map(jnp.asarray, function(mask, *sizes))  # static masks need no compiler


def brief(leaf: Any) -> str:
    """A length, or each sample's, for a repr. JAX also puts placeholders in leaves."""
    if is_traced(leaf) or not isinstance(leaf, np.ndarray | jax.Array):
        return "traced" if is_traced(leaf) else str(leaf)
    return np.array2string(
        np.asarray(leaf).squeeze(), separator=", ", threshold=8, max_line_width=10**6
    ).replace("\n", "")
