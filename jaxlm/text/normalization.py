"""Moved."""
# ruff: noqa: F401

from jaxlm.text.words import Normalizer
