"""Masks to tables. A layout is what a mask means, as arrays, whichever way the user described it."""
