"""Measure what merging, pruning or packing does to a model's perplexity on held-out text."""

from typing import Any

from jaxlm.errors import InputError
from jaxlm.io.reader import Text
from jaxlm.io.texts import TextLike, as_text
from jaxlm.text_model import TextModel


def held_out_text(model: TextModel, valid: TextLike | None) -> Text | None:
    """Convert a function's argument `valid` to text that the model can score."""
    if valid is None:
        return None
    text = as_text(valid, model.tokenizer.documents)
    model.check_numbering(text.documents)
    return text


def refuse_ids(valid: Text, cause: str) -> None:
    if any(document.ids is not None for document in valid.documents):
        raise InputError(f"{cause}; give text, not ids.")


def notes_without_perplexities(model: TextModel) -> dict[str, Any]:
    """Return the notes that still hold after a model has been changed."""
    outdated = "valid_perplexity", "holdout_perplexity"
    return {name: note for name, note in model.notes.items() if not name.startswith(outdated)}
