"""`jax.export`: for any platform, with a symbolic batch, and serialized."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import rtcwm_jax as rj
from rtcwm_jax import devices, export_names
from tests.helpers import gpu_compiler, kinds
from tests.helpers.attention import assert_accurate, both_passes, dense_runs, random_inputs
from tests.helpers.paths import ROOT
from tests.release_0_2 import exported as released


def two_runs(lengths):
    return rj.run_mask(lengths, np.tri(2, dtype=bool), capacity=48)


def stored_and_read(exported):
    return export.deserialize(exported.serialize())


@pytest.mark.slow
def test_one_stored_export_serves_every_platform_batch_and_mask():
    (batch,) = export.symbolic_shape("batch")
    x = jax.ShapeDtypeStruct((batch, 48, 2, 64), jnp.bfloat16)
    mask = jax.eval_shape(two_runs, jax.ShapeDtypeStruct((batch, 2), jnp.int32))
    exported = export.export(both_passes, platforms=["cpu", "cuda", "tpu"])(x, x, x, x, mask)
    program = exported.mlir_module()
    assert program.count("@tpu_custom_call") == 3 and "LayoutConstraint" not in program

    lengths = np.array([[7, 30], [48, 0], [1, 1]])
    inputs, allowed = random_inputs(48, batch=3), [[dense_runs(n, n, np.tri(2), 48, 48)] for n in lengths]
    results = stored_and_read(exported).call(*inputs, two_runs(lengths))
    assert_accurate(results, *inputs, np.array(allowed), backend=rj.backend_for(*inputs[:3]))


@pytest.mark.slow
def test_vmap_over_a_symbolic_axis():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("n, 1, 20, 2, 8"), jnp.float32)
    exported = export.export(jax.jit(jax.vmap(functools.partial(both_passes, backend="xla"))))(x, x, x, x)
    inputs = random_inputs(20, batch=3, dim=8, dtype=np.float32)
    assert_accurate([y[:, 0] for y in exported.call(*(x[:, None] for x in inputs))], *inputs)


@pytest.mark.parametrize("gpu", [None, (9, 0)])
def test_every_call_takes_a_symbolic_batch(gpu, monkeypatch):
    monkeypatch.setattr(devices, "capability_for", lambda _: gpu)
    (batch,) = export.symbolic_shape("batch")
    arguments = (
        jax.ShapeDtypeStruct((batch, 72, 2, 16), jnp.float32),
        jax.ShapeDtypeStruct((batch,), jnp.int32),
    )
    assert {y.shape[0] for y in jax.eval_shape(kinds.every_call, *arguments).values()} == {batch}


def test_symbolic_rows_are_refused():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("1, rows, 2, 8"), jnp.float32)
    with pytest.raises(ValueError, match="only the batch of q may be symbolic"):
        export.export(jax.jit(rj.attention))(x, x, x)


def one_of_each(k, n):
    x, geometry = k[:, :, 0], rj.Geometry(frame_rows=2, positions="frames")
    sizes = {"grid": (1, 2), "proxy_grid": (1, 2), "geometry": geometry}
    span = rj.pack_span(x[:, :2], x, None, x, head_rows=n, **sizes)
    return {
        **{name: make() for name, make in kinds.static_masks(2).items()},
        **{name: make(n) for name, make in kinds.sample_masks(2).items()},
        **{name: make(k) for name, make in kinds.caches(2).items()},
        "one sample's rule": rj.masks.from_function(lambda b, h, q, kv: kv <= b, 8, batch=1),
        "span": span,
        "parts": span.unpack(span.x),
        "conditions": rj.pack_span(x, x, None, None, static_sees_first=False, **sizes),
    }


def classes_in(tree):
    own = {tree.node_data()[0]} if tree.node_data() else set()
    return own.union(*map(classes_in, tree.children()))


def subclasses(cls):
    return set(cls.__subclasses__()).union(*map(subclasses, cls.__subclasses__()))


def test_every_mask_and_cache_can_be_an_argument_and_a_result():
    things = jax.eval_shape(one_of_each, np.ones((2, 10, 1, 8), np.float32), np.ones(2, np.int32))
    exported = export.export(jax.jit(lambda things: things))(things)
    read = stored_and_read(exported)
    assert (read.in_tree, repr(read.out_tree)) == (exported.in_tree, repr(exported.out_tree))

    # These masks last only for a call, so no signature has one.
    masks = {cls for cls in subclasses(rj.Mask) if cls.__module__.startswith("rtcwm_jax.")}
    missing = {cls.__name__ for cls in masks - classes_in(read.in_tree)}
    internal = {"FirstKeys", "KeptBlocks", "QueryTiles", "SeenFrames"}
    assert missing == internal, "add the new mask to tests/helpers/kinds.py"


def test_an_export_stored_by_version_0_2_runs():
    stored = export.deserialize(bytearray(Path(released.__file__).with_name("export.bin").read_bytes()))
    with jax.default_device(jax.devices("cpu")[0]):
        arguments = released.arguments()
        theirs, ours = stored.call(*arguments), jax.jit(released.function)(*arguments)
    assert jax.tree.structure(theirs) == jax.tree.structure(ours)
    chex.assert_trees_all_close(jax.tree.leaves(theirs), jax.tree.leaves(ours), atol=1e-5)


def in_a_new_process(folder, backend, statements):
    """Exports both passes for a GPU, and runs `statements` in a process that has only read them back."""
    inputs = random_inputs(48)
    attend = jax.jit(functools.partial(both_passes, backend=backend))
    exported = export.export(attend, platforms=["cuda"])(*inputs, two_runs([7, 30]))
    assert "mosaic_gpu" in exported.mlir_module()
    (folder / "export.bin").write_bytes(exported.serialize())
    np.save(folder / "inputs.npy", np.float32(inputs))
    program = f"""
import jax, numpy as np, rtcwm_jax as rj
stored = jax.export.deserialize(bytearray(open("export.bin", "rb").read()))
mask = rj.run_mask([7, 30], np.tri(2, dtype=bool), capacity=48)
arguments = *np.load("inputs.npy").astype(jax.numpy.bfloat16), mask
{statements}
"""
    # Importing Mosaic GPU has set variables of its own in this process, which a user's would lack.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MOSAIC_GPU")}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, check=True)
    return inputs


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.accelerator(name)) for name in ("hopper", "ampere")]
)
def test_an_export_for_a_gpu_runs_in_a_new_process(tmp_path, backend):
    inputs = in_a_new_process(
        tmp_path, backend, 'np.save("results.npy", np.float32(stored.call(*arguments)))'
    )
    results = np.load(tmp_path / "results.npy").astype(jnp.bfloat16)
    assert_accurate(results, *inputs, dense_runs([7, 30], [7, 30], np.tri(2), 48, 48))


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=[pytest.mark.slow, *gpu_compiler.marks])])
def test_an_export_for_a_gpu_compiles_in_a_new_process(tmp_path, backend):
    statements = """
import os
from tests.helpers.gpu_compiler import described_gpu, placed_on
assert os.path.exists(os.environ["MOSAIC_GPU_RUNTIME_LIB_PATH"])
jax.jit(stored.call).lower(*placed_on(described_gpu(90), arguments)).compile()
"""
    in_a_new_process(tmp_path, backend, statements)


def test_a_later_format_is_refused(monkeypatch):
    exported = export.export(jax.jit(lambda mask: mask))(rj.masks.causal(4))
    with monkeypatch.context() as patch:
        patch.setattr(export_names, "VERSION", 2)
        stored = exported.serialize()
    with pytest.raises(ValueError, match="has version 2, and this release reads 1"):
        export.deserialize(stored)
