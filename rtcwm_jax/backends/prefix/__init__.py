"""`backend="prefix"`: one unmasked `jax.nn.dot_product_attention` call for each set of visible keys."""

import functools

import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import Outputs
from rtcwm_jax.backends import devices
from rtcwm_jax.backends.call import Call
from rtcwm_jax.backends.prefix import static, traced, unmasked
from rtcwm_jax.masks.runs import everything

# jax.nn aligns a causal call's first query with the first key, so missing queries are made up and computed.
_MAX_CAUSAL_KEYS_A_QUERY = 16


def refusal(call: Call) -> str | None:
    mask = call.segments[0].mask
    if call.options.is_causal and (len(call.segments) > 1 or mask != everything(*mask.shape[2:])):
        return "its calls cannot apply is_causal together with a mask or a cache"
    if call.options.return_lse:
        return "jax.nn gives no float32, differentiable LSE for return_lse"
    if call.options.known_scale is None:
        return "jax.nn needs a scale that is not traced"
    return (static if static.takes(call) else traced).refusal(call)


def cudnn_refusal(call: Call) -> str | None:
    """Why a GPU would run the call without cuDNN, if it would."""
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, got {call.q.dtype}"
    if not call.options.gpu or call.options.gpu[0] < devices.AMPERE:
        return "cuDNN needs an NVIDIA GPU from Ampere on"
    dim = max(call.q.shape[3], call.segments[0].v.shape[3])
    widest = 256 if call.options.gpu[0] == devices.HOPPER else 128  # its backward sets the limit
    if dim > widest:
        return f"cuDNN takes head dims up to {widest} on this GPU, got {dim}"
    q_rows, kv_rows = call.q.shape[1], sum(segment.k.shape[1] for segment in call.segments)
    if kv_rows == 1:
        return "cuDNN needs more than one key"
    if call.options.is_causal and kv_rows > _MAX_CAUSAL_KEYS_A_QUERY * q_rows > _MAX_CAUSAL_KEYS_A_QUERY:
        return f"cuDNN's is_causal would take {kv_rows} queries' time for {q_rows}"
    if call.options.reproducible:
        return "cuDNN's gradients vary from run to run"
    return None


def attend(call: Call) -> Outputs:
    form = static if static.takes(call) else traced
    branches = {"default": functools.partial(form.attend, unmasked.in_blocks)}
    if not cudnn_refusal(call):
        branches["cuda"] = functools.partial(form.attend, unmasked.cudnn)
    out = lax.platform_dependent(call, **branches)
    return Outputs(out, jnp.zeros(out.shape[:3], jnp.float32))  # `refusal` keeps this LSE from callers
