"""What was written for version 0.1 still works. The files in release_0_1/ are from it: never edit them."""

import hashlib

import numpy as np
import pytest

import parity
import rtcwm_jax as rj
from parity.fixture_format import read_cases
from tests.helpers.paths import RELEASE_0_1

EXPORTS = {
    *(
        "DUV",
        "STATIC",
        "VIDEO",
        "BlockSelection",
        "DenseDF",
        "Geometry",
        "KVCache",
        "attention",
        "backend_for",
    ),
    *("compat", "df_allows", "df_mask", "nn", "pack_span", "patchify", "plot_mask", "predictor_data"),
    *("run_mask", "select_blocks", "span_runs"),
}


def test_its_names_are_still_exported():
    assert set(rj.__all__) >= EXPORTS and all(hasattr(rj, name) for name in EXPORTS)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["readme", "flax", "images", "masks", "streaming"])
def test_the_examples_of_its_manual_run_after_the_upgrade_steps(page):
    code = (RELEASE_0_1 / f"{page}.txt").read_text("utf-8")
    code = code.replace("rj.Geometry(frame_rows=24)", "rj.Geometry(frame_rows=24, positions='frames')")
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def spelled_out(tree):
    if isinstance(tree, np.ndarray):
        return tree.dtype.name, tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return {key: spelled_out(value) for key, value in tree.items()}
    return tree


def test_its_fixture_opens_whole():
    tree = parity.load(RELEASE_0_1 / "fixtures/prefill.pt")
    # This is what version 0.1 read from the file.
    digest = "1bddb9e232a9a26c8a30a4d15fbf6b9a6929192469cdd91b9010a32163c1b571"
    assert hashlib.sha256(repr(spelled_out(tree)).encode()).hexdigest() == digest
    cases = read_cases(RELEASE_0_1 / "fixtures")
    assert [case.name for case in cases] == [f"prefill/{name}" for name in tree["cases"]]
    for case, stored in zip(cases, tree["cases"].values(), strict=True):
        assert spelled_out({name: case.fields[name] for name in stored}) == spelled_out(stored)
