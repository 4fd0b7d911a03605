"""This study measures how well the models predict test text, beside published results.

The published figures for the Penn Treebank are from Mikolov's thesis (2012, table 4.1), except that
78.4 is the large LSTM of Zaremba et al. (2014), which has no cache. Every setting that has been run
was chosen on validation text. The weights of mixtures, gates and topics are also fitted on that
text, so their validation figures are optimistic. Each time is that of the one command that makes
the model, with an empty compilation cache.
"""

import bz2
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jaxlm
from benchmarks import typos
from benchmarks.bench import Bench
from benchmarks.scores import Done, Goal, Workshop
from jaxlm.bench.results import Process

OWN_DATA = True

_NETWORKS = {
    "tiny": "--context 2 --embedding 4 --hidden 4 --epochs 1",
    "quick": "--tied --context 3 --embedding 32 --hidden 64 --epochs 2",
    "cpu": "",
    "gpu": "--tied --context 12 --embedding 512 --hidden 2048 --dropout 0.4 --dtype bfloat16 "
    "--batch-size 4096 --epochs 60 --patience 60 --learning-rate 0.003 --weight-decay 0.3 "
    "--negatives 0",
}
_LARGE_LSTM = 78.4
# For each recipe: the targets alone, with the 5-gram and the cache, and with triggers and a gate.
_TARGETS = {"cpu": (130, 104, 85), "gpu": (103, 89, _LARGE_LSTM)}
_HYBRID = {"5gram", "triggers", "hybrid"}
_LAST_BYTES = 111_540


class _Made(NamedTuple):
    test: float
    seconds: float
    ngrams: int


def run(bench: Bench) -> None:
    shop = Workshop(bench)
    reviews = [f"sst/{name}.tsv" for name in ("train", "valid", "test")]
    parts: dict[str, tuple[Callable[[Workshop], None], list[str]]] = {
        "sentiment": (_sentiment, reviews),
        "correction": (_correction, ["ptb/train.txt", *reviews]),
        "Shakespeare": (_compression, ["shakespeare.txt"]),
        "Penn Treebank": (_treebank, [f"ptb/{name}.txt" for name in ("train", "valid", "test")]),
    }
    for work, (measure, files) in parts.items():
        with bench.part(work):
            if shop.fetch(work, files):
                measure(shop)


def _treebank(shop: Workshop) -> None:
    bench, made = shop.bench, dict[str, _Made]()
    order, low_order = bench.pick(2, 5, 5), bench.pick(1, 3, 3)

    def row(name: str, file: str, command: str, goal: Goal) -> None:
        with bench.part(f"Penn Treebank, {name}"):
            done = shop.jaxlm(_whole(command, file))
            test = shop.jaxlm(f"eval {file}.jaxlm ptb/test.txt").record["perplexity"]
            valid = done.record["valid_perplexity"]
            shop.score("Penn Treebank", name, "perplexity", test, goal, done, valid=valid)
            made[file] = _Made(test, sum(done.costs.samples), sum(done.record.get("ngrams", [])))

    def alone_and_mixed(name: str, file: str, command: str, alone: Goal, mixed: Goal) -> None:
        row(name, file, command, alone)
        row(f"{name} and 5-gram", f"{file}-5gram", f"mix {file}.jaxlm 5gram.jaxlm", mixed)

    def better_than(file: str) -> Goal:
        return Goal(target=math.floor(10 * made[file].test) / 10) if file in made else Goal()

    ngram = "train ngram ptb/train.txt --order"
    row("Katz trigram", "katz3", f"{ngram} {low_order} --smoothing katz", Goal(165.2))
    row("Katz 5-gram", "katz5", f"{ngram} {order} --smoothing katz", Goal(162.3))
    row("5-gram", "5gram", f"{ngram} {order}", Goal(141.2))
    fitting = f"{ngram} {order} --fit-discounts"
    row("5-gram with fitted discounts", "fitted", fitting, better_than("5gram"))
    thresholds = bench.pick("0,1", "0,1,2", "0,1,2")
    row("5-gram pruned by count", "counted", f"{ngram} {order} --prune {thresholds}", Goal())
    if "counted" in made:
        pruning = f"prune 5gram.jaxlm --size {made['counted'].ngrams}"
        row("5-gram pruned by entropy to that size", "pruned", pruning, better_than("counted"))
    mixing = "mix 5gram.jaxlm katz3.jaxlm"
    row("5-gram and Katz trigram", "both", mixing, Goal())
    if "both" in made:
        close = Goal(target=round(1.03 * made["both"].test, 1))
        row("5-gram and Katz trigram, merged", "merged", f"{mixing} --merge", close)
    topics = f"train topics ptb/train.txt {bench.pick('--order 2 --topics 2', '--order 3', '')}"
    row("5-gram with topics", "topics", topics, better_than("5gram"))
    row("5-gram and cache", "cached", "mix 5gram.jaxlm --cache 1000", Goal(125.7, 122))

    triggers, epochs = f"--triggers {bench.pick(4, 50, 200)}", bench.pick("--epochs 1", "", "")
    for name, kind, flags in (
        ("skip-gram", "skipgram", bench.pick("--distances 2", "", "")),
        ("classes", "classes", bench.pick("--classes 4 --order 2", "--classes 30", "")),
        ("log-linear", "loglinear", epochs),
    ):
        command = f"train {kind} ptb/train.txt {flags}"
        alone_and_mixed(name, kind, command, Goal(), better_than("5gram"))
    command = f"index ptb/train.txt {bench.pick('--context 4', '', '')}"
    alone_and_mixed("unbounded n-gram", "suffixes", command, Goal(), better_than("5gram"))
    command = f"train loglinear ptb/train.txt {epochs} {triggers}"
    row("log-linear with triggers", "loglinear-triggers", command, better_than("loglinear"))

    own = "gpu" if bench.accelerated else "cpu"
    for recipe, (alone, mixed, hybrid) in _TARGETS.items():
        name = "feed-forward" if recipe == "cpu" else "large feed-forward"
        flags = _NETWORKS[recipe if bench.scale == "full" else bench.scale]
        command, everything = f"train mlp ptb/train.txt {flags}", f"{name}, 5-gram and cache"
        mixing, triggered = "mix mlp.jaxlm 5gram.jaxlm --cache 1000", f"{name} with triggers"
        gating = "mix triggers.jaxlm 5gram.jaxlm --cache 1000 --gate"
        gated = f"{triggered}, 5-gram and cache, gated"
        if recipe == own:
            alone_and_mixed(name, "mlp", command, Goal(140.2, alone), Goal(116.7))
            row(everything, "fixed", mixing, Goal(106.6, mixed))
            row(f"{everything}, gated", "gated", f"{mixing} --gate", better_than("fixed"))
            row(triggered, "triggers", f"{command} {triggers}", better_than("mlp"))
            row(gated, "hybrid", gating, Goal(_LARGE_LSTM, hybrid))
            if made.keys() >= _HYBRID:
                seconds = sum(made[file].seconds for file in _HYBRID)
                total, limit = Done("", {}, Process([seconds])), Goal(target=30)
                work = "all the commands for that model"
                shop.score("Penn Treebank", work, "minutes", seconds / 60, limit, total)
        elif recipe == "gpu":
            absent = partial(shop.absent, "Penn Treebank", reason="it needs a GPU")
            absent(name, Goal(140.2, alone), _whole(command, "mlp"))
            absent(everything, Goal(106.6, mixed), _whole(mixing, "fixed"))
            absent(triggered, Goal(), _whole(f"{command} {triggers}", "triggers"))
            absent(gated, Goal(_LARGE_LSTM, hybrid), _whole(gating, "hybrid"))


def _whole(command: str, file: str) -> str:
    return " ".join(f"{command} --valid ptb/valid.txt --out {file}.jaxlm".split())


def _sentiment(shop: Workshop) -> None:
    made = shop.jaxlm("train classifier sst/train.tsv --out sentiment.jaxlm")
    valid, test = (
        100 * shop.jaxlm(f"classify sentiment.jaxlm sst/{name}.tsv --summary").record["accuracy"]
        for name in ("valid", "test")
    )
    goal = Goal(66.7, 66, at_least=True)
    shop.score("sentiment", "three classes", "percent right", test, goal, made, valid=valid)


def _correction(shop: Workshop) -> None:
    """A trigram of 1.05 M words of news and film reviews corrects other reviews.

    Their punctuation and contractions are rejoined, as people type them.
    """
    train, valid, test = (
        typos.sentences(shop.folder / f"sst/{name}.tsv") for name in ("train", "valid", "test")
    )
    (shop.folder / "reviews.txt").write_text("\n".join([*train, ""]), encoding="utf-8")
    command = "train ngram ptb/train.txt reviews.txt --order 3 --lowercase --out prose.jaxlm"
    made, model = shop.jaxlm(command), jaxlm.TextModel.load(shop.folder / "prose.jaxlm")
    for name, rate, goal in (
        ("clean words changed", typos.changed, Goal(target=0.5)),
        ("one-edit typos fixed", typos.fixed, Goal(target=60, at_least=True)),
    ):
        tuned, tested = (100 * rate(model, typos.as_typed(lines)) for lines in (valid, test))
        shop.score("correction", name, "percent", tested, goal, made, valid=tuned)


def _compression(shop: Workshop) -> None:
    whole = (shop.folder / "shakespeare.txt").read_bytes()
    cut = len(whole) - min(_LAST_BYTES, len(whole) // 10 + 1)
    rest, last = whole[:cut], whole[cut:]
    (shop.folder / "rest.txt").write_bytes(rest)
    (shop.folder / "last.txt").write_bytes(last)
    order = shop.bench.pick(2, 3, 7)
    trained = shop.jaxlm(f"train ngram rest.txt --unit byte --order {order} --out bytes.jaxlm")
    entropy = shop.jaxlm("eval bytes.jaxlm last.txt").record["bits_per_byte"]
    packed = shop.jaxlm("compress bytes.jaxlm last.txt --out last.packed")
    shop.jaxlm("decompress bytes.jaxlm last.packed --out restored.txt")
    if (shop.folder / "restored.txt").read_bytes() != last:
        raise AssertionError("the restored file differs")

    bits = 8 * (shop.folder / "last.packed").stat().st_size / len(last)
    bzip2 = 8 * (len(bz2.compress(whole)) - len(bz2.compress(rest))) / len(last)
    score = partial(shop.score, "Shakespeare")
    score("order-7 byte model", "bits a byte", entropy, Goal(), trained)
    score("compressed file", "bits a byte", bits, Goal(bzip2, 2.24), packed)
    score("file over cross-entropy", "percent", 100 * (bits / entropy - 1), Goal(target=1), packed)
