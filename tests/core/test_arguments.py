"""What `attention` refuses, which backend it takes, and what the package exports."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from tests.helpers.attention import TOY, TOY_SPAN
from tests.helpers.paths import ROOT

has_hopper_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about a machine with no accelerator")


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


X = np.zeros((2, 8, 4, 16), jnp.bfloat16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": X[0]}, ValueError, r"q must be \[batch, rows, heads, dim\].*got shape \(8, 4, 16\)"),
        ({"q": X[:, :, :0]}, ValueError, "q must be .*heads and dim above 0"),
        ({"q": [1.0]}, TypeError, "q must be an array, got list"),
        ({"q": X.astype(np.int32)}, TypeError, "q must be .*float32, got int32"),
        ({"k": X.astype(np.float32)}, TypeError, "k must have q's dtype bfloat16, got float32"),
        ({"k": X[:1]}, ValueError, r"k must have the batch and head dim of q.*got shape \(1, 8"),
        ({"k": X[:, :, :3]}, ValueError, "q's heads must be a multiple of k's, got 4 and 3"),
        ({"v": X[:, :7]}, ValueError, r"v must have k's shape \(2, 8, 4, 16\), got \(2, 7"),
        (
            {"mask": rj.df_mask(*TOY_SPAN, geometry=TOY)},
            ValueError,
            "for 402 x 402 rows, but q has 8 and k has 8",
        ),
        ({"mask": rj.df_mask(7, 0, 0, 0)}, ValueError, "for 7 x 7 rows, but q has 8"),
        ({"mask": rj.df_mask([1, 2, 3], 0, 0, 0, capacity=8)}, ValueError, "batch must be 1 or q's 2, got 3"),
        ({"mask": np.ones((1, 2, 8, 8), bool)}, ValueError, "heads must be 1 or q's 4, got 2"),
        ({"mask": np.ones((1, 1, 8, 9), bool)}, ValueError, "for 8 x 9 rows, but q has 8 and k has 8"),
        ({"mask": np.ones((8, 8), bool)}, ValueError, r"must be 4-D.*got shape \(8, 8\)"),
        ({"mask": np.ones((1, 1, 8, 8))}, TypeError, "boolean, got float64: 0/1 and additive"),
        ({"mask": "causal"}, TypeError, "mask must be .*got str"),
        ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": [1.0, 2.0]}, TypeError, "scale must be one real number"),
        ({"scale": "1"}, TypeError, "scale must be one real number"),
        ({"precision": "fp32"}, ValueError, "precision must be None, 'default', .*got 'fp32'"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be between .* or None for no cap, got 0"),
        ({"soft_cap": float("inf")}, ValueError, "soft_cap must be between"),
        ({"soft_cap": True}, TypeError, "soft_cap must be one real number or None, got True"),
        ({"sinks": np.zeros(2)}, ValueError, r"one logit for each of the 4 query heads, got shape \(2,\)"),
        ({"sinks": True}, TypeError, "sinks must hold real numbers, got bool"),
        ({"sinks": [0] * 4, "backend": "prefix"}, NotImplementedError, "no soft_cap or sinks"),
        ({"soft_cap": 30, "backend": "prefix"}, NotImplementedError, "no soft_cap or sinks"),
        ({"is_causal": "no"}, TypeError, "is_causal must be a bool, got 'no'"),
        ({"backend": "triton"}, ValueError, "backend must be one of .*got 'triton'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        rj.attention(**{"q": X, "k": X, "v": X, **changes})


def test_a_misspelt_option_is_named_with_those_that_exist():
    cache = rj.RollingCache.create(2, 4, 16, X.dtype, frame_rows=8, window=2)
    for call in (rj.backend_for, cache.attend):
        with pytest.raises(
            TypeError, match=r"^attention has no option 'causal'; .*scale, is_causal, backend"
        ):
            call(X, X, X, causal=True)


def test_a_traced_flag_is_refused():
    with pytest.raises(TypeError, match=r"is_causal must be a Python bool.*static argument"):
        jax.jit(rj.attention)(X, X, X, is_causal=True)
    with pytest.raises(TypeError, match=r"soft_cap must be a Python number.*static argument"):
        jax.jit(rj.attention)(X, X, X, soft_cap=30.0)


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="the rows of k must be between 0 and 1048576, got 1048577"):
        rj.backend_for(shaped(1, 1, 1, 64), *[shaped(1, 2**20 + 1, 1, 64)] * 2)


@has_hopper_kernels
def test_hopper_refuses_wide_heads():
    with pytest.raises(NotImplementedError, match="head dims up to 128, got 136"):
        rj.backend_for(*[shaped(1, 8, 1, 136)] * 3, backend="hopper")


@has_hopper_kernels
def test_hopper_refuses_tables_that_it_cannot_index():
    x = shaped(1, 2**20, 16, 64)
    mask = rj.BlockSelection(np.ones((1, 16, 1, 1)), *[2**20] * 4)
    with pytest.raises(
        NotImplementedError, match="tables hold up to 2147483647 tiles, and this mask has 2147483648"
    ):
        rj.backend_for(x, x, x, mask, backend="hopper")


@has_hopper_kernels
def test_hopper_counts_a_mapped_axis_as_batch():
    def attend(x, keep):
        return rj.attention(x, x, x, rj.BlockSelection(keep, *[2**20] * 4))

    traced = jax.jit(jax.vmap(attend)).trace(shaped(16, 1, 2**20, 1, 64), np.ones((16, 1, 1, 1, 1), bool))
    with pytest.raises(NotImplementedError, match="this mask has 2147483648"):
        traced.lower(lowering_platforms=("cuda",))


@on_cpu
def test_without_a_gpu_auto_takes_xla_and_hopper_says_why_not():
    assert rj.backend_for(X, X, X) == "xla"
    assert rj.backend_for(X, X, X, backend="prefix") == "prefix"
    reason = "only on an H100" if jax.__version_info__ >= (0, 11, 2) else "needs jax 0.11.2 or later"
    for call in (rj.backend_for, rj.attention):
        with pytest.raises(NotImplementedError, match=reason):
            call(X, X, X, backend="hopper")


def test_the_public_names():
    names = """
        BlockSelection DUV DenseDF Geometry KVCache Mask PackedSpan RollingCache STATIC VIDEO attention
        backend_for compat df_allows df_mask masks models nn pack_span patchify plot_mask predictor_data
        run_mask select_blocks span_runs
    """
    assert sorted(rj.__all__) == names.split()
    assert all(hasattr(rj, name) for name in rj.__all__)


def test_importing_loads_neither_flax_nor_matplotlib_nor_torch():
    code = "import sys, rtcwm_jax; print([m for m in ('flax', 'matplotlib', 'torch') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "[]"
