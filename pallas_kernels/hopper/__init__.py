"""Block-sparse attention for NVIDIA Hopper GPUs in Pallas Mosaic GPU, after FlashAttention-3.

Every kernel is persistent and warp-specialised. Each SM has one CTA, in which a producer warpgroup issues TMA
loads and two or three consumer warpgroups run wgmma and softmax. A work tile is one block of queries (or, for
dk and dv, of keys) of one head. Its mainloop takes a step for each entry of that block's tile list.

    forward.py, tangent.py, backward.py    the entry points: attention, its JVP and its VJP
    backward_dkv.py, backward_dq.py        the backward's mainloops
    q_stationary.py, kv_stationary.py      the producer and the persistent loop under those mainloops
    tiling.py, scheduler.py                tile sizes; the order of the work tiles, and which are split
    softmax.py, split_kv.py, pack_gqa.py   the online softmax; combining splits; GQA heads in one tile
    dq_accumulator.py, fragments.py        the float32 dq that all CTAs add to; accumulators in global memory
    wgmma.py, tma.py, stmatrix.py          wrappers of those instructions
    pipeline.py, warp_specialization.py    the mbarrier pipeline; the launch

As everywhere in this library, the `rows` of an array are its sequence length, and a `sample` is a batch
index.
"""
