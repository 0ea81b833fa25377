"""Cases from Self-Forcing's attention layer, with its own cache, masks and table of rotations."""

import contextlib
import functools
import io
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from parity.record.attention import Cases
from parity.record.checkouts import import_from

FEATURES, GRID = 128, (2, 3)
FRAME_ROWS = GRID[0] * GRID[1]
EVEN, LONE_FIRST = (3, 3, 3, 3, 3), (1, 3, 3, 3, 3)

# Heads of 128, 64 and 16 channels split their pairs 22/21/21, 12/10/10 and 4/2/2.
SETTINGS: dict[str, dict[str, Any]] = {
    "window_6": {"heads": 2, "chunks": EVEN, "window": 6},
    "window_7_sink_2": {"heads": 1, "chunks": EVEN, "window": 7, "sink": 2},
    "lone_first_frame_sink_3": {"heads": 8, "chunks": LONE_FIRST, "window": 9, "sink": 3},
    "history_gradient": {"heads": 2, "chunks": EVEN[:3]},
    "mask_window_6": {"heads": 1, "chunks": EVEN, "window": 6, "run": "block_causal"},
    "mask_lone_first_frame": {"heads": 2, "chunks": LONE_FIRST, "run": "block_causal"},
    "mask_teacher_forcing": {"heads": 2, "chunks": EVEN[:3], "run": "teacher_forcing"},
}


def _mask(model: Any, case: dict[str, Any]) -> Any:
    sizes = "cpu", sum(case["chunks"]), FRAME_ROWS, case["chunks"][-1]
    with contextlib.redirect_stdout(io.StringIO()):
        if case["run"] == "teacher_forcing":
            return model._prepare_teacher_forcing_mask(*sizes)
        if case["chunks"] == LONE_FIRST:
            return model._prepare_blockwise_causal_attn_mask_i2v(*sizes, model.local_attn_size)
        return model._prepare_blockwise_causal_attn_mask(*sizes, model.local_attn_size)


def _rollout(layer: Any, case: dict[str, Any], x: torch.Tensor) -> torch.Tensor:
    """With `clean`, a pass with gradients is followed by one that overwrites its keys, as in training."""
    shape = (len(x), case.get("window", 21) * FRAME_ROWS, case["heads"], FEATURES // case["heads"])
    cache = {name: torch.zeros(shape, dtype=x.dtype) for name in "kv"}
    cache |= {name: torch.zeros(1, dtype=torch.long) for name in ("global_end_index", "local_end_index")}
    outs, start = [], 0
    for frames in case["chunks"]:
        rows = slice(start, start + frames * FRAME_ROWS)
        step = functools.partial(layer(frames), block_mask=None, kv_cache=cache, current_start=start)
        outs.append(checkpoint(step, x[:, rows], use_reentrant=False))
        if "clean" in case:
            with torch.no_grad():
                step(case["clean"][:, rows].to(x.dtype))
        start = rows.stop
    return torch.cat(outs, 1)


def _results(source: Any, case: dict[str, Any], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    sizes = {"dim": FEATURES, "ffn_dim": 8, "text_dim": 8, "num_heads": case["heads"], "num_layers": 1}
    model = source.CausalWanModel(
        **sizes, local_attn_size=case.get("window", -1), sink_size=case.get("sink", 0)
    )
    attention = model.blocks[0].self_attn.to(dtype)
    attention.load_state_dict(case["weights"])
    x = case["x"].to(dtype, copy=True).requires_grad_()

    def layer(frames: int) -> Any:
        lengths, grids = (
            torch.tensor([frames * FRAME_ROWS] * len(x)),
            torch.tensor([(frames, *GRID)] * len(x)),
        )
        return functools.partial(attention, seq_lens=lengths, grid_sizes=grids, freqs=model.freqs)

    with torch.set_grad_enabled("dout" in case):
        if "run" in case:
            return {"out": layer(sum(case["chunks"]))(x, block_mask=_mask(model, case))}
        out = _rollout(layer, case, x)
    if "dout" not in case:
        return {"out": out}
    out.backward(case["dout"].to(dtype))
    return {"out": out.detach(), "x": x.grad, **{name: w.grad for name, w in attention.named_parameters()}}


def layers(checkout: Path) -> Cases:
    (source,) = import_from(checkout, "wan.modules.causal_model")
    named = source.CausalWanSelfAttention(FEATURES, 1).state_dict()
    weights = {
        name: (torch.randn(weight.shape) * FEATURES**-0.5 + ("norm" in name)).bfloat16()
        for name, weight in named.items()
    }
    for name, settings in SETTINGS.items():
        rows = sum(settings["chunks"]) * FRAME_ROWS * (2 if settings.get("run") == "teacher_forcing" else 1)
        inputs = ("x", "clean", "dout") if name == "history_gradient" else ("x",)
        case = settings | {"weights": weights, "grid": GRID}
        case |= {key: torch.randn(1, rows, FEATURES).bfloat16() for key in inputs}
        exact, rough = (_results(source, case, dtype) for dtype in (torch.float32, torch.bfloat16))
        errors = {key: float((rough[key] - exact[key]).abs().max()) for key in exact}
        out = exact.pop("out")
        yield name, case | {"out": out, "gradients": exact or None, "bfloat16_errors": errors}
