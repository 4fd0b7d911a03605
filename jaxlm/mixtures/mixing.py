"""Check models for mixing, and fit the weights and the caches' settings by EM."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.errors import InputError, check_interval
from jaxlm.inference.scoring import score_tokens
from jaxlm.mixtures import cache_model
from jaxlm.mixtures.cache_model import Cache
from jaxlm.mixtures.gated import with_gate
from jaxlm.mixtures.mixture import Mixture
from jaxlm.model import Model, check_host_call
from jaxlm.ngram.index import capacity
from jaxlm.ngram.packed import renormalized
from jaxlm.streams import PAD, as_corpus

_MAX_STEPS = 5000
_TOLERANCE = 1e-6
# The cache decays to choose from. The first remembers about two tokens, and the last never forgets.
_DECAYS = (*(1 - 0.5**n for n in range(1, 13)), 1.0)


def mix(
    models: Iterable[Any],
    valid: Any = None,
    *,
    weights: Any = None,
    cache: int | Iterable[int] | None = None,
    gate: bool = False,
) -> Mixture:
    """Interpolate models of one alphabet. This function runs on the host.

    An n-gram model that does not sum to one is renormalized first.

    Args:
        models: The models to mix. For `TextModel`s, use `jaxlm.mix`.
        valid: Held-out ids of shape `[tokens]`, on which to fit the weights.
        weights: Weights that add up to 1, to use instead of fitted ones. The caches' come last.
        cache: Add a `Cache` of this many tokens after the models, or one for each of several sizes.
            Their settings are fitted on `valid`, if that is given.
        gate: Make the weights depend on the context, through a small network fitted on `valid`.
            Each cache then becomes two models, one of unigrams and one of bigrams.

    Returns:
        The mixture, with weights that add up to 1. With `gate` it is a `GatedMixture`, unless the
        gate does not help on a held-out part of `valid`, which gives a warning.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["a b", "a c"])
        >>> model = ngram.estimate(ngram.count(stream, tokenizer.alphabet, 2), ngram.AddK(1))
        >>> mixtures.mix([model], weights=[0.75, 0.25], cache=100).weights.tolist()
        [0.75, 0.25]
    """
    models, weights = list(models), list(weights) if isinstance(weights, Iterator) else weights
    check_host_call("mix", "call `Mixture(models, weights)`", models, valid, weights)
    sizes = cache_sizes(cache)
    check_request(len(models), valid is not None, weights, sizes, gate)
    if not all(isinstance(model, Model) for model in models):
        raise InputError("`mixtures.mix` takes models of ids; give TextModels to jaxlm.mix.")
    if len(alphabets := dict.fromkeys(model.alphabet for model in models)) > 1:
        raise InputError(
            f"The models have {' and '.join(map(str, alphabets))}; train them with one tokenizer, "
            "or give TextModels to jaxlm.mix, which joins vocabularies."
        )
    parts, alphabet = [*map(renormalized, models)], models[0].alphabet
    caches = [cache_model.cache(alphabet, size) for size in sizes]
    if valid is None or (weights is not None and not caches):
        return _mixture([*parts, *caches], weights)
    valid = as_corpus(valid, alphabet)
    scores = [score_tokens(model, valid) for model in parts]
    halves: list[Cache] = []
    fitted = None if caches else _fit(scores, valid).weights
    for start in caches:
        best = _fit_cache(start, scores, valid)
        halves, scores, fitted = halves + best.halves, scores + best.scores, best.fit.weights
    if gate:
        return with_gate(_mixture([*parts, *halves], fitted), valid, scores)
    own, pairs = np.split(np.asarray(fitted, np.float64), [len(parts)])
    pairs = pairs.reshape(-1, 2)
    caches = [_joined(half, *pair) for half, pair in zip(halves[::2], pairs, strict=True)]
    return _mixture([*parts, *caches], [*own, *pairs.sum(axis=1)] if weights is None else weights)


def cache_sizes(cache: Any) -> list[int]:
    """Return the argument `cache` of `mix` as a list."""
    if cache is None:
        return []
    return list(cache) if np.iterable(cache) and not isinstance(cache, str) else [cache]


def check_request(
    models: int, has_valid: bool, weights: Any, caches: list[int], gate: bool
) -> None:
    """Check the arguments of `mix` that can be checked before any model is loaded."""
    if not models:
        raise InputError("There is no model to mix; give at least one.")
    for size in caches:
        cache_model.check_size(size, "`cache`")
    if gate and weights is not None:
        raise InputError("`gate` fits weights that depend on the context, so leave out `weights`.")
    if gate and not has_valid:
        raise InputError("`gate` needs `valid`, held-out text to fit the gate on.")
    if gate and models + len(caches) < 2:
        raise InputError("`gate` has only one model to choose from; add another, or a `cache`.")
    if weights is None:
        if not has_valid:
            raise InputError(
                "Give `valid`, held-out text to fit the weights on, or give `weights`."
            )
        return
    if np.shape(weights) != (wanted := models + len(caches),):
        whose = "the cache's" if len(caches) == 1 else "each cache's"
        order = "one for each model" + (f", and then {whose}" if caches else "")
        raise InputError(f"There are {np.size(weights)} weights; give {wanted}: {order}.")
    for weight in weights:
        check_interval("A weight", float(weight), 0, 1, "[]")
    if abs((total := float(np.sum(weights))) - 1) > 0.011:  # This accepts 0.33 three times.
        raise InputError(f"The weights add up to {total:g}; give weights that add up to 1.")


def _mixture(models: list[Any], weights: Any) -> Mixture:
    weights = np.asarray(weights, np.float64)
    return Mixture(tuple(models), jnp.asarray(weights / weights.sum(), jnp.float32))


class _Fit(NamedTuple):
    weights: Any
    log_likelihood: Array


class _CacheFit(NamedTuple):
    """A cache as two models, one of unigrams and one of bigrams, which EM weighs separately."""

    halves: list[Cache]
    scores: list[np.ndarray]
    fit: _Fit


def _fit_cache(start: Cache, others: list[np.ndarray], valid: np.ndarray) -> _CacheFit:
    """Find by hill climbing the decay that adds most to the other models' scores."""
    fits: dict[int, _CacheFit] = {}

    def likelihood(n: int) -> float:
        if n not in fits:
            halves = [
                cache_model.cache(start.alphabet, start.size, decay=_DECAYS[n], bigram_weight=x)
                for x in (0, 1)
            ]
            scores = [score_tokens(half, valid) for half in halves]
            fits[n] = _CacheFit(halves, scores, _fit(others + scores, valid))
        return float(fits[n].fit.log_likelihood)

    best, last = len(_DECAYS) // 2, None
    while best != last:
        near = [n for n in (best, best - 1, best + 1) if 0 <= n < len(_DECAYS)]
        best, last = max(near, key=likelihood), best
    return fits[best]


def _joined(half: Cache, unigrams: float, bigrams: float) -> Cache:
    """Return the one cache that is the mixture of two halves with these weights."""
    total = unigrams + bigrams
    return replace(half, bigram_weight=jnp.float32(bigrams / total if total else 0.5))


def _fit(scores: list[np.ndarray], valid: np.ndarray) -> _Fit:
    table = np.stack(scores)[:, valid != PAD]
    padding = capacity(table.shape[1]) - table.shape[1]
    return _maximize(np.pad(table, [(0, 0), (0, padding)], constant_values=-np.inf))


@jax.jit
def _maximize(log_probs: Float[Array, "models tokens"]) -> _Fit:
    """Run EM: a model's next weight is its mean posterior probability over the tokens.

    A token that every model gives probability zero is ignored.
    """
    largest = log_probs.max(axis=0)
    possible = largest > -jnp.inf
    probs = jnp.where(possible, jnp.exp(log_probs - largest), 1)

    def mixed(weights: Array) -> Array:
        return jnp.sum(weights[:, None] * probs, axis=0)

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, weights, _ = carry
        counts = weights * jnp.sum(probs / mixed(weights), axis=1, where=possible)
        return steps + 1, jnp.where(possible.any(), counts / counts.sum(), weights), weights

    def moving(carry: tuple[Array, Array, Array]) -> Array:
        steps, weights, before = carry
        return (steps < _MAX_STEPS) & (jnp.abs(weights - before).max() > _TOLERANCE)

    equal = jnp.full(len(probs), 1 / len(probs), jnp.float32)
    _, weights, _ = jax.lax.while_loop(moving, step, (jnp.int32(0), equal, 0 * equal))
    return _Fit(weights, jnp.mean(largest + jnp.log(mixed(weights)), where=possible))
