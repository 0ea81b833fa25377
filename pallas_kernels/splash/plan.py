"""Tile sizes, and how many heads and partial masks the kernels take at once, so that a call fits a TPU."""

import dataclasses
import math
from typing import NamedTuple

from pallas_kernels.tables import count_tiles

LANES = 128
MAX_DIM = 512
# One kernel's tables may have this many steps. Each takes 12 bytes of the 1 MiB of scalar memory.
MAX_STEPS = 2**16
# These bound the HBM for unpacked partial masks, and for the head-major copies of one group of heads.
_UNPACKED_BYTES = 2**29
_GROUP_BYTES = 2**30
# The forward copies k and v, and at twice their width q, the LSE, and the output before and after a round.
_COPIES = 10


class Tile(NamedTuple):
    q: int
    kv: int


# This is the largest tile whose scores and partial mask fit in VMEM, by the prefix of the device kind.
_LARGEST_TILE = {"TPU v6": Tile(1024, 1024)}
_DEFAULT_LARGEST_TILE = Tile(512, 1024)


def largest_tile(device_kind: str, dim: int, itemsize: int) -> Tile:
    tile = next(
        (tile for kind, tile in _LARGEST_TILE.items() if device_kind.startswith(kind)), _DEFAULT_LARGEST_TILE
    )
    if dim * itemsize <= 2 * LANES:
        return tile
    return Tile(512, 512) if dim * itemsize <= 8 * LANES else Tile(256, 256)


def fit_rows(block: int, rows: int) -> int:
    """Halves `block`, down to `LANES`, until padding `rows` to whole tiles adds less than 50%."""
    while block > LANES and 2 * block > rows:
        block //= 2
    return block


@dataclasses.dataclass(frozen=True)
class Plan:
    """One call's sizes on the TPU."""

    tile: Tile
    q_rows: int
    kv_rows: tuple[int, ...]  # There is a length for each key array.
    heads: int
    kv_heads: int
    row_bytes: int
    tables_per_head: bool
    in_bfloat16: bool  # The matmuls round their operands to bfloat16, as a TPU does at its default precision.

    @property
    def grid(self) -> Tile:
        """The number of tiles along each axis."""
        kv_tiles = sum(count_tiles(rows, self.tile.kv) for rows in self.kv_rows)
        return Tile(count_tiles(self.q_rows, self.tile.q), kv_tiles)

    @property
    def steps(self) -> int:
        """The number of steps in one head's table, with the padding that scalar memory adds."""
        return math.prod(tiles + -tiles % unit for tiles, unit in zip(self.grid, (8, LANES), strict=True))

    def _tables(self, kv_heads: int) -> int:
        return kv_heads * self.heads // self.kv_heads if self.tables_per_head else 1

    @property
    def _unpacked_limit(self) -> int:
        return _UNPACKED_BYTES // (4 * math.prod(self.tile))

    def tables_fit(self, kv_heads: int) -> bool:
        """Says whether the tables and partial masks of this many kv heads fit in one kernel call."""
        tables = self._tables(kv_heads)
        steps, masks_in_a_block = tables * self.steps, tables * max(self.grid)
        return tables == 1 or (steps <= MAX_STEPS and masks_in_a_block <= self._unpacked_limit)

    @property
    def kv_heads_at_once(self) -> int:
        """The largest divisor of the kv heads whose copies and tables fit, or 1."""
        group, grid = self.heads // self.kv_heads, self.grid
        head_bytes = _COPIES * self.row_bytes * max(group * grid.q * self.tile.q, grid.kv * self.tile.kv)
        sizes = (size for size in range(1, self.kv_heads + 1) if self.kv_heads % size == 0)
        return max((n for n in sizes if n * head_bytes <= _GROUP_BYTES and self.tables_fit(n)), default=1)

    @property
    def max_unpacked(self) -> int:
        """How many partial masks are unpacked at once. It is enough for any one query block or key block."""
        return max(self._unpacked_limit, *self.grid)
