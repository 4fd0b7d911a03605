"""Score streams of any length and batches of hypotheses, and measure perplexity."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm.errors import MAX_TOKENS, InputError, check_integer
from jaxlm.inference import blocks
from jaxlm.model import (
    Composite,
    Integers,
    Model,
    as_integers,
    as_rows,
    check_host_call,
    check_model,
    distribution_width,
    scoring_width,
    signature,
    unpadded_lengths,
)
from jaxlm.runtime import forks, meshes, tuning
from jaxlm.runtime.transfers import checked_stream, copy_to_host, to_host
from jaxlm.streams import PAD, Alphabet, as_stream, check_has_tokens, is_unknown, sentence_spans

# The smallest block that a stream is padded to. It holds nearly any sentence of words.
_SENTENCE = 64


@dataclass(frozen=True, eq=False)
class SentenceScores:
    """The scores of sentences, lines or records, as arrays of shape `[sentences]`.

    Attributes:
        log_prob: The natural log-probability of each sentence.
        tokens: The number of tokens that were predicted, including the sentence's end.
        oov: How many of those tokens are unknown.
    """

    log_prob: Float[np.ndarray, " sentences"]
    tokens: Int[np.ndarray, " sentences"]
    oov: Int[np.ndarray, " sentences"]

    @property
    def perplexity(self) -> Float[np.ndarray, " sentences"]:
        """The perplexity of each sentence, `exp(-log_prob / tokens)`."""
        return _perplexity(self.log_prob, self.tokens)


@dataclass(frozen=True)
class Evaluation:
    """Measures of how well a model predicts a corpus.

    Attributes:
        log_likelihood: The natural log-probability of the whole corpus.
        tokens: The number of tokens that were predicted, including the ends of sentences.
        oov: How many of those tokens are unknown.
        log_likelihood_excluding_oov: The sum over the known tokens only.
        num_bytes: The size of the text, or `None` if it is not known.
    """

    log_likelihood: float
    tokens: int
    oov: int
    log_likelihood_excluding_oov: float
    num_bytes: int | None

    @property
    def log_likelihood_per_token(self) -> float:
        """The mean natural log-probability of a token."""
        return self.log_likelihood / self.tokens

    @property
    def perplexity(self) -> float:
        """The perplexity over all tokens."""
        return float(_perplexity(self.log_likelihood, self.tokens))

    @property
    def perplexity_excluding_oov(self) -> float:
        """The perplexity over the known tokens."""
        return float(_perplexity(self.log_likelihood_excluding_oov, self.tokens - self.oov))

    @property
    def bits_per_token(self) -> float:
        """The cross-entropy in bits."""
        return -self.log_likelihood_per_token / math.log(2)

    @property
    def bits_per_byte(self) -> float | None:
        """The bits per byte of text, which is comparable across units if no token is unknown."""
        return self.bits_per_token * self.tokens / self.num_bytes if self.num_bytes else None


def score_tokens(
    model: Model, stream: Any, *, block_size: int | None = None, mesh: Mesh | None = None
) -> Float[np.ndarray, " _tokens"]:
    """Score every token of a stream of any length.

    This function runs on the host; its pure counterpart is `model.log_probs`. It checks the ids
    and scores them in blocks, so that device memory is bounded and few shapes are compiled.

    Args:
        model: Any model.
        stream: Ids of shape `[tokens]`, on the host or on a device.
        block_size: The number of new tokens in a block. The default suits the device.
        mesh: Devices over which to distribute the blocks.

    Returns:
        The natural log-probability of each token, and 0 for padding, of shape `[tokens]`.

    Examples:
        >>> uniform = mixtures.cache(jaxlm.Alphabet(4), 2)  # An empty cache is uniform.
        >>> np.exp(jaxlm.score_tokens(uniform, [3, jaxlm.PAD, 1]))
        array([0.25, 1.  , 0.25], dtype=float32)
    """
    stream = _checked("score_tokens", model, stream)
    if block_size is None:
        return Scorer(model, mesh)(stream)
    check_integer("`block_size`", block_size, 1)
    return Scorer(model, mesh).in_blocks(stream, block_size)


def score_sentences(model: Model, stream: Any, *, mesh: Mesh | None = None) -> SentenceScores:
    """Score each sentence of a stream, including its end. This function runs on the host.

    Args:
        model: Any model.
        stream: Ids of shape `[tokens]`.
        mesh: Devices over which to distribute the work.

    Returns:
        The sums of `score_tokens` over each sentence, in float64.
    """
    stream = _checked("score_sentences", model, stream)
    return sum_sentences(Scorer(model, mesh)(stream), to_host(stream), model.alphabet)


def evaluate(
    model: Model, stream: Any, *, num_bytes: int | None = None, mesh: Mesh | None = None
) -> Evaluation:
    """Measure a model's perplexity on a stream. This function runs on the host.

    Args:
        model: Any model.
        stream: Ids of shape `[tokens]`, with at least one token.
        num_bytes: The size of the text that the stream encodes, for `bits_per_byte`.
        mesh: Devices over which to distribute the work.

    Returns:
        The totals over the stream, summed in float64, and the measures derived from them.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 2), ngram.AddK(1))
        >>> result = jaxlm.evaluate(model, stream)
        >>> result.tokens, round(result.perplexity, 2)
        (6, 2.9)
    """
    if num_bytes is not None:
        check_integer("`num_bytes`", num_bytes, 1, 2**63 - 1)
    ids = _checked("evaluate", model, stream)
    stream = check_has_tokens(to_host(ids))
    return sum_corpus(Scorer(model, mesh)(ids), stream, model.alphabet, num_bytes)


def next_log_probs(model: Model, context: Any = ()) -> Float[np.ndarray, " vocabulary"]:
    """Predict the token that follows a context.

    This function runs on the host, and checks the ids. Its pure counterpart is
    `model.next_log_probs`.

    Args:
        model: Any model.
        context: A stream of any length. An empty one is the start of a sentence.

    Returns:
        The natural log-probability of every id, of shape `[alphabet.size]`.
    """
    check_model(model)
    check_host_call("next_log_probs", "call `model.next_log_probs(context)`", model, context)
    return np.asarray(_next_log_probs(signature(model), model, context_window(model, context)))


@forks.checked
def score_next(
    model: Model,
    hypotheses: Integers,
    lengths: Integers | None = None,
    *,
    candidates: Integers | None = None,
) -> Float[Array, "..."]:
    """Score the tokens that could follow each hypothesis in a batch. This function is pure.

    An id outside the model's alphabet scores minus infinity as a candidate, and starts a new
    sentence inside a hypothesis.

    Args:
        model: Any model.
        hypotheses: Ids of shape `[*batch, length]`.
        lengths: The number of ids in each hypothesis, broadcastable to `[*batch]`. By default a
            hypothesis ends at its last id that is not `PAD`.
        candidates: The only ids to score, of shape `[*batch, k]` or `[k]`. The cost for an n-gram
            model then does not depend on the size of its vocabulary.

    Returns:
        Natural log-probabilities of shape `[*batch, alphabet.size]`, or `[*batch, k]`.

    Examples:
        >>> model = mixtures.cache(jaxlm.Alphabet(4), 2)
        >>> jax.jit(jaxlm.score_next)(model, jnp.zeros((8, 5), int), candidates=[1, 2]).shape
        (8, 2)
    """
    check_model(model)
    ids = as_rows("hypotheses", hypotheses)
    batch = ids.shape[:-1]
    ends = None if lengths is None else _broadcast("lengths", lengths, batch)
    windows = _windows(model.context_size, model.alphabet.size, ids, ends)
    if candidates is None:
        return _next_log_probs(signature(model), model, windows)
    tokens = jnp.atleast_1d(as_integers("candidates", candidates))
    tokens = _broadcast("candidates", tokens, (*batch, tokens.shape[-1]))
    return _score_candidates(signature(model), model, windows, tokens)


def token_log_probs(
    model: Model,
    stream: Int[np.ndarray, " tokens"],
    token: int,
    places: Int[np.ndarray, " places"],
    mesh: Mesh | None = None,
) -> Float[np.ndarray, " places"]:
    """Return the log-probability that `token` would have at some places of a checked stream."""
    mesh = blocks.mesh_for(model, mesh)
    if isinstance(model, Composite):
        score = partial(token_log_probs, stream=stream, token=token, places=places, mesh=mesh)
        return model.score_by_parts(score, blocks.Positions(stream, mesh, places))
    alone, among_all = (model.context_size + 1) * scoring_width(model), distribution_width(model)
    query, width = (_alone, alone) if alone < among_all else (_among_all, among_all)
    found = blocks.query_positions(
        query, width, model, stream, np.int32(token), places=places, mesh=mesh
    )
    return np.concatenate([np.zeros(0), *(rows for _, rows in found)])


class Scorer:
    """Score checked streams with one model.

    Preparing takes longer than scoring a sentence, so a caller with many short streams keeps its
    scorer. The blocks follow the tuning that was current when the scorer was made.
    """

    def __init__(self, model: Model, mesh: Mesh | None = None) -> None:
        self.model, self.mesh, tuned = model, blocks.mesh_for(model, mesh), tuning.current()
        self._context, self._sizes = model.context_size, _block_sizes(model, tuned)
        # Tiles fit a CPU's cache. A sharded model's devices would have to synchronize for each one.
        tiled = tuned.scoring_tile and not (self.mesh and meshes.mesh_of(model))
        self._tile = max(tuned.scoring_tile or 0, 16 * self._context) if tiled else MAX_TOKENS
        # These sizes are one tile on one device, whose scores need no staging.
        self._short_sizes: list[int] = []
        if isinstance(model, Composite):
            self._parts = {id(part): Scorer(part, self.mesh) for part in model.models}
            return
        self._log_probs = blocks.BlockFunction(_log_probs, (model,), mesh=self.mesh)
        if self.mesh is None:
            longest = min(self._tile, tuned.direct_bytes // 4)
            self._short_sizes = [size for size in self._sizes if size <= longest]

    def __call__(self, stream: Any) -> Float[np.ndarray, " _tokens"]:
        """Score a stream. A short one skips the loop over blocks, which would double its time."""
        forks.check()
        context, length = self._context, len(stream)
        for size in self._short_sizes:
            if 0 < length <= size and isinstance(stream, np.ndarray):
                ids = np.empty((1, context + size), np.int32)
                ids.fill(PAD)
                ids[0, context : context + length] = stream
                return np.array(self._log_probs(ids), np.float32)[:length]
        return self.in_blocks(stream)

    def in_blocks(self, stream: Any, size: int | None = None) -> Float[np.ndarray, " _tokens"]:
        """Score a stream in blocks of `size` tokens, each made of one or more tiles."""
        model, mesh, overlap = self.model, self.mesh, self._context
        if isinstance(model, Composite):
            score = partial(Scorer.in_blocks, size=size) if size else Scorer.__call__
            parts, positions = self._parts, blocks.Positions(stream, mesh)
            mixed = model.score_by_parts(lambda part: score(parts[id(part)], stream), positions)
            return np.where(to_host(stream) == PAD, np.float32(0), mixed)
        if size is None:
            tokens = len(stream) / blocks.blocks_per_step(model, mesh)
            size = next((size for size in self._sizes if size >= tokens), self._sizes[-1])
        tiles = max(size // self._tile, 1)
        tile = size // tiles
        step = tiles * tile
        if mesh is not None or tiles > 1 or not _on_same_device(model, stream):
            stream = to_host(stream)
        if mesh is not None:
            blocks.check_same(mesh, "text", model, stream, step)
        scores = np.empty(-(-len(stream) // step) * step, np.float32)

        def block(start: int) -> Any:
            if isinstance(stream, jax.Array):
                return _block_on_device(stream, start, step, overlap)
            ids = blocks.with_context(stream, start, step, overlap)
            return sliding_window_view(ids, overlap + tile)[::tile]

        def store(start: int, result: Any) -> None:
            copy_to_host([result], [scores[start : start + step]])

        list(self._log_probs.map(block, range(0, len(stream), step), store))
        return scores[: len(stream)]


def sum_sentences(scores: np.ndarray, stream: np.ndarray, alphabet: Alphabet) -> SentenceScores:
    starts, stops = sentence_spans(stream, alphabet.boundary)
    unknown = is_unknown(stream, alphabet).nonzero()[0]
    return SentenceScores(
        log_prob=np.add.reduceat(scores, starts, dtype=np.float64),
        tokens=stops - starts,
        oov=unknown.searchsorted(stops) - unknown.searchsorted(starts),
    )


def sum_corpus(
    scores: np.ndarray, stream: np.ndarray, alphabet: Alphabet, num_bytes: int | None
) -> Evaluation:
    unknown = is_unknown(stream, alphabet)
    return Evaluation(
        log_likelihood=float(scores.sum(dtype=np.float64)),
        tokens=int(np.count_nonzero(stream != PAD)),
        oov=int(np.count_nonzero(unknown)),
        log_likelihood_excluding_oov=float(scores[~unknown].sum(dtype=np.float64)),
        num_bytes=num_bytes,
    )


def context_window(model: Model, context: Any) -> Int[np.ndarray, " size"]:
    """Check a context, and cut or pad it to `model.context_size`."""
    stream = as_stream(context, model.alphabet)
    return blocks.with_context(stream, len(stream), 0, model.context_size)


def _checked(name: str, model: Any, stream: Any) -> Array | np.ndarray:
    check_model(model)
    check_host_call(name, "call `model.log_probs(stream)`", model, stream)
    return checked_stream(stream, model.alphabet)


def _block_sizes(model: Model, tuned: tuning.Tuning) -> list[int]:
    """Return a few sizes for short streams in rising order, and then the one for the device."""
    least = max(model.context_size, _SENTENCE)
    sizes = [max(tuned.working_set // scoring_width(model), model.context_size, _SENTENCE // 2)]
    while sizes[0] > least:
        sizes.insert(0, max(sizes[0] // tuned.block_ratio, least))
    return sizes


def _on_same_device(model: Model, stream: Array | np.ndarray) -> bool:
    """Return whether the ids are on the model's device, and are few enough for int32 positions."""
    if not isinstance(stream, jax.Array) or len(stream) > MAX_TOKENS:
        return False
    leaves = (leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array))
    return all(leaf.devices() == stream.devices() for leaf in leaves)


@jax.jit(static_argnums=(2, 3))
def _block_on_device(stream: Array, start: int | Array, size: int, context: int) -> Array:
    """Compute `blocks.with_context` on the device, as one tile."""
    places = start + jnp.arange(-context, size, dtype=jnp.int32)
    return stream.at[places[None]].get(mode="fill", fill_value=PAD, wrap_negative_indices=False)


def _log_probs(model: Model, tiles: Int[Array, "tiles size"]) -> Array:
    """Score tiles that each start with their own context, and drop the context's scores."""
    context = model.context_size
    if len(tiles) > 1:
        return jax.lax.map(model.log_probs, tiles)[:, context:].ravel()
    with tuning.fusing() if tiles.size <= context + _SENTENCE else nullcontext():
        return model.log_probs(tiles[0])[context:]


@jax.jit(static_argnums=0)
def _next_log_probs(_signature: int, model: Model, contexts: Array) -> Array:
    query = model.next_log_probs
    for _ in range(contexts.ndim - 1):
        query = jax.vmap(query)
    return query(contexts)


@jax.jit(static_argnums=(0, 1))
def _windows(size: int, vocabulary: int, ids: Array, lengths: Array | None) -> Array:
    """Return the last `size` ids of each hypothesis, with `PAD` for those outside the alphabet."""
    *batch, width = ids.shape
    if lengths is None:
        lengths = unpadded_lengths(ids)
    places = jnp.minimum(lengths[..., None], width) + jnp.arange(-size, 0)
    padded = jnp.pad(ids, [(0, 0)] * len(batch) + [(1, 0)], constant_values=PAD)
    windows = jnp.take_along_axis(padded, jnp.maximum(places + 1, 0), axis=-1)
    return jnp.where((windows >= 0) & (windows < vocabulary), windows, PAD)


@jax.jit(static_argnums=0)
def _score_candidates(key: int, model: Model, windows: Array, tokens: Array) -> Array:
    """Score the candidates as one stream of n-grams, or from the distribution if that is faster."""
    size, known = model.context_size, (tokens >= 0) & (tokens < model.alphabet.size)
    tokens = jnp.where(known, tokens, 0)
    if tokens.shape[-1] * (size + 1) * scoring_width(model) > 64 * model.alphabet.size:
        scores = jnp.take_along_axis(_next_log_probs(key, model, windows), tokens, axis=-1)
    else:
        contexts = jnp.broadcast_to(windows[..., None, :], (*tokens.shape, size))
        grams = jnp.concatenate([contexts, tokens[..., None]], axis=-1)
        scores = model.log_probs(grams.ravel()).reshape(grams.shape)[..., -1]
    return jnp.where(known, scores, -jnp.inf)


def _broadcast(name: str, values: Integers, shape: tuple[int, ...]) -> Array:
    array = as_integers(name, values)
    try:
        return jnp.broadcast_to(array, shape)
    except (ValueError, TypeError):
        raise InputError(
            f"`{name}` has the shape {array.shape}; give {shape}, or a shape that broadcasts to it."
        ) from None


def _alone(model: Model, contexts: Array, _: Array, token: Array) -> Array:
    return score_next(model, contexts, model.context_size, candidates=token)[:, 0]


def _among_all(model: Model, contexts: Array, _: Array, token: Array) -> Array:
    return jax.vmap(model.next_log_probs)(contexts)[:, token]


def _perplexity(log_likelihood: Any, tokens: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.exp(-np.divide(log_likelihood, tokens))
