"""Inspect a model: what it costs to run, and what it has learned."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference.decoding import score_next
from jaxlm.inference.sampling import sample
from jaxlm.inference.scoring import score_tokens
from jaxlm.model import Model, check_host_call, check_model, scoring_width, signature
from jaxlm.runtime import devices, tuning
from jaxlm.storage import codecs
from jaxlm.streams import PAD
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel, check_text_model

_REPEATS = 5
# The scored stream fills this many working sets, which is enough blocks to keep the device busy.
_SCORED_SETS = 8
# A bigram table is estimated from this many sampled sentences, of at most this length.
_SENTENCES, _MAX_LENGTH = 1024, 100
# The maximum number of contexts that are averaged for one row of the table.
_CONTEXTS = 128


@dataclass(frozen=True)
class Profile:
    """The result of `profile`. Times are medians of five warm calls.

    Attributes:
        kind: The kind of model, such as `"ngram"`, or `None` for a user-defined model.
        parameters: The number of weights or probabilities, or `None` for a user-defined model.
        model_bytes: The size of the model on the device, including its index and padding.
        peak_bytes: The peak device memory so far. On a CPU, this is that of the whole process.
        warm_up_seconds: The extra time that the first calls took, which is mostly compilation.
        first_token_seconds: The time to sample one token.
        last_token_seconds: The time to sample one whole sentence.
        sentence_tokens: The length of that sentence.
        sampled_tokens_per_second: The throughput of sampling, not counting padding.
        scored_tokens_per_second: The throughput of scoring the model's own samples, repeated.
    """

    kind: str | None
    parameters: int | None
    model_bytes: int
    peak_bytes: int
    warm_up_seconds: float
    first_token_seconds: float
    last_token_seconds: float
    sentence_tokens: float
    sampled_tokens_per_second: float
    scored_tokens_per_second: float


def profile(model: Model, *, count: int = 256, max_length: int = 200, seed: int = 0) -> Profile:
    """Measure a model's size, memory, latency and throughput on the current device.

    This function runs on the host, and each time includes copying the result to the host.

    Args:
        model: Any model.
        count: The number of sentences that are sampled at once to measure throughput.
        max_length: The maximum number of tokens in a sampled sentence.
        seed: The seed of the samples.

    Returns:
        The measurements.
    """
    check_model(model)
    check_host_call("profile", "call it outside the transformation", model)
    check_integer("`count`", count, 1)
    check_integer("`max_length`", max_length, 1)
    check_integer("`seed`", seed, 0, MAX_SEED)
    summary = {}
    with contextlib.suppress(InputError):  # a user-defined model has no summary
        summary = codecs.summarize(model)
    keys, warm_up = list(jax.random.split(jax.random.key(seed), _REPEATS)), 0.0

    def timed(work: Callable[[jax.Array], Any]) -> list[tuple[np.ndarray, float]]:
        nonlocal warm_up
        runs = []
        for key in keys[:1] + keys:
            start = time.perf_counter()
            runs.append((np.asarray(work(key)), time.perf_counter() - start))
        warm_up += max(runs[0][1] - runs[1][1], 0)
        return runs[1:]

    first = timed(lambda key: sample(model, key, max_length=1, warn=False))
    last = timed(lambda key: sample(model, key, max_length=max_length, warn=False))
    sampled = timed(lambda key: sample(model, key, count, max_length=max_length, warn=False))
    size = max(_SCORED_SETS * tuning.current().working_set // scoring_width(model), 1)
    stream = np.resize(np.concatenate([ids[ids != PAD] for ids, _ in sampled]), size)
    scored = timed(lambda _: score_tokens(model, stream))
    return Profile(
        kind=summary.get("kind"),
        parameters=summary.get("parameters"),
        model_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(model)),
        peak_bytes=devices.peak_memory(),
        warm_up_seconds=warm_up,
        first_token_seconds=median(seconds for _, seconds in first),
        last_token_seconds=median(seconds for _, seconds in last),
        sentence_tokens=median(int((ids != PAD).sum()) for ids, _ in last),
        sampled_tokens_per_second=median(int((ids != PAD).sum()) / s for ids, s in sampled),
        scored_tokens_per_second=size / median(seconds for _, seconds in scored),
    )


class BigramTable(NamedTuple):
    """The result of `bigram_table`.

    Attributes:
        tokens: The boundary `</s>` and then the other tokens: words by descending frequency, and
            characters and bytes in sorted order.
        probabilities: The probability of each token (a column) after each token (a row). The
            boundary's row is the distribution at the start of a sentence.
    """

    tokens: list[str]
    probabilities: Float[np.ndarray, "tokens tokens"]


def bigram_table(model: TextModel, *, top: int = 40, seed: int = 0) -> BigramTable:
    """Estimate how likely each of a model's most frequent tokens is after each of the others.

    A row is the mean of the model's distributions after the positions where its token was sampled,
    so it is exact for a bigram model. A token that was never sampled is read at the start of a
    sentence. This function runs on the host.

    Args:
        model: Any model, with its tokenizer.
        top: The number of tokens in the table, including the boundary.
        seed: The seed of the sampled sentences.

    Returns:
        The tokens and their probabilities, for `plot_bigrams`.
    """
    check_text_model("bigram_table", model)
    check_integer("`top`", top, 2)
    check_integer("`seed`", seed, 0, MAX_SEED)
    tokenizer, boundary = model.tokenizer, model.tokenizer.alphabet.boundary
    sentences = np.asarray(
        sample(model.model, jax.random.key(seed), _SENTENCES, max_length=_MAX_LENGTH, warn=False)
    )
    counts = np.bincount(sentences[sentences != PAD], minlength=tokenizer.alphabet.size)
    counts[boundary] = sentences.size + 1
    ids = np.argsort(-counts, kind="stable")[:top]
    tokens = ["</s>", *tokenizer.tokens(ids[1:])]
    if tokenizer.unit in ("char", "byte"):
        order = [0, *sorted(range(1, len(ids)), key=lambda n: (len(tokens[n]), tokens[n]))]
        tokens, ids = [tokens[n] for n in order], ids[order]

    def row(token: int) -> np.ndarray:
        lines, positions = np.nonzero(sentences == token)
        if token == boundary or not len(lines):
            contexts, lengths = np.full_like(sentences[:1], token), np.ones(1, np.int32)
        else:
            contexts, lengths = sentences[lines[:_CONTEXTS]], positions[:_CONTEXTS] + 1
        cycle = np.arange(_CONTEXTS) % len(lengths)  # so that every row has the same shape
        found = _next_probs(
            signature(model.model), model.model, contexts[cycle], lengths[cycle], ids
        )
        return np.asarray(found)[: len(lengths)].mean(axis=0, dtype=np.float64)

    return BigramTable(tokens, np.stack([row(token) for token in ids.tolist()]))


@jax.jit(static_argnums=0)
def _next_probs(_: int, model: Model, contexts: Array, lengths: Array, ids: Array) -> Array:
    return jnp.exp(score_next(model, contexts, lengths)[:, ids])


def neighbours(model: TextModel, word: str, *, top: int = 10) -> list[tuple[str, float]]:
    """List the tokens whose embeddings are nearest to that of a word.

    This function runs on the host. `neural.neighbours` is the pure version, for ids.

    Args:
        model: A feed-forward model, with its tokenizer.
        word: A token of the vocabulary, or text that encodes to exactly one token.
        top: The number of tokens to list. The word itself is left out.

    Returns:
        Each token with its cosine similarity to the word, nearest first.
    """
    check_text_model("neighbours", model)
    if (kind := codecs.kind_of(model.model)) != "mlp":
        raise InputError(
            f"This is a model of the kind {kind}, which has no embeddings; give a feed-forward "
            "model, of the kind mlp."
        )
    from jaxlm import neural  # which imports Flax

    ids, cosines = neural.neighbours(model.model, _token_id(word, model.tokenizer), top=top)
    return list(zip(model.tokenizer.tokens(ids), cosines.tolist(), strict=True))


def _token_id(word: str, tokenizer: Tokenizer) -> int:
    tokens = tokenizer.tokens(np.arange(tokenizer.alphabet.size))
    if word in tokens:
        return tokens.index(word)
    ids = tokenizer.encode_prompt(word)
    if len(ids) != 1:
        raise InputError(f"{word!r} is {len(ids)} tokens to this model; give exactly one.")
    if ids[0] == tokenizer.alphabet.unknown:
        raise InputError(f"{word!r} is not in the model's vocabulary; give a token that is.")
    return int(ids[0])
