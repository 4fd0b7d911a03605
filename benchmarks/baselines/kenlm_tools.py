"""KenLM's programs, found on `PATH`, and its Python module. Answers are natural logs."""

import importlib.util
import math
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import processes
from benchmarks.machine import KENLM_PROGRAMS
from jaxlm.bench.variants import Absent, Timed, Variant


@dataclass(frozen=True)
class KenLM:
    """KenLM on one text. The files that it makes lie beside the text."""

    text: Path
    tokens: int
    order: int
    # The arguments of `build_binary`. Without any, it makes a probing table.
    structure: str = ""
    # The number of ids in the text, which is only recorded.
    vocabulary: int | None = None

    @property
    def sizes(self) -> dict[str, Any]:
        """The details of a race on this text."""
        return {"tokens": self.tokens, "vocabulary": self.vocabulary, "order": self.order}

    @property
    def binary(self) -> Path:
        return self.text.with_suffix(f".kenlm{self.structure.replace(' ', '')}")

    @property
    def arpa(self) -> Path:
        return self.text.with_suffix(".arpa")

    def building(self, probe: Path) -> Variant | Absent:
        """Time text to the default probing table, and report the log-likelihood of `probe`."""
        details: dict[str, int] = {}

        def answer(_: None) -> float:
            details["file_bytes"] = self.binary.stat().st_size
            return self._query(self._ids(probe), 1).result

        return absence() or Variant(
            self._build, self.tokens, answer=answer, cold=True, details=details
        )

    def estimating(self) -> Variant | Absent:
        """Time text to `lmplz`'s intermediate files, and report the n-grams of orders 2 and up."""

        def run() -> Timed:
            base = self.text.with_name("intermediate")
            done = processes.run(*self._lmplz("--intermediate", base))
            (counts,) = re.findall("Counts (.*)", Path(f"{base}.kenlm_intermediate").read_text())
            _remove(base)
            return Timed([int(n) for n in counts.split()[1:]], done.seconds, done.peak_bytes)

        return absence() or Variant(run, self.tokens, cold=True)

    def printing(self, ngrams: int, answer: Callable[[Path], float]) -> Variant | Absent:
        """`lmplz`'s last step alone, from the line that announces it. It is a step of its own
        only when the finished model is first put in intermediate files.
        """

        def run() -> Timed:
            base, start = self.text.with_name("intermediate"), None
            (printed := self.text.with_name("written-by-lmplz.arpa")).unlink(missing_ok=True)
            command = map(str, self._lmplz("--intermediate", base, "--arpa", printed))
            with subprocess.Popen([*command], stderr=subprocess.PIPE) as lmplz:
                for line in lmplz.stderr or ():
                    start = time.perf_counter() if b"Writing ARPA" in line else start
            if lmplz.returncode or start is None:
                raise RuntimeError(f"lmplz failed with the status {lmplz.returncode}")
            seconds = time.perf_counter() - start
            _remove(base)
            return Timed(printed, seconds)

        return absence() or Variant(run, ngrams, answer=answer, cold=True)

    def reading(self, ngrams: int, probe: Path) -> Variant | Absent:
        """Time `build_binary` on the ARPA file, which is made first if it is missing."""
        if not (absence() or self.arpa.exists()):
            processes.run(*self._lmplz("--arpa", partial := self.text.with_suffix(".partial")))
            partial.replace(self.arpa)

        def run() -> Timed:
            done = self._build_binary()
            return Timed(None, done.seconds, done.peak_bytes)

        return absence() or Variant(
            run, ngrams, answer=lambda _: self._query(self._ids(probe), 1).result, cold=True
        )

    def querying(self, threads: int, cold: bool = False) -> Variant | Absent:
        """Time queries of the text's ids by KenLM's own clock, which leaves out loading.

        Each pass is a new process that reads the whole model, so a first pass warms nothing.
        """
        return absence() or Variant(
            lambda: self._query(self._ids(self.text), threads),
            self.tokens,
            cold=cold,
            details={"threads": threads},
        )

    def querying_text(self, text: Path, tokens: int, threads: int) -> Variant | Absent:
        """Time queries of any text as `querying` does, and record the size of the model's file."""
        return absence() or Variant(
            lambda: self._query(self._ids(text), threads),
            tokens,
            cold=True,
            details={"threads": threads, "file_bytes": self.built().stat().st_size},
        )

    def with_structures(self, *structures: str) -> list["KenLM"]:
        """Return the same model in other data structures, which are built from one ARPA file."""
        models = [replace(self, structure=structure) for structure in structures]
        if not absence():
            try:
                processes.run(*self._lmplz("--arpa", self.arpa))
                for model in models:
                    model._build_binary()
            finally:
                self.arpa.unlink(missing_ok=True)
        return models

    def scoring_lines(self, lines: list[str]) -> Variant | Absent:
        if absent := absence():
            return absent
        if not importlib.util.find_spec("kenlm"):
            return Absent("the kenlm module is not installed")
        import kenlm

        model = cache(lambda: kenlm.Model(str(self.built())))  # in the first run, which is apart
        return Variant(
            lambda: np.fromiter(map(model().score, lines), np.float64, len(lines)) * math.log(10),
            self.tokens,
        )

    def _lmplz(self, *output: object) -> tuple[object, ...]:
        # By default lmplz claims 80% of the memory, and spends seconds on clearing it. 400 bytes a
        # token let it sort in memory.
        megabytes = min(400 * self.tokens + 10**8, psutil.virtual_memory().total * 8 // 10) // 10**6
        options = "-o", self.order, "-S", f"{megabytes}M", "-T", self.text.parent
        return "lmplz", *options, "--discount_fallback", "--text", self.text, *output

    def _build(self) -> Timed:
        try:
            steps = processes.run(*self._lmplz("--arpa", self.arpa)), self._build_binary()
        finally:
            self.arpa.unlink(missing_ok=True)
        return Timed(None, sum(s.seconds for s in steps), max(s.peak_bytes for s in steps))

    def _build_binary(self) -> processes.Finished:
        partial = self.text.with_suffix(".partial")
        done = processes.run("build_binary", *self.structure.split(), self.arpa, partial)
        partial.replace(self.binary)
        return done

    def built(self) -> Path:
        """Return the binary file, which is built first if it is missing."""
        if not self.binary.exists():
            self._build()
        return self.binary

    def _ids(self, text: Path) -> Path:
        if not (ids := text.with_suffix(f"{self.binary.suffix}.ids")).exists():
            done = processes.run("kenlm_benchmark", "-v", "-m", self.built(), stdin=text)
            ids.write_bytes(done.output)
        return ids

    def _query(self, ids: Path, threads: int) -> Timed:
        done = processes.run("kenlm_benchmark", "-q", "-t", threads, "-m", self.binary, stdin=ids)
        (seconds,) = re.findall(rb"^Excluding load.*Wall: (\S+)", done.output, re.MULTILINE)
        (log10,) = re.findall(rb"Probability sum: (\S+)", done.errors)
        return Timed(float(log10) * math.log(10), float(seconds), done.peak_bytes)


def _remove(intermediate: Path) -> None:
    for file in intermediate.parent.glob(f"{intermediate.name}.*"):
        file.unlink()


def absence() -> Absent | None:
    missing = [name for name in KENLM_PROGRAMS if not shutil.which(name)]
    return Absent(f"{', '.join(missing)} not on PATH") if missing else None
