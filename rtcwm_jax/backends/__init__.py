"""The backends: `hopper`, `ampere`, `splash`, `prefix` and `xla`.

Each implements `interface.Backend` and is listed in `registry.py`. A backend offers passes, and `core` calls
them. `mosaic_gpu.py` has what `hopper` and `ampere` share. Their kernels take 16 bits, so `float32.py` and
`float16.py` scale arrays into float16's range around them, by the powers of two of `exponents.py`.
"""
