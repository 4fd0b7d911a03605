"""The models and count files that commands open and write, and checks of the shared flags."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jaxlm
from jaxlm.cli.options import Tokens, check_flags, flags, refuse, tokenizer_options  # noqa: F401
from jaxlm.cli.output import note
from jaxlm.errors import InputError
from jaxlm.io import formats
from jaxlm.io.formats import files_of, holds_counts, is_folder_of_counts
from jaxlm.io.outputs import guard, is_arpa_name

if TYPE_CHECKING:
    from jaxlm.io.documents import Document

# Count files among a command's inputs, and the tokens that they commit it to.


def is_count_file(path: str) -> bool:
    try:
        with open(path if os.path.isfile(path) else os.devnull, "rb") as file:
            return path != "-" and holds_counts(file.read(64))
    except OSError:  # the reader will say why
        return False


def has_counts(*corpus: str) -> bool:
    return any(is_count_file(path) or is_folder_of_counts(path) for path in corpus)


def listed(corpus: list[str]) -> list[str]:
    """With the files of each folder of counts in its place."""
    return [path for x in corpus for path in (files_of(x) if is_folder_of_counts(x) else [x])]


def inherited(tokens: Tokens, paths: list[str], order: int) -> Tokens:
    """Text beside count files is read as theirs was, and no flag may say otherwise."""
    from jaxlm.ngram.counting import count_file

    asked, sizes = flags(replace(tokens, vocab_size=None)), []
    found = {path: count_file.peek(path) for path in filter(is_count_file, paths)}
    for path, (counted_to, alphabet, settings) in found.items():
        if counted_to < order:
            raise InputError(
                f"{path} was counted to order {counted_to}; pass --order {counted_to}, or count "
                "its text again."
            )
        stored = Tokens(**{k: settings[k] for k in settings.keys() - {"engine"}})
        if stored.unit == "id":
            sizes.append(alphabet.size)
            stored = replace(stored, boundary=alphabet.boundary, unknown=alphabet.unknown)
            stored = replace(stored, vocab_size=tokens.vocab_size or max(sizes))
        for flag in () if "--tokenizer" in asked else asked:
            if flags(stored).get(flag) != asked[flag]:
                raise InputError(f"{path} was not counted with this {flag}; leave the flag out.")
    if not found or "--tokenizer" in asked:
        return tokens
    return Tokens(tokenizer=path) if stored.unit == "subword" else stored


# The models that commands open and write.

_OF_IDS = "--boundary", "--unknown", "--vocab-size"


def load(
    path: str, tokens: Tokens, encoding: str | None = None, mesh: Any = None
) -> "jaxlm.TextModel":
    read = partial(jaxlm.TextModel.load, path, encoding=encoding, mesh=mesh)
    if tokenizer := fixed_tokenizer(tokens):
        return read(tokenizer=tokenizer)
    text_model = read(unit=tokens.unit, lowercase=tokens.lowercase, normalize=tokens.normalize)
    if tokens.unit == "id" and not says_its_tokens(path):
        boundary = text_model.model.alphabet.boundary
        note(f"Taking the id {boundary} as </s>; --boundary and --vocab-size name another.")
    return text_model


def check_numbering(
    path: str, tokens: Tokens, tokenizer: "jaxlm.Tokenizer", documents: Iterable["Document"]
) -> None:
    """The words of an ARPA file get their ids as it is read, so no array can be in those."""
    arrays = [document.name for document in documents if document.ids is not None]
    numbered_here = tokens.tokenizer is None and tokenizer.unit in ("word", "char")
    if arrays and numbered_here and not is_model_file(path):
        raise InputError(
            f"{arrays[0]} holds ids, and {path} does not say how its tokens are numbered. Give "
            "--tokenizer, or if they are numbers, --vocab-size and --boundary."
        )


def fixed_tokenizer(tokens: Tokens) -> "jaxlm.Tokenizer | None":
    """The tokenizer, if the options define it without a corpus or an ARPA file."""
    given = flags(tokens)
    if (path := tokens.tokenizer) is not None and (is_model_file(path) or is_count_file(path)):
        refuse(given, "another model's tokenizer", *sorted(given.keys() - {"--tokenizer"}))
        from jaxlm.ngram.counting import count_file
        from jaxlm.storage import model_file

        return (model_file if is_model_file(path) else count_file).load_tokenizer(path)
    if tokens.tokenizer is not None:
        refuse(given, "--tokenizer", "--unit", "--unknown", "--vocab-size")
        return jaxlm.load_tokenizer(
            tokens.tokenizer,
            boundary=tokens.boundary,
            lowercase=tokens.lowercase,
            normalize=tokens.normalize,
        )
    if tokens.unit not in (None, "id"):
        refuse(given, f"--unit {tokens.unit}", *_OF_IDS)
    elif tokens.unit or given.keys() & _OF_IDS:
        refuse(given, "ids", "--lowercase", "--normalize")
    if tokens.vocab_size is not None:
        alphabet = jaxlm.Alphabet(tokens.vocab_size, tokens.boundary or 0, tokens.unknown)
        return jaxlm.id_tokenizer(alphabet)
    if given.keys() & _OF_IDS:
        raise InputError("--boundary and --unknown are for ids; add --vocab-size, or drop them.")
    return None


def check_output(out: str, inputs: list[str], tokens: Tokens, *, arpa: bool = True) -> str:
    """Guard a model's path before the work, and return the path to save to."""
    from jaxlm.runtime import cluster

    if not cluster.is_first():
        return out
    if is_arpa_name(out) and not arpa:
        raise InputError("ARPA holds only n-gram models; use a name such as model.jaxlm.")
    kind = formats.ARPA if is_arpa_name(out) else formats.MODEL
    return guard(out, kind, [*inputs, *tokenizer_files(tokens)])


def tokenizer_files(tokens: Tokens) -> list[str]:
    """Return the files that --tokenizer may be read from. A Hugging Face name has none."""
    if not tokens.tokenizer or not os.path.exists(tokens.tokenizer):
        return []
    if not os.path.isdir(tokens.tokenizer):
        return [tokens.tokenizer]
    files = formats.walk(tokens.tokenizer)
    return [file for file in files if formats.kind_of(file) in (None, formats.TOKENIZER)]


def save(text_model: "jaxlm.TextModel", out: str, tokens: Tokens, source: str = "") -> None:
    """ARPA cannot hold a subword tokenizer, so the user is told where to find it. `source` is the
    file that the model came from. Of many processes, the first writes.
    """
    from jaxlm.runtime import cluster

    if not cluster.is_first():
        return
    text_model.save(out)
    if is_arpa_name(out) and text_model.tokenizer.unit == "subword":
        needed = flags(Tokens(tokenizer=tokens.tokenizer or source, boundary=tokens.boundary))
        words = [str(word) for pair in needed.items() for word in pair]
        note(f"An ARPA file does not hold its tokenizer. Read it with: {shlex.join(words)}")


def describe(text_model: "jaxlm.TextModel", path: str) -> dict[str, Any]:
    from jaxlm.runtime import cluster
    from jaxlm.storage import codecs
    from jaxlm.text import serialization

    record = {
        "file": path,
        "file_bytes": os.path.getsize(path) if cluster.is_first() else None,
        **serialization.summarize_tokenizer(text_model.tokenizer),
        "vocabulary": text_model.model.alphabet.size,
        **codecs.summarize(text_model.model),
    }
    return record | {name: value for name, value in text_model.notes.items() if name not in record}


def says_its_tokens(path: str) -> bool:
    from jaxlm.storage.arpa.sections import has_comment

    return is_model_file(path) or has_comment(path)


def is_model_file(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return formats.is_model_file(file.read(64))


_is_model = is_model_file


def describe_counts(path: str) -> dict[str, Any]:
    from jaxlm.cli.train_ngram import of_file, summarize
    from jaxlm.ngram.counting import count_file

    return of_file(path) | summarize(count_file.load(path))
