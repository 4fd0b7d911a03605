"""Moved."""
# ruff: noqa: F401

from jaxlm.io.documents import (
    Block,
    blocks,
    check_encoding,
    check_looks_like_text,
    decode,
    end_last_line,
    not_text,
    raw_bytes,
    skip_undecodable,
)
