"""Compile jaxlm's programs for a GPU on a machine that has none."""
