"""Build, score and sample a modified Kneser-Ney model of words, beside KenLM."""

import importlib.util
import json
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jaxlm
from benchmarks import processes, workloads
from benchmarks.baselines.kenlm_tools import KenLM, absence
from benchmarks.bench import Bench
from benchmarks.variants import counting, sampling, scoring
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.variants import Absent, Timed, Variant
from jaxlm.runtime.threads import cores

# On more tokens than this KenLM takes minutes, so only the first process has it build.
_SLOW_TOKENS = 30_000_000
_PROBE_TOKENS = 20_000
# The size of the other corpus whose build fills the compilation cache, against the small text's.
_SIMILAR_SHARE = 0.7
# The seconds a token that each race is expected to take. They only order a budget's work.
_BUILD, _ESTIMATE = 4e-6, 1.5e-6
_LOAD = """
import sys, time, jax
jax.config.update("jax_default_device", sys.argv[2])
jax.device_put(0).block_until_ready()
start = time.perf_counter()
import jaxlm
score = jaxlm.TextModel.load(sys.argv[1]).score("a line to score").log_prob[0]
print(score, time.perf_counter() - start)
"""


def build(bench: Bench) -> None:
    """Race from text to a saved model, and keep both models for the later races."""
    if _has_time(bench, _BUILD):
        _building(bench, "text to a saved model", _main(bench), workloads.main_corpus(bench))


def build_small(bench: Bench) -> None:
    if bench.scale == "full":  # in a shorter run, the main corpus is small already
        small = bench.sampling_corpus
        similar = kenlm_on(bench, "similar", small.sized(int(_SIMILAR_SHARE * len(small)))).text
        kenlm = kenlm_on(bench, "sampling", small)
        _building(bench, "a small text to a saved model", kenlm, small, similar)


def load(bench: Bench) -> None:
    variant = _loading(bench, _saved(bench, kenlm := _main(bench)))
    bench.race("load and score a line", {"jaxlm": variant}, unit="run", **kenlm.sizes)


def estimate(bench: Bench) -> None:
    if not _has_time(bench, _ESTIMATE):
        return
    corpus, order = workloads.main_corpus(bench), workloads.order(bench)
    variants: dict[str, Variant | Absent] = {"jaxlm": counting(corpus, order)}
    if _has_turn(bench, corpus):
        variants["lmplz, text to intermediate files"] = _main(bench).estimating()
    bench.race("ids to an indexed model", variants, **workloads.sizes(corpus, order))


def score(bench: Bench) -> None:
    """An outline leaves out KenLM's single thread, whose pass is the longest."""
    if not _can_query(bench):
        return
    model = jaxlm.TextModel.load(_saved(bench, kenlm := _main(bench)))
    stream, cold = model.tokenizer.encode(jaxlm.read_text(kenlm.text)), bench.budget is not None
    variants: dict[str, Variant | Absent] = {
        "jaxlm": scoring(model.model, stream, on_device=bench.accelerated)
    }
    if bench.accelerated:
        variants["jaxlm, host to host"] = scoring(model.model, stream)
    if not bench.outline:
        variants["KenLM, one thread"] = kenlm.querying(1, cold)
    variants["KenLM, all threads"] = kenlm.querying(cores(), cold)
    ids = "on the device" if bench.accelerated else "on the host"
    bench.race("score ids", variants, **kenlm.sizes, dtype="float32", ids=ids)


def score_text(bench: Bench) -> None:
    if importlib.util.find_spec("kenlm") and not _can_query(bench):
        return
    model = jaxlm.TextModel.load(_saved(bench, kenlm := _main(bench)))
    lines = (text := jaxlm.read_text(kenlm.text)).lines()
    variants = {
        "jaxlm": Variant(lambda: model.score(text).log_prob, kenlm.tokens),
        "jaxlm, from a list of lines": Variant(lambda: model.score(lines).log_prob, kenlm.tokens),
        "KenLM's Python module": kenlm.scoring_lines(lines),
    }
    bench.race("text to sentence scores", variants, **kenlm.sizes, dtype="float32")


def sample(bench: Bench) -> None:
    """KenLM cannot sample, so the check is that both have the same model."""
    kenlm = kenlm_on(bench, "sampling", bench.sampling_corpus)
    tokenizer, stream = jaxlm.tokenize(kenlm.text)
    model = workloads.count_model(stream, tokenizer.alphabet, kenlm.order)
    ours = replace(
        sampling(model, bench.pick(2, 1000, 10_000)),
        answer=lambda _: jaxlm.evaluate(model, stream).log_likelihood,
    )
    variants = {"jaxlm": ours, "KenLM's queries, one thread": kenlm.querying(1)}
    bench.race("sample", variants, **kenlm.sizes, ngrams=model.sizes.tolist())


def _has_time(bench: Bench, seconds_a_token: float) -> bool:
    return bool(absence()) or bench.has_time(seconds_a_token * workloads.main_tokens(bench))


def _can_query(bench: Bench) -> bool:
    """Whether KenLM's model is there, or there is time to build it. It lasts for one command."""
    return _text(bench, "corpus").with_suffix(".kenlm").exists() or _has_time(bench, _BUILD)


def _has_turn(bench: Bench, corpus: Corpus) -> bool:
    return bench.process == 0 or len(corpus) < _SLOW_TOKENS


def _text(bench: Bench, name: str) -> Path:
    return bench.folder / bench.place / f"{name}.txt"


def kenlm_on(bench: Bench, name: str, corpus: Corpus) -> KenLM:
    """The text is written once for all the processes of a run."""
    if not (text := _text(bench, name)).exists():
        text.parent.mkdir(exist_ok=True)
        corpus.write(text.with_suffix(".unfinished")).replace(text)
    return KenLM(text, len(corpus), workloads.order(bench), vocabulary=corpus.alphabet.size)


def _main(bench: Bench) -> KenLM:
    return kenlm_on(bench, "corpus", workloads.main_corpus(bench))


def _saved(bench: Bench, kenlm: KenLM) -> Path:
    """jaxlm's model of the text, which is built here if the race to build it left none."""
    if not (path := kenlm.text.with_suffix(".jaxlm")).exists():
        command(bench, "train", "ngram", kenlm.text, "--order", kenlm.order, "--out", path)
    return path


def probe_of(kenlm: KenLM, corpus: Corpus) -> Path:
    probe = kenlm.text.with_stem(f"{kenlm.text.stem}-probe")
    corpus.sized(min(len(corpus), _PROBE_TOKENS)).write(probe)
    return probe


def command(bench: Bench, *arguments: object, compiled: Path | None = None) -> processes.Finished:
    """Run jaxlm with the compilation cache in the folder `compiled`.

    By default the cache is empty, except in a run that only checks the suite.
    """
    with tempfile.TemporaryDirectory() as empty:
        shared = os.environ.get("JAX_COMPILATION_CACHE_DIR") or bench.folder / "compiled"
        folder = compiled or (shared if bench.scale == "tiny" else empty)
        program = sys.executable, "-m", "jaxlm", *arguments, "--device", bench.device, "--json"
        return processes.run(*program, JAX_COMPILATION_CACHE_DIR=str(folder))


def _building(
    bench: Bench, work: str, kenlm: KenLM, corpus: Corpus, similar: Path | None = None
) -> None:
    """Race the whole commands, and check that both models give a test text the same score.

    With a `similar` text, jaxlm also runs with the programs that building that text has cached.
    """
    path, probe = kenlm.text.with_suffix(".jaxlm"), probe_of(kenlm, corpus)
    details: dict[str, Any] = {}

    def build(text: Path, compiled: Path | None = None) -> Timed:
        path.unlink(missing_ok=True)
        arguments = "train", "ngram", text, "--order", kenlm.order, "--out", path
        done = command(bench, *arguments, compiled=compiled)
        return Timed(json.loads(done.output), done.seconds, done.peak_bytes)

    def build_after(similar: Path) -> Timed:
        with tempfile.TemporaryDirectory() as compiled:
            build(similar, Path(compiled))
            return build(kenlm.text, Path(compiled))

    def answer(printed: dict[str, Any]) -> float:
        details.update({name: printed[name] for name in ("ngrams", "file_bytes")})
        return json.loads(command(bench, "eval", path, probe).output)["log_likelihood"]

    ours = partial(Variant, items=kenlm.tokens, answer=answer, cold=True, details=details)
    variants: dict[str, Variant | Absent] = {"jaxlm": ours(partial(build, kenlm.text))}
    if similar:
        variants["jaxlm, after a similar text"] = ours(partial(build_after, similar))
    if _has_turn(bench, corpus):
        variants["lmplz + build_binary"] = kenlm.building(probe)
    bench.race(work, variants, **kenlm.sizes)


def _loading(bench: Bench, path: Path) -> Variant:
    """Time importing jaxlm, loading and scoring, with JAX started and its programs cached."""

    cache = path.with_name("cache")

    def load() -> Timed:
        if not cache.exists():
            cache.mkdir()
            load()
        done = processes.run(
            *(sys.executable, "-c", _LOAD, path, bench.device),
            JAX_COMPILATION_CACHE_DIR=str(cache),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        score, seconds = map(float, done.output.split())
        return Timed(score, seconds, done.peak_bytes)

    return Variant(load, 1, cold=True)
