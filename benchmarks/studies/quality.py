"""This study measures how well the models predict test text, beside published results.

The published figures for the Penn Treebank are from Mikolov's thesis (2012, table 4.1). Every
setting that has been run was chosen on validation text, on which the mixtures' weights are also
fitted. Each time is that of the one command that makes the model, with an empty compilation cache.
"""

import bz2
from collections.abc import Callable
from functools import partial

import jaxlm
from benchmarks import typos
from benchmarks.bench import Bench
from benchmarks.scores import Goal, Workshop

OWN_DATA = True

_NETWORKS = {
    "tiny": "--context 2 --embedding 4 --hidden 4 --epochs 1",
    "quick": "--tied --context 3 --embedding 32 --hidden 64 --epochs 2",
    "cpu": "",
    "gpu": "--tied --context 12 --embedding 512 --hidden 2048 --dropout 0.4 --dtype bfloat16 "
    "--batch-size 4096 --epochs 60 --patience 60 --learning-rate 0.003 --weight-decay 0.3 "
    "--negatives 0",
}
# For each recipe: the targets alone, and with the 5-gram and the cache.
_TARGETS = {"cpu": (130, 104), "gpu": (103, 89)}
_FIVE_GRAM = 141.186
_LAST_BYTES = 111_540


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
    bench, row = shop.bench, partial(_perplexity, shop)
    order = bench.pick(2, 3, 5)
    row("5-gram", "5gram", f"train ngram ptb/train.txt --order {order}", Goal(141.2))
    row("5-gram and cache", "cached", "mix 5gram.jaxlm --cache 1000", Goal(125.7, 122))

    def alone_and_mixed(name: str, file: str, command: str, alone: Goal, mixed: Goal) -> None:
        row(name, file, command, alone)
        row(f"{name} and 5-gram", f"{file}-5gram", f"mix {file}.jaxlm 5gram.jaxlm", mixed)

    for name, kind, flags in (
        ("skip-gram", "skipgram", bench.pick("--distances 2", "", "")),
        ("classes", "classes", bench.pick("--classes 4 --order 2", "--classes 30", "")),
        ("log-linear", "loglinear", bench.pick("--epochs 1", "", "")),
    ):
        command = f"train {kind} ptb/train.txt {flags}"
        alone_and_mixed(name, kind, command, Goal(), Goal(target=_FIVE_GRAM))

    own = "gpu" if bench.accelerated else "cpu"
    for recipe, (alone, mixed) in _TARGETS.items():
        name = "feed-forward" if recipe == "cpu" else "large feed-forward"
        flags = _NETWORKS[recipe if bench.scale == "full" else bench.scale]
        command, everything = f"train mlp ptb/train.txt {flags}", f"{name}, 5-gram and cache"
        mixing = "mix mlp.jaxlm 5gram.jaxlm --cache 1000"
        if recipe == own:
            alone_and_mixed(name, "mlp", command, Goal(140.2, alone), Goal(116.7))
            row(everything, "best", mixing, Goal(106.6, mixed))
        elif recipe == "gpu":
            absent = partial(shop.absent, "Penn Treebank", reason="it needs a GPU")
            absent(name, Goal(140.2, alone), _whole(command, "mlp"))
            absent(everything, Goal(106.6, mixed), _whole(mixing, "best"))
    others = " ".join(
        f"{file}.jaxlm" for file in ("mlp", "5gram", "skipgram", "classes", "loglinear")
    )
    row("all five and cache", "all", f"mix {others} --cache 1000", Goal())


def _perplexity(shop: Workshop, name: str, file: str, command: str, goal: Goal) -> None:
    with shop.bench.part(f"Penn Treebank, {name}"):
        made = shop.jaxlm(_whole(command, file))
        test = shop.jaxlm(f"eval {file}.jaxlm ptb/test.txt").record["perplexity"]
        valid = made.record["valid_perplexity"]
        shop.score("Penn Treebank", name, "perplexity", test, goal, made, valid=valid)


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
