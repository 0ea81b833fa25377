"""Adapters on both layers, against base weights to which NumPy has added them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import parity
import rtcwm_jax as rj
from rtcwm_jax.nn.lora import LoRAChoice
from tests.helpers import dense_models as dense
from tests.helpers.paths import ROOT
from tests.helpers.toy_models import CHANNELS, TEXT_FEATURES, toy_wan

FEATURES, PREFIX = 16, "lora_unet_blocks_1_attn_"
X = np.random.default_rng(0).standard_normal((1, 6, FEATURES), np.float32)
POSITIONS = np.arange(18, dtype=np.float32).reshape(1, 6, 3)
WEIGHTS = {"span": dense.H3(FEATURES, 2, 16).weights, "wan": dense.Wan(FEATURES, 2, (1, 1)).weights}
DOWN, UP = ".lora_down.weight", ".lora_up.weight"

both_layers = pytest.mark.parametrize("kind", WEIGHTS)


def new_layer(kind, weights=None):
    build = rj.nn.WanAttention if kind == "wan" else rj.nn.SpanAttention
    sizes = (FEATURES, 2) if kind == "wan" else (FEATURES, 2, 16)
    layer = nnx.eval_shape(lambda: build(*sizes, backend="xla", rngs=nnx.Rngs(0)))
    layer.load_torch(weights or WEIGHTS[kind])
    return layer


def adapter_file(kind, seed=0, rank=3, alpha=6.0):
    rng, tensors = np.random.default_rng(seed), {}
    for key, weight in WEIGHTS[kind].items():
        if weight.ndim == 2:
            name = PREFIX + key.removesuffix(".weight")
            tensors[name + DOWN] = rng.normal(0, 0.2, (rank, weight.shape[1])).astype(jnp.bfloat16)
            tensors[name + UP] = rng.normal(0, 0.2, (len(weight), rank)).astype(np.float32)
            tensors[name + ".alpha"] = np.array(alpha, jnp.bfloat16)
    return tensors


def merged_by_hand(kind, *scaled_files):
    weights = dict(WEIGHTS[kind])
    for scale, tensors in scaled_files:
        for key in weights:
            if (name := PREFIX + key.removesuffix(".weight")) + UP in tensors:
                weights[key] = weights[key] + scale * tensors[name + UP] @ np.float32(tensors[name + DOWN])
    return new_layer(kind, weights)


@nnx.jit
def output(layer):
    return layer(X, None, POSITIONS)


@both_layers
def test_a_file_gives_the_same_output_unmerged_and_merged(kind):
    layer, tensors = new_layer(kind), adapter_file(kind)
    before, wanted = jax.tree.structure(nnx.state(layer)), output(merged_by_hand(kind, (2, tensors)))
    layer.load_lora(
        tensors | {"lora_unet_blocks_10_attn_q.alpha": 1, "lora_unet_blocks_1_mlp_fc1": 1}, PREFIX
    )
    dense.assert_close(output(layer), wanted)
    layer.merge_lora()
    dense.assert_close(output(layer), wanted)
    assert jax.tree.structure(nnx.state(layer)) == before


def test_an_alpha_of_zero_or_none_is_the_rank_and_a_projection_may_be_left_out():
    tensors = {key: x for key, x in adapter_file("wan", alpha=0).items() if "_k." not in key}
    del tensors[PREFIX + "v.alpha"]
    layer = new_layer("wan")
    layer.load_lora(tensors, PREFIX)
    assert layer.lora_state_dict(PREFIX).keys() == {*tensors, PREFIX + "v.alpha"}
    layer.merge_lora(multiplier=0.5)
    dense.assert_close(output(layer), output(merged_by_hand("wan", (0.5, tensors))))


@pytest.mark.slow
@both_layers
def test_three_adapters_switch_with_one_compilation_each(kind):
    layer, files = (
        new_layer(kind),
        {name: adapter_file(kind, seed, seed + 1, 2) for seed, name in enumerate("abc")},
    )
    for name, tensors in files.items():
        layer.load_lora(tensors, PREFIX, name=name)
    scales = {"a": 2, "b": 1, "c": 2 / 3}
    run = nnx.jit(chex.assert_max_traces(lambda layer: layer(X, None, POSITIONS), n=5))
    for which in ("a", "b", "c", None, {"a": 0.5, "b": 0, "c": -1}) * 2:
        layer.use_lora(which)
        chosen = {which: 1} if isinstance(which, str) else which or {}
        wanted = merged_by_hand(kind, *((scales[name] * x, files[name]) for name, x in chosen.items()))
        dense.assert_close(run(layer), output(wanted))


@pytest.mark.parametrize("kind", ["span", pytest.param("wan", marks=pytest.mark.slow)])
def test_only_the_adapter_trains_and_is_written_back_under_the_original_s_names(kind, tmp_path):
    @nnx.jit
    def train(layer):
        adapter = nnx.DiffState(0, nnx.LoRAParam)
        loss, gradients = nnx.value_and_grad(lambda layer: jnp.square(output(layer)).mean(), argnums=adapter)(
            layer
        )
        nnx.update(layer, jax.tree.map(jnp.subtract, nnx.state(layer, nnx.LoRAParam), gradients))
        return loss

    layer = new_layer(kind)
    untouched = np.square(output(layer)).mean()
    layer.add_lora("student", rank=2, alpha=1, rngs=nnx.Rngs(0))
    frozen = jax.device_get(nnx.to_pure_dict(nnx.state(layer, nnx.Not(nnx.LoRAParam))))
    losses = [float(train(layer)) for _ in range(20)]
    assert losses[0] == pytest.approx(untouched) and losses[-1] < 0.95 * untouched
    chex.assert_trees_all_equal(nnx.to_pure_dict(nnx.state(layer, nnx.Not(nnx.LoRAParam))), frozen)

    safetensors.numpy.save_file(layer.lora_state_dict(PREFIX, name="student"), tmp_path / "a.safetensors")
    tensors = parity.load(tmp_path / "a.safetensors")
    chex.assert_trees_all_equal_shapes(dict(tensors), adapter_file(kind, rank=2))
    again = new_layer(kind)
    again.add_lora("student", rank=2, rngs=nnx.Rngs(1))
    again.load_lora(tensors, PREFIX, name="student")
    chex.assert_trees_all_equal(nnx.state(again), nnx.state(layer))
    dense.assert_close(np.square(output(merged_by_hand(kind, (0.5, tensors)))).mean(), train(layer))


def test_a_stack_of_layers_takes_and_merges_an_adapter_for_each():
    layers = jax.tree.map(lambda *x: np.stack(x), new_layer("span"), new_layer("span"))
    with pytest.raises(ValueError, match=r"a stack of \(2,\)"):
        layers.load_lora(adapter_file("span"), PREFIX)

    @nnx.jit
    def merged(layers):
        layers.add_lora(rank=2, alpha=4, rngs=nnx.Rngs(0))
        adapter = layers.lora["default"]["out"]
        adapter.up[...] += 1
        layers.merge_lora()
        return adapter.down[...]

    before, down = layers.out.kernel[...], np.asarray(merged(layers))
    change = np.asarray(layers.out.kernel[...] - before).reshape(2, 32, FEATURES)
    dense.assert_close(change, 2 * down @ np.ones((2, FEATURES)))


def with_adapters(which, names=("student", "critic")):
    layer = new_layer("wan")
    for name in names:
        layer.load_lora(adapter_file("wan", len(name)), PREFIX, name=name)
    layer.use_lora(which)
    return layer


@pytest.mark.parametrize(
    ("which", "given", "scale"),
    [({"student": 0.5}, None, 0.5), ({"student": 0}, None, 0), (None, None, 1), ({"student": 0.5}, 2, 2)],
)
def test_an_adapter_merges_at_its_strength_and_the_others_keep_theirs(which, given, scale):
    layer = with_adapters((which or {}) | {"critic": -1})
    layer.merge_lora("student", given)
    wanted = merged_by_hand("wan", (2 * scale, adapter_file("wan", 7)), (-2, adapter_file("wan", 6)))
    dense.assert_close(output(layer), output(wanted))


def through_bytes(state, target, _folder):
    stored = serialization.to_bytes(nnx.to_pure_dict(state))
    return serialization.from_bytes(nnx.to_pure_dict(target), stored)


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "step", target)


@pytest.mark.parametrize("store", [through_bytes, through_orbax])
@pytest.mark.parametrize("which", [{"student": 0.5}, None])
def test_a_restored_layer_runs_the_adapters_that_it_was_saved_with(which, store, tmp_path):
    saved, restored = with_adapters(which), with_adapters("critic")
    nnx.update(restored, store(nnx.state(saved), nnx.state(restored), tmp_path))
    np.testing.assert_array_equal(output(restored), output(saved))


@pytest.mark.parametrize("which", ["student", None])
def test_a_checkpoint_that_knows_only_some_adapters_does_not_run_the_others(which):
    layer = with_adapters("critic")
    nnx.update(layer, nnx.state(with_adapters(which, ["student"])))
    with pytest.raises(ValueError, match="call use_lora"):
        output(layer)


def test_nor_does_it_run_one_that_adapts_other_modules_and_merging_one_keeps_the_rest():
    def build(**targets):
        model = toy_wan({"blocks": 1})
        for name, pattern in targets.items():
            model.add_lora(name, rank=1, targets=pattern, rngs=nnx.Rngs(0))
        return model

    def run(model):
        return jax.eval_shape(
            lambda: model(np.ones((1, CHANNELS, 1, 2, 2), "f"), 1, np.ones((1, 1, TEXT_FEATURES), "f"))
        )

    model = build(student=".*self_attn.q", critic=".*ffn.0")
    nnx.update(model, nnx.state(build(student=".*self_attn.q")))
    with pytest.raises(ValueError, match="call use_lora"):
        run(model)
    model.use_lora({"student": 0.5, "critic": 1})
    model.merge_lora("critic")
    wanted = build(student=".*self_attn.q")
    wanted.use_lora({"student": 0.5})
    chex.assert_trees_all_equal(*(nnx.state(x, LoRAChoice) for x in (model, wanted)))


@pytest.mark.parametrize(
    ("name", "store", "is_abstract"), [("student", through_bytes, False), ("critic", through_orbax, True)]
)
def test_a_checkpoint_of_version_0_2_opens_and_keeps_the_layer_s_choice(name, store, is_abstract, tmp_path):
    stored = serialization.msgpack_restore(
        (ROOT / "tests/release_0_2/wan_attention_adapters.msgpack").read_bytes()
    )

    def build():
        layer = rj.nn.WanAttention(8, 2, backend="xla", rngs=nnx.Rngs(1))
        for each in ("student", "critic"):
            layer.add_lora(each, rank=2, rngs=nnx.Rngs(1))
        return layer

    layer = nnx.eval_shape(build) if is_abstract else build()
    layer.use_lora(name)
    target = nnx.state(layer, nnx.Not(nnx.PathContains("lora_choice")))
    saved = nnx.State(jax.tree.map(nnx.Variable, stored["state"]))
    nnx.update(layer, store(saved, target, tmp_path))
    chex.assert_trees_all_equal(nnx.to_pure_dict(nnx.state(layer, nnx.Not(LoRAChoice))), stored["state"])
    run = jax.jit(lambda layer: layer(stored["x"], None, rj.nn.frame_positions(1, (2, 2))))
    dense.assert_close(run(layer), stored["outputs"][name])


def test_grad_takes_a_whole_layer_and_an_idle_adapter_costs_nothing():
    def loss(layer):
        return layer(X, None, POSITIONS).sum()

    gradients = jax.jit(jax.grad(loss))(with_adapters("student"))
    assert np.any(gradients.lora["student"]["q"].down[...])
    assert not any(map(np.any, jax.tree.leaves((gradients.lora["critic"], gradients.lora_choice))))
    layers = with_adapters({"student": 1, "critic": 0}), with_adapters("student", ["student"])
    assert len({str(jax.make_jaxpr(loss)(layer)).count("dot_general") for layer in layers}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_adapters_are_split_as_their_weights_are(axis_type):
    tensors = adapter_file("span") | {PREFIX + "qkv_proj.diff": np.full((96, FEATURES), 0.1)}
    layer = new_layer("span")
    layer.load_lora(tensors, PREFIX)
    wanted = np.asarray(output(layer))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        layer = new_layer("span")
        for linear, spec in ((layer.qkv, P("data", None, "model")), (layer.out, P("model", None, "data"))):
            linear.kernel.set_value(jax.device_put(linear.kernel[...], spec))
        layer.sharding, x = NamedSharding(mesh, P(None, None, "model")), jax.device_put(X, P())
        layer.add_lora("new", rank=2, rngs=nnx.Rngs(0))
        layer.load_lora(tensors, PREFIX)
        for name in layer.lora:
            qkv = layer.lora[name]["qkv"]
            assert (qkv.down[...].sharding.spec, qkv.up[...].sharding.spec) == (
                P("data", None),
                P(None, "model"),
            )
        run = jax.jit(lambda layer, x: layer(x, None, POSITIONS))
        dense.assert_close(run(layer, x), wanted)
        sharding = layer.qkv.kernel[...].sharding
        layer.merge_lora()
        assert layer.qkv.kernel[...].sharding == sharding
        dense.assert_close(run(layer, x), wanted)


OUT = PREFIX + "out_proj"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({OUT + UP: np.zeros((16, 4))}, ValueError, f"has rank 3, but {OUT + UP} has rank 4"),
        (adapter_file("span", rank=4), ValueError, "qkv_proj.weight .* has the rank 3, but .* has 4"),
        ({OUT + DOWN: None}, ValueError, rf"lacks \['{OUT + DOWN}'\]"),
        ({OUT + DOWN: np.zeros((3, 16))}, ValueError, rf"{OUT + DOWN} must have shape \(rank, 32\)"),
        ({OUT + UP: np.zeros((16, 3), np.int8)}, TypeError, f"{OUT + UP} must hold floats"),
        ({OUT + ".dora_scale": np.zeros(1)}, ValueError, f"DoRA.*{OUT}.dora_scale"),
        ({OUT + ".lora_A.weight": np.zeros((3, 32))}, ValueError, "change the same weight"),
        ({OUT + ".alpha": np.array(np.nan)}, ValueError, f"{OUT}.alpha must be one finite number"),
        (dict.fromkeys(adapter_file("span")), ValueError, f"no key under prefix='{PREFIX}'"),
    ],
)
def test_a_file_that_does_not_fit_is_named_and_changes_nothing(change, error, message):
    layer = new_layer("span")
    layer.load_lora(adapter_file("span"), PREFIX)
    layer.use_lora(None)
    before = nnx.clone(layer)
    with pytest.raises(error, match=message):
        layer.load_lora(
            {k: x for k, x in (adapter_file("span", 1) | change).items() if x is not None}, PREFIX
        )
    chex.assert_trees_all_equal(layer, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer.use_lora("critic"), r"no adapter named 'critic'; it has \['default'\]"),
        (lambda layer: layer.use_lora({"default": np.nan}), "the multiplier of 'default' must be a finite"),
        (lambda layer: layer.add_lora(rank=1, rngs=nnx.Rngs(0)), "already has an adapter"),
        (lambda layer: layer.add_lora("keys", rank=1, rngs=nnx.Rngs(0)), "name must be"),
        (lambda layer: layer.load_lora(adapter_file("wan"), PREFIX, name="1"), "starts with a letter"),
        (lambda layer: layer.add_lora("b", rank=0, rngs=nnx.Rngs(0)), "rank must be between 1"),
        (lambda layer: layer.load_torch(adapter_file("wan"), PREFIX), "goes to load_lora"),
    ],
)
def test_bad_arguments_are_named(call, message):
    layer = new_layer("wan")
    layer.load_lora(adapter_file("wan"), PREFIX)
    with pytest.raises(ValueError, match=message):
        call(layer)


def test_a_prefix_that_is_no_string_is_named():
    layer = new_layer("wan")
    for call in (layer.load_lora, layer.load_torch, lambda _, prefix: layer.lora_state_dict(prefix)):
        with pytest.raises(TypeError, match="prefix must be a string, got None"):
            call(adapter_file("wan"), None)
