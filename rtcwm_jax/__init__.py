"""Fast, exact attention for streaming video world models."""
