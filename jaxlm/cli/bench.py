"""The command that measures throughput."""

import contextlib
import os
import re
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.output import print_lines, progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.errors import InputError
from jaxlm.io.outputs import to_json

_TARGET_HELP = (
    "mlp or ngram, to sweep that family's shapes, or a model file or ARPA file. Without it, loops "
    "race batches for both families."
)
_DEVICE_HELP = "Measure only cpu, gpu, tpu, or one like gpu:1. Default: the CPU and every kind."
_OUT_HELP = "Write the results as JSON and CSV, and a report with its figures."
_CORPUS_HELP = "The text for ngram or MODEL. Default: generated text, or the model's own samples."
_WORK_HELP = "For mlp, score and train; for ngram, build and score. Default: both."
# The flags that each target takes, besides those of the device and the output.
_SWEPT = {
    None: (),
    "mlp": ("vocab", "context", "embedding", "hidden", "dtype", "batch", "work"),
    "ngram": ("order", "tokens", "batch", "work", "corpus"),
    "MODEL": ("batch", "corpus"),
}
# A flag may be repeated, and each of its values may be a list.
Values = list[str] | None


def _list(text: str, *names: str) -> Any:
    return Option(*names, metavar="N[,N...]", help=text)


def bench(
    target: Annotated[str | None, Argument(metavar="[mlp|ngram|MODEL]", help=_TARGET_HELP)] = None,
    batch: Annotated[Values, _list("The tokens in one call. Default: powers of 4.")] = None,
    vocab: Annotated[Values, _list("For mlp, the vocabulary. Default: 10000.")] = None,
    context: Annotated[Values, _list("For mlp, the tokens in a window. Default: 4.")] = None,
    embedding: Annotated[Values, _list("For mlp, the embedding's size. Default: 128.")] = None,
    hidden: Annotated[Values, _list("For mlp, the hidden units. Default: 256.")] = None,
    dtype: Annotated[
        Values, Option(metavar="NAME[,NAME]", help="For mlp, float32 (default) and bfloat16.")
    ] = None,
    order: Annotated[Values, _list("For ngram, the order. Default: 5.")] = None,
    length: Annotated[
        Values, _list("For ngram, the training tokens. Default: --corpus, or 1e6.", "--tokens")
    ] = None,
    work: Annotated[Values, Option(metavar="NAME[,NAME]", help=_WORK_HELP)] = None,
    corpus: Annotated[str | None, Option(metavar="FILE", help=_CORPUS_HELP)] = None,
    device: Annotated[str | None, Option(metavar="NAME", help=_DEVICE_HELP)] = None,
    out: Annotated[str | None, Option(metavar="DIR", help=_OUT_HELP)] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    *,
    reading: options.Reading,
    tokens: options.Tokens,
) -> None:
    """Measure what batching gains here, and which limit binds."""
    sizes = {"batch": batch, "vocab": vocab, "context": context, "embedding": embedding}
    sizes |= {"hidden": hidden, "order": order, "tokens": length}
    given: dict[str, Any] = {k: _numbers(k, text) for k, text in sizes.items() if text}
    names = {"dtype": dtype, "work": work}
    given |= {k: _words(text) for k, text in names.items() if text}
    kind = target if target in (None, "mlp", "ngram") else "MODEL"
    _check_flags(kind, [*given, *(["corpus"] if corpus else [])], reading, tokens)
    if kind == "MODEL" and target != "-" and not os.path.exists(target or ""):
        raise InputError(f"There is no file {target}; give mlp, ngram, or a model's file.")
    if as_json and as_csv:
        raise InputError("--json does not go with --csv; choose one, or get both with --out.")
    start_jax(device or "auto", cache=False)  # The cache would hide the time of compilation.
    from jaxlm.bench import exports, results

    measure: Any
    if target is None:
        measure = jaxlm.bench.overview
    elif target == "mlp":
        measure = jaxlm.bench.sweep_mlp
    elif target == "ngram":
        measure = partial(jaxlm.bench.sweep_ngram, corpus=corpus, **vars(reading))
    else:
        loaded = models.load(target, tokens)
        stream = (
            loaded.tokenizer.encode(jaxlm.read_text(corpus, **vars(reading))) if corpus else None
        )
        measure = partial(jaxlm.bench.sweep_model, loaded.model, stream)
    with progress_bar() as show:
        run = measure(**given, device=device, out=out, progress=show)
    if as_json:
        print_lines([to_json(exports.as_record(run))])
    else:
        print_lines([exports.as_csv(run).rstrip("\n") if as_csv else exports.summary(run)])
    if failed := [m for m in run.results if m.status == results.FAILED]:
        raise InputError(
            f"{len(failed)} of {len(run.results)} rows failed, the first with {failed[0].reason}. "
            "The other rows are valid; try another shape or --device for these."
        )


def _words(texts: list[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


def _numbers(name: str, texts: list[str]) -> list[float]:
    words = _words(texts)
    with contextlib.suppress(ValueError):
        if not any(re.match(r"0\d", word) for word in words):  # 1,024 is not 1 and 24.
            return [*map(float, words)]
    raise InputError(
        f"--{name} is {','.join(texts)!r}; give whole numbers with commas only between them, such "
        "as 16,1024,1e6."
    )


def _check_flags(
    kind: str | None, given: list[str], reading: options.Reading, tokens: options.Tokens
) -> None:
    for name in given:
        if name not in _SWEPT[kind]:
            takers = " or ".join(f"`jaxlm bench {k}`" for k, v in _SWEPT.items() if name in v)
            raise InputError(f"--{name} goes only with {takers}; name that, or leave the flag out.")
    if kind != "MODEL" and (unused := options.flags(tokens)):
        raise InputError(f"{next(iter(unused))} goes only with an ARPA file; leave it out.")
    if "corpus" not in given and (unused := options.flags(reading)):
        raise InputError(f"{next(iter(unused))} describes a text; give --corpus, or leave it out.")
