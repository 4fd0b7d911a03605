"""`jaxlm train mlp`."""

from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import options
from jaxlm.cli.training import Context, Training, Valid, train_and_save


def train_mlp(
    corpus: options.Corpus,
    out: options.Out,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    context: Context = 8,
    embedding: Annotated[int, Option(metavar="N", help="The size of an embedding.")] = 32,
    hidden: Annotated[
        list[int], Option(metavar="N", help="A hidden layer's width. Repeat it for more layers.")
    ] = [256],  # noqa: B006
    activation: Annotated[str, Option(metavar="relu|tanh", help="Of the hidden layers.")] = "relu",
    tied: Annotated[bool, Option("--tied", help="Reuse the embeddings for the output.")] = False,
    dropout: Annotated[float, Option(metavar="X", help="On embeddings and hidden layers.")] = 0.1,
    initializer: Annotated[str, Option(metavar="lecun|xavier", help="Of the weights.")] = "lecun",
    dtype: Annotated[
        str, Option(metavar="float32|bfloat16", help="Of the layers' arithmetic.")
    ] = "float32",
    negatives: Annotated[
        int | None, Option(metavar="N", help="Train on a softmax over N sampled tokens.")
    ] = None,
    training: Training,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Train a feed-forward network."""

    def make(key: Any, alphabet: "jaxlm.Alphabet") -> Any:
        from jaxlm.neural import feed_forward

        return feed_forward(
            key,
            alphabet,
            context=context,
            embedding=embedding,
            hidden=hidden,
            activation=activation,
            tied=tied,
            dropout=dropout,
            initializer=initializer,
            dtype=dtype,
        )

    groups = tokens, vocabulary, reading, training, device, cluster
    train_and_save(make, corpus, out, valid, *groups, as_json, negatives=negatives)
