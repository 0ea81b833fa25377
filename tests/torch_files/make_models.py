"""Writes models/: toy checkpoints and adapters from diffusers and PEFT, with what those compute from them.

It then checks that both tools load what `save_lora` writes, with the same output. Run it with torch,
diffusers and peft installed.
"""

import copy
import json
import re
import shutil
import tempfile
from pathlib import Path

import diffusers
import peft
import safetensors.torch
import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin, WanLoraLoaderMixin

import rtcwm_jax as rj

HERE = Path(__file__).parent / "models"
WAN, H3 = diffusers.WanTransformer3DModel, diffusers.MiniMaxH3Transformer3DModel
SHARED = {
    "num_attention_heads": 2,
    "num_layers": 2,
    "ffn_dim": 12,
    "in_channels": 2,
    "text_dim": 6,
    "freq_dim": 8,
}
H3_SIZES = {"attention_head_dim": 8, "hidden_size": 12, "num_refiner_layers": 1, "audio_in_channels": 3}
H3_SIZES |= {"time_embed_hidden_dim": 7, "time_embed_dim": 5, "rope_freq_dim": 1}
SIGMA = 0.625
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]

torch.manual_seed(0)
torch.set_grad_enabled(False)
LATENTS, TEXT = torch.randn(1, 2, 2, 4, 4), torch.randn(1, 3, 6)


def randomised(model, which=""):
    for name, parameter in model.named_parameters():
        if which in name:
            is_gain = parameter.ndim == 1 and "norm" in name and name.endswith("weight")
            parameter.copy_(0.3 * torch.randn_like(parameter) + is_gain)
    return model.eval()


def wan_output(model):
    return model(
        hidden_states=LATENTS, timestep=torch.tensor([1000 * SIGMA]), encoder_hidden_states=TEXT
    ).sample


def h3_output(model):
    """Runs three rows of text, and two frames of 2 x 2 patches."""
    rows = LATENTS.reshape(2, 2, 2, 2, 2, 2).permute(1, 2, 4, 0, 3, 5).reshape(1, 8, 8)
    video = torch.cartesian_prod(3 + torch.tensor([0, 5 / 3]), *[torch.tensor([0.0, 16.0])] * 2)
    is_video = (torch.arange(11) >= 3).long()
    out = model(
        hidden_states=rows,
        audio_hidden_states=torch.zeros(1, 0, 3),
        encoder_hidden_states=TEXT,
        timestep=torch.tensor([1, 1 - SIGMA]),
        timestep_indices=is_video,
        token_tags=1 - is_video,
        position_ids=torch.cat([torch.arange(3.0)[:, None] * torch.tensor([1, 0, 0]), video]),
        video_indices=torch.arange(3, 11),
        audio_indices=torch.arange(0),
        text_indices=torch.arange(3),
    ).sample
    return out.reshape(2, 2, 2, 2, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(LATENTS.shape)


def with_adapter(model, path, tool):
    model = copy.deepcopy(model)
    if tool == "peft":
        return peft.PeftModel.from_pretrained(model, path)
    model.load_lora_adapter(str(path), weight_name="pytorch_lora_weights.safetensors")
    return model


def write(name, model, output, kind, pipeline):
    model.save_pretrained(HERE / name / "transformer", max_shard_size="12KB")
    outputs = {f"{name}.base": output(model)}

    adapted, config = copy.deepcopy(model), peft.LoraConfig(r=2, lora_alpha=5, target_modules=TARGETS)
    adapted.add_adapter(config)
    outputs[f"{name}.diffusers"] = output(randomised(adapted, "lora_"))
    pipeline.save_lora_weights(
        HERE / name / "diffusers",
        peft.get_peft_model_state_dict(adapted),
        transformer_lora_adapter_metadata=config.to_dict(),
    )

    # This one leaves k alone, and has ranks and alphas that differ.
    uneven = {"rank_pattern": {"to_v": 1}, "alpha_pattern": {"net.2": 1}, "use_rslora": True}
    config = peft.LoraConfig(
        r=3, lora_alpha=2, target_modules=["to_q", "to_v", "net.0.proj", "net.2"], **uneven
    )
    adapted = randomised(peft.get_peft_model(copy.deepcopy(model), config), "lora_")
    outputs[f"{name}.peft"] = output(adapted)
    adapted.save_pretrained(HERE / name / "peft")
    (HERE / name / "peft/README.md").unlink()

    for source in ("diffusers", "peft"):
        ours = kind.from_pretrained(HERE / name, dtype="float32")
        ours.load_lora(HERE / name / source)
        for tool in ("diffusers", "peft"):
            with tempfile.TemporaryDirectory() as folder:
                ours.save_lora(folder, format=tool, names="diffusers")
                again = output(with_adapter(model, folder, tool))
            torch.testing.assert_close(again, outputs[f"{name}.{source}"], rtol=1e-5, atol=1e-5)

    # diffusers converts native names itself, for an adapter of all the linears.
    ours.load_lora(HERE / name / "diffusers", name="whole")
    for format in ("kohya", "comfyui"):
        with tempfile.TemporaryDirectory() as folder:
            ours.save_lora(folder, name="whole", format=format)
            tensors = pipeline.lora_state_dict(folder, weight_name="lora.safetensors")
        again = copy.deepcopy(model)
        again.load_lora_adapter(tensors)
        torch.testing.assert_close(output(again), outputs[f"{name}.diffusers"], rtol=1e-5, atol=1e-5)
    return outputs


def shapes(kind, **sizes):
    """Returns a model's shapes, with one key and a count for all the blocks that have the same."""
    with torch.device("meta"):
        tensors = kind(**sizes).state_dict()
    counts = {}
    for key, tensor in tensors.items():
        line = re.sub(r"blocks\.\d+", "blocks.{}", key), "x".join(map(str, tensor.shape))
        counts[line] = counts.get(line, 0) + 1
    return {key: f"{count} {shape}" for (key, shape), count in counts.items()}


shutil.rmtree(HERE, ignore_errors=True)
record = {"latents": LATENTS, "text": TEXT}
record |= write(
    "wan",
    randomised(WAN(attention_head_dim=6, out_channels=2, **SHARED)),
    wan_output,
    rj.models.Wan,
    WanLoraLoaderMixin,
)
record |= write("h3", randomised(H3(**H3_SIZES, **SHARED)), h3_output, rj.models.H3, MiniMaxH3LoraLoaderMixin)
safetensors.torch.save_file({key: x.contiguous() for key, x in record.items()}, HERE / "outputs.safetensors")

released = {
    "1.3B": shapes(WAN, num_attention_heads=12, ffn_dim=8960, num_layers=30),
    "14B": shapes(WAN),
    "5B": shapes(WAN, num_attention_heads=24, ffn_dim=14336, num_layers=30, in_channels=48, out_channels=48),
    "H3": shapes(H3),
}
(HERE / "released_shapes.json").write_text(json.dumps(released, indent=1) + "\n")
print("diffusers and PEFT load what save_lora writes")
