"""Temporary: import from `count`."""

from jaxlm.ngram.counting.count import CorpusCounts

__all__ = ["CorpusCounts"]
