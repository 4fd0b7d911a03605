"""Score and rank the answers that continue a prompt."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference.sampling import sample
from jaxlm.inference.scoring import Scorer
from jaxlm.inference.text_scoring import Learnt, score_with_unknown_words
from jaxlm.io.labelled import read_question_rows
from jaxlm.io.outputs import PathLike
from jaxlm.io.paths import as_path
from jaxlm.io.texts import documents
from jaxlm.model import Model
from jaxlm.streams import PAD, Alphabet
from jaxlm.text.corpus import count_unknown, warn_if_unknown
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel, check_text_model

# Marks an unknown word, which unlike a literal `<unk>` gets only its own part of that token.
_UNKNOWN_WORD = PAD - 1


@dataclass(frozen=True)
class Ranked:
    """One answer in the result of `rank`.

    Attributes:
        answer: The answer's first wording.
        index: Its position in the list of answers that was given.
        probability: The softmax of `score` over the given answers.
        confidence: The probability that the model continues with this answer, out of all texts.
        score: The value that the answers are sorted by.
        log_prob: `log P(answer | prompt)`, summed over the wordings.
        tokens: The number of scored tokens in the most likely wording.
        oov: The largest number of unknown tokens in any wording.
    """

    answer: str
    index: int
    probability: float
    confidence: float
    score: float
    log_prob: float
    tokens: int
    oov: int


class Question(NamedTuple):
    """A prompt with its answers, as `read_questions` returns it.

    Attributes:
        prompt: The start of a sentence.
        answers: The wordings of each answer.
        correct: The index of the correct answer, if it is known.
    """

    prompt: str
    answers: list[list[str]]
    correct: int | None = None


class EncodedQuestion(NamedTuple):
    """A question as ids. No wording is a prefix of another, so their probabilities add up."""

    context: list[int]
    answers: list[list[list[int]]]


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
    """Rank answers by `log P(answer | prompt)`. This function runs on the host.

    Args:
        model: Any model, with its tokenizer.
        prompt: The start of a sentence, or a list of prompts to score in one batch.
        answers: The answers, each a string or a list of paraphrases. For a list of prompts, one
            such list for each prompt.
        length_normalize: Whether to divide each score by the answer's number of tokens.
        eos: Whether an answer must also end the sentence.
        separator: The text between the prompt and an answer. The default is a space, or nothing
            for characters and bytes.
        samples: If given, estimate each confidence as a fraction of this many samples.
        seed: The seed of those samples.

    Returns:
        A list of `Ranked`, best first. For a list of prompts, one such list for each prompt.

    Examples:
        >>> model = jaxlm.train_ngram("names.txt", unit="char", order=3)
        >>> [each.answer for each in jaxlm.rank(model, "mar", ["xq", "ia"])]
        ['ia', 'xq']
    """
    check_text_model("rank", model)
    check_integer("`seed`", seed, 0, MAX_SEED)
    if samples is not None:
        check_integer("`samples`", samples, 1)
    prompts, lists = ([prompt], [answers]) if isinstance(prompt, str) else ([*prompt], [*answers])
    if len(prompts) != len(lists):
        raise InputError(
            f"There are {len(prompts):,} prompts and {len(lists):,} lists of answers; give one "
            "list for each prompt."
        )
    questions = [as_question(*pair) for pair in zip(prompts, lists, strict=True)]
    alphabet, learnt = model.tokenizer.alphabet, model.learnt_unknown
    encoded = encode_questions(model.tokenizer, questions, separator, eos, learnt)
    scored = _score_answers(model.model, encoded, learnt)

    def tally(ids: list[int]) -> tuple[int, int]:
        return count_unknown(_model_ids(ids, alphabet), alphabet)

    rankings = []
    for question, ids in zip(questions, encoded, strict=True):
        by_wording = [next(scored) for _ in ids.answers]
        totals = np.array([np.logaddexp.reduce(scores) for scores in by_wording])
        tokens = [len(some[s.argmax()]) for some, s in zip(ids.answers, by_wording, strict=True)]
        scores = totals / tokens if length_normalize else totals
        if samples is None:
            confidences = np.exp(totals).tolist()
        else:
            confidences = _sampled_fractions(model.model, jax.random.key(seed), samples, ids)
        oov = [max(tally(wording)[0] for wording in wordings) for wordings in ids.answers]
        names = [wordings[0] for wordings in question.answers]
        columns = _softmax(scores), confidences, scores.tolist(), totals.tolist(), tokens, oov
        ranking = map(Ranked, names, range(len(names)), *columns)
        rankings.append(sorted(ranking, key=lambda ranked: -ranked.score))
    warn_if_unknown(*tally([token for ids in encoded for token in ids.context]), "the prompt")
    if unknown := [each.answer for ranking in rankings for each in ranking if each.oov]:
        others = f" and {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        warnings.warn(
            f"The model does not know every token of the answer {unknown[0]!r:.60}{others}. Such a "
            "token is read as <unk>, so the rank says little; check the spelling and the case.",
            stacklevel=2,
        )
    return rankings[0] if isinstance(prompt, str) else rankings


def confidence(
    model: TextModel,
    prompt: str,
    answer: str | Sequence[str],
    *,
    eos: bool = False,
    separator: str | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> float:
    """Return the probability that a prompt continues with an answer.

    This function runs on the host.

    Args:
        model: Any model, with its tokenizer.
        prompt: The start of a sentence.
        answer: One wording, or a list of paraphrases whose probabilities are added.
        eos: Whether the answer must also end the sentence.
        separator: The text between the prompt and the answer, as in `rank`.
        samples: If given, estimate the probability as a fraction of this many samples.
        seed: The seed of those samples.

    Returns:
        A probability between 0 and 1.
    """
    check_text_model("confidence", model)
    ((ranked,),) = rank(
        model, [prompt], [[answer]], eos=eos, separator=separator, samples=samples, seed=seed
    )
    return ranked.confidence


def read_questions(
    path: PathLike, *, encoding: str | None = None, paraphrases: str | None = None
) -> list[Question]:
    """Read prompts and their answers from a file, for `rank`. This function runs on the host.

    Args:
        path: JSON Lines or Parquet with the fields `prompt`, `answers` and optionally `correct`, or
            TSV or CSV with a prompt and its answers in each row. `"-"` is standard input.
        encoding: The encoding of the file, if it is not UTF-8.
        paraphrases: A mark at which each answer is split into its wordings.

    Returns:
        The questions, in order.
    """
    path = as_path(path, "give questions in memory to `rank`")
    (questions,) = question_batches(path, encoding, paraphrases, live=False)
    return questions


def question_batches(
    path: str, encoding: str | None, paraphrases: str | None, live: bool
) -> Iterator[list[Question]]:
    """Yield a file's questions: all at once, or if `live`, whenever a pipe or terminal pauses."""
    if paraphrases == "":
        raise InputError("`paraphrases` is empty; give the mark between them, such as '|'.")
    for rows in read_question_rows(path, encoding, live):
        questions = []
        for where, row in rows:
            try:
                questions.append(as_question(row.prompt, row.answers, row.correct, paraphrases))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
        yield questions


def as_question(
    prompt: object, answers: object, correct: object = None, paraphrases: str | None = None
) -> Question:
    """Check the types of a question's parts. `correct` is an answer or its index."""
    if not isinstance(prompt, str):
        raise InputError(f"The prompt is {prompt!r:.40}; give a string.")
    found = [[each] if isinstance(each, str) else _items(each) for each in _items(answers)]
    if not found or not all(some and all(isinstance(x, str) for x in some) for some in found):
        raise InputError(
            f"The answers are {answers!r:.60}; give a list of one or more, each a string or a "
            "list of paraphrases."
        )
    split = found
    if paraphrases is not None:
        split = [[part for text in some for part in text.split(paraphrases)] for some in found]
    if correct is None:
        return Question(prompt, split)
    for index in range(len(found)):
        if correct in split[index] + found[index] or (type(correct) is int and correct == index):
            return Question(prompt, split, index)
    raise InputError(f'"correct" is {correct!r:.40}; give an answer, or its index from 0.')


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else []


def encode_questions(
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    separator: str | None,
    eos: bool,
    learnt: Learnt = False,
) -> list[EncodedQuestion]:
    """Encode each answer together with its prompt, because a subword may span the two.

    The context is the longest prefix that the prompt shares with all of those texts, so that the
    answers' scores are comparable.
    """
    if separator is None:
        separator = "" if tokenizer.unit in ("char", "byte") else " "
    texts = []
    for prompt, answers, _ in questions:
        texts.append(prompt)
        texts += [_joined(prompt, separator, text) for wordings in answers for text in wordings]
    encoded = _encode_prompts(tokenizer, texts, learnt)
    end = [tokenizer.alphabet.boundary] if eos else []
    results = []
    for question in questions:
        start = next(encoded)
        whole = [[ids + end for ids in islice(encoded, len(some))] for some in question.answers]
        shared = min(_common_prefix_length(start, ids) for some in whole for ids in some)
        endings = [_prefix_free([ids[shared:] for ids in some]) for some in whole]
        if [[]] in endings:
            raise InputError(
                f"An answer to {question.prompt!r:.60} is blank, and so would be certain; remove "
                "it, or score the end of the sentence with `eos=True`."
            )
        results.append(EncodedQuestion(start[:shared], endings))
    return results


def _joined(prompt: str, separator: str, answer: str) -> str:
    starts_line = not prompt or (prompt.endswith("\n") and separator == " ")
    if starts_line or prompt.endswith(separator) or answer.startswith(separator):
        return prompt + answer
    return prompt + separator + answer


def _encode_prompts(tokenizer: Tokenizer, texts: list[str], learnt: Learnt) -> Iterator[list[int]]:
    """Do what `encode_prompt` does, for many texts at once."""
    if tokenizer.documents:  # A text may hold line breaks, and even the boundary.
        marked = tokenizer.alphabet.unknown if learnt else None
        prompts = (tokenizer.encode_prompt(text).tolist() for text in texts)
        return ([_UNKNOWN_WORD if n == marked else n for n in ids] for ids in prompts)
    unit = tokenizer.unit
    if unit in ("word", "id"):
        texts = [f"{text} ".removeprefix("<s> ") for text in texts]
    for text in texts:
        if "\n" in text or "\r" in text:
            raise InputError(f"{text!r:.60} holds a line break; keep a question to one sentence.")
        if unit == "word" and "s>" in text and {"<s>", "</s>"} & set(text.split()):
            raise InputError(
                f"{text!r:.60} holds <s> or </s>; remove it. `eos=True` scores the end."
            )
    guard = "." if unit == "char" else ""  # protects trailing whitespace from being stripped
    lines = documents([text + guard for text in texts])
    coded, unknown = tokenizer.encode_marking_unknown(lines, keep_blank=True)
    stream = np.where(unknown & bool(learnt), _UNKNOWN_WORD, coded.stream)
    ends = np.flatnonzero(stream == tokenizer.alphabet.boundary)
    spans = zip(np.append(0, ends + 1), ends - len(guard), strict=False)
    return (stream[start:stop].tolist() for start, stop in spans)


def _common_prefix_length(one: list[int], other: list[int]) -> int:
    size = min(len(one), len(other))
    return next((n for n in range(size) if one[n] != other[n]), size)


def _prefix_free(wordings: list[list[int]]) -> list[list[int]]:
    """Drop each wording that starts with another. Sorting puts it after that prefix."""
    kept: list[list[int]] = []
    for ids in sorted(wordings):
        if not kept or ids[: len(kept[-1])] != kept[-1]:
            kept.append(ids)
    return kept


def _model_ids(ids: list[int], alphabet: Alphabet) -> Int[np.ndarray, " ids"]:
    return np.array([alphabet.unknown if id == _UNKNOWN_WORD else id for id in ids], np.int32)


def _score_answers(
    model: Model, questions: Sequence[EncodedQuestion], learnt: Learnt
) -> Iterator[Float[np.ndarray, " _wordings"]]:
    """Yield the log-probabilities of each answer's wordings, scored as one padded stream."""
    stream, bounds = list[int](), list[int]()
    for context, answers in questions:
        visible = context[max(len(context) - model.context_size, 0) :]
        for ids in (ids for wordings in answers for ids in wordings):
            start = len(stream) + len(visible)
            bounds += [start, start + len(ids)]
            stream += [*visible, *ids, PAD]
    unknown = np.array(stream, np.int32) == _UNKNOWN_WORD
    model_ids = _model_ids(stream, model.alphabet)
    scores = score_with_unknown_words(Scorer(model), model_ids, unknown, learnt)
    totals = np.add.reduceat(scores, np.array(bounds, np.int64), dtype=np.float64)[::2]
    sizes = [len(wordings) for each in questions for wordings in each.answers]
    return iter(np.split(totals, np.cumsum(sizes, dtype=np.int64)[:-1]))


def _sampled_fractions(
    model: Model, key: Array, count: int, question: EncodedQuestion
) -> list[float]:
    """Return the fraction of `count` samples that start with a wording of each answer."""
    longest = max(len(ids) for wordings in question.answers for ids in wordings)
    prompt = _model_ids(question.context, model.alphabet)
    sampled = jax.device_get(
        sample(model, key, count, prompt=prompt, max_length=longest, warn=False)
    )
    return [
        sum(int((sampled[:, : len(ids)] == ids).all(axis=1).sum()) for ids in wordings) / count
        for wordings in question.answers
    ]


def _softmax(scores: np.ndarray) -> list[float]:
    """If every answer is impossible, they all get the same probability."""
    weights = np.exp(scores - scores.max()) if scores.max() > -np.inf else np.ones(len(scores))
    return (weights / weights.sum()).tolist()
