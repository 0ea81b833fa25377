"""Run a recorded attention case through rtcwm_jax. Results are in the recorded layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

import rtcwm_jax as rj
from parity.fixture_format import GRADIENTS, SPAN_LENGTHS, Case
from rtcwm_jax.reference.visibility import span_visibility

# All the committed small spans fit in one step, so that they share a compilation.
CAPACITY_STEP = 600

Arrays = dict[str, np.ndarray]


class Check(NamedTuple):
    """One way to run a case. `padded` gives a span's mask a capacity, which makes its lengths traced."""

    case: Case
    backend: str
    dtype: str
    padded: bool = False

    def __str__(self) -> str:
        return "-".join([self.case.name, self.backend, self.dtype, *["capacity"] * self.padded])


def rows_first(case: Case, array: np.ndarray) -> np.ndarray:
    """Transposes to [batch, rows, heads, dim] from the case's own layout, and back."""
    return array.swapaxes(1, 2) if case.kind == "block_sparse" else array


def shape_of(case: Case, name: str) -> tuple[int, ...]:
    """Returns an input's shape as [batch, rows, heads, dim]."""
    if len(case.shape(name)) != 4:
        raise ValueError(f"{case.name}: {name} must have four axes, got shape {case.shape(name)}")
    return rows_first(case, np.broadcast_to(0, case.shape(name))).shape


def inputs(case: Case, dtype: str) -> list[np.ndarray]:
    """Returns q, k, v, and dout if there is one."""
    return [case[name].astype(dtype) for name in ("q", "k", "v", "dout") if case.fields[name] is not None]


def span_mask(case: Case, build: Callable[..., Any] = rj.df_mask, **options: Any) -> Any:
    return build(
        *(case[name] for name in SPAN_LENGTHS),
        first_chunk=case["first_chunk"],
        static_sees_first=case["static_sees_first"],
        geometry=rj.Geometry(**case["geometry"]),
        **options,
    )


def _mask(case: Case, capacity: int | None = None) -> Any:
    """Returns the mask in the form that `rj.attention` takes."""
    if case.kind == "span":
        return span_mask(case, capacity=capacity)
    if case.kind == "block_sparse":
        lengths = shape_of(case, "q")[1], shape_of(case, "k")[1]
        return rj.BlockSelection(case["keep"], case["block_q"], case["block_kv"], *lengths)
    return None if case["mask"] is None else np.expand_dims(case["mask"], (1, 2)[: 4 - case["mask"].ndim])


def visible(case: Case, rows: np.ndarray) -> Bool[np.ndarray, "batch heads rows kv_rows"]:
    """Returns the keys that each of `rows` sees, without the library's masks."""
    if case.kind == "span":
        return span_mask(case, span_visibility).sees(rows)[None, None]
    q_rows, keys = shape_of(case, "q")[1], np.arange(shape_of(case, "k")[1])
    if case.kind == "block_sparse":
        return case["keep"][:, :, rows // case["block_q"]][..., keys // case["block_kv"]] != 0
    mask = np.ones((1, 1, 1, 1), bool) if case["mask"] is None else _mask(case)
    mask = np.broadcast_to(mask, (*mask.shape[:2], q_rows, keys.size))[:, :, rows]
    return mask & (keys <= rows[:, None] + keys.size - q_rows) if case["is_causal"] else mask


def _capacity(check: Check) -> int | None:
    return -(-shape_of(check.case, "q")[1] // CAPACITY_STEP) * CAPACITY_STEP if check.padded else None


def _options(check: Check) -> dict[str, Any]:
    name = "is_causal" if check.case.kind == "prefill" else "scale"
    return {"backend": check.backend, name: check.case[name]}


@jax.default_matmul_precision("highest")
def refusal(check: Check) -> str | None:
    """Returns why the backend cannot run this check here, if it cannot."""
    capacity = _capacity(check)

    def operand(name: str) -> Any:
        batch, rows, heads, dim = shape_of(check.case, name)
        return jax.ShapeDtypeStruct((batch, capacity or rows, heads, dim), check.dtype)

    q, k, v = map(operand, "qkv")
    try:
        rj.backend_for(q, k, v, _mask(check.case, capacity), **_options(check))
    except NotImplementedError as error:
        return str(error)
    return None


def _with_gradients(attend: Callable[..., Any], q: Any, k: Any, v: Any, dout: Any = None) -> dict[str, Any]:
    if dout is None:
        return {"out": attend(q, k, v)}
    out, pull_back = jax.vjp(attend, q, k, v)
    return {"out": out, **dict(zip(GRADIENTS, pull_back(dout), strict=True))}


_ENTRY_POINTS: dict[str, Callable[..., Any]] = {
    "span": rj.attention,
    "block_sparse": partial(rj.compat.attend, enable_gqa=True),
    "prefill": rj.compat.attn_prefill,
}


@partial(jax.jit, static_argnames=("kind", "backend", "scale", "is_causal"))
def _run(arrays: list[Any], mask: Any, kind: str, **options: Any) -> dict[str, Any]:
    return _with_gradients(lambda q, k, v: _ENTRY_POINTS[kind](q, k, v, mask, **options), *arrays)


@jax.default_matmul_precision("highest")  # The originals were recorded in true float32.
def replay(check: Check) -> Arrays:
    """Returns out, and dq, dk and dv if the case has a dout."""
    case, capacity = check.case, _capacity(check)
    arrays, rows = inputs(case, check.dtype), case.shape("q")[1]
    mask = case["mask"] if case.kind == "prefill" else _mask(case, capacity)
    if capacity:
        if (span_rows := span_mask(case).shape[2]) != rows:
            raise ValueError(f"{case.name}: the span has {span_rows} rows, and q has {rows}")
        arrays = [np.pad(array, [(0, 0), (0, capacity - rows), (0, 0), (0, 0)]) for array in arrays]
    results = jax.device_get(_run(arrays, mask, case.kind, **_options(check)))
    return {name: array[:, :rows] for name, array in results.items()} if capacity else results
