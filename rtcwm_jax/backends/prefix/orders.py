"""Moving rows to the front of fixed buffers, and back, when only the device knows which rows they are."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

Rows = Float[Array, "batch rows heads dim"]
Buffers = list[list[Rows]]  # for each order, one for each of its calls


class Order(NamedTuple):
    """An order of an array's rows in which each of some calls takes a prefix."""

    sources: Int32[Array, "batch room"]  # the row at each place of the buffer; past the array's end if none
    places: Int32[Array, "batch rows"]  # the other way round
    lengths: Int32[Array, "calls batch"]

    @classmethod
    def of(cls, taken: Bool[Array, "batch calls rows"], room: int) -> "Order":
        """Each call must take all the rows that the one before takes, and at most `room`."""
        batch, _, rows = taken.shape
        room += room % 2  # or cuDNN's padding would copy the buffer again
        new = taken & ~jnp.pad(taken[:, :-1], [(0, 0), (1, 0), (0, 0)])
        counts = jnp.cumsum(new.reshape(batch, -1), 1, dtype=jnp.int32).reshape(new.shape)
        places = jnp.where(new, counts - 1, room).min(1)
        sources = jnp.full((batch, room), rows, jnp.int32)
        sources = sources.at[jnp.arange(batch)[:, None], places].set(
            jnp.arange(rows, dtype=jnp.int32), mode="drop"
        )
        return cls(sources, places, taken.sum(2, dtype=jnp.int32).T)


def _take(x: Rows, rows: Int32[Array, "batch taken"]) -> Rows:
    return jnp.take_along_axis(x, rows[:, :, None, None], 1, mode="fill", fill_value=0)


def _spread(x: Rows, orders: list[Order]) -> Buffers:
    return [[_take(x, order.sources)] * len(order.lengths) for order in orders]


def _collect(buffers: Buffers, orders: list[Order]) -> Rows:
    parts = [
        _take(buffer, jnp.where(order.places < length[:, None], order.places, buffer.shape[1]))
        for order, each_call in zip(orders, buffers, strict=True)
        for length, buffer in zip(order.lengths, each_call, strict=True)
    ]
    return jnp.asarray(sum(part.astype(jnp.float32) for part in parts), parts[0].dtype)


# Each is the other's gradient. JAX's own would be a scatter for every call, and would read the rows past a
# call's length, which cuDNN does not promise to write.
@jax.custom_vjp
def spread(x: Rows, orders: list[Order]) -> Buffers:
    """`x` in each order, with zeros for the rows that no call takes."""
    return _spread(x, orders)


@jax.custom_vjp
def collect(buffers: Buffers, orders: list[Order]) -> Rows:
    """The sum of every call's prefix, with each row back in its place."""
    return _collect(buffers, orders)


def _join_gradients(function: Any, gradient: Any) -> None:
    function.defvjp(
        lambda x, orders: (function(x, orders), orders), lambda orders, x: (gradient(x, orders), None)
    )


_join_gradients(spread, collect)
_join_gradients(collect, spread)
