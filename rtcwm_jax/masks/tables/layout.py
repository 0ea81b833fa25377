"""A layout is what a mask means, as arrays, whichever way the user described it. It makes the tables."""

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
RealRows = tuple[Int32[AnyArray, " batch"], Int32[AnyArray, " batch"]] | None
Diagonal = Int32[AnyArray, " batch"] | None  # query i sees no key after i + diagonal

TILE = 128  # The side of a tile in stored tables and in pictures.
# Up to this many comparisons, making them all is one short kernel, and quicker than bisecting.
_FEW_COMPARISONS = 2**22


class RunGroup(NamedTuple):
    """Runs of queries that see the same keys, and the most rows that they can have together."""

    runs: tuple[int, ...]
    capacity: int
    may_be_short: bool = False  # They may have far fewer rows than that, and still some.


# In a chain, each group sees all the keys that the group before it sees.
Chains = list[list[RunGroup]]
# The run that each query is in, and the keys that each run sees.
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
    """A tile that passes the arrays' end repeats their last row or column, so it is as full as its inside."""

    @abc.abstractmethod
    def allowed(
        self, queries: Int32[np.ndarray, " queries"], keys: Int32[np.ndarray, " keys"]
    ) -> Bool[AnyArray, "batch heads queries keys"]:
        """The mask at the given rows."""

    @abc.abstractmethod
    def tile_map(self, block_q: int, block_kv: int) -> TileMap: ...

    def exact_map(self, block_q: int, block_kv: int, kv_rows: int, diagonal: Diagonal) -> TileMap:
        """The map that kernels read: its keys are limited. Traced layouts may know a shorter way to it."""
        return limit_keys(self.tile_map(block_q, block_kv), kv_rows, diagonal)

    def tiles(self, block_q: int, block_kv: int) -> tuple[TileFlags, TileFlags]:
        """(full, partial)"""
        mask_index = self.tile_map(block_q, block_kv).mask_index
        return mask_index == FULL, mask_index > FULL

    @property
    def static(self) -> bool:
        """Whether the tables are built in NumPy, which makes them constants of the program."""
        return False

    def max_partial_tiles(self, block_q: int, block_kv: int) -> int:
        """A bound on the partial tiles of one sample and head, whatever is traced."""
        if self.static:
            return int((self.tile_map(block_q, block_kv).mask_index > FULL).sum((2, 3)).max())
        return self._max_traced_partial_tiles(block_q, block_kv)

    def _max_traced_partial_tiles(self, block_q: int, block_kv: int) -> int:
        return MAX_ROWS**2

    def runs(self) -> RunStructure | None:
        """Describes the mask as runs of queries, if it has that form."""
        return None

    def real_rows(self) -> RealRows:
        """How many queries and keys come before the padding, if there can be any."""
        return None

    def valid(self) -> Bool[AnyArray, " batch"]:
        """False for a sample whose traced values cannot be right."""
        return np.ones(1, bool)


def equal_runs(layout: Layout, q_runs: int, q_rows: int, kv_rows: int) -> RunStructure:
    """Describes a layout whose runs of queries all have one length."""

    def keys_by_run() -> KeysByRun:
        run_rows, queries = q_rows // q_runs, np.arange(q_rows, dtype=np.int32)
        run_of_query = jnp.asarray(queries[None] // run_rows)
        return run_of_query, layout.allowed(queries[::run_rows], np.arange(kv_rows, dtype=np.int32))[:, 0]

    return RunStructure(q_runs, keys_by_run=keys_by_run)


def built_once(tile_map: Callable[[Any, int, int], TileMap]) -> Callable[[Any, int, int], TileMap]:
    """Makes a static layout keep its tables, for every layer and pass that asks again."""

    @functools.wraps(tile_map)
    def remembering(layout: Layout, block_q: int, block_kv: int) -> TileMap:
        built = vars(layout).setdefault("_built", {}) if layout.static else {}
        if (block_q, block_kv) not in built:
            built[block_q, block_kv] = tile_map(layout, block_q, block_kv)
        return built[block_q, block_kv]

    return remembering


def tile_rows(rows: int, block: int, stride: int = 1) -> Int32[np.ndarray, "tiles rows_in_tile"]:
    """Each tile's row numbers. A ragged last tile repeats the last row."""
    starts = np.arange(0, count_tiles(rows, block) * block, stride, dtype=np.int32)
    return np.minimum(starts, rows - 1).reshape(-1, block // stride)


def rank(ascending: Int32[AnyArray, " items"], values: AnyArray) -> AnyArray:
    """How many of `ascending` are at most each value."""
    if isinstance(ascending, np.ndarray):
        return np.searchsorted(ascending, values, side="right")
    if ascending.size * values.size <= _FEW_COMPARISONS:
        return jnp.searchsorted(ascending, values, side="right", method="compare_all")
    return jnp.searchsorted(ascending, unfolded(jnp.asarray(values)), side="right", method="scan_unrolled")


def each_sample(function: Callable[..., Any], *arrays: AnyArray) -> Any:
    """Maps `function` over the batch, which broadcasts. NumPy arrays are static, and have one sample."""
    if namespace(*arrays) is np:
        return jax.tree.map(lambda x: x[None], function(*(x[0] for x in arrays)))
    batch = max(map(len, arrays))
    return jax.vmap(function)(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays))


def unfolded(x: AnyArray) -> AnyArray:
    """Keeps XLA from working out at compile time what follows from a constant, which can take minutes."""
    return x if isinstance(x, np.ndarray) else lax.optimization_barrier(x)


def lengths_fit(lengths: Int32[AnyArray, "batch runs"], rows: int) -> Bool[AnyArray, " batch"]:
    # Checking every partial sum catches an excess before it can wrap round.
    return ((lengths >= 0) & (lengths <= rows) & (lengths.cumsum(1) <= rows)).all(1)
