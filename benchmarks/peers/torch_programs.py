"""Makes programs from torch functions, which read JAX's arrays in place, and wraps torch's own attention."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array, Bool, Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Program

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
_MAY_TUNE = ContextVar("may_tune", default=False)
_CHOSEN: dict[Hashable, Any] = {}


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
    """Runs `function(*inputs)`, and with `cotangents` takes the gradients of all inputs too.

    `function` returns a tensor or a list of them. `arrange`, in torch, and `after`, in JAX, turn outputs
    and gradients into what the check expects, untimed. Inputs that require a gradient make a forward share
    its compiled code with the backward.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor] = (),
        arrange: Callable[[list[Tensor]], list[Tensor]] = list,
        after: Callable[[Sequence[Array]], list[Array]] = list,
    ) -> None:
        def call() -> list[Tensor]:
            result = function(*inputs)
            outputs = [result] if isinstance(result, Tensor) else result
            gradients = torch.autograd.grad(outputs, inputs, cotangents) if cotangents else ()
            return [*outputs, *gradients]

        super().__init__(call)
        self._arrange, self._after = arrange, after

    def prepare(self) -> None:
        super().prepare()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            returned = sum(result.nbytes for result in self.call() if isinstance(result, Tensor))
            self.facts["temporary_bytes"] = max(0, torch.cuda.max_memory_allocated() - before - returned)
            _synchronize()
            torch.cuda.empty_cache()

    def wait(self, result: Any) -> None:
        _synchronize()

    def values(self) -> Sequence[Array]:
        """This is the first call with the machine to itself, so `fastest_choice` autotunes here."""
        token = _MAY_TUNE.set(True)
        try:
            results = self.call()
        finally:
            _MAY_TUNE.reset(token)
        return self._after([to_jax(tensor) for tensor in self._arrange(results)])


def fastest_choice(call: Callable[[Any], Any], choices: Sequence[Any], shape: Hashable) -> Any:
    """Returns the first choice, unless `call` is clearly faster with another at this shape."""
    if shape not in _CHOSEN and _MAY_TUNE.get():
        rounds = [[_device_time(partial(call, choice)) for choice in choices] for _ in range(2)]
        times = [min(pair) for pair in zip(*rounds, strict=True)]
        _CHOSEN[shape] = choices[times.index(min(times)) if min(times) < 0.97 * times[0] else 0]
    return _CHOSEN.get(shape, choices[0])


def _device_time(call: Callable[[], Any]) -> float:
    call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(3_000_000)  # Cycles, in which the host queues the calls.
    start.record()
    for _ in range(3):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def trainable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _sdpa(
    backend: SDPBackend,
    q: Float[Tensor, "batch q_rows heads dim"],
    k: Float[Tensor, "batch kv_rows kv_heads dim"],
    v: Float[Tensor, "batch kv_rows kv_heads dim"],
    mask: Bool[Tensor, "batch 1 q_rows kv_rows"] | None = None,
    causal: bool = False,
) -> Float[Tensor, "batch q_rows heads dim"]:
    """Holds torch's attention to one backend. On a CPU, the plain one stands in."""
    with sdpa_kernel(backend if ON_GPU else SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            mask,
            is_causal=causal,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return out.transpose(1, 2)


cudnn = partial(_sdpa, SDPBackend.CUDNN_ATTENTION)
flash2 = partial(_sdpa, SDPBackend.FLASH_ATTENTION)
