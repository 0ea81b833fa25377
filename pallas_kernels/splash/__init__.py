"""Block-sparse attention for TPUs: JAX's splash attention kernels, driven by this library's tables."""
