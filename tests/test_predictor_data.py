"""The validators' messages, JAX arrays and `python -m parity validate`. parity/ checks the verdicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from parity.__main__ import main
from rtcwm_jax import predictor_data

TEXT = np.zeros((1, 512, 12, 128), jnp.bfloat16)
HIDDEN = np.zeros((1, 4680, 1536), jnp.bfloat16)
LATENT = np.zeros((1, 3, 16, 60, 104), jnp.bfloat16)
CLEAN = {"self_attn_input": HIDDEN, "start_frame": np.int64([2**40]), "num_frames": np.int64([3])}
STEP = {"noisy_latent": LATENT, "flow": LATENT, "final_hidden": HIDDEN, "timestep": np.int64([[750] * 3])}
STEPS = {f"step_{step}_{field}": value for step in range(4) for field, value in STEP.items()}
CASE = {"block_07_cross_k": TEXT, "block_07_cross_v": TEXT}


def with_nan(array, index):
    array = array.copy()
    array[index] = np.nan
    return array


def test_every_fault_gets_a_line():
    tensors = STEPS | {
        "step_1_flow": with_nan(LATENT, (0, 2, 5, 0, 9)),
        "step_2_timestep": np.int64([[1, 1, 2]]),
        7: 0,
    }
    del tensors["step_3_flow"]
    with pytest.raises(ValueError) as caught:
        predictor_data.validate_step_tensors(tensors)
    assert str(caught.value).splitlines() == [
        "7: not in the schema",
        "step_1_flow: expected finite values, got 1 NaN or infinite, the first at (0, 2, 5, 0, 9)",
        "step_2_timestep: expected one timestep for all frames, got [1, 1, 2]",
        "step_3_flow: missing",
    ]


def test_jax_arrays_get_the_same_verdicts():
    good = jax.tree.map(jnp.asarray, CASE)
    assert predictor_data.validate_case_tensors(good, (7,)) is None
    bad = good | {"block_07_cross_v": jnp.asarray(with_nan(TEXT, (0, 511, 11, 127)))}
    with pytest.raises(ValueError, match=r"^block_07_cross_v: .* at \(0, 511, 11, 127\)$"):
        predictor_data.validate_case_tensors(bad, (7,))
    with jax.enable_x64(True):
        wide = CLEAN | {"start_frame": jnp.asarray(CLEAN["start_frame"])}
    assert predictor_data.validate_clean_prefeature(0, wide) is None


def test_narrowing_is_blamed_only_for_jax_arrays():
    with pytest.raises(ValueError, match=r"step_0_timestep: .* got int32 .* JAX narrows int64"):
        predictor_data.validate_step_tensors(STEPS | {"step_0_timestep": jnp.asarray(STEP["timestep"])})
    with pytest.raises(ValueError, match=r"num_frames: expected int64 \(1,\), got int32 \(1,\)$"):
        predictor_data.validate_clean_prefeature(0, CLEAN | {"num_frames": np.int32([3])})


def test_not_a_mapping():
    with pytest.raises(ValueError, match="tensors must be a mapping from names to arrays, got list"):
        predictor_data.validate_case_tensors([TEXT])


@pytest.fixture
def validate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/block_28").mkdir(parents=True)
    save_file(CASE, "data/case.safetensors")
    save_file(CLEAN, "data/block_28/chunk_0.safetensors")
    (tmp_path / "data/manifest.json").write_text("{}")
    (tmp_path / "data/._case.safetensors").write_text("what macOS leaves beside a file")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")

    def run(*paths):
        status = main(["validate", *paths, "--blocks", "7"])
        printed = capsys.readouterr()
        return status, printed.out.splitlines(), printed.err

    return run


def test_command_accepts_a_good_folder(validate):
    status, lines, progress = validate("data", "data/case.safetensors")
    assert (status, lines) == (0, ["2 of 2 files are valid"])
    assert "2/2" in progress


def test_command_names_each_fault_and_goes_on(validate, tmp_path):
    save_file(CASE | {"block_07_cross_k": TEXT[:, :77], "\x1b[2J": TEXT[:, :1]}, "data/a.safetensors")
    (tmp_path / "data/b.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "data/block_2.safetensors").symlink_to(tmp_path / "data/block_28/chunk_0.safetensors")
    save_file({"weight": np.zeros(1)}, "data/c.safetensors")
    save_file({key: STEPS[key] for key in STEPS if "hidden" not in key}, "data/d.safetensors")
    status, lines, _ = validate("data", "absent.pt")
    assert status == 1
    assert lines == [
        r"data/a.safetensors: \x1b[2J: not in the schema",
        "data/a.safetensors: block_07_cross_k: expected bfloat16 (1, 512, 12, 128), "
        "got bfloat16 (1, 77, 12, 128)",
        "data/b.pt: a git-lfs pointer, not the data: run `git lfs pull`",
        "data/block_2.safetensors: block_id: expected one of (0, 1, 28, 29), got 2",
        "data/c.safetensors: expected keys step_N_*, self_attn_input or block_NN_cross_*, got ['weight']",
        *(f"data/d.safetensors: step_{step}_final_hidden: missing" for step in range(4)),
        "absent.pt: [Errno 2] No such file or directory: 'absent.pt'",
        "2 of 8 files are valid",
    ]


def test_a_run_s_name_is_not_taken_for_a_block(validate, tmp_path):
    (tmp_path / "causal_block3_run").mkdir()
    for name in ("block3_ema", "chunk_2_block_5"):
        (tmp_path / f"causal_block3_run/{name}.pt").symlink_to(tmp_path / "data/block_28/chunk_0.safetensors")
    _, (fault, count), _ = validate("causal_block3_run")
    assert count == "1 of 2 files are valid" and fault.endswith("got 5")


def test_command_fails_on_a_folder_without_data(validate, tmp_path):
    (tmp_path / "empty").mkdir()
    status, lines, _ = validate("empty")
    assert status == 1 and lines[0].startswith("empty: holds no file that ends in")


@pytest.mark.parametrize(
    ("folder", "path"),
    [
        (".", "Block_07/clean.safetensors"),
        (".", "linked"),
        ("Block_07", "clean.safetensors"),
        ("Block_07", "."),
        ("Block_07/notes", ".."),
        ("linked", "clean.safetensors"),
    ],
)
def test_the_verdict_is_the_same_from_any_folder(validate, tmp_path, monkeypatch, folder, path):
    (tmp_path / "Block_07/notes").mkdir(parents=True)
    (tmp_path / "Block_07/clean.safetensors").symlink_to(tmp_path / "data/block_28/chunk_0.safetensors")
    (tmp_path / "linked").symlink_to(tmp_path / "Block_07")
    monkeypatch.chdir(folder)
    status, (fault, count), _ = validate(path, str(tmp_path / "Block_07"))
    assert (status, count) == (1, "0 of 1 files are valid") and fault.endswith("got 7")
