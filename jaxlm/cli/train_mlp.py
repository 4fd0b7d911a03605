"""`jaxlm train mlp`."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.corpus import input_paths, read_training_data
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_SEED
from jaxlm.storage.atomic import check_writable
from jaxlm.storage.names import is_arpa_name


def train_mlp(
    corpus: options.Corpus,
    out: options.Out,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text that picks the best epoch.")
    ] = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    context: Annotated[int, Option(metavar="N", help="Tokens of context.")] = 8,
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
    epochs: Annotated[int, Option(metavar="N", help="Passes over the corpus.")] = 10,
    batch_size: Annotated[int, Option(metavar="N", help="Tokens a step.")] = 512,
    learning_rate: Annotated[float, Option(metavar="X", help="Adam's peak rate.")] = 0.01,
    warmup: Annotated[
        float, Option(metavar="X", help="The share of steps before the peak.")
    ] = 0.05,
    weight_decay: Annotated[float, Option(metavar="X", help="Decoupled, on matrices.")] = 0.1,
    clip_norm: Annotated[float | None, Option(metavar="X", help="The largest gradient.")] = None,
    patience: Annotated[
        int, Option(metavar="N", help="Stop after N epochs that do not improve on --valid.")
    ] = 3,
    seed: options.Seed = 0,
    plot: Annotated[str | None, Option(metavar="PNG", help="Draw the loss history.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train a feed-forward network."""
    check_integer("--seed", seed, 0, MAX_SEED)
    inputs = input_paths(corpus, valid, vocabulary.vocab)
    models.check_output(out, inputs)
    if is_arpa_name(out):
        raise InputError("ARPA holds only n-gram models; use a name such as model.jaxlm.")
    if plot is not None:
        check_writable(plot, [*inputs, out])
    device = start_jax(device)
    import jax

    from jaxlm import neural
    from jaxlm.neural.recipe import check_recipe

    settings: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "warmup": warmup,
        "weight_decay": weight_decay,
        "clip_norm": clip_norm,
        "patience": patience,
    }
    recipe = neural.Recipe(**settings)
    check_recipe(recipe)
    with progress_bar() as show:
        show("reading", 0, 1)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        init_key, train_key = jax.random.split(jax.random.key(seed))
        model = neural.feed_forward(
            init_key,
            data.tokenizer.alphabet,
            context=context,
            embedding=embedding,
            hidden=hidden,
            activation=activation,
            tied=tied,
            dropout=dropout,
            initializer=initializer,
            dtype=dtype,
        )
        show("compiling", 0, 1)
        report = _reporter(show, epochs)
        run = neural.train(model, data.stream, train_key, recipe, data.valid, report=report)
    notes = {"training_tokens": data.tokens, **settings, "seed": seed}
    notes |= {"epochs_run": int(run.epochs), "best_epoch": int(run.best_epoch)}
    if data.valid is not None:
        notes["valid_perplexity"] = _exp(float(run.valid_loss[run.best_epoch - 1]))
    text_model = jaxlm.TextModel(run.model, data.tokenizer, notes)
    models.save(text_model, out, tokens)
    if plot is not None:
        from jaxlm.cli.plots import plot_history

        plot_history(run, plot)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def _reporter(
    show: Callable[[str, int, int], None], epochs: int
) -> Callable[["jaxlm.neural.Progress"], None]:
    """Move the bar after every call, and leave one line for each epoch."""

    def report(progress: "jaxlm.neural.Progress") -> None:
        line = f"epoch {progress.epoch}/{epochs}  loss {progress.loss:.4f}"
        show(line, progress.step, progress.steps)
        if progress.valid_loss is not None:
            line += f"  validation perplexity {_exp(progress.valid_loss):.6g}"
        if progress.step * epochs == progress.steps * progress.epoch:
            note(line)

    return report


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
