"""Scores for the lines of a text, or for its records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxlm.applications.unknown_words import Learnt, score_with_unknown_words
from jaxlm.inference.scoring import SentenceScores, sum_sentences
from jaxlm.model import Model
from jaxlm.text.assembly import Coded
from jaxlm.text.documents import Document
from jaxlm.text.streams import PAD, sentence_spans
from jaxlm.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    stream: Int[np.ndarray, " tokens"]
    log_probs: Float[np.ndarray, " tokens"]
    # Each line or record that was not skipped, and which those are.
    rows: SentenceScores
    kept: Bool[np.ndarray, " given"]
    # How many tokens are unknown, and how many there are besides boundaries.
    unknown: tuple[int, int]
    # What a later part of the same file needs of this one.
    context: Int[np.ndarray, " _context"]


class Layout(NamedTuple):
    """The ids that a model reads in order to score a stream."""

    ids: Int[np.ndarray, " ids"]
    # Where each token of the stream is among the `ids`.
    places: Int[np.ndarray, " tokens"] | slice
    # What a later part of the same file needs of this one.
    context: Int[np.ndarray, " _context"]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Turn a value for each token of the stream into a value for each id."""
        spread = np.zeros(len(self.ids), values.dtype)
        spread[self.places] = values
        return spread


def score_documents(
    model: Model,
    tokenizer: Tokenizer,
    documents: Sequence[Document],
    eos: bool,
    context: Any = (),
    mesh: Mesh | None = None,
    learnt: Learnt = False,
) -> Scored:
    """`context` holds the ids that went before, which a model with a cache can see. `learnt` says
    whether the model has learnt `<unk>`, of which an unknown word then gets only a part.
    """
    if learnt:
        coded, unknown = tokenizer._encode_marking_unknown(documents, keep_blank=True)
    else:
        coded = tokenizer._encode(documents, keep_blank=True)
        unknown = np.zeros(len(coded.stream), bool)
    # Bytes and arrays of ids have no blank lines to skip, in training and evaluation either.
    verbatim = tokenizer.unit == "byte" or any(document.ids is not None for document in documents)
    layout = lay_out(model, coded.stream, context, verbatim)
    scores = score_with_unknown_words(model, layout.ids, layout.spread(unknown), learnt, mesh)
    return sum_documents(model, coded, layout, scores, eos)


def lined_up(scored: Scored, documents: Sequence[Document]) -> SentenceScores:
    """Return the rows, with NaN for each line of plain text that was skipped as bad."""
    if scored.kept.all() or any(document.records for document in documents):
        return scored.rows
    places = np.cumsum(scored.kept)[~scored.kept]
    columns = zip(vars(scored.rows).values(), (np.nan, 0, 0), strict=True)
    return SentenceScores(*(np.insert(column, places, fill) for column, fill in columns))


def lay_out(model: Model, stream: np.ndarray, context: Any, verbatim: bool = False) -> Layout:
    """The stream follows the `context`. Unless it is `verbatim`, its blank lines are taken out,
    because a cache would count them, and all share one empty sentence at the end.
    """
    boundary, context = model.alphabet.boundary, np.asarray(context, np.int32)
    ends = np.flatnonzero(stream == boundary)
    blank = ends[(ends == 0) | np.isin(stream[ends - 1], (boundary, PAD))]
    if verbatim or not len(blank):
        read = ids = np.concatenate([context, stream]) if len(context) else stream
        places: Any = slice(len(context), None)
    else:
        ids = np.concatenate([context, np.delete(stream, blank), np.int32([PAD, boundary])])
        read = ids[:-2]
        places = np.arange(len(context), len(read))
        places = np.insert(places, blank - np.arange(len(blank)), len(ids) - 1)
    return Layout(ids, places, read[max(len(read) - model.context_size, 0) :])


def sum_documents(
    model: Model, coded: Coded, layout: Layout, scores: Float[np.ndarray, " ids"], eos: bool
) -> Scored:
    """Add up the `scores` of a layout's ids. A record is the sum of its sentences. Without `eos`,
    their ends become padding.
    """
    stream, sentences = coded.stream, coded.sentences
    log_probs, context = scores[layout.places], layout.context
    rows = sum_sentences(log_probs, stream, model.alphabet)
    unknown = int(rows.oov.sum()), int(rows.tokens.sum()) - len(rows.tokens)
    if not eos:
        ends = stream == model.alphabet.boundary
        starts, stops = sentence_spans(stream, model.alphabet.boundary)
        log_probs, stream = np.where(ends, 0, log_probs), np.where(ends, PAD, stream)
        totals = np.add.reduceat(log_probs, starts, dtype=np.float64)
        rows = SentenceScores(totals, rows.tokens - ends[stops - 1], rows.oov)
    if sentences is None:
        return Scored(stream, log_probs, rows, np.ones(len(rows.tokens), bool), unknown, context)
    firsts = (np.cumsum(sentences) - sentences)[sentences > 0]
    rows = SentenceScores(*(np.add.reduceat(column, firsts) for column in vars(rows).values()))
    return Scored(stream, log_probs, rows, sentences > 0, unknown, context)
