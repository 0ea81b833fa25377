"""`from_pretrained` on files as people have them, against what diffusers computes from its own."""

import json
import math
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import parity
import rtcwm_jax as rj
from rtcwm_jax.checkpoints import files
from rtcwm_jax.nn import torch_names
from tests.helpers.tool_files import (
    FOLDER,
    KINDS,
    RECORDED,
    interleaved,
    native_weights,
    output,
    pretrained,
    torch_weights,
)
from tests.helpers.toy_models import assert_same


@pytest.mark.parametrize("name", KINDS)
def test_the_shards_of_a_diffusers_pipeline_give_its_output(name):
    sizes = {"text_len": 3} if name == "wan" else {}
    model = KINDS[name].from_pretrained(FOLDER / name, dtype=np.float32, backend="xla", **sizes)
    assert_same(output(model), RECORDED[f"{name}.base"])


@pytest.mark.parametrize("name", KINDS)
def test_the_precision_reaches_every_matmul_and_the_adapters(name):
    model = pretrained(name, precision="high")
    model.load_lora(FOLDER / name / "peft")
    program = jax.jit(output).trace(model).lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"precision = \[(\w+)", program)
    # Only the weights that are kept in float32 have a precision of their own.
    assert set(found) == {"HIGH", "HIGHEST"} and found.count("HIGHEST") == {"wan": 2, "h3": 4}[name]


def wan(features, ffn_features, heads, channels=16):
    """One block will do, since the whole 1.3B shows how blocks are numbered."""
    return rj.models.Wan, rj.models.WanConfig(features, ffn_features, heads, 1, channels)


@pytest.mark.parametrize(
    ("size", "kind", "config", "parameters"),
    [
        ("1.3B", rj.models.Wan, rj.models.WanConfig(), 1_418_996_800),
        ("14B", *wan(5120, 13824, 40), None),
        ("5B", *wan(3072, 14336, 24, 48), None),
        pytest.param(
            "H3", rj.models.H3, rj.models.H3Config(), pytest.approx(33.12e9, abs=5e6), marks=pytest.mark.slow
        ),
    ],
)
def test_the_released_sizes_have_the_keys_and_shapes_of_diffusers(size, kind, config, parameters):
    model, ours, theirs = nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))), {}, {}
    for key, weight in model._torch_weights().items():
        spelling = kind.DIFFUSERS_NAMES.spell(key)
        ours |= dict.fromkeys(spelling.names, spelling.part_shape(weight.shape))
    for key, line in json.loads((FOLDER / "released_shapes.json").read_text())[size].items():
        count, shape = line.split()
        theirs |= {
            key.format(n): tuple(map(int, shape.split("x"))) for n in range(int(count))[: config.blocks]
        }
    assert ours == theirs
    held = sum(leaf.size for leaf in jax.tree.leaves(model))
    assert held == sum(map(math.prod, theirs.values()))
    assert parameters is None or held == parameters


def wrapped(start, inner=""):
    return {
        start + key.replace(".self_attn", inner + ".self_attn"): x for key, x in native_weights("wan").items()
    }


def zeros(tensors):
    return {key: np.zeros_like(x) for key, x in tensors.items()}


@pytest.mark.parametrize(
    ("checkpoint", "network"),
    [
        (lambda: {"generator_ema": wrapped("model.")}, None),
        (lambda: {"critic": zeros(wrapped("")), "step": 3, "generator": wrapped("module._orig_mod.")}, None),
        (
            lambda: {
                "state": {"model": wrapped("model._fsdp_wrapped_module.", "._checkpoint_wrapped_module")}
            },
            None,
        ),
        (lambda: wrapped("model.diffusion_model."), None),
        (lambda: {"generator": wrapped(""), "generator_lora": parity.load(FOLDER / "wan/peft")}, None),
        (lambda: {"run": {"model": wrapped(""), "critic": zeros(wrapped(""))}}, None),
        (lambda: zeros(wrapped("critic.model.")) | wrapped("generator.model."), None),
        (lambda: {"generator": zeros(wrapped("")), "generator_ema": wrapped("")}, "generator_ema"),
    ],
)
def test_a_training_checkpoint_gives_its_generator(checkpoint, network):
    model = pretrained("wan", checkpoint(), network=network)
    np.testing.assert_equal(torch_weights(model), native_weights("wan"))


def test_a_native_hub_folder_gives_its_transformer_in_the_asked_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAP_FROM_BYTES", 1)
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    save_file(native_weights("wan"), path)
    (tmp_path / "Wan2.1_VAE.pth").write_text("")
    (tmp_path / "config.json").write_text(json.dumps({"dim": 12, "num_heads": 3, "text_len": 7, "eps": 1e-6}))
    model = rj.models.Wan.from_pretrained(tmp_path)
    path.write_bytes(bytes(path.stat().st_size))  # No weight may still be a view of the file.
    assert model.config == rj.models.WanConfig(12, 12, 3, 2, 2, 6, 7, 8) and model.dtype == ml_dtypes.bfloat16
    for key, weight in torch_weights(model).items():
        is_wide = any(part in key for part in ("time_embedding", "modulation", "norm3"))
        wanted = native_weights("wan")[key].astype(np.float32 if is_wide else ml_dtypes.bfloat16)
        np.testing.assert_array_equal(weight, wanted, strict=True)


@pytest.mark.parametrize("name", ["wan", "h3"])
def test_weights_for_training_are_stored_in_float32_and_computed_in_bfloat16(name):
    model = pretrained(name, native_weights(name), dtype=ml_dtypes.bfloat16, param_dtype=np.float32)
    assert model.dtype == ml_dtypes.bfloat16
    for key, weight in torch_weights(model).items():
        np.testing.assert_array_equal(weight, native_weights(name)[key], strict=True)


@pytest.mark.parametrize("ending", [".scale_weight", ".weight_scale", None])
def test_float8_with_or_without_scales(ending):
    stored, wanted = {"scaled_fp8": np.zeros(0, ml_dtypes.float8_e4m3fn)}, {}
    for key, weight in native_weights("wan").items():
        stored[key] = wanted[key] = weight
        if weight.ndim == 2:
            largest = np.abs(weight).max(None if ending == ".scale_weight" else 1, keepdims=True)
            scale = largest / np.float32(448) if ending else np.float32(1)
            stored[key] = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
            wanted[key] = stored[key].astype(np.float32) * scale
            stored |= {key.removesuffix(".weight") + ending: scale.squeeze()} if ending else {}
    np.testing.assert_equal(torch_weights(pretrained("wan", stored)), wanted)
    if ending:
        del stored[f"head.head{ending}"]
        with pytest.raises(ValueError, match=r"have a scale, but not \['head.head.weight'\]"):
            pretrained("wan", stored)


def test_native_h3_shards_need_their_order_and_a_single_file_is_stacked(tmp_path):
    weights = native_weights("h3") | {"rope.inv_freq": np.float32([0.5])}
    save_file(weights, tmp_path / "one.safetensors")
    model = pretrained("h3", tmp_path / "one.safetensors")
    np.testing.assert_equal(torch_weights(model), native_weights("h3"))
    assert model.blocks[1].attn.rope.frequencies == ((0.5,),) * 3
    with pytest.raises(ValueError, match=r"rope.inv_freq is \[1.\], but the module was built with \[0.5\]"):
        model.load_torch(weights | {"rope.inv_freq": np.float32([1])})

    (shards := tmp_path / "shards").mkdir()
    for n in range(2):
        save_file(dict([*interleaved(weights).items()][n::2]), shards / f"m-0000{n + 1}-of-00002.safetensors")
    by_hand = {key: x for file in shards.iterdir() for key, x in parity.load(file).items()}
    save_file(parity.load(shards), joined := tmp_path / "joined.safetensors")
    for load in (
        lambda: pretrained("h3", joined),
        lambda: pretrained("h3", jax.tree.map(jax.device_put, parity.load(shards))),
        lambda: pretrained("h3", {key: by_hand[key] for key in weights}),
        lambda: pretrained("h3", shards),
        lambda: pretrained("h3", parity.load(shards)),
        lambda: model.blocks[0].load_torch(by_hand, "blocks.0."),
    ):
        with pytest.raises(ValueError, match=r"qkv_order='interleaved'.*MiniMaxAI"):
            load()
    for source in (shards, by_hand, joined):
        model = pretrained("h3", source, qkv_order="interleaved")
        np.testing.assert_equal(torch_weights(model), native_weights("h3"))


def test_adaln_folds_on_the_host(monkeypatch):
    placed, assign = [], torch_names.assign
    monkeypatch.setattr(torch_names, "assign", lambda to, x: (placed.append(x.shape), assign(to, x)))
    model = pretrained("h3", folded_sigmas=rj.models.SIGMAS)
    assert (8, 6, 12) in placed and not {(5, 3, 6, 12), (5, 1, 2, 12)} & set(placed)
    assert_same(output(model), RECORDED["h3.base"])
    adapter = {f"blocks.0.adaln_proj.linear.lora_{side}.weight": np.ones((1, 1)) for side in "AB"}
    for load, source in ((model.load_torch, native_weights("h3")), (model.load_lora, adapter)):
        with pytest.raises(ValueError, match="before folding"):
            load(source)


@pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
def test_weights_go_straight_to_their_shards(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, P("data", "model"))
        model = pretrained("h3", weight_sharding=sharding, folded_sigmas=[0.625])
    kernel = model.blocks[0].attn.qkv.kernel[...]
    assert kernel.sharding.shard_shape(kernel.shape) == (6, 3, 1, 8)
    replicated = pretrained("wan", sharding=sharding)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves((model, replicated))} == {4}
    assert all((x == native_weights("h3")[key]).all() for key, x in torch_weights(model).items())


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("wan", {"blocks.0.cross_attn.k_img.weight": ONE}, "image-to-video.*k_img"),
        ("wan", {"patch_embedding.weight": np.zeros((12, 5, 1, 2, 2))}, "takes 5 channels.*image-to-video"),
        ("wan", {"blocks.1.ffn.2.bias": None}, r"lacks \['blocks.1.ffn.2.bias'\], and has \['patch_emb"),
        ("wan", {"blocks.3.modulation": ONE}, r"no place for: \['blocks.3.modulation'\]"),
        ("wan", {"blocks.1.ffn.0.weight": ONE}, r"blocks.1.ffn.0.weight must have shape \(12, 12\)"),
        ("wan", {"module.head.modulation": ONE}, "are the same weight"),
        ("wan", {"patch_embedding.weight": None, "a.lora_A.weight": ONE}, "it has .*goes to load_lora"),
        ("h3", {"adaln_t_table": ONE, "time_embedder.proj_in.weight": None}, "pruned AdaLN.*full file"),
    ],
)
def test_a_file_that_does_not_fit_says_why(name, change, message):
    with pytest.raises(ValueError, match=message):
        pretrained(name, {key: x for key, x in (native_weights(name) | change).items() if x is not None})


def test_what_is_ambiguous_says_what_to_pass():
    weights = native_weights("wan")
    for names in (["generator", "generator_ema"], ["critic", "teacher"], ["student", "teacher_ema"]):
        with pytest.raises(ValueError, match=f"no one clear generator.*network='{names[1]}'"):
            pretrained("wan", dict.fromkeys(names, weights))
    for other in ({"critic": {"model": weights}}, {"ema": weights}):
        with pytest.raises(ValueError, match="no one clear generator"):
            pretrained("wan", {"student": weights} | other)
    adapter = parity.load(FOLDER / "wan/peft")
    with pytest.raises(ValueError, match="only 'critic' has weights"):
        pretrained("wan", {"critic": weights, "generator_lora": adapter})
    with pytest.raises(ValueError, match="pass network='critic_lora'"):
        pretrained("wan").load_lora({"generator": weights, "critic_lora": adapter})
    with pytest.raises(ValueError, match=r"no network named 'ema'; it has \['model'\]"):
        pretrained("wan", {"model": weights}, network="ema")
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        pretrained("wan", "Wan-AI/Wan2.1-T2V-1.3B")
    with pytest.raises(ValueError, match="pass heads="):
        rj.models.Wan.from_pretrained(weights)
    with pytest.raises(TypeError, match=r"takes no \['num_heads'\]"):
        pretrained("wan", num_heads=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"norm_eps": 1e-6}, "norm_eps=1e-06, but this model"), ({"num_layers": 3}, "the weights have 2")],
)
def test_a_config_that_the_model_cannot_follow_is_refused(tmp_path, change, message):
    config = shutil.copytree(FOLDER / "h3/transformer", tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        pretrained("h3", config.parent)
