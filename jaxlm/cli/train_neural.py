"""`jaxlm train mlp` and `jaxlm train loglinear`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.corpus import input_paths, read_training_data
from jaxlm.cli.models import check_flags
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.startup import start_cluster
from jaxlm.errors import MAX_SEED, check_integer
from jaxlm.io.formats import PLOT
from jaxlm.io.outputs import CHECKPOINTS, guard

# What `jaxlm train mlp` and `jaxlm train loglinear` share: their options, and the run.


def chosen(meaning: str, metavar: str = "N") -> Any:
    """An option whose default the library chooses, once the corpus has been read."""
    return Option(metavar=metavar, help=f"{meaning}  [default: to suit the corpus]")


Valid = Annotated[
    str | None,
    Option(metavar="FILE", help="Text that picks the best epoch, in place of --holdout."),
]


@dataclass(frozen=True)
class Training:
    """The options of a run. One that is `None` is left to `neural.default_recipe`."""

    optimizer: Annotated[
        str | None,
        Option(metavar="adam|sgd", help="The optimizer.  [default: adam; sgd for loglinear]"),
    ] = None
    epochs: Annotated[int | None, chosen("Passes over the corpus.")] = None
    batch_size: Annotated[int | None, chosen("Tokens in each step.")] = None
    learning_rate: Annotated[float | None, chosen("The peak learning rate.", "X")] = None
    warmup: Annotated[
        float | None,
        Option(metavar="X", help="The share of steps before the peak.  [default: 0.05]"),
    ] = None
    weight_decay: Annotated[float | None, chosen("Decoupled decay of the matrices.", "X")] = None
    clip_norm: Annotated[float | None, Option(metavar="X", help="The largest gradient.")] = None
    holdout: Annotated[
        float | None, chosen("Without --valid, the share of the corpus to validate on.", "X")
    ] = None
    patience: Annotated[
        int, Option(metavar="N", help="Stop after N epochs without a better validation loss.")
    ] = 3
    seed: options.Seed = 0
    plot: Annotated[str | None, Option(metavar="PNG", help="Draw the loss history.")] = None
    checkpoint: Annotated[
        str | None, Option(metavar="DIR", help="Save the run here. The same command resumes it.")
    ] = None
    checkpoint_every: Annotated[
        float | None, Option(metavar="SECONDS", help="Between saves.  [default: about 60]")
    ] = None

    def settings(self) -> dict[str, Any]:
        """The arguments of a `Recipe`."""
        others = "seed", "plot", "checkpoint", "checkpoint_every"
        return {name: x for name, x in vars(self).items() if name not in others}


def train_and_save(
    make: Callable[[Any, "jaxlm.Alphabet", int, str | None], Any],
    corpus: list[str],
    out: str,
    valid: str | None,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    training: Training,
    device: str,
    cluster: options.Cluster,
    as_json: bool,
    **more_settings: Any,
) -> None:
    """Train the model that `make(key, alphabet, tokens, checkpoint)` gives."""
    check_integer("--seed", training.seed, 0, MAX_SEED)
    check_flags(tokens, reading, vocabulary)
    settings = training.settings() | more_settings
    inputs = input_paths(corpus, valid, vocabulary.vocab)
    device, mesh = start_cluster(device, cluster)
    import jax

    from jaxlm import neural
    from jaxlm.neural.recipe import checked
    from jaxlm.neural.steps import plan
    from jaxlm.neural.training import check_saving
    from jaxlm.runtime.cluster import is_first
    from jaxlm.storage import codecs

    plot = training.plot if is_first() else None
    out = models.check_output(out, inputs, tokens, arpa=False)
    if plot is not None:
        plot = guard(plot, PLOT, [*inputs, out])
    init_key, train_key = jax.random.split(jax.random.key(training.seed))
    complete = partial(
        neural.default_recipe, recipe=neural.Recipe(**settings), has_valid=valid is not None
    )
    # Check every flag before the corpus is read, on the shapes of a model of two tokens.
    complete(jax.eval_shape(partial(make, init_key, jaxlm.Alphabet(2), 1, None)), 1)
    check_saving(training.checkpoint, training.checkpoint_every)
    folder = training.checkpoint if is_first() else None
    if folder is not None:
        _check_folder(folder, inputs, [out, plot or out])
    with _resumable(folder), progress_bar() as show:
        show("reading", 0, 1)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary, beside=out)
        alphabet, length = data.tokenizer.alphabet, len(data.stream)
        start = partial(make, init_key, alphabet, length, training.checkpoint)
        recipe = complete(outline := jax.eval_shape(start), length, checkpoint=training.checkpoint)
        plan(outline, length, checked(recipe), made=False, mesh=mesh)
        if recipe.holdout:
            note(f"Holding out about {100 * recipe.holdout:.2g}% of the corpus for validation.")
        show("compiling", 0, 1)
        run = neural.train(
            start(), data.stream, train_key, recipe, data.valid,
            report=_reporter(show, recipe.epochs), mesh=mesh,
            checkpoint=training.checkpoint, checkpoint_every=training.checkpoint_every,
        )  # fmt: skip
    notes = codecs.summarize(run.model) | {"training_tokens": data.tokens}
    del notes["kind"], notes["parameters"]  # what remains of the summary is the model's settings
    notes |= {name: getattr(recipe, name) for name in settings} | {"seed": training.seed}
    notes |= {"epochs_run": int(run.epochs), "best_epoch": int(run.best_epoch)}
    if data.valid is not None or recipe.holdout:
        notes["valid_perplexity"] = _exp(float(run.valid_loss[run.best_epoch - 1]))
    text_model = jaxlm.TextModel(run.model, data.tokenizer, notes)
    with _resumable(folder):
        models.save(text_model, out, tokens)
        if plot is not None:
            from jaxlm.applications.plots import plot_history

            plot_history(run, plot)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def _check_folder(folder: str, inputs: list[str], outputs: list[str]) -> None:
    """Before the corpus is read. Inside a corpus's folder, checkpoints would become its text."""
    from jaxlm.neural.checkpoint import last_step

    step = last_step(folder)
    guard(folder, CHECKPOINTS, [*inputs, *outputs])
    if step is not None:
        note(f"Found a checkpoint of step {step:,} in {folder}.")


@contextlib.contextmanager
def _resumable(folder: str | None) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, say how to go on."""
    from jaxlm.neural.checkpoint import last_step

    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if folder is not None and (step := last_step(folder)) is not None:
            note(f"Stopped. Step {step:,} is saved in {folder}; run the same command to resume.")
        raise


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


# `jaxlm train mlp`.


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


# `jaxlm train loglinear`.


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
