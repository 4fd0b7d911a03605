"""`jaxlm train mlp`."""

from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.training import Training, Valid, chosen, train_and_save


def train_mlp(
    corpus: options.Corpus,
    out: options.Out,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    context: Annotated[int | None, chosen("Tokens of context.")] = None,
    embedding: Annotated[int | None, chosen("The size of an embedding.")] = None,
    hidden: Annotated[
        list[int] | None, chosen("A hidden layer's width. Repeat it for more layers.")
    ] = None,
    activation: Annotated[str, Option(metavar="relu|tanh", help="Of the hidden layers.")] = "relu",
    tied: Annotated[
        bool | None,
        Option(
            "--tied/--untied",
            help="Reuse the embeddings for the output.  [default: to suit the corpus]",
        ),
    ] = None,
    dropout: Annotated[float | None, chosen("On embeddings and hidden layers.", "X")] = None,
    initializer: Annotated[str, Option(metavar="lecun|xavier", help="Of the weights.")] = "lecun",
    dtype: Annotated[
        str, Option(metavar="float32|bfloat16", help="Of the layers' arithmetic.")
    ] = "float32",
    negatives: Annotated[
        int | None, chosen("Train on a softmax over N sampled tokens, or over all with 0.")
    ] = None,
    training: Training,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Train a feed-forward network."""
    flags: dict[str, Any] = {
        "context": context,
        "embedding": embedding,
        "hidden": hidden or None,
        "activation": activation,
        "tied": tied,
        "dropout": dropout,
        "initializer": initializer,
        "dtype": dtype,
    }
    given = {name: value for name, value in flags.items() if value is not None}

    def make(key: Any, alphabet: "jaxlm.Alphabet", length: int, checkpoint: str | None) -> Any:
        from jaxlm.neural import default_network, feed_forward

        settings = default_network(alphabet, length, checkpoint=checkpoint) | given
        return feed_forward(key, alphabet, **settings)

    groups = tokens, vocabulary, reading, training, device, cluster
    train_and_save(make, corpus, out, valid, *groups, as_json, negatives=negatives)
