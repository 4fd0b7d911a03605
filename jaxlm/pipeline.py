"""Train count models from files. `train_ngram` shows the stages, from text to model, in order.

Importing JAX takes seconds and reading a corpus does not need it, so the two run at the same time.
That is why the stages that need JAX are in `stages`, which is imported only inside the functions.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from queue import LifoQueue
from typing import TYPE_CHECKING, Any

from jaxlm.errors import (
    MAX_BITS,
    MAX_ORDER,
    MAX_SEED,
    MIN_BITS,
    MIN_MEMORY,
    SMOOTHERS,
    InputError,
    check_choice,
    check_integer,
)
from jaxlm.io import formats
from jaxlm.io.outputs import PathLike, guard
from jaxlm.io.paths import Paths
from jaxlm.io.reader import ReadOptions, Text, read_text
from jaxlm.runtime import cluster, internals
from jaxlm.text.corpus import TokenizerOptions, checked_sources, read_training_data

if TYPE_CHECKING:
    import jax

    import jaxlm.ngram
    import jaxlm.text_model

Corpus = Paths | Text
Parameter = float | Sequence[float] | str | None
Report = Callable[[str, int, int], object]


def train_ngram(
    corpus: Corpus,
    order: int = 5,
    *,
    smoothing: "str | jaxlm.ngram.Smoother" = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Corpus | None = None,
    fit_discounts: bool = False,
    prune: Sequence[int] | str | None = None,
    bits: int | None = None,
    memory: int | str | None = None,
    mesh: "jax.sharding.Mesh | None" = None,
    temp_dir: PathLike | None = None,
    report: Report | None = None,
    setup: Callable[[], object] | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel | Any":  # `Any` is the `None` of a job, which few callers meet.
    """Train an n-gram model on text or count files, as `jaxlm train ngram` does.

    This function runs on the host. It reads the corpus in batches and counts it in chunks, so only
    the distinct n-grams must fit in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`. A path names a text, a table, a `.npy` array
            of ids, a count file or a folder, and `-` is standard input.
        order: The length of the longest n-grams.
        smoothing: A `Smoother`, or one of `"mle"`, `"add-k"`, `"interpolated"`, `"dirichlet"`,
            `"witten-bell"`, `"katz"`, `"absolute"`, `"kneser-ney"` and `"modified-kneser-ney"`.
        parameter: The smoother's k, weight, alpha or discount: one number, or one for each order,
            as in `[0.5, 2]` or `"0.5,2"`. If a smoother has several parameters, this is the first.
        valid: Held-out text. The smoother's parameters, if it has any, are fitted to this text, and
            the model's perplexity on it is stored in the notes.
        fit_discounts: Whether to fit the discounts of modified Kneser-Ney or Katz to `valid` too.
            By default they are estimated from the counts, as KenLM and SRILM do.
        prune: A threshold for each order from 1, of which the last repeats. An n-gram seen at most
            that often is dropped, and a dropped word becomes unknown.
        bits: If given, the model is packed with weights of this many bits, as `pack` does.
        memory: What each device may use to count a chunk, in bytes or as a string such as `"2G"`.
            By default, a corpus is counted at once if it fits, and otherwise in chunks that use
            half of the free memory. The model does not depend on this setting.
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
    # Check the settings.
    tokenizing, reading = split_options(options)
    memory, temp_dir, report = _memory_in_bytes(memory), temp_folder(temp_dir), report or _ignore
    _check_counting(order, mesh)
    _check_smoothing(smoothing, parameter, prune, order)
    if bits is not None:
        check_integer("`bits`", bits, MIN_BITS, MAX_BITS)
    if fit_discounts:
        _check_fitting(smoothing, valid, order)
    corpus, valid = checked_sources(corpus, valid)
    corpus = _expand_folders(corpus)

    # Read and tokenize the text while JAX starts. Text among count files is read as it is counted.
    data = None
    with _starting_jax(setup, order, memory, mesh) as (expect, compiling):
        if isinstance(corpus, Text) or not any(map(formats.is_count_file, corpus)):
            report("reading", 0, 1)
            # Each process of a job reads its own shard. A single process reads the whole corpus.
            data = read_training_data(
                corpus,
                tokenizing,
                reading,
                valid=valid,
                temp_dir=temp_dir,
                memory=memory,
                sharded=True,
                report_length=expect,
            )
            expect(len(data.stream))
    from jaxlm import stages

    # Count the n-grams. In a job of many processes, the first gets their sum and does the rest.
    counter = stages.Counter(order, memory, mesh, reading, temp_dir, report, compiling)
    counted = counter.count_text(data) if data else counter.count_parts(corpus, tokenizing, valid)
    del data  # Each stage needs the memory of the previous stage's input.
    if counted is None:
        return None

    # Smooth, prune and pack, and copy the model to the host, where saving needs no transfer.
    with stages.start_smoothing(counted.counts, report):
        smoother = stages.choose_smoother(smoothing, parameter, order)
        model, tokenizer, notes = stages.smooth_and_prune(
            counted, smoother, prune, fit_discounts, bits
        )
        del counted
        report("copying to the host", 0, 1)
        return stages.on_host(model, tokenizer, notes)


@contextmanager
def _starting_jax(
    setup: Callable[[], object] | None, order: int, memory: int | None, mesh: Any
) -> Iterator[tuple[Callable[[int], None], list[Any]]]:
    """Start JAX in another thread during the block, and then compile programs there.

    The block gets a function to call with each new estimate of the number of tokens. It also gets
    a list, which afterwards holds the compilations that need not finish before sorting starts.
    """
    compiling: list[Any] = []
    lengths = LifoQueue[int]()  # The newest estimate comes first, and 0 means "compile nothing".

    def warm_up() -> None:
        if setup:
            setup()
        from jaxlm import stages

        if mesh is None:
            compiling.extend(stages.precompile(lengths, order, memory))

    def expect(length: int) -> None:
        if warmed_up.done():
            warmed_up.result()  # If JAX has failed to start, this ends the reading early.
        lengths.put(length)

    task: Callable[[], object] = warm_up
    if setup is None and internals.imported_jax():
        from jaxlm.runtime import tuning

        task = tuning.carried(warm_up)  # The caller may be inside `jax.default_device`.
    with ThreadPoolExecutor(1) as pool:
        warmed_up = pool.submit(task)
        try:
            yield expect, compiling
        except BaseException:
            lengths.put(0)
            raise
        if lengths.empty():
            lengths.put(0)
        warmed_up.result()


def count_ngrams(
    corpus: Corpus,
    out: PathLike,
    order: int = 5,
    *,
    memory: int | str | None = None,
    mesh: "jax.sharding.Mesh | None" = None,
    report: Report | None = None,
    **options: Any,
) -> dict[str, Any] | Any:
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
    from jaxlm import stages
    from jaxlm.ngram.counting import count_file

    tokenizing, reading = split_options(options)
    if chosen := tokenizing.given(stages.VOCABULARY_OPTIONS):
        raise InputError(f"A count file keeps every token; leave out `{chosen[0]}`.")
    memory, report = _memory_in_bytes(memory), report or _ignore
    _check_counting(order, mesh)
    corpus, _ = checked_sources(corpus)
    if cluster.is_first():
        count_file.check_name(out)
        # An existing count file may be all that is left of its corpus.
        inputs = [] if isinstance(corpus, Text) else corpus
        out = guard(out, formats.COUNTS, inputs, replace_existing=False)

    corpus = _expand_folders(corpus)
    tokenizing = stages.inherit_options(tokenizing, corpus, order)
    counter = stages.Counter(order, memory, mesh, reading, folder_of(out), report)
    total = counter.add_up(corpus, tokenizing, will_smooth=False)
    if not cluster.is_first():
        return None
    summary = stages.summarize_counts(total)
    report("saving", 0, 1)
    total.drain_to_file(out)
    return summary


def train_skipgram(
    corpus: Corpus,
    distances: Sequence[int] = (2, 3),
    *,
    smoothing: "str | jaxlm.ngram.Smoother" = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Corpus | None = None,
    report: Report | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel":
    """Train an n-gram model whose context has gaps, as `jaxlm train skipgram` does.

    This function runs on the host, and holds the whole corpus in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`.
        distances: How far back each token of the context lies.
        smoothing: A smoother or its name, as in `train_ngram`.
        parameter: The smoother's parameter: one number, or one for each order.
        valid: Held-out text. The model's perplexity on it is stored in the notes.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `mixtures.SkipGram` with its tokenizer.
    """
    from jaxlm import stages
    from jaxlm.mixtures.skipgram import checked_distances, skip_gram

    distances, report = checked_distances(distances), report or _ignore
    smoother = stages.choose_smoother(smoothing, parameter, len(distances) + 1)
    report("reading", 0, 2)
    data = read_training_data(corpus, *split_options(options), valid=valid)
    report("counting", 1, 2)
    model = skip_gram(data.stream, data.tokenizer.alphabet, distances, smoother)
    return stages.with_notes(model, data, smoothing, parameter)


def train_classes(
    corpus: Corpus,
    classes: int | PathLike | None = None,
    order: int = 4,
    *,
    smoothing: "str | jaxlm.ngram.Smoother" = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Corpus | None = None,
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
        smoothing: A smoother or its name, as in `train_ngram`.
        parameter: The smoother's parameter: one number, or one for each order.
        valid: Held-out text. The model's perplexity on it is stored in the notes.
        seed: The random seed for inducing the classes.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `mixtures.ClassModel` with its tokenizer.
    """
    import jax

    from jaxlm import stages
    from jaxlm.mixtures.classes import class_model, induce_classes, parse_classes

    check_integer("`order`", order, 1, MAX_ORDER)
    check_integer("`seed`", seed, 0, MAX_SEED)
    smoother, report = stages.choose_smoother(smoothing, parameter, order), report or _ignore
    tokenizing, reading = split_options(options)
    class_list, size = None, None
    if isinstance(classes, str | os.PathLike):
        class_list = read_text(classes, encoding=reading.encoding, format="text")
    elif classes is not None:
        check_integer("The number of classes", classes, 1)
        size = classes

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
    notes = {"seed": seed} if class_list is None else {}
    return stages.with_notes(model, data, smoothing, parameter, **notes)


def train_topics(
    corpus: Corpus,
    topics: int | None = None,
    order: int = 5,
    *,
    passage: int = 150,
    smoothing: "str | jaxlm.ngram.Smoother" = "modified-kneser-ney",
    parameter: Parameter = None,
    valid: Corpus | None = None,
    seed: int = 0,
    report: Report | None = None,
    **options: Any,
) -> "jaxlm.text_model.TextModel":
    """Train n-gram models of a corpus and of its topics, as `jaxlm train topics` does.

    This function runs on the host, and holds the whole corpus in memory.

    Args:
        corpus: A path, a list of paths, or a `Text`. Each file or record is a document.
        topics: The number of topics to induce. The default is 16, or fewer for a short corpus.
        order: The length of the longest n-grams.
        passage: The approximate number of tokens in each of the passages that are clustered.
        smoothing: A smoother or its name, as in `train_ngram`.
        parameter: The smoother's parameter: one number, or one for each order.
        valid: Held-out text, on which the weighting of the models is fitted.
        seed: The random seed for inducing the topics.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `mixtures.TopicModel` with its tokenizer.
    """
    import jax

    from jaxlm import stages
    from jaxlm.mixtures import induce_topics, topic_model

    check_integer("`order`", order, 1, MAX_ORDER)
    check_integer("`passage`", passage, 1)
    check_integer("`seed`", seed, 0, MAX_SEED)
    if topics is not None:
        check_integer("`topics`", topics, 1)
    smoother, report = stages.choose_smoother(smoothing, parameter, order), report or _ignore
    report("reading", 0, 3)
    data = read_training_data(corpus, *split_options(options), valid=valid)
    alphabet = data.tokenizer.alphabet
    report("finding topics", 1, 3)
    labels = induce_topics(jax.random.key(seed), data.stream, alphabet, topics, passage=passage)
    report("counting", 2, 3)
    model = topic_model(data.stream, alphabet, labels, order, smoother, valid=data.valid)
    return stages.with_notes(model, data, smoothing, parameter, passage=passage, seed=seed)


def split_options(options: Mapping[str, Any]) -> tuple[TokenizerOptions, ReadOptions]:
    """Divide keyword arguments between the two records, which check their values."""
    tokenizing = [field.name for field in fields(TokenizerOptions)]
    reading = [field.name for field in fields(ReadOptions)]
    for name in options:
        check_choice("The name of an option", name, [*tokenizing, *reading])
    return (
        TokenizerOptions(**{name: options[name] for name in tokenizing if name in options}),
        ReadOptions(**{name: options[name] for name in reading if name in options}),
    )


def folder_of(path: PathLike) -> str:
    """Return the folder of an output, whose disk is the likeliest to fit the temporary files."""
    return os.path.dirname(os.path.realpath(path))


def _check_counting(order: int, mesh: Any) -> None:
    check_integer("`order`", order, 1, MAX_ORDER)
    if mesh is not None:
        from jaxlm.runtime import meshes

        mesh = meshes.flat(mesh)
    if cluster.process_count() > 1 and (mesh is None or not mesh.is_multi_process):
        raise InputError("Many processes count together; give a `mesh` with a device of each.")


def _check_smoothing(smoothing: Any, parameter: Parameter, prune: Any, order: int) -> None:
    """A smoother's name alone is checked without JAX, so it does not delay the reading."""
    if isinstance(smoothing, str) and parameter is None and prune is None:
        check_choice("`smoothing`", smoothing, SMOOTHERS)
        return
    from jaxlm import stages
    from jaxlm.ngram.pruning import per_order_thresholds

    stages.choose_smoother(smoothing, parameter, order)
    if prune is not None:
        per_order_thresholds(prune, order)


def _check_fitting(smoothing: Any, valid: Corpus | None, order: int) -> None:
    if valid is None:
        raise InputError("`fit_discounts` needs held-out text; give `valid`.")
    from jaxlm import stages
    from jaxlm.ngram.fitting import free_parameters

    if not free_parameters(stages.choose_smoother(smoothing, None, order), discounts=True):
        raise InputError(f"{smoothing} has no discounts to fit; leave out `fit_discounts`.")


def temp_folder(temp_dir: PathLike | None) -> str:
    folder = os.fspath(temp_dir or tempfile.gettempdir())
    if cluster.is_first() and not os.path.isdir(folder):
        raise InputError(f"`temp_dir` is {folder!r}; give a folder that exists.")
    return folder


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


def _expand_folders(corpus: list[str] | Text) -> list[str] | Text:
    """Return the paths of a corpus, with each folder of count files replaced by its files."""
    if isinstance(corpus, Text):
        return corpus
    paths = []
    for path in corpus:
        paths += formats.files_of(path) if formats.is_folder_of_counts(path) else [path]
    return paths


def _ignore(stage: str, done: int, total: int) -> None:
    pass
