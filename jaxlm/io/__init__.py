"""Read and write files and their formats. Nothing here imports JAX."""
