"""Masks given as arrays: a `BlockSelection`, and a boolean array of pairs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Shaped

from pallas_kernels.bits import AnyArray
from pallas_kernels.tables import count_tiles
from rtcwm_jax import checks
from rtcwm_jax.masks.base import Mask
from rtcwm_jax.masks.pictures.outline import Outline
from rtcwm_jax.masks.run_mask import everything, outline_runs
from rtcwm_jax.masks.tables.blocks import Blocks
from rtcwm_jax.masks.tables.layout import prevent_folding

_SIZES = ("block_q", "block_kv", "seq_q", "seq_kv")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockSelection(Mask):
    """Block-sparse attention: each tile of queries sees the tiles of keys that `keep` marks.

    Attributes:
        keep: [batch or 1, heads or 1, q tiles, kv tiles]; nonzero keeps a tile. It is the only leaf,
            so it may be traced, and new values do not recompile.
        block_q, block_kv: the rows in a tile. The last tile of each axis may be ragged.
        seq_q, seq_kv: the rows of q, and of k and v.
    """

    keep: Shaped[AnyArray, "batch heads q_tiles kv_tiles"]
    block_q: int
    block_kv: int
    seq_q: int
    seq_kv: int

    def __post_init__(self) -> None:
        for name in _SIZES:
            object.__setattr__(self, name, checks.static_int(name, getattr(self, name), 1))
        keep = checks.flags("keep", self.keep, traced_numbers=True)
        object.__setattr__(self, "keep", keep.copy() if isinstance(keep, np.ndarray) else keep)
        shape = self.keep.shape
        if len(shape) != 4 or 0 in shape[1:]:
            raise ValueError(f"keep must be 4-D, [batch, heads or 1, q tiles, kv tiles], got shape {shape}")
        grid = count_tiles(self.seq_q, self.block_q), count_tiles(self.seq_kv, self.block_kv)
        if shape[2:] != grid:
            raise ValueError(
                f"keep must have {grid[0]} x {grid[1]} tiles for {self.seq_q} x {self.seq_kv} rows "
                f"in blocks of {self.block_q} x {self.block_kv}, got {shape[2]} x {shape[3]}"
            )

    def tree_flatten(self) -> tuple[tuple[AnyArray], tuple[int, ...]]:
        return (self.keep,), tuple(getattr(self, name) for name in _SIZES)

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, ...], leaves: tuple[Any]) -> "BlockSelection":
        selection = object.__new__(cls)  # Transformations pass leaves that the checks would refuse.
        selection.__dict__.update(zip(_SIZES, sizes, strict=True), keep=leaves[0])
        return selection

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, heads = (1, *self.keep.shape)[-4:-2]
        return batch, heads, self.seq_q, self.seq_kv

    def _with_batch_axis(self) -> "BlockSelection":
        return jax.tree.map(lambda keep: keep[None] if keep.ndim == 3 else keep, self)

    def _layout(self) -> Blocks:
        # With the barrier on `keep` itself, XLA would have to store an array that the caller computes.
        zero = prevent_folding(jnp.zeros((), jax.dtypes.canonicalize_dtype(self.keep.dtype)))
        kept, valid = self.keep != zero, np.ones(1, bool)
        if self.keep.dtype != bool:
            # An invalid sample is left unmasked, so that NaN reaches all its results.
            valid = (self.keep >= zero).all((1, 2, 3))
            kept |= ~valid[:, None, None, None]
        return Blocks(kept, self.block_q, self.block_kv, self.seq_q, self.seq_kv, valid)

    @property
    def _blocks(self) -> tuple[int, int] | None:
        return None if 1 in (self.block_q, self.block_kv) else (self.block_q, self.block_kv)

    def _finite_keys(self) -> Bool[AnyArray, "batch kv_rows"] | None:
        """Treats a mask that is the same for all queries as a key padding mask."""
        return (self.keep != 0).any((1, 2)) if self.block_kv == 1 == self.keep.shape[2] else None

    def _outline(self, sample: int, head: int) -> Outline:
        q_lengths, kv_lengths = (
            np.diff(np.arange(0, rows, block), append=rows)
            for rows, block in ((self.seq_q, self.block_q), (self.seq_kv, self.block_kv))
        )
        return outline_runs(self, q_lengths, kv_lengths, np.asarray(self.keep)[sample, head] != 0)

    def __repr__(self) -> str:
        known = isinstance(self.keep, np.ndarray | jax.Array) and not checks.is_traced(self.keep)
        kept = f"{np.mean(np.asarray(self.keep) != 0):.1%} of {list(self.keep.shape)}" if known else "traced"
        sizes = f"{self.block_q} x {self.block_kv}; {self.seq_q} x {self.seq_kv} rows"
        return f"BlockSelection({kept} tiles of {sizes})"


def pair_mask(
    allowed: Bool[AnyArray, "batch heads #q_rows #kv_rows"], q_rows: int, kv_rows: int
) -> BlockSelection:
    """Wraps a boolean array as a `BlockSelection` of 1 x 1 blocks. An axis that broadcasts is one block."""
    if not isinstance(allowed, np.ndarray | jax.Array):
        raise TypeError(
            f"mask must be one of this library's masks or a 4-D bool array, got {type(allowed).__name__}"
        )
    if allowed.dtype != bool:
        raise TypeError(
            f"mask must be boolean, got {allowed.dtype}: 0/1 and additive masks cannot be told apart. "
            "Pass `mask != 0` for the first kind or `mask == 0` for the second"
        )
    if allowed.ndim != 4:
        raise ValueError(
            f"a mask array must be 4-D, [batch, heads, q rows, kv rows] with 1 for axes that broadcast, "
            f"got shape {allowed.shape}; compat.attn_prefill takes [batch, kv] and [batch, q, kv]"
        )
    if allowed.shape[2] not in (1, q_rows) or allowed.shape[3] not in (1, kv_rows):
        raise ValueError(
            f"mask is for {allowed.shape[2]} x {allowed.shape[3]} rows, "
            f"but q has {q_rows} and k has {kv_rows}"
        )
    blocks = (
        rows if given == 1 else 1 for given, rows in zip(allowed.shape[2:], (q_rows, kv_rows), strict=True)
    )
    return BlockSelection.tree_unflatten((*blocks, q_rows, kv_rows), (allowed,))


def checked_mask(name: str, mask: Any, queries: tuple[int, ...], kv_rows: int) -> Mask:
    """Checks a caller's mask, array or None, and returns a `Mask`. `queries` is (batch, rows, heads)."""
    batch, q_rows, heads = queries
    if mask is None:
        mask = everything(q_rows, kv_rows)
    elif not isinstance(mask, Mask):
        mask = pair_mask(mask, q_rows, kv_rows)
    if mask.shape[2:] != (q_rows, kv_rows):
        raise ValueError(
            f"{name} is for {mask.shape[2]} x {mask.shape[3]} rows, but q has {q_rows} and k has {kv_rows}"
        )
    if mask.shape[0] not in (1, batch):
        raise ValueError(f"{name}'s batch must be 1 or q's {batch}, got {mask.shape[0]}")
    if mask.shape[1] not in (1, heads):
        raise ValueError(f"{name}'s heads must be 1 or q's {heads}, got {mask.shape[1]}")
    mask._check_broadcast(batch, heads)
    return mask._with_batch_axis()._examined()
