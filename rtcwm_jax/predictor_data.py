"""The schema of Self-Forcing predictor data (version 4), checked on NumPy or JAX arrays.

Each validator returns None, or raises one `ValueError` with a line for every key at fault.
They read values, so call them outside `jit`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SCHEMA_VERSION = "self_forcing_predictor_v4_bf16_v1"
CANDIDATE_BLOCK_IDS = (0, 1, 28, 29)
NUM_STEPS = 4
SUPERVISION_PAIRS = tuple((step, step + 1) for step in range(NUM_STEPS - 1))
NUM_CHUNKS, CHUNK_FRAMES = 7, 3
LATENT_CHANNELS, LATENT_HEIGHT, LATENT_WIDTH = 16, 60, 104
NUM_HEADS, HEAD_DIM = 12, 128
HIDDEN_SIZE = NUM_HEADS * HEAD_DIM
TEXT_TOKENS, TOKENS_PER_FRAME = 512, 1560
TOKENS_PER_CHUNK = TOKENS_PER_FRAME * CHUNK_FRAMES

__all__ = [
    "CANDIDATE_BLOCK_IDS",
    "CHUNK_FRAMES",
    "HEAD_DIM",
    "HIDDEN_SIZE",
    "LATENT_CHANNELS",
    "LATENT_HEIGHT",
    "LATENT_WIDTH",
    "NUM_CHUNKS",
    "NUM_HEADS",
    "NUM_STEPS",
    "SCHEMA_VERSION",
    "SUPERVISION_PAIRS",
    "TEXT_TOKENS",
    "TOKENS_PER_CHUNK",
    "TOKENS_PER_FRAME",
    "validate_case_tensors",
    "validate_clean_prefeature",
    "validate_step_tensors",
]

_Tensor = jax.Array | np.ndarray
_FindFault = Callable[[_Tensor], str | None]  # It returns what is wrong, or None.
_BF16_EXPONENT = 0x7F80  # These bits are all ones in an infinity or a NaN.


def _bf16_fault(shape: tuple[int, ...], value: _Tensor) -> str | None:
    if value.dtype != jnp.bfloat16 or value.shape != shape:
        return f"expected bfloat16 {shape}, got {value.dtype} {value.shape}"
    non_finite = (value.view(np.uint16) & _BF16_EXPONENT) == _BF16_EXPONENT
    if non_finite.any():
        first = tuple(map(int, np.unravel_index(int(non_finite.argmax()), shape)))
        return f"expected finite values, got {int(non_finite.sum())} NaN or infinite, the first at {first}"
    return None


def _int64_fault(
    shape: tuple[int, ...], wanted: str, holds: Callable[[list[int]], bool], value: _Tensor
) -> str | None:
    if value.dtype != np.int64 or value.shape != shape:
        fault = f"expected int64 {shape}, got {value.dtype} {value.shape}"
        if isinstance(value, jax.Array) and value.dtype == np.int32:
            fault += (
                ". JAX narrows int64 to int32 in silence unless jax_enable_x64 is set: "
                "validate the NumPy array, before it becomes a JAX array"
            )
        return fault
    numbers = np.asarray(value).ravel().tolist()
    return None if holds(numbers) else f"expected {wanted}, got {numbers}"


_latent = partial(_bf16_fault, (1, CHUNK_FRAMES, LATENT_CHANNELS, LATENT_HEIGHT, LATENT_WIDTH))
_hidden = partial(_bf16_fault, (1, TOKENS_PER_CHUNK, HIDDEN_SIZE))
_text = partial(_bf16_fault, (1, TEXT_TOKENS, NUM_HEADS, HEAD_DIM))
_timestep = partial(
    _int64_fault, (1, CHUNK_FRAMES), "one timestep for all frames", lambda t: min(t) == max(t)
)
_start_frame = partial(_int64_fault, (1,), "0 or more", lambda start: start[0] >= 0)
_frame_count = partial(_int64_fault, (1,), str(CHUNK_FRAMES), lambda count: count[0] == CHUNK_FRAMES)


def _validate(tensors: Mapping[str, Any], rules: Mapping[str, _FindFault]) -> None:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"tensors must be a mapping from names to arrays, got {type(tensors).__name__}")
    faults = {key: "not in the schema" for key in tensors if key not in rules}
    for key, rule in rules.items():
        if key not in tensors:
            faults[key] = "missing"
        elif not isinstance(value := tensors[key], jax.Array | np.ndarray):
            faults[key] = (
                f"expected a NumPy or JAX array, got {type(value).__module__}.{type(value).__name__}"
            )
        elif fault := rule(value):
            faults[key] = fault
    if faults:
        raise ValueError("\n".join(f"{key}: {fault}" for key, fault in faults.items()))


def validate_step_tensors(tensors: Mapping[str, _Tensor]) -> None:
    """Checks a chunk's four teacher steps: `step_N_noisy_latent`, `_timestep`, `_final_hidden`, `_flow`.

    N is from 0 to 3. The latent and the flow are finite bfloat16 [1, 3, 16, 60, 104], and the hidden state
    is finite bfloat16 [1, 4680, 1536]. The timesteps are int64 [1, 3], and all equal.
    """
    fields = {"noisy_latent": _latent, "timestep": _timestep, "final_hidden": _hidden, "flow": _latent}
    _validate(
        tensors, {f"step_{n}_{field}": rule for n in range(NUM_STEPS) for field, rule in fields.items()}
    )


def validate_clean_prefeature(block_id: int, tensors: Mapping[str, _Tensor]) -> None:
    """Checks what one block saw in a clean pass: `self_attn_input`, `start_frame` and `num_frames`.

    The block is 0, 1, 28 or 29, and its input is finite bfloat16 [1, 4680, 1536]. The others are int64 [1]:
    at least 0, and 3.
    """
    if int(block_id) not in CANDIDATE_BLOCK_IDS:
        raise ValueError(f"block_id: expected one of {CANDIDATE_BLOCK_IDS}, got {block_id}")
    _validate(tensors, {"self_attn_input": _hidden, "start_frame": _start_frame, "num_frames": _frame_count})


def validate_case_tensors(
    tensors: Mapping[str, _Tensor], block_ids: Iterable[int] = CANDIDATE_BLOCK_IDS
) -> None:
    """Checks a caption's keys and values: `block_NN_cross_k` and `_cross_v` for each of `block_ids`.

    They are finite bfloat16 [1, 512, 12, 128].
    """
    rules = {f"block_{block:02d}_cross_{part}": _text for block in block_ids for part in "kv"}
    if not rules:
        raise ValueError("block_ids: expected at least one block, got none")
    _validate(tensors, rules)
