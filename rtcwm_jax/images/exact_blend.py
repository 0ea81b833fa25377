"""A float32 linear blend that rounds like a hardware fused multiply-add, whatever the compiler contracts.

`jax.lax` has no fused multiply-add, and each compiler picks for itself which `a * b + c` become one. Here
every product that feeds a sum is either exact, so that fusing changes nothing, or passes through an integer
operation first, so that it cannot be fused. The method is Boldo and Melquiond's: error-free product and sums,
then rounding to odd.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

Values = Float32[Array, "..."]

_BITS_OF_FOUR = 0x40800000
_HIGH_HALF = -(1 << 12)  # This keeps 12 of the 24 significant bits.


def _bits(x: Values) -> Int32[Array, "..."]:
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Int32[Array, "..."]) -> Values:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _rounded_product(a: Values, b: Values) -> Values:
    # The cap changes no value, but no compiler can know that, so the product is rounded on its own.
    return _from_bits(jnp.minimum(_bits(a * b), _BITS_OF_FOUR))


def _halves(x: Values) -> tuple[Values, Values]:
    high = _from_bits(_bits(x) & _HIGH_HALF)
    return high, x - high


def _product_and_error(a: Values, b: Values) -> tuple[Values, Values]:
    product = _rounded_product(a, b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _sum_and_error(a: Values, b: Values) -> tuple[Values, Values]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _sum_rounded_to_odd(a: Values, b: Values) -> Values:
    """Adds, and gives an inexact sum an odd last bit, so that a later rounding cannot take it for a tie."""
    total, error = _sum_and_error(a, b)
    toward_zero = _bits(total) + ((_bits(total) ^ _bits(error)) >> 31)
    return jnp.where(error == 0, total, _from_bits(toward_zero | 1))


def blend(first: Values, first_weight: Values, second: Values, second_weight: Values) -> Values:
    """Returns `fma(first, first_weight, second * second_weight)`, bit for bit.

    Operands lie in [0, 2], and each product is 0 or above 2^-79, so that no error term underflows.
    """
    product, product_error = _product_and_error(first, first_weight)
    total, total_error = _sum_and_error(product, _rounded_product(second, second_weight))
    return total + _sum_rounded_to_odd(total_error, product_error)
