"""One call of each kind, with its dense mask, for every backend and for the GPU interpreter."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from tests.helpers.attention import (
    TOY,
    TOY_SPAN,
    assert_accurate,
    both_passes,
    dense_causal,
    dense_runs,
    dense_span,
    random_inputs,
)
from tests.helpers.expressions import dense_frames


class AttentionCase(NamedTuple):
    inputs: tuple
    mask: Any
    allowed: Any
    options: dict
    has_prefix_form: bool = False

    def check(self, backend, **options):
        results = both_passes(*self.inputs, self.mask, backend=backend, **self.options, **options)
        softmax = {name: options[name] for name in ("soft_cap", "sinks") if name in options}
        assert_accurate(results, *self.inputs, self.allowed, self.options.get("scale"), backend, **softmax)


def span():
    inputs = random_inputs(402, heads=2, kv_heads=1, dim=128)
    return AttentionCase(inputs, rj.DenseDF(*TOY_SPAN, geometry=TOY), dense_span(*TOY_SPAN), {}, True)


def later_span_in_float32():
    mask = rj.df_mask(37, 0, 5, 2, first_chunk=4, geometry=TOY)
    return AttentionCase(
        random_inputs(142, dim=24, dtype=np.float32), mask, dense_span(37, 0, 5, 2, 4), {}, True
    )


def sliding_span():
    mask = rj.df_mask(37, 60, 5, 9, static_sees_first=False, geometry=TOY)
    return AttentionCase(
        random_inputs(552, heads=1), mask, dense_span(37, 60, 5, 9, sees_first=False), {}, True
    )


def two_captions_causal():
    mask = rj.df_mask([1, 129], 60, 5, [3, 2], first_chunk=[0, 7], geometry=TOY, capacity=299)
    allowed = np.stack([dense_span(1, 60, 5, 3, capacity=299), dense_span(129, 60, 5, 2, 7, capacity=299)])
    inputs = random_inputs(299, batch=2, heads=1, dim=128)
    return AttentionCase(inputs, mask, allowed[:, None] & dense_causal(299, 299), {"is_causal": True})


def no_mask_in_float16():
    return AttentionCase(random_inputs(300, 21, batch=2, dim=80, dtype=jnp.float16), None, True, {}, True)


def causal_with_fully_masked_rows():
    options = {"is_causal": True, "scale": -0.3}
    return AttentionCase(random_inputs(330, 131), None, dense_causal(330, 131), options, True)


def many_tiny_runs():
    lengths = [100] + [2] * 500
    allows = np.tri(501, dtype=bool)
    allowed = allows.repeat(lengths, 0).repeat(lengths, 1)
    return AttentionCase(random_inputs(1100, heads=1), rj.run_mask(lengths, allows), allowed, {})


def peaked_rows():
    """Each row attends mostly to itself, so dq and dk are small differences of large terms."""
    q, _, v, dout = random_inputs(256, dtype=np.float32)
    return AttentionCase(
        tuple(x.astype(jnp.bfloat16) for x in (1.5 * q, 1.5 * q, v, dout)), None, True, {}, True
    )


def offset_channels():
    """As in trained models, keys and values share a mean that is larger than their spread."""
    q, k, v, dout = random_inputs(256, dtype=np.float32)
    inputs = q, k + 3 * k[:, :1], v + 3 * v[:, :1], dout
    return AttentionCase(tuple(x.astype(jnp.bfloat16) for x in inputs), None, True, {}, True)


def _selection(block_q, block_kv, heads, dim):
    keep = np.random.default_rng(1).random((1, heads, -(-300 // block_q), -(-333 // block_kv))) < 0.5
    keep[:, :, 1] = False  # This query block sees nothing.
    allowed = keep.repeat(block_q, 2).repeat(block_kv, 3)[:, :, :300, :333]
    mask = rj.BlockSelection(keep.astype(np.int8) * 2, block_q, block_kv, 300, 333)
    return AttentionCase(
        random_inputs(300, 333, heads=4, kv_heads=2, dim=dim), mask, allowed, {"scale": 0.125}
    )


def selection_128x64():
    return _selection(128, 64, heads=4, dim=128)


def selection_128x128():
    return _selection(128, 128, heads=1, dim=128)


def selection_64x64():
    return _selection(64, 64, heads=4, dim=64)


def selection_50x7():
    return _selection(50, 7, heads=4, dim=64)


def boolean_per_head_causal():
    allowed = np.random.default_rng(2).random((2, 2, 150, 270)) < 0.7
    allowed[0, :, 3] = False
    allowed[1, 0, :, :128] = False  # These rows' first tile is empty.
    allowed[1, 1] = True
    inputs = random_inputs(150, 270, batch=2, kv_heads=1, dim=128)
    return AttentionCase(inputs, allowed, allowed & dense_causal(150, 270), {"is_causal": True})


def documents_in_a_window():
    lengths = np.array([[130, 0, 1, 168], [40, 100, 60, 3]])
    mask = rj.masks.documents(lengths, capacity=299) & rj.masks.window(299, 140)
    allowed = np.stack([dense_runs(x, x, np.eye(4), 299, 299) for x in lengths])[:, None]
    allowed &= dense_causal(299, 299) & ~dense_causal(299, 299, -141)
    return AttentionCase(random_inputs(299, batch=2, heads=1, dim=128), mask, allowed, {})


def teacher_forcing_with_a_sink():
    mask = rj.masks.teacher_forcing(33, [1, 3], window=3, sink=1)
    return AttentionCase(
        random_inputs(264, heads=1), mask, dense_frames(33, [1, 3], 3, 1, forced=True), {}, True
    )


def selection_or_rule_in_a_span():
    def rule(b, h, q, kv):
        return (abs(q - kv) < 50) & ((q - kv) % (h + 2) == 0)

    keep = np.random.default_rng(3).random((1, 2, 4, 7)) < 0.4
    mask = rj.BlockSelection(keep, 128, 64, 402, 402) | rj.masks.from_function(rule, 402, heads=2)
    allowed = keep.repeat(128, 2).repeat(64, 3)[..., :402, :402] | rule(*np.ogrid[:1, :2, :402, :402])
    inputs = random_inputs(402, heads=2, kv_heads=1, dim=128)
    return AttentionCase(
        inputs, mask & rj.df_mask(*TOY_SPAN, geometry=TOY), allowed & dense_span(*TOY_SPAN), {}
    )


CASES = [
    span,
    later_span_in_float32,
    sliding_span,
    two_captions_causal,
    no_mask_in_float16,
    causal_with_fully_masked_rows,
    many_tiny_runs,
    peaked_rows,
    offset_channels,
    selection_128x128,
    selection_128x64,
    selection_64x64,
    selection_50x7,
    boolean_per_head_causal,
    documents_in_a_window,
    teacher_forcing_with_a_sink,
    selection_or_rule_in_a_span,
]
