"""Whole models on eight devices give one device's results, with their weights and caches split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rtcwm_jax as rj
from tests.helpers.toy_models import CHANNELS, TEXT_FEATURES, assert_same, normal, toy_h3, toy_wan

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SIZE = (2, 6)  # A frame has three rows, which no even number of devices divides.
TEXT, NOISE = normal(0, 2, 4, TEXT_FEATURES), normal(1, 2, 1, 2, CHANNELS, 5, *SIZE)
CONDITIONS = {"picture": normal(2, 2, CHANNELS, 1, 2, 2), "audio": None, "text_rows": np.array([4, 2])}
PROXY = normal(3, 2, CHANNELS, 5, 2, 2)


def mesh_of(shape, types):
    return jax.make_mesh(shape, ("data", "rows", "heads"), (types,) * 3, devices=jax.devices("cpu"))


def adapted(make, sizes, targets=r"blocks.0.(self_attn.[qo]|attn.*)", **options):
    """By default, it adapts one linear that is split by its outputs and one that is split by its inputs."""
    model = make({"blocks": 1} | sizes, **options)
    model.add_lora(rank=2, targets=targets, rngs=nnx.Rngs(0))
    for _, variable in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        variable.set_value(normal(4, *variable.shape) / 8)
    return model


@jax.jit
@jax.grad
def gradients(model, latents):
    sigma = np.linspace(0.1, 1, 10, dtype=np.float32).reshape(2, 5)
    if isinstance(model, rj.models.Wan):
        return jnp.square(model(latents, sigma, TEXT, rj.masks.block_causal(3, [2, 3]))).sum()
    return jnp.square(model(latents, sigma, TEXT, proxy=PROXY, **CONDITIONS)).sum()


def results(model):
    is_wan = isinstance(model, rj.models.Wan)
    stream = model.start(TEXT, SIZE, **{"window": 8, "sink": 1} if is_wan else CONDITIONS)
    for noise in NOISE:
        chunk, stream = model.generate(stream, noise, *[PROXY] * (not is_wan), sigmas=[1])
        stream = stream if is_wan else model.new_prompt(stream, -TEXT, text_rows=CONDITIONS["text_rows"])
    return (chunk, nnx.state(gradients(model, NOISE[0, 0]), nnx.Param)), stream


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "sizes", "shape", "types"),
    [
        pytest.param(toy_wan, {"heads": 12, "features": 96}, (1, 1, 8), EXPLICIT, id="wan-12-heads"),
        pytest.param(toy_h3, {"heads": 4, "refiner_blocks": 0}, (2, 2, 2), AUTO, id="h3-every-split"),
    ],
)
def test_training_and_streaming_give_one_device_s_results(make, sizes, shape, types):
    wanted, mesh = results(adapted(make, sizes))[0], mesh_of(shape, types)
    with jax.set_mesh(mesh):
        model = adapted(make, sizes, sharding=NamedSharding(mesh, P("data", "rows", "heads")), remat=True)
        model.shard_weights(NamedSharding(mesh, P("data", "heads")))
        got, stream = results(model)
    assert_same(got, wanted)
    keys = jax.tree.leaves(stream.caches)[0]
    assert keys.sharding.shard_shape(keys.shape)[::2] == ((2, 12) if make is toy_wan else (1, 1))


def test_kernels_and_adapters_are_split_as_in_megatron_and_the_rest_is_replicated():
    sharding = NamedSharding(mesh_of((2, 1, 4), EXPLICIT), P("data", "heads"))
    wan, h3 = adapted(toy_wan, {"heads": 3}, ".*ffn.0"), toy_h3({"heads": 4, "blocks": 1})
    h3 = nnx.eval_shape(lambda: rj.models.H3(h3.config, rngs=nnx.Rngs(0)))
    for model in (wan, h3):
        model.shard_weights(sharding)

    def shard(variable):
        return variable.get_value().sharding.shard_shape(variable.shape)

    block = wan.blocks[0]
    assert [shard(x.kernel) for x in (block.self_attn.q, block.cross_attn.out)] == [(12, 3, 2), (3, 2, 12)]
    assert [shard(x.kernel) for x in (block.ffn.fc1, block.ffn.fc2)] == [(12, 10), (10, 12)]
    assert shard(block.ffn.lora["default"]["fc1"].up) == (2, 10) and shard(block.modulation) == (6, 24)
    block = h3.blocks[0]
    assert [shard(x.kernel) for x in (block.attn.qkv, block.mlp.fc1)] == [(12, 3, 1, 16), (12, 2, 10)]
    with pytest.raises(ValueError, match="Build it with sharding="):
        wan.start(TEXT, SIZE)
