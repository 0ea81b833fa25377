"""Attention over tables in plain JAX, for any device and dtype. Memory is linear in the rows."""
