"""Write the files that the tests of `parity` read. Run it with torch installed."""

import argparse
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

HERE = Path(__file__).parent
INTEGERS = ["uint8", "int8", "int16", "int32", "int64", "bool"]
PLAIN = [*INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def counting(names):
    return {name: torch.arange(3).to(getattr(torch, name)) for name in names}


def checkpoint():
    grid = torch.arange(24.0).reshape(4, 6)
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    tagged, tagged_parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    tagged.note = tagged_parameter.note = "dropped"
    turned, array = torch.tensor([1 + 2j]).conj(), np.arange(6, dtype=np.int16).reshape(2, 3)
    return {
        "views": [grid, grid.T, grid[1:3], grid[::2, 1::3], grid[2].expand(3, 6), grid[3, 5], grid[4:]],
        "dtypes": counting(PLAIN),
        "wide": torch.tensor([999, 2**31, 2**40 + 7]),
        "state": layer.state_dict(),
        "wrapped": (layer.weight, tagged, tagged_parameter, torch.nn.Buffer(torch.ones(2))),
        "lazy": [turned, turned.resolve_conj().conj().imag],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.empty(0)],
        "numpy": [array, array, array.T, array.astype(">f4"), np.float64(0.5), np.array(["ab"]), np.zeros(0)],
        "plain": [None, True, -(2**70), 1.5, 2j, "é", b"\xff", b"", bytearray(b"a"), {1}, frozenset([2])],
        "odds": [torch.torch_version.TorchVersion("2.13"), defaultdict(int, a=1), range(3), slice(1, 2)],
        (0, "key"): Counter([30, 30, 80]),
    }


for protocol in range(2, 6):
    for form in ("zip", "legacy"):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": form == "zip"}
        torch.save(checkpoint(), HERE / f"{form}_{protocol}.pt", **options)

patterns = {name: torch.arange(256).to(torch.uint8).view(getattr(torch, name)) for name in FP8}
patterns |= counting(["uint16", "uint32", "uint64"])
torch.save(
    patterns | {"bfloat16": torch.arange(65536).to(torch.int16).view(torch.bfloat16)}, HERE / "bits.pt"
)
named = counting(PLAIN[:-1]) | patterns | {"scalar": torch.tensor(7.0), "empty": torch.empty(0, 2)}
safetensors.torch.save_file(named, HERE / "named.safetensors")
torch.save({"weight": torch.ones(1), "options": argparse.Namespace(rate=1)}, HERE / "custom_class.pt")
torch.save(torch.eye(2).to_sparse(), HERE / "sparse.pt")

# These files are valid, but easy to mistake for damaged ones.
odd = torch.arange(7, dtype=torch.uint8)
unusual = {
    "strings": [np.str_(""), np.bytes_(b""), np.array(["", "a"])],
    "classes": [float, int, str, dict, set, range, OrderedDict, np.ndarray, np.float32, (bool,), {list: 1}],
    "factories": [defaultdict(str), defaultdict(set)],
    "views": [odd.clone()[:6].view(dtype) for dtype in (torch.uint16, torch.int16)],
}
torch.save(unusual, HERE / "unusual.pt")


class Config(dict):
    class Mode(enum.Enum):
        FAST = 1


class Tagged(torch.Tensor):
    pass


class Keyworded:
    def __getnewargs_ex__(self):
        return (), {"size": 2}


def unknown_objects():
    config = Config(rate=2)
    config.itself = config
    return {
        "options": argparse.Namespace(rate=1, mean=torch.ones(2)),
        "config": config,
        "mode": Config.Mode.FAST,
        "keyworded": Keyworded(),
        "queue": deque([1, 2]),
        "module": torch.nn.Linear(2, 1),
        "subclass": torch.ones(2).as_subclass(Tagged),
        "sparse": torch.nn.Parameter(torch.eye(2).to_sparse()),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint32),
        "dtype": torch.zeros(2, dtype=torch.complex32),
        "objects": np.array([None, "a"]),
        "date": np.datetime64("2020-01-01"),
        "class": torch.Tensor,
        "keyed": {torch.ones(2): "momentum", (0, torch.ones(1)): "pair"},
        "weight": torch.arange(3.0),
    }


torch.save(unknown_objects(), HERE / "unknown_zip_2.pt")
torch.save(unknown_objects(), HERE / "unknown_zip_5.pt", pickle_protocol=5)
# This format stores a module's source and its path, which would be torch's code and the maker's folders.
torch.serialization.get_source_lines_and_file = lambda _: (["class Linear: ..."], 1, "linear.py")
torch.save(unknown_objects(), HERE / "unknown_legacy_2.pt", _use_new_zipfile_serialization=False)

# These are a user's dumps from a bfloat16 kernel, as in docs/parity.md. One has its rows out of place.
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 6, 2, 16).bfloat16()
out = torch.nn.functional.scaled_dot_product_attention(
    *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
)
right = {"q": q, "k": k, "v": v, "out": out.transpose(1, 2), "is_causal": True}
cases = {"right": right, "wrong": right | {"out": right["out"].roll(1, 1)}}
(HERE / "dumps").mkdir(exist_ok=True)
torch.save({"version": 1, "kind": "prefill", "cases": cases}, HERE / "dumps/mine.pt")

# A file from a GPU differs only in the device written beside each storage.
torch.serialization.register_package(0, lambda storage: "cuda:0", lambda storage, location: None)
torch.save(checkpoint(), HERE / "zip_cuda.pt")
torch.save(checkpoint(), HERE / "legacy_cuda.pt", _use_new_zipfile_serialization=False)
