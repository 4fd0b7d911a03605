"""Mix models whose vocabularies may differ."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from jaxlm import mixtures
from jaxlm.errors import InputError
from jaxlm.inference.scoring import evaluate
from jaxlm.io.reader import TextLike, as_text, documents
from jaxlm.mixtures.classes import widened
from jaxlm.mixtures.mixture import check_request
from jaxlm.model import Model
from jaxlm.storage.model_file import is_same
from jaxlm.text.corpus import encode_corpus
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import look_up
from jaxlm.text_model import TextModel


def mix(
    models: Iterable[TextModel],
    valid: TextLike | None = None,
    *,
    weights: Iterable[float] | None = None,
    cache: int | None = None,
) -> TextModel:
    """`mixtures.mix` over the joint vocabulary. In each model, the words that it lacks share
    `<unk>`'s probability equally with `<unk>`.
    """
    models, valid = list(models), None if valid is None else as_text(valid)
    weights = list(weights) if isinstance(weights, Iterator) else weights
    check_request(len(models), valid is not None, weights, cache)
    if not all(isinstance(model, TextModel) for model in models):
        raise InputError("jaxlm.mix takes TextModels; give models of ids to mixtures.mix.")
    tokenizer, stream = _joint([model.tokenizer for model in models]), None
    parts = [_over(tokenizer, model) for model in models]
    if valid is not None:
        renumbered = any(part is not model.model for part, model in zip(parts, models, strict=True))
        if renumbered and any(document.ids is not None for document in documents(valid)):
            raise InputError("The models number their tokens differently; give text, not ids.")
        stream = encode_corpus(tokenizer, valid)[0]
    mixture = mixtures.mix(parts, stream, weights=weights, cache=cache)
    notes = {} if stream is None else {"valid_perplexity": evaluate(mixture, stream).perplexity}
    return TextModel(mixture, tokenizer, notes)


def _joint(tokenizers: list[Tokenizer]) -> Tokenizer:
    """The first model's tokens keep their ids."""
    first, *others = tokenizers
    for n, other in enumerate(others, 2):
        if other.unit != first.unit:
            raise InputError(
                f"Model 1 has the unit {first.unit} and model {n} the unit {other.unit}, so they "
                "predict different things; mix models of one unit."
            )
        if other.normalizer != first.normalizer:
            raise InputError(
                f"Models 1 and {n} prepare text differently; train both with the same --lowercase "
                "and --normalize, and repeat those flags for another tool's ARPA file."
            )
        if first.unit not in ("word", "char") and not is_same(first, other):
            raise InputError(
                f"Models 1 and {n} have different {first.unit}s; train both with one --tokenizer."
            )
    if first.unit not in ("word", "char"):
        return first
    tokens = pc.unique(pa.concat_arrays([tokenizer.token_strings for tokenizer in tokenizers]))
    return Tokenizer.from_strings(first.unit, tokens, first.normalizer)


def _over(tokenizer: Tokenizer, model: TextModel) -> Model:
    if is_same(tokenizer, model.tokenizer):
        return model.model
    ids = look_up(tokenizer.token_strings, model.tokenizer.token_strings)
    return widened(model.model, ids, tokenizer.alphabet)
