"""What XLA makes of traced tables, compiled for an H100 that this machine does not have."""

import re

import jax
import numpy as np

from rtcwm_jax.masks import causal, query_padding
from rtcwm_jax.masks.base import tile_map
from tests.helpers.gpu_compiler import described_gpu, marks, placed_on

pytestmark = marks


def test_no_index_is_narrowed_to_the_16_bit_maxima_that_ptxas_miscompiles(monkeypatch, tmp_path):
    monkeypatch.setattr(query_padding, "_FEW_PAIRS", 0)

    def tables(keys, queries, others):
        mask = others & (~(causal(77) & queries) | keys)
        return [tile_map(group, 128, 128) for _, group in mask._query_groups()]

    flags = [np.zeros(shape, bool) for shape in ((2, 1, 1, 77), (2, 2, 77, 1), (1, 1, 77, 1))]
    lowered = jax.jit(tables).lower(*placed_on(described_gpu(90), flags))
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm"})
    code = "".join(path.read_text() for path in tmp_path.glob("*with-opt.ll"))
    assert "define" in code
    assert not re.findall(r"@llvm\.[us]m(?:ax|in)\.i(?:8|16)\b", code)
