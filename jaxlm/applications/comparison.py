"""Several models on one text, and the reasons why their figures may not compare."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.applications.open_vocabulary import OpenVocabulary
from jaxlm.errors import InputError
from jaxlm.inference.scoring import Evaluation
from jaxlm.io.documents import Document, Records
from jaxlm.io.encodings import end_last_line, raw_bytes
from jaxlm.io.reader import Text, documents
from jaxlm.streams import PAD
from jaxlm.text import encode, words
from jaxlm.text.corpus import _check_filled
from jaxlm.text.encode import Rules, assemble
from jaxlm.text.normalization import Normalizer
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.words import LINE_END, is_word
from jaxlm.text_model import TextModel

# One text for models of different units: what the coarsest of them can tell of it.


class CommonText(NamedTuple):
    """`data` is all the lines of `text`, and `words` counts their ends too."""

    text: Text
    data: bytes
    words: int


def common_text(text: Text, of_units: Collection[str]) -> CommonText:
    """Only byte models see blank lines, blanks at a line's ends and the bytes of an encoding, so
    those stay only if all models are such. Word models take any run of blanks for one space.
    """
    if set(of_units) != {"byte"}:
        text = _rewritten(text, "word" if {"word", "id"} & set(of_units) else "char")
    data = b"".join(end_last_line(raw_bytes(document)) for document in documents(text))
    counts = (words.fields(chunk)[1] for chunk in words.chunks(data))
    return CommonText(text, data, sum(int(words.sum()) + len(words) for words in counts))


def _rewritten(text: Text, unit: str) -> Text:
    """The text's tokens, spelt out again. Each file or record becomes a record."""
    found = documents(text)
    types, pieces = encode.discover(found, unit, Normalizer())
    stream, sizes, _ = assemble(found, pieces, Rules(keep_blank=False))
    _check_filled(found, sizes)
    # Each type, then each with what parts it from a following token, then nothing for padding.
    line_end, gap, nothing = pa.array(["\n", " " * (unit == "word"), ""], pa.large_string())
    types = pa.concat_arrays([pa.repeat(line_end, 1), types[1:]])
    parted = pc.binary_join_element_wise(types, gap, nothing)
    table = pa.concat_arrays([types, parted, pa.repeat(nothing, 1)])
    inside = (stream > LINE_END) & (np.roll(stream, -1) > LINE_END)
    spelt = table.take(np.where(stream == PAD, len(table) - 1, stream + inside * len(types)))
    offsets = np.frombuffer(spelt.buffers()[1], np.int64, len(spelt) + 1)
    ends = np.setdiff1d(offsets[np.append(stream == PAD, True)], [0])
    records = Records(ends, [*range(1, len(ends) + 1)], "record")
    data = spelt.buffers()[2][: ends[-1]].to_pybytes()
    return Text((Document(str(text), data, "utf-8", records=records),))


# Several models on one text, and the reasons why their figures may not compare.

Contender = TextModel | OpenVocabulary

# How much of the text a subword tokenizer must give back to count as losing nothing.
_SAMPLE_LINES = 1000


class Entry(NamedTuple):
    name: str
    tokenizer: Tokenizer
    spelt: bool
    result: Evaluation
    # The unknown tokens that stand for some text which the model did not have to predict.
    hidden: int


class Caveat(NamedTuple):
    """Any caveat spoils `perplexity`. One that is `per_byte` spoils the other measures too."""

    cause: str
    per_byte: bool
    message: str


def compare(models: Mapping[str, Contender], text: Text) -> dict[str, Any]:
    """As JSON: a row for each model, by bytes and words that are the same for all."""
    tokenizers = {name: _tokenizer(model) for name, model in models.items()}
    if any(document.ids is not None for document in documents(text)):
        first, *others = tokenizers.values()
        if any(
            t.alphabet != first.alphabet or t.token_strings != first.token_strings for t in others
        ):
            raise InputError(f"{text} holds ids, which these models number differently; give text.")
        common = CommonText(text, b"", 0)
    else:
        common = common_text(text, [tokenizer.unit for tokenizer in tokenizers.values()])
    entries = [_entry(name, model, common) for name, model in models.items()]
    caveats = [*_of_tokens(entries), *_of_text(entries, common.data)] if len(entries) > 1 else []
    return {
        "bytes": len(common.data) or None,
        "words": common.words or None,
        "models": [_row(entry, common) for entry in entries],
        "comparable": not caveats,
        "comparable_per_byte": not any(caveat.per_byte for caveat in caveats),
        "caveats": [{"cause": caveat.cause, "message": caveat.message} for caveat in caveats],
    }


def _tokenizer(model: Contender) -> Tokenizer:
    return (model.words if isinstance(model, OpenVocabulary) else model).tokenizer


def _entry(name: str, model: Contender, common: CommonText) -> Entry:
    tokenizer, spelt = _tokenizer(model), isinstance(model, OpenVocabulary)
    result = model.evaluate(common.text)
    hidden = 0 if spelt else result.oov
    if hidden and tokenizer.unit == "word" and common.data:  # a literal <unk> hides nothing
        chunks = words.chunks(tokenizer.normalizer.apply(common.data))
        hidden -= sum(int(is_word(words.fields(c)[0].keys(), "<unk>").sum()) for c in chunks)
    return Entry(name, tokenizer, spelt, result, hidden)


def _row(entry: Entry, common: CommonText) -> dict[str, Any]:
    result, loss = entry.result, -entry.result.log_likelihood
    with np.errstate(over="ignore"):
        per_word = float(np.exp(loss / common.words)) if common.words else None
    return {
        "model": entry.name,
        "unit": entry.tokenizer.unit,
        "vocabulary": entry.tokenizer.alphabet.size,
        "open_vocabulary": entry.spelt,
        "tokens": result.tokens,
        "oov": result.oov,
        "log_likelihood": result.log_likelihood,
        "perplexity": result.perplexity,
        "perplexity_per_word": per_word,
        "bits_per_byte": loss / math.log(2) / len(common.data) if common.data else None,
    }


def _of_tokens(entries: list[Entry]) -> Iterator[Caveat]:
    if len(kinds := dict.fromkeys(f"{entry.tokenizer.unit}s" for entry in entries)) > 1:
        yield Caveat(
            "units",
            False,
            f"The models predict different units ({', '.join(kinds)}), so their perplexities are "
            "not comparable. Use bits_per_byte or perplexity_per_word.",
        )
    unlike = [(a, b) for a, b in combinations(entries, 2) if not _same_tokens(a, b)]
    if pairs := [(a, b) for a, b in unlike if a.tokenizer.unit == b.tokenizer.unit]:
        a, b = pairs[0]
        yield Caveat(
            "vocabularies",
            False,
            f"{a.name} and {b.name} have different vocabularies, so their perplexities are not "
            "comparable. Train them with one --vocab or --tokenizer"
            f"{', or pass --spelling auto' * (a.tokenizer.unit == 'word')}.",
        )
    # Models that hide the same tokens have the same task.
    if unlike and (hiding := [entry for entry in entries if entry.hidden]):
        remedies = (
            "pass --spelling auto, which makes a word model spell them"
            if entry.tokenizer.unit == "word"
            else "use a model of bytes, which knows every character"
            for entry in hiding
        )
        yield Caveat(
            "unknown_tokens",
            True,
            f"Unknown tokens ({', '.join(f'{e.hidden:,} in {e.name}' for e in hiding)}) are scored "
            "as <unk> whatever they spell, which flatters the model that knows less, so no column "
            f"is comparable. To mend that, {'; and '.join(dict.fromkeys(remedies))}.",
        )


def _same_tokens(a: Entry, b: Entry) -> bool:
    """Whether two models predict the same tokens, in whatever numbering."""
    one, other = a.tokenizer, b.tokenizer
    if a.spelt or b.spelt:
        return a.spelt == b.spelt
    alike = (one.unit, one.alphabet.size) == (other.unit, other.alphabet.size)
    return alike and pc.all(pc.is_in(one.token_strings, other.token_strings)).as_py()


def _of_text(entries: list[Entry], data: bytes) -> Iterator[Caveat]:
    """Whether some model is shown a simpler text than another."""
    given = _seen(None, data)
    seen = {entry.name: _seen(entry.tokenizer, data) for entry in entries}
    if len(set(seen.values())) > 1:
        names = ", ".join(name for name, digest in seen.items() if digest != given)
        yield Caveat(
            "normalization",
            True,
            f"The text is lower-cased or normalised for {names}, which makes it easier, so no "
            "column is comparable. Train all models with the same --lowercase and --normalize, or "
            "give text that is already in that form.",
        )


def _seen(tokenizer: Tokenizer | None, data: bytes) -> tuple[int, int]:
    """Digests of the text that a model predicts. A subword tokenizer may have rules of its own,
    which show in what it gives back of the first lines, blanks and unknown tokens aside.
    """
    whole = tokenizer.normalizer.apply(data) if tokenizer else data
    lines = whole.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if tokenizer and tokenizer.unit == "subword" and data:
        texts = [line.decode() for line in lines]
        stream = tokenizer.encode(texts, keep_blank=True)
        if tokenizer.alphabet.unknown not in stream:
            lines = [line.encode() for line in tokenizer.decode(stream)]
    return hash(whole), hash(b"".join(b"".join(lines).split()))
