"""Text to a saved 5-gram, and that file to a first score. Each sample is a new process."""

import shutil
import sys
from pathlib import Path

from benchmarks import processes
from benchmarks.results import Measurement

MODEL = "model.jaxlm"
KENLM_MODEL = "model.kenlm"

# By default lmplz claims 80% of the memory, and spends seconds on clearing it.
_SORT_MEMORY = "4G"

_LOAD = """
import sys, time, jax
jax.config.update("jax_default_device", jax.devices(sys.argv[2])[0])
jax.device_put(0).block_until_ready()
start = time.perf_counter()
import jaxlm
jaxlm.TextModel.load(sys.argv[1]).score("a line to score")
print(time.perf_counter() - start)
"""


def measure(corpus: Path, folder: Path, device: str, repeats: int) -> list[Measurement]:
    """Whole processes, taking turns. jaxlm starts each time from an empty compilation cache."""
    ours = Measurement("build", "jaxlm", "s")
    theirs = Measurement("build", "lmplz + build_binary", "s")
    model, arpa, binary = folder / MODEL, folder / "model.arpa", folder / KENLM_MODEL
    for n in range(repeats):
        command = sys.executable, "-m", "jaxlm", "train", "ngram", corpus, "--out", model
        cache = str(folder / f"cache-{n}")
        _add(
            ours,
            model,
            processes.run(*command, "--device", device, JAX_COMPILATION_CACHE_DIR=cache),
        )
        if shutil.which("lmplz") and shutil.which("build_binary"):
            options = "-o", 5, "--discount_fallback", "-T", folder, "--text", corpus, "--arpa", arpa
            steps = (
                processes.run("lmplz", "-S", _SORT_MEMORY, *options),
                processes.run("build_binary", arpa, binary),
            )
            _add(theirs, binary, *steps)
            arpa.unlink()
    return [ours, theirs]


def measure_loading(folder: Path, device: str, repeats: int) -> list[Measurement]:
    """With JAX started: import jaxlm, load and score a line. A first process fills the cache."""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache-load"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = sys.executable, "-c", _LOAD, folder / MODEL, device
    seconds = [
        float(processes.run(*command, stdin=None, **cache).output) for _ in range(1 + repeats)
    ]
    return [Measurement("load and score a line", "jaxlm", "s", seconds[1:])]


def _add(measurement: Measurement, model: Path, *steps: processes.Finished) -> None:
    measurement.samples.append(sum(step.seconds for step in steps))
    measurement.peak_bytes = max(measurement.peak_bytes or 0, *(step.peak_bytes for step in steps))
    measurement.file_bytes = model.stat().st_size
