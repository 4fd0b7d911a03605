"""Scores for the lines of a text, or for its records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm.inference.scoring import SentenceScores, score_tokens, sum_sentences
from jaxlm.model import Model
from jaxlm.text.documents import Document
from jaxlm.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    stream: Int[np.ndarray, " tokens"]
    log_probs: Float[np.ndarray, " tokens"]
    # Each line or record that was not skipped, and which those are.
    rows: SentenceScores
    kept: Bool[np.ndarray, " given"]
    # How many tokens are unknown, and how many there are besides boundaries.
    unknown: tuple[int, int]


def score_documents(model: Model, tokenizer: Tokenizer, documents: Sequence[Document]) -> Scored:
    """A record is the sum of its sentences."""
    stream, _, sentences = tokenizer._encode(documents, keep_blank=True)
    log_probs = score_tokens(model, stream)
    rows = sum_sentences(log_probs, stream, model.alphabet)
    unknown = int(rows.oov.sum()), int(rows.tokens.sum()) - len(rows.tokens)
    if sentences is None:
        return Scored(stream, log_probs, rows, np.ones(len(rows.tokens), bool), unknown)
    firsts = (np.cumsum(sentences) - sentences)[sentences > 0]
    rows = SentenceScores(*(np.add.reduceat(column, firsts) for column in vars(rows).values()))
    return Scored(stream, log_probs, rows, sentences > 0, unknown)
