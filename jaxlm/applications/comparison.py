"""Evaluate models of any units on one text, and report why their results may not be comparable."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.applications.open_vocabulary import OpenVocabulary, text_model_of
from jaxlm.errors import InputError
from jaxlm.io.documents import Document, Records, as_record, end_last_line, raw_bytes, record_texts
from jaxlm.io.reader import Text
from jaxlm.io.texts import TextLike, as_text
from jaxlm.streams import PAD
from jaxlm.text import encode, words
from jaxlm.text.assembly import LineRules, assemble
from jaxlm.text.corpus import check_encoded
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.words import LINE_END, Normalizer, is_word
from jaxlm.text_model import TextModel, check_text_model

# This many lines are decoded to find out whether a subword tokenizer normalises its input.
_SAMPLE_LINES = 1000


@dataclass(frozen=True)
class ModelResult:
    """One model's row in a `Comparison`.

    Attributes:
        model: The model's name.
        unit: The kind of token that the model predicts, such as `"word"`.
        vocabulary: The size of the model's alphabet.
        open_vocabulary: Whether the model spells unknown words.
        tokens: The number of tokens in the text, including the ends of sentences.
        oov: The number of those tokens that are unknown.
        log_likelihood: The natural log-probability of the text.
        perplexity: The perplexity per token.
        perplexity_per_word: The perplexity per word, or `None` if the text is an array of ids.
        bits_per_byte: The cross-entropy per byte, or `None` if the text is an array of ids.
    """

    model: str
    unit: str
    vocabulary: int
    open_vocabulary: bool
    tokens: int
    oov: int
    log_likelihood: float
    perplexity: float
    perplexity_per_word: float | None
    bits_per_byte: float | None


@dataclass(frozen=True)
class Caveat:
    """A reason why the results in a `Comparison` are not comparable.

    Attributes:
        cause: `"units"` or `"vocabularies"`, which affect only `perplexity`, or `"unknown_tokens"`
            or `"normalization"`, which affect every measure.
        message: An explanation, with a remedy.
    """

    cause: str
    message: str


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `dataclasses.asdict` converts it to JSON values.

    Attributes:
        bytes: The size of the text that every model was given, or `None` for an array of ids.
        words: The number of words and line ends in that text, or `None` for an array of ids.
        models: One row for each model.
        comparable: Whether there are no caveats.
        comparable_per_byte: Whether `bits_per_byte` and `perplexity_per_word` are comparable.
        caveats: The reasons why some measures are not comparable.
    """

    bytes: int | None
    words: int | None
    models: list[ModelResult]
    comparable: bool
    comparable_per_byte: bool
    caveats: list[Caveat]


class _Entry(NamedTuple):
    row: ModelResult
    tokenizer: Tokenizer
    # The number of unknown tokens that hide some text, which the model did not have to predict.
    hidden: int


def compare(
    models: Mapping[str, TextModel | OpenVocabulary],
    text: TextLike,
    *,
    spelling: TextModel | Literal["auto"] | None = None,
    unknown_share: float | None = None,
) -> Comparison:
    """Evaluate several models on one text, per token, per word and per byte.

    The text is first reduced to what the model with the coarsest unit can distinguish, so a result
    may differ from that of `TextModel.evaluate`. This function runs on the host.

    Args:
        models: The models by name. They may have different units and vocabularies.
        text: Held-out text.
        spelling: A model of characters or bytes with which every word model spells its unknown
            words, or `"auto"` to train one on each vocabulary. See `OpenVocabulary`.
        unknown_share: The probability of an unknown word in every context. It implies `spelling`.

    Returns:
        Each model's measures, and any caveats.

    Examples:
        >>> models = {u: jaxlm.train_ngram("names.txt", unit=u, order=1) for u in ("char", "byte")}
        >>> result = jaxlm.compare(models, ["anna", "maria"])
        >>> result.bytes, result.comparable, result.comparable_per_byte
        (11, False, True)
    """
    if not isinstance(models, Mapping) or not models:
        raise InputError("`models` must be a dict of one or more TextModels by name.")
    text_models = [text_model_of("compare", model) for model in models.values()]
    spells = spelling is not None or unknown_share is not None
    if spells and all(model.tokenizer.unit != "word" for model in text_models):
        raise InputError("No model is one of words; leave out `spelling` and `unknown_share`.")
    speller = None if spelling == "auto" else spelling
    if speller is not None:
        check_text_model("compare", speller)
    whole = all(model.tokenizer.documents for model in text_models)
    text, data = _common_text(as_text(text, whole), text_models, whole)
    size = len(data)
    if whole and data:  # A document has no line break at its end unless its text has one.
        size = sum(len(each.encode()) for part in text.documents for each in record_texts(part))
    counts = (words.fields(passage)[1] for passage in words.passages(data))
    num_words = sum(int(per_line.sum()) + len(per_line) for per_line in counts)
    entries = []
    for name, model in models.items():
        if spells and isinstance(model, TextModel) and model.tokenizer.unit == "word":
            model = OpenVocabulary(model, speller, unknown_share=unknown_share)
        entries.append(_evaluate(name, model, text, data, size, num_words))
    caveats = [*_token_caveats(entries), *_normalization_caveats(entries, data)]
    return Comparison(
        bytes=size or None,
        words=num_words or None,
        models=[entry.row for entry in entries],
        comparable=not caveats,
        comparable_per_byte=all(caveat.cause in ("units", "vocabularies") for caveat in caveats),
        caveats=caveats,
    )


def _common_text(text: Text, models: list[TextModel], whole: bool) -> tuple[Text, bytes]:
    """Remove from the text whatever some of the models cannot see. Also return its bytes, if any.

    Only byte models see blank lines, whitespace at the ends of a line and the bytes of an encoding.
    Word models read any run of whitespace as one space. Models of `whole` documents see all text.
    """
    if any(document.ids is not None for document in text.documents):
        for model in models:
            model.check_numbering(text.documents)
        first, *others = ((m.tokenizer.alphabet, m.tokenizer.token_strings) for m in models)
        if any(other != first for other in others):
            raise InputError(f"{text} holds ids, which these models number differently; give text.")
        return text, b""
    if whole:
        text = Text(tuple(map(as_record, text.documents)))
    elif (units := {model.tokenizer.unit for model in models}) != {"byte"}:
        text = _round_trip(text, "word" if {"word", "id"} & units else "char")
    return text, b"".join(end_last_line(raw_bytes(document)) for document in text.documents)


def _round_trip(text: Text, unit: str) -> Text:
    """Split a text into tokens and join them again. Each file or record becomes a record."""
    types, pieces = encode.discover(text.documents, unit, Normalizer())
    stream, sizes, _ = assemble(text.documents, pieces, LineRules(keep_blank=False))
    check_encoded(text.documents, sizes)
    # The table holds each type, then each type with a separator, and then "" for padding.
    between = " " if unit == "word" else ""
    line_end, separator, empty = pa.array(["\n", between, ""], pa.large_string())
    types = pa.concat_arrays([pa.repeat(line_end, 1), types[1:]])
    separated = pc.binary_join_element_wise(types, separator, empty)
    table = pa.concat_arrays([types, separated, pa.repeat(empty, 1)])
    has_next = (stream > LINE_END) & (np.roll(stream, -1) > LINE_END)
    strings = table.take(np.where(stream == PAD, len(table) - 1, stream + has_next * len(types)))
    offsets = np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1)
    ends = np.setdiff1d(offsets[np.append(stream == PAD, True)], [0])
    records = Records(ends, [*range(1, len(ends) + 1)], "record")
    data = strings.buffers()[2][: ends[-1]].to_pybytes()
    return Text((Document(str(text), data, "utf-8", records=records),))


def _evaluate(
    name: str, model: TextModel | OpenVocabulary, text: Text, data: bytes, size: int, num_words: int
) -> _Entry:
    tokenizer, result = text_model_of("compare", model).tokenizer, model.evaluate(text)
    loss = -result.log_likelihood
    with np.errstate(over="ignore"):
        per_word = float(np.exp(loss / num_words)) if num_words else None
    row = ModelResult(
        model=name,
        unit=tokenizer.unit,
        vocabulary=tokenizer.alphabet.size,
        open_vocabulary=isinstance(model, OpenVocabulary),
        tokens=result.tokens,
        oov=result.oov,
        log_likelihood=result.log_likelihood,
        perplexity=result.perplexity,
        perplexity_per_word=per_word,
        bits_per_byte=loss / math.log(2) / size if size else None,
    )
    hidden = 0 if row.open_vocabulary else result.oov
    if hidden and tokenizer.unit == "word" and data:  # a literal <unk> hides nothing
        passages = words.passages(tokenizer.normalizer.apply(data))
        hidden -= sum(int(is_word(words.fields(c)[0].keys(), "<unk>").sum()) for c in passages)
    return _Entry(row, tokenizer, hidden)


def _token_caveats(entries: list[_Entry]) -> Iterator[Caveat]:
    units = dict.fromkeys(
        f"{entry.row.unit}s{' of whole documents' if entry.tokenizer.documents else ''}"
        for entry in entries
    )
    if len(units) > 1:
        yield Caveat(
            "units",
            f"The models predict different units ({', '.join(units)}), so their perplexities are "
            "not comparable. Use bits_per_byte or perplexity_per_word.",
        )
    different = [(a.row, b.row) for a, b in combinations(entries, 2) if not _same_tokens(a, b)]
    if pairs := [(a, b) for a, b in different if a.unit == b.unit]:
        a, b = pairs[0]
        alternative = ', or pass `spelling="auto"`' if a.unit == "word" else ""
        yield Caveat(
            "vocabularies",
            f"{a.model} and {b.model} have different vocabularies, so their perplexities are not "
            f"comparable. Train them with the same `vocabulary` or `tokenizer`{alternative}.",
        )
    # Models with the same tokens hide the same text, so they remain comparable.
    if different and (hiding := [entry for entry in entries if entry.hidden]):
        counts = ", ".join(f"{entry.hidden:,} in {entry.row.model}" for entry in hiding)
        remedies = dict.fromkeys(
            'pass `spelling="auto"`, which makes a word model spell them'
            if entry.row.unit == "word"
            else "use a model of bytes, which knows every character"
            for entry in hiding
        )
        yield Caveat(
            "unknown_tokens",
            f"Unknown tokens ({counts}) are scored as <unk> whatever their text, which favours the "
            f"model that knows less, so no column is comparable. To fix this, "
            f"{'; and '.join(remedies)}.",
        )


def _same_tokens(a: _Entry, b: _Entry) -> bool:
    """Return whether two models predict the same tokens, in any numbering."""
    if a.row.open_vocabulary or b.row.open_vocabulary:
        return a.row.open_vocabulary == b.row.open_vocabulary
    alike = (a.row.unit, a.row.vocabulary) == (b.row.unit, b.row.vocabulary)
    return alike and pc.all(pc.is_in(a.tokenizer.token_strings, b.tokenizer.token_strings)).as_py()


def _normalization_caveats(entries: list[_Entry], data: bytes) -> Iterator[Caveat]:
    if len(entries) == 1:
        return
    digests = {entry.row.model: _digest(entry.tokenizer, data) for entry in entries}
    if len(set(digests.values())) > 1:
        original = _digest(None, data)
        names = ", ".join(name for name, digest in digests.items() if digest != original)
        yield Caveat(
            "normalization",
            f"The text is lower-cased or normalised for {names}, which makes it easier, so no "
            "column is comparable. Train all models with the same `lowercase` and `normalize`, or "
            "give text that is already in that form.",
        )


def _digest(tokenizer: Tokenizer | None, data: bytes) -> tuple[int, int]:
    """Hash the text as a model sees it.

    A subword tokenizer may have its own normalisation rules. They show when the first lines are
    encoded and decoded, provided that no token is unknown. Whitespace is ignored there.
    """
    normalized = tokenizer.normalizer.apply(data) if tokenizer else data
    lines = normalized.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if tokenizer and tokenizer.unit == "subword" and data:
        stream = tokenizer.encode([line.decode() for line in lines], keep_blank=True)
        decoded = tokenizer.decode(stream)  # A whole document that names the boundary is cut there.
        if tokenizer.alphabet.unknown not in stream and len(decoded) == len(lines):
            lines = [line.encode() for line in decoded]
    return hash(normalized), hash(b"".join(b"".join(lines).split()))
