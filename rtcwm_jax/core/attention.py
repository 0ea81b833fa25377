"""`attention`, the entry point for every mask and backend."""

import functools
import math
from typing import Any

import jax
from jax.sharding import NamedSharding

from pallas_kernels.operands import Keys, Outputs, Queries
from rtcwm_jax import devices
from rtcwm_jax.backends import registry
from rtcwm_jax.backends.eight_bit import Calibration
from rtcwm_jax.backends.interface import Call
from rtcwm_jax.checks import is_traced, usual_modes
from rtcwm_jax.core import shapes
from rtcwm_jax.core.arguments import check_call, checked_sinks, prepare
from rtcwm_jax.core.dispatch import dispatch
from rtcwm_jax.core.quantized import with_checked_cache
from rtcwm_jax.core.sinks import Sinks, with_sinks
from rtcwm_jax.sharding.find_split import check_sharding, refuse_gathers, sharding_of
from rtcwm_jax.sharding.placement import vary_alike
from rtcwm_jax.sharding.ulysses import sharded_attention


def _on_one_device(run: shapes.Attend, call: Call) -> Outputs:
    def attend(call: Call) -> Outputs:
        return shapes.with_query_padding(lambda call: run(prepare(call)), vary_alike(call))

    return shapes.with_any_shapes(attend, call)


@functools.partial(jax.jit, static_argnames=("backend", "sharding"))
def _attend(call: Call, sinks: Sinks | None, backend: str, sharding: NamedSharding | None) -> Any:
    call = refuse_gathers(call, sharding)
    if sharding is None or shapes.has_no_pairs(call):
        outputs = _on_one_device(functools.partial(dispatch, backend=backend), call)
    else:
        # The branches of `auto` stay outside the `shard_map`, in which JAX cannot `vmap` them over devices.
        outputs = dispatch(
            call,
            backend,
            around=lambda run, call: sharded_attention(
                functools.partial(_on_one_device, run), call, sharding
            ),
        )
    if sinks is not None:
        outputs = with_sinks(outputs, sinks, call.q.dtype)
    return tuple(outputs) if call.options.return_lse else outputs.out


def _checked_arguments(
    q: Queries,
    segments: tuple[tuple[Keys, Keys, Any], ...],
    *,
    scale: Any = None,
    is_causal: bool = False,
    precision: Any = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    backend: str = "auto",
    return_lse: bool = False,
    reproducible: bool = False,
    sharding: NamedSharding | None = None,
    **unknown: Any,
) -> tuple[Call, Sinks | None, str, NamedSharding | None]:
    if unknown:
        options = ", ".join(attention.__kwdefaults__ or ())
        raise TypeError(f"attention has no option {next(iter(unknown))!r}; its options are {options}")
    call = check_call(
        q,
        segments,
        scale,
        soft_cap,
        precision,
        is_causal=is_causal,
        return_lse=return_lse,
        reproducible=reproducible,
    )
    sinks = checked_sinks(sinks, q.shape[2])
    sharding = sharding_of(call) if sharding is None else sharding
    if sharding is not None:
        check_sharding(sharding, call)
    gpu = devices.capability_for(devices.target_of(q, sharding))
    call = shapes.without_empty_segments(call).with_options(gpu=gpu, has_sinks=sinks is not None)
    if backend != "auto":
        registry.named(backend, shapes.backend_shapes(call))
    return call, sinks, backend, sharding


def _without_static_scale(call: Call, backend: str) -> Call:
    """Drops the scale's static value, which only `prefix` needs, so that a new value does not recompile."""
    scale, gpu = call.options.known_scale, call.options.gpu
    if backend == "auto" and gpu and not shapes.has_no_pairs(call):
        backend = registry.fastest(shapes.backend_shapes(call), "cuda")[0].name
    if scale is None or backend == "prefix":
        return call
    # Knowing that it is positive saves a pass over q. Devices other than GPUs copy q anyway, so an eager
    # call there drops the sign too, and one program serves both signs.
    positive = scale > 0 and bool(gpu or is_traced(call))
    return call.with_options(known_scale=math.inf if positive else -math.inf)


@usual_modes()
def attend_segments(
    q: Queries,
    segments: tuple[tuple[Keys, Keys, Any], ...],
    calibration: Calibration | None = None,
    /,
    **options: Any,
) -> Any:
    """Runs `attention` over several (k, v, mask) that share a softmax. A GPU does not concatenate them."""
    call, sinks, backend, sharding = _checked_arguments(q, segments, **options)
    call = with_checked_cache(call._replace(calibration=calibration))
    return _attend(_without_static_scale(call, backend), sinks, backend, sharding)


def attention(
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
    reproducible: bool = False,
    sharding: NamedSharding | None = None,
    precision: Any = None,
    soft_cap: float | None = None,
    sinks: Any = None,
) -> Any:
    """Computes softmax(q k^T * scale) v over the pairs that `mask` allows.

    A row that sees no key gives zeros and no gradient.

    Args:
        q: [batch, q rows, heads, dim], in bfloat16, float16 or float32.
        k, v: [batch, kv rows, kv heads, dim], in q's dtype. `heads` is a multiple of `kv heads`. v may have
            a dim of its own, which the result then has.
        mask: a `Mask`, such as a `df_mask` or one of `masks`, or a bool array that broadcasts
            to [batch, heads, q rows, kv rows] and has all four axes.
        scale: defaults to 1 / sqrt(dim).
        is_causal: also masks key j for query i when j > i + (kv rows - q rows), counting a run mask's
            real rows and not its padding.
        backend: "auto", "hopper", "ampere", "splash", "prefix" or "xla". A named one runs or raises
            `NotImplementedError`, saying why.
        return_lse: also return each row's log-sum-exp: float32 [batch, q rows, heads], differentiable,
            and -inf for a row that sees no key.
        reproducible: make the gradients the same bits on every run, as the output always is.
        sharding: `NamedSharding(mesh, P(batch, rows, heads))`, to split the work over devices. Without
            it, the arguments' own split of batch and heads is kept where JAX shows it: on concrete arrays
            and on Explicit mesh axes. Any other call over several devices raises.
        precision: for float32 input, as in `jnp.matmul`. None follows `jax.default_matmul_precision`. The
            default has TF32's accuracy on a GPU and bfloat16's on a TPU. "highest" has float32's, as a CPU
            always does, and on a GPU is many times slower.
        soft_cap: a Python number c. Each logit s becomes c tanh(s / c), before the mask.
        sinks: [heads]. Each is one more logit in its head's softmax, and has no value. It is not scaled or
            capped, counts in the LSE, and gets its gradient. -inf is no sink.

    Returns:
        [batch, q rows, heads, dim] in q's dtype, or `(out, lse)`.
    """
    return attend_segments(
        q,
        ((k, v, mask),),
        scale=scale,
        is_causal=is_causal,
        backend=backend,
        return_lse=return_lse,
        reproducible=reproducible,
        sharding=sharding,
        precision=precision,
        soft_cap=soft_cap,
        sinks=sinks,
    )


def backend_for(q: Queries, k: Keys, v: Keys, mask: Any = None, **options: Any) -> str:
    """Returns the backend that `attention` takes for these arguments, on q's device or the default one.

    q, k and v may be `jax.ShapeDtypeStruct`s. A named `backend` that cannot run there raises.
    """
    call, _, backend, sharding = _checked_arguments(q, ((k, v, mask),), **options)
    platform = devices.platform_of(q, sharding)
    if backend == "auto":
        return registry.fastest(shapes.backend_shapes(call), platform)[0].name
    named = registry.BACKENDS[backend]
    named.refuse(named.platform_refusal(platform))
    return backend
