"""A language model's prefill: grouped heads, with causality and four lengths in one boolean mask."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import rtcwm_jax as rj
from benchmarks.harness import Case, Comparison, Contender
from benchmarks.jax_programs import JaxProgram, attention_flops, normal, oracle_check, with_backward
from benchmarks.records import FORWARD, TRAINING
from benchmarks.sizes import Sizes
from rtcwm_jax.demo.oracle import Visibility


def padded_batch(sizes: Sizes, peers: bool) -> Case:
    rows, heads, kv_heads = sizes.prefill_rows, sizes.prefill_heads, sizes.prefill_kv_heads
    lengths = [rows * quarters // 4 for quarters in (4, 3, 2, 1)]
    row = np.arange(rows, dtype=np.int32)
    allowed = np.stack([np.tri(rows, dtype=bool) & (row < length) for length in lengths])
    mask = jnp.asarray(allowed[:, None])
    q, k, v, dout = (
        normal(seed, (len(lengths), rows, count, sizes.dim))
        for seed, count in enumerate((heads, kv_heads, kv_heads, heads))
    )
    check = oracle_check(
        q, k, v, dout, visibility=lambda sample, _head: Visibility(row, row, allowed[sample])
    )

    attend = rj.compat.attn_prefill
    forward = [Contender("rtcwm_jax", "ours", JaxProgram(attend, q, k, v, mask), check)]
    training = [Contender("rtcwm_jax", "ours", JaxProgram(with_backward(attend), q, k, v, dout, mask), check)]
    if peers:
        from benchmarks.torch_programs import TorchProgram, cudnn, to_torch, trainable

        masked, inputs = partial(cudnn, mask=to_torch(mask)), [to_torch(array) for array in (q, k, v)]
        step = TorchProgram(masked, trainable(inputs), [to_torch(dout)])
        forward.append(Contender("torch cuDNN, same mask", "peer", TorchProgram(masked, inputs), check))
        training.append(Contender("torch cuDNN, same mask", "peer", step, check))

    flops = partial(attention_flops, int(np.count_nonzero(allowed)) * heads, sizes.dim)
    return Case(
        "Masked prefill",
        f"{len(lengths)} x {rows} rows, {heads}:{kv_heads} heads x {sizes.dim}, causal, "
        f"lengths {'/'.join(map(str, lengths))} as one 4-D boolean mask",
        [
            Comparison(FORWARD, forward, flops(backward=False)),
            Comparison(TRAINING, training, flops(backward=True)),
        ],
    )
