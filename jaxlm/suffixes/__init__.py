"""A suffix array: an index of the n-grams of every length, which is also a model."""

from jaxlm.suffixes.array import Continuations, SuffixArray, build, fit
from jaxlm.suffixes.interpolation import Weights

__all__ = ["Continuations", "SuffixArray", "Weights", "build", "fit"]
