"""`pytest parity/` itself: that it can fail, takes a user's dumps, and prints its table under xdist."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from parity import fixture_format, models
from parity.fixture_format import COMMITTED, Case, noise, read_cases
from tests.helpers.paths import ROOT

# The video window grows by one chunk, in every module that holds the rule.
OFF_BY_ONE_CHUNK = """
import dataclasses, sys, pytest, rtcwm_jax as rj
right = rj.df_allows
def wrong(*call, geometry):
    return right(*call, geometry=dataclasses.replace(geometry, span_chunks=geometry.span_chunks + 1))
for name, module in list(sys.modules.items()):
    if name.startswith("rtcwm_jax") and vars(module).get("df_allows") is right:
        module.df_allows = wrong
sys.exit(pytest.main(sys.argv[1:]))
"""


def run_suite(launcher, *options):
    """Returns the exit status, the table as {(kind, backend, dtype): (checks, result)}, and the output."""
    command = [sys.executable, *launcher, "parity/", *options, "-q", "--tb=no", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    rows = (re.split(r"  +", line) for line in done.stdout.splitlines() if re.match(r"\w+\.py  ", line))
    return done.returncode, {tuple(row[1:4]): (int(row[4]), row[7]) for row in rows}, done.stdout


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="hopper may run here")
def test_the_table_says_why_a_backend_did_not_run():
    chosen = "test_rule or (hopper and 6_from_0_opening)"
    status, _, printed = run_suite(["-m", "pytest"], "--parity-full", "-n", "1", "-k", chosen)
    assert status == 0 and re.search(r"hopper did not run: .*(H100|needs jax)", printed)
    assert "skipped" not in printed


def test_rule_off_by_one_chunk_turns_the_suite_red():
    # Only the nine-chunk spans are long enough to tell. bfloat16 has the widest tolerance.
    spans = "xla-bfloat16-capacity and (6_from_0_opening or 9_from_0_opening)"
    chosen = f"test_rule or test_runs_and_tiles or ({spans})"
    status, table, printed = run_suite(["-c", OFF_BY_ONE_CHUNK], "-k", chosen)
    assert status == pytest.ExitCode.TESTS_FAILED, printed
    assert table == {
        ("rule", "-", "-"): (1, "1 FAILED"),
        ("tiles", "-", "-"): (13, "2 FAILED"),
        ("span", "xla", "bfloat16"): (2, "1 FAILED"),
    }
    assert "test_attention[span/9_from_0_opening-xla-bfloat16-capacity]" in printed


def test_own_dumps_under_xdist():
    options = "--fixtures", "tests/torch_files/dumps", "-n", "1", "-k", "xla-bfloat16"
    status, table, printed = run_suite(["-m", "pytest"], *options)
    assert (status, table) == (
        pytest.ExitCode.TESTS_FAILED,
        {("prefill", "xla", "bfloat16"): (2, "1 FAILED")},
    )
    assert "test_attention[mine/wrong-xla-bfloat16]" in printed


def test_committed_fixtures_are_small_and_hold_every_kind():
    assert sum(path.stat().st_size for path in COMMITTED.iterdir()) < 10**7
    assert {case.kind for case in read_cases(COMMITTED)} == fixture_format.KINDS.keys()


def test_noise_is_the_documented_stream():
    # SHAKE-128 of the empty string starts with 7f 9c.
    assert noise("", (2,), "uint8").tolist() == [0x7F, 0x9C]
    assert noise("", (2,), "bfloat16").tolist() == [127 / 64, -100 / 64]


TENSOR = np.zeros((1, 1, 1, 1))
PREFILL = dict.fromkeys(["q", "k", "v", "out"], TENSOR)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": 0}, "must be a dict of version, kind and cases"),
        ({"version": 2}, "version must be 1, got 2"),
        ({"kind": "flex"}, "kind must be one of"),
        ({"cases": {}}, "with at least one"),
        ({"cases": {"a": PREFILL | {"out": None}}}, r"case mine/a lacks \['out'\]"),
        ({"cases": {"a": PREFILL | {"causal": True}}}, r"unknown \['causal'\]"),
        ({"cases": {"a": PREFILL | {"q": [1.0]}}}, "q must be a tensor, got list"),
        ({"cases": {"a": PREFILL | {"dq": TENSOR}}}, "must come together"),
        ({"cases": {"a": PREFILL | {"dq": TENSOR, "dout": TENSOR, "rows": TENSOR}}}, "leave out rows"),
    ],
)
def test_malformed_dump_is_named(tmp_path, monkeypatch, change, message):
    (tmp_path / "mine.pt").touch()
    content = {"version": 1, "kind": "prefill", "cases": {"a": PREFILL}} | change
    monkeypatch.setattr(fixture_format, "load", lambda path: content)
    with pytest.raises(ValueError, match=f"mine.pt: .*{message}"):
        read_cases(tmp_path)


def _model_case(name, **changes):
    (case,) = (case for case in read_cases(COMMITTED) if case.name == name)
    return Case(case.kind, case.name, case.fields | changes)


@pytest.mark.slow
def test_a_whole_model_fails_on_just_the_gradient_that_is_off():
    case = _model_case("wan_forward.diffusers/lora_gradients")
    keys = [f"base_model.model.blocks.1.attn1.to_{x}.lora_B.weight" for x in "qv"]
    gradients = {
        key: case["gradients"][key] * np.float32(off) for key, off in zip(keys, (1, 1.0001), strict=True)
    }
    errors = models.errors(_model_case(case.name, gradients=gradients))
    assert {name: error <= tolerance for name, (error, tolerance) in errors.items()} == {
        "out": True,
        "blocks.1.self_attn.lora.default.q.up": True,
        "blocks.1.self_attn.lora.default.v.up": False,
    }
    with pytest.raises(ValueError, match=r"keys of weights or lora, got \['typo'\]"):
        models.errors(_model_case(case.name, gradients={"typo": TENSOR}))
