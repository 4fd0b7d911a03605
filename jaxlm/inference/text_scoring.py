"""Score the lines or records of documents. `TextModel` and `OpenVocabulary` share these steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxlm.inference.scoring import SentenceScores, sum_sentences, token_log_probs
from jaxlm.inference.unknown_words import score_with_unknown_words
from jaxlm.io.documents import Document
from jaxlm.model import Learnt, Model, SentenceModel
from jaxlm.streams import PAD, sentence_spans
from jaxlm.text.encode import EncodedText
from jaxlm.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    """The scores of some documents, by token and by line or record."""

    stream: Int[np.ndarray, " tokens"]
    log_probs: Float[np.ndarray, " tokens"]
    # The scores of the lines or records that were not skipped as bad, and which ones those are.
    rows: SentenceScores
    kept: Bool[np.ndarray, " given"]
    # The number of unknown tokens, and the number of all tokens except boundaries.
    unknown: tuple[int, int]
    # The ids that precede the next part of the same file.
    context: Int[np.ndarray, " _context"]


class Layout(NamedTuple):
    """The ids that a model reads in order to score a stream.

    Blank lines are left out, because a cache would count them against the lines that follow. Each
    is scored separately, at the position where it would have been.
    """

    ids: Int[np.ndarray, " ids"]
    # The position in `ids` of each token of the stream.
    places: Int[np.ndarray, " tokens"] | slice
    # The positions in the stream of the blank lines.
    blank: Int[np.ndarray, " _blank"]
    # The ids that precede the next part of the same file.
    context: Int[np.ndarray, " _context"]

    def log_probs(
        self, model: Model, scores: Float[np.ndarray, " ids"], mesh: Mesh | None
    ) -> Float[np.ndarray, " _tokens"]:
        """Turn the scores of `ids` into the scores of the stream."""
        log_probs = scores[self.places]
        if len(self.blank):
            places, boundary = np.asarray(self.places)[self.blank], model.alphabet.boundary
            log_probs[self.blank] = token_log_probs(model, self.ids, boundary, places, mesh)
        return log_probs


def score_documents(
    model: Model,
    tokenizer: Tokenizer,
    documents: Sequence[Document],
    eos: bool,
    context: Any = (),
    mesh: Mesh | None = None,
    learnt: Learnt = False,
) -> Scored:
    """Encode and score documents that follow the ids in `context`, which a cache can see.

    `learnt` is the result of `learnt_unknown(model)`, or false to score `<unk>` as it is.
    """
    if learnt:
        coded, unknown = tokenizer.encode_marking_unknown(documents, keep_blank=True)
    else:
        coded, unknown = tokenizer.encode_documents(documents, keep_blank=True), None
    # Training and evaluation do not skip blank lines in bytes or in arrays of ids either.
    verbatim = tokenizer.unit == "byte" or any(document.ids is not None for document in documents)
    layout = lay_out(model, coded.stream, context, verbatim)
    marked = np.zeros(len(layout.ids), bool)
    if unknown is not None:
        marked[np.arange(len(marked))[layout.places][unknown]] = True
    scores = score_with_unknown_words(model, layout.ids, marked, learnt, mesh)
    return sum_documents(model, coded, layout.log_probs(model, scores, mesh), layout.context, eos)


def lay_out(model: Model, stream: np.ndarray, context: Any, verbatim: bool = False) -> Layout:
    """Put a stream after its `context`. Blank lines stay if it is `verbatim` or they do no harm."""
    boundary, blank = model.alphabet.boundary, np.zeros(0, np.int64)
    if not (verbatim or isinstance(model, SentenceModel)):
        ends = np.flatnonzero(stream == boundary)
        blank = ends[(ends == 0) | np.isin(stream[ends - 1], (boundary, PAD))]
    kept = np.delete(stream, blank) if len(blank) else stream
    ids = np.concatenate([context, kept]) if len(context) else kept
    next_context = ids[max(len(ids) - model.context_size, 0) :]
    if not len(blank):
        return Layout(ids, slice(len(context), None), blank, next_context)
    tokens = np.arange(len(stream))
    places = len(context) + tokens - np.searchsorted(blank, tokens)
    return Layout(np.append(ids, np.int32(PAD)), places, blank, next_context)


def sum_documents(
    model: Model, coded: EncodedText, log_probs: np.ndarray, context: np.ndarray, eos: bool
) -> Scored:
    """Sum the scores of each line or record. Without `eos`, the ends of sentences do not count."""
    stream, sentences = coded.stream, coded.sentences
    rows = sum_sentences(log_probs, stream, model.alphabet)
    unknown = int(rows.oov.sum()), int(rows.tokens.sum()) - len(rows.tokens)
    if not eos:
        ends = stream == model.alphabet.boundary
        starts, stops = sentence_spans(stream, model.alphabet.boundary)
        totals = np.add.reduceat(np.where(ends, 0, log_probs), starts, dtype=np.float64)
        rows = SentenceScores(totals, rows.tokens - ends[stops - 1], rows.oov)
    if sentences is None:
        return Scored(stream, log_probs, rows, np.ones(len(rows.tokens), bool), unknown, context)
    firsts = (np.cumsum(sentences) - sentences)[sentences > 0]
    rows = SentenceScores(*(np.add.reduceat(column, firsts) for column in vars(rows).values()))
    return Scored(stream, log_probs, rows, sentences > 0, unknown, context)


def lined_up(scored: Scored, documents: Sequence[Document]) -> SentenceScores:
    """Return the rows, with NaN inserted for each line of plain text that was skipped as bad."""
    if scored.kept.all() or any(document.records for document in documents):
        return scored.rows
    places = np.cumsum(scored.kept)[~scored.kept]
    columns = zip(vars(scored.rows).values(), (np.nan, 0, 0), strict=True)
    return SentenceScores(*(np.insert(column, places, fill) for column, fill in columns))
