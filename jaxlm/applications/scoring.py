"""Scores for the lines of a text, or for its records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxlm.inference.scoring import SentenceScores, score_tokens, sum_sentences
from jaxlm.model import Model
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


def score_documents(
    model: Model,
    tokenizer: Tokenizer,
    documents: Sequence[Document],
    eos: bool,
    context: Any = (),
    mesh: Mesh | None = None,
) -> Scored:
    """`context` holds the ids that went before, which a model with a cache can see."""
    stream, _, sentences = tokenizer._encode(documents, keep_blank=True)
    whole = following(context, stream)
    log_probs = score_tokens(model, whole, mesh=mesh)[len(context) :]
    return sum_documents(model, whole, log_probs, sentences, eos)


def following(context: Any, stream: np.ndarray) -> Int[np.ndarray, " tokens"]:
    return np.concatenate([context, stream]) if len(context) else stream


def sum_documents(
    model: Model, whole: np.ndarray, log_probs: np.ndarray, sentences: np.ndarray | None, eos: bool
) -> Scored:
    """The rows of the ids at the end of `whole` that have `log_probs`. A record is the sum of its
    sentences. Without `eos`, their ends become padding.
    """
    stream = whole[len(whole) - len(log_probs) :]
    context = whole[max(len(whole) - model.context_size, 0) :]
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
