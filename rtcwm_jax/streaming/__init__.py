"""The KV caches for streaming generation."""
