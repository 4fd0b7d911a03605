"""See what a model has learned: its bigram table, nearest words, training curve and calibration.

The figures are made without `pyplot`, so they change none of Matplotlib's global state.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlm.errors import MAX_SEED, InputError, check_integer
from jaxlm.inference.calibration import Calibration
from jaxlm.inference.sampling import sample
from jaxlm.inference.scoring import score_next
from jaxlm.io import formats
from jaxlm.io.outputs import replacing, visible
from jaxlm.model import Model, check_host_call, signature
from jaxlm.storage import codecs
from jaxlm.streams import PAD
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text_model import TextModel, check_text_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxlm.neural import Run

# A bigram table is estimated from this many sampled sentences, of at most this length.
_SENTENCES, _MAX_LENGTH = 1024, 100
# The maximum number of contexts that are averaged for one row of the table.
_CONTEXTS = 128
_MAX_LABEL_LENGTH = 20
# The training loss is averaged down to at most this many points.
_CURVE_POINTS = 400


class BigramTable(NamedTuple):
    """The result of `bigram_table`.

    Attributes:
        tokens: The boundary `</s>` and then the other tokens: words by descending frequency, and
            characters and bytes in sorted order.
        probabilities: The probability of each token (a column) after each token (a row). The
            boundary's row is the distribution at the start of a sentence.
    """

    tokens: list[str]
    probabilities: Float[np.ndarray, "tokens tokens"]


def bigram_table(model: TextModel, *, top: int = 40, seed: int = 0) -> BigramTable:
    """Estimate how likely each of a model's most frequent tokens is after each of the others.

    A row is the mean of the model's distributions after the positions where its token was sampled,
    so it is exact for a bigram model. A token that was never sampled is read at the start of a
    sentence. This function runs on the host.

    Args:
        model: Any model, with its tokenizer.
        top: The number of tokens in the table, including the boundary.
        seed: The seed of the sampled sentences.

    Returns:
        The tokens and their probabilities, for `plot_bigrams`.
    """
    check_text_model("bigram_table", model)
    check_integer("`top`", top, 2)
    check_integer("`seed`", seed, 0, MAX_SEED)
    tokenizer, boundary = model.tokenizer, model.tokenizer.alphabet.boundary
    sentences = np.asarray(
        sample(model.model, jax.random.key(seed), _SENTENCES, max_length=_MAX_LENGTH, warn=False)
    )
    counts = np.bincount(sentences[sentences != PAD], minlength=tokenizer.alphabet.size)
    counts[boundary] = sentences.size + 1
    ids = np.argsort(-counts, kind="stable")[:top]
    tokens = ["</s>", *tokenizer.tokens(ids[1:])]
    if tokenizer.unit in ("char", "byte"):
        order = [0, *sorted(range(1, len(ids)), key=lambda n: (len(tokens[n]), tokens[n]))]
        tokens, ids = [tokens[n] for n in order], ids[order]

    def row(token: int) -> np.ndarray:
        lines, positions = np.nonzero(sentences == token)
        if token == boundary or not len(lines):
            contexts, lengths = np.full_like(sentences[:1], token), np.ones(1, np.int32)
        else:
            contexts, lengths = sentences[lines[:_CONTEXTS]], positions[:_CONTEXTS] + 1
        cycle = np.arange(_CONTEXTS) % len(lengths)  # so that every row has the same shape
        found = _next_probs(
            signature(model.model), model.model, contexts[cycle], lengths[cycle], ids
        )
        return np.asarray(found)[: len(lengths)].mean(axis=0, dtype=np.float64)

    return BigramTable(tokens, np.stack([row(token) for token in ids.tolist()]))


@jax.jit(static_argnums=0)
def _next_probs(_: int, model: Model, contexts: Array, lengths: Array, ids: Array) -> Array:
    return jnp.exp(score_next(model, contexts, lengths)[:, ids])


def plot_bigrams(table: BigramTable) -> "Figure":
    """Draw a bigram table as a heat map. This function runs on the host.

    Args:
        table: The result of `bigram_table`.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> model = jaxlm.train_ngram("names.txt", unit="char", order=2)
        >>> table = jaxlm.bigram_table(model, top=4)
        >>> table.tokens[:2], table.probabilities.shape
        (['</s>', 'a'], (4, 4))
        >>> jaxlm.plot_bigrams(table).savefig("bigrams.png")
    """
    from matplotlib.colors import PowerNorm

    if not isinstance(table, BigramTable):
        raise InputError(f"`table` is a {type(table).__name__}; give the result of `bigram_table`.")
    labels, ticks = [_label(token) for token in table.tokens], range(len(table.tokens))
    side = max(0.16 * len(labels), 4) + 0.07 * max(map(len, labels))
    figure = _figure(side + 2, side + 1, layout="compressed")
    axes = figure.subplots()
    # On a linear scale, a few large probabilities would hide all the others.
    norm = PowerNorm(0.5, 0, table.probabilities.max() or 1)
    image = axes.imshow(table.probabilities, cmap="Blues", norm=norm)
    style: dict[str, Any] = {"fontsize": 8, "parse_math": False}
    axes.xaxis.tick_top()
    axes.set_xticks(ticks, labels, **style)
    for label in axes.get_xticklabels():
        label.set_rotation(90 if len(label.get_text()) > 1 else 0)
    axes.set_yticks(ticks, ["<s>", *labels[1:]], **style)
    axes.set(xlabel="next token", ylabel="token")
    axes.xaxis.set_label_position("top")
    figure.colorbar(image, label="probability", shrink=0.7)
    return figure


def _label(token: str) -> str:
    """Shorten a token, and escape the characters that the font would draw as empty boxes."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in visible(token))
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def neighbours(model: TextModel, word: str, *, top: int = 10) -> list[tuple[str, float]]:
    """List the tokens whose embeddings are nearest to that of a word.

    This function runs on the host. `neural.neighbours` is the pure version, for ids.

    Args:
        model: A feed-forward model, with its tokenizer.
        word: A token of the vocabulary, or text that encodes to exactly one token.
        top: The number of tokens to list. The word itself is left out.

    Returns:
        Each token with its cosine similarity to the word, nearest first.
    """
    check_text_model("neighbours", model)
    if (kind := codecs.kind_of(model.model)) != "mlp":
        raise InputError(
            f"This is a model of the kind {kind}, which has no embeddings; give a feed-forward "
            "model, of the kind mlp."
        )
    from jaxlm import neural  # which imports Flax

    ids, cosines = neural.neighbours(model.model, _token_id(word, model.tokenizer), top=top)
    return list(zip(model.tokenizer.tokens(ids), cosines.tolist(), strict=True))


def _token_id(word: str, tokenizer: Tokenizer) -> int:
    tokens = tokenizer.tokens(np.arange(tokenizer.alphabet.size))
    if word in tokens:
        return tokens.index(word)
    ids = tokenizer.encode_prompt(word)
    if len(ids) != 1:
        raise InputError(f"{word!r} is {len(ids)} tokens to this model; give exactly one.")
    if ids[0] == tokenizer.alphabet.unknown:
        raise InputError(f"{word!r} is not in the model's vocabulary; give a token that is.")
    return int(ids[0])


def plot_history(run: "Run") -> "Figure":
    """Draw the training loss, and each epoch's validation loss. This function runs on the host.

    Args:
        run: The result of `neural.train`, or one run of `neural.train_pure`.

    Returns:
        A Matplotlib figure.
    """
    from jaxlm.neural import Run  # which imports Flax

    if not isinstance(run, Run):
        raise InputError(f"`run` is a {type(run).__name__}; give the result of `neural.train`.")
    check_host_call("plot_history", "return the run and plot it afterwards", run)
    if np.ndim(run.train_loss) != 2:
        raise InputError("`run` holds many runs; pick one with jax.tree.map(lambda x: x[0], run).")
    epochs, best = int(run.epochs), int(run.best_epoch)
    losses, valid = np.asarray(run.train_loss)[:epochs].ravel(), np.asarray(run.valid_loss)[:epochs]
    # Each point averages at least `size` steps, because a shorter last group would draw a spike.
    size = -(-len(losses) // _CURVE_POINTS)
    groups = np.split(np.arange(len(losses)), range(size, len(losses) - size + 1, size))
    ends = [(group[-1] + 1) * epochs / len(losses) for group in groups]

    figure = _figure(7, 4)
    axes = figure.subplots()
    axes.plot(ends, [losses[group].mean() for group in groups], linewidth=1, label="training")
    if np.isfinite(valid).any():
        axes.plot(np.arange(1, epochs + 1), valid, "o-", label="validation")
        axes.plot(best, valid[best - 1], "k*", markersize=12, label="saved model")
    axes.set(xlabel="epoch", ylabel="cross-entropy (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def plot_reliability(results: Calibration | Mapping[str, Calibration]) -> "Figure":
    """Draw a reliability diagram above a histogram of confidences. This function runs on the host.

    Args:
        results: The result of `calibration`, or several results by title, to draw side by side.

    Returns:
        A Matplotlib figure.
    """
    if isinstance(results, Calibration):
        results = {"Reliability": results}
    given = results.values() if isinstance(results, Mapping) else ()
    if not given or not all(isinstance(result, Calibration) for result in given):
        raise InputError("Give the result of `calibration`, or a dict of such results by title.")
    figure = _figure(5 * len(results), 6.5)
    grid = figure.subplots(
        2, len(results), sharex=True, sharey="row", squeeze=False, height_ratios=[5, 2]
    )
    for (title, result), (diagram, histogram) in zip(results.items(), grid.T, strict=True):
        filled = result.counts > 0
        bars = {"x": result.edges[:-1][filled], "width": 1 / len(filled), "align": "edge"}
        bars["edgecolor"] = "white" if len(filled) <= 50 else "none"
        accuracies, confidences = result.accuracies[filled], result.confidences[filled]
        # Each bar hides the lower part of the previous one.
        diagram.bar(**bars, height=confidences, color="#f0a0a0", label="confidence above accuracy")
        diagram.bar(**bars, height=accuracies, color="#9ecae1", label="accuracy above confidence")
        diagram.bar(**bars, height=np.minimum(accuracies, confidences), color="C0", label="both")
        diagram.plot([0, 1], [0, 1], "k--", linewidth=1, label="perfect calibration")
        diagram.set(title=f"{title}: ECE {result.ece:.4f}", xlim=(0, 1), ylim=(0, 1))
        diagram.legend(loc="upper left")

        histogram.bar(**bars, height=result.counts[filled] / result.tokens, color="0.7")
        accuracy, confidence = result.accuracy, result.confidence
        histogram.axvline(accuracy, color="C0", label=f"accuracy {accuracy:.3f}")
        histogram.axvline(confidence, color="C3", ls=":", label=f"confidence {confidence:.3f}")
        histogram.set(xlabel="confidence: the probability of the most likely token")
        histogram.legend()
    grid[0, 0].set(ylabel="accuracy of the most likely token")
    grid[1, 0].set(ylabel="fraction of predictions")
    return figure


def save_figure(figure: "Figure", path: str) -> None:
    """Write a figure as a PNG file, atomically."""
    with replacing(path, formats.PLOT) as scratch:
        figure.savefig(scratch, format="png", dpi=150)


def _figure(width: float, height: float, layout: Any = "constrained") -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout=layout)
