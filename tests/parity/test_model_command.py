"""`python -m parity model`, on files that the real tools write."""

import numpy as np
import pytest

from parity.__main__ import main
from parity.fixture_format import COMMITTED, read_cases
from rtcwm_jax.checkpoints.torch_weights import StoredWeights

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    pytest.importorskip("diffusers", reason="diffusers is optional")
    return pytest.importorskip("torch", reason="torch is optional")


def recorded(torch, name):
    (case,) = (case for case in read_cases(COMMITTED) if case.name == name)
    return {key: torch.tensor(x.astype(np.float32)) for key, x in case["weights"].items()}, case["config"]


def test_a_nested_float8_wan_agrees_and_a_misplaced_weight_shows(torch, tmp_path, capsys, monkeypatch):
    weights, _ = recorded(torch, "wan_forward.self_forcing/block_causal")
    weights["blocks.1.ffn.0.weight"] = (weights["blocks.1.ffn.0.weight"] * 8).to(torch.float8_e4m3fn)
    weights["blocks.1.ffn.0.scale_weight"] = torch.tensor(1 / 8)
    wrapped = {f"model._fsdp_wrapped_module.{key}": x for key, x in weights.items()}
    torch.save(
        {"generator": {key: -x.float() for key, x in wrapped.items()}, "generator_ema": wrapped},
        tmp_path / "a.pt",
    )
    command = ["model", str(tmp_path / "a.pt"), "--heads", "2", "--network", "generator_ema"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert float(printed.partition("relative L2 error ")[2][:7]) < 1e-5
    assert "both sides took your --heads" in printed

    read = StoredWeights.read
    monkeypatch.setattr(
        StoredWeights, "read", lambda self, key: read(self, key.replace("1.ffn.2", "0.ffn.2"))
    )
    assert main(command) == 1 and "DIFFER" in capsys.readouterr().out


def test_h3_agrees_in_native_and_in_diffusers_shards(torch, tmp_path):
    import diffusers

    weights, config = recorded(torch, "h3_forward/ragged_captions")
    torch.save(weights | {"rope.inv_freq": torch.tensor([0.7, 0.2, 0.05])}, tmp_path / "native.pt")
    assert main(["model", str(tmp_path / "native.pt"), "--qkv-order", "interleaved"]) == 0

    model = diffusers.MiniMaxH3Transformer3DModel(**config | {"rope_theta": 50.0})
    model.load_state_dict(recorded(torch, "h3_forward/full_attention")[0])
    model.save_pretrained(tmp_path / "hub" / "transformer", max_shard_size="50KB")
    assert main(["model", str(tmp_path / "hub"), "--dtype", "bfloat16"]) == 0


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [
        ("encoder.weight", [], "must hold a Wan or an H3"),
        ("patch_embedding.weight", ["--qkv-order", "stacked"], "--qkv-order is not for Wan"),
    ],
)
def test_another_file_or_flag_is_refused(torch, tmp_path, capsys, key, flags, message):
    torch.save({key: torch.zeros(1)}, tmp_path / "a.pt")
    with pytest.raises(SystemExit, match="2"):
        main(["model", str(tmp_path / "a.pt"), *flags])
    assert message in capsys.readouterr().err
