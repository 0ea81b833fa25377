"""The `Layout` interface. A layout holds any kind of mask as arrays, and builds its tables."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int32

from pallas_kernels.bits import AnyArray, namespace
from pallas_kernels.tables import FULL, TileMap, count_tiles, limit_keys
from rtcwm_jax.checks import MAX_ROWS

TileFlags = Bool[AnyArray, "batch heads q_tiles kv_tiles"]
# These are the numbers of queries and of keys before the padding, or None if there can be no padding.
RealLengths = tuple[Int32[AnyArray, " batch"], Int32[AnyArray, " batch"]] | None
Diagonal = Int32[AnyArray, " batch"] | None  # Query i sees no key after i + diagonal.

TILE = 128  # This is the side of a tile in stored tables and in pictures.


class RunGroup(NamedTuple):
    """Runs of queries that see the same keys, and the most rows that they can have together."""

    runs: tuple[int, ...]
    capacity: int
    may_be_short: bool = False  # They may have far fewer rows than that, and still some.


# In a chain, each group sees all the keys that the group before it sees.
Chains = list[list[RunGroup]]
# These are the run that each query is in, and the keys that each run sees.
KeysByRun = tuple[Int32[AnyArray, "batch q_rows"], Bool[AnyArray, "batch q_runs kv_rows"]]


class RunStructure(NamedTuple):
    """A mask as runs of consecutive queries that see the same keys, for a backend that takes no tables.

    Attributes:
        q_runs: how many runs of queries there are.
        lengths: the lengths of the runs of queries and of keys, if they are static.
        keys_by_run: works out what each run sees, if the lengths may be traced.
        chains: the runs in chains, if the layout knows that their keys are nested whatever the lengths.
    """

    q_runs: int
    lengths: tuple[Int32[np.ndarray, " q_runs"], Int32[np.ndarray, " kv_runs"]] | None = None
    keys_by_run: Callable[[], KeysByRun] | None = None
    chains: Chains | None = None


class Layout(abc.ABC):
    """A mask in a form that can build tables of any tile size.

    A ragged last tile repeats the last query or key, so it is full or empty if its part inside the array is.
    """

    @abc.abstractmethod
    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch heads queries keys"]:
        """Evaluates the mask at the given queries and keys."""

    @abc.abstractmethod
    def tile_map(self, block_q: int, block_kv: int) -> TileMap: ...

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        """Builds the table that kernels read, after `limit_keys`. A traced layout may have a shortcut."""
        return limit_keys(self.tile_map(block_q, block_kv), kv_rows, diagonal)

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        """Returns the flags of the full tiles and of the partial tiles."""
        mask_index = self.tile_map(block_q, block_kv).mask_index
        return mask_index == FULL, mask_index > FULL

    @property
    def static(self) -> bool:
        """Whether the tables are built in NumPy, which makes them constants of the program."""
        return False

    def max_partial_tiles(self, block_q: int, block_kv: int) -> int:
        """Returns a bound on the partial tiles of one sample and head, whatever the traced values are."""
        if self.static:
            return int((self.tile_map(block_q, block_kv).mask_index > FULL).sum((2, 3)).max())
        return self._max_traced_partial_tiles(block_q, block_kv)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return MAX_ROWS**2

    def runs(self) -> RunStructure | None:
        """Describes the mask as runs of queries, if it has that form."""
        return None

    def real_rows(self) -> RealLengths:
        """Returns how many queries and keys come before the padding, or None if there can be no padding."""
        return None

    def valid(self) -> Bool[AnyArray, " batch"]:
        """Returns False for each sample whose traced values are invalid, such as a negative length."""
        return np.ones(1, bool)


def equal_runs(layout: Layout, q_runs: int, q_rows: int, kv_rows: int) -> RunStructure:
    """Describes a layout whose runs of queries all have one length."""

    def keys_by_run() -> KeysByRun:
        run_rows, queries = q_rows // q_runs, np.arange(q_rows, dtype=np.int32)
        run_of_query = jnp.asarray(queries[None] // run_rows)
        return run_of_query, layout.allowed(queries[::run_rows], np.arange(kv_rows, dtype=np.int32))[:, 0]

    return RunStructure(q_runs, keys_by_run=keys_by_run)


def unmasked_if_invalid(tiles: TileMap, valid: Bool[AnyArray, " batch"]) -> TileMap:
    """Leaves an invalid sample unmasked, so that NaN reaches all its results."""
    mask_index = jnp.where(valid[:, None, None, None], tiles.mask_index, FULL)
    return TileMap(mask_index, tiles.partial_masks, tiles.block_kv)


def built_once(tile_map: Callable[[Any, int, int], TileMap]) -> Callable[[Any, int, int], TileMap]:
    """Caches a static layout's tables, since every layer and pass asks for them again."""

    @functools.wraps(tile_map)
    def cached(layout: Layout, block_q: int, block_kv: int) -> TileMap:
        built = vars(layout).setdefault("_built", {}) if layout.static else {}
        if (block_q, block_kv) not in built:
            built[block_q, block_kv] = tile_map(layout, block_q, block_kv)
        return built[block_q, block_kv]

    return cached


def tile_rows(rows: int, block: int, stride: int = 1) -> Int32[np.ndarray, "tiles rows_in_tile"]:
    """Returns every `stride`th row number of each tile. A ragged last tile repeats the last row."""
    starts = np.arange(0, count_tiles(rows, block) * block, stride, dtype=np.int32)
    return np.minimum(starts, rows - 1).reshape(-1, block // stride)


def each_sample(function: Callable[..., Any], *arrays: AnyArray) -> Any:
    """Maps `function` over the batch, which broadcasts. NumPy arrays are static, and have one sample."""
    if namespace(*arrays) is np:
        return jax.tree.map(lambda x: x[None], function(*(x[0] for x in arrays)))
    batch = max(map(len, arrays))
    return jax.vmap(function)(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays))


def prevent_folding(x: AnyArray) -> AnyArray:
    """Keeps XLA from constant-folding what is computed from `x`, which can take minutes."""
    return x if isinstance(x, np.ndarray) else lax.optimization_barrier(x)
