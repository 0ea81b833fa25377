"""What each model carries from one chunk to the next."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels.operands import Keys
from rtcwm_jax import export_names
from rtcwm_jax.models.inputs import Latents, Text, grid_of
from rtcwm_jax.streaming.base import Cache
from rtcwm_jax.streaming.kv_cache import KVCache
from rtcwm_jax.streaming.rolling_cache import RollingCache
from rtcwm_jax.streaming.timeline import TimelineRow

Kept = tuple[tuple[Keys, Keys], ...]  # These are each block's keys and values.
AnyCache = TypeVar("AnyCache", KVCache, RollingCache)


def with_shared_counts(caches: Sequence[AnyCache]) -> list[AnyCache]:
    """Gives all caches the first one's counts, which equal theirs, so XLA builds tables and angles once."""
    return [jax.tree.map(lambda own, first: own if own.ndim > 1 else first, x, caches[0]) for x in caches]


def check_stream(stream: Any, kind: type["Stream"], blocks: int) -> None:
    if not isinstance(stream, kind):
        raise TypeError(f"stream must be the {kind.__name__} from start, got {type(stream).__name__}")
    if stream.caches and len(stream.caches) != blocks:
        raise ValueError(f"stream is of a model with {len(stream.caches)} blocks, and this one has {blocks}")
    if any(map(_is_deleted, jax.tree.leaves(stream))):
        raise ValueError(
            "this stream was consumed by an earlier call; go on with the stream that it returned, or keep a "
            "copy with jax.tree.map(jnp.copy, stream)"
        )


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def check_kept(kept: Any, blocks: int, chunk: Latents) -> None:
    if not (isinstance(kept, tuple | list) and len(kept) == blocks):
        raise ValueError(f"kept must be what denoise returned: a (k, v) for each of the {blocks} blocks")
    rows = chunk.shape[2] * math.prod(grid_of(chunk.shape))
    for n, pair in enumerate(kept):
        shapes = [np.shape(x) for x in jax.tree.leaves(pair)]
        if [shape[1:2] for shape in shapes] != [(rows,)] * 2:
            raise ValueError(
                f"what blocks[{n}] kept must be the (k, v) of the chunk's {rows} rows, which its "
                f"context.attend returns, got the shapes {shapes}"
            )


class Stream(Cache):
    """A pytree that is stored in the caches' format. Its fields' names are part of that format."""

    caches: tuple[Any, ...]

    @property
    def _LEAF_NAMES(self) -> tuple[str, ...]:  # type: ignore[override]
        parts = jax.tree.leaves_with_path(self, is_leaf=lambda x: isinstance(x, KVCache | RollingCache))
        return tuple(
            jax.tree_util.keystr(path, simple=True, separator=".") + suffix
            for path, part in parts
            for suffix in ([f".{name}" for name in part._LEAF_NAMES] if isinstance(part, Cache) else [""])
        )

    def _timeline(self) -> list[TimelineRow]:
        return self.caches[0]._timeline()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WanStream(Stream):
    """A frozen pytree whose shapes never change. Make one with `Wan.start`.

    Attributes:
        caches: each block's `RollingCache`.
        text: the prompt, padded. Each call reads it anew, so that it follows the weights and the adapters.
        latents: the last `window` frames, newest last, which a new prompt runs again.
    """

    caches: tuple[RollingCache, ...]
    text: Text
    latents: Latents

    @property
    def frames(self) -> Int32[Array, " batch"]:
        """The frames that each sample has so far."""
        return self.caches[0].frames

    def _sizes(self) -> dict[str, int | str]:
        return self.caches[0]._sizes()

    def __repr__(self) -> str:
        return f"WanStream({len(self.caches)} x {self.caches[0]})"


class H3Conditions(NamedTuple):
    """What H3's static rows are made of. No weight has touched them, so they follow a new adapter."""

    text: Text
    text_tags: Int32[Array, "batch rows"]
    text_rows: Int32[Array, " batch"] | None
    picture: Latents | None
    audio: Float32[Array, "batch rows channels"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class H3Stream(Stream):
    """A frozen pytree whose shapes never change once the proxy's size is known. Make one with `H3.start`.

    Attributes:
        caches: each block's `KVCache`, or none before the proxy's size is known.
        conditions: the prompt and the audio.
        proxy: a ring buffer of the window's proxy frames.
        proxy_chunks: how many chunks of them have been pushed.
        size: the latents' (height, width).
        quantize: whether the caches are in 8 bits.
    """

    caches: tuple[KVCache, ...]
    conditions: H3Conditions
    proxy: Latents | None
    proxy_chunks: Int32[Array, ""]
    size: tuple[int, int] = dataclasses.field(metadata={"static": True})
    quantize: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def chunk(self) -> Any:
        """The chunks so far, which is the number of the next one."""
        return self.caches[0].chunk if self.caches else 0

    def _sizes(self) -> dict[str, int | str]:
        proxy_size = "left out of start" if self.proxy is None else str(self.proxy.shape[3:])
        return {"height": self.size[0], "width": self.size[1], "proxy_size": proxy_size}

    def __repr__(self) -> str:
        return f"H3Stream({len(self.caches)} x {self.caches[0]})" if self.caches else "H3Stream(no chunk yet)"


export_names.register_later(
    {
        H3Conditions: "H3Conditions text text_tags text_rows picture audio",
        H3Stream: "H3Stream caches conditions proxy proxy_chunks size quantize",
        WanStream: "WanStream caches text latents",
    }
)
