"""The labelled files that a classifier is trained on and applied to."""

import warnings
from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Option

import jaxlm
from jaxlm.cli.options import Reading
from jaxlm.cli.output import note
from jaxlm.errors import InputError

if TYPE_CHECKING:
    from jaxlm.text.documents import Rejects
    from jaxlm.text.labelled import Example, Examples

LabelField = Annotated[
    str | None, Option(metavar="NAME", help="The field, or column number, that holds the label.")
]

_COLUMNS = "--label-field and --field name other columns"
# With more labels than this, mostly of one example each, the column holds ids or texts.
_FEW_LABELS = 20


def for_training(
    paths: list[str], label_field: str | None, reading: Reading
) -> tuple["jaxlm.Text", list[str]]:
    """Every text that is not blank needs a label."""
    from jaxlm.text.documents import Document, Rejects
    from jaxlm.text.folders import files_of
    from jaxlm.text.labelled import merge_spellings
    from jaxlm.text.reading import documents

    rejects, found, labels = Rejects(reading.skip_bad), list[Document](), list[str]()
    for path in (path for named in paths for path in files_of(named)):
        file = _read(path, label_field, reading, rejects)
        rows = [row for row in file.rows if row.text.strip()]
        if not any(row.label for row in rows):
            raise InputError(
                f"There is no text with a label in {file.name}. Give a label, a tab and a text on "
                f"each line; {_COLUMNS}."
            )
        if len({row.text for row in rows}) < len({row.label for row in rows}) / 2:
            raise InputError(
                f"{file.name} has far more labels than texts, so its columns seem to be swapped. "
                f"The label should come first; {_COLUMNS}."
            )
        for row in rows:
            if row.label is None:
                rejects.add(f"{file.name}, {file.noun} {row.place}", "a text without a label")
        found += documents(_text(file, [row for row in rows if row.label], rejects))
        labels += [row.label for row in rows if row.label]
    rejects.report()
    labels = merge_spellings(labels)
    _check_labels(Counter(labels))
    return jaxlm.Text(tuple(found)), labels


def for_classifying(
    path: str, label_field: str | None, reading: Reading, known: list[str]
) -> tuple["jaxlm.Text", list[str | None]]:
    """A line without a label is a text all the same."""
    from jaxlm.text.documents import Rejects
    from jaxlm.text.labelled import respell

    file = _read(path, label_field, reading, rejects := Rejects(reading.skip_bad))
    if not (rows := file.rows):
        cause = "all its records are bad" if rejects.count else "it is empty"
        raise InputError(f"There is nothing to classify in {file.name}: {cause}. Give some text.")
    labels = respell((row.label for row in rows), known)
    bare = [row.place for row in rows if row.label is None and row.text.strip()]
    if label_field is not None and not any(labels):
        raise InputError(
            f"{file.name} has no labels in --label-field {label_field!r}; name another."
        )
    if bare and len(bare) > len([*filter(None, labels)]) and not set(known) & set(labels):
        # Plain text, of which a few lines hold a tab.
        rows = [row._replace(text=f"{row.label} {row.text}") if row.label else row for row in rows]
        labels = [None] * len(rows)
    elif bare and any(labels):
        warnings.warn(
            f"{file.name} has texts without a label, from {file.noun} {bare[0]}; the accuracy "
            f"leaves out those {len(bare):,}.",
            stacklevel=2,
        )
    return _text(file, rows, rejects), labels


def _read(path: str, label_field: str | None, reading: Reading, rejects: "Rejects") -> "Examples":
    from jaxlm.text.labelled import read_labelled

    file = read_labelled(
        path,
        field=reading.field,
        label_field=label_field,
        format=reading.format,
        encoding=reading.encoding,
        rejects=rejects,
    )
    if file.header:
        note(f"Taking line {file.header} of {file.name} as the names of its columns.")
    return file


def _text(file: "Examples", rows: list["Example"], rejects: "Rejects") -> "jaxlm.Text":
    from jaxlm.text.records import records_of

    texts, places = [row.text for row in rows], [row.place for row in rows]
    return records_of(file.name, texts, places, file.noun, rejects)


def _check_labels(counts: Counter[str]) -> None:
    lone = [label for label, count in counts.items() if count == 1]
    if len(lone) > max(_FEW_LABELS, counts.total() / 2):
        raise InputError(
            f"Most texts have a label of their own, such as {lone[-1]!r:.40}. The label should "
            f"come first; {_COLUMNS}."
        )
    if lone and len(lone) < len(counts):
        warnings.warn(
            f"The labels {', '.join(map(repr, lone[:5])):.200} have one example each. If one is a "
            "header, name its columns with --label-field and --field.",
            stacklevel=2,
        )
