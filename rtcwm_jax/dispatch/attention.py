"""`attention`, the one entry to every mask and backend."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding

from pallas_kernels.operands import Keys, Outputs, Queries
from rtcwm_jax.backends import choice, devices
from rtcwm_jax.backends.call import Call, check_call, prepare
from rtcwm_jax.backends.sealed import vary_alike
from rtcwm_jax.checks import usual_modes
from rtcwm_jax.dispatch.find_split import check_sharding, refuse_gathers, sharding_of
from rtcwm_jax.dispatch.run_split import on_many_devices


@functools.partial(jax.jit, static_argnames=("backend", "sharding"))
def _attend(call: Call, backend: str, sharding: NamedSharding | None) -> Any:
    def attend(call: Call) -> Outputs:
        return choice.run(prepare(vary_alike(call)), backend)

    call = refuse_gathers(call, sharding)
    outputs = attend(call) if sharding is None else on_many_devices(attend, call, sharding)
    return tuple(outputs) if call.options.return_lse else outputs.out


def _checked(
    q: Queries,
    segments: tuple[tuple[Keys, Keys, Any], ...],
    *,
    scale: Any = None,
    is_causal: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
    reproducible: bool = False,
    sharding: NamedSharding | None = None,
) -> tuple[Call, str, NamedSharding | None]:
    call = check_call(
        q, segments, scale, is_causal=is_causal, return_lse=return_lse, reproducible=reproducible
    )
    sharding = sharding_of(call) if sharding is None else sharding
    if sharding is not None:
        check_sharding(sharding, call)
    call = choice.aimed(call, devices.target_of(q, sharding))
    choice.check_backend(backend, call)
    return call, backend, sharding


@usual_modes()
def attend_segments(q: Queries, segments: tuple[tuple[Keys, Keys, Any], ...], **options: Any) -> Any:
    """`attention` over several (k, v, mask) that share a softmax, with no copy to join them on a GPU."""
    return _attend(*_checked(q, segments, **options))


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
) -> Any:
    """softmax(q k^T * scale) v over the pairs that `mask` allows.

    A row that sees no key gives zeros and no gradient.

    Args:
        q: [batch, q rows, heads, dim], in bfloat16, float16 or float32.
        k, v: [batch, kv rows, kv heads, dim], in q's dtype. `heads` is a multiple of `kv heads`.
        mask: a `Mask`, such as a `df_mask` or one of `masks`, or a bool array that broadcasts
            to [batch, heads, q rows, kv rows] and has all four axes.
        scale: defaults to 1 / sqrt(dim).
        is_causal: also hides key j from query i when j > i + (kv rows - q rows), counting a run mask's
            real rows and not its padding.
        backend: "auto", "hopper", "splash", "prefix" or "xla". A named one runs or raises
            `NotImplementedError`, saying why.
        return_lse: also return each row's log-sum-exp: float32 [batch, q rows, heads], differentiable,
            and -inf for a row that sees no key.
        reproducible: make the gradients the same bits on every run, as the output always is.
        sharding: `NamedSharding(mesh, P(batch, rows, heads))`, to split the work over devices. Without
            it, the arguments' own split of batch and heads is kept where JAX shows it: on concrete arrays
            and on Explicit mesh axes. Any other call over several devices raises.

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
    )


def backend_for(q: Queries, k: Keys, v: Keys, mask: Any = None, **options: Any) -> str:
    """The backend that `attention` takes with these arguments, on q's device or else the default one.

    q, k and v may be `jax.ShapeDtypeStruct`s. A named `backend` that cannot run there raises.
    """
    call, backend, sharding = _checked(q, ((k, v, mask),), **options)
    return choice.name_on(call, backend, devices.platform_of(q, sharding))
