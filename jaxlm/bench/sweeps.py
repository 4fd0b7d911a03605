"""The lab's measurements: an overview of batching, and sweeps over shapes that the user gives."""

import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxlm.bench import corpus as corpora
from jaxlm.bench import lab, precision, workloads
from jaxlm.bench.corpus import SEED, Corpus
from jaxlm.bench.lab import Folder, Progress, Race
from jaxlm.bench.results import Measurement, Run
from jaxlm.bench.shapes import MEDIUM, Shape
from jaxlm.bench.timing import Effort
from jaxlm.bench.variants import Variant
from jaxlm.errors import MAX_ORDER, MAX_TOKENS, InputError, check_choice, check_integer
from jaxlm.inference.sampling import sample
from jaxlm.model import Model, check_host_call, check_model, scoring_width
from jaxlm.neural.feedforward import CHOICES, MAX_CONTEXT
from jaxlm.runtime import devices, memory
from jaxlm.storage import codecs
from jaxlm.streams import PAD, as_corpus

Sizes: TypeAlias = float | Iterable[float]
Names: TypeAlias = str | Iterable[str]

_COUNTS, _NETWORK, _AXIS = "count model", "network", "tokens a call"
_ORDER, _TOKENS = 5, 1_000_000
# The default batch sizes are powers of 4. They end where a batch has this many activations.
_WIDEST_ON_CPU, _WIDEST, _LARGEST_ON_CPU, _LARGEST = 1 << 26, 1 << 30, 4**9, 4**11
# Generating a text takes this many bytes for each token.
_GENERATING = 120
_ABOUT = (
    "Each call scores or trains on one batch and is waited for. A training call is one step of "
    "Adam with the full softmax. The batch sizes of one shape take turns with each other and with "
    "the probes of the machine's limits."
)


def overview(
    *,
    device: str | None = None,
    out: Folder | None = None,
    effort: Effort | None = None,
    progress: Progress | None = None,
) -> Run:
    """Measure per-token loops against batches, for an n-gram model and a network.

    This function runs on the host. It generates its text, and takes about a minute on two cores.

    Args:
        device: The one device to measure, such as `"cpu"` or `"gpu:1"`. By default the CPU and
            the first accelerator of each kind are measured.
        out: A folder for the files of `export`. The tables there are saved after each race.
        effort: How long each race measures.
        progress: Called as `progress(work, done, total)` before each race.

    Returns:
        The results. `summary` gives them as a table with the conclusions.
    """
    text = partial(_text, None, _TOKENS)

    def races(platform: str) -> list[Race]:
        counts = _scoring(_COUNTS, partial(_counted, text, _ORDER), _batches(platform), loops=True)
        batches = _batches(platform, MEDIUM.vocabulary)
        network = _scoring(_NETWORK, partial(_initialised, MEDIUM), batches, loops=True)
        return [counts, network, _training(MEDIUM, batches)]

    return lab.run("overview", _ABOUT, races, device, effort, out, progress)


def sweep_mlp(
    *,
    vocab: Sizes = MEDIUM.vocabulary,
    context: Sizes = MEDIUM.context,
    embedding: Sizes = MEDIUM.embedding,
    hidden: Sizes = MEDIUM.hidden,
    dtype: Names = MEDIUM.dtype,
    batch: Sizes | None = None,
    work: Names = ("score", "train"),
    device: str | None = None,
    out: Folder | None = None,
    effort: Effort | None = None,
    progress: Progress | None = None,
) -> Run:
    """Measure a feed-forward model at every combination of the given values.

    This function runs on the host. A shape that does not fit is recorded as out of memory.

    Args:
        vocab: The size of the vocabulary. This and the next six take one value or several.
        context: The number of tokens in the window.
        embedding: The size of each token's embedding.
        hidden: The width of the hidden layer.
        dtype: The type that the layers compute in, `"float32"` or `"bfloat16"`.
        batch: The tokens in one call. The default is the powers of 4 that suit the device.
        work: `"score"`, `"train"`, or both.
        device: As in `overview`.
        out: As in `overview`.
        effort: As in `overview`.
        progress: As in `overview`.

    Returns:
        The results, with a row for each device, work, shape and batch size.
    """
    settings: dict[str, list[Any]] = {
        "vocabulary": _sizes("`vocab`", vocab, low=2),
        "context": _sizes("`context`", context, high=MAX_CONTEXT),
        "embedding": _sizes("`embedding`", embedding),
        "hidden": _sizes("`hidden`", hidden),
        "dtype": _names("`dtype`", dtype, CHOICES["dtype"]),
    }
    given, works = _given_batches(batch), _names("`work`", work, ("score", "train"))

    def races(platform: str) -> list[Race]:
        found = []
        for name, (label, values) in itertools.product(works, _combinations(settings)):
            shape = Shape(**values, batch=1)
            batches = given or _batches(platform, shape.vocabulary + shape.hidden)
            if name == "score":
                race = _scoring(_NETWORK, partial(_initialised, shape), batches)
            else:
                race = _training(shape, batches)
            found.append(_labelled(race, label, values))
        return found

    return lab.run("mlp", _ABOUT, races, device, effort, out, progress)


def sweep_ngram(
    *,
    order: Sizes = _ORDER,
    tokens: Sizes | None = None,
    batch: Sizes | None = None,
    work: Names = ("build", "score"),
    corpus: str | os.PathLike[str] | None = None,
    device: str | None = None,
    out: Folder | None = None,
    effort: Effort | None = None,
    progress: Progress | None = None,
    **reading: Any,
) -> Run:
    """Measure a modified Kneser-Ney model at every combination of the given values.

    This function runs on the host. Building goes from ids on the device to an indexed model, and
    scoring reads the training text. A size that does not fit is recorded as out of memory.

    Args:
        order: The order of the model. This and the next three take one value or several.
        tokens: The length of the training text, which is rounded up to a whole sentence. The
            default is the whole `corpus`, or a million. A `corpus` that is too short is repeated
            with 30% of its words redrawn, with a warning.
        batch: The tokens that one call scores. The default is the powers of 4 that suit the device.
        work: `"build"`, `"score"`, or both.
        corpus: A file of words, with one sentence on each line. The default is generated text
            whose words and phrases follow Zipf's law.
        device: As in `overview`.
        out: As in `overview`.
        effort: As in `overview`.
        progress: As in `overview`.
        **reading: The options of `jaxlm.read_text`, for `corpus`.

    Returns:
        The results, with a row for each device, work, model and batch size.
    """
    orders = _sizes("`order`", order, high=MAX_ORDER)
    lengths = None if tokens is None else _sizes("`tokens`", tokens, high=MAX_TOKENS)
    given, works = _given_batches(batch), _names("`work`", work, ("build", "score"))
    whole = None if corpus is None else corpora.read(os.fspath(corpus), **reading)
    lengths = lengths or [_TOKENS if whole is None else len(whole)]
    if whole is not None and max(lengths) > len(whole):
        message = f"The corpus has only {len(whole):,} tokens, so it is repeated with 30% redrawn."
        warnings.warn(message, stacklevel=2)

    def races(platform: str) -> list[Race]:
        found = []
        for length, n in itertools.product(lengths, orders if "build" in works else ()):
            race = _building(partial(_text, whole, length), length, n)
            found.append(_labelled(race, f"order {n}" if orders[1:] else "", {"order": n}))
        combinations = _combinations({"tokens": lengths, "order": orders})
        for label, values in combinations if "score" in works else ():
            model = partial(_counted, partial(_text, whole, values["tokens"]), values["order"])
            race = _scoring(_COUNTS, model, given or _batches(platform))
            found.append(_labelled(race, label, values))
        return found

    described = None if whole is None else whole.describe(os.path.basename(corpus or ""))
    return lab.run("ngram", _ABOUT, races, device, effort, out, progress, described)


def sweep_model(
    model: Model,
    stream: Any = None,
    *,
    batch: Sizes | None = None,
    device: str | None = None,
    out: Folder | None = None,
    effort: Effort | None = None,
    progress: Progress | None = None,
) -> Run:
    """Measure how fast any model scores, in per-token loops and at each batch size.

    This function runs on the host.

    Args:
        model: Any model.
        stream: The ids to score, which are repeated to fill a large batch. The default is a
            sample from the model.
        batch: The tokens in one call. The default is the powers of 4 that suit model and device.
        device: As in `overview`.
        out: As in `overview`.
        effort: As in `overview`.
        progress: As in `overview`.

    Returns:
        The results, with a row for each device and loop or batch size.
    """
    check_model(model)
    check_host_call("sweep_model", "call it outside the transformation", model, stream)
    given = _given_batches(batch)
    if stream is None:
        ids = np.asarray(sample(model, jax.random.key(SEED), 32, max_length=32, warn=False))
        stream = ids[ids != PAD]
    stream = as_corpus(stream, model.alphabet)

    def placed() -> tuple[Model, np.ndarray, dict[str, Any]]:
        details = {"kind": codecs.summarize(model)["kind"], "vocabulary": model.alphabet.size}
        return jax.device_put(model, devices.current()), stream, details

    def races(platform: str) -> list[Race]:
        batches = given or _batches(platform, scoring_width(model))
        return [_scoring("model", placed, batches, loops=True)]

    return lab.run("model", _ABOUT, races, device, effort, out, progress)


def _scoring(
    family: str,
    make: Callable[[], tuple[Model, np.ndarray, dict[str, Any]]],
    batches: Sequence[int],
    loops: bool = False,
) -> Race:
    """`make` returns the model, the ids to score, and the details of the rows."""
    loop = Measurement("", f"{family}: score", "", "", baseline="jitted loop")
    names = ["jitted loop", "compiled loop"] if loops else []

    def prepare() -> list[Variant]:
        model, stream, details = make()
        variants = workloads.loops(model, stream) if loops else []
        variants += [workloads.scoring(model, stream, batch) for batch in batches]
        for variant in variants:
            variant.details.update(details)
        return variants

    rows = [replace(loop, system=name) for name in names]
    return Race(rows + _curve(f"{family}: score by batch", batches), prepare)


def _training(shape: Shape, batches: Sequence[int]) -> Race:
    def prepare() -> list[Variant]:
        variants = workloads.training(shape, _ids_for(shape), batches)
        for variant in variants:
            variant.details.update(_details(shape))
        return variants

    return Race(_curve(f"{_NETWORK}: train by batch", batches), prepare)


def _building(text: Callable[[], Corpus], tokens: int, order: int) -> Race:
    row = Measurement("", f"{_COUNTS}: build", "jaxlm", "", axis="tokens", size=tokens)
    return Race([row], lambda: [workloads.building(text(), order)])


def _curve(work: str, batches: Sequence[int]) -> list[Measurement]:
    return [Measurement("", work, "jaxlm", "", axis=_AXIS, size=batch) for batch in batches]


def _labelled(race: Race, label: str, details: dict[str, Any]) -> Race:
    rows = [replace(row, system=label or row.system, details=details) for row in race.rows]
    return race._replace(rows=rows)


def _counted(text: Callable[[], Corpus], order: int) -> tuple[Model, np.ndarray, dict[str, Any]]:
    corpus = text()
    model = workloads.count_model(corpus.stream, corpus.alphabet, order)
    details = {"order": order, "tokens": len(corpus), "vocabulary": corpus.alphabet.size}
    return model, corpus.stream, details | {"dtype": "float32"}


def _initialised(shape: Shape) -> tuple[Model, np.ndarray, dict[str, Any]]:
    return shape.model(), _ids_for(shape), _details(shape)


def _details(shape: Shape) -> dict[str, Any]:
    sizes = {name: value for name, value in shape._asdict().items() if name != "batch"}
    return sizes | {"products": precision.products(shape.dtype)}


def _ids_for(shape: Shape) -> np.ndarray:
    return _text(None, _TOKENS).stream % shape.vocabulary


@lru_cache(1)
def _text(whole: Corpus | None, tokens: int) -> Corpus:
    memory.require(_GENERATING * tokens, f"a text of {tokens:,} tokens", "Use fewer `tokens`.")
    return corpora.generate(tokens) if whole is None else whole.sized(tokens)


def _batches(platform: str, width: int = 1) -> list[int]:
    """Return at least six powers of 4, for a model with `width` activations for each token."""
    widest, largest = (
        (_WIDEST_ON_CPU, _LARGEST_ON_CPU) if platform == "cpu" else (_WIDEST, _LARGEST)
    )
    return [4**n for n in range(12) if n < 6 or 4**n <= min(widest // width, largest)]


def _combinations(settings: Mapping[str, Sequence[Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Return every choice of values, with a label that names those which are swept."""

    def label(values: dict[str, Any]) -> str:
        swept = ((name, value) for name, value in values.items() if settings[name][1:])
        return ", ".join(v if isinstance(v, str) else f"{name} {v:,}" for name, v in swept)

    choices = (dict(zip(settings, v, strict=True)) for v in itertools.product(*settings.values()))
    return [(label(values), values) for values in choices]


def _given_batches(batch: Sizes | None) -> list[int] | None:
    return None if batch is None else sorted(_sizes("`batch`", batch))


def _sizes(name: str, given: Any, low: int = 1, high: int = 2**31 - 1) -> list[int]:
    """Check one whole number or several. A float such as 1e6 counts as whole."""
    values = [
        int(x) if isinstance(x, float) and x.is_integer() else x for x in _listed(name, given)
    ]
    for value in values:
        check_integer(name, value, low, high)
    return [*dict.fromkeys(map(int, values))]


def _names(name: str, given: Names, choices: Collection[str]) -> list[str]:
    for value in (values := _listed(name, given)):
        check_choice(name, value, choices)
    return [*dict.fromkeys(values)]


def _listed(name: str, given: Any) -> list[Any]:
    values = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise InputError(f"{name} is empty; give at least one value.")
    return values
