"""The caches that a stream is generated from."""
