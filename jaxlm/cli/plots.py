"""Figures that commands draw."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import font_manager
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from jaxlm.cli.output import visible
from jaxlm.storage.atomic import replacing
from jaxlm.text import signatures

if TYPE_CHECKING:
    from jaxlm.neural import Run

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
    with replacing(path, signatures.PLOT) as scratch:
        figure.savefig(scratch, format="png", dpi=150)
