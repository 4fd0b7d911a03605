"""Turn a training corpus into a tokenizer and a stream.

`tokenize` does this for text in memory. `read_training_data` also does it for files, in bounded
memory, and divides the work among the processes of a job.
"""

import os
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxlm.errors import MAX_VOCABULARY, InputError, check_choice, check_integer
from jaxlm.io.arrays import Spool, check_array, flat_parts, largest_id
from jaxlm.io.documents import Document, Rejects, report_skipped
from jaxlm.io.paths import Paths, as_paths, check_shared
from jaxlm.io.reader import Reader, ReadOptions, Text
from jaxlm.io.texts import TextLike, as_corpus
from jaxlm.runtime import cluster
from jaxlm.streams import PAD, Alphabet, count_tokens, drop_pages, has_tokens, is_unknown, slabs
from jaxlm.text.assembly import EncodedText
from jaxlm.text.subwords import SubwordTokenizer, train_bpe
from jaxlm.text.tokenizer import Stream, Tokenizer, for_documents, id_tokenizer
from jaxlm.text.vocabulary import BOUNDARY, RESERVED, UNKNOWN, VocabularyBuilder
from jaxlm.text.words import UNITS, Normalizer

# The largest batch of text, and the peak memory that a budget allows for each byte of a batch.
_BATCH_BYTES = 1 << 26
_PEAK_BYTES = 16

_ID_OPTIONS = "vocab_size", "boundary", "unknown"
_NORMALIZER_OPTIONS = "lowercase", "normalize", "split_punctuation"
_VOCABULARY_OPTIONS = "min_count", "max_size", "vocabulary"


def tokenize(
    text: TextLike,
    *,
    unit: str = "word",
    min_count: int = 1,
    max_size: int | None = None,
    vocabulary: Iterable[str] | None = None,
    lowercase: bool = False,
    normalize: str | None = None,
    split_punctuation: bool = False,
) -> tuple[Tokenizer, Stream]:
    """Build a vocabulary and encode a training text, in one pass. This function runs on the host.

    Ids are assigned by decreasing count, and ties are broken by first occurrence. Tokens outside
    the vocabulary become `<unk>`.

    Args:
        text: The text, with one sentence on each line: a string, an iterable of lines, a
            `pathlib.Path`, or the result of `read_text`.
        unit: What a token is: `"word"`, `"char"` or `"byte"`.
        min_count: The number of times that a token must occur to be in the vocabulary.
        max_size: The largest size of the vocabulary, including `</s>` and `<unk>`.
        vocabulary: A list of tokens to use, in its order, instead of building a vocabulary.
        lowercase: Whether to convert all text to lower case.
        normalize: The Unicode form to convert all text to: `"NFC"`, `"NFD"`, `"NFKC"` or `"NFKD"`.
        split_punctuation: Whether each punctuation mark or symbol is a word of its own.

    Returns:
        The tokenizer, and the text as an int32 stream of shape `[tokens]`.

    Examples:
        >>> tokenizer, stream = jaxlm.tokenize(["the cat sat", "the dog sat"], min_count=2)
        >>> stream.tolist()
        [2, 1, 3, 0, 2, 1, 3, 0]
        >>> tokenizer.decode(stream)
        ['the <unk> sat', 'the <unk> sat']
    """
    check_choice("`unit`", unit, UNITS)
    options = TokenizerOptions(
        unit, min_count, max_size, vocabulary, lowercase, normalize, split_punctuation
    )
    fixed = options.fixed_tokenizer()
    return _encode_text(as_corpus(text), fixed, options, sort_by_count=True)


@dataclass(frozen=True)
class TokenizerOptions:
    """How a training corpus becomes tokens. Creating the options checks them and their conflicts.

    Attributes:
        unit: `"word"`, `"char"`, `"byte"` or `"id"`. The default is words, or ids for `.npy` files.
        min_count: The number of times that a token must occur to be in the vocabulary.
        max_size: The largest size of the vocabulary, including `</s>` and `<unk>`.
        vocabulary: A list of tokens to use, in its order, instead of building a vocabulary.
        lowercase: Whether to convert all text to lower case.
        normalize: The Unicode form to convert all text to: `"NFC"`, `"NFD"`, `"NFKC"` or `"NFKD"`.
        split_punctuation: Whether each punctuation mark or symbol is a word of its own.
        bpe: The number of subwords to learn from the corpus and use as its tokens.
        tokenizer: An existing tokenizer to use. It excludes all the other options but `documents`.
        vocab_size: For ids, how many there are. By default, it is inferred from `.npy` files.
        boundary: For ids, the one that ends a sentence. The default is 0.
        unknown: For ids, the one that stands for unknown tokens.
        documents: Whether `tokenizer` encodes each file or record whole, with its line breaks.
    """

    unit: str | None = None
    min_count: int = 1
    max_size: int | None = None
    vocabulary: Iterable[str] | None = None
    lowercase: bool = False
    normalize: str | None = None
    split_punctuation: bool = False
    bpe: int | None = None
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    boundary: int | None = None
    unknown: int | None = None
    documents: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        if self.documents and self.tokenizer is None:
            raise InputError(
                "`documents` needs a language model's `tokenizer`, such as openai-community/gpt2. "
                "To use a model file or a count file, leave it out: the file records whether it "
                "was made from whole documents."
            )
        if self.documents and self.tokenizer and not self.tokenizer.documents:
            object.__setattr__(self, "tokenizer", for_documents(self.tokenizer))
        if self.bpe is not None:
            others = "unit", "tokenizer", "split_punctuation", *_VOCABULARY_OPTIONS, *_ID_OPTIONS
            self._refuse(others, "`bpe`")
        elif self.tokenizer is not None:
            self._refuse(_VOCABULARY_OPTIONS, "a tokenizer")
            self._refuse(["unit", *_NORMALIZER_OPTIONS, *_ID_OPTIONS], "`tokenizer`")
        elif self.unit in UNITS:
            self._refuse(_ID_OPTIONS, f'`unit="{self.unit}"`')
        elif self.unit == "id" or self.given(_ID_OPTIONS):
            self._refuse(_NORMALIZER_OPTIONS, "ids")
            self._refuse(_VOCABULARY_OPTIONS, "a tokenizer or ids")
        self.normalizer.check_unit(self.unit or "word")
        is_fixed = self.unit == "byte" or self.vocabulary is not None
        if is_fixed and self.given(["min_count", "max_size"]):
            raise InputError(
                "Bytes and a given list are fixed vocabularies; leave out `min_count` and "
                "`max_size`."
            )

    @property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.lowercase, self.normalize, self.split_punctuation)

    def fixed_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer that the options define, or None if it is learned from the text."""
        if self.unit == "byte" or self.vocabulary is not None:
            return Tokenizer(self.unit or "word", self.vocabulary, **self.normalizer.settings)
        if self.unit == "id" and self.vocab_size is None:
            raise InputError('`unit="id"` needs `vocab_size`, unless the ids are in a .npy file.')
        return self.tokenizer or self.id_tokenizer()

    def id_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer for `vocab_size` ids, or None if that option is not set."""
        if self.vocab_size is not None:
            return id_tokenizer(Alphabet(self.vocab_size, self.boundary or 0, self.unknown))
        if self.given(_ID_OPTIONS):
            raise InputError(
                "`boundary` and `unknown` are for ids; add `vocab_size`, or leave them out."
            )
        return None

    def can_infer_size(self) -> bool:
        """Return whether arrays of ids would determine the alphabet's size by their largest id."""
        others = self.given(["vocabulary", "bpe", "tokenizer", "vocab_size"])
        return self.unit in (None, "id") and not others

    def _check_values(self) -> None:
        if self.unit is not None:
            check_choice("`unit`", self.unit, (*UNITS, "id"))
        check_integer("`min_count`", self.min_count, 1)
        if self.max_size is not None:
            check_integer("`max_size`", self.max_size, len(RESERVED) + 1, MAX_VOCABULARY)
        if self.bpe is not None:
            check_integer("`bpe`", self.bpe, 4, 10**7)
        size = MAX_VOCABULARY if self.vocab_size is None else self.vocab_size
        check_integer("`vocab_size`", size, 1, MAX_VOCABULARY)
        check_integer("`boundary`", self.boundary or 0, 0, size - 1)
        check_integer("`unknown`", self.unknown or 0, 0, size - 1)
        Alphabet(size, self.boundary or 0, self.unknown)  # The two special ids must differ.
        if isinstance(self.vocabulary, str) and os.path.isfile(self.vocabulary):
            raise InputError(
                f"The vocabulary {self.vocabulary!r} is the name of a file; give a list of tokens, "
                "such as read_text(path).lines()."
            )
        if not isinstance(self.tokenizer, Tokenizer | None):
            raise InputError("`tokenizer` is not a Tokenizer; get one from `load_tokenizer`.")

    def given(self, names: Iterable[str]) -> list[str]:
        """Return those of the options that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        values = ((name, getattr(self, name), defaults[name]) for name in names)
        return [name for name, x, old in values if x is not None and (old is None or x != old)]

    def _refuse(self, names: Iterable[str], reason: str) -> None:
        if conflicts := self.given(names):
            raise InputError(f"`{conflicts[0]}` does not go with {reason}; leave it out.")


class TrainingData(NamedTuple):
    tokenizer: Tokenizer
    stream: Stream
    valid: Stream | None
    # The number of tokens in the whole corpus, even if `stream` is only one shard of it.
    tokens: int
    # Whether the vocabulary was built from this corpus, in order of decreasing count.
    sorted_by_count: bool


def checked_sources(
    corpus: Text | Paths, valid: Text | Paths | None = None
) -> tuple[Text | list[str], Text | list[str] | None]:
    """Return a corpus and its validation text, each as a `Text` or else a list of paths."""
    one_text = "`read_text` makes one Text of many files"
    if not isinstance(corpus, Text):
        instead = "use `tokenize` for text in memory, and `ngram.count` for ids"
        corpus = as_paths(corpus, f"{instead}; {one_text}")
    if not isinstance(valid, Text | None):
        instead = "`valid` takes paths or a Text, and `ngram.fit` and `evaluate` take ids"
        valid = as_paths(valid, f"{instead}; {one_text}")
    return corpus, valid


def read_training_data(
    corpus: Text | Paths,
    options: TokenizerOptions = TokenizerOptions(),
    reading: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    valid: Text | Paths | None = None,
    temp_dir: str | None = None,
    memory: int | None = None,
    sort_by_count: bool = True,
    sharded: bool = False,
    report_length: Callable[[int], object] | None = None,
) -> TrainingData:
    """Read and tokenize a training corpus, and a validation text if there is one.

    In a job of several processes, all must call this function, and each reads one shard of the
    files.

    Args:
        corpus: One or more paths, or a text that is already in memory.
        options: How to tokenize the corpus.
        reading: How to read the files.
        valid: The validation text, or its path.
        temp_dir: The folder in which a long stream is stored, to be returned as a read-only memory
            map. Without one, the stream is held in memory.
        memory: A budget in bytes, which limits how much text is held at once.
        sort_by_count: Whether a new vocabulary is in order of decreasing count, or else of first
            occurrence.
        sharded: Whether each process gets only its own shard of the stream.
        report_length: Called with estimates of the stream's final length while plain text is read.
    """
    corpus, valid = checked_sources(corpus, valid)
    paths = corpus if isinstance(corpus, list) else []
    check_shared(*paths, *(valid if isinstance(valid, list) else []))
    # This checks a given vocabulary before any input is opened.
    fixed = None if options.can_infer_size() else options.fixed_tokenizer()
    whole = bool(fixed and fixed.documents)
    if not isinstance(valid, Text | None):
        valid = Reader(valid, reading, whole=whole).read()

    # A single process reads the corpus into memory if nothing bounds it, or if BPE needs it there.
    at_once = options.bpe is not None or (temp_dir is None and memory is None)
    source: Text | Reader
    if isinstance(corpus, Text):
        source = corpus
    elif at_once and cluster.process_count() == 1:
        source = Reader(paths, reading, whole=whole).read()
    else:
        source = Reader(paths, reading, sharded=True, whole=whole)

    # Choose the tokenizer. `fixed` stays None if a vocabulary is built while encoding.
    holds_ids = source.holds_ids() if isinstance(source, Reader) else bool(_arrays(source))
    has_arrays = holds_ids or bool(_arrays(valid))
    infer_size = has_arrays and options.can_infer_size()
    if infer_size:  # Any id is accepted for now, and the alphabet is narrowed afterwards.
        fixed = replace(options, vocab_size=MAX_VOCABULARY).fixed_tokenizer()
    elif options.bpe is not None:  # Every process learns from all the text, and encodes its shard.
        text = source if isinstance(source, Text) else Reader(paths, reading).read(report=False)
        fixed = train_bpe(text, options.bpe, **options.normalizer.settings)
        del text
    else:
        fixed = fixed or options.fixed_tokenizer()
    is_ids = options.unit == "id" or (has_arrays and fixed and fixed.unit == "id")
    if is_ids and options.boundary is None and options.tokenizer is None:
        message = "Taking the id 0 as the end of a sentence; `boundary` names another."
        warnings.warn(message, stacklevel=2)
    if not holds_ids:
        _warn_of_line_breaks(options.tokenizer)

    size = _BATCH_BYTES if memory is None else min(max(memory // _PEAK_BYTES, 1024), _BATCH_BYTES)
    if isinstance(source, Text):
        tokenizer, stream = _encode_text(source, fixed, options, sort_by_count)
        tokens = count_tokens(stream)
        if sharded:
            stream = _own_shard(stream, tokenizer.alphabet.boundary)
        if temp_dir is not None and not holds_ids:
            with Spool(temp_dir, size) as spool:
                spool.append(stream)
                stream = spool.array()
    else:
        files = _FileEncoder(source, temp_dir, size, report_length)
        tokenizer, stream, tokens = (
            files.encode(fixed) if fixed else files.learn(options, sort_by_count)
        )
        if not sharded:
            stream = files.gather(stream)

    if infer_size:
        tokenizer = _narrowed(tokenizer.alphabet, [stream, *_arrays(valid)])
    valid_stream = None if valid is None else encode_corpus(tokenizer, valid)[0]
    return TrainingData(tokenizer, stream, valid_stream, tokens, sort_by_count and not fixed)


def _warn_of_line_breaks(tokenizer: Tokenizer | None) -> None:
    """Warn if a language model's tokenizer reads by lines, or another reads whole documents."""
    if not isinstance(tokenizer, SubwordTokenizer):
        return
    if tokenizer.documents and not tokenizer.keeps_line_breaks():
        warnings.warn(
            "This tokenizer cannot spell a line break, so the model does not learn where lines "
            "end. If each line is a sentence, as for a speech model, leave out `documents=True`.",
            stacklevel=3,
        )
    # The subwords of `train_bpe` are numbered like words, and no large model shares them.
    is_own = (tokenizer.alphabet.boundary, tokenizer.alphabet.unknown) == (BOUNDARY, UNKNOWN)
    if not (tokenizer.documents or is_own) and tokenizer.keeps_line_breaks():
        warnings.warn(
            "Each line is encoded alone, so the model never sees this tokenizer's line breaks. For "
            "fusion or drafting, pass `documents=True`, which encodes each file or record whole.",
            stacklevel=3,
        )


def _arrays(text: Text | None) -> list[np.ndarray]:
    return [] if text is None else [d.ids for d in text.documents if d.ids is not None]


def _narrowed(alphabet: Alphabet, arrays: list[np.ndarray]) -> Tokenizer:
    """Return the smallest tokenizer with these special ids that covers every process's arrays."""
    largest = max(*map(largest_id, arrays), alphabet.boundary, alphabet.unknown or 0)
    return id_tokenizer(replace(alphabet, size=1 + max(cluster.gather_json(int(largest)))))


def _encode_text(
    text: Text, fixed: Tokenizer | None, options: TokenizerOptions, sort_by_count: bool
) -> tuple[Tokenizer, Stream]:
    """Encode a text in memory as a single batch, and build a vocabulary unless one is `fixed`."""
    text = Text(tuple(document._replace(for_training=True) for document in text.documents))
    if fixed:
        return fixed, encode_corpus(fixed, text)[0]
    spool = Spool(None, _BATCH_BYTES)
    builder = VocabularyBuilder(options.unit or "word", options.normalizer, spool, sharded=False)
    encoded = builder.encode(text.documents)
    check_encoded(text.documents, encoded.sizes)
    spool.append(encoded.stream)
    return _built_tokenizer(builder, options, sort_by_count, str(text))[0], spool.array()


def _built_tokenizer(
    builder: VocabularyBuilder, options: TokenizerOptions, sort_by_count: bool, name: str
) -> tuple[Tokenizer, int]:
    """Finish a vocabulary, and return its tokenizer and the number of tokens in the corpus."""
    strings, counts = builder.finish(options.min_count, options.max_size, sort_by_count)
    tokens = int(counts.sum())
    warn_if_unknown(int(counts[UNKNOWN]), tokens - int(counts[BOUNDARY]), name)
    return Tokenizer.from_strings(options.unit or "word", strings, options.normalizer), tokens


def _own_shard(stream: Stream, boundary: int) -> Stream:
    """Return this process's shard of a stream that every process has, in whole sentences."""
    if cluster.process_count() == 1:
        return stream
    cuts = np.r_[0, 1 + np.flatnonzero((stream == boundary) | (stream == PAD)), len(stream)]
    targets = [
        len(stream) * (cluster.process_index() + n) // cluster.process_count() for n in (0, 1)
    ]
    return stream[slice(*cuts[np.searchsorted(cuts, targets)])]


@dataclass(frozen=True)
class _FileEncoder:
    """Encodes this process's shard of a corpus into a spool, one batch at a time.

    `learn` and `encode` return the tokenizer, the shard's stream, and the number of tokens in the
    whole corpus.
    """

    reader: Reader
    temp_dir: str | None
    batch_bytes: int
    report_length: Callable[[int], object] | None

    def learn(
        self, options: TokenizerOptions, sort_by_count: bool
    ) -> tuple[Tokenizer, Stream, int]:
        with Spool(self.temp_dir, self.batch_bytes) as spool:
            builder = VocabularyBuilder(
                options.unit or "word", options.normalizer, spool, sharded=True
            )
            self._append_text(spool, builder.encode, raw=False)
            tokenizer, tokens = _built_tokenizer(builder, options, sort_by_count, str(self.reader))
            return tokenizer, spool.array(), tokens

    def encode(self, tokenizer: Tokenizer) -> tuple[Tokenizer, Stream, int]:
        with Spool(self.temp_dir, self.batch_bytes) as spool:
            if self.reader.holds_ids():
                stream = self._join_arrays(spool, tokenizer.alphabet)
            else:
                encode = partial(tokenizer.encode_documents, keep_blank=False)
                self._append_text(spool, encode, raw=tokenizer.unit == "byte")
                stream = spool.array()
        totals = np.zeros(3, np.int64)
        for slab in slabs(stream):
            totals += *count_unknown(slab, tokenizer.alphabet), count_tokens(slab)
        unknown, words, tokens = np.sum(cluster.gather(totals), axis=0).tolist()
        warn_if_unknown(unknown, words, str(self.reader))
        return tokenizer, stream, tokens

    def gather(self, shard: Stream) -> Stream:
        """Concatenate the shards of all processes."""
        if cluster.process_count() == 1:
            return shard
        if (ids := self.reader.sole_array()) is not None and _is_stream(ids):
            return ids
        padded, sent = self.reader.padded_shards(), 0
        with Spool(self.temp_dir, self.batch_bytes) as spool:
            for process, block in cluster.exchange(shard):
                while padded and padded[0] <= process:
                    spool.append(np.array([PAD]))
                    del padded[0]
                spool.append(block.copy())
                if process == cluster.process_index():
                    drop_pages(shard[sent : sent + len(block)])
                    sent += len(block)
            spool.append(np.full(len(padded), PAD))
            return spool.array()

    def _append_text(
        self, spool: Spool, encode: Callable[[list[Document]], EncodedText], raw: bool
    ) -> None:
        """Read the corpus in batches, encode each batch, and append it to the spool."""
        # Tokenizing counts its own bad lines, so that the warnings do not depend on how far
        # reading runs ahead.
        rejects, filled, bytes_read = Rejects(self.reader.rejects.skip), set[str](), 0
        for n, batch in enumerate(self.reader.batches(self.batch_bytes, raw, self.temp_dir)):
            batch = [document._replace(rejects=rejects, for_training=True) for document in batch]
            stream, sizes, _ = encode(batch)
            filled |= _filled(batch, sizes)
            # A whole document that is empty leaves nothing behind, not even padding.
            follows = len(spool) and len(stream) if self.reader.whole else n
            if follows and not batch[0].continues:
                spool.append(np.array([PAD]))
            spool.append(stream)
            del stream  # The spool may have moved it to disk.
            bytes_read += sum(len(document.data) for document in batch)
            if self.report_length and self.reader.text_bytes:
                self.report_length(len(spool) * self.reader.text_bytes // max(bytes_read, 1))
        self._check_corpus(filled, self.reader.rejects, rejects)

    def _join_arrays(self, spool: Spool, alphabet: Alphabet) -> Stream:
        """Check and concatenate the arrays. A single int32 vector is returned without a copy."""
        stream, filled = None, set[str]()
        for n, (array,) in enumerate(self.reader.batches(self.batch_bytes, False, self.temp_dir)):
            assert array.ids is not None
            check_array(array.name, array.ids, alphabet)
            filled |= _filled([array], [int(has_tokens(array.ids))])
            if len(self.reader.ranges) == 1 and _is_stream(array.ids):
                stream = array.ids
                continue
            for part in chain([np.array([PAD])] if n else [], flat_parts(array.ids)):
                spool.append(part)
        self._check_corpus(filled)
        return spool.array() if stream is None else stream

    def _check_corpus(self, filled: set[str], *skipped: Rejects) -> None:
        """Like `check_encoded`, for what all the processes have read."""
        for rejects in skipped:
            counted = [Rejects(*each) for each in cluster.gather_json(astuple(rejects))]
            first = next((each for each in counted if each.count), rejects)
            replace(first, count=sum(each.count for each in counted)).report()
        _check_filled_names(self.reader.names, set(chain(*cluster.gather_json([*filled]))))


def _is_stream(ids: np.ndarray) -> bool:
    return ids.ndim == 1 and ids.dtype == np.int32


def encode_corpus(tokenizer: Tokenizer, text: TextLike) -> tuple[Stream, int | None]:
    """Encode a text for training or evaluation. Also return its size in bytes, or None for ids."""
    text = as_corpus(text, tokenizer.documents)
    stream, sizes, _ = tokenizer.encode_documents(text.documents, keep_blank=False)
    check_encoded(text.documents, sizes)
    warn_if_unknown(*count_unknown(stream, tokenizer.alphabet), str(text))
    return stream, None if _arrays(text) else sum(sizes)


def without_rare_tokens(tokenizer: Tokenizer, counts: np.ndarray, threshold: int) -> Tokenizer:
    """Cut a vocabulary that is sorted by `counts` down to the tokens with more than `threshold`."""
    size = len(RESERVED) + np.count_nonzero(counts[len(RESERVED) :] > threshold)
    return Tokenizer.from_strings(
        tokenizer.unit, tokenizer.token_strings[:size], tokenizer.normalizer
    )


def count_unknown(stream: Stream, alphabet: Alphabet) -> tuple[int, int]:
    """Return the number of unknown tokens, and the number of all tokens other than boundaries."""
    unknown = tokens = 0
    for slab in slabs(stream):
        unknown += int(np.count_nonzero(is_unknown(slab, alphabet)))
        tokens += int(np.count_nonzero((slab != PAD) & (slab != alphabet.boundary)))
    return unknown, tokens


def warn_if_unknown(unknown: int, tokens: int, name: object) -> None:
    if 2 * unknown > tokens:
        warnings.warn(
            f"{unknown / tokens:.0%} of the tokens in {name} are unknown to the model; check the "
            "text's language, case and spacing, and the model's unit and vocabulary.",
            stacklevel=3,
        )


def check_encoded(documents: Sequence[Document], sizes: list[int]) -> None:
    """Report the lines that encoding skipped, and refuse a file or folder that gave no tokens."""
    report_skipped(documents)
    _check_filled_names([document.origin for document in documents], _filled(documents, sizes))


def _filled(documents: Sequence[Document], sizes: list[int]) -> set[str]:
    return {document.origin for document, size in zip(documents, sizes, strict=True) if size}


def _check_filled_names(names: list[str], filled: Container[str]) -> None:
    for name in names or ["the list"]:
        if name not in filled:
            raise InputError(
                f"There are no tokens in {name}: it is empty or blank, or all its lines were "
                "skipped. Give one sentence a line."
            )
