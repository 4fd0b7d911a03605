"""Answers to a prompt: which the model prefers, and how sure it is of each."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlm.applications import continuations
from jaxlm.applications.continuations import Question
from jaxlm.applications.text_model import TextModel
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_SEED
from jaxlm.text.corpora import tally_unknown, warn_if_unknown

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
    cuts = continuations.cut(model.tokenizer, questions, separator, eos, learnt)
    scored = continuations.log_probs(model.model, cuts, learnt)

    def tally(ids: list[int]) -> tuple[int, int]:
        return tally_unknown(continuations.as_ids(ids, alphabet), alphabet)

    rankings = []
    for question, cut in zip(questions, cuts, strict=True):
        each = [next(scored) for _ in cut.answers]
        totals = np.array([np.logaddexp.reduce(scores) for scores in each])
        tokens = [len(some[s.argmax()]) for some, s in zip(cut.answers, each, strict=True)]
        scores = totals / tokens if length_normalize else totals
        if samples is None:
            sure = np.exp(totals).tolist()
        else:
            sure = continuations.sample_shares(model.model, jax.random.key(seed), samples, cut)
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
