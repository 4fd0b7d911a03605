"""Score a stream of any length, and pool the scores into measures such as perplexity."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm.errors import MAX_TOKENS, check_integer
from jaxlm.inference import blocks
from jaxlm.model import Ids, Model, scoring_width, signature
from jaxlm.runtime import meshes, tuning
from jaxlm.runtime.transfers import checked_stream, copy_to_host, to_host
from jaxlm.streams import PAD, Alphabet, as_stream, check_has_tokens, is_unknown, sentence_spans

# Score a stream of any length, in blocks of one shape.


@dataclass(frozen=True, eq=False)
class SentenceScores:
    """For each sentence: its natural log-probability, its predictions, and the unknown ones."""

    log_prob: Float[np.ndarray, " sentences"]
    tokens: Int[np.ndarray, " sentences"]
    oov: Int[np.ndarray, " sentences"]

    @property
    def perplexity(self) -> Float[np.ndarray, " sentences"]:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.exp(-self.log_prob / self.tokens)


def score_tokens(
    model: Model, stream: Any, *, block_size: int | None = None, mesh: Mesh | None = None
) -> Float[np.ndarray, " _tokens"]:
    """The natural log-probability of each token, and 0 for padding.

    The device sees `block_size` new tokens at a time, after the context that they need, so its
    memory is bounded and a few compilations serve every stream. The devices of a `mesh` take the
    blocks in turn.
    """
    return score_checked(model, checked_stream(stream, model.alphabet), block_size, mesh)


def score_checked(
    model: Model, stream: Any, block_size: int | None = None, mesh: Mesh | None = None
) -> Float[np.ndarray, " _tokens"]:
    """`score_tokens` of what `checked_stream` returns. Ids on the device are cut up there."""
    mesh = blocks.mesh_for(model, mesh)
    if hasattr(model, "score_by_parts"):  # a model made of models that need different blocks
        mixed = model.score_by_parts(
            partial(score_checked, stream=stream, block_size=block_size, mesh=mesh)
        )
        return np.where(to_host(stream) == PAD, np.float32(0), mixed)
    overlap = model.context_size
    if block_size is None:
        block_size = _block_size(model, -(-len(stream) // blocks.mesh_width(model, mesh)))
    check_integer("The block size", block_size, 1)
    tuned, tiles = tuning.current(), 1
    if tuned.scoring_tile and not meshes.holding(model):  # whose devices would meet for every tile
        tiles = max(block_size // max(tuned.scoring_tile, 16 * overlap), 1)
    tile = block_size // tiles
    block_size = tiles * tile
    scores = np.empty(-(-len(stream) // block_size) * block_size, np.float32)
    if mesh is not None or tiles > 1 or not _is_beside(model, stream):
        stream = to_host(stream)

    def block(start: int) -> Any:
        if isinstance(stream, jax.Array):
            return _block_on_device(stream, start, block_size, overlap)
        ids = with_context(stream, start, block_size, overlap)
        return sliding_window_view(ids, overlap + tile)[::tile]

    starts = range(0, len(stream), block_size)
    if mesh is not None:
        blocks.check_same(mesh, "text", model, stream, block_size)
        static = (signature(model),)
        results = blocks.each_result(mesh, _log_probs, static, (model,), block, starts)
        for start, result in zip(starts, results, strict=True):
            scores[start : start + block_size] = result
        return scores[: len(stream)]
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):
        model = jax.device_put(model)
    if not len(stream):
        return scores
    if len(scores) == block_size:
        copy_to_host([_log_probs(signature(model), model, block(0))], [scores])
        return scores[: len(stream)]
    # Compiled here, because JAX's settings, such as the matmul precision, belong to one thread.
    score = _log_probs.lower(signature(model), model, block(0)).compile()

    def fill(start: int) -> None:
        copy_to_host([score(model, block(start))], [scores[start : start + block_size]])

    with ThreadPoolExecutor(tuned.threads) as pool:
        list(pool.map(tuning.carried(fill), starts))
    return scores[: len(stream)]


def score_sentences(model: Model, stream: Any, *, mesh: Mesh | None = None) -> SentenceScores:
    """The score of each sentence of a stream, its end included, summed in float64."""
    stream = checked_stream(stream, model.alphabet)
    return sum_sentences(score_checked(model, stream, mesh=mesh), to_host(stream), model.alphabet)


def sum_sentences(scores: np.ndarray, stream: np.ndarray, alphabet: Alphabet) -> SentenceScores:
    starts, stops = sentence_spans(stream, alphabet.boundary)
    unknown = np.flatnonzero(is_unknown(stream, alphabet))
    return SentenceScores(
        log_prob=np.add.reduceat(scores, starts, dtype=np.float64),
        tokens=stops - starts,
        oov=np.diff(np.searchsorted(unknown, stops), prepend=0),
    )


def next_log_probs(model: Model, context: Any = ()) -> Float[np.ndarray, " vocabulary"]:
    """The natural log-probability of every token after `context`, whose ids are checked."""
    return np.asarray(_next_log_probs(signature(model), model, context_window(model, context)))


def context_window(model: Model, context: Any) -> Int[np.ndarray, " size"]:
    """Check a context, and cut or pad it to the one length that the model reads."""
    size = model.context_size
    padded = np.pad(as_stream(context, model.alphabet), (size, 0), constant_values=PAD)
    return padded[len(padded) - size :]


def with_context(stream: np.ndarray, start: int, size: int, context: int) -> np.ndarray:
    """`size` ids from `start`, after the `context` ids before. Outside the stream is padding."""
    ids = np.full(context + size, PAD, np.int32)
    real = stream[max(start - context, 0) : start + size]
    ids[max(context - start, 0) :][: len(real)] = real
    return ids


def _is_beside(model: Model, stream: Array | np.ndarray) -> bool:
    """Whether the ids are on the one device that has the model, and have 32-bit positions."""
    if not isinstance(stream, jax.Array) or len(stream) > MAX_TOKENS:
        return False
    leaves = (leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array))
    return all(leaf.devices() == stream.devices() for leaf in leaves)


def _block_size(model: Model, tokens: int) -> int:
    """What suits the device, or less if that holds the stream."""
    step = tuning.current().block_ratio
    least = max(model.context_size, 32)
    size = max(tuning.current().working_set // scoring_width(model), least)
    while size // step >= max(tokens, least):
        size //= step
    return size


@jax.jit(static_argnums=(2, 3))
def _block_on_device(stream: Array, start: int | Array, size: int, context: int) -> Array:
    """`with_context`, as one tile."""
    places = start + jnp.arange(-context, size, dtype=jnp.int32)
    return stream.at[places[None]].get(mode="fill", fill_value=PAD, wrap_negative_indices=False)


@jax.jit(static_argnums=0)
def _log_probs(_signature: int, model: Model, tiles: Int[Array, "tiles size"]) -> Array:
    """Each tile starts with the context that it needs."""
    scores = jax.lax.map(model.log_probs, tiles) if len(tiles) > 1 else model.log_probs(tiles[0])
    return scores[..., model.context_size :].ravel()


@jax.jit(static_argnums=0)
def _next_log_probs(_signature: int, model: Model, context: Ids) -> Array:
    return model.next_log_probs(context)


# Pooled measures of how well a model predicts a corpus.


@dataclass(frozen=True)
class Evaluation:
    """Totals over `tokens` predictions, `oov` of them unknown. Likelihoods are natural logs."""

    log_likelihood: float
    tokens: int
    oov: int
    log_likelihood_excluding_oov: float
    num_bytes: int | None

    @property
    def log_likelihood_per_token(self) -> float:
        return self.log_likelihood / self.tokens

    @property
    def perplexity(self) -> float:
        return _perplexity(self.log_likelihood, self.tokens)

    @property
    def perplexity_excluding_oov(self) -> float:
        return _perplexity(self.log_likelihood_excluding_oov, self.tokens - self.oov)

    @property
    def bits_per_token(self) -> float:
        """The cross-entropy."""
        return -self.log_likelihood_per_token / math.log(2)

    @property
    def bits_per_byte(self) -> float | None:
        """Comparable across units when no token is unknown. `None` without the text's size."""
        return self.bits_per_token * self.tokens / self.num_bytes if self.num_bytes else None


def evaluate(
    model: Model, stream: Any, *, num_bytes: int | None = None, mesh: Mesh | None = None
) -> Evaluation:
    """Score a stream, summing in float64. `num_bytes` is the size of the text behind it."""
    if num_bytes is not None:
        check_integer("The number of bytes", num_bytes, 1, 2**63 - 1)
    ids = checked_stream(stream, model.alphabet)
    stream = check_has_tokens(to_host(ids))
    scores, unknown = score_checked(model, ids, mesh=mesh), is_unknown(stream, model.alphabet)
    return Evaluation(
        log_likelihood=float(scores.sum(dtype=np.float64)),
        tokens=int(np.count_nonzero(stream != PAD)),
        oov=int(np.count_nonzero(unknown)),
        log_likelihood_excluding_oov=float(scores[~unknown].sum(dtype=np.float64)),
        num_bytes=num_bytes,
    )


def _perplexity(log_likelihood: float, tokens: int) -> float:
    with np.errstate(all="ignore"):
        return float(np.exp(-np.float64(log_likelihood) / tokens))
