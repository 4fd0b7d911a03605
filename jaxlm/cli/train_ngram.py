"""`jaxlm count` and `jaxlm train` for the count models: ngram, skipgram and classes."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from queue import LifoQueue
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.corpus import TrainingData, given, input_paths, read_training_data
from jaxlm.cli.models import check_flags, is_count_file
from jaxlm.cli.options import Parameter, Reading, Smoothing, Tokens, Vocabulary, named_smoother
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.startup import start_cluster, start_jax
from jaxlm.errors import (
    MAX_ORDER,
    MAX_SEED,
    MIN_MEMORY,
    SMOOTHINGS,
    InputError,
    check_integer,
)
from jaxlm.io import formats
from jaxlm.io.outputs import NO_ZEROS_IN_ARPA, guard, is_arpa_name, replacing

if TYPE_CHECKING:
    import jaxlm.ngram.counting.count_file
    import jaxlm.ngram.counting.merge

# What `jaxlm count` and `jaxlm train ngram` share: from text and count files to counts.

Corpus = Annotated[
    list[str],
    Argument(metavar="CORPUS...", help="Text, tables, .npy ids, counts or folders; - is stdin."),
]
Order = Annotated[int, Option(metavar="N", help=f"From 1 to {MAX_ORDER}.")]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="What each device may use to count a chunk, such as 500M or 2G."),
]


@dataclass(frozen=True)
class Counter:
    """The settings of a count. Of many processes, the first gets the result and the rest None."""

    order: int
    memory: int | None
    mesh: Any
    # The peak of what will be done with the counts, for each n-gram.
    row_bytes: int
    show: Callable[[str, int, int], None]

    def counts(self, data: TrainingData) -> "jaxlm.ngram.Counts | None":
        from jaxlm import ngram
        from jaxlm.ngram.counting.merge import counts_of
        from jaxlm.runtime.cluster import is_first, process_count

        alphabet = data.tokenizer.alphabet
        if process_count() == 1:
            how = {"memory": self.memory, "mesh": self.mesh, "report": self._report}
            return ngram.count(data.stream, alphabet, self.order, **how)
        tally = self._tally(data)
        return counts_of(tally, alphabet) if is_first() else None

    def join(
        self, paths: list[str], reading: Reading, tokens: Tokens, out: str
    ) -> "jaxlm.ngram.counting.count_file.Counted | None":
        """Texts and count files, in their order. Long texts wait on the disk that `out` is on."""
        from jaxlm.ngram.counting import count_file
        from jaxlm.applications.counted import joined
        from jaxlm.runtime.cluster import is_first

        def count(texts: list[str]) -> count_file.Counted:
            self.show("reading", 0, 1)
            how: dict[str, Any] = {"memory": self.memory, "ranked": False, "own_share": True}
            data = read_training_data(texts, None, reading, tokens, Vocabulary(), beside=out, **how)
            return count_file.Counted(data.tokenizer, self._tally(data))

        def parts() -> Iterator[tuple[str, count_file.Counted]]:
            for counted, some in groupby(paths, is_count_file):
                if not counted:
                    yield (texts := [*some])[0], count(texts)
                for path in some if counted and is_first() else ():
                    self.show(f"reading {path}", 0, 1)
                    yield path, count_file.load(path, self.order)

        if is_first():
            return joined(parts())
        deque(parts(), 0)
        return None

    def _tally(self, data: TrainingData) -> "jaxlm.ngram.counting.merge.Tally":
        from jaxlm.ngram.counting.chunked import Chunks
        from jaxlm.runtime import meshes

        alphabet, mesh = data.tokenizer.alphabet, meshes.flat(self.mesh)
        chunks = Chunks(data.stream, alphabet, self.order, self.memory, mesh, own_share=True)
        chunks.check_size(self.row_bytes)
        return chunks.tally(self._report, everywhere=False)

    def _report(self, progress: "jaxlm.ngram.Progress") -> None:
        self.show("counting", sum(progress.loads), progress.tokens)


def memory_budget(memory: str | None) -> int | None:
    """In bytes. As in `lmplz` and `sort`, the units are powers of 1,024."""
    if memory is None:
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?) ?(?:([KMGT])i?)?B?", memory, re.I | re.A)
    size = int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper())) if found else 0
    if size < MIN_MEMORY:
        least = f"{MIN_MEMORY >> 10}K"
        raise InputError(f"--memory is {memory!r}; give {least} or more, such as 500M or 2G.")
    return min(size, 2**62)


# The smoother that a command's flags name.

# `jaxlm train ngram`.

_PRUNE_HELP = "Drop n-grams seen at most N times, by order from 1; the last N repeats."


def train_ngram(
    corpus: Corpus,
    out: options.NgramOut,
    order: Order = 5,
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the smoother's parameter on.")
    ] = None,
    prune: Annotated[str | None, Option(metavar="N[,N...]", help=_PRUNE_HELP)] = None,
    memory: Memory = None,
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
    budget = memory_budget(memory)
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
            if not models.has_counts(*corpus):
                how["expect"] = partial(_pass_on, started, lengths)
                data = read_training_data(corpus, valid, reading, tokens, vocabulary, **how)
        finally:
            lengths.put(0 if data is None else len(data.stream))
        (device_name, mesh), smoother, thresholds = started.result()
        compiled.result()
        import jax

        from jaxlm.ngram.counting.merge import MODEL_BYTES
        from jaxlm.runtime import devices
        from jaxlm.runtime.transfers import tree_to_host

        counter = Counter(order, budget, mesh, MODEL_BYTES, show)
        if data is None:
            tokens = models.inherited(tokens, paths := models.listed(corpus), order)
            data, counts = _added_up(counter, paths, valid, reading, tokens, vocabulary, out)
        else:
            show("counting", 0, 1)
            counts = counter.counts(data)
        if data is None or counts is None:  # the first process does the rest
            return
        data = data._replace(stream=data.stream[:0].copy())
        show("smoothing", 0, 1)
        (home,) = counts.levels[0].counts.devices()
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
    from jaxlm.ngram.counting.count import prepare

    if (tokens := lengths.get()) and mesh is None:
        prepare(tokens, order, budget)


def _added_up(
    counter: Counter,
    paths: list[str],
    valid: str | None,
    reading: options.Reading,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    out: str,
) -> "tuple[TrainingData, jaxlm.ngram.Counts] | tuple[None, None]":
    """Count files hold every word, so the vocabulary is chosen once they are joined."""
    import numpy as np

    from jaxlm.ngram.counting.merge import counts_of
    from jaxlm.applications.counted import ranked, restricted
    from jaxlm.text.corpus import encode_corpus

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
    from jaxlm.ngram.estimation import is_fittable, smooth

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
    from jaxlm.runtime.transfers import to_host
    from jaxlm.text.corpus import without_rare_tokens

    if not (data.ranked and threshold):
        return data
    tokenizer = without_rare_tokens(data.tokenizer, to_host(counts.levels[0].counts), threshold)
    if data.valid is not None:
        data.valid[data.valid >= tokenizer.alphabet.size] = tokenizer.alphabet.unknown
    return data._replace(tokenizer=tokenizer)


# `jaxlm count`.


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
    """Count n-grams and save them, for `train ngram` to add up later."""
    check_integer("--order", order, 1, MAX_ORDER)
    check_flags(tokens, reading)
    budget = memory_budget(memory)
    device, mesh = start_cluster(device, cluster)
    from jaxlm.ngram.counting import count_file
    from jaxlm.ngram.counting.merge import TALLY_BYTES
    from jaxlm.runtime.cluster import is_first

    if is_first():
        out = _check_output(out, input_paths(corpus))
    paths = models.listed(corpus)
    tokens = models.inherited(tokens, paths, order)
    with progress_bar() as show:
        counter = Counter(order, budget, mesh, TALLY_BYTES, show)
        if (counted := counter.join(paths, reading, tokens, out)) is None:
            return
        record = summarize(counted)
        show("saving", 0, 1)
        count_file.save(out, counted)
    print_record(of_file(out) | record | {"device": device}, as_json)


def of_file(path: str) -> dict[str, Any]:
    return {"file": path, "file_bytes": os.path.getsize(path)}


def summarize(counted: "jaxlm.ngram.counting.count_file.Counted") -> dict[str, Any]:
    from jaxlm.text import serialization

    tokenizer, tally = counted
    return serialization.summarize_tokenizer(tokenizer) | {
        "vocabulary": tokenizer.alphabet.size,
        "kind": "counts",
        "order": len(tally.sizes),
        "ngrams": tally.sizes,
        "training_tokens": int(tally.unigrams.sum()),
    }


def _check_output(out: str, inputs: list[str]) -> str:
    """Counts may be all that is left of a corpus, and `--out *.counts` is an easy slip."""
    if is_arpa_name(out) or out.endswith(".jaxlm"):
        raise InputError(f"{out} is the name of a model; use one such as corpus.counts.")
    return guard(out, formats.COUNTS, inputs, replace_existing=False)


# `jaxlm train skipgram` and `jaxlm train classes`, the count models that are made to be mixed.

Valid = Annotated[str | None, Option(metavar="FILE", help="Held-out text to score.")]


def train_skipgram(
    corpus: options.Corpus,
    out: options.Out,
    distances: Annotated[
        str, Option(metavar="N[,N...]", help="How far back each token of the context lies.")
    ] = "2,3",
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Valid = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams whose context has gaps, and smooth them."""
    words = distances.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"--distances is {distances!r}; give whole numbers, as in 1,3.")
    check_flags(tokens, reading, vocabulary)
    out = models.check_output(out, input_paths(corpus, valid, vocabulary.vocab), tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.mixtures.skipgram import checked_distances, skip_gram

    chosen = checked_distances([*map(int, words)])
    formula = named_smoother(smoothing, parameter, len(chosen) + 1)
    with progress_bar() as show:
        show("reading", 0, 2)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        show("counting", 1, 2)
        model = skip_gram(data.stream, data.tokenizer.alphabet, chosen, formula)
        record = _save(model, data, {"smoothing": smoothing, "parameter": parameter}, out)
    print_record(record | {"device": device}, as_json)


def train_classes(
    corpus: options.Corpus,
    out: options.Out,
    classes: Annotated[
        str | None,
        Option(
            metavar="N|FILE",
            help="How many to induce, or a file of token, tab, class. Default: twice the square "
            "root of the vocabulary's size, and 200 at most.",
        ),
    ] = None,
    order: Annotated[int, Option(metavar="N", help="Of the n-gram model of the classes.")] = 4,
    smoothing: Smoothing = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Valid = None,
    seed: options.Seed = 0,
    save_classes: Annotated[
        str | None, Option(metavar="FILE", help="Also write each token's class.")
    ] = None,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train an n-gram model of word classes, which are given or induced."""
    check_integer("--order", order, 1, MAX_ORDER)
    check_integer("--seed", seed, 0, MAX_SEED)
    file = None if classes is None or classes.removeprefix("-").isdecimal() else classes
    if classes is not None and file is None:
        check_integer("The number of classes", int(classes), 1)
    check_flags(tokens, reading, vocabulary)
    inputs = input_paths(corpus, valid, vocabulary.vocab, file)
    out = models.check_output(out, inputs, tokens, arpa=False)
    if save_classes is not None:
        save_classes = guard(save_classes, formats.CLASSES, [*inputs, out])
    device = start_jax(device)
    import jax
    import numpy as np

    from jaxlm import mixtures
    from jaxlm.mixtures.classes import format_classes, parse_classes

    formula = named_smoother(smoothing, parameter, order)
    listed = file and jaxlm.read_text(file, encoding=reading.encoding, format="text")
    notes: dict[str, Any] = {"smoothing": smoothing, "parameter": parameter}
    with progress_bar() as show:
        show("reading", 0, 3)
        data = read_training_data(corpus, valid, reading, tokens, vocabulary)
        alphabet = data.tokenizer.alphabet
        show("finding classes", 1, 3)
        if listed:
            labels: Any = parse_classes(listed, data.tokenizer)
        else:
            size = int(classes or min(2 * alphabet.size**0.5, 200, max(alphabet.size - 1, 1)))
            labels = mixtures.induce_classes(jax.random.key(seed), data.stream, alphabet, size)
            notes["seed"] = seed
        show("counting", 2, 3)
        model = mixtures.class_model(data.stream, alphabet, labels, order, formula)
        record = _save(model, data, notes, out)
    if save_classes is not None:
        with replacing(save_classes, formats.CLASSES) as scratch:
            scratch.write_bytes(format_classes(np.asarray(model.classes), data.tokenizer).encode())
    print_record(record | {"device": device}, as_json)


def _save(
    model: "jaxlm.Model", data: TrainingData, settings: dict[str, Any], out: str
) -> dict[str, Any]:
    notes = {"training_tokens": data.tokens, **{k: v for k, v in settings.items() if v is not None}}
    if data.valid is not None:
        notes["valid_perplexity"] = jaxlm.evaluate(model, data.valid).perplexity
    (text_model := jaxlm.TextModel(model, data.tokenizer, notes)).save(out)
    return models.describe(text_model, out)
