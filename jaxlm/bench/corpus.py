"""The text that a run measures: read or generated, then cut or grown to any size."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlm.io.reader import read_text
from jaxlm.streams import Alphabet
from jaxlm.text.corpus import tokenize

SEED = 0
BOUNDARY = 0
_REDRAWN = 0.3
# Longer lines are split: sizes go by whole sentences, and kenlm_benchmark holds 4,096 words.
_LONGEST = 4000


@dataclass(frozen=True, eq=False)
class Corpus:
    """A stream of whole sentences, none empty, and the word that each id stands for."""

    stream: np.ndarray
    words: np.ndarray

    def __len__(self) -> int:
        return len(self.stream)

    @property
    def alphabet(self) -> Alphabet:
        return Alphabet(len(self.words), BOUNDARY)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each sentence, including its end."""
        return np.diff(np.flatnonzero(self.stream == BOUNDARY), prepend=-1)

    def sized(self, tokens: int) -> "Corpus":
        """The fewest whole sentences that make `tokens`. Past its end the corpus repeats, with
        30% of the words redrawn from its unigram distribution.
        """
        copies, random = [self.stream], np.random.default_rng(SEED)
        if tokens > len(self):
            places = np.flatnonzero(self.stream != BOUNDARY)
            words = self.stream[places]
            for _ in range((tokens - 1) // len(self)):
                redrawn = places[random.random(len(places), np.float32) < _REDRAWN]
                copies.append(self.stream.copy())
                copies[-1][redrawn] = random.choice(words, len(redrawn))
        stream = np.concatenate(copies)
        stream = stream[: tokens + int(np.argmax(stream[tokens - 1 :] == BOUNDARY))]
        if len(stream) >= len(self):
            return Corpus(stream, self.words)
        used = np.bincount(stream) > 0
        return Corpus(np.cumsum(used, dtype=np.int32)[stream] - 1, self.words[: len(used)][used])

    def folded(self, size: int) -> "Corpus":
        """The same sentences over `size` ids, which many words share."""
        stream = np.where(self.stream == BOUNDARY, BOUNDARY, 1 + self.stream % (size - 1))
        return Corpus(stream, np.array([f"w{n}" for n in range(size)], object))

    def clipped(self, length: int) -> "Corpus":
        """Each sentence cut to `length` tokens, its end included."""
        lengths = self.lengths
        places = np.arange(len(self)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return Corpus(self.stream[(places < length - 1) | (self.stream == BOUNDARY)], self.words)

    def write(self, path: Path) -> Path:
        """Write the corpus as text that KenLM and jaxlm read alike."""
        words = pa.array(self.words, pa.large_string())
        empty, *ends = (pa.scalar(end, pa.large_string()) for end in ("", " ", "\n"))
        table = pa.concat_arrays([pc.binary_join_element_wise(words, end, empty) for end in ends])
        rows = self.stream + len(words) * np.roll(self.stream == BOUNDARY, -1).astype(np.int32)
        text = table.take(rows[self.stream != BOUNDARY])
        path.write_bytes(text.buffers()[2][: pc.sum(pc.binary_length(text)).as_py()])
        return path

    def save(self, path: Path) -> None:
        np.savez(path, self.stream, np.frombuffer("\n".join(self.words).encode(), np.uint8))

    @classmethod
    def load(cls, path: Path) -> "Corpus":
        with np.load(path) as arrays:
            stream, words = arrays.values()
        return cls(stream, np.array(words.tobytes().decode().split("\n"), object))

    def describe(self, name: str) -> dict[str, Any]:
        digest = hashlib.md5(self.stream.astype("<i4").tobytes() + "\n".join(self.words).encode())
        sizes = {"tokens": len(self), "words": len(self.words) - 1}
        return {"name": name, "md5": digest.hexdigest(), **sizes}


def read(path: str | Path, **reading: Any) -> Corpus:
    tokenizer, stream = tokenize(read_text(path, **reading))
    words = np.array(tokenizer.tokens(range(tokenizer.alphabet.size)), object)
    # KenLM refuses <unk> in a corpus. It also splits words at a vertical tab or form feed.
    for n, word in enumerate(words):
        if word == "<unk>" or "\v" in word or "\f" in word:
            words[n] = f"<word-{n}>"
    if not (stream == 1).any():
        stream, words = stream - (stream > 1), np.delete(words, 1)
    lengths = Corpus(stream, words).lengths
    starts = np.cumsum(lengths) - lengths
    long = np.flatnonzero(lengths > _LONGEST + 1)
    cuts = [starts[n] + cut for n in long for cut in range(_LONGEST, lengths[n] - 1, _LONGEST)]
    return Corpus(np.insert(stream, np.array(cuts, int), BOUNDARY), words)


def generate(tokens: int) -> Corpus:
    """Sentences of stock phrases. Words and phrases follow Zipf's law, so long n-grams recur."""
    random = np.random.RandomState(SEED)  # whose stream never changes

    def zipf(size: int, shape: int | tuple[int, int]) -> np.ndarray:
        return (size ** random.random_sample(shape)).astype(np.int32)

    size, stock = max(tokens // 10, 30), max(tokens, 30)
    phrases = np.column_stack([zipf(size, (stock, 4)), np.full(stock, BOUNDARY, np.int32)])
    drawn = phrases[zipf(stock, tokens // 2 + 100)]
    kept = np.arange(5) < random.randint(1, 5, (len(drawn), 1))
    kept[:, -1] = random.random_sample(len(drawn)) < 1 / 8
    kept[-1] = True
    return Corpus(drawn[kept], np.array([f"w{n}" for n in range(size)], object)).sized(tokens)
