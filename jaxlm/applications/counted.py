"""Add up the counts of corpora that were counted apart, each with a vocabulary of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxlm.errors import InputError
from jaxlm.ngram.counting.count_file import Counted
from jaxlm.ngram.counting.merge import Tally, relabelled, total
from jaxlm.storage.model_file import is_same
from jaxlm.text import serialization, vocabulary
from jaxlm.text.tokenizer import Tokenizer, id_tokenizer

LEARNT = "word", "char"


def joined(parts: Iterable[tuple[str, Counted]]) -> Counted:
    """The counts of named corpora, as if they had been one. They are taken one at a time."""
    tokenizer: Tokenizer | None = None

    def tallies() -> Iterator[Tally]:
        nonlocal tokenizer
        for name, (own, tally) in parts:
            if tokenizer is None:
                first, tokenizer = name, own
            check_alike(first, tokenizer, name, own)
            if own.unit in LEARNT:  # the union keeps the ids that have been given so far
                types, (_, ids) = vocabulary.union([tokenizer.token_strings, own.token_strings])
                tokenizer = Tokenizer.from_strings(own.unit, types, own.normalizer)
                tally = relabelled(tally, ids, len(types))
            elif own.alphabet.size > tokenizer.alphabet.size:
                tokenizer = own
            yield tally

    tally = total(tallies())
    assert tokenizer
    return Counted(tokenizer, tally)


def check_alike(name: str, one: Tokenizer, other_name: str, other: Tokenizer) -> None:
    """Words, characters and plain ids may differ in number. Subwords must be the same."""
    settings = serialization.summarize_tokenizer(one), serialization.summarize_tokenizer(other)
    if one.unit == other.unit == "id":
        size = max(one.alphabet.size, other.alphabet.size)
        one, other = (id_tokenizer(replace(each.alphabet, size=size)) for each in (one, other))
    if settings[0] != settings[1] or not (one.unit in LEARNT or is_same(one, other)):
        told = [", ".join(f"{key} {value}" for key, value in each.items()) for each in settings]
        raise InputError(
            f"{name} ({told[0]}) and {other_name} ({told[1]}) have different tokenizers. Count "
            "each text with the same --unit, --tokenizer, --lowercase, --normalize and special ids."
        )


def ranked(counted: Counted, min_count: int, max_size: int | None) -> Counted:
    """With the vocabulary that `tokenize` would choose."""
    tokenizer, tally = counted
    tokens, ids = vocabulary.most_frequent(
        tokenizer.token_strings, tally.unigrams, min_count, max_size
    )
    chosen = Tokenizer.from_strings(tokenizer.unit, tokens, tokenizer.normalizer)
    return Counted(chosen, relabelled(tally, ids, len(tokens)))


def restricted(counted: Counted, given: Tokenizer) -> Counted:
    """With a given vocabulary."""
    own, tally = counted
    check_alike("The counts", own, "the flags", given)
    if own.unit in LEARNT:
        ids = vocabulary.look_up(own.token_strings, given.token_strings)
    elif own.alphabet.size <= given.alphabet.size:
        ids = np.arange(own.alphabet.size, dtype=np.int32)
    else:
        raise InputError(f"The counts have {own.alphabet.size} ids; give that --vocab-size.")
    return Counted(given, relabelled(tally, ids, given.alphabet.size))
