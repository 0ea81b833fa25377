"""Finds the pickle and the storages in a `torch.save` file, or the tensors in a safetensors file."""

import io
import math
import mmap
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import safetensors

from rtcwm_jax.checkpoints.pickle_names import DTYPES, NAMES, STORAGES, PendingStorage, counts, elements_of
from rtcwm_jax.checkpoints.pickles import expect, unpickle
from rtcwm_jax.checkpoints.placeholder import Placeholder, Unsupported

# A mapping holds a file descriptor, and faults if the file is overwritten, so small files are just read.
MAP_FROM_BYTES = 16 << 20
MAX_INFLATED_BYTES = 1 << 30
DISTRIBUTED = (
    "a distributed checkpoint, or several files end to end. Convert the folder of a distributed one with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE`"
)

_LEGACY_START = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", re.DOTALL
)
# These are the signature, and the lengths of the name and of the extra field.
_ZIP_ENTRY_HEADER = struct.Struct("<4s22xHH")
_LEGACY_COUNT = struct.Struct("<Q")
_CHECKSUM_STEP = 64 << 20
_SAFETENSORS_DTYPES = {
    **{
        f"{kind}{bits}": f"{name}{bits}"
        for kind, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{
        "BOOL": "bool",
        "BF16": "bfloat16",
        "F16": "float16",
        "F32": "float32",
        "F64": "float64",
        "C64": "complex64",
    },
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_SAFETENSORS_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_BIG_ENDIAN = "saved on a big-endian machine: load it with torch and save it again on this one"


class _MappedFile(mmap.mmap):
    """A read-only mapping of our own, whose pages can be dropped since the file still has them."""


def release_pages(array: np.ndarray) -> None:
    """Drops from memory the pages of the file that `array` is a view of, if it is one."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, _MappedFile) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def read_file(path: Path, placeholders: bool, may_map: bool) -> tuple[Any, dict[str, str]]:
    """Returns a file's tree, and the notes in its header if it is a safetensors file."""
    with open(path, "rb") as file:
        is_mapped = may_map and os.fstat(file.fileno()).st_size >= MAP_FROM_BYTES
        content = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mapped else file.read()
        data = np.frombuffer(content, np.uint8)
        # Neither stream allocates a declared length before it knows that the bytes are there.
        stream = io.BytesIO(content) if isinstance(content, bytes) else cast(BinaryIO, content)
        start = content[:64]
        try:
            if path.suffix == ".distcp":
                raise ValueError(DISTRIBUTED)
            if start.startswith(b"PK\x03\x04"):
                return _read_zip(file if is_mapped else stream, data, placeholders), {}
            if _LEGACY_START.match(start):
                return _read_legacy(stream, data, placeholders), {}
            if start[8:9] == b"{":
                return _read_safetensors(path, data, placeholders)
            raise ValueError(_describe_unknown_format(start))
        except (ValueError, Unsupported) as error:
            raise ValueError(f"{path}: {error}") from error


def _describe_unknown_format(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "a git-lfs pointer, not the data: run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "a web page, not the data: download the file again"
    if start.startswith(b"\x1f\x8b"):
        return "compressed with gzip: unpack it first"
    return f"truncated, or not a torch.save or safetensors file: it starts with {start[:16]!r}"


def _slice(data: np.ndarray, start: int, size: int, what: str) -> np.ndarray:
    if not 0 <= start <= start + size <= data.size:
        raise ValueError(
            f"truncated or damaged: {what} needs {size} bytes at {start}, in a file of {data.size}"
        )
    return data[start : start + size]


def _storage_id(identifier: Any) -> tuple[str, np.dtype, int, Any]:
    """Returns a storage's key, dtype and element count, and the view of it that a very old file may give."""
    _tag, kind, key, _device, count, *part = expect(identifier, tuple, "a storage's description")[:6]
    if expect(kind, Placeholder, "a storage's class").name not in STORAGES:
        raise ValueError(f"refused the storage class {kind.name[:200]!r}, whose elements have no known size")
    (count,) = counts([count], "a storage's size")
    return expect(key, str, "a storage's key"), STORAGES[kind.name], count, part[0] if part else None


def _saved_class(identifier: Any) -> Any:
    """Unwraps the class of an `nn.Module`, which a legacy file saves with its source, or returns None."""
    match identifier:
        case (str("module"), kind, *_):
            return kind
    return None


def _memory_limit(data: np.ndarray) -> int:
    return max(MAX_INFLATED_BYTES, 4 * data.size)


def _checked(content: np.ndarray, entry: zipfile.ZipInfo) -> np.ndarray:
    if entry.CRC:  # torch writes 0 when it is told to compute none.
        checksum = 0
        for start in range(0, content.size, _CHECKSUM_STEP):
            checksum = zlib.crc32(content[start : start + _CHECKSUM_STEP].data, checksum)
            release_pages(content)
        if checksum != entry.CRC:
            raise ValueError(
                f"damaged: {entry.filename[:80]!r} fails its CRC: copy or download the file again"
            )
    return content


def _tree(stream: BinaryIO, bytes_of: Callable[[str], np.ndarray], placeholders: bool, limit: int) -> Any:
    def storage(identifier: Any) -> Any:
        if (kind := _saved_class(identifier)) is not None:
            return kind
        key, dtype, count, part = _storage_id(identifier)
        content = bytes_of(key)
        elements = elements_of(content, dtype)
        if elements.size != count:
            raise ValueError(
                f"damaged: storage {key[:50]!r} declares {count} {dtype}, but has {content.size} bytes"
            )
        if part is None:
            return elements
        first, length = counts(expect(part, tuple, "a storage view")[1:3], "a storage view")
        return elements[first : first + length]

    return unpickle(stream, NAMES, storage, placeholders, limit)


def _read_zip(stream: BinaryIO, data: np.ndarray, placeholders: bool) -> Any:
    try:
        with zipfile.ZipFile(stream) as archive:
            return _read_archive(archive, data, placeholders)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"truncated or damaged zip archive ({error})") from error


def _read_archive(archive: zipfile.ZipFile, data: np.ndarray, placeholders: bool) -> Any:
    entries = {entry.filename: entry for entry in archive.infolist()}
    pickles = [name for name in entries if re.fullmatch(r"([^/]*/)?data\.pkl", name)]
    if len(pickles) != 1:
        raise ValueError(
            f"a zip archive, but not from torch.save: it holds {list(entries)[:3]}, not one data.pkl"
        )
    if min(entry.header_offset for entry in entries.values()) > 0:  # zipfile finds only the last archive.
        raise ValueError(DISTRIBUTED)
    folder = pickles[0].removesuffix("data.pkl")
    if folder + "constants.pkl" in entries:
        raise ValueError("a TorchScript program: save torch.jit.load(path).state_dict() instead")
    inflated = sum(entry.file_size for entry in entries.values() if entry.compress_type != zipfile.ZIP_STORED)
    if inflated > _memory_limit(data):
        raise ValueError(f"declares {inflated} bytes of compressed content: zip it again without compression")

    @cache
    def read(name: str) -> np.ndarray:
        if (entry := entries.get(folder + name)) is None:
            raise ValueError(f"damaged: the archive lacks {name[:50]!r}")
        header = _slice(data, entry.header_offset, _ZIP_ENTRY_HEADER.size, name)
        signature, *lengths = _ZIP_ENTRY_HEADER.unpack(header.data)
        is_encrypted = entry.flag_bits & 1
        if signature != b"PK\x03\x04" or is_encrypted:
            raise ValueError(f"{name} is damaged or encrypted")
        start = entry.header_offset + header.size + sum(lengths)
        if entry.compress_type == zipfile.ZIP_STORED:
            return _checked(_slice(data, start, entry.file_size, name), entry)
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise ValueError(f"{name} uses zip compression method {entry.compress_type}, not deflate")
        with archive.open(entry) as member:
            return np.frombuffer(member.read(entry.file_size), np.uint8)

    if folder + "byteorder" in entries and read("byteorder").tobytes() == b"big":
        raise ValueError(_BIG_ENDIAN)
    pickled = io.BytesIO(read("data.pkl").data)
    return _tree(pickled, lambda key: read(f"data/{key}"), placeholders, _memory_limit(data))


def _read_legacy(stream: BinaryIO, data: np.ndarray, placeholders: bool) -> Any:
    """Reads five pickles (magic, version, platform, tree, storage keys), then each count and storage."""
    dtypes: dict[str, np.dtype] = {}

    def note_dtype(identifier: Any) -> Any:
        if (kind := _saved_class(identifier)) is not None:
            return kind
        key, dtype, _count, _part = _storage_id(identifier)
        dtypes.setdefault(key, dtype)
        return PendingStorage()

    _magic, _version, _platform = (unpickle(stream, {}, note_dtype) for _ in range(3))
    tree_start = stream.tell()
    # The storages' offsets follow from their dtypes, which only the tree gives, so it is read twice.
    unpickle(stream, NAMES, note_dtype, placeholders, _memory_limit(data))
    keys = expect(unpickle(stream, {}, note_dtype), list, "the list of storages")
    if {expect(key, str, "a storage's key") for key in keys} != dtypes.keys():
        raise ValueError("damaged: its tensors and its list of storages disagree")
    position, storages = stream.tell(), {}
    for key in keys:
        (count,) = _LEGACY_COUNT.unpack(_slice(data, position, _LEGACY_COUNT.size, "a storage's size").data)
        storages[key] = _slice(data, position + _LEGACY_COUNT.size, count * dtypes[key].itemsize, "a storage")
        position += _LEGACY_COUNT.size + storages[key].size
    if _LEGACY_START.match(data[position : position + 64].tobytes()):
        raise ValueError(DISTRIBUTED)
    stream.seek(tree_start)
    return _tree(stream, storages.__getitem__, placeholders, _memory_limit(data))


def _read_safetensors(path: Path, data: np.ndarray, placeholders: bool) -> tuple[Any, dict[str, str]]:
    """Lets safetensors check the header, but returns views, since its own arrays are copies and lack fp8."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            layout = [(name, part.get_dtype(), part.get_shape()) for name, part in slices.items()]
    except safetensors.SafetensorError as error:
        if "unknown variant" in str(error):
            raise ValueError(
                f"has a dtype that safetensors {safetensors.__version__} lacks ({error})"
            ) from error
        raise ValueError(f"truncated or damaged safetensors file ({error})") from error
    # The format allows no gaps: the tensors follow the header, back to back.
    position = 8 + int.from_bytes(data[:8].data, "little")
    tensors: dict[str, Any] = {}
    for name, code, shape in layout:
        if code in _SAFETENSORS_DTYPES:
            dtype = DTYPES[_SAFETENSORS_DTYPES[code]]
            content = _slice(data, position, math.prod(shape) * dtype.itemsize, name)
            tensors[name] = content.view(dtype).reshape(shape)
        elif placeholders and code in _SAFETENSORS_PACKED_BITS:
            content = _slice(data, position, math.prod(shape) * _SAFETENSORS_PACKED_BITS[code] // 8, name)
            tensors[name] = Placeholder(f"safetensors.{code}", (content, tuple(shape)))
        else:
            raise Unsupported(code, f"{name!r}, whose dtype {code} NumPy cannot hold")
        position += content.size
    return tensors, header
