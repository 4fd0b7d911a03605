"""Label a text by which label's language model finds it likeliest."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxlm import ngram
from jaxlm.errors import MAX_ORDER, InputError, check_integer
from jaxlm.inference.scoring import score_tokens
from jaxlm.io.documents import report_skipped
from jaxlm.io.outputs import PathLike, is_arpa_name
from jaxlm.io.reader import Text, TextLike, as_records, documents
from jaxlm.mixtures.mixture import Mixture
from jaxlm.streams import PAD, is_unknown, sentence_spans
from jaxlm.text.corpus import tally_unknown, tokenize, warn_if_unknown
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel

Label = str | int

DEFAULT_K = 1.5


class Predictions(NamedTuple):
    """For each text: its likeliest label, that label's probability, and that of every label."""

    label: list[Label]
    probability: Float[np.ndarray, " texts"]
    probabilities: Float[np.ndarray, "texts labels"]


class _Encoded(NamedTuple):
    stream: Int[np.ndarray, " tokens"]
    # Where each text starts in the stream, of those that were not skipped as bad; and which are.
    starts: Int[np.ndarray, " texts"]
    kept: Bool[np.ndarray, " given"]


@dataclass(frozen=True, eq=False)
class Classifier:
    """`P(label | text) ∝ P(label) P(text | label)`, by a mixture whose weights are the priors."""

    text_model: TextModel

    def __post_init__(self) -> None:
        if not _is_classifier(self.text_model):
            raise InputError("A classifier needs a Mixture, and a label for each of its models.")

    @property
    def labels(self) -> list[Label]:
        return list(self.text_model.notes["labels"])

    @classmethod
    def train(
        cls,
        texts: TextLike,
        labels: Iterable[Any],
        *,
        tokenizer: Tokenizer | None = None,
        order: int | None = None,
        smoother: ngram.Smoother | None = None,
    ) -> "Classifier":
        """Count each label's n-grams over one vocabulary.

        By default the tokens are words in lower case, with punctuation split off. A label
        is a string or an integer. A blank text counts for nothing.
        """
        text, given = as_records(texts), _checked(labels)
        tokenizer = tokenizer or tokenize(text, lowercase=True, split_punctuation=True)[0]
        order = default_order(tokenizer.unit) if order is None else order
        check_integer("The order", order, 1, MAX_ORDER)
        stream, starts, kept = _encode(tokenizer, text)
        if len(given) != len(kept):
            raise InputError(
                f"There are {len(kept):,} texts and {len(given):,} labels; give one label a text."
            )
        worded = (stream != PAD) & (stream != tokenizer.alphabet.boundary)
        filled = np.logical_or.reduceat(worded, starts)
        names, of_text = np.unique(np.array(given)[kept][filled], return_inverse=True)
        if len(names) < 2:
            found = f"only the label {names[0].item()!r}" if len(names) else "no text with a label"
            raise InputError(f"There is {found} in {text}; give texts of two labels or more.")
        lengths = np.diff(starts, append=len(stream))
        stream, of_token = stream[filled.repeat(lengths)], of_text.repeat(lengths[filled])

        smoother = smoother or ngram.AddK(DEFAULT_K)
        models = tuple(
            ngram.estimate(ngram.count(stream[of_token == n], tokenizer.alphabet, order), smoother)
            for n in range(len(names))
        )
        examples = np.bincount(of_text)
        mixture = Mixture(models, jnp.asarray(examples / examples.sum(), jnp.float32))
        notes = {"labels": names.tolist(), "examples": examples.tolist()}
        return cls(TextModel(mixture, tokenizer, notes))

    @classmethod
    def load(cls, path: PathLike) -> "Classifier":
        if not _is_classifier(text_model := TextModel.load(path)):
            raise InputError(
                f"{path} is a language model, not a classifier; make one with "
                "`jaxlm train classifier`."
            )
        return cls(text_model)

    def save(self, path: PathLike) -> None:
        if is_arpa_name(path):
            raise InputError("ARPA holds one model, not one for each label; use a .jaxlm file.")
        self.text_model.save(path)

    def predict(self, texts: TextLike) -> Predictions:
        """One row for each item, line or record. Unknown tokens are no evidence, and a text that
        is blank, or that every label finds impossible, gets the priors.
        """
        return self._predict(as_records(texts))[0]

    def _predict(self, text: Text) -> tuple[Predictions, Bool[np.ndarray, " given"]]:
        mixture: Any = self.text_model.model
        stream, starts, kept = _encode(self.text_model.tokenizer, text)
        warn_if_unknown(*tally_unknown(stream, mixture.alphabet), str(text))
        known = ~is_unknown(stream, mixture.alphabet)
        worded = known & (stream != PAD) & (stream != mixture.alphabet.boundary)
        scores = [np.where(known, score_tokens(model, stream), 0) for model in mixture.models]
        evidence = np.transpose([np.add.reduceat(s, starts, dtype=np.float64) for s in scores])
        priors = np.asarray(mixture.weights, np.float64)
        evidence[:, priors == 0] = -np.inf
        useless = ~np.logical_or.reduceat(worded, starts) | np.isinf(evidence).all(axis=1)
        evidence[useless] = np.where(priors > 0, 0, -np.inf)
        joint = priors * np.exp(evidence - evidence.max(axis=1, keepdims=True))
        posterior, labels = joint / joint.sum(axis=1, keepdims=True), self.labels
        best = [labels[n] for n in posterior.argmax(axis=1)]
        return Predictions(best, posterior.max(axis=1), posterior), kept


def default_order(unit: str) -> int:
    return 4 if unit in ("char", "byte") else 1


def _encode(tokenizer: Tokenizer, text: Text) -> _Encoded:
    stream, _, sentences = tokenizer.encode_documents(documents(text), keep_blank=True)
    report_skipped(documents(text))
    starts, _ = sentence_spans(stream, tokenizer.alphabet.boundary)
    if sentences is None:
        return _Encoded(stream, starts, np.ones(len(starts), bool))
    kept = sentences > 0
    return _Encoded(stream, starts[(np.cumsum(sentences) - sentences)[kept]], kept)


def _checked(labels: Iterable[Any]) -> list[Any]:
    given = [] if isinstance(labels, str) else list(labels)
    for kind in (str, numbers.Integral):
        if given and all(isinstance(label, kind) for label in given):
            return given
    raise InputError("The labels are not all strings or all integers; give one for each text.")


def _is_classifier(text_model: TextModel) -> bool:
    model, labels = text_model._held, text_model.notes.get("labels")
    return (
        isinstance(model, Mixture) and isinstance(labels, list) and len(labels) == len(model.models)
    )
