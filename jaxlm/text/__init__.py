"""Files to token streams. Nothing here imports JAX."""
