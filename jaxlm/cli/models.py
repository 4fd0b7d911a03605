"""Open, save and describe the models that commands take and produce."""

import os
import shlex
from functools import partial
from typing import Any

import jaxlm
from jaxlm.cli.options import Tokens, flags, tokenizer_options
from jaxlm.cli.output import is_first, note
from jaxlm.errors import InputError
from jaxlm.io import formats
from jaxlm.io.outputs import STDOUT, guard, is_arpa_name


def load(
    path: str, tokens: Tokens, encoding: str | None = None, mesh: Any = None
) -> "jaxlm.TextModel":
    """Open a model file or an ARPA file. The flags say what the tokens of an ARPA file are."""
    from jaxlm.storage.model_file import describes_tokens

    options = tokenizer_options(tokens)
    read = partial(jaxlm.TextModel.load, path, encoding=encoding, mesh=mesh)
    if tokenizer := options.tokenizer or options.id_tokenizer():
        return read(tokenizer=tokenizer)
    text_model = read(unit=tokens.unit, lowercase=tokens.lowercase, normalize=tokens.normalize)
    if tokens.unit == "id" and not describes_tokens(path):
        boundary = text_model.tokenizer.alphabet.boundary
        note(f"Taking the id {boundary} as </s>; --boundary and --vocab-size name another.")
    return text_model


def check_output(out: str, inputs: list[str], tokens: Tokens, *, arpa: bool = True) -> str:
    """Check before the work that a model can be saved as `out`, and return the path to save to."""
    if not is_first():
        return out
    if out == STDOUT and not arpa:
        raise InputError("Only ARPA can go to standard output; use a name such as model.jaxlm.")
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
    """Save a model, if this is the first process. `source` is the file that the model came from.

    ARPA cannot hold a subword tokenizer, so a note then says where to find the tokenizer.
    """
    if not is_first():
        return
    text_model.save(out)
    if is_arpa_name(out) and text_model.tokenizer.unit == "subword":
        needed = flags(Tokens(tokenizer=tokens.tokenizer or source, boundary=tokens.boundary))
        words = [str(word) for pair in needed.items() for word in pair]
        note(f"An ARPA file does not hold its tokenizer. Read it with: {shlex.join(words)}")


def describe(text_model: "jaxlm.TextModel", path: str) -> dict[str, Any]:
    """Return the record that commands print about a model and its file."""
    from jaxlm.storage import codecs
    from jaxlm.text.serialization import summarize_tokenizer

    record = {
        **describe_file(path),
        **summarize_tokenizer(text_model.tokenizer),
        "vocabulary": text_model.tokenizer.alphabet.size,
        **codecs.summarize(text_model.peek_model()),
    }
    return record | {name: value for name, value in text_model.notes.items() if name not in record}


def describe_counts(path: str) -> dict[str, Any]:
    """Check a count file, and return the record that `jaxlm info` prints about it."""
    from jaxlm.ngram.counting.count import CorpusCounts
    from jaxlm.stages import summarize_counts

    total = CorpusCounts(None)
    total.add_file(path)
    return describe_file(path) | summarize_counts(total)


def describe_file(path: str) -> dict[str, Any]:
    if path == STDOUT:
        return {"file": path}
    return {"file": path, "file_bytes": os.path.getsize(path) if is_first() else None}
