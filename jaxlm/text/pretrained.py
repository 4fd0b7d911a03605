"""Moved."""
# ruff: noqa: F401

from jaxlm.text.serialization import load_tokenizer, save_tokenizer
from jaxlm.text.subwords import train_bpe
