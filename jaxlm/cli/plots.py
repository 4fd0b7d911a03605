"""Figures that commands draw."""

import numpy as np
from matplotlib.figure import Figure

from jaxlm.neural import Run
from jaxlm.storage.atomic import replacing

_POINTS = 400


def plot_history(run: Run, path: str) -> None:
    """The training loss, averaged over runs of steps, and the validation loss of each epoch."""
    epochs, best = int(run.epochs), int(run.best_epoch)
    losses, valid = np.asarray(run.train_loss)[:epochs].ravel(), np.asarray(run.valid_loss)[:epochs]
    groups = np.array_split(np.arange(len(losses)), min(len(losses), _POINTS))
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
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=150)
