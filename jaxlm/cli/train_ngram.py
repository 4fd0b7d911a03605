"""`jaxlm train ngram`."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import LifoQueue
from typing import Annotated, Any

from typer import Option

import jaxlm
from jaxlm.cli import count_files, counting, models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import TrainingData, given, input_paths, read_training_data
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.runtime import start_cluster
from jaxlm.cli.smoothing import SMOOTHINGS, Parameter, Smoothing
from jaxlm.cli.smoothing import smoother as named_smoother
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER
from jaxlm.storage.names import NO_ZEROS_IN_ARPA, is_arpa_name

_PRUNE_HELP = "Drop n-grams seen at most N times, by order from 1; the last N repeats."


def train_ngram(
    corpus: counting.Corpus,
    out: options.NgramOut,
    order: counting.Order = 5,
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the smoother's parameter on.")
    ] = None,
    prune: Annotated[str | None, Option(metavar="N[,N...]", help=_PRUNE_HELP)] = None,
    memory: counting.Memory = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    cluster: options.Cluster,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams, or add up count files, and smooth them."""
    check_integer("--order", order, 1, MAX_ORDER)
    budget = counting.budget(memory)
    check_flags(tokens, reading, vocabulary)  # this imports NumPy, so no two threads do at once
    joined = start_cluster(device, cluster) if options.flags(cluster) else None
    inputs = input_paths(corpus, valid, vocabulary.vocab)
    out = models.check_output(out, inputs, tokens)
    if is_arpa_name(out) and smoothing == "mle":
        raise InputError(NO_ZEROS_IN_ARPA)
    if is_arpa_name(out) and vocabulary.bpe is not None:
        raise InputError("ARPA cannot hold the tokenizer that --bpe learns; use a .jaxlm file.")

    with progress_bar() as show, ThreadPoolExecutor(1) as pool:
        # Starting JAX takes seconds on a GPU, and reading does not need it.
        started = pool.submit(
            lambda: (
                joined or start_cluster(device, cluster),
                named_smoother(smoothing, parameter, order),
                _thresholds(prune, order),
            )
        )
        # Checking these flags takes JAX, so reading waits unless they are known to be valid.
        # Standard input cannot be read again, so it also waits to see that the device exists.
        valid_flags = smoothing in SMOOTHINGS and parameter is None and prune is None
        if not valid_flags or device not in ("auto", "cpu", "gpu") or "-" in inputs:
            started.result()
        show("reading", 0, 1)
        how: dict[str, Any] = {"beside": out, "memory": budget, "own_share": True}
        data, lengths = None, LifoQueue[int]()
        compiled = pool.submit(_compile_ahead, started, lengths, order, budget)
        try:
            if not count_files.has_counts(*corpus):
                how["expect"] = partial(_pass_on, started, lengths)
                data = read_training_data(corpus, valid, reading, tokens, vocabulary, **how)
        finally:
            lengths.put(0 if data is None else len(data.stream))
        (device_name, mesh), smoother, thresholds = started.result()
        compiled.result()
        import jax

        from jaxlm import devices
        from jaxlm.ngram.merging import MODEL_BYTES
        from jaxlm.transfers import tree_to_host

        counter = counting.Counter(order, budget, mesh, MODEL_BYTES, show)
        if data is None:
            tokens = count_files.inherited(tokens, paths := count_files.listed(corpus), order)
            data, counts = _added_up(counter, paths, valid, reading, tokens, vocabulary, out)
        else:
            show("counting", 0, 1)
            counts = counter.counts(data)
        if data is None or counts is None:  # the first process does the rest
            return
        data = data._replace(stream=data.stream[:0].copy())
        show("smoothing", 0, 1)
        (home,) = counts._levels[0].counts.devices()
        if home != devices.current():
            device_name = f"{device_name} for counting, then {devices.describe(home)}"
            note("The counts do not fit the accelerator, so the CPU smooths them.")
        with jax.default_device(home):
            text_model = _smoothed(counts, data, smoothing, smoother, thresholds)
            del counts
            show("saving", 0, 1)
            # On the host, describing the model reads its sizes without compiling a program.
            text_model = replace(text_model, model=tree_to_host(text_model.model))
            models.save(text_model, out, tokens)
    print_record(models.describe(text_model, out) | {"device": device_name}, as_json)


def _pass_on(started: Future[Any], lengths: LifoQueue[int], length: int) -> None:
    """Pass on an estimate of the stream's length, or end the reading if JAX has failed to start."""
    if started.done():
        started.result()
    lengths.put(length)


def _compile_ahead(
    started: Future[Any], lengths: LifoQueue[int], order: int, budget: int | None
) -> None:
    """Once JAX is up, compile for the newest estimate of the stream's length."""
    (_, mesh), *_ = started.result()
    from jaxlm.ngram.counting import prepare

    if (tokens := lengths.get()) and mesh is None:
        prepare(tokens, order, budget)


def _added_up(
    counter: counting.Counter,
    paths: list[str],
    valid: str | None,
    reading: options.Reading,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    out: str,
) -> "tuple[TrainingData, jaxlm.ngram.Counts] | tuple[None, None]":
    """Count files hold every word, so the vocabulary is chosen once they are joined."""
    import numpy as np

    from jaxlm.applications.counted import ranked, restricted
    from jaxlm.ngram.merging import counts_of
    from jaxlm.text.corpora import encode_corpus

    models.refuse(options.flags(vocabulary), "count files, whose tokens are cut already", "--bpe")
    fixed = given(reading, tokens, vocabulary)
    held_out = None if valid is None else jaxlm.read_text(valid, **vars(reading))
    if (counted := counter.join(paths, reading, tokens, out)) is None:
        return None, None
    limits = vocabulary.min_count, vocabulary.max_vocab
    tokenizer, tally = restricted(counted, fixed) if fixed else ranked(counted, *limits)
    stream = None if held_out is None else encode_corpus(tokenizer, held_out)[0]
    total = int(tally.unigrams.sum())
    data = TrainingData(tokenizer, np.zeros(0, np.int32), stream, total, ranked=not fixed)
    return data, counts_of(tally, tokenizer.alphabet)


def _smoothed(
    counts: "jaxlm.ngram.Counts",
    data: TrainingData,
    smoothing: str,
    smoother: Any,
    thresholds: list[int] | None,
) -> "jaxlm.TextModel":
    from jaxlm import ngram
    from jaxlm.ngram.estimation import smooth
    from jaxlm.ngram.fitting import is_fittable

    if data.valid is not None:
        if not is_fittable(smoother):
            note(f"{smoothing} has no parameter to fit, so --valid is only scored.")
        smoother = ngram.fit(counts, smoother, data.valid)
    if thresholds is None:
        model, smoother = smooth(counts, smoother)
    else:
        if isinstance(smoother, ngram.ModifiedKneserNey):
            smoother = ngram.ModifiedKneserNey(ngram.modified_discounts(counts))
        data = _without_rare_words(data, counts, thresholds[0])
        size = data.tokenizer.alphabet.size
        model = ngram.prune_by_count(counts, thresholds, smoother, vocabulary_size=size)
    notes: dict[str, Any] = {"training_tokens": data.tokens, "smoothing": smoothing}
    notes |= {"prune": thresholds} if thresholds else {}
    for name, value in vars(smoother).items():
        notes[name] = value.tolist() if hasattr(value, "tolist") else value
    if data.valid is not None:
        notes["valid_perplexity"] = jaxlm.evaluate(model, data.valid).perplexity
    return jaxlm.TextModel(model, data.tokenizer, notes)


def _thresholds(prune: str | None, order: int) -> list[int] | None:
    from jaxlm.ngram.pruning import per_order_thresholds

    if prune is None:
        return None
    counts = prune.replace(",", " ").split()
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise InputError(f"--prune is {prune!r}; give counts with commas between, such as 0,0,1.")
    return per_order_thresholds([int(count) for count in counts], order)


def _without_rare_words(
    data: TrainingData, counts: "jaxlm.ngram.Counts", threshold: int
) -> TrainingData:
    """As in `lmplz`, a pruned unigram becomes unknown. A fixed vocabulary keeps all its ids."""
    from jaxlm.text.corpora import without_rare_tokens
    from jaxlm.transfers import to_host

    if not (data.ranked and threshold):
        return data
    tokenizer = without_rare_tokens(data.tokenizer, to_host(counts._levels[0].counts), threshold)
    if data.valid is not None:
        data.valid[data.valid >= tokenizer.alphabet.size] = tokenizer.alphabet.unknown
    return data._replace(tokenizer=tokenizer)
