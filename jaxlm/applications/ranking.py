"""Score and rank the answers that continue a prompt."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.applications.text_scoring import Learnt, score_with_unknown_words
from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference.sampling import sample_quietly
from jaxlm.io.reader import documents
from jaxlm.model import Model
from jaxlm.streams import PAD, Alphabet
from jaxlm.text.corpus import tally_unknown, warn_if_unknown
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel

# The ids of answers that continue a prompt, and their scores.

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


def cut_continuations(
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
    coded, unknown = tokenizer.encode_marking_unknown(lines, keep_blank=True)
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


# Answers to a prompt: which the model prefers, and how sure it is of each.

# One wording, or several that mean the same.
Answer = str | Sequence[str]


@dataclass(frozen=True)
class Ranked:
    """An answer, by its first wording and its place in the list that was given.

    `probability` is the softmax of `score` over the answers. `confidence` is the chance that the
    model goes on with this answer and not any other text. Of several wordings, `log_prob` is that
    of all together, `tokens` that of the likeliest, and `oov` the most that one has.
    """

    answer: str
    index: int
    probability: float
    confidence: float
    score: float
    log_prob: float
    tokens: int
    oov: int


def rank(
    model: TextModel,
    prompt: str | Iterable[str],
    answers: Iterable[Any],
    *,
    length_normalize: bool = False,
    eos: bool = False,
    separator: str | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> list[Any]:
    """The answers as `Ranked`, best first. A list of prompts, with a list of answers for each,
    is scored in one batch and gives a list for each.

    An answer's score is `log P(answer | prompt)`, over its tokens if `length_normalize`. With
    `eos` it must also end the sentence. `separator` joins it to the prompt: by default a space,
    or nothing for characters and bytes. With `samples`, confidence is a share of that many.
    """
    if not isinstance(model, TextModel):
        raise InputError(f"A {type(model).__name__} has no tokenizer; give a TextModel.")
    check_integer("The seed", seed, 0, MAX_SEED)
    if samples is not None:
        check_integer("The number of samples", samples, 1)
    prompts, lists = ([prompt], [answers]) if isinstance(prompt, str) else ([*prompt], [*answers])
    if len(prompts) != len(lists):
        raise InputError(
            f"There are {len(prompts):,} prompts and {len(lists):,} lists of answers; give one "
            "list for each prompt."
        )
    questions = [as_question(*pair) for pair in zip(prompts, lists, strict=True)]
    alphabet, learnt = model.tokenizer.alphabet, model._learnt_unknown
    cuts = cut_continuations(model.tokenizer, questions, separator, eos, learnt)
    scored = log_probs(model.model, cuts, learnt)

    def tally(ids: list[int]) -> tuple[int, int]:
        return tally_unknown(as_ids(ids, alphabet), alphabet)

    rankings = []
    for question, cut in zip(questions, cuts, strict=True):
        each = [next(scored) for _ in cut.answers]
        totals = np.array([np.logaddexp.reduce(scores) for scores in each])
        tokens = [len(some[s.argmax()]) for some, s in zip(cut.answers, each, strict=True)]
        scores = totals / tokens if length_normalize else totals
        if samples is None:
            sure = np.exp(totals).tolist()
        else:
            sure = sample_shares(model.model, jax.random.key(seed), samples, cut)
        oov = [max(tally(ids)[0] for ids in some) for some in cut.answers]
        names = [wordings[0] for wordings in question.answers]
        columns = _softmax(scores), sure, scores.tolist(), totals.tolist(), tokens, oov
        ranking = map(Ranked, names, range(len(names)), *columns)
        rankings.append(sorted(ranking, key=lambda ranked: -ranked.score))
    warn_if_unknown(*tally([token for cut in cuts for token in cut.context]), "the prompt")
    _warn_of_unknown_answers([r.answer for ranking in rankings for r in ranking if r.oov])
    return rankings[0] if isinstance(prompt, str) else rankings


def confidence(
    model: TextModel,
    prompt: str,
    answer: Answer,
    *,
    eos: bool = False,
    separator: str | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> float:
    """The probability that the prompt goes on with the answer, or with any of a list of
    paraphrases; or with `samples`, the share of that many samples that do.
    """
    options: dict[str, Any] = {"eos": eos, "separator": separator, "samples": samples, "seed": seed}
    return rank(model, [prompt], [[answer]], **options)[0][0].confidence


def as_question(prompt: object, answers: object) -> Question:
    if not isinstance(prompt, str):
        raise InputError(f"The prompt is {prompt!r:.40}; give a string.")
    found = [[each] if isinstance(each, str) else _items(each) for each in _items(answers)]
    if not found or not all(some and all(isinstance(x, str) for x in some) for some in found):
        raise InputError(
            f"The answers are {answers!r:.60}; give a list of one or more, each a string or a "
            "list of paraphrases."
        )
    return Question(prompt, found)


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else []


def _softmax(scores: np.ndarray) -> list[float]:
    """Answers that are all impossible tie."""
    weights = np.exp(scores - scores.max()) if scores.max() > -np.inf else np.ones(len(scores))
    return (weights / weights.sum()).tolist()


def _warn_of_unknown_answers(answers: list[str]) -> None:
    if answers:
        others = f" and {len(answers) - 1:,} more" * (len(answers) > 1)
        warnings.warn(
            f"The model does not know every token of the answer {answers[0]!r:.60}{others}. Such a "
            "token is read as <unk>, so its rank says little; check its spelling and case.",
            stacklevel=3,
        )
