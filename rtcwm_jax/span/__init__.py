"""Packs a span's parts into one array, with its mask and positions."""
