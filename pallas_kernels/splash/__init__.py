"""JAX's splash-attention kernels for TPUs, fed with our tables."""
