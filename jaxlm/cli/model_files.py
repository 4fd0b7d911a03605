"""`jaxlm info`, `convert`, `prune`, `mix`, `plot`, `neighbours` and `profile`."""

import math
import os
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options, train_ngram
from jaxlm.cli.models import check_flags, is_count_file
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.errors import MAX_SEED, InputError, check_integer, check_interval
from jaxlm.io import formats
from jaxlm.io.outputs import guard, replacing, visible
from jaxlm.io.rows import to_json

# `jaxlm info`.


def info(
    model: options.ModelPath, *, tokens: options.Tokens, as_json: options.Json = False
) -> None:
    """Check a model or a count file, and say what it holds."""
    start_jax("cpu")
    from jaxlm.ngram.counting import count_file

    if is_count_file(model):
        print_record(
            train_ngram.of_file(model) | train_ngram.summarize(count_file.load(model)), as_json
        )
    else:
        print_record(models.describe(models.load(model, tokens), model), as_json)


# `jaxlm convert` and `jaxlm prune`, which write one model from another.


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
        save_tokenizer = guard(save_tokenizer, formats.TOKENIZER, others)
    start_jax(device)
    from jaxlm.text.pretrained import to_file
    from jaxlm.text.subwords import SubwordTokenizer

    with progress_bar() as show:
        show("reading", 0, 2)
        text_model = models.load(model, tokens, encoding)
        if save_tokenizer is not None:
            if not isinstance(text_model.tokenizer, SubwordTokenizer):
                raise InputError(f"{model} has no subword tokenizer; leave out --save-tokenizer.")
            with replacing(save_tokenizer, formats.TOKENIZER) as scratch:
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


# `jaxlm mix`.


def mix(
    paths: Annotated[list[str], Argument(metavar="MODEL...", help="Model files or ARPA files.")],
    out: options.Out,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the weights on.")
    ] = None,
    cache: Annotated[
        int | None, Option(metavar="N", help="Add a cache of a document's last N tokens.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="X,X...", help="Fixed weights: each model's, then the cache's."),
    ] = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Interpolate models of one unit, with weights fitted by EM."""
    paths, fixed = _with_weights(paths, weights)
    check_flags(tokens, reading)
    out = models.check_output(out, [*paths, *filter(None, [valid])], tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.io.reader import documents
    from jaxlm.mixtures.mixture import check_request

    check_request(len(paths), valid is not None, fixed, cache)
    text = None if valid is None else jaxlm.read_text(valid, **vars(reading))
    with progress_bar() as show:
        show("reading", 0, 3)
        parts = [models.load(path, tokens) for path in paths]
        models.check_numbering(paths[0], tokens, parts[0].tokenizer, documents(text or []))
        show("fitting", 1, 3)
        mixed = jaxlm.mix(parts, text, weights=fixed, cache=cache)
        # The model may be shared, so it does not record the folders that its parts were in.
        sources = [os.path.basename(path) for path in paths]
        mixed = replace(mixed, notes={"sources": sources, **mixed.notes})
        show("saving", 2, 3)
        mixed.save(out)
    print_record(models.describe(mixed, out) | {"device": device}, as_json)


def _with_weights(
    paths: list[str], weights: list[str] | None
) -> tuple[list[str], list[float] | None]:
    """The parser takes the second number of `--weights 0.3 0.7` for a model."""
    if not weights:
        return paths, None
    strays = [path for path in paths if _numbers(path) and not os.path.exists(path)]
    numbers = _numbers(text := ",".join([*weights, *strays]))
    if not numbers:
        raise InputError(f"--weights is {text!r}; give numbers with commas between, as in 0.3,0.7.")
    return [path for path in paths if path not in strays], numbers


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return []


# `jaxlm plot` and `jaxlm neighbours`.

# More labels than this cannot be read.
_MAX_TOKENS = 256


def plot(
    model: options.ModelPath,
    out: Annotated[str, Option(metavar="PNG", help="The picture to write.")],
    top: Annotated[int, Option(metavar="N", help="Show the N likeliest tokens.")] = 40,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw a model's bigram table: how likely each token is after each other."""
    check_integer("--top", top, 2, _MAX_TOKENS)
    check_integer("--seed", seed, 0, MAX_SEED)
    check_flags(tokens)
    out = guard(out, formats.PLOT, [model])
    if not out.lower().endswith(".png"):
        raise InputError(f"The picture is a PNG, and --out is {out}; end the name with .png.")
    device = start_jax(device)
    import jax

    from jaxlm.applications.plots import bigram_table, plot_bigrams

    text_model = models.load(model, tokens)
    ids, table = bigram_table(text_model.model, jax.random.key(seed), top)
    names = ["</s>", *text_model.tokenizer.tokens(ids[1:])]
    if text_model.tokenizer.unit in ("char", "byte"):
        order = [0, *sorted(range(1, len(ids)), key=lambda n: (len(names[n]), names[n]))]
        names, table = [names[n] for n in order], table[order][:, order]
    plot_bigrams(names, table, out)
    if as_json:
        print(to_json({"file": out, "tokens": names, "probabilities": table.tolist()}))
    note(f"Drew {len(ids)} of {text_model.model.alphabet.size:,} tokens in {out}, on {device}.")


def neighbours(
    model: options.ModelPath,
    word: Annotated[str, Argument(metavar="WORD", help="One token of the vocabulary.")],
    top: Annotated[int, Option(metavar="K", help="How many tokens to list.")] = 10,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """List the tokens whose embeddings are nearest to a word's, with their cosines."""
    check_integer("--top", top, 1)
    check_flags(tokens)
    device = start_jax(device)
    from jaxlm import neural
    from jaxlm.storage.codecs import kind_of

    text_model = models.load(model, tokens)
    if (kind := kind_of(text_model.model)) != "mlp":
        raise InputError(
            f"{model} is a model of the kind {kind}, which has no embeddings; give one from "
            "`jaxlm train mlp`."
        )
    tokenizer = text_model.tokenizer
    ids, cosines = neural.neighbours(text_model.model, _id_of(word, tokenizer), top=top)
    ranked = zip(tokenizer.tokens(ids), cosines.tolist(), strict=True)
    if as_json:
        print(to_json([{"token": token, "cosine": cosine} for token, cosine in ranked]))
    else:
        print("\n".join(f"{visible(token)}\t{cosine:.4f}" for token, cosine in ranked))
    note(f"Compared on {device}.")


def _id_of(word: str, tokenizer: "jaxlm.Tokenizer") -> int:
    """A token by its name in the vocabulary, or else as text that encodes to it."""
    import numpy as np

    names = tokenizer.tokens(np.arange(tokenizer.alphabet.size))
    if word in names:
        return names.index(word)
    ids = tokenizer.encode_prompt(word)
    if len(ids) != 1:
        raise InputError(f"{word!r} is {len(ids)} tokens to this model; give exactly one.")
    if ids[0] == tokenizer.alphabet.unknown:
        raise InputError(f"{word!r} is not in the model's vocabulary; give a token that is.")
    return int(ids[0])


# `jaxlm profile`.


def profile(
    model: options.ModelPath,
    count: Annotated[
        int, Option(metavar="N", help="How many sentences are drawn at once, for throughput.")
    ] = 256,
    max_length: Annotated[int, Option(metavar="N", help="The most tokens to draw.")] = 200,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model's size, memory, latency and throughput."""
    check_integer("--count", count, 1)
    check_integer("--max-length", max_length, 1)
    check_integer("--seed", seed, 0, MAX_SEED)
    check_flags(tokens)
    device = start_jax(device)
    from jaxlm.applications import profiling
    from jaxlm.storage.codecs import summarize

    loaded = models.load(model, tokens).model
    summary = summarize(loaded)
    record = {"file": model, **{name: summary[name] for name in ("kind", "parameters")}}
    costs = profiling.profile(loaded, count, max_length, seed)
    print_record(record | costs | {"device": device}, as_json)
