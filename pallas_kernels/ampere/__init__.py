"""Block-sparse attention on `mma.sync` in Pallas Mosaic GPU, for every NVIDIA GPU from Ampere on.

The kernels are not persistent. Each CTA takes one block of queries (or, for dk and dv, of keys) of one head,
and its mainloop takes a step for each entry of that block's tile list.

    forward.py, backward.py            the entry points: attention and its VJP
    q_stationary.py, backward_dkv.py   the mainloop of the forward and dq kernels; the dk and dv kernel
    launch.py                          the grid, and a CTA's cursor in its tile list
    mma.py, copies.py                  matmuls; copies by cp.async or TMA, and barriers
    lanes.py                           per-thread addresses for inline PTX
"""
