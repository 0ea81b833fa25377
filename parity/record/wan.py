"""Cases from whole Wan models: diffusers', and those of Self-Forcing and LongLive in their own pipelines."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import peft
import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from parity.record.attention import Cases
from parity.record.checkouts import import_from
from parity.record.random_weights import normal, random_weights, shapes_of

BATCH, CHANNELS, HEIGHT, WIDTH, HEADS, HEAD_DIM, BLOCKS = 2, 2, 4, 6, 2, 16, 2
FRAME_ROWS, TEXT_ROWS, TEXT_DIM, RANK, ALPHA = HEIGHT * WIDTH // 4, 5, 12, 2, 3
_SIZES = {"ffn_dim": 28, "freq_dim": 24, "text_dim": TEXT_DIM, "num_layers": BLOCKS}
NATIVE = _SIZES | {"dim": HEADS * HEAD_DIM, "num_heads": HEADS, "text_len": TEXT_ROWS + 3}
NATIVE |= {"in_dim": CHANNELS, "out_dim": CHANNELS}
DIFFUSERS = _SIZES | {"num_attention_heads": HEADS, "attention_head_dim": HEAD_DIM}
DIFFUSERS |= {"in_channels": CHANNELS, "out_channels": CHANNELS}


def _latents(frames: int, batch: int = BATCH) -> Tensor:
    return normal(batch, CHANNELS, frames, HEIGHT, WIDTH)


def _text() -> Tensor:
    return normal(BATCH, TEXT_ROWS, TEXT_DIM)


def _exact_sinusoids(timestep: Tensor) -> Tensor:
    half = _SIZES["freq_dim"] // 2
    angles = timestep.double()[:, None] * 1e4 ** -(torch.arange(half).double() / half)
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def forwards() -> Cases:
    """Records diffusers' model, unmasked, and the gradients of a PEFT adapter on all its linears."""
    model = WanTransformer3DModel(**DIFFUSERS)
    weights = random_weights(shapes_of(model.state_dict()))
    model.load_state_dict(weights)
    case = {"weights": weights, "config": DIFFUSERS, "latents": _latents(4), "text": _text()}

    def flow(sigma: Tensor) -> Tensor:
        timestep = 1000 * (sigma[:, 0] if sigma.shape[1] == 1 else sigma.repeat_interleave(FRAME_ROWS, 1))
        return model(case["latents"].float(), timestep, case["text"].float()).sample

    sigma = torch.tensor([[15 / 16], [0.3]])
    yield "sigma_for_each_sample", case | {"sigma": sigma, "out": flow(sigma).detach()}

    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=linears))
    lora = random_weights(shapes_of(peft.get_peft_model_state_dict(adapted)))
    peft.set_peft_model_state_dict(adapted, lora)
    # diffusers rounds the timestep's angles to float32, which alone moves these gradients by 1.3e-5.
    model.condition_embedder.timesteps_proj.forward = _exact_sinusoids
    sigma, dout = torch.rand(BATCH, 4), _latents(4)
    out = flow(sigma)
    out.backward(dout.float())
    gradients = {name: parameter.grad for name, parameter in adapted.named_parameters()}
    case |= {"lora": lora, "lora_alpha": ALPHA, "sigma": sigma, "out": out.detach(), "dout": dout}
    yield "lora_gradients", case | {"gradients": peft.get_peft_model_state_dict(adapted, gradients)}


def _native_case(source: Any) -> dict[str, Any]:
    weights = random_weights(shapes_of(source.CausalWanModel(**NATIVE).state_dict()))
    return {"weights": weights, "config": NATIVE, "text": _text()}


def _native_model(source: Any, case: dict[str, Any]) -> Any:
    rule = {"local_attn_size": case.get("window", -1), "sink_size": case.get("sink", 0)}
    model = source.CausalWanModel(**NATIVE, **rule)
    model.load_state_dict(case["weights"])
    model.num_frame_per_block, model.independent_first_frame = case["chunks"][-1], case["chunks"][0] == 1
    for block in model.blocks:  # The source counts 1560 rows a frame.
        block.self_attn.max_attention_size = block.self_attn.max_attention_size // 1560 * FRAME_ROWS
    return model


def masked_forwards(checkout: Path) -> Cases:
    """Records Self-Forcing's training forward under each of its masks, with a sigma for each frame."""
    (source,) = import_from(checkout, "wan.modules.causal_model")
    shared = _native_case(source)
    settings: dict[str, dict[str, Any]] = {
        "block_causal": {"chunks": (3, 3, 3)},
        "lone_first_frame_window_5": {"chunks": (1, 3, 3), "window": 5},
        "teacher_forcing": {"chunks": (3, 3, 3), "clean": _latents(9)},
    }
    for name, case in settings.items():
        frames = sum(case["chunks"])
        case |= shared | {"latents": _latents(frames), "sigma": torch.rand(BATCH, frames)}
        inputs = case["latents"].float(), 1000 * case["sigma"], case["text"].float(), frames * FRAME_ROWS
        clean = case["clean"].float() if "clean" in case else None
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            out = _native_model(source, case)(*inputs, clean_x=clean)
        yield name, case | {"out": out}


def _generator(wrapper: Any, case: dict[str, Any]) -> Any:
    with mock.patch.object(
        wrapper.CausalWanModel, "from_pretrained", return_value=_native_model(wrapper, case)
    ):
        return wrapper.WanDiffusionWrapper(timestep_shift=5.0, is_causal=True)


def _shrink(pipeline: Any, batch: int, frames: int) -> None:
    """Replaces the sizes of the 1.3B model, which the pipelines have written out."""
    pipeline.num_transformer_blocks, pipeline.frame_seq_length = BLOCKS, FRAME_ROWS

    def cache() -> dict[str, Tensor]:
        ends = {name: torch.zeros(1, dtype=torch.long) for name in ("global_end_index", "local_end_index")}
        return ends | {name: torch.zeros(batch, frames * FRAME_ROWS, HEADS, HEAD_DIM) for name in "kv"}

    caches = [cache() for _ in range(BLOCKS)]
    pipeline._initialize_kv_cache = lambda *_, **__: setattr(pipeline, "kv_cache1", caches)


def _frames_first(latents: Tensor) -> Tensor:
    return latents.float().transpose(1, 2)


@contextlib.contextmanager
def _drawing(draws: list[Tensor]) -> Iterator[None]:
    """Makes a pipeline's fresh noise come from `draws`, in order, and silences it."""
    flat = [_frames_first(draw).flatten(0, 1) for draw in draws]
    with mock.patch("torch.randn_like", side_effect=flat) as draw, contextlib.redirect_stdout(io.StringIO()):
        yield
    assert draw.call_count == len(draws)


def _inference(kind: Any, wrapper: Any, case: dict[str, Any], **prompts: Any) -> dict[str, Any]:
    """Runs an inference pipeline with the released schedule. Its prompts are embeddings already."""
    arguments = SimpleNamespace(
        denoising_step_list=[1000, 750, 500, 250],
        warp_denoising_step=True,
        num_frame_per_block=3,
        independent_first_frame=case["chunks"][0] == 1,
        context_noise=0,
        global_sink=case.get("global_sink"),
        model_kwargs=SimpleNamespace(local_attn_size=case["window"]),
    )
    parts = {
        "generator": _generator(wrapper, case),
        "text_encoder": lambda text_prompts: {"prompt_embeds": text_prompts.float()},
        "vae": SimpleNamespace(decode_to_pixel=lambda latents, use_cache: latents),
    }
    noise = case["noise"]
    with torch.no_grad(), _drawing([step for chunk in noise.split(case["chunks"], 3) for step in chunk[1:]]):
        pipeline = kind(arguments, "cpu", **parts)
        _shrink(pipeline, BATCH, case["window"])
        _, out = pipeline.inference(_frames_first(noise[0]), **prompts, return_latents=True)
    sigmas = pipeline.scheduler.sigmas[[0, 250, 500, 750]].tolist()
    return case | {"sigmas": sigmas, "out": out.transpose(1, 2).contiguous()}


def _noise(chunks: tuple[int, ...], batch: int = BATCH) -> dict[str, Any]:
    return {"chunks": chunks, "noise": torch.stack([_latents(sum(chunks), batch) for _ in range(4)])}


def _training(kind: Any, wrapper: Any, case: dict[str, Any]) -> dict[str, Any]:
    """Runs the training pipeline with the given exits, and takes the gradient of every weight."""
    generator, chunks, noise = _generator(wrapper, case), case["chunks"], case["noise"]
    generator.model.gradient_checkpointing = True  # Without it the source cannot take this gradient.
    scheduler, steps = generator.get_scheduler(), [0, 250, 500, 750]
    pipeline = kind(scheduler.timesteps[steps], scheduler, generator)
    pipeline.generate_and_sync_list = lambda *_, **__: case["exits"]
    _shrink(pipeline, 1, sum(chunks))
    commit_noise, dout = _latents(sum(chunks), 1), _latents(sum(chunks), 1)
    by_chunk = zip(noise.split(chunks, 3), case["exits"], commit_noise.split(chunks, 2), strict=True)
    with _drawing([x for chunk, last, commit in by_chunk for x in (*chunk[1 : last + 1], commit)]):
        text = case["text"].float()
        out = pipeline.inference_with_trajectory(_frames_first(noise[0]), prompt_embeds=text)[0]
    out.backward(_frames_first(dout))
    return case | {
        "sigmas": scheduler.sigmas[steps].tolist(),
        # The commit pass is told t = 0, but its input gets the schedule's least noise.
        "commit_noise": commit_noise,
        "commit_sigma": scheduler.sigmas[-1].item(),
        "out": out.detach().transpose(1, 2).contiguous(),
        "dout": dout,
        "gradients": {name: parameter.grad for name, parameter in generator.model.named_parameters()},
    }


def rollouts(checkout: Path) -> Cases:
    """Records Self-Forcing's inference past its window, and its training rollout."""
    names = "utils.wan_wrapper", "pipeline.causal_inference", "pipeline.self_forcing_training"
    wrapper, inference, training = import_from(checkout, *names)
    shared = _native_case(wrapper)
    settings: dict[str, dict[str, Any]] = {
        "window_6": _noise((3,) * 5) | {"window": 6},
        "lone_first_frame_window_8_sink_3": _noise((1, 3, 3, 3, 3)) | {"window": 8, "sink": 3},
    }
    for name, case in settings.items():
        pipeline = inference.CausalInferencePipeline
        yield name, _inference(pipeline, wrapper, shared | case, text_prompts=shared["text"])
    # The training pipeline takes only a batch of one.
    case = shared | _noise((3, 3, 3), 1) | {"text": shared["text"][:1], "window": 6, "exits": (1, 3, 0)}
    yield "training", _training(training.SelfForcingTrainingPipeline, wrapper, case)


def new_prompts(checkout: Path) -> Cases:
    """Records LongLive's switch to a new prompt, before its window is full and after."""
    wrapper, inference = import_from(checkout, "utils.wan_wrapper", "pipeline.interactive_causal_inference")
    prompts = {6: _text(), 9: _text(), 15: _text()}
    shared = _native_case(wrapper) | _noise((3,) * 7) | {"window": 8, "sink": 3, "prompts": prompts}
    switches = {"text_prompts_list": [shared["text"], *prompts.values()], "switch_frame_indices": [*prompts]}
    for name, global_sink in {"new_prompt": False, "new_prompt_global_sink": True}.items():
        case = shared | {"global_sink": global_sink}
        yield name, _inference(inference.InteractiveCausalInferencePipeline, wrapper, case, **switches)
