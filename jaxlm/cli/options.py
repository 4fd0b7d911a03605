"""The arguments and options that several commands share, and their checks.

A dataclass is a group of options. A command takes the group as one keyword argument.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.errors import MAX_SEED, SMOOTHERS, InputError, check_integer

TEXT_HELP = "Text in any format that training reads; - is standard input."
_SMOOTHING_HELP = f"The smoother: {', '.join(SMOOTHERS)}."
_PARAMETER_HELP = (
    "The smoother's k, weight, alpha or discount: one number, or one for each order. The default "
    "smoother takes none."
)
_UNIT_HELP = (
    "What a token is, by default a word. This flag and the next seven describe a training corpus "
    "or an ARPA file. A model file needs none of them, because it holds its own tokenizer."
)

Corpus = Annotated[
    list[str],
    Argument(metavar="CORPUS", help="Text, tables, .npy ids or folders; - is standard input."),
]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model file or an ARPA file.")]
Out = Annotated[str, Option(metavar="MODEL", help="The model file to write.")]
NgramOut = Annotated[
    str,
    Option(metavar="MODEL", help="A model file, a name like x.arpa, or - to print ARPA."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of text files, if it is not UTF-8.")
]
Smoothing = Annotated[str, Option(metavar="NAME", help=_SMOOTHING_HELP)]
Parameter = Annotated[str | None, Option(metavar="X[,X...]", help=_PARAMETER_HELP)]
Device = Annotated[
    str, Option(metavar="NAME", help="The device: auto, cpu, gpu, tpu, or one like gpu:1.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed of every random choice.")]
Json = Annotated[bool, Option("--json", help="Print JSON. A number that is not finite is null.")]


@dataclass(frozen=True)
class Reading:
    """The options of `read_text`."""

    field: Annotated[
        str | None, Option(metavar="NAME", help="The field of a table that holds the text.")
    ] = None
    format: Annotated[
        str | None,
        Option(
            metavar="text|jsonl|csv|tsv|parquet",
            help="The format of every file. By default it is detected.",
        ),
    ] = None
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Skip bad lines and records, and count them.")
    ] = False
    encoding: Encoding = None


@dataclass(frozen=True)
class Tokens:
    """The options that define the tokens of a training corpus or of an ARPA file."""

    unit: Annotated[str | None, Option(metavar="word|char|byte|id", help=_UNIT_HELP)] = None
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="A Hugging Face name, or a tokenizer's or a model's file."),
    ] = None
    documents: Annotated[
        bool,
        Option(
            "--documents",
            help="With --tokenizer, encode each file or record whole, with its line breaks.",
        ),
    ] = False
    lowercase: Annotated[bool, Option("--lowercase", help="Put text in lower case.")] = False
    normalize: Annotated[
        str | None, Option(metavar="NFC|NFD|NFKC|NFKD", help="Put text in this Unicode form.")
    ] = None
    boundary: Annotated[
        int | None, Option(metavar="ID", help="For ids or subwords, the id that ends a sentence.")
    ] = None
    unknown: Annotated[
        int | None, Option(metavar="ID", help="For ids, the id of the unknown token.")
    ] = None
    vocab_size: Annotated[
        int | None, Option(metavar="N", help="For ids, the number of distinct ids.")
    ] = None


@dataclass(frozen=True)
class Vocabulary:
    """The options that choose a vocabulary."""

    min_count: Annotated[int, Option(metavar="K", help="Tokens seen fewer times become <unk>.")] = 1
    max_vocab: Annotated[
        int | None, Option(metavar="N", help="Keep at most N tokens, including </s> and <unk>.")
    ] = None
    vocab: Annotated[
        str | None, Option(metavar="FILE", help="The vocabulary, with one token on each line.")
    ] = None
    bpe: Annotated[
        int | None, Option(metavar="N", help="Learn N subwords from the corpus, and use them.")
    ] = None


@dataclass(frozen=True)
class Cluster:
    """The options for the devices and processes that share the work."""

    devices: Annotated[
        str | None, Option(metavar="N|all", help="Share the work among N devices of one kind.")
    ] = None
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The address of a job's first process.")
    ] = None
    processes: Annotated[
        int | None, Option(metavar="N", help="The number of processes in the job.")
    ] = None
    process_id: Annotated[
        int | None, Option(metavar="N", help="This process's number in the job, from 0.")
    ] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the fields of each group in place of the group.

    The wrapper also checks the shared flags, before the command opens a file or imports JAX.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        _check_shared_flags(values)
        command(**values)

    flat = []
    for name, parameter in parameters.items():
        fields = inspect.signature(groups[name]).parameters if name in groups else {name: parameter}
        flat += [each.replace(kind=each.KEYWORD_ONLY) for each in fields.values()]
    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def flags(group: Any) -> dict[str, Any]:
    """Return the options of a group that differ from their defaults, by flag."""
    given = (f.name for f in dataclasses.fields(group) if getattr(group, f.name) != f.default)
    return {f"--{name.replace('_', '-')}": getattr(group, name) for name in given}


def tokenizer_options(
    tokens: Tokens,
    vocabulary: Vocabulary = Vocabulary(),
    encoding: str | None = None,
    split_punctuation: bool = False,
) -> "jaxlm.TokenizerOptions":
    """Return the library's options for these flags. This opens --tokenizer and --vocab."""
    from jaxlm.io.paths import check_shared

    if tokens.tokenizer is not None:
        names = "boundary", "lowercase", "normalize", "documents"
        settings = {name: vars(tokens)[name] for name in names}
        return jaxlm.TokenizerOptions(tokenizer=jaxlm.load_tokenizer(tokens.tokenizer, **settings))
    listed = None
    if vocabulary.vocab is not None:
        check_shared(vocabulary.vocab)
        listed = jaxlm.read_text(vocabulary.vocab, encoding=encoding, format="text").lines()
    return _as_options(tokens, vocabulary, vocabulary=listed, split_punctuation=split_punctuation)


def library_options(tokens: Tokens, vocabulary: Vocabulary, reading: Reading) -> dict[str, Any]:
    """Return the keyword arguments with which the library reads a training corpus."""
    return vars(tokenizer_options(tokens, vocabulary, reading.encoding)) | vars(reading)


def input_paths(corpus: list[str], *others: str | None) -> list[str]:
    """Return all of a command's inputs, of which only one may be standard input."""
    paths = [*corpus, *filter(None, others)]
    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once; give files for the rest.")
    return paths


def integers(flag: str, text: str, example: str) -> list[int]:
    """Parse the value of a flag that takes whole numbers, separated by commas or spaces."""
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"{flag} is {text!r}; give whole numbers with commas, such as {example}.")
    return [int(word) for word in words]


def _check_shared_flags(values: dict[str, Any]) -> None:
    check_integer("--seed", values.get("seed") or 0, 0, MAX_SEED)
    jaxlm.ReadOptions(**vars(values.get("reading", Reading(encoding=values.get("encoding")))))
    tokens, vocabulary = values.get("tokens", Tokens()), values.get("vocabulary", Vocabulary())
    if tokens.tokenizer is None:
        _as_options(tokens, vocabulary, vocabulary=None if vocabulary.vocab is None else [])
    elif conflicts := sorted(flags(tokens).keys() & {"--unit", "--unknown", "--vocab-size"}):
        raise InputError(f"{conflicts[0]} does not go with --tokenizer; leave it out.")
    elif conflicts := list(flags(vocabulary)):
        raise InputError(f"{conflicts[0]} does not go with a tokenizer; leave it out.")


def _as_options(tokens: Tokens, chosen: Vocabulary, **more: Any) -> "jaxlm.TokenizerOptions":
    more |= {"min_count": chosen.min_count, "max_size": chosen.max_vocab, "bpe": chosen.bpe}
    return jaxlm.TokenizerOptions(**vars(tokens), **more)
