"""Whether a model is as sure as it is right, and the temperature that helps (Guo et al. 2017)."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError, check_integer
from jaxlm.inference.windows import distribution_width, each_block
from jaxlm.model import Model, check_model
from jaxlm.streams import PAD, as_corpus

MAX_BINS = 1000
# Both the temperature and its inverse are sought between these.
_LEAST, _MOST = 0.01, 100.0
# Newton's method squares its error, so the step after one this small would be lost in float32.
_LAST_STEP = 1e-3
_MAX_PASSES = 40


@dataclass(frozen=True, eq=False)
class Calibration:
    """Predictions, binned by the probability of their likeliest token. Bin `m` holds those above
    `edges[m]`, up to `edges[m + 1]`. The means of an empty bin are NaN.
    """

    counts: Int[np.ndarray, " bins"]
    confidences: Float[np.ndarray, " bins"]
    accuracies: Float[np.ndarray, " bins"]
    log_likelihood: float

    @property
    def edges(self) -> Float[np.ndarray, " edges"]:
        return np.arange(len(self.counts) + 1) / len(self.counts)

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def confidence(self) -> float:
        return self._mean(self.confidences)

    @property
    def accuracy(self) -> float:
        return self._mean(self.accuracies)

    @property
    def ece(self) -> float:
        """The expected calibration error: `Σ counts / tokens · |accuracies - confidences|`."""
        return self._mean(np.abs(self.accuracies - self.confidences))

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-self.log_likelihood / self.tokens))

    def _mean(self, values: Float[np.ndarray, " bins"]) -> float:
        return float(np.nansum(self.counts * values) / self.tokens)


def calibration(model: Model, stream: Any, *, bins: int = 15) -> Calibration:
    """Hold the probability of each position's likeliest token against how often it comes."""
    check_integer("The number of bins", bins, 1, MAX_BINS)
    stream, sums, log_likelihood = _checked(model, stream), np.zeros((3, bins)), 0.0
    for tokens, rows in each_block(_top, distribution_width(model), model, stream):
        confidence, right, log_probs = rows[tokens != PAD].T.astype(np.float64)
        # Rounding must not lift an exact ratio of counts, such as 1/2, over the edge of its bin.
        places = np.clip(np.ceil(confidence * (1 - 1e-6) * bins).astype(int) - 1, 0, bins - 1)
        sums += [np.bincount(places, weights, bins) for weights in (None, confidence, right)]
        log_likelihood += float(log_probs.sum())
    with np.errstate(invalid="ignore"):
        confidences, accuracies = sums[1:] / sums[0]
    return Calibration(sums[0].astype(np.int64), confidences, accuracies, log_likelihood)


def fit_temperature(model: Model, stream: Any) -> float:
    """The `T` under which `P^(1/T)`, renormalised, gives held-out text the greatest likelihood.

    The loss is convex in `β = 1/T`. Its slope is `Σ E[log P] - log P(token)` and its curvature
    `Σ Var[log P]`, so each pass over the stream makes one step of Newton's method, or if that
    would leave the bracket, bisects it. A token of probability zero has no say.
    """
    stream = _checked(model, stream)
    beta, low, high = 1.0, 0.0, math.inf
    for _ in range(_MAX_PASSES):
        blocks = each_block(_moments, distribution_width(model), model, stream, np.float32(beta))
        sums = (rows.sum(0, np.float64) for _, rows in blocks)
        possible, target, mean, variance = sum(sums, np.zeros(4))
        if not possible:
            raise InputError("The model gives every token probability zero; use a smoothed one.")
        slope = mean - target
        if slope == 0:
            break
        low, high = (beta, high) if slope < 0 else (low, beta)
        # If the likeliest token always comes, the loss falls for ever.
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


def _checked(model: Any, stream: Any) -> Int[np.ndarray, " tokens"]:
    check_model(model)
    return as_corpus(stream, model.alphabet)


def _top(model: Model, contexts: Array, tokens: Array) -> Float[Array, "tokens 3"]:
    """The confidence, whether the likeliest token came, and the log-probability of what did."""
    log_probs = jax.vmap(model.next_log_probs)(contexts)
    confidence = 1 / jnp.exp(log_probs - log_probs.max(1, keepdims=True)).sum(1)
    right = log_probs.argmax(1) == tokens
    return jnp.stack([confidence, right, log_probs[jnp.arange(len(tokens)), tokens]], 1)


def _moments(model: Model, contexts: Array, tokens: Array, beta: Array) -> Float[Array, "tokens 4"]:
    """1, the token's logit, and the mean and variance of the logits under `β`; or else zeros."""
    log_probs = jax.vmap(model.next_log_probs)(contexts)
    logits = log_probs - log_probs.max(1, keepdims=True)
    target, weights = logits[jnp.arange(len(tokens)), tokens], jnp.exp(beta * logits)
    logits = jnp.where(weights > 0, logits, 0)
    total = weights.sum(1)
    mean = (weights * logits).sum(1) / total
    variance = (weights * (logits - mean[:, None]) ** 2).sum(1) / total
    rows = jnp.stack([jnp.ones_like(mean), target, mean, variance], 1)
    return jnp.where(((tokens != PAD) & jnp.isfinite(target))[:, None], rows, 0)
