"""Check the values of the shared flags before any input is opened. Nothing here imports JAX."""

import jaxlm
from jaxlm.cli.models import refuse
from jaxlm.cli.options import Reading, Tokens, Vocabulary, flags
from jaxlm.errors import check_choice, check_integer
from jaxlm.limits import MAX_VOCABULARY


def check_flags(
    tokens: Tokens, reading: Reading | None = None, vocabulary: Vocabulary | None = None
) -> None:
    from jaxlm.text.corpora import given_tokenizer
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
