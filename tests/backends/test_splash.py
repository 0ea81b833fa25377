"""What is particular to `backend="splash"`. Its meaning is tested with the other backends'."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.splash_attention import (
    splash_attention_kernel,
    splash_attention_mask_info,
)

import rtcwm_jax as rj
from pallas_kernels.splash import kernels, passes, plan, steps
from pallas_kernels.splash.kernels import Kernels
from pallas_kernels.tables import EMPTY, FULL
from rtcwm_jax.backends import splash
from rtcwm_jax.core.arguments import check_call
from tests.helpers import cases
from tests.helpers.attention import REAL_SPAN, TOY, assert_accurate, both_passes, dense_span, random_inputs


def shapes(rows, heads=2, kv_heads=None, dim=128, dtype=jnp.bfloat16):
    """Returns the shapes of q, k, v and a cotangent."""
    q, k = (jax.ShapeDtypeStruct((1, rows, count, dim), dtype) for count in (heads, kv_heads or heads))
    return q, k, k, q


def plan_for(q, k, v, _, mask=None):
    flags = dict.fromkeys(("is_causal", "return_lse", "reproducible"), False)
    return splash.plan_for(check_call(q, ((k, v, mask),), None, **flags))


def selection(rows, block_q, block_kv, heads=1, batch=1):
    grid = batch, heads, -(-rows // block_q), -(-rows // block_kv)
    return rj.BlockSelection(np.random.default_rng(0).random(grid) < 0.3, block_q, block_kv, rows, rows)


def lowered_for(platform, *arguments, **options):
    return both_passes.trace(*arguments, **options).lower(lowering_platforms=(platform,)).as_text()


def test_the_private_names_that_we_call_are_still_there():
    common = {"q", "k", "v", "segment_ids", "sinks", "mask_value", "is_mqa", "mask_function", "interpret"}
    backward = common | {
        "logsumexp",
        "do",
        "di",
        "bq",
        "bkv",
        "mask_info",
        "q_layout",
        "k_layout",
        "v_layout",
    }
    for name, wanted in {
        "_splash_attention_forward": common | {"block_sizes", "save_residuals", "residual_checkpoint_name"},
        "_splash_attention_bwd_dq": backward,
        "_splash_attention_bwd_dkv": backward | {"bkv_compute", "use_fused_bwd_kernel"},
    }.items():
        assert wanted <= set(inspect.signature(getattr(splash_attention_kernel, name)).parameters), name
    fields = {"data_next", "mask_next", "block_mask", "partial_mask_blocks", "q_sequence"}
    assert fields <= set(splash_attention_mask_info.MaskInfo._fields)


def test_idle_steps_come_first_and_name_what_will_be_needed():
    mask_index = np.array([[[3, EMPTY, FULL, 2], [EMPTY, 3, EMPTY, EMPTY], [EMPTY] * 4]], np.int32)
    (tile, action, partial_mask, _) = steps.in_rounds(
        tuple, mask_index, np.zeros((4, 1, 32), np.uint32), False, 2, ()
    )
    skip, masked, unmasked = kernels.SKIP, kernels.MASKED, kernels.UNMASKED
    assert action[0].tolist() == [[unmasked, masked, masked], [skip, skip, masked], [skip] * 3]
    assert tile[0, :2].tolist() == [[2, 0, 3], [1, 1, 1]]
    assert partial_mask[0].tolist() == [[1, 1, 0], [1, 1, 1], [0, 0, 0]]


@pytest.fixture
def little_memory(monkeypatch):
    """Tests that use this have shapes of their own, since compiled programs are cached by shape."""
    monkeypatch.setattr(plan, "_UNPACKED_BYTES", 0)
    monkeypatch.setattr(plan, "_GROUP_BYTES", 0)


def test_traced_spans_are_exact_in_groups_of_heads_and_rounds_of_partial_masks(little_memory):
    inputs = random_inputs(431, batch=2, heads=4, kv_heads=2, dim=8, dtype=np.float32)

    def mask(*head_rows):
        traced = rj.df_mask(np.zeros(2, int), 60, 5, np.array([6, 2]), geometry=TOY, capacity=431)
        leaves, tree = jax.tree.flatten(traced)
        return tree.unflatten([np.array(head_rows, np.int32), *leaves[1:]])

    chosen = plan_for(*inputs, mask(37, 3))
    assert chosen.kv_heads_at_once == 1 and chosen.max_unpacked < mask(37, 3).tiles(*chosen.tile)[1][0].sum()
    allowed = np.stack([dense_span(37, 60, 5, 6, capacity=431), dense_span(3, 60, 5, 2, capacity=431)])
    valid = both_passes(*inputs, mask(37, 3), backend="splash")
    assert_accurate(valid, *inputs, allowed[:, None])

    for invalid, wanted in zip(both_passes(*inputs, mask(37, 400), backend="splash"), valid, strict=True):
        np.testing.assert_array_equal(invalid[0], wanted[0])
        assert np.isnan(invalid[1]).all()


def test_a_selection_finer_than_any_tile_is_exact_with_tables_for_one_head_at_a_time(little_memory):
    inputs, mask = random_inputs(301, heads=4, kv_heads=2, dim=8), selection(301, 24, 10, heads=4)
    assert not plan_for(*inputs, mask).tables_fit(kv_heads=1)
    results = both_passes(*inputs, mask, backend="splash", scale=0.25)
    assert_accurate(results, *inputs, np.asarray(mask.to_dense()), scale=0.25)


@pytest.mark.slow
def test_several_heads_tables_share_each_round(monkeypatch):
    monkeypatch.setattr(plan, "_UNPACKED_BYTES", 6 * 4 * 128 * 128)
    inputs = random_inputs(302, heads=4, kv_heads=2, dim=8, dtype=np.float32)
    mask = selection(302, 1, 1, heads=4)
    chosen = plan_for(*inputs, mask)
    assert chosen.tables_fit(kv_heads=1) and (chosen.kv_heads_at_once, chosen.max_unpacked) == (1, 6)
    assert_accurate(both_passes(*inputs, mask, backend="splash"), *inputs, mask.keep)


@pytest.mark.parametrize(
    ("blocks", "tile"),
    [((128, 64), (256, 256)), ((64, 64), (128, 128)), ((512, 512), (512, 512)), ((100, 100), (512, 1024))],
)
def test_tiles_follow_a_selection_where_they_can(blocks, tile, monkeypatch):
    monkeypatch.setattr(splash.devices, "kind_traced_for", lambda: "cpu")
    assert plan_for(*shapes(8192), selection(8192, *blocks)).tile == tile


@pytest.mark.parametrize(
    ("inputs", "mask", "reason"),
    [
        (shapes(256, dim=640), None, "head dims up to 512, got 640"),
        (shapes(2**19), None, "at most 65536 tiles"),
        (shapes(36000, heads=8), selection(36000, 100, 100, heads=8), "blocks of 100 x 100 do not line up"),
    ],
)
def test_what_cannot_fit_is_refused_and_auto_takes_xla(inputs, mask, reason):
    with pytest.raises(NotImplementedError, match=f"'splash' cannot take this call: .*{reason}"):
        rj.backend_for(*inputs[:3], mask, backend="splash")
    attend = jax.jit(rj.attention).trace(*inputs[:3], mask)
    with pytest.warns(RuntimeWarning, match=f"slow 'xla' backend on tpu.*{reason}"):
        assert "tpu_custom_call" not in attend.lower(lowering_platforms=("tpu",)).as_text()


def test_the_kernels_are_compiled_for_a_tpu_and_interpreted_elsewhere():
    for backend in ("auto", "splash"):
        assert lowered_for("tpu", *shapes(130), backend=backend).count("@tpu_custom_call") == 3
    assert "tpu_custom_call" not in lowered_for("cpu", *shapes(130), backend="splash")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [cases.documents_in_a_window, cases.teacher_forcing_with_a_sink, cases.selection_or_rule_in_a_span],
)
def test_combined_masks_lower_for_a_tpu(make):
    case = make()
    assert lowered_for("tpu", *case.inputs, case.mask, backend="splash").count("@tpu_custom_call") >= 3


def test_auto_builds_nothing_for_a_tpu_when_it_compiles_for_another_platform(monkeypatch):
    def refuse(*_):
        raise AssertionError("splash was traced")

    monkeypatch.setattr(passes, "forward", refuse)
    monkeypatch.setattr(passes, "backward", refuse)
    lowered_for("cpu", *shapes(131, dtype=np.float32))
    with pytest.raises(AssertionError, match="splash was traced"):
        lowered_for("tpu", *shapes(131, dtype=np.float32))


@pytest.mark.parametrize(("precision", "is_rounded"), [("default", True), ("high", False)])
def test_float32_takes_a_tpus_fast_matmuls_at_the_default_precision(precision, is_rounded, monkeypatch):
    seen, common = set(), Kernels._common
    monkeypatch.setattr(
        Kernels, "_common", lambda self: seen.add(jax.default_matmul_precision.value) or common(self)
    )
    program = lowered_for("tpu", *shapes(133, dtype=np.float32), precision=precision)
    assert program.count("@tpu_custom_call") == 3
    assert (seen, "reduce_precision" in program) == ({"default" if is_rounded else "highest"}, is_rounded)


def test_a_static_span_has_constant_tables_of_under_15_megabytes():
    program = lowered_for("tpu", *shapes(36215), rj.df_mask(*REAL_SPAN), backend="splash")
    assert "stablehlo.sort" not in program
    assert len(program) < 2 * 2 * 15e6  # There are two passes, and a byte takes two hex digits.
