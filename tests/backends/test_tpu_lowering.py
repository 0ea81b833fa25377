"""Real sizes lowered for a TPU, which needs no TPU compiler. Memory is checked by arithmetic alone."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import rtcwm_jax as rj
from pallas_kernels.splash import kernels
from rtcwm_jax.backends import splash
from tests.helpers import kinds

FRAME = 1008
# A TensorCore has this many bytes of scalar memory, according to `pltpu.get_tpu_info`.
SCALAR_MEMORY = dict.fromkeys(["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x"], 2**20)
KINDS = [*kinds.static_masks(FRAME), *kinds.sample_masks(FRAME), *kinds.caches(FRAME)]


def compiling_for(generation):
    device = AbstractDevice(generation, 1, "tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device))


def both_passes_of(kind, x, n):
    if kind in kinds.caches(FRAME):
        x = x[:, : 5 * FRAME]
        attend = kinds.caches(FRAME)[kind](x).attend
    else:
        static = kinds.static_masks(FRAME).get(kind)
        mask = static() if static else kinds.sample_masks(FRAME)[kind](n)
        x = x[:, :, : mask.shape[1]] if mask.shape[1] > 1 else x
        attend = functools.partial(rj.attention, mask=mask)
    out, pull_back = jax.vjp(attend, x, x, x)
    return pull_back(out)


def padded_bytes(heads, rows, columns):
    """Returns the bytes that a table of int32 takes in scalar memory."""
    return 4 * heads * (rows + -rows % 8) * (columns + -columns % 128)


@pytest.fixture
def seen(monkeypatch):
    """Records the calls that splash plans for, and the bytes of each kernel's tables."""
    calls, table_bytes = [], []
    plan_for, mask_info = splash.plan_for, kernels._mask_info

    def measured(steps):
        table_bytes.append(sum(padded_bytes(*table.shape) for table in steps[:3] if table is not None))
        return mask_info(steps)

    monkeypatch.setattr(splash, "plan_for", lambda call: calls.append(call) or plan_for(call))
    monkeypatch.setattr(kernels, "_mask_info", measured)
    return calls, table_bytes


def most_table_bytes(call, generation):
    with compiling_for(generation):
        assert splash.Splash().refusal(call) is None
        plan = splash.plan_for(call)
    heads = plan.kv_heads_at_once * plan.heads // plan.kv_heads if plan.tables_per_head else 1
    return 3 * padded_bytes(heads, *plan.grid)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind == "df_mask in a capacity" else pytest.mark.slow) for kind in KINDS],
)
def test_both_passes_lower_and_their_tables_fit_every_generation(kind, seen):
    x, n = (
        jax.ShapeDtypeStruct((1, kinds.FRAMES * FRAME, 56, 128), jnp.bfloat16),
        jax.ShapeDtypeStruct((1,), jnp.int32),
    )
    with compiling_for("TPU v5 lite"), jax.enable_x64(True):  # x64 must not reach the kernels.
        program = (
            jax.jit(functools.partial(both_passes_of, kind))
            .trace(x, n)
            .lower(lowering_platforms=("tpu",))
            .as_text()
        )
    assert program.count("@tpu_custom_call") == 3 and "LayoutConstraint" in program

    (*_, call), table_bytes = seen
    assert len(table_bytes) == 3 and max(table_bytes) <= most_table_bytes(call, "TPU v5 lite")
    for generation, room in SCALAR_MEMORY.items():
        assert most_table_bytes(call, generation) <= room * 3 // 4, generation  # The kernels need the rest.
