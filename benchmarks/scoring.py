"""Score a corpus's ids with the 5-gram made from it."""

import math
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np

import jaxlm
from benchmarks import processes
from benchmarks.build import KENLM_MODEL
from benchmarks.results import Measurement, check_same

_WORK, _UNIT = "score ids", "ns/token"


def measure(model: jaxlm.TextModel, corpus: Path, folder: Path, repeats: int) -> list[Measurement]:
    """From ids on the host to scores on the host, compiled. KenLM's time leaves out its loading."""
    stream = model.tokenizer.encode(corpus)
    total = float(jaxlm.score_tokens(model.model, stream).sum(dtype=np.float64))
    ours = Measurement(_WORK, "jaxlm", _UNIT)
    theirs = {n: Measurement(_WORK, f"KenLM, threads: {n}", _UNIT) for n in (1, os.cpu_count())}
    binary, ids = folder / KENLM_MODEL, folder / "ids"
    present = binary.exists() and shutil.which("kenlm_benchmark")
    if present:
        ids.write_bytes(processes.run("kenlm_benchmark", "-v", "-m", binary, stdin=corpus).output)
    for _ in range(repeats):
        start = time.perf_counter()
        jaxlm.score_tokens(model.model, stream)
        ours.samples.append((time.perf_counter() - start) / len(stream) * 1e9)
        for threads, measurement in theirs.items() if present else ():
            seconds, log10 = _query(binary, ids, threads or 1)
            check_same("the corpus's log-likelihood", total, log10 * math.log(10))
            measurement.samples.append(seconds / len(stream) * 1e9)
    return [ours, *theirs.values()]


def _query(binary: Path, ids: Path, threads: int) -> tuple[float, float]:
    done = processes.run("kenlm_benchmark", "-q", "-t", threads, "-m", binary, stdin=ids)
    (seconds,) = re.findall(rb"^Excluding load.*Wall: (\S+)", done.output, re.MULTILINE)
    (log10,) = re.findall(rb"Probability sum: (\S+)", done.errors)
    return float(seconds), float(log10)
