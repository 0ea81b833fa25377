"""`parity.load` on files that torch wrote (torch_files/make.py)."""

import functools
import mmap
import os
import subprocess
import sys
import tracemalloc
import zipfile
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import parity
from rtcwm_jax.checkpoints import files
from rtcwm_jax.checkpoints.state_dicts import select
from tests.helpers.paths import ROOT, TORCH_FILES

CHECKPOINTS = [f"{form}_{variant}.pt" for form in ("zip", "legacy") for variant in (2, 3, 4, 5, "cuda")]
PLAIN = ["uint8", "int8", "int16", "int32", "int64", "bool", "float16", "bfloat16", "float32", "float64"]
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def counting(*names):
    return {name: np.arange(3).astype(name) for name in names}


def bit_patterns():
    fp8 = {name: np.arange(256, dtype=np.uint8).view(name) for name in FP8}
    return fp8 | counting("uint16", "uint32", "uint64")


def checkpoint():
    grid, ones = np.arange(24, dtype=np.float32).reshape(4, 6), np.ones(2, np.float32)
    array, weight = np.arange(6, dtype=np.int16).reshape(2, 3), np.float32([[1, 2]])
    return {
        "views": [grid, grid.T, grid[1:3], grid[::2, 1::3], grid[[2, 2, 2]], grid[3, 5, ...], grid[4:]],
        "dtypes": counting(*PLAIN, "complex64", "complex128"),
        "wide": np.int64([999, 2**31, 2**40 + 7]),
        "state": OrderedDict(weight=weight, bias=np.float32([3])),
        "wrapped": (weight, ones, ones, ones),
        "lazy": [np.complex64([1 - 2j]), np.float32([2])],
        "torch": [(2, 3), np.dtype(ml_dtypes.bfloat16), "cuda:1", ones[:0]],
        "numpy": [array, array, array.T, array.astype(">f4"), np.float64(0.5), np.array(["ab"]), np.zeros(0)],
        "plain": [None, True, -(2**70), 1.5, 2j, "é", b"\xff", b"", bytearray(b"a"), {1}, frozenset([2])],
        "odds": ["2.13", {"a": 1}, range(3), slice(1, 2)],
        (0, "key"): Counter([30, 30, 80]),
    }


def described(tree):
    """Returns the tree in a form where == compares types and bits."""
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return type(tree), {key: described(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree), [described(item) for item in tree]
    return type(tree), tree


@pytest.fixture(params=["read", "mapped"])
def load(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(files, "MAP_FROM_BYTES", 1)
    return functools.partial(parity.load, mmap=request.param == "mapped")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_comes_back_whole(load, name):
    tree = load(TORCH_FILES / name)
    assert described(tree) == described(checkpoint())
    assert np.shares_memory(tree["views"][0], tree["views"][2])
    assert not any(view.flags.writeable for view in tree["views"] if view.size)
    again = safetensors.numpy.load(safetensors.numpy.save(dict(zip("abcdefg", tree["views"], strict=True))))
    assert described([again[key] for key in "abcdefg"]) == described(tree["views"])
    assert tree["numpy"][2].flags.c_contiguous
    assert tree["state"]._metadata == {"": {"version": 1}}


def test_every_bf16_and_fp8_pattern_keeps_its_bits(load):
    every_bf16 = np.arange(65536, dtype=np.uint16).view(ml_dtypes.bfloat16)
    assert described(load(TORCH_FILES / "bits.pt")) == described(bit_patterns() | {"bfloat16": every_bf16})


def test_safetensors(load):
    odd_shapes = {"scalar": np.array(7, np.float32), "empty": np.empty((0, 2), np.float32)}
    expected = counting(*PLAIN, "complex64") | bit_patterns() | odd_shapes
    assert described(load(TORCH_FILES / "named.safetensors")) == described(expected)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_archive_zipped_again_under_any_name(load, tmp_path, compression):
    path = tmp_path / "modèle 1.safetensors"
    with (
        zipfile.ZipFile(TORCH_FILES / "zip_2.pt") as source,
        zipfile.ZipFile(path, "w", compression) as target,
    ):
        for name in reversed(source.namelist()):
            target.writestr(name.replace("zip_2", "other"), source.read(name))
    assert described(load(str(path))) == described(checkpoint())


def large_zip(path, array):
    with zipfile.ZipFile(TORCH_FILES / "bits.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                content = content.replace(b"J\x00\x00\x01\x00", b"J" + array.size.to_bytes(4, "little"))
            target.writestr(name, array.tobytes() if len(content) == 2 * 65536 else content)


def large_safetensors(path, array):
    safetensors.numpy.save_file({"bfloat16": array}, path)


@pytest.mark.parametrize("save", [large_zip, large_safetensors])
def test_large_file_is_mapped_only_on_request_and_for_a_module(tmp_path, save):
    array = np.arange(files.MAP_FROM_BYTES // 2).astype(np.uint8).astype(ml_dtypes.bfloat16)
    save(tmp_path / "large", array)
    tracemalloc.start()
    loaded = parity.load(tmp_path / "large", mmap=True)["bfloat16"]
    select(tmp_path / "large")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 16
    assert described(loaded) == described(array)
    while isinstance(loaded, np.ndarray):
        loaded = loaded.base
    assert isinstance(loaded.obj, mmap.mmap)
    read = parity.load(tmp_path / "large")["bfloat16"]
    (tmp_path / "large").write_bytes(bytes((tmp_path / "large").stat().st_size))
    assert described(read) == described(array)


@pytest.mark.parametrize(
    ("name", "refused"), [("custom_class.pt", "argparse.Namespace"), ("sparse.pt", "_rebuild_sparse_tensor")]
)
def test_unknown_class_is_refused_by_name(name, refused):
    with pytest.raises(ValueError, match=f"{name}: refused .*{refused}.*unknown='placeholder'"):
        parity.load(TORCH_FILES / name)


def test_unusual_but_valid_values_come_back():
    classes = [float, int, str, dict, set, range, OrderedDict, np.ndarray, np.float32, (bool,), {list: 1}]
    expected = {
        "strings": [np.str_(""), np.bytes_(b""), np.array(["", "a"])],
        "classes": classes,
        "factories": [{}, {}],
        "views": [np.array([256, 770, 1284], dtype) for dtype in (np.uint16, np.int16)],
    }
    assert described(parity.load(TORCH_FILES / "unusual.pt")) == described(expected)


@pytest.mark.parametrize("form", ["zip_2", "zip_5", "legacy_2"])
def test_placeholders_stand_in_for_unknown_objects(load, form):
    tree = load(TORCH_FILES / f"unknown_{form}.pt", unknown="placeholder")
    assert described(tree.pop("weight")) == described(np.float32([0, 1, 2]))
    (tensor, first), ((_, inner), second) = tree.pop("keyed").items()
    assert (tensor.name, inner.name, first, second) == ("torch.Tensor", "torch.Tensor", "momentum", "pair")
    assert tree.pop("mode").name.startswith("__main__.Config.Mode")
    assert {key: value.name for key, value in tree.items()} == {
        "options": "argparse.Namespace",
        "config": "__main__.Config",
        "keyworded": "__main__.Keyworded" if form == "zip_5" else "functools.partial",
        "queue": "collections.deque",
        "module": "torch.nn.modules.linear.Linear",
        "subclass": "__main__.Tagged",
        "sparse": "torch._utils._rebuild_sparse_tensor",
        "quantized": "torch._utils._rebuild_qtensor",
        "dtype": "torch.complex32",
        "objects": "numpy.ndarray of numpy.dtype('O8')",
        "date": "numpy.dtype('M8')",
        "class": "torch.Tensor",
    }
    assert described(tree["options"].state) == described({"rate": 1, "mean": np.ones(2, np.float32)})
    assert tree["module"].state["_parameters"]["weight"].shape == (1, 2)
    assert (tree["config"].items, tree["queue"].items) == ([("rate", 2)], [1, 2])
    assert repr(tree["config"]) == "Placeholder(name='__main__.Config')" and not callable(tree["class"])


def test_a_wrong_choice_for_unknown_objects():
    with pytest.raises(ValueError, match="unknown must be 'raise' or 'placeholder', got 'skip'"):
        parity.load(TORCH_FILES / "bits.pt", unknown="skip")


def test_loading_imports_no_torch_and_starts_no_device():
    heavy = "{'torch', 'pytest', 'flax'}"
    code = f"import parity, sys; parity.load(sys.argv[1]); assert not {heavy} & sys.modules.keys()"
    env = os.environ | {"JAX_PLATFORMS": "absent"}  # JAX would raise if anything asked it for a device.
    subprocess.run([sys.executable, "-c", code, TORCH_FILES / "bits.pt"], check=True, cwd=ROOT, env=env)
