"""Lossless compression with a model of bytes. `compressor` holds the public functions."""
