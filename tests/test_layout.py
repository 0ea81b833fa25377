"""The layout of tests/ itself, and which of its tests are collected."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT

TESTS = ROOT / "tests"


def test_no_test_module_is_imported():
    imports_a_test = re.compile(
        r"^\s*(?:from|import) (?:tests\b|\.).*\b(?:test_\w+|conftest)\b", re.MULTILINE
    )
    assert [path for path in TESTS.rglob("*.py") if imports_a_test.search(path.read_text("utf-8"))] == []


def test_every_folder_of_tests_is_a_package():
    """Otherwise pytest puts it on `sys.path`, where tests/parity, say, could shadow the real package."""
    folders = {ROOT / up for path in TESTS.rglob("test_*.py") for up in path.relative_to(ROOT).parents[:-1]}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "options", "outcome"),
    [
        (None, [], r"^\d+ deselected"),
        (None, ["--no-skips"], r" 3 errors"),
        (8, ["--collect-only"], r"^1/\d+ tests collected"),
        (9, ["--collect-only"], r"^3/\d+ tests collected"),
    ],
)
def test_gpu_tests_are_left_out_only_where_they_cannot_run(generation, options, outcome):
    launch = f"""
import sys, pytest, rtcwm_jax.devices
rtcwm_jax.devices.gpu_generation = lambda: {generation}
pytest.main(sys.argv[1:])
"""
    chosen = ["tests/core/test_shapes.py", "-m", "accelerator", "-k", "test_vmap_over_nothing"]
    command = [sys.executable, "-c", launch, "-q", "-pno:cacheprovider", *chosen, *options]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True)
    assert re.search(outcome, printed.splitlines()[-1]), printed
