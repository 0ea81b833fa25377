"""The backends: `hopper`, `ampere`, `splash`, `prefix` and `xla`.

Each implements `interface.Backend` and is listed in `registry.py`. A backend offers passes, and `core` calls
them. `mosaic_gpu.py` has what `hopper` and `ampere` share.
"""
