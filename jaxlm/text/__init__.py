"""Tokenizers, which turn text into streams of ids. This package does not import JAX."""
