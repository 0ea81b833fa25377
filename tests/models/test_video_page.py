"""docs/video.md's program, with tiny random models in place of its downloads."""

import re
import shutil
from importlib.util import find_spec

import pytest

from tests.helpers.paths import ROOT
from tests.helpers.toy_models import toy_wan

NEEDED = ("torch", "diffusers", "transformers", "ftfy", "imageio", "imageio_ffmpeg")


def save_pipeline(folder):
    import diffusers
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "boat": 2}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encoder = transformers.UMT5Config(vocab_size=3, d_model=10, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(encoder),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(num_attention_heads=1, ffn_dim=8, num_layers=0),
    ).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(find_spec, NEEDED)), reason=f"needs {NEEDED}")
def test_the_program_writes_81_pictures(tmp_path, monkeypatch):
    import imageio
    import torch

    save_pipeline(tmp_path / "pipeline")
    shutil.rmtree(tmp_path / "pipeline" / "transformer")
    weights = toy_wan({"features": 128, "heads": 1, "blocks": 1, "channels": 16})._torch_weights()
    generator = {f"model.{key}": torch.tensor(weight.read()) for key, weight in weights.items()}
    torch.save({"generator_ema": generator}, tmp_path / "generator.pt")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path / "pipeline"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(tmp_path / "generator.pt"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)

    (program,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/video.md").read_text("utf-8"), re.DOTALL)
    with torch.no_grad():  # This undoes the program's own switch when it ends.
        exec(program.replace("(60, 104)", "(2, 4)"), {})
    with imageio.get_reader("boat.mp4") as pictures:
        assert [picture.shape for picture in pictures] == [(16, 32, 3)] * 81
