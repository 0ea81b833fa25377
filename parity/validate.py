"""Check files of predictor data against `rj.predictor_data`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from rtcwm_jax import predictor_data
from rtcwm_jax.checkpoints.folders import load, tensor_files

# The whole name must be a block's, since a run's may say "block3" of a block of 3 frames.
_BLOCK_FOLDER = re.compile(r"block[_-]?(\d+)", re.IGNORECASE)
_BLOCK_FILE = re.compile(r"(?:chunk[_-]?\d+[_-])?block[_-]?(\d+)(?:[_-]chunk[_-]?\d+)?", re.IGNORECASE)


def _real_place(path: Path) -> Path:
    """Resolves the folder alone. A linked file keeps its name, since its target's may be a hash."""
    return Path(os.path.realpath(path.parent), path.name)


def _check(path: Path, tensors: object, block_ids: Sequence[int]) -> None:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors, got {type(tensors).__name__}")
    names = [key for key in tensors if isinstance(key, str)]
    if any(name.startswith("step_") for name in names):
        predictor_data.validate_step_tensors(tensors)
    elif {"self_attn_input", "start_frame", "num_frames"}.intersection(names):
        # The file does not say which block it is from; its name or its folder's name may.
        named = _BLOCK_FILE.fullmatch(path.stem) or _BLOCK_FOLDER.fullmatch(_real_place(path).parent.name)
        block = int(named[1]) if named else predictor_data.CANDIDATE_BLOCK_IDS[0]
        predictor_data.validate_clean_prefeature(block, tensors)
    elif any(name.startswith("block_") for name in names):
        predictor_data.validate_case_tensors(tensors, block_ids)
    else:
        raise ValueError(f"expected keys step_N_*, self_attn_input or block_NN_cross_*, got {names[:5]}")


def _report(path: Path, error: Exception) -> None:
    for line in str(error).removeprefix(f"{path}: ").splitlines():
        # Names come from the files, so nothing in them may steer the terminal.
        tqdm.write("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"{path}: {line}"))


def validate(paths: Iterable[Path], block_ids: Sequence[int]) -> bool:
    """Print a line for each fault in each file, then a count. True if nothing was wrong."""
    files, bad_folders = [], 0
    for path in paths:
        try:
            files += tensor_files(path) if path.is_dir() else [path]
        except (OSError, ValueError) as error:
            _report(path, error)
            bad_folders += 1
    files, bad_files = list({_real_place(path): path for path in files}.values()), 0
    for path in tqdm(files, unit="file"):
        try:
            _check(path, load(path, mmap=True), block_ids)
        except (OSError, ValueError) as error:
            _report(path, error)
            bad_files += 1
    print(f"{len(files) - bad_files} of {len(files)} files are valid")
    return not (bad_files or bad_folders)
