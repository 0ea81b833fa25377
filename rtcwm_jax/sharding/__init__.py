"""Splitting attention over devices by batch, by heads, and along the sequence (Ulysses)."""
