"""`jaxlm train loglinear`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.training import (
    BatchSize,
    Context,
    Epochs,
    Optimizer,
    Training,
    Valid,
    by_optimizer,
    train_and_save,
)


@dataclass(frozen=True)
class RowTraining(Training):
    """Other defaults. A step costs only its own rows, so small batches are no slower."""

    RATES: ClassVar = {"adam": 0.01, "sgd": 10.0}
    DECAYS: ClassVar = {"adam": 0.0, "sgd": 0.0}

    optimizer: Optimizer = "sgd"
    epochs: Epochs = 2
    batch_size: BatchSize = 16
    learning_rate: Annotated[float | None, by_optimizer("The peak rate.", RATES)] = None
    weight_decay: Annotated[float | None, by_optimizer("Of the rows in a step.", DECAYS)] = None


def train_loglinear(
    corpus: options.Corpus,
    out: options.Out,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    context: Context = 3,
    training: RowTraining,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Train a log-linear model: a row of weights for each token at each place of the context."""

    def make(_: Any, alphabet: "jaxlm.Alphabet") -> Any:
        from jaxlm.neural import log_linear

        return log_linear(alphabet, context=context)

    groups = tokens, vocabulary, reading, training, device, cluster
    train_and_save(make, corpus, out, valid, *groups, as_json)
