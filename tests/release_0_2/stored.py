"""The caches and layers that stored.msgpack holds, and the calls whose results it holds beside them.

Version 0.2 wrote that file with jax 0.10.2 and flax 0.12.8, by running this one.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

import rtcwm_jax as rj

PATH = Path(__file__).with_name("stored.msgpack")
H3 = rj.Geometry(frame_rows=1, span_chunks=2, positions="h3")
ADAPTERS = {"student": {"rank": 2, "alpha": 3}, "critic": {"rank": 1}}
IN_USE = {"student": 0.5, "critic": 2.0}


def waves(seed, *shape):
    return np.sin(seed + np.arange(np.prod(shape), dtype=np.float32) * 1.7).reshape(shape)


def caches():
    k, v = waves(0, 2, 20, 1, 4), waves(1, 2, 20, 1, 2)
    with_sink = rj.RollingCache.create(2, 1, 4, jnp.bfloat16, frame_rows=5, window=3, sink=1, value_dim=2)
    k16, v16 = k.astype(jnp.bfloat16), v.astype(jnp.bfloat16)
    plain = rj.RollingCache.create(2, 1, 4, jnp.float32, frame_rows=1, window=7, value_dim=2)
    proxied = rj.KVCache.create(k, v, proxy_chunk_rows=5, static_rows=[20, 3], geometry=H3)
    unnamed = rj.KVCache.create(k, v, proxy_chunk_rows=0, geometry=rj.Geometry(frame_rows=1))
    return {
        "sink": with_sink.push(k16, v16).reset(np.array([False, True])).push(-k16[:, :5], v16[:, :5]),
        "no sink": plain.push(k, v),
        "proxy": proxied.push_proxy(-k, v).push_video(k[:, 5:], -v[:, 5:]),
        "no proxy": unnamed.push_video(-k, v),
    }


def attend(name, cache):
    dtype = jnp.bfloat16 if name == "sink" else jnp.float32
    q, k, v = (waves(seed, 2, 5, 1, dim).astype(dtype) for seed, dim in ((2, 4), (3, 4), (4, 2)))
    return cache.attend(q, k, v, backend="xla").astype(jnp.float32)


def layer(name, adapters=ADAPTERS):
    options = {"backend": "xla", "rngs": nnx.Rngs(0)}
    made = rj.nn.WanAttention(16, 2, **options) if name == "wan" else rj.nn.SpanAttention(16, 2, 8, **options)
    for adapter, sizes in adapters.items():
        made.add_lora(adapter, **sizes, rngs=nnx.Rngs(1))
    return made


def run(layer):
    with jax.default_matmul_precision("highest"):
        return layer(waves(5, 1, 12, 16), None, rj.nn.frame_positions(3, (2, 2)))


def _trained(name):
    made = layer(name)
    state = nnx.state(made, nnx.Param)
    nnx.update(made, jax.tree.map(lambda x: x + waves(x.size, *x.shape) / 4, state))
    made.use_lora(IN_USE)
    return {
        "state": nnx.to_pure_dict(nnx.state(made)),
        "lora": {adapter: made.lora_state_dict("attn_", name=adapter) for adapter in ADAPTERS},
        "out": run(made),
    }


if __name__ == "__main__":
    stored_caches = {
        name: {
            "bytes": serialization.to_bytes(cache),
            "leaves": {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(cache)},
            "out": attend(name, cache),
        }
        for name, cache in caches().items()
    }
    layers = {name: _trained(name) for name in ("span", "wan")}
    PATH.write_bytes(serialization.msgpack_serialize({"caches": stored_caches, "layers": layers}))
