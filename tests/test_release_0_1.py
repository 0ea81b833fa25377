"""What was written for version 0.1 still works. The files in release_0_1/ are from it: never edit them."""

import hashlib
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import parity
import rtcwm_jax as rj
from parity.fixture_format import read_cases
from rtcwm_jax.span.parts import given_proxy_chunks

RELEASE = Path(__file__).parent / "release_0_1"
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
def test_the_examples_of_its_manual_run_unchanged(page):
    code = (RELEASE / f"{page}.txt").read_text("utf-8")
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def spelled_out(tree):
    if isinstance(tree, np.ndarray):
        return tree.dtype.name, tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return {key: spelled_out(value) for key, value in tree.items()}
    return tree


def test_its_fixture_opens_whole():
    tree = parity.load(RELEASE / "fixtures/prefill.pt")
    # What version 0.1 read from the file.
    digest = "1bddb9e232a9a26c8a30a4d15fbf6b9a6929192469cdd91b9010a32163c1b571"
    assert hashlib.sha256(repr(spelled_out(tree)).encode()).hexdigest() == digest
    cases = read_cases(RELEASE / "fixtures")
    assert [case.name for case in cases] == [f"prefill/{name}" for name in tree["cases"]]
    for case, stored in zip(cases, tree["cases"].values(), strict=True):
        assert spelled_out({name: case.fields[name] for name in stored}) == spelled_out(stored)


def test_a_layer_s_frequencies_build_its_twin_and_its_qkv_can_be_wrapped():
    def build(frequencies):
        layer = rj.nn.SpanAttention(8, 1, 16, rope_frequencies=frequencies, rngs=nnx.Rngs(0))
        layer.qkv = nnx.Sequential(lambda x, own=layer.qkv: own(x))
        assert layer(np.ones((1, 2, 8), np.float32), None, np.ones((1, 2, 3), np.float32)).shape == (1, 2, 8)
        return layer.rope

    rope = jax.eval_shape(lambda: build([1.0, 0.25]))
    assert rope.frequencies == (1.0, 0.25) and jax.eval_shape(lambda: build(rope.frequencies)) == rope


@pytest.mark.parametrize("sees_first", [True, False])
def test_the_length_of_the_proxy_does_not_change_a_span_s_mask(sees_first):
    options = {"static_sees_first": sees_first, "geometry": rj.Geometry(1, 1, 3)}

    def mask(proxies, chunks=0, **more):
        parts = (np.zeros((1, rows, 1), np.float32) for rows in (2, proxies, 0, chunks))
        return jax.eval_shape(
            lambda: rj.pack_span(*parts, grid=(1, 1), proxy_grid=(1, 1), **options, **more)
        ).mask

    plain, masks = rj.df_mask(2, 3, 0, 0, **options), [mask(proxies) for proxies in (1, 2, 3)]
    assert all(each == plain and plain == each and hash(each) == hash(plain) for each in masks)
    assert len({jax.tree.structure(mask(proxies, 1, capacity=9)) for proxies in (1, 3)}) == 1
    for static in ((), 0):  # `refresh` must still learn each one's length
        length = jax.jit(given_proxy_chunks, static_argnums=static)
        assert [length(each) for each in masks] == ([3, 3, 3] if sees_first else [1, 2, 3])
