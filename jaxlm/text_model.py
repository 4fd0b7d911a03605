"""A model paired with its tokenizer, kept on the host until a device needs it."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm.applications.text_scoring import Learnt, learnt_unknown, lined_up, score_documents
from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference.sampling import is_truncated, sample_quietly, warn_if_truncated
from jaxlm.inference.scoring import Evaluation, SentenceScores, evaluate, next_log_probs
from jaxlm.io.documents import report_skipped
from jaxlm.io.outputs import PathLike
from jaxlm.io.reader import TextLike, as_text, documents
from jaxlm.model import Model, check_host_call
from jaxlm.ngram import sharding
from jaxlm.ngram.model import BackoffModel
from jaxlm.runtime import forks
from jaxlm.storage import model_file
from jaxlm.storage.arpa.tokens import Tokens
from jaxlm.text.corpus import encode_corpus, tally_unknown, warn_if_unknown
from jaxlm.text.normalization import Normalizer
from jaxlm.text.tokenizer import Tokenizer

# Keep a model on the host until it is needed on a device.
#
# Reading a model therefore starts no JAX backend, and the process can still fork. On a CPU, JAX
# adopts the n-gram tables without a copy, so forked workers share them with their parent.


class Placement:
    """A model, and whether its NumPy arrays have yet to go to the device.

    `held` is the model as it is now. Its kind, shapes and settings can be read without JAX.
    """

    def __init__(self, model: Model, pending: bool = True) -> None:
        self.held, self._pending = model, pending
        self._device, self._lock = jax.config.jax_default_device, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling must neither compute nor fail: a `Pool` would wait for ever for that task."""
        return Placement, (jax.device_get(sharding.gathered(self.held)),)

    def placed(self) -> Model:
        """The model on the device that had been chosen when it was read, or else the default."""
        forks.check()
        with self._lock:
            if self._pending:
                self.held, self._pending = self._moved(), False
        return self.held

    def _moved(self) -> Model:
        """The result is kept, so it must not depend on a `jit` or a mesh around the first use."""
        device = self._device or jax.config.jax_default_device
        with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
            return sharding.placed(self.held)


# A model paired with the tokenizer that it was trained with.


class Sample(str):
    """A sampled sentence. It is `truncated` if it reached `max_length` before it ended."""

    truncated: bool

    def __new__(cls, text: str, truncated: bool = False) -> "Sample":
        self = super().__new__(cls, text)
        self.truncated = truncated
        return self

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"Sample({text}, truncated=True)" if self.truncated else text


class _PlacedOnUse:
    """A dataclass field that holds a `Placement`, and reads as the model on its device."""

    def __set__(self, owner: object, model: Model | Placement) -> None:
        given = model if isinstance(model, Placement) else Placement(model, pending=False)
        vars(owner)["model"] = given

    def __get__(self, owner: object, _class: object = None) -> Model:
        if owner is None:
            raise AttributeError("The field has no default.")
        return vars(owner)["model"].placed()


@dataclass(frozen=True, eq=False, repr=False)
class TextModel:
    """The functions that take ids, for text. `notes` is any JSON, and is saved with the model.

    A model that was loaded or unpickled goes to the device when it is first used or read as
    `model`. Until then JAX is not started, so the process can fork workers that use the model.
    """

    model: _PlacedOnUse = _PlacedOnUse()
    tokenizer: Tokenizer  # type: ignore[misc]
    notes: Mapping[str, Any] = field(default_factory=dict)
    # An ARPA file is scored as written, to agree with other programs.
    _from_arpa: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self._held.alphabet != self.tokenizer.alphabet:
            raise InputError(
                f"The model has {self._held.alphabet} and the tokenizer {self.tokenizer.alphabet}; "
                "pair a model with the tokenizer that encoded its training text."
            )

    def __repr__(self) -> str:
        return f"TextModel(model={self._held!r}, tokenizer={self.tokenizer}, notes={self.notes})"

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields, because what is cached beside them may be on a device."""
        return {each.name: vars(self)[each.name] for each in fields(self)}

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        unit: str | None = None,
        tokenizer: Tokenizer | None = None,
        lowercase: bool = False,
        normalize: str | None = None,
        encoding: str | None = None,
        mesh: Mesh | None = None,
    ) -> "TextModel":
        """Open a model file or an ARPA file, without starting JAX. No code in it is run.

        The options say what an ARPA file does not. By default it holds words, in UTF-8. N-gram
        tables that outgrow the device are sharded over the `mesh`.
        """
        tokens = Tokens(unit, tokenizer, Normalizer(lowercase, normalize))
        model, tokenizer, notes = model_file.load(path, tokens, encoding, mesh=mesh)
        return cls(Placement(model), tokenizer, notes or {}, _from_arpa=notes is None)

    def save(self, path: PathLike) -> None:
        """Write a model file, or ARPA if the name says so. An earlier file is replaced only once
        the new one is whole.
        """
        model_file.save(path, self._held, self.tokenizer, self.notes)

    def evaluate(self, text: TextLike, *, mesh: Mesh | None = None) -> Evaluation:
        """Pooled measures over the lines that are not blank."""
        stream, num_bytes = encode_corpus(self.tokenizer, text)
        return evaluate(self.model, stream, num_bytes=num_bytes, mesh=mesh)

    def score(
        self, text: TextLike, *, bos: bool = True, eos: bool = True, mesh: Mesh | None = None
    ) -> SentenceScores:
        """One score for each line, or each record. A blank one scores as the empty sentence.

        Without `bos` a line's first token has no context, and without `eos` its end is not scored.
        An unknown word gets only its own part of a learnt `<unk>`, except from an ARPA file.
        """
        text, model = as_text(text), self.model if bos else self._without_start
        learnt = self._learnt_unknown
        scored = score_documents(model, self.tokenizer, documents(text), eos, (), mesh, learnt)
        report_skipped(documents(text))
        warn_if_unknown(*scored.unknown, str(text))
        return lined_up(scored, documents(text))

    def next(self, prompt: str = "", top: int = 10) -> list[tuple[str, float]]:
        """The `top` likeliest tokens after the start of a sentence, with their probabilities."""
        check_integer("The number of tokens to list", top, 1)
        log_probs = next_log_probs(self.model, self._encode_prompt(prompt))
        ids = np.argsort(-log_probs, kind="stable")[:top]
        probabilities = np.exp(log_probs[ids].astype(np.float64)).tolist()
        return list(zip(self.tokenizer.tokens(ids), probabilities, strict=True))

    def sample(
        self, count: int = 1, *, prompt: str = "", seed: int = 0, **options: Any
    ) -> list[Sample]:
        """Sentences that begin with `prompt`. The options are those of `jaxlm.sample`.

        Each is a string with an attribute `truncated`, and a warning lists those that have it set.
        """
        check_integer("The seed", seed, 0, MAX_SEED)
        model, context = self.model, self._encode_prompt(prompt)
        drawn = sample_quietly(model, jax.random.key(seed), count, prompt=context, **options)
        ids = np.asarray(drawn)
        truncated = np.asarray(is_truncated(ids, model.alphabet))
        warn_if_truncated(truncated, ids.shape[1], "Each is marked `truncated`")
        return [*map(Sample, self.tokenizer.complete(prompt, ids), truncated.tolist())]

    def peek_model(self) -> Model:
        return self._held

    def scoring_model(self, bos: bool) -> Model:
        return self.model if bos else self._without_start

    @property
    def learnt_unknown(self) -> Learnt:
        return self._learnt_unknown

    @classmethod
    def from_host(cls, model: Model, tokenizer: Tokenizer, notes: Any = None) -> "TextModel":
        return cls(Placement(model), tokenizer, notes or {})

    @property
    def _held(self) -> Model:
        """The model wherever it is now, for what needs no device."""
        return vars(self)["model"].held

    @cached_property
    def _learnt_unknown(self) -> Learnt:
        return not self._from_arpa and learnt_unknown(self.model)

    @cached_property
    def _without_start(self) -> Model:
        if not isinstance(self.model, BackoffModel):
            raise InputError("Only an n-gram model can score without a sentence's start; keep bos.")
        return self.model.without_start()

    def _encode_prompt(self, prompt: str) -> np.ndarray:
        ids = self.tokenizer.encode_prompt(prompt)
        warn_if_unknown(*tally_unknown(ids, self.model.alphabet), "the prompt")
        return ids


def check_text_model(name: str, model: object) -> None:
    """Check that the host function `name` was given a `TextModel`, outside any transformation."""
    if not isinstance(model, TextModel):
        raise InputError(
            f"`{name}` needs a TextModel, not a {type(model).__name__}; pair the model with its "
            "tokenizer: TextModel(model, tokenizer)."
        )
    check_host_call(name, "call `model.log_probs` on ids", model.peek_model())
