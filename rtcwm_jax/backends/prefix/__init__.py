"""`backend="prefix"`: one unmasked cuDNN call for each set of visible keys."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import Gradients, Outputs, Residuals, pad_rows, split_rows
from rtcwm_jax import devices
from rtcwm_jax.backends.interface import Backend, Call, Segment
from rtcwm_jax.backends.prefix import static, traced
from rtcwm_jax.backends.prefix.plan import CallPlan, Rows
from rtcwm_jax.backends.prefix.unmasked import Cudnn, InXla
from rtcwm_jax.masks.causal import causal
from rtcwm_jax.masks.run_mask import everything

# cuDNN aligns a causal call's first query with the first key, so missing queries are made up and computed.
_MAX_CAUSAL_KEYS_A_QUERY = 16
_SMALLEST_ROOM = 128  # one tile of queries


def _with_causal_as_option(call: Call) -> Call:
    k, v, mask = call.segments[0]
    if mask != causal(mask.shape[2], kv_rows=mask.shape[3]):
        return call
    return call.with_options(is_causal=True)._replace(segments=(Segment(k, v, everything(*mask.shape[2:])),))


def _cudnn_refusal(call: Call) -> str | None:
    """Why a GPU would run the call without cuDNN, if it would."""
    call = _with_causal_as_option(call)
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


def _planned(call: Call) -> tuple[CallPlan, list[Cudnn | InXla]]:
    plan = (static if static.takes(call) else traced).plan(call)
    k, v, _ = zip(*call.segments, strict=True)
    queries = plan.queries.spread(call.q)
    keys, values = (plan.keys.spread(jnp.concatenate(x, 1)) for x in (k, v))
    kind = Cudnn if call.options.platform == "cuda" and not _cudnn_refusal(call) else InXla
    each_call = zip(queries, keys, values, plan.lengths or [None] * len(queries), strict=True)
    return plan, [kind(call.options, *arguments) for arguments in each_call]


def _nan_if_invalid(call: Call, x: Rows) -> Rows:
    """NaN for an invalid sample. A static mask has none."""
    return x if static.takes(call) else x * jnp.sign(call.scale).astype(x.dtype)[:, None, None, None]


def _forward_in_least_room(each: Cudnn | InXla) -> Outputs:
    """cuDNN's forward takes the time of its whole buffer of queries, so it gets the least that fits."""
    room = each.q.shape[1]
    rooms = [room // part for part in (16, 4) if room // part >= _SMALLEST_ROOM] + [room]

    def forward(rows: int) -> Outputs:
        return jax.tree.map(lambda x: pad_rows(x, room), each._replace(q=each.q[:, :rows]).forward())

    assert each.lengths is not None
    choice = (each.lengths.queries.max() > jnp.array(rooms[:-1], jnp.int32)).sum()
    return lax.switch(choice, [functools.partial(forward, rows) for rows in rooms])


class Prefix(Backend):
    name = "prefix"

    def refusal(self, call: Call) -> str | None:
        call = _with_causal_as_option(call)
        mask = call.segments[0].mask
        if call.options.is_causal and (len(call.segments) > 1 or mask != everything(*mask.shape[2:])):
            return "its calls cannot apply is_causal together with a mask or a cache"
        if call.options.return_lse:
            return "cuDNN's LSE has no gradient, which return_lse promises"
        if call.options.known_scale is None:
            return "cuDNN needs a scale that is not traced"
        return (static if static.takes(call) else traced).refusal(call)

    def auto_refusal(self, call: Call) -> str | None:
        return _cudnn_refusal(call)

    def adapt(self, call: Call) -> Call:
        return _with_causal_as_option(call)

    def forward(self, call: Call) -> Residuals:
        plan, calls = _planned(call)
        results = (_forward_in_least_room(x) if i in plan.loose else x.forward() for i, x in enumerate(calls))
        outs, lses = zip(*results, strict=True)
        lse = plan.queries.collect([lse[..., None] for lse in lses])[..., 0]
        return Residuals(_nan_if_invalid(call, plan.queries.collect(list(outs))), lse)

    def backward(self, call: Call, residuals: Residuals, cotangents: Outputs) -> Gradients:
        """The keys are copied again, so that no copy stays between the passes."""
        plan, calls = _planned(call)
        by_query = map(
            plan.queries.spread,
            (residuals.out, residuals.lse[..., None], _nan_if_invalid(call, cotangents.out)),
        )
        gradients = (
            each.backward(Outputs(out, lse[..., 0]), dout)
            for each, out, lse, dout in zip(calls, *by_query, strict=True)
        )
        dq, dk, dv = map(list, zip(*gradients, strict=True))
        k, v, _ = zip(*call.segments, strict=True)
        return Gradients(
            plan.queries.collect(dq),
            split_rows(plan.keys.collect(dk), k, 1),
            split_rows(plan.keys.collect(dv), v, 1),
        )
