"""The layouts that turn a mask into block-index tables. `layout.py` has their interface."""
