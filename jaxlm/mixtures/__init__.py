"""Mixtures of models, and the cache, skip-gram, class-based and tempered models to put in them."""

from jaxlm.mixtures.cache_model import Cache, cache
from jaxlm.mixtures.classes import ClassModel, class_model, induce_classes
from jaxlm.mixtures.clustering import induce_topics
from jaxlm.mixtures.gated import GatedMixture
from jaxlm.mixtures.merging import merge
from jaxlm.mixtures.mixing import mix
from jaxlm.mixtures.mixture import Mixture
from jaxlm.mixtures.skipgram import SkipGram, skip_gram
from jaxlm.mixtures.tempered import Tempered
from jaxlm.mixtures.topics import TopicModel, topic_model

__all__ = [
    "Cache",
    "ClassModel",
    "GatedMixture",
    "Mixture",
    "SkipGram",
    "Tempered",
    "TopicModel",
    "cache",
    "class_model",
    "induce_classes",
    "induce_topics",
    "merge",
    "mix",
    "skip_gram",
    "topic_model",
]
