"""A network's weights by their native keys, whichever names and number format its file has."""

import re
from collections.abc import Mapping

import numpy as np

from rtcwm_jax.checkpoints.diffusers_names import NATIVE, NameTable, Spelling
from rtcwm_jax.checkpoints.files import release_pages
from rtcwm_jax.checkpoints.qkv_order import FROM_SHARD, QKV, QkvFromShard, check_order, gain_key, stacked
from rtcwm_jax.checkpoints.state_dicts import Source, float_tensor, is_adapter_key, select, some, unwrapped

Shape = tuple[int, ...]

_SCALES = (".scale_weight", ".weight_scale")
# Float8 files have these for float8 matmuls. They say nothing of the weights' values.
_FLOAT8_NOTES = re.compile(r"scaled_fp8|.*\.(scale_input|input_scale|comfy_quant)")
_KINDS_WE_LACK = {
    r"\b(k_img|v_img|img_emb|add_k_proj|add_v_proj|image_embedder)\b|_[kv]_img\b": (
        "is for image-to-video, whose image attention is not built here: use a text-to-video one"
    ),
    r"dora_scale|lora_magnitude_vector": (
        "has a DoRA adapter, which is not a sum of weights: merge it with PEFT, and load the merged weights"
    ),
    r"adaln_t_table": (
        "has a pruned AdaLN, which is approximate: use the full file, whose AdaLN can be folded as it loads"
    ),
}
_FOLDED_AWAY = re.compile(r"adaln_proj|time_embedder|norm_out[._]linear")


def refuse_other_kinds(keys: list[str]) -> None:
    """Names the kind of file, if keys that have no place tell it."""
    for pattern, reason in _KINDS_WE_LACK.items():
        if found := [key for key in keys if re.search(pattern, key)]:
            raise ValueError(f"the checkpoint {reason}. Its keys include {some(found)}")
    if keys and all(map(_FOLDED_AWAY.search, keys)):
        raise ValueError(
            f"the module has no place for {some(keys)}. If its AdaLN is folded, load and merge before folding"
        )


def _hint(keys: list[str]) -> str:
    return ". An adapter goes to load_lora" if any(map(is_adapter_key, keys)) else ""


class StoredWeights:
    """One network of a checkpoint. A tensor's bytes are only touched by `read`."""

    def __init__(
        self,
        source: Source,
        prefix: str,
        network: str | None,
        diffusers: NameTable,
        qkv_order: str | None = None,
    ) -> None:
        self._prefix, self._tables, self._qkv_order = prefix, (NATIVE, diffusers), qkv_order
        tensors = select(source, prefix, network)
        self._tensors = {name: own for name, own in tensors.items() if not name.endswith(FROM_SHARD)}
        in_doubt = any(
            name.endswith(FROM_SHARD) or isinstance(x, QkvFromShard) for name, (_, x) in tensors.items()
        )
        check_order(qkv_order, "MiniMaxAI's shards" if in_doubt else None)

    def __contains__(self, native: str) -> bool:
        return self._spelling(native) is not None

    @property
    def file_keys(self) -> list[str]:
        return [key for key, _ in self._tensors.values()]

    def shape(self, native: str, axes: int = 1) -> Shape:
        """Returns a weight's native shape, which must have this many axes."""
        if (spelling := self._spelling(native)) is None:
            refuse_other_kinds(self.file_keys)
            raise ValueError(
                f"the checkpoint lacks {native}; it has {some(self.file_keys)}{_hint(self.file_keys)}"
            )
        key, tensor = self._tensors[spelling.names[0]]
        if len(shape := float_tensor(key, tensor).shape) != axes or not all(shape):
            raise ValueError(f"{key} must have {axes} axes, none empty, got shape {shape}")
        return (shape[0] * len(spelling.names), *shape[1:])

    def check(self, shapes: Mapping[str, Shape], constants: Mapping[str, np.ndarray]) -> None:
        """Raises unless the file holds exactly these weights, so that no later `read` fails.

        It may also hold `constants`, with the same values.
        """
        spellings = {native: self._spelling(native) for native in shapes}
        used = {name for spelling in spellings.values() if spelling for name in spelling.names}
        used |= {scale for name in used for scale in self._scales(name)[:1]} | constants.keys()
        for name in constants.keys() & self._tensors.keys():
            theirs, ours = self.read(name).astype(np.float64), constants[name]
            if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=1e-6, atol=0):
                raise ValueError(f"the checkpoint's {name} is {theirs}, but the module was built with {ours}")
        unused = [
            key
            for name, (key, _) in self._tensors.items()
            if not (name in used or _FLOAT8_NOTES.fullmatch(name))
        ]
        if unused or not all(spellings.values()):
            refuse_other_kinds(unused)
            raise ValueError(self._mismatch(spellings, unused))
        scaled = {}
        for native, spelling in spellings.items():
            assert spelling is not None
            for name in spelling.names:
                key, tensor = self._tensors[name]
                tensor, shape = float_tensor(key, tensor), spelling.part_shape(shapes[native])
                if tensor.shape != shape:
                    raise ValueError(f"{key} must have shape {shape}, got {tensor.shape}")
                has_scale = self._scale(name) is not None
                if tensor.itemsize == 1 and tensor.ndim == 2:
                    scaled[key] = has_scale
        if len(set(scaled.values())) > 1:
            lacking = [key for key in scaled if not scaled[key]]
            raise ValueError(f"some float8 weights have a scale, but not {some(lacking)}")

    def read(self, native: str) -> np.ndarray:
        """Returns a weight in its native layout. It may be a view of the file."""
        spelling = self._spelling(native)
        assert spelling is not None
        parts = []
        for name in spelling.names:
            tensor, scale = np.asarray(self._tensors[name][1]), self._scale(name)
            release_pages(tensor)  # Otherwise all that was read so far counts as the process's memory.
            parts.append(tensor if scale is None else tensor.astype(np.float32) * scale)
        rows = spelling.join(parts)
        if self._qkv_order == "interleaved" and spelling.names[0].endswith(QKV):
            return stacked(rows, *self.shape(gain_key(native)))
        return rows

    def _spelling(self, native: str) -> Spelling | None:
        for table in self._tables:
            spelling = table.spell(unwrapped(native))
            if all(name in self._tensors for name in spelling.names):
                return spelling
        return None

    def _scales(self, name: str) -> list[str]:
        stem = name.removesuffix(".weight")
        return [stem + end for end in _SCALES if stem != name and stem + end in self._tensors]

    def _scale(self, name: str) -> np.ndarray | None:
        if not (names := self._scales(name)):
            return None
        key, value = self._tensors[names[0]]
        scale, shape = float_tensor(key, value).astype(np.float32), np.shape(self._tensors[name][1])
        by_rows = scale.shape[:1] == shape[:1] and scale.size == shape[0]
        if not (scale.size == 1 or by_rows) or not np.isfinite(scale).all():
            raise ValueError(f"{key} must be one finite number, or one for each row, got shape {scale.shape}")
        return scale.reshape(-1, *[1] * (len(shape) - 1))

    def _mismatch(self, spellings: Mapping[str, Spelling | None], unused: list[str]) -> str:
        renamed = any(spelling and spelling.names != (native,) for native, spelling in spellings.items())
        missing = [
            self._prefix + name
            for native, spelling in spellings.items()
            for name in (() if spelling else self._tables[renamed].spell(native).names)
            if name not in self._tensors
        ]
        faults = [f"lacks {some(missing)}"] if missing else []
        if unused:
            faults.append(f"has {len(unused)} keys that the module has no place for: {some(unused)}")
        else:
            faults.append(f"has {some(self.file_keys)}")
        return f"under prefix={self._prefix!r}, the checkpoint {', and '.join(faults)}{_hint(unused)}"
