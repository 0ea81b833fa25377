"""What each name in a `torch.save` pickle means in NumPy. A name that is not here is refused."""

import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from rtcwm_jax.checkpoints.pickles import AwaitingState, Name, expect
from rtcwm_jax.checkpoints.placeholder import Placeholder, Unsupported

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
    # Quantized tensors are not read, but a legacy file can only be stepped through with their sizes.
    **{"QInt8": "int8", "QInt32": "int32", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8"},
}
STORAGES = {
    f"{module}.{kind}Storage": DTYPES[name]
    for module in ("torch", "torch.cuda")
    for kind, name in _STORAGE_DTYPES.items()
} | {"torch.storage.UntypedStorage": DTYPES["uint8"]}
_TENSOR_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")


class PendingStorage:
    """A storage whose offset in the file is not yet known. The tensors on it are not built."""


def counts(values: Any, what: str) -> tuple[int, ...]:
    """Returns `values` as a tuple of integers, and raises unless each can be a size."""
    if not all(isinstance(n, int) and 0 <= n < 2**63 for n in expect(values, tuple | list, what)):
        raise ValueError(f"damaged: {what} is not made of integers from 0 to 2^63")
    return tuple(values)


def elements_of(content: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Views flat memory as `dtype`, dropping the bytes after the last whole element."""
    if not dtype.itemsize:
        raise ValueError("damaged: a tensor's elements have no size")
    return content.view(np.uint8)[: content.nbytes - content.nbytes % dtype.itemsize].view(dtype)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
    if isinstance(storage, PendingStorage):
        return storage
    if expect(storage, np.ndarray, "a storage").ndim != 1 or not storage.flags.c_contiguous:
        raise ValueError("damaged: a storage is not flat")
    if dtype is not None:
        storage = elements_of(storage, expect(dtype, np.dtype, "a dtype"))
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
    return expect(tensor, np.ndarray | PendingStorage | Placeholder, "a tensor")


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _wrapped_tensor,
    "torch._utils._rebuild_parameter_with_state": _wrapped_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped_tensor,
}


def _tensor_with_attributes(rebuild: Any, kind: Any, arguments: Any, _attributes: Any) -> Any:
    if expect(kind, Placeholder, "a tensor's class").name not in _TENSOR_CLASSES:
        raise Unsupported(kind.name)
    if expect(rebuild, Placeholder, "a tensor's constructor").name not in _REBUILDERS:
        raise Unsupported(rebuild.name)
    return _REBUILDERS[rebuild.name](*expect(arguments, tuple, "a tensor's description"))


def _device(kind: Any, index: Any = None) -> str:
    return expect(kind, str, "a device") + (
        "" if index is None else f":{expect(index, int, 'a device index')}"
    )


def _bytes(content: Any = b"", encoding: Any = None) -> bytes:
    """Rebuilds bytes, which protocol 2 lacks and writes as Latin-1 text."""
    if encoding is None:
        return bytes(expect(content, bytes, "a byte string"))
    if expect(encoding, str, "an encoding") not in ("latin1", "latin-1"):
        raise ValueError(f"refused the encoding {encoding[:50]!r}")
    return expect(content, str, "a byte string").encode("latin-1")


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    """Builds an `OrderedDict`. Python 2 passed the items as pairs, and Python 3 adds them afterwards."""
    return OrderedDict(
        (expect(key, str | int, "a key"), value) for key, value in expect(pairs, list | tuple, "items")
    )


def _numpy_dtype(code: Any, *_options: Any) -> AwaitingState:
    if not re.fullmatch(r"[biufcSU]\d{1,8}", expect(code, str, "a NumPy dtype")):
        refusal = f"the NumPy dtype {code[:50]!r}: only numbers and strings are read"
        raise Unsupported(f"numpy.dtype({code[:50]!r})", refusal)
    return AwaitingState(lambda *state: np.dtype(code).newbyteorder(expect(state[1], str, "a byte order")))


def _numpy_array(content: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None) -> np.ndarray:
    if isinstance(dtype, Placeholder):
        raise Unsupported(f"numpy.ndarray of {dtype.name[:200]}")
    if isinstance(content, str):  # Python 2 had one type for bytes and text.
        content = content.encode("latin-1")
    flat = np.frombuffer(expect(content, bytes | bytearray, "an array"), expect(dtype, np.dtype, "a dtype"))
    if axis_order is not None:
        return flat.reshape(counts(shape, "an array's shape")).transpose(
            counts(axis_order, "an array's axes")
        )
    return flat.reshape(counts(shape, "an array's shape"), order=expect(order, str, "an array's order"))


def _numpy_array_from_state(_version: Any, shape: Any, dtype: Any, fortran_order: Any, content: Any) -> Any:
    return _numpy_array(content, dtype, shape, "F" if fortran_order is True else "C")


def _numpy_array_awaiting_state(kind: Any, *_empty_array: Any) -> AwaitingState:
    expect(kind, type, "an array's class")
    return AwaitingState(_numpy_array_from_state)


def _numpy_scalar(dtype: Any, content: Any) -> Any:
    if not expect(dtype, np.dtype, "a dtype").itemsize:  # It is an empty string.
        return dtype.type()
    return _numpy_array(content, dtype, (), "C")[()]


def _attribute(owner: Any, name: Any) -> Any:
    """Refuses a nested class or a method, which protocol 2 writes as `getattr(owner, name)`."""
    owner_name = owner.name if isinstance(owner, Placeholder) else getattr(owner, "__name__", "an object")
    raise Unsupported(f"{owner_name[:200]}.{expect(name, str, 'an attribute')}")


def _numpy_names(core: str) -> dict[str, Name]:
    return {
        f"{core}.multiarray._reconstruct": Name(_numpy_array_awaiting_state),
        f"{core}.multiarray.scalar": Name(_numpy_scalar),
        f"{core}.numeric._frombuffer": Name(_numpy_array),
    }


_PLAIN_CLASSES: tuple[type, ...] = (bool, int, float, str, list, tuple, dict)
_NUMPY_CLASSES: tuple[type, ...] = (np.ndarray, *(dtype.type for dtype in DTYPES.values()))

NAMES: dict[str, Name] = {
    **{f"torch.{name}": Name(value=dtype) for name, dtype in DTYPES.items()},
    **dict.fromkeys((*STORAGES, *_TENSOR_CLASSES), Name()),
    **{name: Name(rebuild) for name, rebuild in _REBUILDERS.items()},
    "torch._tensor._rebuild_from_type_v2": Name(_tensor_with_attributes),
    "torch.Size": Name(lambda sizes: tuple(expect(sizes, tuple | list, "a torch.Size"))),
    "torch.device": Name(_device),
    "torch.torch_version.TorchVersion": Name(lambda text: expect(text, str, "a version")),
    **{f"{kind.__module__}.{kind.__name__}": Name(value=kind) for kind in _PLAIN_CLASSES + _NUMPY_CLASSES},
    "collections.defaultdict": Name(lambda _factory=None: {}, defaultdict),
    "collections.OrderedDict": Name(_ordered_dict, OrderedDict),
    "collections.Counter": Name(Counter, Counter, hashes=True),
    "builtins.set": Name(set, set, hashes=True),
    "builtins.frozenset": Name(frozenset, frozenset, hashes=True),
    "builtins.complex": Name(complex, complex),
    "builtins.range": Name(range, range),
    "builtins.slice": Name(slice, slice),
    "builtins.bytes": Name(_bytes, bytes),
    "builtins.bytearray": Name(lambda *content: bytearray(_bytes(*content)), bytearray),
    "builtins.getattr": Name(_attribute),
    "_codecs.encode": Name(_bytes),
    "numpy.dtype": Name(_numpy_dtype, np.dtype),
    **_numpy_names("numpy.core"),
    **_numpy_names("numpy._core"),
}
# Protocol 2 writes these under their names in Python 2.
NAMES |= {
    f"builtins.{old}": NAMES[f"builtins.{new}"]
    for old, new in (("long", "int"), ("unicode", "str"), ("xrange", "range"))
}
