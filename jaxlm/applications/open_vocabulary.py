"""A word model that spells the words it does not know."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxlm import ngram
from jaxlm.applications.text_scoring import Layout, Scored, lay_out, lined_up, sum_documents
from jaxlm.errors import InputError, check_interval
from jaxlm.inference.scoring import Evaluation, SentenceScores, score_tokens
from jaxlm.inference.windows import token_log_probs
from jaxlm.io.documents import Document, report_skipped
from jaxlm.io.reader import TextLike, documents
from jaxlm.model import Model
from jaxlm.streams import PAD, is_unknown, sentence_spans
from jaxlm.text import encode
from jaxlm.text.corpus import _check_filled
from jaxlm.text.encode import Coded, Rules, assemble
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.vocabulary import RESERVED, UNKNOWN, look_up
from jaxlm.text.words import LINE_END
from jaxlm.text_model import TextModel

# The probability of a word's spelling, under a model of characters or bytes.

_ORDER = 5
# Unicode's scalar values. Those that a speller lacks share its <unk> evenly.
_CHARACTERS = 0x110000 - 0x800


def train_speller(words: Tokenizer) -> TextModel:
    """A byte n-gram of a vocabulary. Each word counts once, as new words resemble rare ones."""
    tokenizer = Tokenizer("byte")
    stream = _encode(tokenizer, words.token_strings[len(RESERVED) :])
    counts = ngram.count(stream, tokenizer.alphabet, _ORDER)
    return TextModel(ngram.estimate(counts, ngram.KneserNey()), tokenizer)


def check_speller(speller: Tokenizer, words: Tokenizer) -> None:
    if speller.unit not in ("char", "byte"):
        raise InputError(
            f"The spelling model is one of {speller.unit}s; give one trained with --unit char or "
            "--unit byte."
        )
    if extra := speller.normalizer.settings.items() - words.normalizer.settings.items():
        flags = " and ".join(sorted(f"--{name}" for name, _ in extra))
        raise InputError(
            f"The spelling model was trained with {flags}, unlike the word model, so different "
            "words would each get the whole probability of one spelling. Train the two alike."
        )


def spell(speller: TextModel, words: pa.Array) -> Float[np.ndarray, " words"]:
    """The log-probability that a line starts with each word, and then ends or has a space.

    That suits a speller trained on running text as well as one trained on a list of words.
    """
    model, alphabet = speller.model, speller.model.alphabet
    stream = _encode(speller.tokenizer, words)
    # Padding keeps a cache from seeing the words before.
    stream = np.insert(stream, np.flatnonzero(stream == alphabet.boundary) + 1, PAD)
    scores, ends = score_tokens(model, stream).astype(np.float64), stream == alphabet.boundary
    (space,) = speller.tokenizer.encode_prompt("a ")[1:]
    if space != alphabet.unknown:
        spaced = score_tokens(model, np.where(ends, space, stream))
        scores[ends] = np.logaddexp(scores[ends], spaced[ends])
    scores[is_unknown(stream, alphabet)] -= math.log(_CHARACTERS)
    return np.add.reduceat(scores, sentence_spans(stream, alphabet.boundary)[0])


def _encode(tokenizer: Tokenizer, words: pa.Array) -> Stream:
    """One word a line. These are not a file's first lines, so U+FEFF is a letter like any other."""
    data = "\n".join([*words.to_pylist(), ""]).encode()
    return tokenizer.encode_documents(
        [Document("the words", data, "utf-8", first_line=2)], True
    ).stream


# A word model that spells the words it does not know.


@dataclass(frozen=True, eq=False)
class OpenVocabulary:
    """`P(w|h) = P_words(w|h) [w is known] + P_words(<unk>|h) P_spelling(w)`, for every word.

    With `unknown_share`, that number takes the place of `P_words(<unk>|h)`, and the known words
    and the sentence's end are rescaled to share the rest. `spelling` is a model of characters or
    bytes, by default an n-gram of the vocabulary. A literal `<unk>` stands for any unknown word.
    """

    words: TextModel
    spelling: TextModel | None = None
    _: KW_ONLY
    unknown_share: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.words, TextModel) or not isinstance(self.spelling, TextModel | None):
            raise InputError("The models need their tokenizers; give each as a TextModel.")
        if (unit := self.words.tokenizer.unit) != "word":
            raise InputError(f"The first model is one of {unit}s; give a model of words.")
        if self.spelling is not None:
            check_speller(self.spelling.tokenizer, self.words.tokenizer)
        if self.unknown_share is not None:
            check_interval("The unknown share", self.unknown_share, 0, 1, "()")

    def evaluate(self, text: TextLike, *, mesh: Mesh | None = None) -> Evaluation:
        """Pooled measures over the lines that are not blank. `oov` counts the unknown words."""
        found = documents(text)
        (stream, sizes, _), spelt = self._encode(found, keep_blank=False)
        _check_filled(found, sizes)
        model = self.words.model
        scores = self._log_probs(model, stream, lay_out(model, stream, ()), spelt, mesh)
        unknown = stream == UNKNOWN
        return Evaluation(
            log_likelihood=float(scores.sum()),
            tokens=int(np.count_nonzero(stream != PAD)),
            oov=int(np.count_nonzero(unknown)),
            log_likelihood_excluding_oov=float(scores[~unknown].sum()),
            num_bytes=sum(sizes),
        )

    def score(
        self, text: TextLike, *, bos: bool = True, eos: bool = True, mesh: Mesh | None = None
    ) -> SentenceScores:
        """One score for each line, or each record, as in `TextModel.score`."""
        found, model = documents(text), self.words.model if bos else self.words._without_start
        scored = self._score_documents(model, found, eos, mesh=mesh)
        report_skipped(found)
        return lined_up(scored, found)

    def _score_documents(
        self,
        model: Model,
        found: Sequence[Document],
        eos: bool,
        context: Any = (),
        mesh: Mesh | None = None,
    ) -> Scored:
        coded, spelt = self._encode(found, keep_blank=True)
        layout = lay_out(model, coded.stream, context)
        log_probs = self._log_probs(model, coded.stream, layout, spelt, mesh)
        return sum_documents(model, coded, log_probs, layout.context, eos)

    def _encode(self, found: Sequence[Document], keep_blank: bool) -> tuple[Coded, np.ndarray]:
        """Also each token's `log P_spelling`, for which every distinct word is spelt once."""
        tokenizer = self.words.tokenizer
        types, pieces = encode.discover(found, "word", tokenizer.normalizer)
        coded = assemble(found, pieces, Rules(keep_blank))
        spellings = spell(self._speller, types)
        spellings[LINE_END] = -np.inf
        if (literal := types.index(RESERVED[UNKNOWN]).as_py()) >= 0:
            spellings[literal] = self._any_unknown
        spelt = spellings[coded.stream]
        encode.renumber(coded.stream, look_up(types, tokenizer.token_strings))
        return coded, spelt

    def _log_probs(
        self,
        model: Model,
        stream: Int[np.ndarray, " tokens"],
        layout: Layout,
        spelt: Float[np.ndarray, " tokens"],
        mesh: Mesh | None,
    ) -> Float[np.ndarray, " tokens"]:
        scores = layout.log_probs(model, score_tokens(model, layout.ids, mesh=mesh), mesh)
        known = np.where(stream == UNKNOWN, -np.inf, scores)
        places = np.arange(len(layout.ids))[layout.places]
        unknown = token_log_probs(model, layout.ids, UNKNOWN, places, mesh).astype(np.float64)
        if (share := self.unknown_share) is not None:
            rest = -np.expm1(unknown)
            shared = rest > 0  # or else no known word can follow, and there is nothing to rescale
            known = known + np.log((1 - share) / np.where(shared, rest, 1))
            unknown = np.where(shared, math.log(share), 0)
        if np.isneginf(unknown[stream == UNKNOWN]).any():
            message = "The word model leaves nothing for unknown words; set an --unknown-share."
            warnings.warn(message, stacklevel=3)
        return np.where(stream == PAD, 0, np.logaddexp(known, unknown + spelt))

    @cached_property
    def _speller(self) -> TextModel:
        return self.spelling or train_speller(self.words.tokenizer)

    @cached_property
    def _any_unknown(self) -> float:
        """The log-probability of the spellings outside the vocabulary."""
        known = np.exp(
            spell(self._speller, self.words.tokenizer.token_strings[len(RESERVED) :])
        ).sum()
        return math.log1p(-known) if known < 1 else -math.inf
