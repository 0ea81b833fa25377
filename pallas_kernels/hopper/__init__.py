"""Block-sparse attention for NVIDIA Hopper GPUs in Pallas Mosaic GPU, after FlashAttention-3.

The attention kernels are persistent and warp-specialised. Each SM has one CTA, in which a producer warpgroup
issues TMA loads and two or three consumer warpgroups run wgmma and softmax. Head dims are 64 or 128,
and in 8 bits only 128.

A CTA keeps one *block* of queries (or, for dk and dv, of keys) and streams *tiles* of the other side past it.
The block's *tile list* names the tiles that the mask does not rule out: unmasked ones first, and then partial
ones, which have a bit for each pair (see `tables.py`). A *work tile* is a block with its list, or with one
split of its list. Keys may come as several arrays, such as a cache and the new tokens. `block_q` and
`block_kv` are the sides of the mask's tiles, whichever of them streams.

    forward.py, tangent.py, backward.py    the entry points: attention, its JVP and its VJP
    forward_mainloop.py, eight_bit.py      the forward's mainloop; what differs in it for 8-bit operands
    backward_dkv.py, backward_dq.py        the backward's mainloops
    q_stationary.py, kv_stationary.py      the producer and the persistent loop under those mainloops
    tiling.py, scheduler.py                tile sizes; the order of the work tiles, and which are split
    softmax.py, split_kv.py, pack_gqa.py   the online softmax; combining splits; GQA heads in one tile
    dq_accumulator.py, fragments.py        the float32 dq that all CTAs add to; accumulators in global memory
    wgmma.py, tma.py, stmatrix.py          wrappers of those instructions
    transpose_v.py                         the producer's transpose of 8-bit V
    pipeline.py, warp_specialization.py    the mbarrier pipeline; the launch

The `rows` of an array are its sequence length, and a `sample` is a batch index. Rows past a sample's real
ones are padding, and may hold NaN. `gpu/smem.py` has the layout of a tile in shared memory, in slabs that
are 128 bytes wide.
"""
