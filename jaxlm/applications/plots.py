"""Figures of training history, bigram tables and calibration."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from matplotlib import font_manager
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from jaxlm.inference.calibration import Calibration
from jaxlm.inference.decoding import score_next
from jaxlm.inference.sampling import sample_quietly
from jaxlm.io import formats
from jaxlm.io.outputs import replacing, visible
from jaxlm.model import Model, signature
from jaxlm.streams import PAD

if TYPE_CHECKING:
    from jaxlm.neural import Run

# Figures that commands draw.

_POINTS = 400
_LABEL_LENGTH = 20


def plot_history(run: "Run", path: str) -> None:
    """The training loss, averaged over runs of steps, and the validation loss of each epoch."""
    epochs, best = int(run.epochs), int(run.best_epoch)
    losses, valid = np.asarray(run.train_loss)[:epochs].ravel(), np.asarray(run.valid_loss)[:epochs]
    size = -(-len(losses) // _POINTS)  # one for all, or the noise would seem to change
    groups = np.split(np.arange(len(losses)), range(size, len(losses), size))
    ends = [(group[-1] + 1) * epochs / len(losses) for group in groups]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(ends, [losses[group].mean() for group in groups], linewidth=1, label="training")
    if np.isfinite(valid).any():
        axes.plot(np.arange(1, epochs + 1), valid, "o-", label="validation")
        axes.plot(best, valid[best - 1], "k*", markersize=12, label="saved model")
    axes.set(xlabel="epoch", ylabel="cross-entropy (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, path)


def plot_bigrams(tokens: list[str], table: np.ndarray, path: str) -> None:
    """A heat map. The first token is the boundary, which as a context starts a sentence."""
    labels, places = [*map(_label, tokens)], range(len(tokens))
    side = max(0.16 * len(tokens), 4) + 0.07 * max(map(len, labels))
    figure = Figure(figsize=(side + 2, side + 1), layout="compressed")
    axes = figure.subplots()
    # On a linear scale, a few large probabilities would hide all the others.
    image = axes.imshow(table, cmap="Blues", norm=PowerNorm(0.5, 0, table.max() or 1))
    style: dict[str, Any] = {"fontsize": 8, "parse_math": False}
    axes.xaxis.tick_top()
    axes.set_xticks(places, labels, **style)
    for label in axes.get_xticklabels():
        label.set_rotation(90 if len(label.get_text()) > 1 else 0)
    axes.set_yticks(places, ["<s>", *labels[1:]], **style)
    axes.set(xlabel="next token", ylabel="token")
    axes.xaxis.set_label_position("top")
    figure.colorbar(image, label="probability", shrink=0.7)
    _save(figure, path)


def _label(token: str) -> str:
    """Escapes stand for what the font lacks, which would all be the same empty box."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in visible(token))
    return text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"


def _save(figure: Figure, path: str) -> None:
    with replacing(path, formats.PLOT) as scratch:
        figure.savefig(scratch, format="png", dpi=150)


# The figure that `jaxlm calibrate` draws.


def plot_reliability(results: Mapping[str, Calibration], path: str) -> None:
    """For each titled result, a reliability diagram above a histogram of the confidences."""
    figure = Figure(figsize=(5 * len(results), 6.5), layout="constrained")
    grid = figure.subplots(
        2, len(results), sharex=True, sharey="row", squeeze=False, height_ratios=[5, 2]
    )
    for (title, result), (diagram, histogram) in zip(results.items(), grid.T, strict=True):
        filled = result.counts > 0
        bars = {"x": result.edges[:-1][filled], "width": 1 / len(filled), "align": "edge"}
        bars["edgecolor"] = "white" if len(filled) <= 50 else "none"
        accuracies, confidences = result.accuracies[filled], result.confidences[filled]
        # Each bar hides the lower part of the one before.
        diagram.bar(**bars, height=confidences, color="#f0a0a0", label="confidence above accuracy")
        diagram.bar(**bars, height=accuracies, color="#9ecae1", label="accuracy above confidence")
        diagram.bar(**bars, height=np.minimum(accuracies, confidences), color="C0", label="both")
        diagram.plot([0, 1], [0, 1], "k--", linewidth=1, label="perfect calibration")
        diagram.set(title=f"{title}: ECE {result.ece:.4f}", xlim=(0, 1), ylim=(0, 1))
        diagram.legend(loc="upper left")

        shares = result.counts[filled] / result.tokens
        histogram.bar(**bars, height=shares, color="0.7")
        accuracy, confidence = result.accuracy, result.confidence
        histogram.axvline(accuracy, color="C0", label=f"accuracy {accuracy:.3f}")
        histogram.axvline(confidence, color="C3", ls=":", label=f"confidence {confidence:.3f}")
        histogram.set(xlabel="confidence: the probability of the likeliest token")
        histogram.legend()
    grid[0, 0].set(ylabel="accuracy: how often the likeliest token came")
    grid[1, 0].set(ylabel="share of predictions")
    with replacing(path, formats.PLOT) as scratch:
        figure.savefig(scratch, format="png", dpi=150)


# Any model seen as a table of bigrams.

_SENTENCES, _LENGTH = 1024, 100
# The most contexts that are averaged for one row.
_CONTEXTS = 128


def bigram_table(
    model: Model, key: PRNGKeyArray, top: int
) -> tuple[Int[np.ndarray, " tokens"], Float[np.ndarray, "tokens tokens"]]:
    """The boundary and the commonest tokens in the model's own sentences, `top` in all, and the
    probability of each (a column) after each (a row).

    A row is the mean distribution after the places where its token was drawn, so a bigram model's
    is exact. The boundary, and a token that was never drawn, are read at a sentence's start.
    """
    size, boundary = model.alphabet.size, model.alphabet.boundary
    sentences = np.asarray(sample_quietly(model, key, _SENTENCES, max_length=_LENGTH))
    counts = np.bincount(sentences[sentences != PAD], minlength=size)
    counts[boundary] = sentences.size + 1
    ids = np.argsort(-counts, kind="stable")[:top]

    def row(token: int) -> np.ndarray:
        lines, places = np.nonzero(sentences == token)
        if token == boundary or not len(lines):
            hypotheses, lengths = np.full_like(sentences[:1], token), np.ones(1, np.int32)
        else:
            hypotheses, lengths = sentences[lines[:_CONTEXTS]], places[:_CONTEXTS] + 1
        again = np.arange(_CONTEXTS) % len(lengths)  # one shape for every row
        found = _after(model, hypotheses[again], lengths[again], ids, signature(model))
        return np.asarray(found)[: len(lengths)].mean(axis=0, dtype=np.float64)

    return ids, np.stack([*map(row, ids.tolist())])


@jax.jit(static_argnums=4)
def _after(model: Model, hypotheses: Array, lengths: Array, ids: Array, _: int) -> Array:
    return jnp.exp(score_next(model, hypotheses, lengths)[:, ids])
