"""The plan that turns a masked call into several unmasked ones: which queries and keys each of them gets."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

MAX_CALLS = 64  # Each call is compiled separately.

HeadRows = Float[Array, "batch rows heads dim"]


class CallLengths(NamedTuple):
    """A call's real rows, at least one of each. Padding rows are finite, and their results are arbitrary."""

    queries: Int32[Array, " batch"]
    keys: Int32[Array, " batch"]


class Routes(Protocol):
    """Routes the rows of the queries, or of the keys, to the calls and back."""

    def spread(self, x: HeadRows) -> list[HeadRows]:
        """Returns each call's rows of `x`."""

    def collect(self, parts: list[HeadRows]) -> HeadRows:
        """Returns the sum of the calls' results, with the rows in their original order."""


class CallPlan(NamedTuple):
    queries: Routes
    keys: Routes
    lengths: list[CallLengths] | None  # There is one for each call, unless no call has padding.
    may_be_short: frozenset[int] = frozenset()  # These calls' queries may fill only a part of their buffer.


def _sum(parts: list[HeadRows]) -> HeadRows:
    return jnp.asarray(sum(part.astype(jnp.float32) for part in parts), parts[0].dtype)


class StaticRoutes(NamedTuple):
    """Routes for runs of static lengths, which are sliced out and concatenated for each call."""

    lengths: list[int]
    runs_of_call: list[list[int]]

    def spread(self, x: HeadRows) -> list[HeadRows]:
        pieces = lax.split(x, self.lengths, axis=1)
        return [jnp.concatenate([pieces[run] for run in runs], 1) for runs in self.runs_of_call]

    def collect(self, parts: list[HeadRows]) -> HeadRows:
        batch, _, *rest = parts[0].shape
        terms = [[jnp.zeros((batch, length, *rest), parts[0].dtype)] for length in self.lengths]
        for runs, part in zip(self.runs_of_call, parts, strict=True):
            for run, piece in zip(
                runs, lax.split(part, [self.lengths[run] for run in runs], axis=1), strict=True
            ):
                terms[run].append(piece)
        return jnp.concatenate([_sum(each) for each in terms], 1)


class RowOrder(NamedTuple):
    """An order of an array's rows in which each call of a chain takes a prefix."""

    sources: Int32[Array, "batch capacity"]  # Each buffer entry takes this row, or none if out of bounds.
    destinations: Int32[Array, "batch rows"]  # This is the inverse of `sources`.
    lengths: Int32[Array, "calls batch"]

    @classmethod
    def of(cls, taken: Bool[Array, "batch calls rows"], capacity: int) -> "RowOrder":
        """Orders the rows. Each call must take all that the one before takes, and at most `capacity`."""
        batch, _, rows = taken.shape
        new = taken & ~jnp.pad(taken[:, :-1], [(0, 0), (1, 0), (0, 0)])
        counts = jnp.cumsum(new.reshape(batch, -1), 1, dtype=jnp.int32).reshape(new.shape)
        destinations = jnp.where(new, counts - 1, capacity).min(1)
        sources = jnp.full((batch, capacity), rows, jnp.int32)
        sources = sources.at[jnp.arange(batch)[:, None], destinations].set(jnp.arange(rows), mode="drop")
        return cls(sources, destinations, taken.sum(2, dtype=jnp.int32).T)


def _take(x: HeadRows, rows: Int32[Array, "batch taken"]) -> HeadRows:
    return jnp.take_along_axis(x, rows[:, :, None, None], 1, mode="fill", fill_value=0)


class TracedRoutes(NamedTuple):
    """Routes for traced lengths: rows are gathered to the front of a fixed buffer, with zeros after them."""

    orders: list[RowOrder]

    def spread(self, x: HeadRows) -> list[HeadRows]:
        return [buffer for order in self.orders for buffer in [_take(x, order.sources)] * len(order.lengths)]

    def collect(self, parts: list[HeadRows]) -> HeadRows:
        destinations = (
            jnp.where(order.destinations < length[:, None], order.destinations, order.sources.shape[1])
            for order in self.orders
            for length in order.lengths
        )
        return _sum([_take(*pair) for pair in zip(parts, destinations, strict=True)])
