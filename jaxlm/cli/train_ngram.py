"""The commands `train ngram`, `skipgram`, `classes` and `topics`, `count` and `split`."""

import functools
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.startup import start_cluster, start_jax
from jaxlm.errors import MAX_BITS, MAX_ORDER, MIN_BITS, InputError, check_integer
from jaxlm.io import formats
from jaxlm.io.outputs import NO_ZEROS_IN_ARPA, guard, is_arpa_name, replacing

_CORPUS_HELP = "Text, tables, .npy ids, count files or folders; - is standard input."
_PRUNE_HELP = (
    "Drop n-grams seen at most N times. Give an N for each order, starting with unigrams. The "
    "values may not decrease, and the last one repeats."
)
_VALID_HELP = "Held-out text to score. The smoother's parameter, if it has one, is fitted to it."
_FIT_HELP = "Also fit the discounts of modified-kneser-ney or katz to --valid."
_CLASSES_HELP = (
    "The number of classes to induce, or a file with a token, a tab and a class on each line. The "
    "default is twice the square root of the vocabulary's size, and at most 200."
)

Corpus = Annotated[list[str], Argument(metavar="CORPUS", help=_CORPUS_HELP)]
Order = Annotated[
    int, Option(metavar="N", help=f"The length of the longest n-grams, from 1 to {MAX_ORDER}.")
]
Memory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="What each device may use to count a chunk, such as 500M or 2G. By default, a corpus "
        "that does not fit is counted in chunks that use half of the free memory.",
    ),
]
Bits = Annotated[
    int | None,
    Option(
        metavar="N",
        help=f"Pack the model, with weights of N bits, from {MIN_BITS} to {MAX_BITS}. With 8, it "
        "takes about a third of the space.",
    ),
]
Valid = Annotated[str | None, Option(metavar="FILE", help="Held-out text to score.")]


def train_ngram(
    corpus: Corpus,
    out: options.NgramOut,
    order: Order = 5,
    smoothing: options.Smoothing = "modified-kneser-ney",
    parameter: options.Parameter = None,
    valid: Annotated[str | None, Option(metavar="FILE", help=_VALID_HELP)] = None,
    fit_discounts: Annotated[bool, Option("--fit-discounts", help=_FIT_HELP)] = False,
    prune: Annotated[str | None, Option(metavar="N[,N...]", help=_PRUNE_HELP)] = None,
    bits: Bits = None,
    memory: Memory = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    cluster: options.Cluster,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train an n-gram model on text or count files."""
    from jaxlm import pipeline

    thresholds = None if prune is None else options.integers("--prune", prune, "0,0,1")
    inputs = options.input_paths(corpus, valid, vocabulary.vocab)
    # Starting JAX takes seconds on a GPU, so it normally happens while the text is read. It comes
    # first if there may be a job to join, or a bad device to refuse before any input is used up.
    start, mesh = functools.cache(lambda: start_cluster(device, cluster)), None
    if options.flags(cluster) or device not in ("auto", "cpu", "gpu") or "-" in inputs:
        _, mesh = start()
    out = models.check_output(out, inputs, tokens)
    check_bits(bits, out)
    if is_arpa_name(out) and smoothing == "mle":
        raise InputError(NO_ZEROS_IN_ARPA)
    if is_arpa_name(out) and vocabulary.bpe is not None:
        raise InputError("ARPA cannot hold the tokenizer that --bpe learns; use a .jaxlm file.")

    fallback = ""

    def report(stage: str, done: int, total: int) -> None:
        nonlocal fallback
        show(stage, done, total)
        if not stage.startswith("smoothing"):
            return
        from jaxlm import stages
        from jaxlm.ngram.fitting import free_parameters

        if stage == stages.SMOOTHING_ON_CPU:
            note("The counts do not fit the accelerator, so the CPU smooths them.")
            fallback = " for counting, then cpu"
        smoother = stages.choose_smoother(smoothing, None, order)
        if valid is None or free_parameters(smoother, fit_discounts):
            return
        if free_parameters(smoother, discounts=True):
            note(f"--valid is only scored. Add --fit-discounts to fit {smoothing} to it.")
        else:
            note(f"{smoothing} has no parameter to fit, so --valid is only scored.")

    with progress_bar() as show:
        text_model = pipeline.train_ngram(
            corpus,
            order,
            smoothing=smoothing,
            parameter=parameter,
            valid=valid,
            fit_discounts=fit_discounts,
            prune=thresholds,
            bits=bits,
            memory=memory,
            mesh=mesh,
            temp_dir=pipeline.folder_of(out),
            report=report,
            setup=start,
            **options.library_options(tokens, vocabulary, reading),
        )
        if text_model is None:  # Only the first process of a job gets the model.
            return
        show("saving", 0, 1)
        models.save(text_model, out, tokens)
    used, _ = start()
    print_record(models.describe(text_model, out) | {"device": used + fallback}, as_json)


def count(
    corpus: Corpus,
    out: Annotated[str, Option(metavar="COUNTS", help="The count file to write.")],
    order: Order = 5,
    memory: Memory = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    cluster: options.Cluster,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams, and save them for later training."""
    device, mesh = start_cluster(device, cluster)
    settings = options.library_options(tokens, options.Vocabulary(), reading)
    with progress_bar() as show:
        summary = jaxlm.count_ngrams(
            options.input_paths(corpus),
            out,
            order,
            memory=memory,
            mesh=mesh,
            report=show,
            **settings,
        )
    if summary is not None:
        print_record(models.describe_file(out) | summary | {"device": device}, as_json)


def train_skipgram(
    corpus: options.Corpus,
    out: options.Out,
    distances: Annotated[
        str, Option(metavar="N[,N...]", help="How far back each token of the context lies.")
    ] = "2,3",
    smoothing: options.Smoothing = "modified-kneser-ney",
    parameter: options.Parameter = None,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train an n-gram model whose context has gaps."""
    chosen = options.integers("--distances", distances, "1,3")
    inputs = options.input_paths(corpus, valid, vocabulary.vocab)
    out = models.check_output(out, inputs, tokens, arpa=False)
    device = start_jax(device)
    settings = options.library_options(tokens, vocabulary, reading)
    settings |= {"smoothing": smoothing, "parameter": parameter, "valid": valid}
    with progress_bar() as show:
        text_model = jaxlm.train_skipgram(corpus, chosen, report=show, **settings)
        text_model.save(out)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def train_classes(
    corpus: options.Corpus,
    out: options.Out,
    classes: Annotated[str | None, Option(metavar="N|FILE", help=_CLASSES_HELP)] = None,
    order: Order = 4,
    smoothing: options.Smoothing = "modified-kneser-ney",
    parameter: options.Parameter = None,
    valid: Valid = None,
    seed: options.Seed = 0,
    save_classes: Annotated[
        str | None, Option(metavar="FILE", help="Also write each token's class to this file.")
    ] = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train an n-gram model of word classes."""
    is_number = classes is not None and classes.removeprefix("-").isdecimal()
    chosen = int(classes) if classes and is_number else classes or None
    inputs = options.input_paths(corpus, valid, vocabulary.vocab, None if is_number else classes)
    out = models.check_output(out, inputs, tokens, arpa=False)
    if save_classes is not None:
        save_classes = guard(save_classes, formats.CLASSES, [*inputs, out])
    device = start_jax(device)
    from jaxlm.mixtures.classes import format_classes
    from jaxlm.runtime.transfers import to_host

    settings = options.library_options(tokens, vocabulary, reading)
    settings |= {"smoothing": smoothing, "parameter": parameter, "valid": valid, "seed": seed}
    with progress_bar() as show:
        text_model: Any = jaxlm.train_classes(corpus, chosen, order, report=show, **settings)
        text_model.save(out)
    if save_classes is not None:
        listing = format_classes(to_host(text_model.model.classes), text_model.tokenizer)
        with replacing(save_classes, formats.CLASSES) as scratch:
            scratch.write_bytes(listing.encode())
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def train_topics(
    corpus: options.Corpus,
    out: options.Out,
    topics: Annotated[
        int | None,
        Option(metavar="N", help="The number of topics. By default 16, or fewer for a short text."),
    ] = None,
    order: Order = 5,
    passage: Annotated[
        int, Option(metavar="N", help="The number of tokens in each passage that is clustered.")
    ] = 150,
    smoothing: options.Smoothing = "modified-kneser-ney",
    parameter: options.Parameter = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the models' weighting on.")
    ] = None,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train n-gram models of a corpus's topics."""
    inputs = options.input_paths(corpus, valid, vocabulary.vocab)
    out = models.check_output(out, inputs, tokens, arpa=False)
    device = start_jax(device)
    settings = options.library_options(tokens, vocabulary, reading)
    settings["passage"] = passage
    settings |= {"smoothing": smoothing, "parameter": parameter, "valid": valid, "seed": seed}
    with progress_bar() as show:
        text_model = jaxlm.train_topics(corpus, topics, order, report=show, **settings)
        text_model.save(out)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def split(
    corpus: options.Corpus,
    out: Annotated[
        str, Option(metavar="FOLDER", help="The folder for train.txt, valid.txt and test.txt.")
    ] = ".",
    valid: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for validation.")
    ] = 0.1,
    test: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of the lines for testing.")
    ] = 0.1,
    seed: options.Seed = 0,
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
    *,
    reading: options.Reading,
) -> None:
    """Split text into training, validation and test files."""
    paths = options.input_paths(corpus)
    written = jaxlm.split_files(
        paths, out, valid=valid, test=test, seed=seed, force=force, **vars(reading)
    )
    for path, lines in written.items():
        print(path, lines, sep="\t")


def check_bits(bits: int | None, out: str) -> None:
    """Check --bits before any work is done."""
    if bits is None:
        return
    check_integer("--bits", bits, MIN_BITS, MAX_BITS)
    if is_arpa_name(out):
        raise InputError("An ARPA file cannot be packed; leave out --bits, or use a .jaxlm file.")
