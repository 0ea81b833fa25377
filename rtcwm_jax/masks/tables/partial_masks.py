"""Keeps `partial_masks` small: a static table stores equal masks once, and a traced one a bounded number."""

import numpy as np
from jaxtyping import Int32, Shaped

from pallas_kernels.bits import WORD
from pallas_kernels.tables import FIRST_PARTIAL, TileMap, count_tiles

# Building partial masks takes twice their size, so this many bytes fill the largest common accelerator.
MAX_BYTES = 2**35


def check_size(mask_count: int, block_q: int, block_kv: int, cause: str) -> None:
    size = mask_count * block_q * count_tiles(block_kv, WORD) * WORD // 8
    if size > MAX_BYTES:
        raise ValueError(
            f"this mask's tables would take {size / 2**30:,.0f} GiB, past the limit of "
            f"{MAX_BYTES // 2**30} GiB, because {cause}"
        )


def number_items(
    items: Shaped[np.ndarray, "items *rest"], known: dict[bytes, int]
) -> Int32[np.ndarray, " items"]:
    """Numbers the items so that equal ones share a number, and adds the new ones to `known`."""
    size = items.itemsize * int(np.prod(items.shape[1:]))
    contents = np.ascontiguousarray(items).reshape(-1).view(f"V{size}").tolist()
    for content in dict.fromkeys(contents):
        known.setdefault(content, len(known))
    return np.fromiter(map(known.__getitem__, contents), np.int32, len(contents))


def distinct(
    items: Shaped[np.ndarray, "items *rest"],
) -> tuple[Shaped[np.ndarray, "distinct *rest"], Int32[np.ndarray, " items"]]:
    """Returns the distinct items in order of first appearance, and each item's index among them."""
    known: dict[bytes, int] = {}
    indices = number_items(items, known)
    return np.frombuffer(b"".join(known), items.dtype).reshape(-1, *items.shape[1:]), indices


def deduplicate(tiles: TileMap) -> TileMap:
    """Drops a static table's unused and repeated masks. All-0 and all-1 masks become `EMPTY` and `FULL`."""
    used = np.arange(tiles.partial_masks.shape[1]) < FIRST_PARTIAL
    used[tiles.mask_index] = True
    new_index = np.zeros(len(used), np.int32)
    partial_masks, new_index[used] = distinct(tiles.partial_masks[0, used])
    return TileMap(new_index[tiles.mask_index], partial_masks[None], tiles.block_kv)
