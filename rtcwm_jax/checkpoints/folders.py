"""`parity.load`: finds the files of one checkpoint, which may be shards, and joins what they hold."""

import json
import os
import re
from pathlib import Path, PurePath
from typing import Any, Literal

from rtcwm_jax.checkpoints.files import DISTRIBUTED, read_file
from rtcwm_jax.checkpoints.lora_alpha import add_alphas
from rtcwm_jax.checkpoints.qkv_order import mark_shard

SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")

_SHARD = re.compile(r"(.*)-(\d+)-of-(0*[1-9]\d{0,4})(\.\w+)")
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
# Trainers leave these beside the weights.
_TRAINER_FILES = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


def load(
    path: str | os.PathLike[str], *, unknown: Literal["raise", "placeholder"] = "raise", mmap: bool = False
) -> Any:
    """Reads a `torch.save` or safetensors checkpoint into the same tree of NumPy arrays, without torch.

    Arrays keep their dtype, and are contiguous and read-only. The format is told from the content. No code
    from the file is run. An adapter's alpha that is in the file's header, or in an `adapter_config.json`
    beside it, becomes an `.alpha` beside each pair of factors.

    Args:
        path: a file, the index of some shards, or a folder that holds one checkpoint.
        unknown: what to do with an object that is not plain data, such as a config saved beside the weights.
            `"placeholder"` leaves an inert `parity.Placeholder` with its name.
        mmap: map files of 16 MiB or more, which saves memory. The arrays are then views of the file.

    Raises:
        ValueError: the file is damaged, has another format, or holds an unknown object that is refused.
    """
    if unknown not in ("raise", "placeholder"):
        raise ValueError(f"unknown must be 'raise' or 'placeholder', got {unknown!r}")
    files, listed = checkpoint_files(Path(path))
    parts = [read_file(file, unknown == "placeholder", mmap) for file in files]
    header = {key: value for _, own in parts for key, value in own.items()}
    try:
        tree = (
            _joined([part for part, _ in parts], files, listed) if listed or len(files) > 1 else parts[0][0]
        )
        add_alphas(tree, header, files[0])
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error
    if listed or _SHARD.fullmatch(files[0].name):
        mark_shard(tree)
    return tree


def _joined(parts: list[Any], files: list[Path], listed: dict[str, str]) -> dict[Any, Any]:
    tensors: dict[Any, Any] = {}
    for part, file in zip(parts, files, strict=True):
        if not isinstance(part, dict):
            raise ValueError(f"the shard {file.name} holds a {type(part).__name__}, not a dict of tensors")
        if twice := part.keys() & tensors.keys():
            raise ValueError(f"{min(twice, key=str)} is in {file.name} and in another shard")
        tensors |= part
    for key, name in listed.items():
        if key not in tensors:
            raise ValueError(f"the index puts {key} in {name}, which lacks it")
    return tensors


def _is_json(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(64)
    # A safetensors file may start with the byte of "{" too, as part of a length whose last bytes are 0.
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in start[:8]


def _weight_map(index: Path) -> dict[str, str]:
    try:
        places = json.loads(index.read_bytes())["weight_map"]
        names = [PurePath(name) for name in places.values()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index}: truncated, or not a shard index with a weight_map ({error})") from error
    if not names or any(name.is_absolute() or ".." in name.parts for name in names):
        raise ValueError(f"{index}: its weight_map must name files inside its own folder")
    return places


def _shards(path: Path, names: list[str]) -> list[Path]:
    if missing := [name for name in names if not (path.parent / name).exists()]:
        raise ValueError(f"{path.parent}: lacks {len(missing)} of {len(names)} shards, such as {missing[0]}")
    return [path.parent / name for name in names]


def _only_checkpoint(folder: Path) -> Path:
    """Returns the folder's index, its first shard if it has no index, or its one file."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    found = [path for path in entries if _INDEX.fullmatch(path.name)]
    indexed = {name for index in found for name in _weight_map(index).values()}
    groups: dict[Any, Path] = {}
    for path in entries:
        is_weights = path.name.lower().endswith(SUFFIXES) and not _TRAINER_FILES.fullmatch(path.name)
        if is_weights and path.name not in indexed and not path.is_dir():
            shard = _SHARD.fullmatch(path.name)
            groups.setdefault(shard.group(1, 3, 4) if shard else path.name, path)
    found += groups.values()
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{folder}: holds several checkpoints: pass one of {[x.name for x in found[:12]]}")
    if any(path.suffix == ".distcp" for path in entries):
        raise ValueError(f"{folder}: {DISTRIBUTED}")
    inner = [path.name for path in entries if path.is_dir()][:12]
    hint = f": pass one of its folders, {inner}" if inner else ""
    raise ValueError(f"{folder}: holds no file that ends in {', '.join(SUFFIXES)}{hint}")


def checkpoint_files(path: Path) -> tuple[list[Path], dict[str, str]]:
    """Returns the files of the checkpoint at `path`, and what its index says of each key's file."""
    if path.is_dir():
        path = _only_checkpoint(path)
        if shard := _SHARD.fullmatch(path.name):
            stem, number, count, suffix = shard.groups()
            names = [f"{stem}-{n + 1:0{len(number)}}-of-{count}{suffix}" for n in range(int(count))]
            return _shards(path, names), {}
    if not _is_json(path):
        return [path], {}
    listed = _weight_map(path)
    return _shards(path, sorted(set(listed.values()))), listed


def tensor_files(folder: Path) -> list[Path]:
    """Lists the tensor files under `folder`, following links and leaving out hidden files and folders."""

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, n) for n in names if n.lower().endswith(SUFFIXES) and not n.startswith(".")]
    if not found:
        raise ValueError(f"{folder}: holds no file that ends in {', '.join(SUFFIXES)}")
    return sorted(found)
