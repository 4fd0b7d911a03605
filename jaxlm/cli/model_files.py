"""`jaxlm info`, `convert`, `prune`, `mix`, `plot`, `neighbours` and `profile`."""

import math
import os
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.output import note, print_record, progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.cli.train_ngram import Bits, check_bits
from jaxlm.errors import InputError, check_integer, check_interval
from jaxlm.io import formats
from jaxlm.io.outputs import guard, is_arpa_name, to_json, visible

# The labels of a larger bigram table would be unreadable.
_MAX_PLOTTED_TOKENS = 256

Merge = Annotated[
    bool,
    Option("--merge", help="Merge a mixture of n-gram models into one. ARPA output implies this."),
]


def info(
    model: options.ModelPath, *, tokens: options.Tokens, as_json: options.Json = False
) -> None:
    """Check a model or a count file, and describe it."""
    start_jax("cpu")
    if formats.is_count_file(model):
        print_record(models.describe_counts(model), as_json)
    else:
        print_record(models.describe(models.load(model, tokens), model), as_json)


def convert(
    model: options.ModelPath,
    out: Annotated[
        str, Argument(metavar="OUT", help="A name such as x.jaxlm or x.arpa.gz; - prints ARPA.")
    ],
    save_tokenizer: Annotated[
        str | None, Option(metavar="FILE", help="Also write the model's tokenizer.")
    ] = None,
    merge: Merge = False,
    valid: Annotated[
        str | None,
        Option(metavar="FILE", help="Held-out text to score before and after merging or packing."),
    ] = None,
    bits: Bits = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Convert between ARPA files and model files, or pack a model."""
    check_bits(bits, out)
    inputs = options.input_paths([model], valid)
    out = models.check_output(out, inputs, tokens)
    if save_tokenizer is not None:
        others = [*inputs, out, *models.tokenizer_files(tokens)]
        save_tokenizer = guard(save_tokenizer, formats.TOKENIZER, others)
    start_jax(device)
    with progress_bar() as show:
        show("reading", 0, 2)
        text_model = models.load(model, tokens, reading.encoding)
        text = _held_out(valid, reading)
        is_ngram = isinstance(text_model.peek_model(), jaxlm.ngram.BackoffModel)
        if (merge and not is_ngram) or (is_arpa_name(out) and _is_mixture(text_model)):
            show("merging", 1, 2)
            text_model = jaxlm.merge(text_model, text)
            _note_approximation(valid)
        elif valid is not None and bits is None:
            note("Nothing is merged, so --valid is not used.")
        if bits is not None:
            show("packing", 1, 2)
            text_model = jaxlm.pack(text_model, bits, valid=text)
        if save_tokenizer is not None:
            jaxlm.save_tokenizer(text_model.tokenizer, save_tokenizer)
        show("writing", 1, 2)
        models.save(text_model, out, tokens, model)
    print_record(models.describe(text_model, out), as_json)


def prune(
    model: options.ModelPath,
    out: options.NgramOut,
    threshold: Annotated[
        float | None,
        Option(metavar="X", help="Drop n-grams worth less than this fraction of the perplexity."),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Keep N n-grams, including the unigrams.")
    ] = None,
    vocab: Annotated[
        str | None,
        Option(metavar="FILE", help="Keep only the words in this file, and their n-grams."),
    ] = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to score before and after pruning.")
    ] = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Prune an n-gram model by entropy, or to a word list."""
    if threshold is not None and size is not None:
        raise InputError("Give either --threshold or --size, and not both.")
    if threshold is None and size is None and vocab is None:
        raise InputError("Give either --threshold, such as 1e-7, or --size in n-grams, or --vocab.")
    check_interval("--threshold", threshold or 0, 0, math.inf, "[)")
    if size is not None:
        check_integer("--size", size, 1, 2**63 - 1)
    out = models.check_output(out, options.input_paths([model], vocab, valid), tokens)
    start_jax(device)
    listed, text = None, _held_out(valid, reading)
    if vocab is not None:
        listed = jaxlm.read_text(
            vocab, encoding=reading.encoding, format="text", skip_bad=reading.skip_bad
        ).lines()
    with progress_bar() as show:
        show("reading", 0, 3)
        whole = models.load(model, tokens, reading.encoding)
        show("pruning", 1, 3)
        pruned = jaxlm.prune(whole, threshold, size=size, vocabulary=listed, valid=text)
        if _is_mixture(whole):
            _note_approximation(valid)
        show("writing", 2, 3)
        models.save(pruned, out, tokens, model)
    print_record(models.describe(pruned, out), as_json)


def mix(
    paths: Annotated[list[str], Argument(metavar="MODEL", help="Model files or ARPA files.")],
    out: options.NgramOut,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the weights on.")
    ] = None,
    cache: Annotated[
        list[int] | None,
        Option(metavar="N", help="Add a cache of a document's last N tokens. May be repeated."),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="X,X...", help="Fixed weights: each model's, then each cache's."),
    ] = None,
    gate: Annotated[
        bool, Option("--gate", help="Let a small network set the weights from the context.")
    ] = False,
    merge: Merge = False,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Interpolate models, with fixed weights or a gate."""
    paths, fixed = _parse_weights(paths, weights)
    out = models.check_output(out, [*paths, *filter(None, [valid])], tokens)
    if (merge := merge or is_arpa_name(out)) and (cache or gate):
        raise InputError(
            f"A mixture with {'--cache' if cache else '--gate'} cannot be merged into an n-gram "
            "model. Leave that flag out, or write a .jaxlm file without --merge."
        )
    device = start_jax(device)
    from jaxlm.mixtures.merging import components_of
    from jaxlm.mixtures.mixing import check_request

    check_request(len(paths), valid is not None, fixed, cache or [], gate)
    text = _held_out(valid, reading)
    with progress_bar() as show:
        show("reading", 0, 3)
        parts = [models.load(path, tokens) for path in paths]
        if merge:  # Refuse a model before the weights are fitted, and by the name of its file.
            for path, part in zip(paths, parts, strict=True):
                components_of(part.peek_model(), path)
        show("fitting", 1, 3)
        mixed = jaxlm.mix(parts, text, weights=fixed, cache=cache, gate=gate)
        # The model may be published, so it does not record the folders that its parts were in.
        notes = {"sources": [os.path.basename(path) for path in paths], **mixed.notes}
        mixed = jaxlm.TextModel(mixed.model, mixed.tokenizer, notes)
        if merge:
            show("merging", 2, 3)
            mixed = jaxlm.merge(mixed, text)
            _note_approximation(valid)
        show("saving", 2, 3)
        models.save(mixed, out, tokens, paths[0])
    print_record(models.describe(mixed, out) | {"device": device}, as_json)


def _held_out(valid: str | None, reading: options.Reading) -> "jaxlm.Text | None":
    return None if valid is None else jaxlm.read_text(valid, **vars(reading))


def _is_mixture(text_model: "jaxlm.TextModel") -> bool:
    return isinstance(text_model.peek_model(), jaxlm.mixtures.Mixture)


def _note_approximation(valid: str | None) -> None:
    if valid is None:
        note("The merged model approximates the mixture; --valid FILE compares their perplexities.")


def _parse_weights(
    paths: list[str], weights: list[str] | None
) -> tuple[list[str], list[float] | None]:
    """Return the models and the weights. In `--weights 0.3 0.7`, Typer takes 0.7 for a model."""
    if not weights:
        return paths, None
    strays = [path for path in paths if _numbers(path) and not os.path.exists(path)]
    numbers = _numbers(text := ",".join([*weights, *strays]))
    if not numbers:
        raise InputError(f"--weights is {text!r}; give numbers separated by commas, as in 0.3,0.7.")
    return [path for path in paths if path not in strays], numbers


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return []


def plot(
    model: options.ModelPath,
    out: Annotated[str, Option(metavar="PNG", help="The image file to write.")],
    top: Annotated[int, Option(metavar="N", help="Show the N most frequent tokens.")] = 40,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw a model's bigram table as a heat map."""
    check_integer("--top", top, 2, _MAX_PLOTTED_TOKENS)
    out = guard(out, formats.PLOT, [model])
    if not out.lower().endswith(".png"):
        raise InputError(f"The image is a PNG, but --out is {out}; end the name with .png.")
    device = start_jax(device)
    from jaxlm.applications.plots import save_figure

    text_model = models.load(model, tokens)
    table = jaxlm.bigram_table(text_model, top=top, seed=seed)
    save_figure(jaxlm.plot_bigrams(table), out)
    if as_json:
        rows = table.probabilities.tolist()
        print(to_json({"file": out, "tokens": table.tokens, "probabilities": rows}))
    size = text_model.tokenizer.alphabet.size
    note(f"Drew {len(table.tokens)} of {size:,} tokens in {out}, on {device}.")


def neighbours(
    model: options.ModelPath,
    word: Annotated[str, Argument(metavar="WORD", help="One token of the vocabulary.")],
    top: Annotated[int, Option(metavar="K", help="How many tokens to list.")] = 10,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """List the tokens whose embeddings are nearest a word's."""
    check_integer("--top", top, 1)
    device = start_jax(device)
    ranked = jaxlm.neighbours(models.load(model, tokens), word, top=top)
    if as_json:
        print(to_json([{"token": token, "cosine": cosine} for token, cosine in ranked]))
    else:
        print("\n".join(f"{visible(token)}\t{cosine:.4f}" for token, cosine in ranked))
    note(f"Compared on {device}.")


def profile(
    model: options.ModelPath,
    count: Annotated[
        int, Option(metavar="N", help="Sample N sentences at once to measure throughput.")
    ] = 256,
    max_length: Annotated[int, Option(metavar="N", help="The maximum sentence length.")] = 200,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model's memory, latency and throughput."""
    check_integer("--count", count, 1)
    check_integer("--max-length", max_length, 1)
    device = start_jax(device)
    loaded = models.load(model, tokens).model
    result = jaxlm.profile(loaded, count=count, max_length=max_length, seed=seed)
    print_record({"file": model, **asdict(result), "device": device}, as_json)
