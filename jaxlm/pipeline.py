"""Train count models from files. `train_ngram` shows the stages, from text to model, in order.

Importing JAX takes seconds and reading a corpus does not need it, so the two run at the same time.
That is why this module imports JAX, and the modules that use it, only inside its functions.
"""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from itertools import groupby
from queue import LifoQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlm.errors import MAX_ORDER, MAX_SEED, MIN_MEMORY, InputError, check_choice, check_integer
from jaxlm.io import formats
from jaxlm.io.outputs import PathLike, guard, is_arpa_name
from jaxlm.io.reader import Paths, ReadOptions, Text, as_paths, read_text
from jaxlm.runtime import cluster, internals
from jaxlm.text.corpus import (
    TokenizerOptions,
    TrainingData,
    encode_corpus,
    read_training_data,
    without_rare_tokens,
)
from jaxlm.text.pretrained import load_tokenizer
from jaxlm.text.serialization import summarize_tokenizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import UNKNOWN

if TYPE_CHECKING:
    import jax

    import jaxlm.model
    import jaxlm.ngram.counting.corpus
    import jaxlm.text_model

Corpus = Paths | Text
Parameter = float | Sequence[float] | str | None
Report = Callable[[str, int, int], object]

# The name of each smoother's class in `jaxlm.ngram`.
SMOOTHERS = {
    "mle": "MLE",
    "add-k": "AddK",
    "interpolated": "Interpolated",
    "dirichlet": "Dirichlet",
    "witten-bell": "WittenBell",
    "absolute": "Absolute",
    "kneser-ney": "KneserNey",
    "modified-kneser-ney": "ModifiedKneserNey",
}
# The stage that is reported in place of "smoothing" if the counts do not fit the accelerator.
SMOOTHING_ON_CPU = "smoothing on the CPU"


def train_ngram(
    corpus: Corpus,
    order: int = 5,
    *,
    smoothing: "str | jaxlm.ngram.Smoother" = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: PathLike | Text | None = None,
    prune: Sequence[int] | None = None,
    memory: int | str | None = None,
    mesh: "jax.sharding.Mesh | None" = None,
    temp_dir: PathLike | None = None,
    report: Report | None = None,
    setup: Callable[[], object] | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel | None":
    """Train an n-gram model on text or count files, as `jaxlm train ngram` does.

    This function runs on the host. It reads the corpus in batches and counts it in chunks, so only
    the distinct n-grams must fit in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`. A path names a text, a table, a `.npy` array
            of ids, a count file or a folder, and `-` is standard input.
        order: The length of the longest n-grams.
        smoothing: A `Smoother`, or one of `"mle"`, `"add-k"`, `"interpolated"`, `"dirichlet"`,
            `"witten-bell"`, `"absolute"`, `"kneser-ney"` and `"modified-kneser-ney"`.
        parameter: The smoother's k, weight, alpha or discount: one number, or one for each order.
        valid: Held-out text. The smoother's parameter, if it has one, is fitted to this text, and
            the model's perplexity on it is stored in the notes.
        prune: A threshold for each order from 1, of which the last repeats. An n-gram seen at most
            that often is dropped, and a dropped word becomes unknown.
        memory: What each device may use to count a chunk, in bytes or as a string such as `"2G"`.
            The default is half of the free memory. The model does not depend on it.
        mesh: The devices that share the counting.
        temp_dir: The folder that holds the ids of a long corpus, by default the system's.
        report: Called with the name of the current stage, the work done and the work in all.
        setup: Called once before JAX is first used, possibly in another thread while the corpus is
            being read. A program can choose and start JAX's backend here without delaying that.
        **options: The fields of `TokenizerOptions` and `ReadOptions`, such as `unit="char"`,
            `min_count=2` or `field="text"`.

    Returns:
        The model with its tokenizer. It moves to the device when it is first used. In a job of many
            processes, the first process gets the model and the others get `None`.

    Examples:
        >>> lm = jaxlm.train_ngram("names.txt", order=2, unit="char", smoothing="witten-bell")
        >>> lm.next("q", top=1)[0][0]
        'u'
    """
    # Check the settings. The name of a smoother needs no JAX, so it does not delay the reading.
    tokenizing, reading = split_options(options)
    counting = _Counting(order, memory, mesh, temp_dir, reading, report)
    if isinstance(smoothing, str) and parameter is None:
        check_choice("`smoothing`", smoothing, SMOOTHERS)
    else:
        choose_smoother(smoothing, parameter, order)
    if prune is not None:
        from jaxlm.ngram.pruning import per_order_thresholds

        prune = per_order_thresholds(prune, order)

    # Add up count files, or else read and tokenize the text, and count its n-grams.
    corpus = _expand(corpus)
    if _find_count_files(corpus):
        if setup:
            setup()
        counted = _add_up(corpus, valid, tokenizing, counting)
    else:
        data = _read(corpus, valid, tokenizing, counting, setup)
        counted = _count(data, counting)
        del data  # Smoothing needs the memory that the stream of ids takes.
    if counted is None:  # The first process of a job does the rest.
        return None

    import jax

    from jaxlm.runtime import devices
    from jaxlm.runtime.transfers import tree_to_host
    from jaxlm.text_model import TextModel

    # Smooth and prune, on the device that holds the counts.
    device = counted.counts.device
    counting.report("smoothing" if device == devices.current() else SMOOTHING_ON_CPU, 0, 1)
    with jax.default_device(device):
        smoother = choose_smoother(smoothing, parameter, order)
        model, tokenizer, notes = _smooth(counted, smoother, prune)
        del counted
        # On the host, the model can be saved and described without another transfer.
        return TextModel.from_host(tree_to_host(model), tokenizer, notes)


def count_ngrams(
    corpus: Corpus,
    out: PathLike,
    order: int = 5,
    *,
    memory: int | str | None = None,
    mesh: "jax.sharding.Mesh | None" = None,
    report: Report | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """Count the n-grams of a corpus and write a count file, as `jaxlm count` does.

    This function runs on the host. A count file keeps every token, so the vocabulary is chosen
    later, when `train_ngram` adds up any mix of count files and text.

    Args:
        corpus: A path, a list of paths, or a `Text`, as in `train_ngram`.
        out: The count file to write. An existing file is never replaced.
        order: The length of the longest n-grams.
        memory: What each device may use to count a chunk, in bytes or as a string such as `"2G"`.
        mesh: The devices that share the counting.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`, except those that choose a
            vocabulary: `min_count`, `max_size`, `vocabulary` and `bpe`.

    Returns:
        The summary that `jaxlm info` prints, including `"ngrams"`, the number of n-grams of each
            order. In a job of many processes, all but the first get `None`.

    Examples:
        >>> jaxlm.count_ngrams("names.txt", "names.counts", order=2, unit="char")["order"]
        2
        >>> jaxlm.train_ngram("names.counts", order=2, smoothing="witten-bell").tokenizer.unit
        'char'
    """
    tokenizing, reading = split_options(options)
    if chosen := tokenizing.given(_VOCABULARY_OPTIONS):
        raise InputError(f"A count file keeps every token; leave out `{chosen[0]}`.")
    if cluster.is_first():
        if is_arpa_name(out) or os.fspath(out).endswith(".jaxlm"):
            raise InputError(f"{out} is the name of a model; use one such as corpus.counts.")
        # An existing count file may be all that is left of its corpus.
        inputs = [] if isinstance(corpus, Text) else as_paths(corpus)
        out = guard(out, formats.COUNTS, inputs, replace_existing=False)
    counting = _Counting(order, memory, mesh, folder_of(out), reading, report)

    corpus = _expand(corpus)
    total = _sum_parts(corpus, _inherit(tokenizing, corpus, order), counting, will_smooth=False)
    if not cluster.is_first():
        return None
    summary = summarize_counts(total)
    counting.report("saving", 0, 1)
    total.drain_to_file(out)
    return summary


def train_skipgram(
    corpus: Corpus,
    distances: Sequence[int] = (2, 3),
    *,
    smoothing: str = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: PathLike | Text | None = None,
    report: Report | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel":
    """Train an n-gram model whose context has gaps, as `jaxlm train skipgram` does.

    This function runs on the host, and holds the whole corpus in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`.
        distances: How far back each token of the context lies.
        smoothing: The name of a smoother, as in `train_ngram`.
        parameter: The smoother's parameter: one number, or one for each order.
        valid: Held-out text. The model's perplexity on it is stored in the notes.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `mixtures.SkipGram` with its tokenizer.
    """
    from jaxlm.mixtures.skipgram import checked_distances, skip_gram

    distances, report = checked_distances(distances), report or _ignore
    smoother = choose_smoother(smoothing, parameter, len(distances) + 1)
    report("reading", 0, 2)
    data = read_training_data(corpus, *split_options(options), valid=valid)
    report("counting", 1, 2)
    model = skip_gram(data.stream, data.tokenizer.alphabet, distances, smoother)
    return _with_notes(model, data, smoothing, parameter)


def train_classes(
    corpus: Corpus,
    classes: int | PathLike | None = None,
    order: int = 4,
    *,
    smoothing: str = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: PathLike | Text | None = None,
    seed: int = 0,
    report: Report | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel":
    """Train an n-gram model of word classes, as `jaxlm train classes` does.

    This function runs on the host, and holds the whole corpus in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`.
        classes: The number of classes to induce, or a file with a token, a tab and a class on each
            line. The default is twice the square root of the vocabulary's size, and at most 200.
        order: The length of the longest n-grams of classes.
        smoothing: The name of a smoother, as in `train_ngram`.
        parameter: The smoother's parameter: one number, or one for each order.
        valid: Held-out text. The model's perplexity on it is stored in the notes.
        seed: The random seed for inducing the classes.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `mixtures.ClassModel` with its tokenizer.
    """
    import jax

    from jaxlm.mixtures.classes import class_model, induce_classes, parse_classes

    check_integer("`order`", order, 1, MAX_ORDER)
    check_integer("`seed`", seed, 0, MAX_SEED)
    smoother, report = choose_smoother(smoothing, parameter, order), report or _ignore
    tokenizing, reading = split_options(options)
    class_list, size = None, None
    if isinstance(classes, str | os.PathLike):
        class_list = read_text(classes, encoding=reading.encoding, format="text")
    elif classes is not None:
        check_integer("`classes`", size := classes, 1)

    report("reading", 0, 3)
    data = read_training_data(corpus, tokenizing, reading, valid=valid)
    alphabet = data.tokenizer.alphabet
    report("finding classes", 1, 3)
    if class_list is None:
        size = size or int(min(2 * alphabet.size**0.5, 200, max(alphabet.size - 1, 1)))
        labels: Any = induce_classes(jax.random.key(seed), data.stream, alphabet, size)
    else:
        labels = parse_classes(class_list, data.tokenizer)
    report("counting", 2, 3)
    model = class_model(data.stream, alphabet, labels, order, smoother)
    return _with_notes(model, data, smoothing, parameter, seed if class_list is None else None)


# The stages of `train_ngram` and `count_ngrams`.


class _Counting:
    """The checked settings that say how a corpus is read and counted."""

    def __init__(
        self,
        order: int,
        memory: int | str | None,
        mesh: Any,
        temp_dir: PathLike | None,
        reading: ReadOptions,
        report: Report | None,
    ) -> None:
        check_integer("`order`", order, 1, MAX_ORDER)
        self.order, self.memory = order, _memory_in_bytes(memory)
        self.reading, self.report = reading, report or _ignore
        self.temp_dir = os.fspath(temp_dir or tempfile.gettempdir())
        if cluster.is_first() and not os.path.isdir(self.temp_dir):
            raise InputError(f"`temp_dir` is {self.temp_dir!r}; give a folder that exists.")
        if mesh is not None:
            from jaxlm.runtime import meshes

            mesh = meshes.flat(mesh)
        if cluster.process_count() > 1 and (mesh is None or not mesh.is_multi_process):
            raise InputError("Many processes count together; give a `mesh` with a device of each.")
        self.mesh = mesh

    def read(self, corpus: Corpus, tokenizing: TokenizerOptions, **more: Any) -> TrainingData:
        """Read and tokenize this process's shard of a corpus, in bounded memory."""
        self.report("reading", 0, 1)
        limits: dict[str, Any] = {"temp_dir": self.temp_dir, "memory": self.memory}
        return read_training_data(corpus, tokenizing, self.reading, sharded=True, **limits, **more)

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the functions that count a stream."""

        def report(progress: Any) -> None:
            self.report("counting", sum(progress.loads), progress.tokens)

        return {"memory": self.memory, "mesh": self.mesh, "report": report}


class _Counted(NamedTuple):
    """The counts of a corpus, and what else smoothing needs of its `TrainingData`."""

    counts: Any
    tokenizer: Tokenizer
    valid: np.ndarray | None
    tokens: int
    sorted_by_count: bool


def _read(
    corpus: Corpus,
    valid: PathLike | Text | None,
    tokenizing: TokenizerOptions,
    counting: _Counting,
    setup: Callable[[], object] | None,
) -> TrainingData:
    """Turn text into a stream of ids, while another thread starts JAX and compiles the sorts."""
    lengths = LifoQueue[int]()  # The reader's estimates of the stream's length, newest first.

    def warm_up() -> None:
        if setup:
            setup()
        from jaxlm.ngram.counting.count import precompile

        if (length := lengths.get()) and counting.mesh is None:
            precompile(length, counting.order, counting.memory)

    def report_length(length: int) -> None:
        if warmed_up.done():
            warmed_up.result()  # If JAX has failed to start, this ends the reading early.
        lengths.put(length)

    task: Callable[[], object] = warm_up
    if setup is None and internals.imported_jax():
        from jaxlm.runtime import tuning

        task = tuning.carried(warm_up)  # The caller may be inside `jax.default_device`.
    with ThreadPoolExecutor(1) as pool:
        warmed_up, length = pool.submit(task), 0
        try:
            data = counting.read(corpus, tokenizing, valid=valid, report_length=report_length)
            length = len(data.stream)
        finally:
            lengths.put(length)
        warmed_up.result()
    return data


def _count(data: TrainingData, counting: _Counting) -> _Counted | None:
    """Count the n-grams of a stream. In a job of many processes, the first gets their sum."""
    from jaxlm import ngram
    from jaxlm.ngram.counting.corpus import CorpusCounts

    counting.report("counting", 0, 1)
    tokenizer, arguments = data.tokenizer, counting.arguments()
    if cluster.process_count() == 1:
        counts = ngram.count(data.stream, tokenizer.alphabet, counting.order, **arguments)
    else:
        total = CorpusCounts(counting.order)
        total.add_stream("the corpus", tokenizer, data.stream, will_smooth=True, **arguments)
        if not cluster.is_first():
            return None
        counts = total.drain_to_counts()
    return _Counted(counts, tokenizer, data.valid, data.tokens, data.sorted_by_count)


def _add_up(
    corpus: Corpus, valid: PathLike | Text | None, tokenizing: TokenizerOptions, counting: _Counting
) -> _Counted | None:
    """Add up count files and text, and only then choose the vocabulary, from all their tokens."""
    if tokenizing.bpe is not None:
        raise InputError("`bpe` does not go with count files, which are tokenized already.")
    tokenizing = _inherit(tokenizing, corpus, counting.order)
    fixed = tokenizing.fixed_tokenizer()
    if valid is not None and not isinstance(valid, Text):
        valid = read_text(valid, **vars(counting.reading))

    keeping_all = _without(tokenizing, _VOCABULARY_OPTIONS)
    total = _sum_parts(corpus, keeping_all, counting, will_smooth=True)
    if not cluster.is_first():
        return None
    if fixed:
        total.use_tokenizer(fixed)
    else:
        total.rank_vocabulary(tokenizing.min_count, tokenizing.max_size)
    stream = None if valid is None else encode_corpus(total.tokenizer, valid)[0]
    return _Counted(total.drain_to_counts(), total.tokenizer, stream, total.tokens, not fixed)


def _sum_parts(
    corpus: Corpus, tokenizing: TokenizerOptions, counting: _Counting, will_smooth: bool
) -> "jaxlm.ngram.counting.corpus.CorpusCounts":
    """Add up the count files and the texts of a corpus, in the order given."""
    from jaxlm.ngram.counting.corpus import CorpusCounts

    total = CorpusCounts(counting.order)

    def add_text(name: str, text: Corpus) -> None:
        # Ids in order of first use stay the same however the corpus is divided into parts.
        tokenizer, stream, *_ = counting.read(text, tokenizing, sort_by_count=False)
        total.add_stream(name, tokenizer, stream, will_smooth=will_smooth, **counting.arguments())

    if isinstance(corpus, Text):
        add_text(str(corpus), corpus)
        return total
    for are_counts, group in groupby(as_paths(corpus), formats.is_count_file):
        paths = list(group)
        if not are_counts:
            add_text(paths[0], paths)
            continue
        for path in paths:
            counting.report(f"reading {path}", 0, 1)
            total.add_file(path)
    return total


def _smooth(
    counted: _Counted, smoother: "jaxlm.ngram.Smoother", thresholds: Sequence[int] | None
) -> "tuple[jaxlm.ngram.BackoffModel, Tokenizer, dict[str, Any]]":
    """Fit the smoother, apply it, and prune. Return the model, its tokenizer and its notes."""
    from jaxlm import ngram
    from jaxlm.inference.scoring import evaluate
    from jaxlm.ngram.estimation import smooth

    counts, tokenizer, valid = counted.counts, counted.tokenizer, counted.valid
    if valid is not None:
        smoother = ngram.fit(counts, smoother, valid)
    if thresholds is None:
        model, smoother = smooth(counts, smoother)
    else:
        if isinstance(smoother, ngram.ModifiedKneserNey) and smoother.discounts is None:
            smoother = ngram.ModifiedKneserNey(ngram.modified_discounts(counts))
        # As in `lmplz`, a pruned word becomes unknown. A fixed vocabulary keeps all its ids.
        if counted.sorted_by_count and thresholds[0]:
            tokenizer = without_rare_tokens(tokenizer, counts.unigram_counts(), thresholds[0])
            if valid is not None:
                valid = np.where(valid < tokenizer.alphabet.size, valid, UNKNOWN)
        size = tokenizer.alphabet.size
        model = ngram.prune_by_count(counts, thresholds, smoother, vocabulary_size=size)

    parameters = smoother_notes(smoother)
    notes = {"training_tokens": counted.tokens, "smoothing": parameters.pop("smoothing")}
    if thresholds:
        notes["prune"] = thresholds
    notes |= parameters
    if valid is not None:
        notes["valid_perplexity"] = evaluate(model, valid).perplexity
    return model, tokenizer, notes


# Count files among the inputs.

# The options that a count file records, and the options that apply only when a model is made.
_TOKEN_OPTIONS = "unit", "lowercase", "normalize", "split_punctuation", "boundary", "unknown"
_VOCABULARY_OPTIONS = "min_count", "max_size", "vocabulary", "bpe"


def summarize_counts(total: "jaxlm.ngram.counting.corpus.CorpusCounts") -> dict[str, Any]:
    return summarize_tokenizer(total.tokenizer) | {
        "vocabulary": total.tokenizer.alphabet.size,
        "kind": "counts",
        "order": len(total.sizes),
        "ngrams": total.sizes,
        "training_tokens": total.tokens,
    }


def _expand(corpus: Corpus) -> list[str] | Text:
    """Return the paths of a corpus, with each folder of count files replaced by its files."""
    if isinstance(corpus, Text):
        return corpus
    paths = []
    for path in as_paths(corpus):
        paths += formats.files_of(path) if formats.is_folder_of_counts(path) else [path]
    if not paths:
        raise InputError("`corpus` is an empty list; give at least one path.")
    return paths


def _find_count_files(corpus: Corpus) -> list[str]:
    return [] if isinstance(corpus, Text) else [*filter(formats.is_count_file, as_paths(corpus))]


def _inherit(tokenizing: TokenizerOptions, corpus: Corpus, order: int) -> TokenizerOptions:
    """Return options that tokenize text as the corpus's count files were, and refuse conflicts."""
    from jaxlm.ngram.counting import count_file

    headers = {path: count_file.peek(path, order) for path in _find_count_files(corpus)}
    if not headers or tokenizing.tokenizer is not None:
        return tokenizing
    for path, (_, alphabet, settings) in headers.items():
        stored = {name: settings[name] for name in _TOKEN_OPTIONS if name in settings}
        if stored["unit"] == "id":
            stored |= {"boundary": alphabet.boundary, "unknown": alphabet.unknown}
        for name in tokenizing.given(_TOKEN_OPTIONS):
            if stored.get(name) != getattr(tokenizing, name):
                raise InputError(f"{path} was not counted with this `{name}`; leave it out.")
    if stored["unit"] == "subword":
        stored = {"tokenizer": load_tokenizer(path)}
    largest = max(alphabet.size for _, alphabet, _ in headers.values())
    size = (tokenizing.vocab_size or largest) if stored.get("unit") == "id" else None
    return replace(_without(tokenizing, _TOKEN_OPTIONS), vocab_size=size, **stored)


def _without(options: TokenizerOptions, names: Sequence[str]) -> TokenizerOptions:
    return replace(options, **{name: getattr(TokenizerOptions(), name) for name in names})


# Settings and notes.


def split_options(options: Mapping[str, Any]) -> tuple[TokenizerOptions, ReadOptions]:
    """Divide keyword arguments between the two records, which check their values."""
    names = {field.name for field in fields(ReadOptions)}
    reading = {name: value for name, value in options.items() if name in names}
    tokenizing = {name: value for name, value in options.items() if name not in names}
    return TokenizerOptions(**tokenizing), ReadOptions(**reading)


def choose_smoother(
    smoothing: "str | jaxlm.ngram.Smoother", parameter: Parameter, order: int
) -> "jaxlm.ngram.Smoother":
    """Return a checked smoother. A `parameter` that is a string has commas between its numbers."""
    from jaxlm import ngram
    from jaxlm.model import is_traced
    from jaxlm.ngram.estimation import is_fittable, per_order

    if is_traced((smoothing, parameter)):
        raise InputError(
            "Training from text runs on the host, so it cannot be called under jit, vmap or grad; "
            "count once with `ngram.count`, and transform `ngram.estimate`."
        )
    if isinstance(smoothing, str):
        check_choice("`smoothing`", smoothing, SMOOTHERS)
        smoother = getattr(ngram, SMOOTHERS[smoothing])()
    else:
        per_order(smoother := smoothing, order)
    if parameter is None:
        return smoother
    if not is_fittable(smoother):
        raise InputError(f"{smoothing} takes no `parameter`; leave it out, or change `smoothing`.")
    try:
        values = [float(value) for value in _with_commas(parameter).split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, order):
        raise InputError(f"`parameter` is {parameter!r}; give one number, or {order} with commas.")
    name = fields(smoother)[0].name
    return per_order(replace(smoother, **{name: values * (order // len(values))}), order)


def smoother_notes(smoother: "jaxlm.ngram.Smoother") -> dict[str, Any]:
    """Return a smoother's name and parameters, as a model file's notes record them."""
    kind = type(smoother).__name__
    notes = {"smoothing": next((name for name in SMOOTHERS if SMOOTHERS[name] == kind), kind)}
    return notes | {name: np.asarray(value).tolist() for name, value in vars(smoother).items()}


def folder_of(path: PathLike) -> str:
    """Return the folder of an output, whose disk is the likeliest to fit the temporary files."""
    return os.path.dirname(os.path.realpath(path))


def _with_notes(
    model: "jaxlm.model.Model",
    data: TrainingData,
    smoothing: str,
    parameter: Parameter,
    seed: int | None = None,
) -> "jaxlm.text_model.TextModel":
    from jaxlm.inference.scoring import evaluate
    from jaxlm.text_model import TextModel

    notes: dict[str, Any] = {"training_tokens": data.tokens, "smoothing": smoothing}
    if parameter is not None:
        notes["parameter"] = _with_commas(parameter)
    if seed is not None:
        notes["seed"] = seed
    if data.valid is not None:
        notes["valid_perplexity"] = evaluate(model, data.valid).perplexity
    return TextModel(model, data.tokenizer, notes)


def _memory_in_bytes(memory: int | str | None) -> int | None:
    """Parse a memory budget. As in `lmplz` and `sort`, the units are powers of 1,024."""
    if memory is None:
        return None
    match = re.fullmatch(r"(\d{1,19}(?:\.\d*)?) ?(?:([KMGT])i?)?B?", str(memory), re.I | re.A)
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if size < MIN_MEMORY:
        least = f"{MIN_MEMORY >> 10}K"
        raise InputError(f"`memory` is {memory!r}; give {least} or more, such as 500M or 2G.")
    return min(size, 2**62)


def _with_commas(parameter: Any) -> str:
    return ",".join(map(str, np.ravel(parameter).tolist()))


def _ignore(stage: str, done: int, total: int) -> None:
    pass
