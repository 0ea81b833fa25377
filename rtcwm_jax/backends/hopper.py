"""`backend="hopper"`."""

from pallas_kernels.operands import Outputs
from rtcwm_jax.call import Call


def refusal(call: Call) -> str | None:
    return "its kernels are not written yet"


def attend(call: Call) -> Outputs:
    raise NotImplementedError(refusal(call))


def check_platform(platform: str) -> None:
    raise NotImplementedError("not written yet")
