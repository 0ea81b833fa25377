"""Fixtures for the whole suite. The settings here must be made before JAX starts."""

import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several test processes share one GPU.

import itertools

import chex
import jax
import pytest

from rtcwm_jax import devices
from rtcwm_jax.backends import ampere, hopper, registry
from tests.helpers.devices import GPU_KERNELS

jax.config.update("jax_num_cpu_devices", 8)
if jax.__version_info__ < (0, 11):  # Later versions lack this code generator, which takes half the time.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(50_000)  # Tracing makes many small objects, and few of them are garbage.


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """On a CPU, compiling is most of a test's time, and optimising the machine code is most of that."""
    wanted = any(map(request.node.get_closest_marker, ("optimised", "gpu_compiler", "tpu_compiler")))
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu" and not wanted)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def _float32_as_on_a_cpu():
    """Tests hold float32 to 1e-5, which an accelerator gives only if asked. Others pass a `precision`."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture(autouse=True)
def _count_traces_afresh():
    """chex counts by a function's source, so a parametrized test would inherit its last run's count."""
    chex.clear_trace_counter()


_NUMBERS = itertools.count()
_TABLE_BACKENDS = [
    "xla",
    "splash",
    *(pytest.param(name, marks=pytest.mark.accelerator(name)) for name in GPU_KERNELS),
]


def _registered(name, monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "ampere_sm80", ampere.Ampere(as_gpu=(8, 0)))
    return name


@pytest.fixture(params=["prefix", *_TABLE_BACKENDS])
def backend(request, monkeypatch):
    """Names each backend that runs on this machine."""
    return _registered(request.param, monkeypatch)


@pytest.fixture(params=_TABLE_BACKENDS)
def table_backend(request, monkeypatch):
    """Names each backend that takes every mask."""
    return _registered(request.param, monkeypatch)


@pytest.fixture
def hopper_with(monkeypatch):
    """Names a `Hopper` made with the given arguments. The name is new, so that no trace is reused."""

    def register(**arguments):
        name = f"hopper_{next(_NUMBERS)}"
        monkeypatch.setitem(registry.BACKENDS, name, hopper.Hopper(**arguments))
        return name

    return register


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be left out or skipped")


def _has_accelerator(kernels=None):
    return devices.gpu_generation() in GPU_KERNELS[kernels] if kernels else jax.default_backend() != "cpu"


def pytest_collection_modifyitems(config, items):
    """Leaves out what `skipif` or `accelerator` says cannot run here, unless that must fail the run."""
    runnable, left_out = [], []
    for item in items:
        if not all(_has_accelerator(*mark.args) for mark in item.iter_markers("accelerator")):
            item.add_marker(pytest.mark.skipif(True, reason="needs an accelerator that this machine lacks"))
        cannot_run = any(mark.args and mark.args[0] is True for mark in item.iter_markers("skipif"))
        (left_out if cannot_run else runnable).append(item)
    if not config.getoption("--no-skips"):
        config.hook.pytest_deselected(items=left_out)
        items[:] = runnable


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report
