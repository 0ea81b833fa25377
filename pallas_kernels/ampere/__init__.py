"""Mosaic GPU kernels on `mma.sync`, for every NVIDIA GPU from Ampere on."""
