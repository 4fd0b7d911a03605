"""`jaxlm plot` and `jaxlm neighbours`."""

from typing import Annotated

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import note, visible
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_SEED
from jaxlm.storage.atomic import guard
from jaxlm.text import signatures
from jaxlm.text.rows import to_json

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
    out = guard(out, signatures.PLOT, [model])
    if not out.lower().endswith(".png"):
        raise InputError(f"The picture is a PNG, and --out is {out}; end the name with .png.")
    device = start_jax(device)
    import jax

    from jaxlm.cli.plots import plot_bigrams
    from jaxlm.inference.bigrams import bigram_table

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
    from jaxlm.storage.kinds import kind_of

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
