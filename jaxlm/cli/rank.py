"""`jaxlm rank`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import note, visible
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_SEED
from jaxlm.text.rows import to_json

_QUESTIONS_HELP = "Many questions: JSON Lines, or a prompt and its answers with tabs between."
_SEPARATOR_HELP = "Joins an answer to the prompt; by default a space, or nothing for characters."


class _Question(NamedTuple):
    prompt: str
    answers: list[list[str]]
    # The place of the right answer, if it is known.
    correct: int | None = None


def rank(
    model: options.ModelPath,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The start of a sentence; may be empty.")
    ] = None,
    answers: Annotated[
        list[str] | None, Argument(metavar="[ANSWER...]", help="Ways in which it may go on.")
    ] = None,
    questions: Annotated[str | None, Option(metavar="FILE", help=_QUESTIONS_HELP)] = None,
    length_normalize: Annotated[
        bool, Option("--length-normalize", help="Rank by the log-probability per token.")
    ] = False,
    eos: Annotated[bool, Option(help="Whether an answer must end the sentence.")] = False,
    separator: Annotated[str | None, Option(metavar="TEXT", help=_SEPARATOR_HELP)] = None,
    paraphrases: Annotated[
        str | None, Option(metavar="MARK", help="Cut each answer into paraphrases at this mark.")
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Give confidence as a share of N samples.")
    ] = None,
    seed: options.Seed = 0,
    encoding: options.Encoding = None,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Rank answers by how likely they are after a prompt."""
    if not (answers if questions is None else prompt is None):
        raise InputError("Give either a prompt and its answers, or a file of --questions.")
    if paraphrases == "":
        raise InputError("--paraphrases is empty; give the mark between them, such as '|'.")
    if samples is not None:
        check_integer("--samples", samples, 1)
    check_integer("--seed", seed, 0, MAX_SEED)
    check_flags(tokens, options.Reading(encoding=encoding))
    device = start_jax(device)
    text_model = models.load(model, tokens)
    if questions is None:
        asked = [_question(prompt, answers, None, paraphrases)]
    else:
        asked = list(_read(questions, encoding, paraphrases))
    rankings = jaxlm.rank(
        text_model,
        [question.prompt for question in asked],
        [question.answers for question in asked],
        length_normalize=length_normalize,
        eos=eos,
        separator=separator,
        samples=samples,
        seed=seed,
    )
    for ranking in rankings:
        if as_json:
            print(to_json([asdict(ranked) for ranked in ranking]))
            continue
        for each in ranking if questions is None else ranking[:1]:
            numbers = f"{each.probability:.6g}\t{each.confidence:.6g}\t{each.score:.6f}"
            print(f"{visible(each.answer)}\t{numbers}")
    pairs = zip(asked, rankings, strict=True)
    if right := [q.correct == ranking[0].index for q, ranking in pairs if q.correct is not None]:
        note(f"Accuracy {sum(right) / len(right):.2%}: {sum(right):,} of {len(right):,} are right.")
    columns = " Columns: answer, probability, confidence, score." * (not as_json)
    note(f"Ranked on {device}.{columns}")


def _read(path: str, encoding: str | None, mark: str | None) -> Iterator[_Question]:
    from jaxlm.text.questions import read_questions

    for where, asked in read_questions(path, encoding):
        try:
            yield _question(asked.prompt, asked.answers, asked.correct, mark)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def _question(prompt: Any, answers: Any, correct: Any, mark: str | None) -> _Question:
    from jaxlm.applications.ranking import as_question

    prompt, answers = as_question(prompt, answers)
    if mark is not None:
        answers = [[part for text in some for part in text.split(mark)] for some in answers]
    if correct is None:
        return _Question(prompt, answers)
    for index, wordings in enumerate(answers):
        if correct in wordings or (type(correct) is int and correct == index):
            return _Question(prompt, answers, index)
    raise InputError(f'"correct" is {correct!r:.40}; give an answer, or its place from 0.')
