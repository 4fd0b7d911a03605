"""Index a corpus with a suffix array, and look phrases up in it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array

from jaxlm import suffixes
from jaxlm.errors import InputError, check_integer
from jaxlm.inference.blocks import map_rows
from jaxlm.inference.scoring import evaluate
from jaxlm.io.outputs import PathLike
from jaxlm.pipeline import Corpus, Report, split_options, temp_folder
from jaxlm.runtime.transfers import padded, to_host
from jaxlm.streams import PAD, is_unknown
from jaxlm.suffixes import SuffixArray, queries
from jaxlm.suffixes.array import check_context
from jaxlm.suffixes.sorting import require_memory
from jaxlm.text.corpus import read_training_data
from jaxlm.text.tokenizer import Tokenizer, parse_ids
from jaxlm.text.words import BLANKS
from jaxlm.text_model import TextModel, check_text_model

# The number of tokens that are shown on each side of an occurrence.
_SHOWN_WORDS, _SHOWN_CHARACTERS = 8, 40
# Shorter phrases are padded to this length, so that they share one program.
_LEAST_WIDTH = 8
# The end of a line, with the blanks and blank lines around it, which are not indexed.
_LINE_END = re.compile(f"(?:(?<![{BLANKS}])[{BLANKS}]+)?[\r\n][{BLANKS}\r\n]*")


@dataclass(frozen=True)
class Occurrence:
    """A place in the corpus at which a phrase occurs.

    Attributes:
        position: The position of its first token in the indexed stream, from 0.
        text: The phrase with a few tokens on each side, within its line, as the index holds them.
    """

    position: int
    text: str


@dataclass(frozen=True)
class Phrase:
    """What `find` found out about a phrase.

    Attributes:
        phrase: The phrase as it was given.
        count: How often it occurs. Occurrences may overlap.
        tokens: The number of its tokens, in its shortest spelling if it has several.
        oov: How many of those tokens are unknown. If any is, the count is 0.
        occurrences: Its first occurrences, in the order of the corpus.
    """

    phrase: str
    count: int
    tokens: int
    oov: int
    occurrences: list[Occurrence]


def build_index(
    corpus: Corpus,
    *,
    valid: Corpus | None = None,
    context: int = 256,
    temp_dir: PathLike | None = None,
    report: Report | None = None,
    **options: Any,
) -> TextModel:
    """Build the suffix array of a corpus, as `jaxlm index` does. This function runs on the host.

    The result holds the whole corpus, which can be read back from it or from its file.

    Args:
        corpus: A path, a list of paths, or a `Text`. Each file or record is a document.
        valid: Held-out text, to which the model's weights are fitted.
        context: The longest context that the model consults. It does not limit searches.
        temp_dir: The folder that holds the ids of a long corpus, by default the system's.
        report: Called with the name of the current stage, the work done and the work in all.
        **options: The fields of `TokenizerOptions` and `ReadOptions`.

    Returns:
        A `suffixes.SuffixArray` with its tokenizer.

    Raises:
        InputError: If the corpus does not fit in the device's memory.
    """
    check_context(context)
    report = report or (lambda *_: None)
    report("reading", 0, 3)
    data = read_training_data(
        corpus,
        *split_options(options),
        valid=valid,
        temp_dir=temp_folder(temp_dir),
        report_length=partial(require_memory, is_estimate=True),
    )
    report("sorting", 1, 3)
    index = suffixes.build(data.stream, data.tokenizer.alphabet, context=context)
    notes = {}
    if data.valid is not None:
        report("fitting", 2, 3)
        index = suffixes.fit(index, data.valid)
        notes["valid_perplexity"] = evaluate(index, data.valid).perplexity
    return TextModel(index, data.tokenizer, notes)


def find(index: TextModel, phrases: str | Iterable[str], *, show: int = 0) -> list[Phrase]:
    """Count phrases in an indexed corpus, as `jaxlm find` does. This function runs on the host.

    Args:
        index: The result of `build_index`, or its file as `TextModel.load` opens it.
        phrases: One phrase or many. A line break in a phrase matches the end of a line. The empty
            phrase occurs before every token.
        show: The number of occurrences to list for each phrase.

    Returns:
        One result for each phrase.

    Examples:
        >>> index = jaxlm.build_index("names.txt", unit="char")
        >>> (found,) = jaxlm.find(index, "zeq", show=1)
        >>> found.count, found.occurrences[0].text
        (1, 'ezequiel')
    """
    array, tokenizer = suffix_array_of("find", index), index.tokenizer
    check_integer("`show`", show, 0)
    phrases = [phrases] if isinstance(phrases, str) else [*phrases]
    spellings = [_spellings(tokenizer, phrase) for phrase in phrases]
    slots = iter(_look_up(array, [ids for each in spellings for ids in each]))
    positions, results = to_host(array.suffixes.positions) if show else np.zeros(0, np.int32), []
    for phrase, each in zip(phrases, spellings, strict=True):
        count, spans = 0, []
        for ids, found in zip(each, slots, strict=False):
            count += found.stop - found.start
            spans += _first_spans(positions[found], len(ids), show)
        shown = _occurrences(index, sorted(spans)[:show]) if spans else []
        oov = int(np.sum(is_unknown(each[0], array.alphabet) | (each[0] >= array.alphabet.size)))
        results.append(Phrase(phrase, count, len(each[0]), oov, shown))
    return results


def suffix_array_of(name: str, index: TextModel) -> SuffixArray:
    """Return the suffix array that the host function `name` was given, on its device."""
    check_text_model(name, index)
    if not isinstance(index.peek_model(), SuffixArray):
        raise InputError(
            "This model is not an index; make an index with `jaxlm index`. In Python, call "
            "`build_index`."
        )
    array: Any = index.model
    return array


def _spellings(tokenizer: Tokenizer, phrase: str) -> list[np.ndarray]:
    """Return each sequence of ids that the phrase may have in the corpus, the shortest first."""
    if not isinstance(phrase, str):
        raise InputError(f"A phrase is a {type(phrase).__name__}; give text.")
    try:
        data = phrase.encode(errors="surrogateescape" if tokenizer.unit == "byte" else "strict")
    except UnicodeEncodeError:
        raise InputError(f"The phrase {phrase!r:.80} is not valid UTF-8; convert it.") from None
    alphabet = tokenizer.alphabet
    if tokenizer.unit == "byte":
        return [np.frombuffer(data, np.uint8).astype(np.int32)]
    if tokenizer.unit == "id":
        names = _LINE_END.sub(f" {alphabet.boundary} ", phrase).split()
        ids = parse_ids(pa.array(names, pa.string()))
        return [np.where(ids < 0, alphabet.size, ids)]
    line, *lines = [phrase] if tokenizer.documents else _LINE_END.split(phrase)
    rest = [[alphabet.boundary, *tokenizer.encode_prompt(each)] for each in lines]
    return [np.concatenate([ids, *rest]).astype(np.int32) for ids in _openings(tokenizer, line)]


def _openings(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """Return the ids that a text has after a space, at a document's start and at a line's start."""

    def after(start: str, text: str) -> list[int]:
        return tokenizer.encode_prompt(start + text)[len(tokenizer.encode_prompt(start)) :].tolist()

    # Blanks at the start of a line are not encoded, so a full stop is put before them.
    if not text or text[0] in BLANKS or tokenizer.unit == "char":
        return [after(".", text)]
    found = [after(".", " " + text)]
    if tokenizer.unit == "subword":
        found.append(after("", text))
    if tokenizer.documents:  # Two line breaks may be one token.
        found.append(after("a" if text[0].isspace() else "a\n", text))
    # An occurrence would be counted twice if one spelling ended with another.
    kept: list[list[int]] = []
    for ids in sorted(found, key=len):
        if all(ids[len(ids) - len(shorter) :] != shorter for shorter in kept):
            kept.append(ids)
    return kept


def _look_up(array: SuffixArray, phrases: list[np.ndarray]) -> list[slice]:
    """Return the slots of each phrase. Phrases of similar lengths are padded to one width."""

    def width_of(n: int) -> int:
        return max(1 << (len(phrases[n]) - 1).bit_length(), _LEAST_WIDTH)

    slots: dict[int, slice] = {}
    for width, group in groupby(sorted(range(len(phrases)), key=width_of), width_of):
        numbers = [*group]
        rows = np.stack([padded(phrases[n], width, PAD) for n in numbers])
        bounds = map_rows(_bounds, array.scoring_width + 4 * width, array, rows).tolist()
        slots |= {n: slice(*pair) for n, pair in zip(numbers, bounds, strict=True)}
    return [slots[n] for n in range(len(phrases))]


def _bounds(array: SuffixArray, phrases: Array) -> Array:
    return jnp.stack(queries.find(array.suffixes, array.alphabet, phrases)[:2], axis=1)


def _occurrences(index: TextModel, spans: list[tuple[int, int]]) -> list[Occurrence]:
    """Describe the occurrences that start and stop at these positions of the stream."""
    array, tokenizer = suffix_array_of("find", index), index.tokenizer
    margin = _SHOWN_CHARACTERS if tokenizer.unit in ("char", "byte") else _SHOWN_WORDS
    windows = [np.arange(start - margin, stop + margin, dtype=np.int32) for start, stop in spans]
    ids = map_rows(SuffixArray.read, array.scoring_width, array, np.concatenate(windows))
    found = []
    for (start, _), window in zip(
        spans, np.split(ids, np.cumsum([*map(len, windows)])), strict=False
    ):
        ends = np.flatnonzero((window == PAD) | (window == array.alphabet.boundary))
        first = ends[ends < margin].max(initial=-1) + 1
        stop = ends[ends >= len(window) - margin].min(initial=len(window))
        found.append(Occurrence(start, "\n".join(tokenizer.decode(window[first:stop]))))
    return found


def _first_spans(positions: np.ndarray, length: int, limit: int) -> list[tuple[int, int]]:
    """Return the spans in the stream of the first occurrences among some suffixes."""
    first = np.partition(positions, limit)[:limit] if len(positions) > limit else positions
    return [(start, start + length) for start in (first - 1).tolist()]
