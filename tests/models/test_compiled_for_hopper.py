"""What XLA makes of the models at their real widths, compiled for an H100 that this machine does not have."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import rtcwm_jax as rj
from rtcwm_jax.models.base import COMPILER_OPTIONS
from tests.helpers.gpu_compiler import described_gpu, marks, placed_on

pytestmark = [*marks, pytest.mark.slow]

ACTIVATION = 3 * 1560 * 1536


def test_a_chunk_is_written_in_place_with_one_set_of_tables_and_little_beside_the_matmuls():
    config = rj.models.WanConfig(blocks=2)
    wan = nnx.eval_shape(lambda: rj.models.Wan(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    stream = jax.eval_shape(lambda wan: wan.start(jnp.zeros((1, 512, 4096)), (60, 104)), wan)
    arguments = placed_on(
        described_gpu(90), (wan, stream, jax.ShapeDtypeStruct((4, 1, 16, 3, 60, 104), "f4"))
    )
    generate = jax.jit(rj.models.Wan.generate, donate_argnums=1, compiler_options=COMPILER_OPTIONS)
    compiled = generate.lower(*arguments).compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert memory.alias_size_in_bytes >= sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(stream) if x.ndim > 1
    )
    assert memory.temp_size_in_bytes < 2 * stream.caches[0]._recent.k.size * 2

    # The commit pass stops before the last block's attention and MLP. The prompt is embedded once.
    assert text.count('custom_call_target="mosaic_gpu') == 4 + 2
    assert text.count('"epilogue":"BIAS_GELU"') == 2 + 1 + 1
    loop = re.search(r"body=(%[^ ,]+)", text)[1]
    step = re.search(rf"^{loop} .*?^}}", text, re.DOTALL | re.MULTILINE)[0]
    assert step.count('"epilogue":"BIAS_GELU"') == 2, "the prompt must be read outside the loop"
    assert step.count(" = (f32[1,4680,64]") == 1, "the cosines and sines must be computed once"
    kernels = re.findall(r" = (.*?) (?:fusion|copy)\(", step)
    written = [
        (dtype, math.prod(map(int, shape.split(","))))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", " ".join(kernels))
    ]
    # Each block writes three norms, three of q or k, and one sum. The head has one more norm.
    assert [x for x in written if x[1] >= 1536**2] == [("bf16", ACTIVATION)] * (2 * 7 + 1)


def test_the_compiler_does_not_quantise_constant_rows_itself():
    """That takes minutes for each of H3's caches, which start from zeros."""

    def create(_):
        zeros = jnp.zeros((1, 512, 4, 128), jnp.bfloat16)
        return rj.KVCache.create(zeros, zeros, proxy_chunk_rows=8, quantize=True)

    text = jax.jit(create, keep_unused=True).lower(*placed_on(described_gpu(90), [jnp.zeros(1)])).compile()
    assert not re.search(r"\[1,512,4[\d,]*\]\S* constant\(", text.as_text())
    assert re.search(r"\[(1,)?512,4\]\S* reduce\(", text.as_text())
