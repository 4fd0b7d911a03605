"""Moved."""
# ruff: noqa: F401

from jaxlm.io.reader import check_shared
