"""A model paired with its tokenizer, so that it works on text instead of ids."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jax.sharding import Mesh

from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference import sampling, text_scoring
from jaxlm.inference.blocks import mesh_for, on_mesh
from jaxlm.inference.scoring import Evaluation, Scorer, SentenceScores, evaluate, next_log_probs
from jaxlm.io import mapping
from jaxlm.io.documents import Document, report_skipped
from jaxlm.io.outputs import PathLike
from jaxlm.io.texts import TextLike, as_documents, as_text, check_not_path
from jaxlm.model import Model, SentenceModel, check_host_call, check_model
from jaxlm.ngram import sharding
from jaxlm.ngram.columns import gathered
from jaxlm.runtime import forks, memory
from jaxlm.storage import model_file
from jaxlm.storage.arpa_tokens import TokenOptions
from jaxlm.text.corpus import count_unknown, encode_corpus, warn_if_unknown
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import UNKNOWN
from jaxlm.text.words import Normalizer

_LONG_TOKENS = 1 << 17


class Sample(str):
    """A sampled sentence.

    Attributes:
        truncated: Whether the sentence reached `max_length` before it ended.
    """

    truncated: bool

    def __new__(cls, text: str, truncated: bool = False) -> "Sample":
        self = super().__new__(cls, text)
        self.truncated = truncated
        return self

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"Sample({text}, truncated=True)" if self.truncated else text


class TextModel:
    """A model together with the tokenizer that encoded its training text.

    A model that was loaded or unpickled moves to the device when it is first used. Until then JAX
    is not started, so the process can fork workers that share the model.

    If the tokenizer encodes whole `documents`, then a file, a record or a string takes the place of
    a line or a sentence in every method, and a prompt may have several lines.

    Args:
        model: Any model.
        tokenizer: A tokenizer with the model's alphabet.
        notes: Any JSON data to save with the model.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 2), ngram.AddK(1))
        >>> jaxlm.TextModel(model, tokenizer).save("tiny.jaxlm")
        >>> lm = jaxlm.TextModel.load("tiny.jaxlm")
        >>> lm.score(["a b", "b a"]).perplexity.round(1)
        array([2.9, 6.6])
    """

    def __init__(
        self, model: Model, tokenizer: Tokenizer, notes: Mapping[str, Any] | None = None
    ) -> None:
        check_model(model)
        if model.alphabet != tokenizer.alphabet:
            raise InputError(
                f"The model has {model.alphabet} and the tokenizer {tokenizer.alphabet}; "
                "pair a model with the tokenizer that encoded its training text."
            )
        self._placement = _Placement(model, pending=False)
        self._tokenizer = tokenizer
        self._notes = {} if notes is None else notes
        self._from_arpa = False
        self._scored_sizes: set[int] = set()
        # The ARPA file, if its tokens got their ids only as it was read.
        self._unnumbered_file: str | None = None

    def __repr__(self) -> str:
        model = self.peek_model()
        return f"TextModel(model={model!r}, tokenizer={self.tokenizer}, notes={self.notes})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the scorers, which hold compiled functions and arrays on a device."""
        return {name: value for name, value in vars(self).items() if name != "_scorers"}

    @property
    def model(self) -> Model:
        """The model of ids, on its device. Reading this starts JAX."""
        return self._placement.placed()

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that turns text into the model's ids."""
        return self._tokenizer

    @property
    def notes(self) -> Mapping[str, Any]:
        """JSON data that is saved with the model."""
        return self._notes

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
        custom: Sequence[Any] = (),
    ) -> "TextModel":
        """Read a model file or an ARPA file. No code in the file is run.

        This method runs on the host, and starts JAX only if it is given a mesh. A model file holds
        its own tokenizer, so the options that describe the tokens are for ARPA files.

        Args:
            path: The file.
            unit: "word" (the default), "char", "byte" or "id".
            tokenizer: The tokenizer of the ARPA file's tokens, instead of the other options.
            lowercase: Whether to lowercase text before scoring it.
            normalize: The Unicode normalization to apply to text before scoring it.
            encoding: The encoding of the ARPA file. The default is UTF-8.
            mesh: Devices over which to shard n-gram tables that do not fit on one.
            custom: Your own classes and functions that the model is made of. You can also give a
                model that is built like the saved one, whose arrays are then replaced.

        Returns:
            The model with its tokenizer.
        """
        options = TokenOptions(unit, tokenizer, Normalizer(lowercase, normalize))
        model, found, notes = model_file.load(path, options, encoding, mesh=mesh, custom=custom)
        self = cls.from_host(model, found, notes)
        self._from_arpa = notes is None
        if self._from_arpa and tokenizer is None and found.unit in ("word", "char"):
            self._unnumbered_file = str(path)
        return self

    def save(self, path: PathLike) -> None:
        """Write the model. This method runs on the host.

        An existing file is replaced only once the new one is complete.

        Args:
            path: The file. A name such as `model.arpa` or `model.arpa.gz` selects ARPA format.
        """
        self._placement.watch.check()
        model_file.save(path, self.peek_model(), self.tokenizer, self.notes)

    def evaluate(self, text: TextLike, *, mesh: Mesh | None = None) -> Evaluation:
        """Measure the perplexity of a text, without its blank lines. This method runs on the host.

        Args:
            text: A string, a list of lines, or the result of `read_text`.
            mesh: Devices over which to distribute the work.

        Returns:
            The measures over the whole text.
        """
        stream, num_bytes = encode_corpus(self.tokenizer, text)
        return evaluate(self.model, stream, num_bytes=num_bytes, mesh=mesh)

    def score(
        self, text: TextLike, *, bos: bool = True, eos: bool = True, mesh: Mesh | None = None
    ) -> SentenceScores:
        """Score each line or record of a text. This method runs on the host.

        A blank line scores as the empty sentence. If the model saw `<unk>` in training, an unknown
        word gets only its own part of that probability, unless the model is from an ARPA file. For
        files that do not fit in memory, use `score_files`.

        Args:
            text: A string, a list of lines, or the result of `read_text`.
            bos: Whether a line starts a sentence. If not, its first token has no context.
            eos: Whether to score the end of each line.
            mesh: Devices over which to distribute the work.

        Returns:
            One score for each line or record. A line that was skipped as bad has NaN.
        """
        check_text_model("TextModel.score", self)
        scorer = self.scorer(bos, mesh)
        if isinstance(text, str) and text and (scores := self._score_sentence(scorer, text, eos)):
            return scores
        text = as_text(text, self.tokenizer.documents)
        scored, unknown, _ = self.score_part(scorer, text.documents, eos)
        report_skipped(text.documents)
        warn_if_unknown(*unknown, text)
        return text_scoring.lined_up(scored, text.documents)

    def score_documents(
        self, texts: Iterable[str], *, bos: bool = True, eos: bool = True, mesh: Mesh | None = None
    ) -> SentenceScores:
        """Score each string of a list as one document. This method runs on the host.

        A document is scored like a record of a table: its lines are sentences, its blank lines are
        skipped, and no document is context for the next. A document without any token scores as
        the empty sentence.

        Args:
            texts: The documents, each of which may have any number of lines.
            bos: Whether a line starts a sentence. If not, its first token has no context.
            eos: Whether to score the end of each line.
            mesh: Devices over which to distribute the work.

        Returns:
            One score for each document, summed over its lines.

        Examples:
            >>> lm = jaxlm.train_ngram("names.txt", unit="char", order=3)
            >>> lm.score_documents(["anna\\nbob", "", "eve"]).tokens.tolist()
            [9, 1, 4]
        """
        check_text_model("TextModel.score_documents", self)
        return self.score(as_documents(texts), bos=bos, eos=eos, mesh=mesh)

    def next(self, prompt: str = "", top: int = 10) -> list[tuple[str, float]]:
        """List the likeliest tokens after a prompt. This method runs on the host.

        Args:
            prompt: The start of a sentence, which may be empty.
            top: The number of tokens to list.

        Returns:
            Pairs of a token and its probability, the likeliest first.
        """
        check_integer("`top`", top, 1)
        log_probs = next_log_probs(self.model, self._encode_prompt(prompt))
        ids = np.argsort(-log_probs, kind="stable")[:top]
        probabilities = np.exp(log_probs[ids].astype(np.float64)).tolist()
        return list(zip(self.tokenizer.tokens(ids), probabilities, strict=True))

    def sample(
        self, count: int = 1, *, prompt: str = "", seed: int = 0, warn: bool = True, **options: Any
    ) -> list[Sample]:
        """Sample sentences. This method runs on the host.

        Args:
            count: The number of sentences.
            prompt: The text with which every sentence begins.
            seed: The random seed.
            warn: Whether to warn about truncated sentences.
            **options: `max_length`, `temperature`, `top_k`, `top_p` and `mesh`, as in `sample`.

        Returns:
            The sentences, including the prompt, as strings that have an attribute `truncated`.
        """
        check_host_call("TextModel.sample", "call `jaxlm.sample`", self.peek_model(), seed, options)
        check_integer("`seed`", seed, 0, MAX_SEED)
        model, context, key = self.model, self._encode_prompt(prompt), jax.random.key(seed)
        drawn = sampling.Request(model, count, prompt=context, **options).draw(key)
        truncated = drawn.truncated
        if warn:
            sampling.warn_if_truncated(truncated, drawn.max_length, "Each is marked `truncated`")
        return [*map(Sample, self.tokenizer.complete(prompt, drawn.stream()), truncated.tolist())]

    # The rest of the class is internal: jaxlm's applications and commands build on it.

    @classmethod
    def from_host(cls, model: Model, tokenizer: Tokenizer, notes: Any = None) -> "TextModel":
        """Wrap a model whose NumPy arrays should move to the device when it is first used."""
        self = cls(model, tokenizer, notes)
        self._placement = _Placement(model)
        return self

    def peek_model(self) -> Model:
        """Return the model without moving it to a device, to inspect its kind and its shapes."""
        return self._placement.model

    def scorer(self, bos: bool, mesh: Mesh | None = None) -> Scorer:
        """Return the scorer of whole sentences or, without `bos`, of fragments."""
        if (scorer := self._scorers.get(bos)) is None:
            scorer = self._scorers[bos] = Scorer(self.model if bos else _without_start(self.model))
        if mesh is None:
            return scorer
        return Scorer(on_mesh(scorer.model, mesh_for(scorer.model, mesh)), mesh)

    def score_part(
        self, scorer: Scorer, found: Sequence[Document], eos: bool, context: Any = ()
    ) -> text_scoring.ScoredText:
        """Score documents that follow the ids in `context`, with one of this model's scorers."""
        self._placement.watch.check()
        model, tokenizer = scorer.model, self._tokenizer
        if learnt := self.learnt_unknown:
            coded, unknown = tokenizer.encode_marking_unknown(found, keep_blank=True)
        else:
            coded, unknown = tokenizer.encode_documents(found, keep_blank=True), None
        # Training and evaluation do not skip blank lines in bytes, documents or arrays either.
        holds_ids = bool(found) and found[0].ids is not None
        verbatim = tokenizer.unit == "byte" or tokenizer.documents or holds_ids
        layout = text_scoring.lay_out(model, coded.stream, context, verbatim)
        if unknown is None:
            scores = scorer(layout.ids)
        else:
            marked = layout.spread(unknown)
            scores = text_scoring.score_with_unknown_words(scorer, layout.ids, marked, learnt)
        log_probs = layout.log_probs(model, scores, scorer.mesh)
        self._release_memory(len(layout.ids))
        return text_scoring.sum_documents(model, coded, log_probs, layout.context, eos)

    def check_numbering(self, found: Sequence[Document]) -> None:
        """Refuse files of ids if the model's file does not say which id each token has."""
        for document in found:
            if document.ids is not None and self._unnumbered_file:
                raise InputError(
                    f"{document.name} holds ids, and {self._unnumbered_file} does not say how its "
                    'tokens are numbered. Give `tokenizer`, or `unit="id"` if they are numbers.'
                )

    @cached_property
    def learnt_unknown(self) -> text_scoring.Learnt:
        """Whether to discount unknown words. ARPA files are scored as other programs score them."""
        return not self._from_arpa and text_scoring.learnt_unknown(self.model)

    @cached_property
    def _scorers(self) -> dict[bool, Scorer]:
        return {}

    def _score_sentence(self, scorer: Scorer, text: str, eos: bool) -> SentenceScores | None:
        """Score one ordinary short line without making a document of it, or else return None."""
        if not (encoded := self._tokenizer.encode_sentence(text.removesuffix("\n"))):
            return None
        check_not_path(text)
        self._placement.watch.check()
        ids, unknown = encoded
        log_prob, tokens = text_scoring.score_sentence(
            scorer, ids, unknown, self.learnt_unknown, eos
        )
        warn_if_unknown(oov := ids.count(UNKNOWN), len(ids) - 1, "the text")
        return SentenceScores(np.array([log_prob]), np.array([tokens]), np.array([oov]))

    def _release_memory(self, tokens: int) -> None:
        """Compiling for a new size, or scoring a long text, leaves tens of megabytes unused."""
        if tokens >= _LONG_TOKENS or tokens.bit_length() not in self._scored_sizes:
            self._scored_sizes.add(tokens.bit_length())
            pa.default_memory_pool().release_unused()
            memory.release()

    def _encode_prompt(self, prompt: str) -> np.ndarray:
        ids = self.tokenizer.encode_prompt(prompt)
        warn_if_unknown(*count_unknown(ids, self.tokenizer.alphabet), "the prompt")
        return ids


def _without_start(model: Model) -> Model:
    if not isinstance(model, SentenceModel):
        raise InputError("Only an n-gram model can score fragments; leave out `bos=False`.")
    return model.without_start()


def check_text_model(name: str, model: object) -> None:
    """Check that the host function `name` was given a `TextModel`, outside any transformation."""
    if not isinstance(model, TextModel):
        if isinstance(model, str | os.PathLike):
            raise InputError(
                f"`{name}` needs a TextModel, not a path; open it with `TextModel.load`."
            )
        raise InputError(
            f"`{name}` needs a TextModel, not a {type(model).__name__}; pair the model with its "
            "tokenizer: TextModel(model, tokenizer)."
        )
    check_host_call(name, "call `model.log_probs` on ids", model.peek_model())


class _Placement:
    """Holds a model, and moves its NumPy arrays to the device on first use if it is `pending`.

    On a CPU, JAX adopts the n-gram tables without a copy, so forked workers share their parent's.
    """

    def __init__(self, model: Model, pending: bool = True) -> None:
        self.model, self._pending = model, pending
        self._device, self._lock = jax.config.jax_default_device, threading.Lock()
        self.watch = mapping.Watch(jax.tree.leaves(model))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling must neither compute nor fail, or a `Pool` would wait forever for the task."""
        self.watch.check()
        return _Placement, (jax.device_get(gathered(self.model)),)

    def placed(self) -> Model:
        """Return the model on the device that was the default when it was loaded, if one was."""
        forks.check()
        self.watch.check()
        with self._lock:
            if self._pending:
                # The result is kept, so it must not depend on a `jit` or mesh around the first use.
                device = self._device or jax.config.jax_default_device
                with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
                    self.model, self._pending = sharding.placed(self.model), False
        return self.model
