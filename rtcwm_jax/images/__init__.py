"""Converts a uint8 image to the rows that a patch embedding takes."""
