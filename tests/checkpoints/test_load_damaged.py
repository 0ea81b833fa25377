"""`parity.load` on damaged and ill-meant files: a tree or a `ValueError`, in little memory."""

import io
import json
import pickle
import pickletools
import sys
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from rtcwm_jax.checkpoints.pickle_names import NAMES
from tests.helpers.paths import TORCH_FILES

SAMPLES = {
    name: (TORCH_FILES / name).read_bytes()
    for name in ("zip_2.pt", "legacy_2.pt", "legacy_5.pt", "named.safetensors")
}
STORAGE = np.arange(24, dtype=np.float32)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / "file.pt"

    def load_bytes(content, **options):
        path.write_bytes(content)
        return parity.load(path, **options)

    return load_bytes


def archive(opcodes, compression=zipfile.ZIP_STORED, **extra):
    """Builds a torch archive around a raw pickle, with STORAGE under the key "0"."""
    entries = {"data.pkl": b"\x80\x02" + opcodes + b".", "data/0": STORAGE.tobytes(), **extra}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as target:
        for entry, content in entries.items():
            target.writestr(f"file/{entry}", content)
    return buffer.getvalue()


def literal(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def name(dotted):
    return "c{}\n{}\n".format(*dotted.rsplit(".", 1)).encode()


def call(dotted, *arguments):
    return name(dotted) + b"(" + b"".join(arguments) + b"tR"


def storage(key="0", count=24):
    return (
        b"("
        + literal("storage")
        + name("torch.FloatStorage")
        + b"".join(map(literal, (key, "cpu", count)))
        + b"tQ"
    )


def tensor(offset=0, shape=(24,), strides=(1,), **where):
    return call(
        "torch._utils._rebuild_tensor_v2",
        storage(**where),
        *map(literal, (offset, shape, strides, False, {})),
    )


def safetensors_file(dtype, shape, size):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


DOUBLING_TUPLE = b")" + b"q\x00h\x00\x86" * 30
FAULTS = {
    "the file is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "a web page": b"\n<!DOCTYPE html><title>Sign in</title>",
    "gzip": b"\x1f\x8b\x08" + bytes(20),
    "not a torch.save or safetensors": pickle.dumps({"a": 1}),
    "not from torch.save": archive(b"N").replace(b"data.pkl", b"data.npy"),
    "TorchScript": archive(b"N", **{"constants.pkl": b""}),
    "big-endian": archive(tensor(), byteorder=b"big"),
    "'file/data/0' fails its CRC": archive(tensor()).replace(STORAGE[4:8].tobytes(), bytes(16)),
    "'file/data.pkl' fails its CRC": archive(literal("rate")).replace(b"rate", b"gate"),
    "a distributed checkpoint": archive(tensor()) + archive(tensor(shape=(3,))),
    "several files end to end": SAMPLES["legacy_2.pt"] + SAMPLES["legacy_5.pt"],
    "too large to copy": archive(tensor(shape=(2**20, 2**20), strides=(0, 0))),
    "not deflate": archive(b"N", zipfile.ZIP_BZIP2),
    "needs 25 elements of 24": archive(tensor(offset=1)),
    "reaches outside its storage": archive(tensor(shape=(2**40, 2**40), strides=(2**40, 1))),
    "strides is not made of integers from 0": archive(tensor(offset=23, strides=(-1,))),
    "declares 1099511627776 float32, but has 96 bytes": archive(tensor(count=2**40)),
    "lacks 'data/1'": archive(tensor(key="1")),
    "a storage needs 4398046511104 bytes": SAMPLES["legacy_2.pt"].replace(
        (24).to_bytes(8, "little") + STORAGE.tobytes(), (2**40).to_bytes(8, "little") + STORAGE.tobytes()
    ),
    "expected 1099511627776 bytes": archive(b"\x8e" + (2**40).to_bytes(8, "little")),
    "a byte string is a int": archive(call("builtins.bytearray", literal(2**40))),
    "refused the NumPy dtype 'O8'": archive(literal(np.array([None]))),
    "refused the encoding": archive(call("_codecs.encode", literal("a"), literal("rot13"))),
    "gives attributes to a class": archive(name("torch.Size") + literal({"build": None}) + b"b"),
    "opcode EXT1": archive(b"\x82\x01"),
    "nested more than 32 deep": archive(b"})" + b"\x85" * 2000 + b"Ns"),
    "expands to more than": archive(b"}" + DOUBLING_TUPLE + b"Ns"),
    "32 items for each byte": archive(literal([0] * 5000) + b"q\x00" + call("torch.Size", b"h\x00") * 500),
    "damaged safetensors": safetensors_file("F32", [2**40], 2**42),
    "array or dtype has no content": archive(call("numpy.dtype", literal("f4"))),
    "refused a torch.Tensor as a key": archive(b"}" + tensor() + b"Ns"),
    "refused 'torch.Size'": archive(b"]" + name("torch.Size") + b"\x85a"),
    "refused 'torch.FloatStorage'": archive(b"}" + name("torch.FloatStorage") + b"Ns"),
    "refused 'builtins.list'": archive(call("builtins.list", call("builtins.range", literal(2**40)))),
    "dtype that safetensors .* lacks": safetensors_file("F2", [16], 4),
    "dtype F4": safetensors_file("F4", [8], 4),
}


@pytest.mark.parametrize("message", FAULTS)
def test_fault_is_named_without_allocating(load, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"file.pt: .*{message}"):
            load(FAULTS[message])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_file_saved_without_checksums_loads(load):
    content = archive(tensor()).replace(zlib.crc32(STORAGE).to_bytes(4, "little"), bytes(4))
    np.testing.assert_array_equal(load(content), STORAGE)


def test_absurd_compressed_size_is_refused(load):
    content = bytearray(archive(tensor(), zipfile.ZIP_DEFLATED))
    declared_size = content.rindex(b"PK\x01\x02") + 24
    content[declared_size : declared_size + 4] = (2**31).to_bytes(4, "little")
    with pytest.raises(ValueError, match="bytes of compressed content"):
        load(content)


def test_named_module_is_neither_imported_nor_called(load, tmp_path):
    with pytest.raises(ValueError, match=r"refused 'os\.mkdir'"):
        load(archive(call("os.mkdir", literal(str(tmp_path / "made")))))
    with pytest.raises(ValueError, match=r"refused 'this\.s'"):
        load(archive(name("this.s")))
    both = b"(" + call("os.mkdir", literal(str(tmp_path / "made"))) + name("this.s") + b"t"
    assert [item.name for item in load(archive(both), unknown="placeholder")] == ["os.mkdir", "this.s"]
    assert not (tmp_path / "made").exists() and "this" not in sys.modules


def test_a_packed_dtype_gets_a_placeholder_and_the_next_tensor_its_own_bytes(load):
    places = {"x": ("F4", [6], [0, 3]), "y": ("U8", [1], [3, 4])}
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps(
        {key: dict(zip(fields, place, strict=True)) for key, place in places.items()}
    ).encode()
    tree = load(len(header).to_bytes(8, "little") + header + bytes([1, 2, 3, 4]), unknown="placeholder")
    assert (tree["x"].name, tree["y"].tolist()) == ("safetensors.F4", [4])


def test_a_numpy_scalar_from_python_2(load):
    eight_bytes = b"U\x08" + np.float64(-0.75).tobytes()
    assert load(archive(call("numpy.core.multiarray.scalar", literal(np.dtype("f8")), eight_bytes))) == -0.75


def test_huge_memo_index_and_deep_lists_cost_nothing(load):
    assert load(archive(b"K\x07r\xff\xff\xff\x7f")) == 7
    tree, depth = load(archive(b"]" * 20_001 + b"a" * 20_000)), 0
    while tree:
        tree, depth = tree[0], depth + 1
    assert depth == 20_000


@seeded
@given(st.integers(0, 26), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4))
def test_any_view_is_read_right_or_refused(load, offset, axes):
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    positions = np.array([offset + np.dot(index, strides) for index in np.ndindex(shape)], int).reshape(shape)
    content = archive(tensor(offset, shape, strides))
    if (positions < STORAGE.size).all():
        np.testing.assert_array_equal(load(content), STORAGE[positions], strict=True)
    else:
        with pytest.raises(ValueError, match="outside its storage"):
            load(content)


@seeded
@given(st.sampled_from(list(SAMPLES.values())), st.floats(0, 1, exclude_max=True))
def test_any_truncation_is_refused(load, content, share):
    with pytest.raises(ValueError, match=r"truncated|empty"):
        load(content[: int(share * len(content))])


def loads_or_names_the_file(load, content):
    for unknown in ("raise", "placeholder"):
        try:
            load(content, unknown=unknown)
        except ValueError as error:
            assert "file.pt: " in str(error) and len(str(error)) < 5000


@seeded
@given(st.sampled_from(list(SAMPLES.values())), st.integers(0, 2**32))
def test_any_changed_bytes_give_a_tree_or_a_value_error(load, content, seed):
    random, changed = np.random.default_rng(seed), np.frombuffer(content, np.uint8).copy()
    changed[random.integers(len(content), size=3)] = random.integers(256, size=3)
    loads_or_names_the_file(load, changed.tobytes())


known = st.sampled_from([*sorted(NAMES), "some.Class"])
leaves = st.sampled_from(
    [None, -1, 0, 2, 2**70, 0.5, "f4", "latin1", b"abcd", (), (2,), [(1, 2)], {"neg": 1}]
)
expressions = st.recursive(
    leaves.map(literal) | known.map(name) | st.sampled_from([storage(), tensor(), literal(np.dtype("f4"))]),
    lambda inner: (
        st.builds(lambda dotted, parts: call(dotted, *parts), known, st.lists(inner, max_size=7))
        | st.builds(
            lambda a, b, op: a + b + op, inner, inner, st.sampled_from([b"b", b"a", b"Q", b"R", b"\x86"])
        )
    ),
    max_leaves=10,
)


@seeded
@given(expressions)
def test_any_use_of_the_allowed_names_gives_a_tree_or_a_value_error(load, opcodes):
    loads_or_names_the_file(load, archive(opcodes))
