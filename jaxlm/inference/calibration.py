"""Measure how well a model's confidence matches its accuracy, and fit a temperature."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError, check_integer
from jaxlm.inference.blocks import query_positions
from jaxlm.model import Model, check_host_call, check_model, distribution_width
from jaxlm.streams import PAD, as_corpus

MAX_BINS = 1000
# The bounds of both the temperature and its inverse.
_LEAST, _MOST = 0.01, 100.0
# Newton's method squares its error, so the step after one this small would be lost in float32.
_LAST_STEP = 1e-3
_MAX_PASSES = 40


@dataclass(frozen=True, eq=False)
class Calibration:
    """A model's predictions, binned by confidence: the probability of the likeliest token.

    Bin `m` holds the confidences above `edges[m]` and up to `edges[m + 1]`.

    Attributes:
        counts: The number of predictions in each bin, of shape `[bins]`.
        confidences: The mean confidence in each bin, or NaN if the bin is empty.
        accuracies: How often the likeliest token was correct in each bin, or NaN if it is empty.
        log_likelihood: The natural log-probability of the stream.
    """

    counts: Int[np.ndarray, " bins"]
    confidences: Float[np.ndarray, " bins"]
    accuracies: Float[np.ndarray, " bins"]
    log_likelihood: float

    @property
    def edges(self) -> Float[np.ndarray, " edges"]:
        """The edges of the bins, of shape `[bins + 1]`."""
        return np.arange(len(self.counts) + 1) / len(self.counts)

    @property
    def tokens(self) -> int:
        """The total number of predictions."""
        return int(self.counts.sum())

    @property
    def confidence(self) -> float:
        """The mean confidence over all predictions."""
        return self._mean(self.confidences)

    @property
    def accuracy(self) -> float:
        """The fraction of predictions whose likeliest token was correct."""
        return self._mean(self.accuracies)

    @property
    def ece(self) -> float:
        """The expected calibration error: `Σ counts / tokens · |accuracies - confidences|`."""
        return self._mean(np.abs(self.accuracies - self.confidences))

    @property
    def perplexity(self) -> float:
        """The perplexity of the stream."""
        with np.errstate(over="ignore"):
            return float(np.exp(-self.log_likelihood / self.tokens))

    def _mean(self, values: Float[np.ndarray, " bins"]) -> float:
        return float(np.nansum(self.counts * values) / self.tokens)


def calibration(model: Model, stream: Any, *, bins: int = 15) -> Calibration:
    """Compare a model's confidence with its accuracy (Guo et al. 2017).

    This function runs on the host, and computes a whole distribution for every token.

    Args:
        model: Any model.
        stream: Held-out ids of shape `[tokens]`.
        bins: The number of equal ranges of confidence.

    Returns:
        The confidence and accuracy in each bin, and the expected calibration error.
    """
    check_integer("`bins`", bins, 1, MAX_BINS)
    stream, sums, log_likelihood = _checked("calibration", model, stream), np.zeros((3, bins)), 0.0
    for tokens, rows in query_positions(_top, distribution_width(model), model, stream):
        confidence, right, log_probs = rows[tokens != PAD].T.astype(np.float64)
        # Rounding must not lift an exact ratio of counts, such as 1/2, over the edge of its bin.
        places = np.clip(np.ceil(confidence * (1 - 1e-6) * bins).astype(int) - 1, 0, bins - 1)
        sums += [np.bincount(places, weights, bins) for weights in (None, confidence, right)]
        log_likelihood += float(log_probs.sum())
    with np.errstate(invalid="ignore"):
        confidences, accuracies = sums[1:] / sums[0]
    return Calibration(sums[0].astype(np.int64), confidences, accuracies, log_likelihood)


def fit_temperature(model: Model, stream: Any) -> float:
    """Find the temperature that maximizes the likelihood of held-out text.

    This function runs on the host. It ignores tokens whose probability is zero.

    Args:
        model: Any model.
        stream: Held-out ids of shape `[tokens]`.

    Returns:
        The temperature for `mixtures.Tempered`, between 0.01 and 100.
    """
    # The loss is convex in `β = 1/T`. Its slope is `Σ E[log P] - log P(token)` and its curvature
    # is `Σ Var[log P]`. Each pass over the stream takes one step of Newton's method, or bisects
    # the bracket if that step would leave it.
    stream, width = _checked("fit_temperature", model, stream), distribution_width(model)
    beta, low, high = 1.0, 0.0, math.inf
    for _ in range(_MAX_PASSES):
        blocks = query_positions(_moments, width, model, stream, np.float32(beta))
        sums = (rows.sum(0, np.float64) for _, rows in blocks)
        possible, target, mean, variance = sum(sums, np.zeros(4))
        if not possible:
            raise InputError("The model gives every token probability zero; use a smoothed one.")
        slope = mean - target
        if slope == 0:
            break
        low, high = (beta, high) if slope < 0 else (low, beta)
        # If the likeliest token is always correct, the loss has no minimum.
        step = slope / variance if target and variance else math.copysign(math.inf, slope)
        proposal = min(max(beta - step, _LEAST), _MOST)
        if abs(proposal - beta) <= _LAST_STEP * beta:
            beta = proposal
            break
        beta = proposal if low < proposal < high else math.sqrt(max(low, _LEAST) * min(high, _MOST))
    if beta in (_LEAST, _MOST):
        warnings.warn(
            f"The temperature stopped at its limit, {1 / beta:g}; fit it on more text, of the "
            "model's own kind, that the model was not trained on.",
            stacklevel=2,
        )
    return float(1 / beta)


def _checked(name: str, model: Any, stream: Any) -> Int[np.ndarray, " tokens"]:
    check_model(model)
    check_host_call(name, "use `mixtures.Tempered` or `model.next_log_probs`", model, stream)
    return as_corpus(stream, model.alphabet)


def _top(model: Model, contexts: Array, tokens: Array) -> Float[Array, "tokens 3"]:
    """Return the confidence, whether the prediction is correct, and the token's log-probability."""
    log_probs = jax.vmap(model.next_log_probs)(contexts)
    confidence = 1 / jnp.exp(log_probs - log_probs.max(1, keepdims=True)).sum(1)
    right = log_probs.argmax(1) == tokens
    return jnp.stack([confidence, right, log_probs[jnp.arange(len(tokens)), tokens]], 1)


def _moments(model: Model, contexts: Array, tokens: Array, beta: Array) -> Float[Array, "tokens 4"]:
    """Return 1, the token's logit, and the mean and variance of the logits under `beta`.

    The row is all zeros for padding and for a token whose probability is zero.
    """
    log_probs = jax.vmap(model.next_log_probs)(contexts)
    logits = log_probs - log_probs.max(1, keepdims=True)
    target, weights = logits[jnp.arange(len(tokens)), tokens], jnp.exp(beta * logits)
    logits = jnp.where(weights > 0, logits, 0)
    total = weights.sum(1)
    mean = (weights * logits).sum(1) / total
    variance = (weights * (logits - mean[:, None]) ** 2).sum(1) / total
    rows = jnp.stack([jnp.ones_like(mean), target, mean, variance], 1)
    return jnp.where(((tokens != PAD) & jnp.isfinite(target))[:, None], rows, 0)
