"""rtcwm_jax against what the PyTorch originals produced. docs/parity.md says how to read and extend it."""

import hashlib
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pytest

import rtcwm_jax as rj
from parity import accuracy, models, plan, wan_layer
from parity.fixture_format import COMMITTED, KINDS, SPAN_LENGTHS, Case, read_cases
from parity.plugin import PROPERTY
from parity.replay import Check, replay, span_mask

ATTENTION_KINDS = ("span", "block_sparse", "prefill")
IMAGE_TOLERANCE = 1e-6

Row = Callable[..., dict[str, Any]]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test's argument is named after its kind of case; `check`, `layer` and `model` are ways to run one."""
    folder = metafunc.config.getoption("parity_fixtures")
    try:
        cases = read_cases(COMMITTED if folder is None else Path(folder))
    except (OSError, ValueError) as error:
        raise pytest.Collector.CollectError(str(error)) from None
    for kind in KINDS.keys() & metafunc.fixturenames:
        metafunc.parametrize(kind, [pytest.param(case, id=case.name) for case in cases if case.kind == kind])
    if "check" in metafunc.fixturenames:
        metafunc.parametrize("check", plan.checks([c for c in cases if c.kind in ATTENTION_KINDS]), ids=str)
    if "layer" in metafunc.fixturenames:
        metafunc.parametrize(
            "layer", wan_layer.checks([case for case in cases if case.kind == "wan"]), ids=str
        )
    if "model" in metafunc.fixturenames:
        metafunc.parametrize("model", [pytest.param(c, id=c.name) for c in cases if c.kind in models.RUNS])


@pytest.fixture
def row(record_property: Callable[[str, object], None]) -> Row:
    """Puts this test in a row of the closing table, and returns the dict that takes its figures."""

    def enter(case: Case, backend: str = "-", dtype: str = "-") -> dict[str, Any]:
        figures = {"row": [KINDS[case.kind].original, case.kind, backend, dtype]}
        record_property(PROPERTY, figures)
        return figures

    return enter


def test_rule(rule: Case, row: Row) -> None:
    row(rule)
    geometry = rj.Geometry(**rule["geometry"])
    calls = zip(np.asarray(rule["arguments"]).tolist(), np.asarray(rule["allowed"]).tolist(), strict=True)
    assert [call for call, allowed in calls if rj.df_allows(*call, geometry=geometry) != allowed] == []


def test_runs_and_tiles(tiles: Case, row: Row) -> None:
    row(tiles)
    lengths = {name: tiles[name] for name in (*SPAN_LENGTHS, "first_chunk")}
    runs, rows = rj.span_runs(**lengths, geometry=rj.Geometry(**tiles["geometry"]))
    np.testing.assert_array_equal(runs, tiles["runs"])
    assert rows == tiles["runs"][-1][1]
    full, partial = (np.asarray(table)[0, 0] for table in span_mask(tiles).tiles())
    np.testing.assert_array_equal(full | partial, (tiles["full"] | tiles["partial"]) != 0, "live tiles")
    # The original calls a tile partial when its keys cross two runs, even if every pair is allowed.
    assert full[tiles["full"] != 0].all()


def _hold_to_tolerance(figures: dict[str, Any], errors: dict[str, tuple[float, float]]) -> None:
    figures["error"] = max(error for error, _ in errors.values())
    figures["share"] = max(error / tolerance for error, tolerance in errors.values())
    beyond = {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]}
    assert not beyond, f"(error, tolerance), relative to the largest value: {beyond}"


def test_wan_layer(layer: wan_layer.LayerCheck, row: Row) -> None:
    figures = row(layer.case, layer.backend, layer.dtype)
    _hold_to_tolerance(figures, wan_layer.errors(layer))


@pytest.fixture
def quick_compiler() -> Iterator[None]:
    """On a CPU, a toy model spends most of its time in the optimiser of XLA."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_whole_model(model: Case, row: Row, quick_compiler: None) -> None:
    _hold_to_tolerance(row(model, dtype="float32"), models.errors(model))


def test_attention(check: Check, row: Row) -> None:
    case = check.case
    figures = row(case, check.backend, check.dtype)
    results = replay(check)
    _hold_to_tolerance(figures, accuracy.errors(check, results))
    assert results["out"].dtype == check.dtype
    if case.kind == "prefill" and case["mask"] is not None and case["mask"].all():
        unmasked = replay(check._replace(case=Case(case.kind, case.name, {**case.fields, "mask": None})))
        assert results["out"].tobytes() == unmasked["out"].tobytes(), "an all-True mask must change no bit"


def test_constants(constants: Case, row: Row) -> None:
    row(constants)
    assert {name: getattr(rj.predictor_data, name) for name in constants["values"]} == constants["values"]


def test_verdict(verdict: Case, row: Row) -> None:
    row(verdict)
    validators = [name for name in rj.predictor_data.__all__ if name.startswith("validate_")]
    assert verdict["validator"] in validators
    validate = getattr(rj.predictor_data, verdict["validator"])
    if verdict["accepted"]:
        validate(*verdict["arguments"])
    else:
        with pytest.raises(ValueError, match=r"expected|missing|not in the schema|must be a mapping"):
            validate(*verdict["arguments"])


def test_patches(patches: Case, row: Row) -> None:
    figures = row(patches, dtype="float32")
    result, expected = np.asarray(rj.patchify(patches["rgb"])), patches["patches"]
    got = result if patches["positions"] is None else result.take(patches["positions"])
    assert got.shape == expected.shape
    figures["error"] = float(np.abs(got - expected).max())
    assert figures["error"] <= IMAGE_TOLERANCE
    is_x86 = jax.default_backend() == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    if is_x86 or jax.default_backend() == "gpu":
        assert np.count_nonzero(got.view(np.uint32) != expected.view(np.uint32)) == 0
        assert patches["sha256"] in (None, hashlib.sha256(result).hexdigest())
    else:
        figures["share"] = figures["error"] / IMAGE_TOLERANCE
