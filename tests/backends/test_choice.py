"""Which backend `auto` takes on each class of device, and what it says when that is the slow one."""

import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtcwm_jax as rj
from rtcwm_jax import devices
from rtcwm_jax.core import dispatch
from tests.helpers.devices import mesh_of, shaped
from tests.helpers.paths import ROOT

has_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about a machine with no accelerator")


@pytest.fixture
def host(monkeypatch):
    """Gives this host GPUs, each a (name, compute capability)."""

    def install(*gpus):
        fakes = [types.SimpleNamespace(platform="gpu", device_kind=k, compute_capability=c) for k, c in gpus]
        monkeypatch.setattr(devices, "_gpus", lambda: fakes)

    return install


@has_kernels
@pytest.mark.parametrize(
    ("kinds", "unmasked", "selection"),
    [
        (["H100 80GB HBM3", "H200", "GH200 480GB"], "hopper", "hopper"),
        (["A100-SXM4-80GB", "A10G", "L4", "L40S", "RTX 6000 Ada Generation"], "ampere", "ampere"),
        (["GeForce RTX 3090", "GeForce RTX 4090", "GeForce RTX 5090"], "ampere", "ampere"),
        (["B200", "GB300"], "prefix", "ampere"),
        (["Tesla T4", "Tesla V100-SXM2-16GB", "AMD Instinct MI300X"], "xla", "xla"),
    ],
)
def test_auto_follows_the_arrays_device_and_not_the_hosts(host, kinds, unmasked, selection):
    host(("NVIDIA H100 PCIe", "9.0"))
    mask = rj.BlockSelection(np.eye(2, dtype=bool)[None, None], 4, 4, 8, 8)
    for kind in kinds:
        x, wide = shaped(kind), shaped(kind, dtype=jnp.float32)
        assert (rj.backend_for(x, x, x), rj.backend_for(x, x, x, mask)) == (unmasked, selection), kind
        assert rj.backend_for(wide, wide, wide, precision="default") == selection
        assert rj.backend_for(wide, wide, wide, precision="highest") == "xla"


@has_kernels
@pytest.mark.parametrize(
    ("setting", "precision", "wanted"),
    [
        (None, None, "hopper"),
        ("tensorfloat32", None, "hopper"),
        ("float32", None, "xla"),
        ("F32_F32_F32", None, "xla"),
        ("highest", jax.lax.Precision.DEFAULT, "hopper"),
        (None, ("high", "highest"), "xla"),
    ],
)
def test_the_precision_is_the_arguments_or_else_jaxs(setting, precision, wanted):
    x, narrow = shaped("NVIDIA H200", dtype=jnp.float32), shaped("NVIDIA H200")
    with jax.default_matmul_precision(setting):
        assert rj.backend_for(x, x, x, precision=precision) == wanted
        assert rj.backend_for(narrow, narrow, narrow, precision=precision) == "hopper"


@on_cpu
def test_the_target_is_the_arrays_or_the_meshs_or_the_hosts(host):
    host(("First", "7.5"), ("Second", "8.7"), ("Third", "gfx942"))
    assert devices.target_of(shaped("Second")) == ("cuda", (8, 7))
    assert devices.target_of(shaped("Third")) == ("rocm", None)
    assert devices.target_of(shaped()) == ("cpu", None)
    assert devices.capability_for(devices.target_of(shaped())) == (7, 5)

    seen = []
    jax.jit(lambda x: seen.append(devices.target_of(x))).trace(shaped("NVIDIA L4"))
    with jax.sharding.use_abstract_mesh(mesh_of("NVIDIA B200")):
        jax.jit(lambda x: seen.append(devices.target_of(x))).trace(shaped())
    assert [target.capability for target in seen] == [(8, 9), (10, 0)]


@on_cpu
@pytest.mark.parametrize("capability", ["", "unknown", "PVC", "12.60", "12.60.7", None])
def test_an_intel_gpu_gets_xla_and_stops_no_call_on_another_device(host, capability):
    intel = "Intel(R) Data Center GPU Max 1550"
    host((intel, capability))
    for x in (shaped(intel), shaped()):
        assert rj.backend_for(x, x, x) == "xla"
    host((intel, capability), ("NVIDIA L4", "8.9"))
    assert devices.capability_for(devices.target_of(shaped())) == (8, 9)


@has_kernels
def test_hopper_refuses_another_gpu():
    with pytest.raises(NotImplementedError, match=r"needs an H100 or H200 .* this GPU's is 8"):
        rj.backend_for(*[shaped("NVIDIA L4")] * 3, backend="hopper")


@has_kernels
def test_ampere_takes_an_h100_when_named_and_refuses_what_is_older():
    assert rj.backend_for(*[shaped("NVIDIA H100 PCIe")] * 3, backend="ampere") == "ampere"
    with pytest.raises(NotImplementedError, match=r"from Ampere on .* this GPU's is 7"):
        rj.backend_for(*[shaped("Tesla T4")] * 3, backend="ampere")


@has_kernels
@on_cpu
@pytest.mark.parametrize("call", [rj.backend_for, rj.attention])
def test_ampere_refuses_a_cpu(call):
    with pytest.raises(NotImplementedError, match="runs only on an NVIDIA GPU"):
        call(*[jnp.ones((1, 8, 1, 64), jnp.bfloat16)] * 3, backend="ampere")


@pytest.fixture
def warnings_from(recwarn):
    dispatch._warn_once.cache_clear()

    def lower(x, platform):
        recwarn.clear()
        with jax.default_matmul_precision("highest"):
            jax.jit(rj.attention).trace(x, x, x).lower(lowering_platforms=(platform,))
        return [str(warning.message) for warning in recwarn if "slow 'xla'" in str(warning.message)]

    return lower


def test_auto_warns_once_with_each_refusal_and_only_on_an_accelerator(warnings_from):
    assert warnings_from(shaped("NVIDIA H200", 11, jnp.float32), "cpu") == []
    (message,) = warnings_from(shaped("NVIDIA H200", 11, jnp.float32), "cuda")
    assert "'hopper' cannot take this call: it " in message
    assert "'prefix' cannot take this call: cuDNN takes bfloat16 or float16, got float32" in message
    assert warnings_from(shaped("NVIDIA H200", 12, jnp.float32), "cuda") == []


@pytest.mark.parametrize(
    ("kind", "refused"), [("NVIDIA L4", ["ampere", "prefix"]), ("NVIDIA B200", ["prefix", "ampere"])]
)
def test_the_warning_lists_the_refusals_in_the_devices_order(warnings_from, kind, refused):
    (message,) = warnings_from(shaped(kind, 11, jnp.float32), "cuda")
    assert re.findall(r"'(\w+)' cannot take this call", message) == refused


@pytest.mark.parametrize(
    ("kind", "platform"),
    [("AMD Instinct MI300X", "rocm"), ("Intel(R) Arc(TM) B580", "oneapi"), ("Tesla T4", "cuda")],
)
def test_gpus_with_no_fast_backend_are_warned_of(warnings_from, kind, platform):
    (message,) = warnings_from(shaped(kind), platform)
    assert f"on {platform}, since the faster ones need a TPU, or an NVIDIA GPU from Ampere on" in message


@on_cpu
@has_kernels
def test_a_private_name_that_moves_breaks_only_its_backend(monkeypatch):
    x = jnp.ones((1, 13, 1, 8), jnp.bfloat16)
    monkeypatch.delattr("jax._src.config.pallas_tpu_interpret_mode_context_manager")
    np.testing.assert_array_equal(rj.attention(x, x, x), x)
    with pytest.raises(ImportError, match="pallas_tpu_interpret_mode"):
        jax.jit(rj.attention).trace(x, x, x).lower(lowering_platforms=("cuda",))


@pytest.mark.slow
def test_loading_a_backend_late_does_not_make_the_caller_compile_again():
    program = """
import jax, numpy, rtcwm_jax as rj
traces = []
attend = jax.jit(lambda x: traces.append(1) or rj.attention(x, x, x))
x = numpy.ones((1, 5, 1, 8), jax.numpy.bfloat16)
for _ in range(2):
    attend(x)
    for platform in ("tpu", "cuda"):
        attend.trace(x).lower(lowering_platforms=(platform,))
assert len(traces) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
