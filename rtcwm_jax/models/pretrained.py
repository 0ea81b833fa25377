"""`from_pretrained`: builds a model in the sizes of a checkpoint, and fills it one weight at a time."""

import dataclasses
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from rtcwm_jax.checkpoints import diffusers_names
from rtcwm_jax.checkpoints.state_dicts import Source
from rtcwm_jax.checkpoints.torch_weights import StoredWeights
from rtcwm_jax.models import adaln, h3_block, wan_block
from rtcwm_jax.models.base import Remat, VideoModel
from rtcwm_jax.models.h3_block import H3Config
from rtcwm_jax.models.inputs import PATCH
from rtcwm_jax.models.wan_block import WanConfig
from rtcwm_jax.nn import torch_names
from rtcwm_jax.nn.layer import AXES

Model = TypeVar("Model", bound=VideoModel)

_WAN_HEAD_DIM = 128
_ROPE_BASE = 10000.0
_FOLDED_ROWS = 4096  # This many rows of an AdaLN's weight are widened to float32 at a time.

# These map the keys of a config.json, native or from diffusers, to the fields of our configs.
_WAN_JSON = {"dim": "features", "num_heads": "heads", "num_attention_heads": "heads", "text_len": "text_len"}
_H3_JSON = {"hidden_size": "features", "num_attention_heads": "heads", "attention_head_dim": "head_dim"}
_SHARED_JSON = {"num_layers": "blocks", "ffn_dim": "ffn_features"}
# A config.json may set these, and no weight would show it. The models have only these values.
_WAN_FIXED = {"eps": wan_block.EPSILON}
_H3_FIXED = {
    **dict.fromkeys(("norm_eps", "qk_norm_eps", "final_norm_eps"), h3_block.EPSILON),
    "patch_size": [1, PATCH, PATCH],
}


def _locate(source: Source, fixed: Mapping[str, Any]) -> tuple[Source, dict[str, Any]]:
    """Returns the transformer's checkpoint, one of several in a hub's folder, and its config.json."""
    if not isinstance(source, str | os.PathLike):
        return source, {}
    if not (path := Path(source)).exists():
        raise FileNotFoundError(
            f"{path} does not exist. For a hub's model, pass what huggingface_hub.snapshot_download returns"
        )
    if [inner.name for inner in path.glob("transformer*/")] == ["transformer"]:
        path /= "transformer"
    file = (path if path.is_dir() else path.parent) / "config.json"
    usual = (path / f"diffusion_pytorch_model.safetensors{end}" for end in (".index.json", ""))
    path = next((each for each in usual if each.exists()), path)
    try:
        notes = {**json.loads(file.read_bytes())} if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error})") from error
    if not notes.keys() & {*_WAN_JSON, *_H3_JSON, *_SHARED_JSON, "_class_name"}:  # It may be a trainer's.
        return path, {}
    for key, value in fixed.items():
        if notes.get(key, value) != value:
            raise ValueError(f"{file} has {key}={notes[key]}, but this model has only {value}")
    return path, notes


def _count(stored: StoredWeights, key: str) -> int:
    return next(n for n in itertools.count() if key.format(n) not in stored)


def _fields(
    kind: type,
    shapes: dict[str, Any],
    notes: Mapping[str, Any],
    names: Mapping[str, str],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """Joins what the shapes, the config.json and the caller say. The caller wins."""
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := sorted(given.keys() - set(known)):
        raise TypeError(f"from_pretrained takes no {unknown}; the fields of a {kind.__name__} are {known}")
    for key, field in {**names, **_SHARED_JSON}.items():
        if key in notes and field not in given and shapes.setdefault(field, notes[key]) != notes[key]:
            raise ValueError(
                f"the config.json beside the checkpoint has {key}={notes[key]}, but the weights have "
                f"{shapes[field]}: if it is another model's, move the checkpoint away from it"
            )
    return shapes | dict(given)


def _abstract(
    cls: Any, config: Any, dtype: DTypeLike, param_dtype: DTypeLike | None, options: dict[str, Any]
) -> Any:
    stored = dtype if param_dtype is None else param_dtype
    return nnx.eval_shape(lambda: cls(config, dtype=dtype, param_dtype=stored, **options, rngs=nnx.Rngs(0)))


def _check(model: VideoModel, stored: StoredWeights) -> None:
    stored.check(torch_names.torch_shapes(model._torch_weights()), model._torch_constants())


def _fill(model: VideoModel, stored: StoredWeights, weight_sharding: NamedSharding | None) -> None:
    if weight_sharding is None and model.sharding is not None:
        weight_sharding = NamedSharding(model.sharding.mesh, P())
    if weight_sharding is not None:
        model.shard_weights(weight_sharding)
    torch_names.fill(model._torch_weights(), stored)


def _wan_config(stored: StoredWeights, notes: Mapping[str, Any], given: Mapping[str, Any]) -> WanConfig:
    features, channels, *_ = stored.shape("patch_embedding.weight", 5)
    if (outputs := stored.shape("head.head.weight", 2)[0] // PATCH**2) < channels:
        raise ValueError(
            f"the checkpoint takes {channels} channels and gives {outputs}, so it is for image-to-video or "
            "other conditions, which are not built here: use a text-to-video one"
        )
    shapes = {
        "features": features,
        "ffn_features": stored.shape("blocks.0.ffn.0.weight", 2)[0],
        "blocks": _count(stored, "blocks.{}.ffn.0.weight"),
        "channels": channels,
        "text_features": stored.shape("text_embedding.0.weight", 2)[1],
        "freq_dim": stored.shape("time_embedding.0.weight", 2)[1],
    }
    fields = _fields(WanConfig, shapes, notes, _WAN_JSON, given)
    if "heads" not in fields and features % _WAN_HEAD_DIM:
        raise ValueError(f"the width {features} is no multiple of {_WAN_HEAD_DIM}, so pass heads=")
    return WanConfig(**{"heads": features // _WAN_HEAD_DIM} | fields)


def load_wan(
    cls: type[Model],
    path: Source,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    param_dtype: DTypeLike | None = None,
    sharding: NamedSharding | None = None,
    weight_sharding: NamedSharding | None = None,
    network: str | None = None,
    remat: Remat = False,
    backend: str = "auto",
    reproducible: bool = False,
    precision: Any = None,
    **config: Any,
) -> Model:
    """Loads a torch checkpoint, under its native names or diffusers'. Every key is used, or it raises.

    Args:
        path: a file, a shard index, a folder such as a hub download, or what `parity.load` returns.
        dtype: what the model computes in.
        param_dtype: what it stores, except for the weights that it keeps in float32. By default `dtype`.
            Training every weight needs float32, since bfloat16 rounds a small update away.
        sharding, remat, backend, reproducible, precision: as for the constructor.
        weight_sharding: as for `shard_weights`. Each weight goes straight to its shards. By default they are
            replicated over the mesh of `sharding`.
        network: which of a training checkpoint's networks. By default its generator.
        config: fields of a `WanConfig` that neither the shapes nor a `config.json` give. `heads` is by
            default the width over 128, and `text_len` 512.
    """
    path, notes = _locate(path, _WAN_FIXED)
    stored = StoredWeights(path, "", network, diffusers_names.WAN)
    options = {"sharding": sharding, "remat": remat, "backend": backend, "reproducible": reproducible}
    options["precision"] = precision
    model = _abstract(cls, _wan_config(stored, notes, config), dtype, param_dtype, options)
    _check(model, stored)
    _fill(model, stored, weight_sharding)
    return model


def _rope_fields(stored: StoredWeights, notes: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    """Native files store RoPE's frequencies, and diffusers' config describes them. Defaults stay None."""

    def geometric(base: float, count: int) -> np.ndarray:
        return float(base) ** -(np.arange(count) / count)

    usual = head_dim * 3 // 4 // (2 * AXES)
    if "rope.inv_freq" in stored:
        frequencies = stored.read("rope.inv_freq").astype(np.float64)
    else:
        frequencies = geometric(notes.get("rope_theta", _ROPE_BASE), notes.get("rope_freq_dim", usual))
    count = frequencies.size
    is_usual = np.allclose(frequencies, geometric(_ROPE_BASE, count), rtol=3e-7, atol=0)
    return {
        "rope_dims": None if count == usual else 2 * AXES * count,
        "rope_frequencies": None if is_usual else frequencies,
    }


def _h3_config(stored: StoredWeights, notes: Mapping[str, Any], given: Mapping[str, Any]) -> H3Config:
    features, patch = stored.shape("video_patch_proj.weight", 2)
    (head_dim,) = stored.shape("blocks.0.attn.q_norm.weight", 1)
    time_hidden, freq_dim = stored.shape("time_embedder.proj_in.weight", 2)
    shapes = {
        "features": features,
        "ffn_features": stored.shape("blocks.0.mlp.fc2.weight", 2)[1],
        "heads": stored.shape("blocks.0.attn.out_proj.weight", 2)[1] // head_dim,
        "head_dim": head_dim,
        "blocks": _count(stored, "blocks.{}.mlp.fc2.weight"),
        "refiner_blocks": _count(stored, "token_refiner.blocks.{}.mlp.fc2.weight"),
        "channels": patch // PATCH**2,
        "audio_channels": stored.shape("audio_patch_proj.weight", 2)[1],
        "text_features": stored.shape("condition_proj.weight", 2)[1],
        "freq_dim": freq_dim,
        "time_hidden": time_hidden,
        "time_features": stored.shape("time_embedder.proj_out.weight", 2)[0],
    }
    return H3Config(
        **_fields(H3Config, shapes | _rope_fields(stored, notes, head_dim), notes, _H3_JSON, given)
    )


def _fold(whole: Any, folded: Any, stored: StoredWeights) -> None:
    """Computes each AdaLN's table on the host. `whole` is the abstract model that is not folded."""
    torch_names.fill(whole.time_embedding._torch_weights(), stored, "time_embedder.")
    times = adaln.folded_times(folded.config.folded_sigmas)
    torch_names.assign(folded.folded_times, times)
    time = np.asarray(whole.time_embedding(times[None]))[0]
    keys = {(id(x.module), x.part): key for key, x in whole._torch_weights().items()}
    for source, target in zip(whole._adalns(), folded._adalns(), strict=True):
        weight, bias = (stored.read(keys[id(source), part]) for part in ("kernel", "bias"))
        parts = np.split(weight, range(_FOLDED_ROWS, len(weight), _FOLDED_ROWS))
        projected = np.concatenate([time @ rows.astype(np.float32).T for rows in parts], 1)
        table = target.table_of((projected + bias.astype(np.float32))[None])[0]
        torch_names.assign(target.table, np.asarray(table))


def load_h3(
    cls: type[Model],
    path: Source,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    param_dtype: DTypeLike | None = None,
    sharding: NamedSharding | None = None,
    weight_sharding: NamedSharding | None = None,
    network: str | None = None,
    qkv_order: str | None = None,
    remat: Remat = False,
    backend: str = "auto",
    reproducible: bool = False,
    precision: Any = None,
    **config: Any,
) -> Model:
    """Loads a torch checkpoint, as `Wan.from_pretrained` does.

    Args:
        qkv_order: the rows of a native `qkv_proj`. `"stacked"` is [3, heads, dim], and the default for a
            single file. `"interleaved"` is [heads, 3, dim], as in MiniMaxAI's shards. Native shards need it.
        config: fields of an `H3Config`. `folded_sigmas=rj.models.SIGMAS` folds AdaLN for those noise levels
            on the host, so that its 13 B weights never reach a device.
    """
    path, notes = _locate(path, _H3_FIXED)
    stored = StoredWeights(path, "", network, diffusers_names.H3, qkv_order)
    sizes = _h3_config(stored, notes, config)
    options = {"sharding": sharding, "remat": remat, "backend": backend, "reproducible": reproducible}
    options["precision"] = precision
    whole = _abstract(cls, dataclasses.replace(sizes, folded_sigmas=None), dtype, param_dtype, options)
    _check(whole, stored)
    model = _abstract(cls, sizes, dtype, param_dtype, options) if sizes.folded_sigmas else whole
    _fill(model, stored, weight_sharding)
    if sizes.folded_sigmas:
        _fold(whole, model, stored)
    return model
