"""`backend="prefix"`: one unmasked cuDNN call for each distinct set of visible keys.

Queries that see the same keys share a call. `static.py` plans the calls where the runs' lengths are known at
trace time, and `traced.py` where they are not.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import Gradients, Outputs, Residuals, pad_rows, split_rows
from pallas_kernels.private_jax import cudnn_version
from rtcwm_jax import devices
from rtcwm_jax.backends.interface import Backend, Call, Segment
from rtcwm_jax.backends.prefix import static, traced
from rtcwm_jax.backends.prefix.plan import CallPlan, HeadRows
from rtcwm_jax.backends.prefix.unmasked import Cudnn, InXla
from rtcwm_jax.masks.causal import causal
from rtcwm_jax.masks.run_mask import everything

# cuDNN's causal mask is top-left aligned, so dummy queries are prepended, and cost as much as real ones.
_MAX_CAUSAL_KEYS_PER_QUERY = 16
_MIN_CAPACITY = 128  # This is one tile of queries.
_MAX_BATCH_OR_HEADS = 2**16 - 1  # Each is an axis of cuDNN's CUDA grid.
_OLDEST_CUDNN = 91501  # Before 9.15.1, its backward can read out of bounds under CUDA graphs.


def _with_causal_as_option(call: Call) -> Call:
    """Replaces a `causal` mask with `is_causal`, which cuDNN applies itself."""
    k, v, mask = call.segments[0]
    if mask != causal(mask.shape[2], kv_rows=mask.shape[3]):
        return call
    return call.with_options(is_causal=True)._replace(segments=(Segment(k, v, everything(*mask.shape[2:])),))


def _cudnn_refusal(call: Call) -> str | None:
    """Says why a GPU would run the call without cuDNN, or returns None."""
    call = _with_causal_as_option(call)
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, got {call.q.dtype}"
    if not call.options.gpu or call.options.gpu[0] < devices.AMPERE:
        return "cuDNN needs an NVIDIA GPU from Ampere on"
    # A host with no GPU compiles for another one, whose cuDNN it cannot know.
    if devices.gpu_generation() and ((version := cudnn_version()) or 0) < _OLDEST_CUDNN:
        return f"it needs cuDNN 9.15.1 ({_OLDEST_CUDNN}) or later, and found {version or 'none'}"
    batch, _, heads, _ = call.q.shape
    if max(batch, heads) > _MAX_BATCH_OR_HEADS:
        return f"cuDNN takes a batch and heads of up to {_MAX_BATCH_OR_HEADS} each, got {batch} and {heads}"
    dim = max(call.q.shape[3], call.segments[0].v.shape[3])
    widest = 256 if call.options.gpu[0] == devices.HOPPER else 128  # Its backward sets the limit.
    if dim > widest:
        return f"cuDNN takes head dims up to {widest} on this GPU, got {dim}"
    q_rows, kv_rows = call.q.shape[1], sum(segment.k.shape[1] for segment in call.segments)
    if kv_rows == 1:
        return "cuDNN needs more than one key"
    if call.options.is_causal and kv_rows > _MAX_CAUSAL_KEYS_PER_QUERY * q_rows > _MAX_CAUSAL_KEYS_PER_QUERY:
        return f"cuDNN's is_causal would take {kv_rows} queries' time for {q_rows}"
    if call.options.reproducible:
        return "cuDNN's gradients vary from run to run"
    if call.options.known_scale in (math.inf, -math.inf):
        # Only the scale's sign was kept, since the whole call was ruled out before it was split over devices.
        return "cuDNN cannot take the call as a whole"
    return None


def _plan_calls(call: Call) -> tuple[CallPlan, list[Cudnn | InXla]]:
    plan = (static if static.takes(call) else traced).plan(call)
    k, v, _ = zip(*call.segments, strict=True)
    queries = plan.queries.spread(call.q)
    keys, values = (plan.keys.spread(jnp.concatenate(x, 1)) for x in (k, v))
    implementation = Cudnn if call.options.platform == "cuda" and not _cudnn_refusal(call) else InXla
    each_call = zip(queries, keys, values, plan.lengths or [None] * len(queries), strict=True)
    return plan, [implementation(call.options, *arguments) for arguments in each_call]


def _nan_if_invalid(call: Call, x: HeadRows) -> HeadRows:
    """Makes an invalid sample NaN, as its scale is. A static mask has no invalid sample."""
    return x if static.takes(call) else x * jnp.sign(call.scale).astype(x.dtype)[:, None, None, None]


def _forward_in_smallest_buffer(unmasked: Cudnn | InXla) -> Outputs:
    """Runs the forward on the smallest query buffer that fits, since cuDNN takes as long for padding."""
    capacity = unmasked.q.shape[1]
    capacities = [capacity // n for n in (16, 4) if capacity // n >= _MIN_CAPACITY] + [capacity]

    def forward(rows: int) -> Outputs:
        outputs = unmasked._replace(q=unmasked.q[:, :rows]).forward()
        return jax.tree.map(lambda x: pad_rows(x, capacity), outputs)

    assert unmasked.lengths is not None
    choice = (unmasked.lengths.queries.max() > jnp.array(capacities[:-1], jnp.int32)).sum()
    return lax.switch(choice, [functools.partial(forward, rows) for rows in capacities])


class Prefix(Backend):
    name = "prefix"

    def refusal(self, call: Call) -> str | None:
        call = _with_causal_as_option(call)
        mask = call.segments[0].mask
        if call.options.is_causal and (len(call.segments) > 1 or mask != everything(*mask.shape[2:])):
            return "its calls cannot apply is_causal together with a mask or a cache"
        if call.options.return_lse:
            return "cuDNN's LSE has no gradient, which return_lse promises"
        if call.options.soft_cap or call.options.has_sinks:
            return "its cuDNN calls take no soft_cap or sinks"
        if call.options.known_scale is None:
            return "cuDNN needs a scale that is not traced"
        return (static if static.takes(call) else traced).refusal(call)

    def auto_refusal(self, call: Call) -> str | None:
        return _cudnn_refusal(call)

    def adapt(self, call: Call) -> Call:
        return _with_causal_as_option(call)

    def forward(self, call: Call) -> Residuals:
        plan, calls = _plan_calls(call)
        results = (
            _forward_in_smallest_buffer(x) if i in plan.may_be_short else x.forward()
            for i, x in enumerate(calls)
        )
        outs, lses = zip(*results, strict=True)
        lse = plan.queries.collect([lse[..., None] for lse in lses])[..., 0]
        return Residuals(_nan_if_invalid(call, plan.queries.collect(list(outs))), lse)

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        """Gathers the keys again, so that no copy of them is saved between the passes."""
        plan, calls = _plan_calls(call)
        by_query = map(
            plan.queries.spread,
            (residuals.out, residuals.lse[..., None], _nan_if_invalid(call, cotangents.out)),
        )
        gradients = (
            unmasked.backward(Outputs(out, lse[..., 0]), dout)
            for unmasked, out, lse, dout in zip(calls, *by_query, strict=True)
        )
        dq, dk, dv = map(list, zip(*gradients, strict=True))
        k, v, _ = zip(*call.segments, strict=True)
        return Gradients(
            plan.queries.collect(dq),
            split_rows(plan.keys.collect(dk), k, 1),
            split_rows(plan.keys.collect(dv), v, 1),
        )
