"""`jaxlm train loglinear`."""

from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.training import Training, Valid, train_and_save


def train_loglinear(
    corpus: options.Corpus,
    out: options.Out,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    context: Annotated[int, Option(metavar="N", help="Tokens of context.")] = 3,
    training: Training,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Train a log-linear model: a row of weights for each token at each place of the context."""

    def make(_key: Any, alphabet: "jaxlm.Alphabet", *_: Any) -> Any:
        from jaxlm.neural import log_linear

        return log_linear(alphabet, context=context)

    groups = tokens, vocabulary, reading, training, device, cluster
    train_and_save(make, corpus, out, valid, *groups, as_json)
