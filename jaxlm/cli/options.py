"""Arguments and options that several commands share. A dataclass is a group of options."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.errors import MAX_VOCABULARY, SMOOTHINGS, InputError, check_choice, check_integer

Corpus = Annotated[
    list[str],
    Argument(metavar="CORPUS...", help="Text, tables, .npy ids or folders; - is stdin."),
]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model file or an ARPA file.")]
Out = Annotated[str, Option(metavar="MODEL", help="The model file to write.")]
NgramOut = Annotated[str, Option(metavar="MODEL", help="A model file, or x.arpa or x.arpa.gz.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of text files, if not UTF-8.")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, gpu, tpu, or one like gpu:1.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes every random choice.")]
Json = Annotated[bool, Option("--json", help="Print JSON. A number that is not finite is null.")]


@dataclass(frozen=True)
class Reading:
    """The options of `read_text`."""

    field: Annotated[
        str | None, Option(metavar="NAME", help="The field of a table that holds the text.")
    ] = None
    format: Annotated[
        str | None,
        Option(metavar="text|jsonl|csv|tsv|parquet", help="If a file's name does not give it."),
    ] = None
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Skip bad lines and records, and count them.")
    ] = False
    encoding: Encoding = None


@dataclass(frozen=True)
class Tokens:
    """What the tokens are: in training, or of an ARPA file."""

    unit: Annotated[
        str | None,
        Option(metavar="word|char|byte|id", help="What a token is; by default, a word."),
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="A Hugging Face name, or a tokenizer's or a model's file."),
    ] = None
    lowercase: Annotated[bool, Option("--lowercase", help="Put text in lower case.")] = False
    normalize: Annotated[
        str | None, Option(metavar="NFC|NFD|NFKC|NFKD", help="Put text in this Unicode form.")
    ] = None
    boundary: Annotated[
        int | None, Option(metavar="ID", help="Of ids or subwords: the end of a sentence.")
    ] = None
    unknown: Annotated[int | None, Option(metavar="ID", help="Of ids: the unknown token.")] = None
    vocab_size: Annotated[int | None, Option(metavar="N", help="Of ids: how many.")] = None


@dataclass(frozen=True)
class Vocabulary:
    """How a vocabulary is chosen."""

    min_count: Annotated[int, Option(metavar="K", help="Tokens seen fewer times become <unk>.")] = 1
    max_vocab: Annotated[
        int | None, Option(metavar="N", help="Keep N tokens at most, </s> and <unk> included.")
    ] = None
    vocab: Annotated[
        str | None, Option(metavar="FILE", help="The vocabulary, one token a line.")
    ] = None
    bpe: Annotated[
        int | None, Option(metavar="N", help="Learn N subwords from the corpus, and use those.")
    ] = None


@dataclass(frozen=True)
class Cluster:
    """The devices and processes that share the work."""

    devices: Annotated[
        str | None, Option(metavar="N|all", help="Share the work among N devices of one kind.")
    ] = None
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Of many processes: where the first listens.")
    ] = None
    processes: Annotated[int | None, Option(metavar="N", help="How many processes.")] = None
    process_id: Annotated[int | None, Option(metavar="N", help="Which this is, from 0.")] = None


def flags(group: Any) -> dict[str, Any]:
    """The options of a group that were given, by flag."""
    given = (f.name for f in dataclasses.fields(group) if getattr(group, f.name) != f.default)
    return {f"--{name.replace('_', '-')}": getattr(group, name) for name in given}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each group, in the place of the group."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    flat = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, one in parameters.items()
        for each in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [one]
        )
    ]
    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def refuse(given: dict[str, Any], reason: str, *excluded: str) -> None:
    for flag in excluded:
        if flag in given:
            raise InputError(f"{flag} does not go with {reason}; leave it out.")


# Check the values of the shared flags before any input is opened. Nothing here imports JAX.


def check_flags(
    tokens: Tokens, reading: Reading | None = None, vocabulary: Vocabulary | None = None
) -> None:
    from jaxlm.text.corpus import given_tokenizer
    from jaxlm.text.normalization import Normalizer

    if tokens.unit is not None:
        check_choice("--unit", tokens.unit, ("word", "char", "byte", "id"))
    Normalizer(tokens.lowercase, tokens.normalize)
    size = MAX_VOCABULARY if tokens.vocab_size is None else tokens.vocab_size
    check_integer("--vocab-size", size, 1, MAX_VOCABULARY)
    check_integer("--boundary", tokens.boundary or 0, 0, size - 1)
    check_integer("--unknown", tokens.unknown or 0, 0, size - 1)
    if reading is not None:
        jaxlm.read_text(**vars(reading))  # without a path, it only checks its options
    if vocabulary is not None:
        given_tokenizer("word", vocabulary.min_count, vocabulary.max_vocab, None)
        if vocabulary.bpe is not None:
            check_integer("--bpe", vocabulary.bpe, 4, 10**7)
        if tokens.tokenizer is not None:
            refuse(flags(vocabulary), "a tokenizer", *flags(vocabulary))


def input_paths(corpus: list[str], *others: str | None) -> list[str]:
    paths = [*corpus, *filter(None, others)]
    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once; give files for the rest.")
    return paths


_SMOOTHING_HELP = f"{', '.join(SMOOTHINGS[:-1])} or {SMOOTHINGS[-1]}."
_PARAMETER_HELP = "The smoother's k, weight, alpha or discount: one number, or one for each order."

Smoothing = Annotated[str, Option(metavar="NAME", help=_SMOOTHING_HELP)]
Parameter = Annotated[str | None, Option(metavar="X[,X...]", help=_PARAMETER_HELP)]


def named_smoother(name: str, parameter: str | None, order: int) -> "jaxlm.ngram.Smoother":
    from jaxlm.ngram.estimation import is_fittable, per_order
    from jaxlm.ngram.smoothers import SMOOTHERS

    check_choice("--smoothing", name, SMOOTHERS)
    default = SMOOTHERS[name]()
    if parameter is None:
        return default
    if not is_fittable(default):
        raise InputError(f"{name} takes no --parameter; leave it out, or change --smoothing.")
    try:
        values = [float(value) for value in parameter.split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, order):
        raise InputError(f"--parameter is {parameter!r}; give one number, or {order} with commas.")
    setting = {dataclasses.fields(default)[0].name: values * (order // len(values))}
    return per_order(SMOOTHERS[name](**setting), order)
