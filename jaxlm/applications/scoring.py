"""Scores for the lines of a text, or for its records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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


def score_documents(
    model: Model, tokenizer: Tokenizer, documents: Sequence[Document], eos: bool
) -> Scored:
    """A record is the sum of its sentences. Without `eos`, their ends become padding."""
    stream, _, sentences = tokenizer._encode(documents, keep_blank=True)
    log_probs = score_tokens(model, stream)
    rows = sum_sentences(log_probs, stream, model.alphabet)
    unknown = int(rows.oov.sum()), int(rows.tokens.sum()) - len(rows.tokens)
    if not eos:
        ends = stream == model.alphabet.boundary
        starts, stops = sentence_spans(stream, model.alphabet.boundary)
        log_probs, stream = np.where(ends, 0, log_probs), np.where(ends, PAD, stream)
        totals = np.add.reduceat(log_probs, starts, dtype=np.float64)
        rows = SentenceScores(totals, rows.tokens - ends[stops - 1], rows.oov)
    if sentences is None:
        return Scored(stream, log_probs, rows, np.ones(len(rows.tokens), bool), unknown)
    firsts = (np.cumsum(sentences) - sentences)[sentences > 0]
    rows = SentenceScores(*(np.add.reduceat(column, firsts) for column in vars(rows).values()))
    return Scored(stream, log_probs, rows, sentences > 0, unknown)
