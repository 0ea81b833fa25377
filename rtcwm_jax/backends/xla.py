"""`backend="xla"`: plain JAX over the tables. It takes everything."""

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import derivatives, tabled
from rtcwm_jax.backends.call import Call


def refusal(call: Call) -> str | None:
    return None


def attend(call: Call) -> Outputs:
    return derivatives.attend(tabled.PLAIN, call)
