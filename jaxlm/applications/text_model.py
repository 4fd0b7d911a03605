"""A model paired with the tokenizer that it was trained with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxlm.errors import InputError, check_integer
from jaxlm.inference.evaluation import Evaluation, evaluate
from jaxlm.inference.sampling import sample
from jaxlm.inference.scoring import SentenceScores, next_log_probs, score_sentences
from jaxlm.limits import MAX_SEED
from jaxlm.model import Model
from jaxlm.storage import model_file
from jaxlm.storage.atomic import PathLike
from jaxlm.text.reading import TextLike
from jaxlm.text.tokenizer import Tokenizer, encode_corpus, encode_lines, warn_if_unknown


@dataclass(frozen=True, eq=False)
class TextModel:
    """The functions that take ids, for text. `notes` is any JSON, and is saved with the model."""

    model: Model
    tokenizer: Tokenizer
    notes: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model.alphabet != self.tokenizer.alphabet:
            raise InputError(
                f"The model has {self.model.alphabet} and the tokenizer {self.tokenizer.alphabet}; "
                "pair a model with the tokenizer that encoded its training text."
            )

    @classmethod
    def load(cls, path: PathLike) -> "TextModel":
        """Open a model file onto the default device. No code in the file is run."""
        return cls(*model_file.load(path))

    def save(self, path: PathLike) -> None:
        """Write a model file. An earlier one is replaced only once the new one is whole."""
        model_file.save(path, self.model, self.tokenizer, self.notes)

    def evaluate(self, text: TextLike) -> Evaluation:
        """Pooled measures over the lines that are not blank."""
        stream, num_bytes = encode_corpus(self.tokenizer, text)
        return evaluate(self.model, stream, num_bytes=num_bytes)

    def score(self, text: TextLike) -> SentenceScores:
        """One score for each line. A blank line scores as the empty sentence."""
        return score_sentences(self.model, encode_lines(self.tokenizer, text))

    def next(self, prompt: str = "", top: int = 10) -> list[tuple[str, float]]:
        """The `top` likeliest tokens after the start of a sentence, with their probabilities."""
        check_integer("The number of tokens to list", top, 1)
        log_probs = next_log_probs(self.model, self._encode_prompt(prompt))
        ids = np.argsort(-log_probs, kind="stable")[:top]
        probabilities = np.exp(log_probs[ids].astype(np.float64)).tolist()
        return list(zip(self.tokenizer.tokens(ids), probabilities, strict=True))

    def sample(
        self, count: int = 1, *, prompt: str = "", seed: int = 0, **options: Any
    ) -> list[str]:
        """Sentences that begin with `prompt`. The options are those of `jaxlm.sample`."""
        check_integer("The seed", seed, 0, MAX_SEED)
        context = self._encode_prompt(prompt)
        ids = sample(self.model, jax.random.key(seed), count, prompt=context, **options)
        endings = self.tokenizer.decode(ids)
        if self.tokenizer.unit == "word":
            return [f"{prompt.strip(' ')} {ending}".strip(" ") for ending in endings]
        return [prompt + ending for ending in endings]

    def _encode_prompt(self, prompt: str) -> np.ndarray:
        ids = self.tokenizer.encode_prompt(prompt)
        warn_if_unknown(ids, self.model.alphabet, "the prompt")
        return ids
