"""Pooled measures of how well a model predicts a corpus."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxlm.errors import check_integer
from jaxlm.inference.scoring import score_checked
from jaxlm.model import Model
from jaxlm.text.streams import PAD, check_has_tokens, is_unknown
from jaxlm.transfers import checked_stream, to_host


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
