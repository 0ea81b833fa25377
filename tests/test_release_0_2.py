"""What version 0.2 stored opens whole. The files in release_0_2/ are from it: never edit them.

Its export is run in core/test_export.py.
"""

import chex
import jax
import numpy as np
import pytest
from flax import nnx, serialization

from tests.release_0_2 import stored as released

STORED = serialization.msgpack_restore(released.PATH.read_bytes())


def by_path(tree):
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize("name", STORED["caches"])
def test_its_cache_opens_whole_goes_on_and_can_be_stored_again(name):
    stored, target = STORED["caches"][name], jax.eval_shape(released.caches)[name]
    assert serialization.msgpack_restore(stored["bytes"])["version"] == 1
    cache = serialization.from_bytes(target, stored["bytes"])
    # Orbax stored a cache as a pytree under these paths.
    chex.assert_trees_all_equal(by_path(cache), stored["leaves"], strict=True)
    out = jax.jit(released.attend, static_argnums=0)(name, cache)
    np.testing.assert_allclose(out, stored["out"], atol=2**-7 if name == "sink" else 1e-5)
    chex.assert_trees_all_equal(serialization.from_bytes(target, serialization.to_bytes(cache)), cache)


@pytest.mark.parametrize("name", STORED["layers"])
@pytest.mark.parametrize("adapters_from", ["state", "lora"])
def test_its_layer_opens_whole_with_its_adapters(name, adapters_from):
    stored = STORED["layers"][name]
    if adapters_from == "state":
        layer = released.layer(name)
        nnx.update(layer, stored["state"])
    else:
        layer = released.layer(name, adapters={})
        nnx.update(layer, {key: value for key, value in stored["state"].items() if key != "lora"})
        for adapter, entries in stored["lora"].items():
            layer.load_lora(entries, "attn_", name=adapter)
    layer.use_lora(released.IN_USE)
    held = by_path(nnx.to_pure_dict(nnx.state(layer)))
    for path, value in by_path(stored["state"]).items():
        np.testing.assert_array_equal(held[path], value, path, strict=True)
    np.testing.assert_allclose(
        nnx.jit(released.run)(layer), stored["out"], atol=1e-5 * abs(stored["out"]).max()
    )
