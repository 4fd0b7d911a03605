"""Score files of any size in bounded memory, and filter their lines or records by perplexity."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress, islice, pairwise
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxlm.applications.open_vocabulary import OpenVocabulary, text_model_of
from jaxlm.errors import InputError, check_perplexity_bounds
from jaxlm.inference.blocks import map_stream
from jaxlm.inference.scoring import Scorer, SentenceScores
from jaxlm.inference.text_scoring import Scored, ScoredText, lined_up
from jaxlm.io.documents import Document, decode, record_texts
from jaxlm.io.paths import Paths, as_paths
from jaxlm.io.reader import Reader, read_options
from jaxlm.io.rows import json_line
from jaxlm.model import scoring_width
from jaxlm.ngram.model import BackoffModel
from jaxlm.streams import PAD
from jaxlm.text.corpus import warn_if_unknown
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel

_COLUMNS = "log_prob", "tokens", "oov", "perplexity"


class ScoredBatch:
    """Consecutive lines or records of one file, with their scores. `score_files` yields these.

    Attributes:
        name: The name of the file.
        scores: The scores of the lines or records that are within the bounds.
        dropped: The number of lines or records that are outside the bounds.
    """

    name: str
    scores: SentenceScores
    dropped: int

    def __init__(
        self,
        document: Document,
        scored: Scored,
        tokenizer: Tokenizer,
        eos: bool,
        bounds: tuple[float, float],
    ) -> None:
        self._document, self._scored, self._tokenizer, self._eos = document, scored, tokenizer, eos
        self.name, self._bounds = document.name, bounds
        if bounds == (0, math.inf):
            self.scores, self.dropped = lined_up(scored, [document]), 0
        else:
            self.scores = SentenceScores(*(x[self._passed] for x in vars(scored.rows).values()))
            self.dropped = len(self._passed) - len(self.scores.tokens)

    @cached_property
    def _passed(self) -> np.ndarray:
        perplexities, (low, high) = self._scored.rows.perplexity, self._bounds
        return ~((perplexities < low) | (perplexities > high))

    @property
    def texts(self) -> list[str]:
        """The text behind each score. A line that was skipped as bad is blank."""
        document, scored = self._document, self._scored
        if document.records is not None and self._tokenizer.documents:
            texts = record_texts(document)
        elif document.records is not None:
            spans = compress(pairwise([0, *document.records.ends.tolist()]), scored.kept)
            texts = [document.data[a : b - 1].decode(errors="surrogateescape") for a, b in spans]
        elif document.ids is not None or self._tokenizer.unit == "byte":
            texts = self._tokenizer.decode(scored.stream)
        else:
            texts = [*compress(decode(document).decode().split("\n"), scored.kept)]
        passed = compress(texts, self._passed)
        if len(self.scores.tokens) > len(texts):
            return [next(passed) if kept else "" for kept in scored.kept]
        return [*passed]

    @property
    def records(self) -> list[dict[str, Any]] | None:
        """The fields of the record behind each score, or `None` if the file is not a table."""
        return None if self._document.rows is None else [row.fields for row in self._rows()]

    def to_dicts(self, per_token: bool = False) -> Iterator[dict[str, Any]]:
        """Convert the scores to dictionaries. This method runs on the host.

        Args:
            per_token: Whether to add "per_token", a list of each "token" and its "log_prob", and
                its "match_length" if `score_files` found those.

        Returns:
            An iterator over dictionaries with "log_prob", "tokens", "oov" and "perplexity".
        """
        if per_token:
            entries = self._token_entries()
        columns = (getattr(self.scores, name).tolist() for name in _COLUMNS)
        for values in zip(*columns, strict=True):
            row = dict(zip(_COLUMNS, values, strict=True))
            if per_token:
                row["per_token"] = [*islice(entries, row["tokens"])]
            yield row

    def to_json_lines(self, per_token: bool = False, prefix: str = "") -> list[str]:
        """Convert a table's records to JSON, with their scores added. This method runs on the host.

        Args:
            per_token: Whether to add the score of each token, as in `to_dicts`.
            prefix: Text to put before the names of the added fields.

        Returns:
            One line for each record. A record from JSON Lines keeps its exact spelling.
        """
        name, lines = self._document.name, []
        if self._document.rows is None:
            raise InputError(f"{name} is not a table; use `texts` and `to_dicts` instead.")
        for row, scores in zip(self._rows(), self.to_dicts(per_token), strict=True):
            added = {prefix + key: value for key, value in scores.items()}
            if taken := sorted(added.keys() & row.fields.keys()):
                raise InputError(
                    f"{name} already has a field {taken[0]!r}; give the new ones a `prefix`, such "
                    "as lm_."
                )
            lines.append(json_line(row, added))
        return lines

    def _rows(self) -> Iterator[Any]:
        return compress(compress(self._document.rows or (), self._scored.kept), self._passed)

    def _token_entries(self) -> Iterator[dict[str, Any]]:
        stream, counted = self._scored.stream, self._scored.stream != PAD
        if not self._eos:
            counted &= stream != self._tokenizer.alphabet.boundary
        places = np.flatnonzero(counted)[self._passed.repeat(self._scored.rows.tokens)]
        names, log_probs = self._tokenizer.tokens(stream[places]), self._scored.log_probs[places]
        pairs = zip(names, log_probs.tolist(), strict=True)
        if (lengths := self._scored.match_lengths) is None:
            return ({"token": name, "log_prob": value} for name, value in pairs)
        return (
            {"token": name, "log_prob": value, "match_length": length}
            for (name, value), length in zip(pairs, lengths[places].tolist(), strict=True)
        )


def score_files(
    model: TextModel | OpenVocabulary,
    *paths: Paths,
    bos: bool = True,
    eos: bool = True,
    min_perplexity: float = 0,
    max_perplexity: float = math.inf,
    match_lengths: bool = False,
    mesh: Mesh | None = None,
    **reading: Any,
) -> Iterator[ScoredBatch]:
    """Score each line or record of some files, and keep those whose perplexity is within bounds.

    This function runs on the host. It reads a few megabytes at a time, or what has arrived if a
    pipe or terminal has no more for now, and gives the same scores as `model.score`. Without
    bounds, the scores of plain text line up with its lines: a line that was skipped as bad has NaN.
    If the tokenizer encodes whole `documents`, each file of plain text gets one score.

    Args:
        model: The model to score with.
        *paths: Files or folders, compressed or not, or lists of them. "-" is standard input.
        bos: Whether a line starts a sentence. If not, its first token has no context.
        eos: Whether to score the end of each line.
        min_perplexity: Drop the lines or records whose perplexity is lower.
        max_perplexity: Drop the lines or records whose perplexity is higher.
        match_lengths: Whether to find `BackoffModel.match_lengths` too, which each batch then
            includes in its results `per_token`. Other kinds of model have none.
        mesh: Devices over which to distribute the work.
        **reading: `encoding`, `field`, `format` and `skip_bad`, as in `read_text`.

    Returns:
        An iterator over batches of scores with their texts, in the order of the input.

    Examples:
        >>> lm = jaxlm.train_ngram("names.txt", unit="char", order=3)
        >>> batches = jaxlm.score_files(lm, "names.txt", max_perplexity=8)
        >>> typical = [name for batch in batches for name in batch.texts]
        >>> "anna" in typical, "ezequiel" in typical
        (True, False)
    """
    words = text_model_of("score_files", model)
    check_perplexity_bounds(min_perplexity, max_perplexity)
    named = as_paths(paths, "use `model.score` for text in memory")
    tokenizer = words.tokenizer
    reader = Reader(named, read_options(reading), live=True, whole=tokenizer.documents)
    scorer, bounds = words.scorer(bos, mesh), (min_perplexity, max_perplexity)

    def parts(
        groups: Iterable[list[Document]], context: Any = ()
    ) -> Iterator[tuple[list[Document], ScoredText]]:
        for group in groups:
            words.check_numbering(group)
            try:
                part = model.score_part(scorer, group, eos, context if group[0].continues else ())
            except InputError:
                if len(group) > 1:  # The files before the bad one still get their results.
                    yield from parts(([document] for document in group), context)
                raise
            if match_lengths and isinstance(scorer.model, BackoffModel) and len(part.scored.stream):
                lengths = _match_lengths(scorer, part.scored.stream)
                part = part._replace(scored=part.scored._replace(match_lengths=lengths))
            context = part.context
            yield group, part

    def batches() -> Iterator[ScoredBatch]:
        rows = unknown = tokens = 0
        for group, (scored, counts, _) in parts(reader.groups(raw=tokenizer.unit == "byte")):
            rows += len(scored.rows.tokens)
            unknown, tokens = unknown + counts[0], tokens + counts[1]
            for document, own in zip(group, _of_each(group, scored, tokenizer), strict=True):
                yield ScoredBatch(document, own, tokenizer, eos, bounds)
        cause = "all its records are bad" if reader.rejects.count else "it is empty"
        reader.rejects.report()
        if not rows:
            raise InputError(f"There is nothing to score in {reader}: {cause}. Give some text.")
        if model is words:  # An open vocabulary spells its unknown words.
            warn_if_unknown(unknown, tokens, str(reader))

    return batches()


def _match_lengths(scorer: Scorer, stream: np.ndarray) -> np.ndarray:
    width = scoring_width(scorer.model)
    return map_stream(BackoffModel.match_lengths, width, scorer.model, stream, scorer.mesh)


def _of_each(group: list[Document], scored: Scored, tokenizer: Tokenizer) -> Iterable[Scored]:
    if len(group) == 1:
        return [scored]
    sizes = [len(d.records.places) if d.records else d.data.count(b"\n") for d in group]
    return scored.split(sizes, tokenizer.alphabet.boundary)
