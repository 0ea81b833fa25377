"""Attention over tables on NVIDIA Hopper GPUs, in Pallas Mosaic GPU."""
