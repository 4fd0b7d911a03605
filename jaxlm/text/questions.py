"""Files of prompts with their answers."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxlm.errors import InputError
from jaxlm.text.delimited import CERTAIN
from jaxlm.text.documents import Rejects
from jaxlm.text.labelled import LABEL_NAMES
from jaxlm.text.reading import open_table
from jaxlm.text.rows import first_known, listed, pick
from jaxlm.text.tables import ID_NAMES, Table

_PROMPT_NAMES = "prompt", "question"
_KEY_NAMES = "correct", "correct answer", "correct_answer", "key", "label", "answer"
# The name of a column of answers, such as "B", "2" or "option_3".
_PREFIX = re.compile(r"^(?:answers?|choice|option|ending)[ _.-]?", re.I)
_ANSWER_NAME = re.compile(rf"[a-z]|\d+|{_PREFIX.pattern}(?:[a-z]|\d*)", re.I)
_REMEDY = (
    'On each line give {"prompt": "...", "answers": ["...", "..."]}, or a prompt and its answers '
    "with tabs between."
)


class Asked(NamedTuple):
    """A question as the file gives it. `place` is a line, or in Parquet a row."""

    place: int
    prompt: Any
    answers: Any
    correct: Any = None


class _Refusals(Rejects):
    """A skipped question would shift the results of all after it."""

    def add(self, where: str, cause: str, remedy: str = "", noun: str = "") -> None:
        raise InputError(f"{where}: {cause}. {_REMEDY}")


def read_questions(path: str, encoding: str | None) -> list[tuple[str, Asked]]:
    """Return each question, with a description of its place for messages."""
    with open_table(path, encoding, None, None, _Refusals()) as file:
        questions = list(_questions(Table(file, is_header=_is_header)))
    for question in questions:
        if question.prompt is None or not question.answers:
            file.reject(question.place, "no prompt with answers")
    if not questions:
        raise InputError(f"There are no questions in {file.source.name}. {_REMEDY}")
    return [(f"{file.source.name}, {file.noun} {each.place}", each) for each in questions]


def _is_header(rows: list[list[str]]) -> int:
    """A header starts with the prompt's name, or has it beside the names of other columns."""
    first = [cell.casefold() for cell in rows[0]]
    answers = [cell for cell in first if cell not in _KEY_NAMES and _ANSWER_NAME.fullmatch(cell)]
    has_others = first[0] in ID_NAMES or "correct" in first or len(answers) > 1
    if first_known(first if has_others else first[:1], _PROMPT_NAMES) is None:
        return 0
    return CERTAIN if has_others else 1


def _questions(table: Table) -> Iterator[Asked]:
    if not table.delimiter:
        for row in table.rows():
            values = (pick(row.fields, name) for name in Asked._fields[1:])
            yield Asked(row.place, *(None if value is ... else value for value in values))
    elif not table.header:
        for place, cells in table.cells():
            if "".join(cells).strip():
                yield Asked(place, cells[0].strip(), [s.strip() for s in cells[1:] if s.strip()])
    else:
        prompt, answers, key = _columns(table)
        # Without a key that would shift, a row may leave out its last answers.
        missing = [""] * len(table.names)
        for row in table.rows(None if key else lambda cells: cells + missing):
            named = {name: cell.strip() for name, cell in row.fields.items() if cell.strip()}
            if named:
                offered = {name: named[name] for name in answers if name in named}
                correct = named.get(key) if key else None
                if correct and correct not in offered.values():
                    correct = _named_answer(table, row.place, offered, correct)
                yield Asked(row.place, named.get(prompt, ""), [*offered.values()], correct)


def _named_answer(table: Table, place: int, offered: dict[str, str], key: str) -> str:
    """Return the answer in the column that `key` names, as "B" names both "b" and "option_b"."""
    for name, answer in offered.items():
        if key.casefold() in (name.casefold(), _PREFIX.sub("", name).casefold()):
            return answer
    if any(key in answer for answer in offered.values()) and not key.isdecimal():
        return key  # which may be one of an answer's paraphrases
    raise InputError(
        f"{table.file.source.name}, line {place}: the correct answer {key!r:.40} is none of the "
        f"answers. Give one of them, or the name of its column: {listed(offered)}."
    )


def _columns(table: Table) -> tuple[str, list[str], str | None]:
    """Return the columns of the prompt, of the answers, and of the correct answer."""
    prompt, name = first_known(table.names, _PROMPT_NAMES) or "", table.file.source.name
    rest = [s for s in table.names if s != prompt and s.casefold() not in ID_NAMES]
    # "answer" is the first of several if the others are numbered on from it.
    numbered = {re.sub(r"[ _-]", "", column.casefold()) for column in rest}
    repeated = any(name.startswith("answer.") for name in numbered) or (
        "answer2" in numbered and "answer1" not in numbered
    )
    key = first_known(rest, _KEY_NAMES[: -1 if repeated else None])
    others = [column for column in rest if column != key and column.partition(".")[0]]
    answers = [column for column in others if _ANSWER_NAME.fullmatch(column)]
    answers = answers or [s for s in others if s.casefold() not in LABEL_NAMES]
    if key and not _ANSWER_NAME.fullmatch("".join(answers[:1])):
        sides = {rest.index(column) < rest.index(key) for column in answers}
        if len(sides) > 1:
            raise InputError(
                f"{name}, line {table.header}: it is unclear which of {listed(answers)} hold "
                "answers. Name those columns A, B, C and so on."
            )
    if key and all(s.casefold().startswith(("incorrect", "wrong", "distractor")) for s in answers):
        answers.append(key)
    if unused := [column for column in others if column not in answers]:
        warnings.warn(f"Ignoring the columns {listed(unused)} of {name}.", stacklevel=2)
    return prompt, answers, key
