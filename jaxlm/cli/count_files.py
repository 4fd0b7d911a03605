"""Count files among a command's inputs, and the tokens that they commit it to."""

import os
from dataclasses import replace

from jaxlm.cli.options import Tokens, flags
from jaxlm.errors import InputError
from jaxlm.text.folders import files_of, is_folder_of_counts
from jaxlm.text.signatures import holds_counts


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
    from jaxlm.storage import count_file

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
