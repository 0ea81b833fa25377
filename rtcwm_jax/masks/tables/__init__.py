"""The layouts, which build the tables of `pallas_kernels/tables.py`. `layout.py` has their interface."""
