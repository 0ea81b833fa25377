"""What the models share: their options, running their blocks, and compiling their calls for a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from pallas_kernels.private_jax import at_top_level
from rtcwm_jax import checks
from rtcwm_jax.models.parts import Rows
from rtcwm_jax.models.weight_sharding import shard_weights
from rtcwm_jax.nn.torch_module import TorchModule
from rtcwm_jax.sharding.auto_axes import sharded_by_rows, with_auto_axes
from rtcwm_jax.sharding.find_split import check_form

# cuBLAS adds biases and applies GELU inside its matmuls, and XLA's Triton matmuls leave both to other
# kernels. Only the outermost `jit` takes options.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

Remat = bool | Callable[..., bool]


def check_sizes(config: Any) -> None:
    """Raises unless each field of a config that is declared as an integer is a positive one."""
    for field in dataclasses.fields(config):
        if field.type is int:
            lowest = field.metadata.get("lowest", 1)
            size = checks.static_int(field.name, getattr(config, field.name), lowest)
            object.__setattr__(config, field.name, size)
    if config.freq_dim % 2:
        raise ValueError(f"freq_dim must be even, got {config.freq_dim}")


def compiled(
    *static: str, consumes: bool = False, placed: bool = True
) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a model's method for the model's mesh. Its keyword arguments are the `static` ones.

    With `consumes`, its first argument is donated, even the leaves that it only replaces. Unless `placed`,
    its results are not activations or caches, and are replicated.
    """

    def decorate(method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def run(model: "VideoModel", *arguments: Any, **options: Any) -> Any:
            with checks.usual_modes():
                function = functools.partial(method, **options)
                return with_auto_axes(function, model.sharding, (model, *arguments), placed)

        jit = functools.partial(
            jax.jit, run, static_argnames=static, donate_argnums=(1,) * consumes, keep_unused=consumes
        )
        nested, outermost = jit(), jit(compiler_options=COMPILER_OPTIONS)

        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            return (outermost if at_top_level() else nested)(*arguments, **options)

        return call

    return decorate


def _run_block(name: str, context: Any, sharding: NamedSharding | None, block: Any, x: Rows) -> Any:
    state = jax.tree.leaves(block)
    result = block(sharded_by_rows(x, sharding), context)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{name} must return (x, kept), got {type(result).__name__}")
    if list(map(id, jax.tree.leaves(block))) != list(map(id, state)):
        raise ValueError(
            f"{name} changed its own state, as a dropout with its own rngs does, and a model's calls keep no "
            "such change: pass random keys and other state in extra="
        )
    return result


class VideoModel(TorchModule):
    """A diffusion transformer over video latents."""

    blocks: nnx.List

    def __init__(self, dtype: DTypeLike, sharding: NamedSharding | None, remat: Remat) -> None:
        super().__init__()
        if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
            raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
        if sharding is not None:
            check_form(sharding)
        if not isinstance(remat, bool) and not callable(remat):
            raise TypeError(f"remat must be a bool or one of jax.checkpoint_policies, got {remat!r}")
        self.dtype, self.sharding, self.remat = jnp.dtype(dtype), sharding, remat

    def shard_weights(self, sharding: NamedSharding) -> None:
        """Splits the weights and the adapters over a mesh. It also takes a model from `nnx.eval_shape`.

        Args:
            sharding: `NamedSharding(mesh, P(fsdp_axes, tensor_axes))`. The first axes split each linear
                along the residual stream, and the second along the heads or the MLP's hidden features.
        """
        shard_weights(self, sharding)
        self._place_adapters()

    def _through_blocks(self, x: Rows, contexts: Iterable[Any]) -> tuple[Rows, tuple[Any, ...]]:
        """Runs each block with its context. Returns the last one's output, and what each one kept."""
        kept = []
        for n, (block, context) in enumerate(zip(self.blocks, contexts, strict=True)):
            run = functools.partial(_run_block, f"blocks[{n}]", context, self.sharding)
            policy = self.remat if callable(self.remat) else None
            x, own = (jax.checkpoint(run, policy=policy) if self.remat else run)(block, x)
            kept.append(own)
        return sharded_by_rows(x, self.sharding), tuple(kept)


def parts_of(module: nnx.Module, kind: type) -> list[Any]:
    """Returns the modules of this kind, wherever wrappers have put them."""
    return [part for _, part in nnx.iter_modules(module) if isinstance(part, kind)]
