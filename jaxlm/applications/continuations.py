"""The ids of answers that continue a prompt, and their scores."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.applications.unknown_words import Learnt, score_with_unknown_words
from jaxlm.errors import InputError
from jaxlm.inference.sampling import sample_quietly
from jaxlm.model import Model
from jaxlm.text.reading import documents
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.text.tokenizer import Tokenizer

Ids = list[int]

# Stands for an unknown word that gets only its own part of a learnt `<unk>`.
_UNKNOWN_WORD = PAD - 1


class Question(NamedTuple):
    """A prompt, and for each answer its wordings."""

    prompt: str
    answers: list[list[str]]


class Cut(NamedTuple):
    """A question in ids. No wording of an answer starts with another, so their chances add up."""

    context: Ids
    answers: list[list[Ids]]


def cut(
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    separator: str | None,
    eos: bool,
    learnt: Learnt = False,
) -> list[Cut]:
    """Each answer is encoded with its prompt, because a subword may span the seam. The context
    is what the prompt and all those texts start with, so that the answers' scores compare.
    """
    if separator is None:
        separator = "" if tokenizer.unit in ("char", "byte") else " "
    texts = []
    for prompt, answers in questions:
        texts.append(prompt)
        texts += [_joined(prompt, separator, text) for wordings in answers for text in wordings]
    encoded, end = _encode(tokenizer, texts, learnt), [tokenizer.alphabet.boundary] * eos
    cuts = []
    for question in questions:
        start = next(encoded)
        whole = [[ids + end for ids in islice(encoded, len(some))] for some in question.answers]
        shared = min(_shared(start, ids) for some in whole for ids in some)
        endings = [_disjoint([ids[shared:] for ids in some]) for some in whole]
        if [[]] in endings:
            raise InputError(
                f"An answer to {question.prompt!r:.60} is blank, and so would be certain; remove "
                "it, or score the sentence's end with --eos."
            )
        cuts.append(Cut(start[:shared], endings))
    return cuts


def as_ids(ids: Ids, alphabet: Alphabet) -> Int[np.ndarray, " ids"]:
    """Some ids of a `Cut`, as a model reads them."""
    return np.array([alphabet.unknown if id == _UNKNOWN_WORD else id for id in ids], np.int32)


def log_probs(
    model: Model, cuts: Sequence[Cut], learnt: Learnt
) -> Iterator[Float[np.ndarray, " _wordings"]]:
    """Of each answer in turn. All go in one stream, where padding keeps them from each other."""
    stream, bounds = list[int](), list[int]()
    for context, answers in cuts:
        read = context[max(len(context) - model.context_size, 0) :]
        for ids in (ids for wordings in answers for ids in wordings):
            bounds += [len(stream) + len(read), len(stream) + len(read) + len(ids)]
            stream += [*read, *ids, PAD]
    unknown = np.array(stream, np.int32) == _UNKNOWN_WORD
    scores = score_with_unknown_words(model, as_ids(stream, model.alphabet), unknown, learnt)
    totals = np.add.reduceat(scores, np.array(bounds, np.int64), dtype=np.float64)[::2]
    sizes = [len(wordings) for each in cuts for wordings in each.answers]
    return iter(np.split(totals, np.cumsum(sizes, dtype=np.int64)[:-1]))


def sample_shares(model: Model, key: Array, count: int, question: Cut) -> list[float]:
    """For each answer, the share of `count` samples that start with one of its wordings."""
    longest = max(len(ids) for wordings in question.answers for ids in wordings)
    length = 1 << (longest - 1).bit_length()  # so that few lengths are compiled
    prompt = as_ids(question.context, model.alphabet)
    drawn = jax.device_get(sample_quietly(model, key, count, prompt=prompt, max_length=length))
    return [
        sum(int((drawn[:, : len(ids)] == ids).all(axis=1).sum()) for ids in wordings) / count
        for wordings in question.answers
    ]


def _joined(prompt: str, separator: str, answer: str) -> str:
    present = not prompt or prompt.endswith(separator) or answer.startswith(separator)
    return prompt + separator * (not present) + answer


def _encode(tokenizer: Tokenizer, texts: list[str], learnt: Learnt) -> Iterator[Ids]:
    """`encode_prompt` for many texts at once."""
    unit = tokenizer.unit
    if unit in ("word", "id"):
        texts = [f"{text} ".removeprefix("<s> ") for text in texts]
    for text in texts:
        if "\n" in text or "\r" in text:
            raise InputError(f"{text!r:.60} holds a line break; keep a question to one sentence.")
        if unit == "word" and "s>" in text and {"<s>", "</s>"} & set(text.split()):
            raise InputError(f"{text!r:.60} holds <s> or </s>; remove it. --eos scores the end.")
    guard = "." * (unit == "char")  # keeps a last blank
    lines = documents([text + guard for text in texts])
    coded, unknown = tokenizer._encode_marking_unknown(lines, keep_blank=True)
    stream = np.where(unknown & bool(learnt), _UNKNOWN_WORD, coded.stream)
    ends = np.flatnonzero(stream == tokenizer.alphabet.boundary)
    spans = zip(np.append(0, ends + 1), ends - len(guard), strict=False)
    return (stream[start:stop].tolist() for start, stop in spans)


def _shared(one: Ids, other: Ids) -> int:
    """How many ids both start with."""
    size = min(len(one), len(other))
    return next((n for n in range(size) if one[n] != other[n]), size)


def _disjoint(wordings: list[Ids]) -> list[Ids]:
    kept: list[Ids] = []
    for ids in sorted(wordings):  # which puts a wording just after any that it starts with
        if not kept or ids[: len(kept[-1])] != kept[-1]:
            kept.append(ids)
    return kept
