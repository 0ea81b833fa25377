"""`parity.load` on shards and folders, and the alpha that it finds outside an adapter's tensors."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import parity

TENSORS = {name: np.full(2, n, np.float32) for n, name in enumerate("abc")}
PLACES = {name: f"model-0000{n + 1}-of-00003.safetensors" for n, name in enumerate(TENSORS)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    for key, name in PLACES.items():
        save_file({key: TENSORS[key]}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"meta": {}, "weight_map": PLACES}, separators=",:"))
    for other in ("config.json", "training_args.bin", "._model.safetensors"):
        (tmp_path / other).write_text("{}")
    return tmp_path


def test_shards_load_from_their_index_and_from_their_folder_with_or_without_it(folder):
    np.testing.assert_equal(parity.load(folder / INDEX), TENSORS)
    np.testing.assert_equal(parity.load(str(folder)), TENSORS)
    (folder / INDEX).unlink()
    np.testing.assert_equal(parity.load(folder), TENSORS)
    (folder / PLACES["a"]).unlink()
    with pytest.raises(ValueError, match=f"lacks 1 of 3 shards, such as {PLACES['a']}"):
        parity.load(folder)


def index(places):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / PLACES["b"]).unlink(), f"lacks 1 of 3 shards, such as {PLACES['b']}"),
        (lambda folder: (folder / PLACES["b"]).write_text(""), f"{PLACES['b']}: the file is empty"),
        (lambda folder: save_file(TENSORS, folder / PLACES["b"]), "a is in .* and in another shard"),
        (lambda folder: save_file(TENSORS, folder / "vae.pth"), "several checkpoints: pass one of.*vae.pth"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {'), "truncated, or not a shard index"),
        (index(PLACES | {"d": PLACES["a"]}), "the index puts d in .*, which lacks it"),
        (index({"a": "../a.safetensors"}), "inside its own folder"),
    ],
)
def test_shards_that_are_not_one_whole_checkpoint_are_refused(folder, change, message):
    change(folder)
    with pytest.raises(ValueError, match=message):
        parity.load(folder)


def test_a_folder_without_a_checkpoint_says_what_to_pass(tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/__0_0.distcp").write_text("")
    with pytest.raises(ValueError, match=r"pass one of its folders, \['transformer'\]"):
        parity.load(tmp_path)
    for path in ("transformer", "transformer/__0_0.distcp"):
        with pytest.raises(ValueError, match="dcp_to_torch"):
            parity.load(tmp_path / path)


def diffusers(**config):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{key}": x for key, x in config.items()})}


@pytest.mark.parametrize(
    ("header", "config", "alphas"),
    [
        ({}, None, [None, None]),
        ({"alpha": "16"}, None, [16, 16]),
        ({"lora_alpha": "0.5"}, {"lora_alpha": 7}, [0.5, 0.5]),
        (diffusers(lora_alpha=8, alpha_pattern={"^b.k": 2}), None, [8, 2]),
        ({"format": "pt"}, {"lora_alpha": 3, "use_rslora": True, "alpha_pattern": {"q": 5}}, [10, 6]),
    ],
)
def test_alpha_becomes_a_tensor_unless_there_is_one(tmp_path, header, config, alphas):
    tensors = {f"transformer.b.{name}.lora_A.weight": np.zeros((4, 2), np.float32) for name in "qkv"}
    save_file(tensors | {"transformer.b.v.alpha": np.array(9.0)}, tmp_path / "a.safetensors", header)
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    loaded = parity.load(tmp_path)
    assert [loaded.get(f"transformer.b.{name}.alpha") for name in "qkv"] == [*alphas, 9]


def test_in_a_folder_of_peft_s_the_config_wins_over_the_header(tmp_path):
    tensors = {"base_model.model.q.lora_A.weight": np.zeros((4, 2))}
    save_file(tensors, tmp_path / "adapter_model.safetensors", diffusers(lora_alpha=8))
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 3, "init_lora_weights": "Gaussian"}')
    assert parity.load(tmp_path)["base_model.model.q.alpha"] == 3


@pytest.mark.parametrize(
    ("prefix", "rank", "is_taken", "alpha"),
    [
        ("base_model.model.", 4, False, 32),
        ("base_model.model.", 4, True, np.nan),
        ("base_model.model.", 2, True, None),
        ("diffusion_model.", 4, True, None),
        ("diffusion_model.", 2, False, None),
    ],
)
def test_a_file_does_not_take_another_adapter_s_config(tmp_path, prefix, rank, is_taken, alpha):
    save_file({f"{prefix}q.lora_A.weight": np.zeros((rank, 2))}, tmp_path / "style.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"q": 4}, "lora_alpha": 32}')
    if is_taken:
        save_file(TENSORS, tmp_path / "adapter_model.safetensors")
    np.testing.assert_equal(parity.load(tmp_path / "style.safetensors").get(f"{prefix}q.alpha"), alpha)


def test_an_alpha_of_0_means_none_for_kohya_and_is_refused_where_it_means_off(tmp_path):
    tensors, path = {"q.lora_A.weight": np.zeros((4, 2))}, tmp_path / "a.safetensors"
    save_file(tensors, path, {"ss_network_alpha": "0.0"})
    assert "q.alpha" not in parity.load(path)
    save_file(tensors, path, diffusers(lora_alpha=8, alpha_pattern={"q": 0}))
    with pytest.raises(ValueError, match="0 for q, which turns that module off"):
        parity.load(path)


@pytest.mark.parametrize("start", ["pissa_niter_4", "OLoRA", "astra", "loftq"])
def test_an_adapter_for_weights_that_peft_changed_is_refused(tmp_path, start):
    save_file({"q.lora_A.weight": np.zeros((4, 2))}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4, "init_lora_weights": start}))
    with pytest.raises(ValueError, match="makes it a plain LoRA"):
        parity.load(tmp_path)


@pytest.mark.parametrize("header", [{"alpha": "sixteen"}, {"lora_adapter_metadata": "{"}])
def test_an_alpha_that_cannot_be_read_is_not_taken_for_none(tmp_path, header):
    save_file({"q.lora_A.weight": np.zeros((4, 2))}, tmp_path / "a.safetensors", header)
    with pytest.raises(ValueError, match=r"a.safetensors: .*header"):
        parity.load(tmp_path / "a.safetensors")
