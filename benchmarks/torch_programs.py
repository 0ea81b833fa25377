"""torch functions as programs for the harness, reading JAX's arrays in place, and the cuDNN peers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, Bool, Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Contender, Program
from benchmarks.jax_programs import oracle_check
from benchmarks.records import Record
from rtcwm_jax.demo.oracle import full_visibility

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
_SDPA_BACKEND = SDPBackend.CUDNN_ATTENTION if ON_GPU else SDPBackend.MATH


def to_torch(array: Array) -> Tensor:
    return torch.from_dlpack(array.block_until_ready())


def to_jax(tensor: Tensor) -> Array:
    # Going through one axis also gives the axes of size 1 the strides that JAX expects.
    packed = tensor.detach().contiguous().view(-1).view(tensor.shape)
    _synchronize()
    return jnp.from_dlpack(packed)


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


class TorchProgram(Program):
    """`function(*inputs)`, and with `cotangents` the gradients of all inputs too.

    `function` returns a tensor or a list of them. `arrange` turns outputs and gradients into what the check
    expects, untimed. Inputs that require a gradient make a forward share its compiled code with the backward.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor] = (),
        arrange: Callable[[list[Tensor]], list[Tensor]] = list,
    ) -> None:
        def call() -> list[Tensor]:
            result = function(*inputs)
            outputs = [result] if isinstance(result, Tensor) else result
            gradients = torch.autograd.grad(outputs, inputs, cotangents) if cotangents else ()
            _synchronize()
            return [*outputs, *gradients]

        super().__init__(call)
        self._arrange = arrange

    def prepare(self) -> None:
        self.call()

    def values(self) -> Sequence[Array]:
        return [to_jax(tensor) for tensor in self._arrange([result.detach() for result in self.call()])]

    def facts(self) -> Record:
        if not ON_GPU:
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        returned = sum(result.nbytes for result in self.call())
        return {"temporary_bytes": max(0, torch.cuda.max_memory_allocated() - before - returned)}


def trainable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def cudnn(
    q: Float[Tensor, "batch q_rows heads dim"],
    k: Float[Tensor, "batch kv_rows kv_heads dim"],
    v: Float[Tensor, "batch kv_rows kv_heads dim"],
    mask: Bool[Tensor, "batch 1 q_rows kv_rows"] | None = None,
) -> Float[Tensor, "batch q_rows heads dim"]:
    """cuDNN's attention and no other; on a CPU, torch's plain one stands in."""
    with sdpa_kernel(_SDPA_BACKEND):
        out = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, enable_gqa=q.shape[2] != k.shape[2]
        )
    return out.transpose(1, 2)


class PrefixCalls:
    """Attention over runs as unmasked cuDNN calls: each query run sees a prefix of one of the key `orders`.

    Runs that see the same keys share a call. The gradient of a slice is as large as what it was cut from, so
    runs come from one `split`, and each prefix is cut from the next longer one.
    """

    def __init__(
        self, lengths: Sequence[int], allows: Bool[np.ndarray, "runs runs"], orders: Sequence[Sequence[int]]
    ) -> None:
        self._lengths = list(lengths)
        waiting: dict[frozenset[int], list[int]] = {}
        for run, seen in enumerate(allows):
            waiting.setdefault(frozenset(np.flatnonzero(seen).tolist()), []).append(run)
        # For each order: its key runs, then its calls as (key rows, query runs), longest first.
        self._plan: list[tuple[list[int], list[tuple[int, list[int]]]]] = []
        for order in orders:
            prefixes = [list(order[:count]) for count in range(len(order), 0, -1)]
            used = [prefix for prefix in prefixes if frozenset(prefix) in waiting]
            calls = [(sum(lengths[run] for run in prefix), waiting.pop(frozenset(prefix))) for prefix in used]
            if used:
                self._plan.append((used[0], calls))
        if waiting:
            raise ValueError(
                f"orders must hold each run's keys as a prefix; none does for {[*waiting.values()]}"
            )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q_runs, k_runs, v_runs = (tensor.split(self._lengths, dim=1) for tensor in (q, k, v))
        outputs: dict[int, Tensor] = {}
        for order, calls in self._plan:
            in_place = order == list(range(len(self._lengths)))
            keys, values = (k, v) if in_place else (_join(k_runs, order), _join(v_runs, order))
            for key_rows, runs in calls:
                if key_rows < keys.shape[1]:
                    keys, values = keys[:, :key_rows], values[:, :key_rows]
                out = cudnn(_join(q_runs, runs), keys, values)
                pieces = out.split([self._lengths[run] for run in runs], dim=1) if len(runs) > 1 else [out]
                outputs.update(zip(runs, pieces, strict=True))
        return torch.cat([outputs[run] for run in range(len(self._lengths))], dim=1)


def _join(pieces: Sequence[Tensor], runs: list[int]) -> Tensor:
    return torch.cat([pieces[run] for run in runs], dim=1) if len(runs) > 1 else pieces[runs[0]]


def per_sample(
    attends: Sequence[Callable[..., Tensor]], rows: Sequence[int], arrays: Sequence[Array]
) -> tuple[Program, Program]:
    """The forward and the training program of one function a sample, each on its own unpadded rows."""
    q, k, v, dout = (
        [sample[:count][None] for sample, count in zip(to_torch(array), rows, strict=True)]
        for array in arrays
    )
    batch, capacity = arrays[0].shape[:2]

    def attend(*inputs: Tensor) -> list[Tensor]:
        return [attends[sample](*inputs[sample::batch]) for sample in range(batch)]

    def stack(results: list[Tensor]) -> list[Tensor]:
        padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, capacity - x.shape[1])) for x in results]
        return [torch.cat(padded[start : start + batch]) for start in range(0, len(padded), batch)]

    inputs = trainable(q + k + v)
    return TorchProgram(attend, inputs, arrange=stack), TorchProgram(attend, inputs, dout, stack)


def unmasked_cudnn(name: str, arrays: Sequence[Array]) -> list[Contender]:
    """The forward and the training yardstick on (q, k, v, dout), with every pair allowed."""
    rows = arrays[0].shape[1]
    check = oracle_check(*arrays, visibility=full_visibility(rows, rows))
    return [Contender(name, "yardstick", program, check) for program in per_sample([cudnn], [rows], arrays)]
