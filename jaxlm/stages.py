"""The stages of `pipeline.train_ngram` that need JAX: counting, and then smoothing and pruning."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from queue import Empty, Queue
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from jax.sharding import Mesh

from jaxlm import ngram
from jaxlm.errors import SMOOTHERS, InputError, check_choice
from jaxlm.inference.scoring import evaluate
from jaxlm.io.formats import is_count_file
from jaxlm.io.outputs import to_json
from jaxlm.io.paths import Paths
from jaxlm.io.reader import Reader, ReadOptions, Text
from jaxlm.model import Model, is_traced
from jaxlm.ngram import segments, weights
from jaxlm.ngram.counting import count, count_file, links
from jaxlm.ngram.counting.count import CorpusCounts
from jaxlm.ngram.estimation import completed, per_order, smooth
from jaxlm.ngram.fitting import free_parameters
from jaxlm.ngram.pruning import per_order_thresholds
from jaxlm.ngram.smoothers import ranges_of, settings_of
from jaxlm.runtime import cluster, devices, threads, tuning
from jaxlm.runtime.transfers import tree_to_host
from jaxlm.text.corpus import (
    TokenizerOptions,
    TrainingData,
    encode_corpus,
    read_training_data,
    without_rare_tokens,
)
from jaxlm.text.serialization import load_tokenizer, summarize_tokenizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import UNKNOWN
from jaxlm.text_model import TextModel

# The stage that is reported in place of "smoothing" if the counts do not fit the accelerator.
SMOOTHING_ON_CPU = "smoothing on the CPU"
# The options that a count file records, and the options that apply only when a model is made.
TOKEN_OPTIONS = "unit", "lowercase", "normalize", "split_punctuation", "boundary", "unknown"
VOCABULARY_OPTIONS = "min_count", "max_size", "vocabulary", "bpe"
# A corpus that takes longer than this to give an estimate of its length is taken to be long.
_SHORT_READ_SECONDS = 0.1


class Counted(NamedTuple):
    """The counts of a corpus, and the other fields of its `TrainingData` that smoothing needs."""

    counts: ngram.Counts
    tokenizer: Tokenizer
    valid: np.ndarray | None
    tokens: int
    sorted_by_count: bool


@dataclass(frozen=True)
class Counter:
    """Counts a corpus. In a job, every process calls a method, and only the first gets the sum."""

    order: int
    memory: int | None
    mesh: Mesh | None
    reading: ReadOptions
    temp_dir: str
    report: Callable[[str, int, int], object]
    # The programs that are still being compiled for linking and smoothing.
    compiling: Sequence[Future[Any]] = ()

    def count_text(self, data: TrainingData) -> Counted | None:
        """Count a text that has been read and tokenized."""
        self.report("counting", 0, 1)
        pa.default_memory_pool().release_unused()  # Arrow keeps what tokenizing has freed.
        tokenizer, arguments = data.tokenizer, self._arguments()
        if cluster.process_count() == 1:
            counts = ngram.count(data.stream, tokenizer.alphabet, self.order, **arguments)
        else:
            total = CorpusCounts(self.order)
            total.add_stream("the corpus", tokenizer, data.stream, will_smooth=True, **arguments)
            if not cluster.is_first():
                return None
            counts = total.drain_to_counts()
        return Counted(counts, tokenizer, data.valid, data.tokens, data.sorted_by_count)

    def count_parts(
        self, corpus: list[str] | Text, options: TokenizerOptions, valid: Paths | Text | None
    ) -> Counted | None:
        """Add up count files and texts, and only then choose a vocabulary from all their tokens."""
        if options.bpe is not None:
            raise InputError("`bpe` does not go with count files, which are tokenized already.")
        options = inherit_options(options, corpus, self.order)
        fixed = options.fixed_tokenizer()
        if valid is not None and not isinstance(valid, Text):
            valid = Reader(valid, self.reading).read()

        total = self.add_up(corpus, _without(options, VOCABULARY_OPTIONS), will_smooth=True)
        if not cluster.is_first():
            return None
        if fixed:
            total.use_tokenizer(fixed)
        else:
            total.rank_vocabulary(options.min_count, options.max_size)
        stream = None if valid is None else encode_corpus(total.tokenizer, valid)[0]
        return Counted(total.drain_to_counts(), total.tokenizer, stream, total.tokens, not fixed)

    def add_up(
        self, corpus: list[str] | Text, options: TokenizerOptions, will_smooth: bool
    ) -> CorpusCounts:
        """Add up the count files and the texts of a corpus, in the order given."""
        total = CorpusCounts(self.order)

        def add_text(name: str, text: list[str] | Text) -> None:
            self.report("reading", 0, 1)
            limits: dict[str, Any] = {"temp_dir": self.temp_dir, "memory": self.memory}
            # Ids in order of first use stay the same however the corpus is divided into parts.
            tokenizer, stream, *_ = read_training_data(
                text, options, self.reading, sort_by_count=False, sharded=True, **limits
            )
            total.add_stream(name, tokenizer, stream, will_smooth=will_smooth, **self._arguments())

        if isinstance(corpus, Text):
            add_text(str(corpus), corpus)
            return total
        for are_counts, group in groupby(corpus, is_count_file):
            paths = list(group)
            if are_counts:
                for path in paths:
                    self.report(f"reading {path}", 0, 1)
                    total.add_file(path)
            else:
                add_text(paths[0], paths)
        return total

    def _arguments(self) -> dict[str, Any]:
        def report(progress: ngram.Progress) -> None:
            self.report("counting", sum(progress.loads), progress.tokens)
            wait(self.compiling)  # Linking would compile them a second time.

        return {"memory": self.memory, "mesh": self.mesh, "report": report}


def precompile(lengths: Queue[int], order: int, memory: int | None) -> list[Future[Any]]:
    """Start to compile, on all cores, the programs that a corpus will need, while it is being read.

    `lengths` gives an estimate of its number of tokens, or 0 if nothing should be compiled. Return
    once the corpus can be sorted, with the compilations that later stages wait for.
    """
    tuned, pool = tuning.current(), ThreadPoolExecutor(threads.cores())

    def compile_one(lower: Callable[[], Any]) -> None:
        lower().compile()

    for_sorts = tuning.carried(compile_one)
    for_blocks = tuning.carried(segments.without_mesh(compile_one))

    def start(tokens: int, is_guess: bool = False) -> list[Future[Any]]:
        sorts, later = count.programs(tokens, order, memory), []
        if tuned.host_memory:
            common = segments.likely_size(tokens)
            later = links.programs(common, order, is_guess) + weights.programs(
                common, order, is_guess
            )
        started = [pool.submit(for_sorts, lower) for lower in sorts]
        started += [pool.submit(for_blocks, lower) for lower in later]
        for future in started if is_guess else started[: len(sorts)]:
            future.result()
        return started

    try:
        tokens = lengths.get(timeout=_SHORT_READ_SECONDS if tuned.host_memory else None)
    except Empty:  # On a CPU, all long corpora share the programs that see only a block.
        start(2 * tuned.coarse_size, is_guess=True)
        tokens = lengths.get()
    started = start(tokens) if tokens else []
    pool.shutdown(wait=False)
    return started


def inherit_options(
    options: TokenizerOptions, corpus: list[str] | Text, order: int
) -> TokenizerOptions:
    """Return options that tokenize text as the corpus's count files were, and refuse conflicts."""
    paths = [] if isinstance(corpus, Text) else filter(is_count_file, corpus)
    headers = {path: count_file.peek(path, order) for path in paths}
    if not headers or options.tokenizer is not None:
        return options
    options = replace(options, normalize=options.normalizer.normalize)  # "nfc" is stored as "NFC".
    for path, (_, alphabet, settings) in headers.items():
        stored = {name: settings[name] for name in TOKEN_OPTIONS if name in settings}
        if stored["unit"] == "id":
            stored |= {"boundary": alphabet.boundary, "unknown": alphabet.unknown}
        for name in options.given(TOKEN_OPTIONS):
            if stored.get(name) != getattr(options, name):
                raise InputError(f"{path} was not counted with this `{name}`; leave it out.")
    if stored["unit"] == "subword":
        stored = {"tokenizer": load_tokenizer(path)}
    largest = max(alphabet.size for _, alphabet, _ in headers.values())
    size = (options.vocab_size or largest) if stored.get("unit") == "id" else None
    return replace(_without(options, TOKEN_OPTIONS), vocab_size=size, **stored)


def _without(options: TokenizerOptions, names: Sequence[str]) -> TokenizerOptions:
    return replace(options, **{name: getattr(TokenizerOptions(), name) for name in names})


def summarize_counts(total: CorpusCounts) -> dict[str, Any]:
    return summarize_tokenizer(total.tokenizer) | {
        "vocabulary": total.tokenizer.alphabet.size,
        "kind": "counts",
        "order": len(total.sizes),
        "ngrams": total.sizes,
        "training_tokens": total.tokens,
    }


def choose_smoother(smoothing: Any, parameter: Any, order: int) -> ngram.Smoother:
    """Return the checked smoother that the arguments of `train_ngram` describe."""
    if is_traced((smoothing, parameter)):
        raise InputError(
            "Training from text runs on the host, so it cannot be called under jit, vmap or grad; "
            "count once with `ngram.count`, and transform `ngram.estimate`."
        )
    if isinstance(smoothing, str):
        check_choice("`smoothing`", smoothing, SMOOTHERS)
        smoother = getattr(ngram, SMOOTHERS[smoothing])()
    else:
        smoother = smoothing
        per_order(smoother, order)
    if parameter is None:
        return smoother
    if not (names := free_parameters(smoother)):
        raise InputError(f"{smoothing} takes no `parameter`; leave it out, or change `smoothing`.")
    try:
        values = [float(value) for value in _with_commas(parameter).split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, order):
        raise InputError(f"`parameter` is {parameter!r}; give one number, or {order} with commas.")
    return per_order(replace(smoother, **{names[0]: values * (order // len(values))}), order)


def start_smoothing(
    counts: ngram.Counts, report: Callable[[str, int, int], object]
) -> AbstractContextManager[Any]:
    """Report the stage, and return a context in which the counts' device does the work."""
    moved = counts.device != devices.current()
    report(SMOOTHING_ON_CPU if moved else "smoothing", 0, 1)
    # Naming the default device again would miss the programs that were compiled in advance.
    return jax.default_device(counts.device) if moved else nullcontext()


def smooth_and_prune(
    counted: Counted,
    smoother: ngram.Smoother,
    prune: Sequence[int] | str | None,
    fit_discounts: bool = False,
    bits: int | None = None,
) -> tuple[ngram.BackoffModel, Tokenizer, dict[str, Any]]:
    """Fit the smoother, apply it, prune and pack. Return the model, its tokenizer and its notes.

    The counts are donated, so that the weights can take their memory.
    """
    counts, tokenizer, valid = counted.counts, counted.tokenizer, counted.valid
    thresholds = None if prune is None else per_order_thresholds(prune, counts.order)
    if valid is not None and free_parameters(smoother, fit_discounts):
        smoother = ngram.fit(counts, smoother, valid, discounts=fit_discounts)
    if thresholds is None:
        model, smoother = smooth(counts, smoother, donate=True)
    else:
        smoother = completed(counts, smoother)
        # As in `lmplz`, a pruned word becomes unknown. A fixed vocabulary keeps all its ids.
        if counted.sorted_by_count and thresholds[0]:
            tokenizer = without_rare_tokens(tokenizer, counts.unigram_counts(), thresholds[0])
            if valid is not None:
                valid = np.where(valid < tokenizer.alphabet.size, valid, UNKNOWN)
        size = tokenizer.alphabet.size
        model = ngram.prune_by_count(counts, thresholds, smoother, vocabulary_size=size)
    if bits is not None:
        model = ngram.pack(model, bits)

    parameters = smoother_notes(smoother)
    notes = {"training_tokens": counted.tokens, "smoothing": parameters.pop("smoothing")}
    if thresholds:
        notes["prune"] = thresholds
    notes |= parameters
    if valid is not None:
        notes["valid_perplexity"] = evaluate(model, valid).perplexity
    return model, tokenizer, notes


def on_host(model: ngram.BackoffModel, tokenizer: Tokenizer, notes: dict[str, Any]) -> TextModel:
    """Copy a model to the host. It moves back to a device when it is first used."""
    return TextModel.from_host(tree_to_host(model), tokenizer, notes)


def smoother_notes(smoother: ngram.Smoother) -> dict[str, Any]:
    """Return a smoother's name, parameters and settings, as a model file's notes record them."""
    kind = type(smoother).__name__
    notes = {"smoothing": next((name for name in SMOOTHERS if SMOOTHERS[name] == kind), kind)}
    notes |= {name: np.asarray(getattr(smoother, name)).tolist() for name in ranges_of(smoother)}
    return notes | json.loads(to_json(settings_of(smoother)))


def with_notes(
    model: Model, data: TrainingData, smoothing: Any, parameter: Any, **more: Any
) -> TextModel:
    """Pair a skip-gram, class or topic model with its tokenizer, and record how it was trained."""
    named = {"smoothing": smoothing} if isinstance(smoothing, str) else smoother_notes(smoothing)
    notes = {"training_tokens": data.tokens, **named}
    if parameter is not None:
        notes["parameter"] = _with_commas(parameter)
    notes |= more
    if data.valid is not None:
        notes["valid_perplexity"] = evaluate(model, data.valid).perplexity
    return TextModel(model, data.tokenizer, notes)


def _with_commas(parameter: Any) -> str:
    return ",".join(map(str, np.ravel(parameter).tolist()))
