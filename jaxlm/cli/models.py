"""The models that commands open and write."""

import os
import shlex
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import jaxlm
from jaxlm.cli.count_files import is_count_file
from jaxlm.cli.options import Tokens, flags
from jaxlm.cli.output import note
from jaxlm.errors import InputError
from jaxlm.storage.atomic import guard
from jaxlm.storage.names import is_arpa_name
from jaxlm.text import folders, signatures

if TYPE_CHECKING:
    from jaxlm.text.documents import Document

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
    if arrays and numbered_here and not _is_model(path):
        raise InputError(
            f"{arrays[0]} holds ids, and {path} does not say how its tokens are numbered. Give "
            "--tokenizer, or if they are numbers, --vocab-size and --boundary."
        )


def fixed_tokenizer(tokens: Tokens) -> "jaxlm.Tokenizer | None":
    """The tokenizer, if the options define it without a corpus or an ARPA file."""
    given = flags(tokens)
    if (path := tokens.tokenizer) is not None and (_is_model(path) or is_count_file(path)):
        refuse(given, "another model's tokenizer", *sorted(given.keys() - {"--tokenizer"}))
        from jaxlm.storage import count_file, model_file

        return (model_file if _is_model(path) else count_file).load_tokenizer(path)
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


def refuse(given: dict[str, Any], reason: str, *excluded: str) -> None:
    for flag in excluded:
        if flag in given:
            raise InputError(f"{flag} does not go with {reason}; leave it out.")


def check_output(out: str, inputs: list[str], tokens: Tokens, *, arpa: bool = True) -> str:
    """Guard a model's path before the work, and return the path to save to."""
    from jaxlm import hosts

    if not hosts.is_first():
        return out
    if is_arpa_name(out) and not arpa:
        raise InputError("ARPA holds only n-gram models; use a name such as model.jaxlm.")
    kind = signatures.ARPA if is_arpa_name(out) else signatures.MODEL
    return guard(out, kind, [*inputs, *tokenizer_files(tokens)])


def tokenizer_files(tokens: Tokens) -> list[str]:
    """Return the files that --tokenizer may be read from. A Hugging Face name has none."""
    if not tokens.tokenizer or not os.path.exists(tokens.tokenizer):
        return []
    if not os.path.isdir(tokens.tokenizer):
        return [tokens.tokenizer]
    files = folders.walk(tokens.tokenizer)
    return [file for file in files if folders.kind_of(file) in (None, signatures.TOKENIZER)]


def save(text_model: "jaxlm.TextModel", out: str, tokens: Tokens, source: str = "") -> None:
    """ARPA cannot hold a subword tokenizer, so the user is told where to find it. `source` is the
    file that the model came from. Of many processes, the first writes.
    """
    from jaxlm import hosts

    if not hosts.is_first():
        return
    text_model.save(out)
    if is_arpa_name(out) and text_model.tokenizer.unit == "subword":
        needed = flags(Tokens(tokenizer=tokens.tokenizer or source, boundary=tokens.boundary))
        words = [str(word) for pair in needed.items() for word in pair]
        note(f"An ARPA file does not hold its tokenizer. Read it with: {shlex.join(words)}")


def describe(text_model: "jaxlm.TextModel", path: str) -> dict[str, Any]:
    from jaxlm import hosts
    from jaxlm.storage import kinds, tokenizers

    record = {
        "file": path,
        "file_bytes": os.path.getsize(path) if hosts.is_first() else None,
        **tokenizers.summarize(text_model.tokenizer),
        "vocabulary": text_model.model.alphabet.size,
        **kinds.summarize(text_model.model),
    }
    return record | {name: value for name, value in text_model.notes.items() if name not in record}


def says_its_tokens(path: str) -> bool:
    from jaxlm.storage.arpa.sections import has_comment

    return _is_model(path) or has_comment(path)


def _is_model(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return signatures.is_model_file(file.read(64))
