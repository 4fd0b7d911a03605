"""The figure that `jaxlm calibrate` draws."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from jaxlm.inference.calibration import Calibration
from jaxlm.storage.atomic import replacing
from jaxlm.text import signatures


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
    with replacing(path, signatures.PLOT) as scratch:
        figure.savefig(scratch, format="png", dpi=150)
