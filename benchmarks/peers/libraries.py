"""Puts other attention kernels behind one interface, so that a case is written once for all of them."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import util
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from benchmarks.harness import Program
from benchmarks.jax_programs import JaxProgram, pullback_program


@dataclass(frozen=True)
class Library:
    """A library's functions take its own arrays, of [batch, rows, heads, dim].

    `attend(q, k, v, causal=False)` also takes `left=` if the library `has_window`.
    `documents(q, k, v, bounds, longest)` is causal varlen attention on one packed sample.
    """

    kernel: str
    build: str
    attend: Callable[..., Any]
    in_torch: bool = True
    has_backward: bool = True
    has_window: bool = False
    documents: Callable[..., Any] | None = None

    def name(self, method: str = "") -> str:
        return f"{self.kernel}{method} ({self.build})"

    def adopt(self, array: Array) -> Any:
        return _torch_programs().to_torch(array) if self.in_torch else array

    def split(self, x: Any, lengths: Sequence[int]) -> Sequence[Any]:
        return x.split(list(lengths), dim=1) if self.in_torch else jax.lax.split(x, lengths, axis=1)

    def join(self, pieces: Sequence[Any]) -> Any:
        if len(pieces) == 1:
            return pieces[0]
        return (
            _torch_programs().torch.cat(list(pieces), dim=1) if self.in_torch else jnp.concatenate(pieces, 1)
        )

    def program(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Array],
        cotangents: Sequence[Array] = (),
        arrange: Callable[[Sequence[Array]], list[Array]] = list,
    ) -> Program:
        """Returns a program of `function(*inputs)`, and with `cotangents` of all inputs' gradients too."""
        if self.in_torch:
            programs = _torch_programs()
            inputs, cotangents = ([self.adopt(x) for x in arrays] for arrays in (inputs, cotangents))
            inputs = programs.trainable(inputs) if cotangents else inputs
            return programs.TorchProgram(function, inputs, cotangents, after=arrange)

        def step(inputs: list[Array], cotangents: list[Array]) -> list[Array]:
            if not cotangents:
                return function(*inputs)
            outputs, pullback = jax.vjp(lambda *inputs: jax.tree.leaves(function(*inputs)), *inputs)
            return [*outputs, *pullback(cotangents)]

        return JaxProgram(step, list(inputs), list(cotangents), arrange=arrange)

    def backward_alone(self, attend: Callable[..., Any], arrays: Sequence[Array]) -> Program:
        """Returns the backward of `attend(q, k, v)`, after one forward. Its values start with the output."""
        if not self.in_torch:
            return pullback_program(attend, *arrays)
        programs = _torch_programs()
        inputs, dout = programs.trainable([self.adopt(x) for x in arrays[:3]]), self.adopt(arrays[3])
        out = attend(*inputs)
        gradients = functools.partial(programs.torch.autograd.grad, out, inputs, dout, retain_graph=True)
        return programs.TorchProgram(gradients, [], arrange=lambda results: [out, *results])

    def both_passes(self, attend: Callable[..., Any], arrays: Sequence[Array]) -> list[Program | None]:
        """Returns the forward of `attend(q, k, v)`, and its training program if `arrays` has a cotangent."""
        trains = self.has_backward and len(arrays) > 3
        return [
            self.program(attend, arrays[:3]),
            self.program(attend, arrays[:3], arrays[3:]) if trains else None,
        ]


def _torch_programs() -> ModuleType:
    return importlib.import_module("benchmarks.peers.torch_programs")


def cudnn() -> Library:
    return Library("cuDNN", "torch", _torch_programs().cudnn)


def flash2() -> Library:
    return Library("FA2", "torch", _torch_programs().flash2)


def flash3(peers: bool, *, shared_kv_heads: bool = False) -> list[Library]:
    """Returns the official FlashAttention-3 if it is installed, else the third-party builds that are.

    They are imported at their first call, so a broken one fails as a contender and stops no case.
    """
    if not _runs_flash3():
        return []
    if peers and util.find_spec("flash_attn_interface"):
        found = [_in_torch("flash_attn_interface", "official", has_backward=True, has_window=True)]
    else:
        found = [_IN_JAX] if util.find_spec("flash_attn3_jax") else []
        if peers and util.find_spec("fa3_fwd_interface"):
            found.insert(0, _in_torch("fa3_fwd_interface", "third-party torch build", has_backward=False))
    if shared_kv_heads and found and found[0].in_torch:
        packed = functools.partial(found[0].attend, pack_gqa=True)
        found.append(
            replace(found[0], build=f"{found[0].build}, pack_gqa", attend=packed, has_backward=False)
        )
    return found


def _runs_flash3() -> bool:
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def fastest_known(peers: bool) -> list[Library]:
    """Returns FlashAttention-3, and cuDNN only if that leaves a pass without a peer."""
    found = flash3(peers)
    return found if not peers or any(each.has_backward for each in found) else [*found, cudnn()]


_SPLITS = (0, 2, 3, 4, 5, 7)


def _splits_may_pay(q_shape: Sequence[int], kv_rows: int) -> bool:
    """FA3 uses split-KV by itself only if its query tiles fill under 80% of an H100's 132 SMs.

    With a few times as many tiles, its last wave leaves much of the card idle, which splitting cures too.
    """
    batch, rows, heads, _ = q_shape
    return 0.8 * 132 <= batch * heads * -(-rows // 128) < 8 * 132 and rows >= 128 and kv_rows >= 2048


def _in_torch(module: str, build: str, **abilities: bool) -> Library:
    interface = functools.cache(lambda: importlib.import_module(module))

    # num_splits=0 and pack_gqa=None leave both choices to its heuristics; by default it never splits.
    def attend(
        q: Any, k: Any, v: Any, causal: bool = False, left: int = -1, pack_gqa: bool | None = None
    ) -> Any:
        def call(splits: int) -> Any:
            window = (left, -1 if left < 0 else 0)
            return interface().flash_attn_func(
                q, k, v, causal=causal, window_size=window, num_splits=splits, pack_gqa=pack_gqa
            )

        if causal or not _splits_may_pay(q.shape, k.shape[1]):
            return call(0)
        return call(_torch_programs().fastest_choice(call, _SPLITS, (q.shape, k.shape, pack_gqa)))

    def documents(q: Any, k: Any, v: Any, bounds: Any, longest: int) -> Any:
        rows = (x.squeeze(0) for x in (q, k, v))
        return interface().flash_attn_varlen_func(*rows, bounds, bounds, longest, longest, causal=True)[None]

    return Library("FA3", build, attend, documents=documents, **abilities)


def overruns(q_rows: int) -> bool:
    """Tells whether the JAX build's unmasked backward would overrun its scratch, and give a wrong dq.

    It allocates whole tiles of 128 queries, and at head dim 128 its kernel fills whole tiles of 80.
    """
    return -q_rows % 80 > -q_rows % 128


def _hlo() -> ModuleType:
    """Returns the layer below the build's `custom_partitioning`, which one device does not need."""
    return importlib.import_module("flash_attn3_jax.flash_hlo")


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _flash3_jax(q: Array, k: Array, v: Array, causal: bool, window: tuple[int, int]) -> Array:
    return _forward(q, k, v, causal, window)[0]


def _forward(q: Array, k: Array, v: Array, causal: bool, window: tuple[int, int]) -> tuple[Array, tuple]:
    out, lse = _hlo()._flash_mha_fwd_hlo(q, k, v, q.shape[-1] ** -0.5, causal, window)
    return out, (q, k, v, out, lse)


def _backward(causal: bool, window: tuple[int, int], residuals: tuple, dout: Array) -> tuple[Array, ...]:
    q, k, v, out, lse = residuals
    rows = q.shape[1]
    if not causal and overruns(rows):
        dout, q, out = (jnp.pad(x, ((0, 0), (0, -rows % 80), (0, 0), (0, 0))) for x in (dout, q, out))
        lse = jnp.pad(lse, ((0, 0), (0, 0), (0, -rows % 80)))
    dq, dk, dv = _hlo()._flash_mha_bwd_hlo(dout, q, k, v, out, lse, q.shape[-1] ** -0.5, causal, window)
    return dq[:, :rows], dk, dv


_flash3_jax.defvjp(_forward, _backward)


def _attend_in_jax(q: Array, k: Array, v: Array, causal: bool = False, left: int = -1) -> Array:
    return _flash3_jax(q, k, v, causal, (left, -1 if left < 0 else 0))


def _documents_in_jax(q: Array, k: Array, v: Array, bounds: Array, longest: int) -> Array:
    varlen = importlib.import_module("flash_attn3_jax").flash_mha_varlen
    return varlen(q[0], k[0], v[0], bounds, max_seqlen_q=longest, max_seqlen_k=longest, is_causal=True)[None]


_IN_JAX = Library(
    "FA3",
    "third-party JAX build",
    _attend_in_jax,
    in_torch=False,
    has_window=True,
    documents=_documents_in_jax,
)
