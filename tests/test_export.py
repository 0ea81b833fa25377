"""`jax.export`: for any platform, with a symbolic batch, and serialized."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import rtcwm_jax as rj
from rtcwm_jax.dispatch import export_names
from tests import kinds
from tests.oracle import assert_accurate, both_passes, dense_runs, random_inputs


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


def test_every_call_takes_a_symbolic_batch():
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
    x, geometry = k[:, :, 0], rj.Geometry(frame_rows=2)
    sizes = {"grid": (1, 2), "proxy_grid": (1, 2), "geometry": geometry}
    span = rj.pack_span(x[:, :2], x, None, x, head_rows=n, **sizes)
    return {
        **{name: make() for name, make in kinds.static_masks(2).items()},
        **{name: make(n) for name, make in kinds.sample_masks(2).items()},
        **{name: make(k) for name, make in kinds.caches(2).items()},
        "span": span,
        "parts": span.unpack(span.x),
        "conditions": rj.pack_span(x, x, None, None, static_sees_first=False, **sizes),
    }


def classes_in(tree):
    own = {tree.node_data()[0]} if tree.node_data() else set()
    return own.union(*map(classes_in, tree.children()))


def test_every_mask_and_cache_can_be_an_argument_and_a_result():
    things = jax.eval_shape(one_of_each, np.ones((2, 10, 1, 8), np.float32), np.ones(2, np.int32))
    exported = export.export(jax.jit(lambda things: things))(things)
    read = stored_and_read(exported)
    assert (read.in_tree, repr(read.out_tree)) == (exported.in_tree, repr(exported.out_tree))

    masks = {name for name, kind in export_names._kinds.items() if issubclass(kind, rj.Mask)}
    missing = masks - {kind.__name__ for kind in classes_in(read.in_tree)}
    assert missing == {"FirstKeys", "SeenFrames"}, "add the new mask to tests/kinds.py"  # caches make these


# Stored exports hold these names and rely on this order. A class that changes must still read its old form.
VERSION_1 = """
BlockSelection keep block_q block_kv seq_q seq_kv
Combination _operands _sign
DenseDF head_rows duv_rows audio_rows n_chunks static_sees_first first_chunk geometry
FrameMask _frame_rows _chunks _window _sink _forced
Geometry frame_rows chunk_frames span_chunks positions
KVCache static_k static_v static_rows _proxy _video geometry
PackedSpan x mask positions _proxy_rows _placer
PackedSpanMask _span capacity geometry _room _proxy_chunks
PaddedDocuments _lengths _capacity
PaddedRunMask _q_lengths _kv_lengths _allows _capacities _labels _staircase _most_patterns
PaddedSpanMask _span capacity geometry
Parts head duv audio video
Placer geometry video_grid proxy_grid picture_grid
Ring k v pushed places unit_rows
RollingCache sink_k sink_v _recent
RuleMask _choice _tables
SegmentDocuments _opens
ShortConditionsMask head_rows duv_rows audio_rows n_chunks static_sees_first first_chunk geometry
    _proxy_chunks
Span head_rows duv_rows audio_rows n_chunks first_chunk static_sees_first
StaticDocuments _lengths
StaticRuleMask _shape _slots _patterns
StaticRunMask _q_lengths _kv_lengths _allows _labels
StaticSpanMask head_rows duv_rows audio_rows n_chunks static_sees_first first_chunk geometry
Window _q_rows _kv_rows _left _right
"""


def test_the_names_of_version_1_stay():
    for name, *fields in map(str.split, VERSION_1.replace("\n    ", " ").strip().splitlines()):
        assert list(export_names.field_names(export_names._kinds[name])) == fields


def test_a_later_format_is_refused(monkeypatch):
    exported = export.export(jax.jit(lambda mask: mask))(rj.masks.causal(4))
    with monkeypatch.context() as patch:
        patch.setattr(export_names, "VERSION", 2)
        stored = exported.serialize()
    with pytest.raises(ValueError, match="has version 2, and this release reads 1"):
        export.deserialize(stored)
