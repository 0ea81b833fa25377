"""Replays a recording of a whole model in float32, through the calls that users have."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from safetensors.numpy import save_file

import rtcwm_jax as rj
from parity.fixture_format import KINDS, Case
from rtcwm_jax.reference.tolerance import FLOAT32_TOLERANCE, max_error

Latents = Float[Array, "batch channels frames height width"]
Tensors = Mapping[str, np.ndarray]
H3_CHUNK_FRAMES = rj.Geometry().chunk_frames


def _floats(case: Case, name: str) -> Any:
    return None if case[name] is None else np.asarray(case[name], np.float32)


def _load(case: Case, weights: Tensors, lora: Tensors | None) -> Any:
    """Goes through files, so that the sizes and the names are read as they are from a user's checkpoint."""
    kind, config = getattr(rj.models, KINDS[case.kind].original), case["config"]
    # diffusers' Wan attends to the text as it comes, with no padding of its own.
    options = {"text_len": case.shape("text")[1]} if kind is rj.models.Wan and "dim" not in config else {}
    with tempfile.TemporaryDirectory() as folder:

        def save(name: str, tensors: Tensors, header: dict[str, str] | None = None) -> Path:
            save_file({key: np.array(x, order="C") for key, x in tensors.items()}, Path(folder, name), header)
            return Path(folder, name)

        Path(folder, "config.json").write_text(json.dumps(config))
        model = kind.from_pretrained(save("model.safetensors", weights), dtype=jnp.float32, **options)
        if lora is not None:
            header = None if case["lora_alpha"] is None else {"lora_alpha": str(case["lora_alpha"])}
            model.load_lora(save("lora.safetensors", lora, header))
        return jax.block_until_ready(model)


def _wan_forward(model: Any, case: Case) -> Latents:
    latents, clean, mask = _floats(case, "latents"), _floats(case, "clean"), None
    if case["chunks"] is not None:
        build = rj.masks.block_causal if clean is None else rj.masks.teacher_forcing
        mask = build(latents.shape[3] * latents.shape[4] // 4, case["chunks"], window=case["window"])
    return model(latents, _floats(case, "sigma"), _floats(case, "text"), mask, clean=clean)


def _by_chunk(case: Case, name: str) -> list[np.ndarray]:
    if sum(case["chunks"]) != case.shape(name)[-3]:
        raise ValueError(f"{case.name}: chunks must add up to the frames of {name}, {case.shape(name)[-3]}")
    return np.split(_floats(case, name), np.cumsum(case["chunks"])[:-1], -3)


def _wan_rollout(model: Any, case: Case) -> Latents:
    rule = {"window": case["window"] or sum(case["chunks"]), "sink": case["sink"]}
    stream = model.start(_floats(case, "text"), case.shape("noise")[-2:], **rule)
    if case["exits"] is not None:
        return _training_rollout(model, case, stream)
    chunks, frame, sigmas = [], 0, tuple(map(float, case["sigmas"]))
    for noise, frames in zip(_by_chunk(case, "noise"), case["chunks"], strict=True):
        if frame in case["prompts"]:
            text = np.asarray(case["prompts"][frame], np.float32)
            stream = model.new_prompt(stream, text, keep_sink=case["global_sink"])
        chunk, stream = model.generate(stream, noise, frames=frames, sigmas=sigmas)
        chunks.append(chunk)
        frame += frames
    return jnp.concatenate(chunks, 2)


def _training_rollout(model: Any, case: Case, stream: Any) -> Latents:
    """Each chunk stops at its exit step, whose pass alone has gradients, also through its keys and values."""
    stop, sigmas, level = jax.lax.stop_gradient, jnp.float32(case["sigmas"]), case["commit_sigma"]

    def advance(stream: Any, inputs: tuple[Any, ...]) -> tuple[Any, Latents]:
        (noise, commit_noise, last), (frozen, past) = inputs, stop((model, stream))

        def step(model: Any, stream: Any, index: Array, chunk: Latents) -> tuple[Latents, Any]:
            x = (1 - sigmas[index]) * chunk + sigmas[index] * noise[index]
            flow, kept = model.denoise(stream, x, sigmas[index])
            return x - sigmas[index] * flow, kept

        guess = jax.lax.fori_loop(0, last, lambda *at: step(frozen, past, *at)[0], jnp.zeros_like(noise[0]))
        chunk, kept = step(model, stream, last, guess)
        _, clean = frozen.denoise(past, (1 - level) * stop(chunk) + level * commit_noise, 0.0)
        return model.push(stream, chunk, jax.tree.map(lambda a, b: b + (a - stop(a)), kept, clean)), chunk

    noises = _by_chunk(case, "noise")
    chunks: list[Latents] = []
    commit_noises = _by_chunk(case, "commit_noise") if level else [noise[0] for noise in noises]
    inputs = zip(noises, commit_noises, np.int32(case["exits"]), strict=True)
    for _, alike in itertools.groupby(inputs, lambda each: each[0].shape):
        stream, made = jax.lax.scan(advance, stream, tuple(map(np.stack, zip(*alike, strict=True))))
        chunks.extend(made)
    return jnp.concatenate(chunks, 2)


def _h3_conditions(case: Case) -> dict[str, Any]:
    counts = {
        name: np.asarray(case[name], np.int32)
        for name in ("text_tags", "text_rows")
        if case[name] is not None
    }
    return {name: _floats(case, name) for name in ("picture", "audio")} | counts


def _h3_forward(model: Any, case: Case) -> Latents:
    latents, sigma, text, proxy = (_floats(case, name) for name in ("latents", "sigma", "text", "proxy"))
    options = {name: case[name] for name in ("causal", "static_sees_first")}
    return model(latents, sigma, text, proxy=proxy, **_h3_conditions(case), **options)


def _h3_rollout(model: Any, case: Case) -> Latents:
    noise, proxy, sigmas = _floats(case, "noise"), _floats(case, "proxy"), tuple(map(float, case["sigmas"]))
    stream, chunks = model.start(_floats(case, "text"), noise.shape[-2:], **_h3_conditions(case)), []
    for start in range(0, noise.shape[3], H3_CHUNK_FRAMES):
        frames = slice(start, start + H3_CHUNK_FRAMES)
        chunk, stream = model.generate(stream, noise[:, :, :, frames], proxy[:, :, frames], sigmas=sigmas)
        chunks.append(chunk)
    return jnp.concatenate(chunks, 2)


RUNS: dict[str, Callable[[Any, Case], Latents]] = {
    "wan_forward": _wan_forward,
    "wan_rollout": _wan_rollout,
    "h3_forward": _h3_forward,
    "h3_rollout": _h3_rollout,
}


def _parameters(model: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(model)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x for path, x in leaves
    }


def _recorded_gradients(case: Case) -> dict[str, np.ma.MaskedArray]:
    """Loads the gradients as if they were weights, which brings them to our layout from any convention."""
    gradients, weights, lora = case["gradients"], case["weights"], case["lora"]
    if unknown := sorted(gradients.keys() - weights.keys() - (lora or {}).keys()):
        raise ValueError(f"{case.name}: gradients must have keys of weights or lora, got {unknown[:5]}")

    def loaded(values: Tensors) -> dict[str, np.ndarray]:
        def replace(tensors: Tensors) -> Tensors:
            return {key: values.get(key, x) for key, x in tensors.items()}

        return jax.device_get(_parameters(_load(case, replace(weights), lora and replace(lora))))

    # The entries that come from the recorded keys are those that differ between two loads.
    found, other = loaded(gradients), loaded({key: (x == 0).astype(x.dtype) for key, x in gradients.items()})
    return {
        name: np.ma.array(x, mask=x == other[name]) for name, x in found.items() if (x != other[name]).any()
    }


def _results(case: Case) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yields the name of each recorded result, ours, and the recorded one."""
    model, run = _load(case, case["weights"], case["lora"]), RUNS[case.kind]
    if case.fields.get("dout") is None:
        yield "out", run(model, case), _floats(case, "out")
        return
    recorded = _recorded_gradients(case)

    @jax.jit
    def with_gradients(parameters: dict[str, Array], dout: Latents) -> tuple[Latents, dict[str, Array]]:
        def forward(trained: dict[str, Array]) -> Latents:
            leaves = [trained.get(name, parameters[name]) for name in _parameters(model)]
            return run(jax.tree.unflatten(jax.tree.structure(model), leaves), case)

        out, pull_back = jax.vjp(forward, {name: parameters[name] for name in recorded})
        return out, pull_back(dout)[0]

    out, gradients = with_gradients(_parameters(model), _floats(case, "dout"))
    yield "out", out, _floats(case, "out")
    for name, expected in recorded.items():
        yield name, np.asarray(gradients[name])[~expected.mask], expected.compressed()


def errors(case: Case) -> dict[str, tuple[float, float]]:
    """Returns each result's largest error and its tolerance, relative to the largest value."""
    with jax.default_matmul_precision("highest"):
        results = list(_results(case))
    found = {}
    for name, got, expected in results:
        if got.shape != expected.shape:
            raise ValueError(f"{case.name}: {name} must be {got.shape}, got {expected.shape}")
        found[name] = max_error(got, expected) / (float(np.abs(expected).max()) or 1.0), FLOAT32_TOLERANCE
    return found
