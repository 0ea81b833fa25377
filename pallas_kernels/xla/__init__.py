"""Block-sparse attention in plain JAX, for any device and dtype, in memory linear in the sequence length."""
