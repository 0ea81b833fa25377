"""Keeping a bank of patterns small: equal patterns once if it is static, a bounded number if it is traced."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Shaped

from pallas_kernels.bits import WORD
from pallas_kernels.tables import FIRST_PARTIAL, TileMap, count_tiles
from rtcwm_jax.masks.tables.layout import rank

# Building a bank takes twice its size, and then this fills the largest common accelerator.
MAX_BYTES = 2**35


def check_size(partial_masks: int, block_q: int, block_kv: int, cause: str) -> None:
    size = partial_masks * block_q * count_tiles(block_kv, WORD) * WORD // 8
    if size > MAX_BYTES:
        raise ValueError(
            f"this mask's tables would take {size / 2**30:,.0f} GiB, past the limit of "
            f"{MAX_BYTES // 2**30} GiB, because {cause}"
        )


def number_items(
    items: Shaped[np.ndarray, "items *rest"], known: dict[bytes, int]
) -> Int32[np.ndarray, " items"]:
    """Gives equal items one number, counting on from those already `known`."""
    size = items.itemsize * int(np.prod(items.shape[1:]))
    contents = np.ascontiguousarray(items).reshape(-1).view(f"V{size}").tolist()
    for content in dict.fromkeys(contents):
        known.setdefault(content, len(known))
    return np.fromiter(map(known.__getitem__, contents), np.int32, len(contents))


def distinct(
    items: Shaped[np.ndarray, "items *rest"],
) -> tuple[Shaped[np.ndarray, "distinct *rest"], Int32[np.ndarray, " items"]]:
    """The distinct items in order of first appearance, and each item's place among them."""
    known: dict[bytes, int] = {}
    places = number_items(items, known)
    return np.frombuffer(b"".join(known), items.dtype).reshape(-1, *items.shape[1:]), places


def tidy(tiles: TileMap) -> TileMap:
    """A static map with each pattern in use once. A blank or filled one becomes `EMPTY` or `FULL`."""
    used = np.arange(tiles.partial_masks.shape[1]) < FIRST_PARTIAL
    used[tiles.mask_index] = True
    renamed = np.zeros(len(used), np.int32)
    partial_masks, renamed[used] = distinct(tiles.partial_masks[0, used])
    return TileMap(renamed[tiles.mask_index], partial_masks[None], tiles.block_kv)


def compact(flags: Bool[Array, "*grid"], room: int) -> tuple[Int32[Array, "*grid"], Int32[Array, " room"]]:
    """Each flagged entry's place among the flagged ones, and each place's entry in the flattened grid."""
    so_far = jnp.cumsum(flags.reshape(-1), dtype=jnp.int32)
    entries = jnp.minimum(rank(so_far, np.arange(room, dtype=np.int32)), flags.size - 1)
    return so_far.reshape(flags.shape) - 1, entries
