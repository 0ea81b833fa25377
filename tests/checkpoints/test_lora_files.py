"""Adapters of whole models in each tool's convention. torch_files/make_models.py loads ours in the tools."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import save_file

import parity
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
from tests.helpers.toy_models import assert_same, normal


def adapted(name, source, **options):
    model = pretrained(name)
    model.load_lora(source, **options)
    return model


def changes(model):
    """Returns what the adapter adds to each weight."""
    tensors, result = model.lora_state_dict(), {}
    for key, down in tensors.items():
        if (name := key.removesuffix(".lora_down.weight")) != key:
            up = tensors[f"{name}.lora_up.weight"]
            result[name] = tensors[f"{name}.alpha"] / len(down) * up @ down
    return result


@pytest.mark.parametrize(
    ("tool", "merged"),
    [("diffusers", True), ("peft", True), pytest.param("peft", False, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", KINDS)
def test_a_tool_s_adapter_gives_the_tool_s_output(name, tool, merged):
    model = adapted(name, FOLDER / name / tool)
    if merged:
        model.merge_lora()
    assert_same(output(model), RECORDED[f"{name}.{tool}"])


def test_what_diffusers_wrote_is_written_back_as_it_was(tmp_path):
    (theirs,) = (FOLDER / "wan/diffusers").iterdir()
    adapted("wan", theirs).save_lora(tmp_path)
    np.testing.assert_equal(parity.load(tmp_path / theirs.name), parity.load(theirs))
    with safetensors.safe_open(tmp_path / theirs.name, "numpy") as file:
        config = json.loads(file.metadata()["lora_adapter_metadata"])
    assert (config["transformer.r"], config["transformer.lora_alpha"]) == (2, 5)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "wan",
            {
                "diffusers": "transformer.blocks.1.ffn.net.0.proj.lora_B.weight",
                "peft": "base_model.model.blocks.1.cross_attn.q.lora_A.weight",
                "comfyui": "diffusion_model.blocks.0.self_attn.v.alpha",
                "kohya": "lora_unet_blocks_0_ffn_0.lora_up.weight",
            },
        ),
        (
            "h3",
            {
                "diffusers": "transformer.transformer_blocks.1.attn.to_v.lora_B.weight",
                "peft": "base_model.model.token_refiner.blocks.0.mlp.fc1.lora_A.weight",
                "comfyui": "diffusion_model.blocks.0.mlp.fc2.alpha",
                "kohya": "lora_unet_blocks_0_attn_qkv_proj.lora_down.weight",
            },
        ),
    ],
)
def test_every_format_comes_back_with_its_ranks_and_alphas(tmp_path, name, keys):
    model = adapted(name, FOLDER / name / "peft")
    wanted = model.lora_state_dict()
    for format, key in keys.items():
        model.save_lora(path := tmp_path / f"{format}.safetensors", format=format)
        assert key in parity.load(path)
        model.load_lora(path, name=format)
        assert_same(model.lora_state_dict(name=format), wanted, 1e-7)


def test_the_adapter_of_a_training_checkpoint_with_peft_s_name_in_its_keys():
    tensors = parity.load(FOLDER / "wan/peft")
    named = {key.replace(".weight", ".student.weight"): x for key, x in tensors.items()}
    checkpoint = {"generator": native_weights("wan"), "critic_lora": {"a.lora_A.weight": np.ones(1)}}
    model = adapted("wan", checkpoint | {"generator_lora": named})
    assert_same(changes(model), changes(adapted("wan", tensors)), 0)
    with pytest.raises(ValueError, match="change the same weight"):
        model.load_lora(tensors | named)


def test_a_file_of_peft_needs_its_config_and_another_tool_s_of_that_name_does_not(tmp_path):
    path = shutil.copy(FOLDER / "wan/peft/adapter_model.safetensors", tmp_path)
    for source in (path, parity.load(path)):
        with pytest.raises(ValueError, match=r"lacks its adapter_config\.json"):
            adapted("wan", source)
    factors = {key: x for key, x in parity.load(path).items() if not key.endswith("alpha")}
    save_file({key.replace("base_model.model", "diffusion_model"): x for key, x in factors.items()}, path)
    assert_same(changes(adapted("wan", path)), changes(adapted("wan", factors)), 0)


@pytest.mark.parametrize("saved", ["mine.safetensors", "."])
def test_saving_for_peft_leaves_the_folder_s_other_adapters_as_they_were(tmp_path, saved):
    model, other = adapted("wan", FOLDER / "wan/diffusers"), tmp_path / "downloaded.safetensors"
    factors = {key: x for key, x in model.lora_state_dict().items() if not key.endswith("alpha")}
    save_file(factors, other)
    model.save_lora(tmp_path / saved, format="peft")
    assert_same(changes(adapted("wan", other)), changes(adapted("wan", factors)), 0)


def test_diffsynth_s_h3_adapters_need_their_order():
    model = adapted("h3", FOLDER / "h3/diffusers")
    tensors = {
        key.replace("lora_down", "lora_A.default").replace("lora_up", "lora_B.default"): x
        for key, x in interleaved(model.lora_state_dict()).items()
    }
    with pytest.raises(ValueError, match=r"qkv_order='interleaved'.*DiffSynth"):
        model.load_lora(tensors)
    assert_same(changes(adapted("h3", tensors, qkv_order="interleaved")), changes(model), 0)


@pytest.mark.slow
def test_differences_reach_every_kind_of_weight(tmp_path):
    weights = native_weights("wan")
    tensors, wanted = {}, {}
    for seed, (key, weight) in enumerate(weights.items()):
        change = 0.1 * normal(seed, *weight.shape) * ("blocks.1" not in key)
        name = key.removesuffix(".weight").removesuffix(".bias") + (
            ".diff_b" if key.endswith("bias") else ".diff"
        )
        tensors |= {f"diffusion_model.{name}": change} if change.any() else {}
        wanted[key] = weight + 0.5 * change
    down, up = normal(0, 3, 2, 1, 2, 2), normal(1, 12, 3, 1, 1, 1)
    tensors |= {"patch_embedding.lora_down.weight": down, "patch_embedding.lora_up.weight": up}
    wanted["patch_embedding.weight"] += 0.5 * np.tensordot(up.squeeze(), down, 1)

    model = adapted("wan", tensors)
    with pytest.raises(ValueError, match=r"no place for .* pass format='comfyui'"):
        model.save_lora(tmp_path / "none")
    model.save_lora(tmp_path / "all", format="kohya", names="diffusers")
    assert [path.name for path in tmp_path.iterdir()] == ["all"]
    model.load_lora(tmp_path / "all")
    model.use_lora({"default": 0.5})
    assert_same(output(model), output(pretrained("wan", wanted)))
    model.merge_lora()
    assert_same(torch_weights(model), wanted, 1e-6)


class Wrapper(nnx.Module):
    def __init__(self, block):
        self.inner = block


def test_a_wrapped_block_keeps_its_names_and_targets_choose_the_linears():
    model = pretrained("wan")
    model.blocks[1] = Wrapper(model.blocks[1])
    model.load_lora(FOLDER / "wan/peft")
    assert_same(changes(model), changes(adapted("wan", FOLDER / "wan/peft")), 0)
    model.add_lora("few", rank=1, targets=r"head\.head|blocks\.1\.ffn\.0", rngs=nnx.Rngs(0))
    alphas = [key for key in model.lora_state_dict(name="few") if key.endswith("alpha")]
    assert alphas == ["blocks.1.ffn.0.alpha", "head.head.alpha"]
    with pytest.raises(ValueError, match="targets='q' matches no linear"):
        model.add_lora("none", rank=1, targets="q", rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("blocks.0.attn1.to_q.lora_magnitude_vector", "DoRA.*merge it with PEFT"),
        ("blocks.0.attn2.add_k_proj.lora_A.weight", "image-to-video"),
        ("blocks.2.attn1.to_q.lora_A.weight", r"no part of an adapter here: \['blocks.2.attn1"),
    ],
)
def test_one_key_without_a_place_fails_the_whole_load(key, message):
    model = pretrained("wan")
    with pytest.raises(ValueError, match=message):
        model.load_lora(parity.load(FOLDER / "wan/diffusers") | {key: np.ones((2, 12))})
    assert not nnx.state(model, nnx.LoRAParam)
