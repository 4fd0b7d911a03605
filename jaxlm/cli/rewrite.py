"""`jaxlm convert` and `jaxlm prune`, which write one model from another."""

import math
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import print_record, progress_bar
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.storage.atomic import guard, replacing
from jaxlm.text import signatures


def convert(
    model: options.ModelPath,
    out: Annotated[str, Argument(metavar="OUT", help="x.jaxlm, x.arpa, or one like x.arpa.gz.")],
    save_tokenizer: Annotated[
        str | None, Option(metavar="FILE", help="Also write the model's subword tokenizer.")
    ] = None,
    *,
    tokens: options.Tokens,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Convert between ARPA and the model file, by OUT's extension."""
    check_flags(tokens, options.Reading(encoding=encoding))
    out = models.check_output(out, [model], tokens)
    if save_tokenizer is not None:
        others = [model, out, *models.tokenizer_files(tokens)]
        save_tokenizer = guard(save_tokenizer, signatures.TOKENIZER, others)
    start_jax(device)
    from jaxlm.text.pretrained import to_file
    from jaxlm.text.subwords import SubwordTokenizer

    with progress_bar() as show:
        show("reading", 0, 2)
        text_model = models.load(model, tokens, encoding)
        if save_tokenizer is not None:
            if not isinstance(text_model.tokenizer, SubwordTokenizer):
                raise InputError(f"{model} has no subword tokenizer; leave out --save-tokenizer.")
            with replacing(save_tokenizer, signatures.TOKENIZER) as scratch:
                scratch.write_bytes(to_file(text_model.tokenizer))
        show("writing", 1, 2)
        models.save(text_model, out, tokens, model)
    print_record(models.describe(text_model, out), as_json)


def prune(
    model: options.ModelPath,
    out: options.NgramOut,
    threshold: Annotated[
        float | None,
        Option(metavar="X", help="Drop n-grams worth less than this share of the perplexity."),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Keep N n-grams, the unigrams among them.")
    ] = None,
    *,
    tokens: options.Tokens,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Prune an n-gram model by relative entropy."""
    if (threshold is None) == (size is None):
        raise InputError("Give either --threshold, such as 1e-7, or --size in n-grams.")
    check_interval("--threshold", threshold or 0, 0, math.inf, "[)")
    if size is not None:
        check_integer("--size", size, 1, 2**63 - 1)
    check_flags(tokens, options.Reading(encoding=encoding))
    out = models.check_output(out, [model], tokens)
    start_jax(device)
    from jaxlm import ngram

    with progress_bar() as show:
        show("reading", 0, 3)
        whole = models.load(model, tokens, encoding)
        if not isinstance(whole.model, ngram.BackoffModel):
            raise InputError(f"{model} is not an n-gram model; only those are pruned.")
        show("pruning", 1, 3)
        notes = {name: value for name, value in whole.notes.items() if name != "valid_perplexity"}
        notes["ngrams_before_pruning"] = whole.model.sizes.tolist()
        smaller = ngram.prune_by_entropy(whole.model, threshold, size=size)
        pruned = replace(whole, model=smaller, notes=notes)
        show("writing", 2, 3)
        models.save(pruned, out, tokens, model)
    print_record(models.describe(pruned, out), as_json)
