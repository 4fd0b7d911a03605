"""A skip-gram model as its distances and the n-gram model that it reads through."""

from jaxlm.mixtures.skipgram import SkipGram, checked_distances, doubled
from jaxlm.ngram.model import BackoffModel
from jaxlm.storage import kinds
from jaxlm.storage.container import Arrays, Header
from jaxlm.text.streams import Alphabet

SETTINGS = ("distances", "model")


def encode(model: SkipGram) -> tuple[Header, Arrays]:
    header, arrays = kinds.encode(model._grams)
    return {"distances": model.distances, "model": header}, kinds.under("model", arrays)


def decode(settings: Header, arrays: Arrays, alphabet: Alphabet) -> SkipGram:
    distances = checked_distances(settings["distances"])
    grams = kinds.decode(settings["model"], kinds.take("model", arrays))
    expected = len(distances) + 1, doubled(alphabet)
    if not isinstance(grams, BackoffModel) or (grams.order, grams.alphabet) != expected:
        raise ValueError("the n-grams are not those of the distances")
    return SkipGram(grams, distances, alphabet)


def summarize(model: SkipGram) -> Header:
    parameters = kinds.summarize(model._grams)["parameters"]
    return {"distances": list(model.distances), "parameters": parameters}
