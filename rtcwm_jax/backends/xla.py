"""`backend="xla"`: plain JAX over the tables. It takes everything."""

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import tabled
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.core import derivatives


def refusal(call: Call) -> str | None:
    return None


def attend(call: Call) -> Outputs:
    return derivatives.attend(tabled.PLAIN, call)
