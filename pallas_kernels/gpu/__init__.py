"""What the Hopper and the Ampere kernels share."""
