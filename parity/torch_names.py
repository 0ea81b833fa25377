"""What each name in a `torch.save` pickle means in NumPy. A name that is not here is refused."""

import re
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from parity.pickles import AwaitingState, Constructor, expect

DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
}
_STORAGE_DTYPES = {
    **{"Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Double": "float64"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}


@dataclass(frozen=True)
class Class:
    """A class that a pickle only mentions. A storage class has a dtype."""

    name: str
    dtype: np.dtype | None = None


class Unplaced:
    """A storage whose place in the file is not yet known; the tensors on it are not built."""


def counts(values: Any, what: str) -> tuple[int, ...]:
    """`values` as a tuple of integers that can each be a size."""
    if not all(isinstance(n, int) and 0 <= n < 2**63 for n in expect(values, tuple | list, what)):
        raise ValueError(f"damaged: {what} is not made of integers from 0 to 2^63")
    return tuple(values)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
    if isinstance(storage, Unplaced):
        return storage
    if expect(storage, np.ndarray, "a storage").ndim != 1 or not storage.flags.c_contiguous:
        raise ValueError("damaged: a storage is not flat")
    if dtype is not None:
        storage = storage.view(expect(dtype, np.dtype, "a dtype"))
    (offset,) = counts([offset], "a tensor's offset")
    shape, strides = counts(shape, "a tensor's shape"), counts(strides, "a tensor's strides")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if end > storage.size:
        raise ValueError(f"a tensor reaches outside its storage: it needs {end} elements of {storage.size}")
    elements = storage[offset:end]
    # torch saves conj() and its imaginary part as the untouched storage and a flag.
    flags = {} if flags is None else expect(flags, dict, "a tensor's flags")
    if flags.get("conj"):
        elements = elements.conj()
    if flags.get("neg"):
        elements = -elements
    byte_strides = [
        stride * storage.itemsize * (size > 1) for size, stride in zip(shape, strides, strict=True)
    ]
    return np.ndarray(shape, storage.dtype, elements.view(np.uint8), strides=byte_strides)


def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> Any:
    return _tensor(storage, offset, shape, strides, None, flags)


def _tensor_v3(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    dtype: Any,
    flags: Any = None,
) -> Any:
    return _tensor(storage, offset, shape, strides, dtype, flags)


def _wrapped_tensor(tensor: Any, *_torch_only: Any) -> Any:
    return expect(tensor, np.ndarray | Unplaced, "a tensor")


def _tensor_with_attributes(rebuild: Any, _class: Any, arguments: Any, _attributes: Any) -> Any:
    if expect(rebuild, Constructor, "a tensor's constructor").build not in (_tensor_v2, _tensor_v3):
        raise ValueError("damaged: a tensor with attributes holds no tensor")
    return rebuild.build(*expect(arguments, tuple, "a tensor's description"))


def _device(kind: Any, index: Any = None) -> str:
    return expect(kind, str, "a device") + (
        "" if index is None else f":{expect(index, int, 'a device index')}"
    )


def _bytes(content: Any = b"", encoding: Any = None) -> bytes:
    """Protocol 2 has no bytes, and writes them as Latin-1 text."""
    if encoding is None:
        return bytes(expect(content, bytes, "a byte string"))
    if expect(encoding, str, "an encoding") not in ("latin1", "latin-1"):
        raise ValueError(f"refused the encoding {encoding[:50]!r}")
    return expect(content, str, "a byte string").encode("latin-1")


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    """Python 2 passed the items as a list of pairs; Python 3 adds them afterwards."""
    return OrderedDict(
        (expect(key, str | int, "a key"), value) for key, value in expect(pairs, list | tuple, "items")
    )


def _numpy_dtype(code: Any, *_options: Any) -> AwaitingState:
    if not re.fullmatch(r"[biufcSU]\d{1,6}", expect(code, str, "a NumPy dtype")):
        raise ValueError(f"refused the NumPy dtype {code[:50]!r}: only numbers and strings are read")
    return AwaitingState(lambda state: np.dtype(code).newbyteorder(expect(state[1], str, "a byte order")))


def _numpy_array(content: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None) -> np.ndarray:
    flat = np.frombuffer(expect(content, bytes | bytearray, "an array"), expect(dtype, np.dtype, "a dtype"))
    if axis_order is not None:
        return flat.reshape(counts(shape, "an array's shape")).transpose(
            counts(axis_order, "an array's axes")
        )
    return flat.reshape(counts(shape, "an array's shape"), order=expect(order, str, "an array's order"))


def _numpy_array_from_state(state: tuple[Any, ...]) -> np.ndarray:
    _version, shape, dtype, fortran_order, content = state
    return _numpy_array(content, dtype, shape, "F" if fortran_order is True else "C")


def _numpy_names(core: str) -> dict[str, Constructor]:
    return {
        f"{core}.multiarray._reconstruct": Constructor(lambda *_: AwaitingState(_numpy_array_from_state)),
        f"{core}.multiarray.scalar": Constructor(
            lambda dtype, content: _numpy_array(content, dtype, (), "C")[()]
        ),
        f"{core}.numeric._frombuffer": Constructor(_numpy_array),
    }


NAMES: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{
        f"{module}.{kind}Storage": Class(f"{kind}Storage", DTYPES[name])
        for module in ("torch", "torch.cuda")
        for kind, name in _STORAGE_DTYPES.items()
    },
    "torch.storage.UntypedStorage": Class("UntypedStorage", DTYPES["uint8"]),
    **{name: Class(name) for name in ("torch.Tensor", "torch.nn.parameter.Parameter", "numpy.ndarray")},
    "torch._utils._rebuild_tensor": Constructor(_tensor),
    "torch._utils._rebuild_tensor_v2": Constructor(_tensor_v2),
    "torch._utils._rebuild_tensor_v3": Constructor(_tensor_v3),
    "torch._utils._rebuild_parameter": Constructor(_wrapped_tensor),
    "torch._utils._rebuild_parameter_with_state": Constructor(_wrapped_tensor),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Constructor(_wrapped_tensor),
    "torch._tensor._rebuild_from_type_v2": Constructor(_tensor_with_attributes),
    "torch.Size": Constructor(lambda sizes: tuple(expect(sizes, tuple | list, "a torch.Size"))),
    "torch.device": Constructor(_device),
    "torch.torch_version.TorchVersion": Constructor(lambda text: expect(text, str, "a version")),
    # A defaultdict comes back as a dict; these are the usual factories, under their Python 2 names too.
    "collections.defaultdict": Constructor(lambda _factory=None: {}),
    **{f"builtins.{name}": Class(name) for name in ("list", "dict", "float", "int", "long")},
    "collections.OrderedDict": Constructor(_ordered_dict),
    "collections.Counter": Constructor(Counter, hashes=True),
    "builtins.set": Constructor(set, hashes=True),
    "builtins.frozenset": Constructor(frozenset, hashes=True),
    "builtins.complex": Constructor(complex),
    **dict.fromkeys(("builtins.range", "builtins.xrange"), Constructor(range)),
    "builtins.slice": Constructor(slice),
    "builtins.bytes": Constructor(_bytes),
    "builtins.bytearray": Constructor(lambda *content: bytearray(_bytes(*content))),
    "_codecs.encode": Constructor(_bytes),
    "numpy.dtype": Constructor(_numpy_dtype),
    **_numpy_names("numpy.core"),
    **_numpy_names("numpy._core"),
}
