"""A call as several unmasked ones: which rows each of them gets."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

MAX_CALLS = 64  # each is compiled on its own

Rows = Float[Array, "batch rows heads dim"]


class CallLengths(NamedTuple):
    """The rows that count, at least one each. The rest are finite, and their results may be anything."""

    queries: Int32[Array, " batch"]
    keys: Int32[Array, " batch"]


class Routes(Protocol):
    """Where the rows of the queries, or of the keys, go."""

    def spread(self, x: Rows) -> list[Rows]:
        """Each call's rows."""

    def collect(self, parts: list[Rows]) -> Rows:
        """The sum of the calls' results, with each row back in its place."""


class CallPlan(NamedTuple):
    queries: Routes
    keys: Routes
    lengths: list[CallLengths] | None  # for each call, unless all its rows count
    loose: frozenset[int] = frozenset()  # the calls whose queries may fill only a part of their buffer


def _sum(parts: list[Rows]) -> Rows:
    return jnp.asarray(sum(part.astype(jnp.float32) for part in parts), parts[0].dtype)


class StaticRoutes(NamedTuple):
    """Routes for runs of known lengths: each call's are cut out and joined."""

    lengths: list[int]
    runs_of_call: list[list[int]]

    def spread(self, x: Rows) -> list[Rows]:
        pieces = lax.split(x, self.lengths, axis=1)
        return [jnp.concatenate([pieces[run] for run in runs], 1) for runs in self.runs_of_call]

    def collect(self, parts: list[Rows]) -> Rows:
        batch, _, *rest = parts[0].shape
        terms = [[jnp.zeros((batch, length, *rest), parts[0].dtype)] for length in self.lengths]
        for runs, part in zip(self.runs_of_call, parts, strict=True):
            for run, piece in zip(
                runs, lax.split(part, [self.lengths[run] for run in runs], axis=1), strict=True
            ):
                terms[run].append(piece)
        return jnp.concatenate([_sum(each) for each in terms], 1)


class RowOrder(NamedTuple):
    """An order of an array's rows in which each of some calls takes a prefix."""

    sources: Int32[Array, "batch room"]  # the row at each place of the buffer; past the array's end if none
    places: Int32[Array, "batch rows"]  # the other way round
    lengths: Int32[Array, "calls batch"]

    @classmethod
    def of(cls, taken: Bool[Array, "batch calls rows"], room: int) -> "RowOrder":
        """Each call must take all the rows that the one before takes, and at most `room`."""
        batch, _, rows = taken.shape
        new = taken & ~jnp.pad(taken[:, :-1], [(0, 0), (1, 0), (0, 0)])
        counts = jnp.cumsum(new.reshape(batch, -1), 1, dtype=jnp.int32).reshape(new.shape)
        places = jnp.where(new, counts - 1, room).min(1)
        sources = jnp.full((batch, room), rows, jnp.int32)
        sources = sources.at[jnp.arange(batch)[:, None], places].set(jnp.arange(rows), mode="drop")
        return cls(sources, places, taken.sum(2, dtype=jnp.int32).T)


def _take(x: Rows, rows: Int32[Array, "batch taken"]) -> Rows:
    return jnp.take_along_axis(x, rows[:, :, None, None], 1, mode="fill", fill_value=0)


class TracedRoutes(NamedTuple):
    """Routes that only the device knows: rows go to the front of a fixed buffer, and zeros fill the rest."""

    orders: list[RowOrder]

    def spread(self, x: Rows) -> list[Rows]:
        return [buffer for order in self.orders for buffer in [_take(x, order.sources)] * len(order.lengths)]

    def collect(self, parts: list[Rows]) -> Rows:
        places = (
            jnp.where(order.places < length[:, None], order.places, order.sources.shape[1])
            for order in self.orders
            for length in order.lengths
        )
        return _sum([_take(*pair) for pair in zip(parts, places, strict=True)])
