"""Installing: which extra `make` picks, and what the package does to pytest in other projects."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.helpers.paths import ROOT, TORCH_FILES

ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]

UNTOUCHED = """
import sys

def test_nothing_was_loaded(record_property, pytestconfig):
    record_property("parity", "even")
    assert not {"parity", "rtcwm_jax", "pallas_kernels", "numpy"} & sys.modules.keys()
    assert not hasattr(pytestconfig.option, "parity_full")
"""
OWN_PARITY = "import parity\n\ndef test_it_is_theirs():\n    assert parity.EVEN == 0\n"


def run_pytest(folder, *arguments):
    """Runs pytest with this checkout's entry points, whatever is installed."""
    plugins = [f"-p{module}" for module in ENTRY_POINTS["pytest11"].values()]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", *plugins, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"test_a.py": UNTOUCHED}, []),
        ({"parity/test_a.py": UNTOUCHED}, ["parity"]),
        ({"parity.py": "EVEN = 0", "test_a.py": OWN_PARITY}, []),
        ({"parity/__init__.py": "EVEN = 0", "parity/test_a.py": OWN_PARITY}, ["--pyargs", "parity"]),
    ],
    ids=["own_property", "own_folder", "own_module", "own_package"],
)
def test_another_project_is_left_alone(tmp_path, files, arguments):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert "1 passed" in run_pytest(tmp_path, *arguments)


@pytest.mark.slow
def test_the_suite_keeps_its_flags_when_it_is_named_as_a_package(tmp_path):
    dumps = TORCH_FILES / "dumps"
    chosen = "right-xla-bfloat16"
    printed = run_pytest(tmp_path, "--pyargs", "parity", "--fixtures", dumps, "--parity-full", "-k", chosen)
    assert "1 passed" in printed and "mask_dims.py  prefill  xla" in printed


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("nvidia_smi_prints", "target"),
    [
        ("580.65.06, 9.0\n580.65.06, 9.0", ".[cuda]"),
        ("590.48, 12.0", ".[cuda]"),
        ("570.195.03, 8.9", ".[cuda12]"),
        ("525.60.13, 8.0", ".[cuda12]"),
        ("580.65.06, 7.0", ".[cuda12]"),
        ("515.105.01, 8.6", "."),
        ("No devices were found", "."),
    ],
)
def test_make_installs_the_extra_that_the_driver_supports(tmp_path, nvidia_smi_prints, target):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name, script in {"nvidia-smi": f"echo '{nvidia_smi_prints}'", "python": 'echo "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    environment = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "demo", f"VENV={tmp_path}"]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert f"--editable {target}\n" in printed
