"""`jaxlm count`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxlm.cli import count_files, counting, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.output import print_record, progress_bar
from jaxlm.cli.runtime import start_cluster
from jaxlm.errors import InputError, check_integer
from jaxlm.limits import MAX_ORDER
from jaxlm.storage.atomic import guard
from jaxlm.storage.names import is_arpa_name
from jaxlm.text import signatures

if TYPE_CHECKING:
    import jaxlm.storage.count_file


def count(
    corpus: counting.Corpus,
    out: Annotated[str, Option(metavar="COUNTS", help="The count file to write.")],
    order: counting.Order = 5,
    memory: counting.Memory = None,
    *,
    tokens: options.Tokens,
    reading: options.Reading,
    cluster: options.Cluster,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count n-grams and save them, for `train ngram` to add up later."""
    check_integer("--order", order, 1, MAX_ORDER)
    check_flags(tokens, reading)
    budget = counting.budget(memory)
    device, mesh = start_cluster(device, cluster)
    from jaxlm import hosts
    from jaxlm.ngram.tallies import TALLY_BYTES
    from jaxlm.storage import count_file

    if hosts.is_first():
        out = _check_output(out, input_paths(corpus))
    paths = count_files.listed(corpus)
    tokens = count_files.inherited(tokens, paths, order)
    with progress_bar() as show:
        counter = counting.Counter(order, budget, mesh, TALLY_BYTES, show)
        if (counted := counter.join(paths, reading, tokens, out)) is None:
            return
        record = summarize(counted)
        show("saving", 0, 1)
        count_file.save(out, counted)
    print_record(of_file(out) | record | {"device": device}, as_json)


def of_file(path: str) -> dict[str, Any]:
    return {"file": path, "file_bytes": os.path.getsize(path)}


def summarize(counted: "jaxlm.storage.count_file.Counted") -> dict[str, Any]:
    from jaxlm.storage import tokenizers

    tokenizer, tally = counted
    return tokenizers.summarize(tokenizer) | {
        "vocabulary": tokenizer.alphabet.size,
        "kind": "counts",
        "order": len(tally.sizes),
        "ngrams": tally.sizes,
        "training_tokens": int(tally.unigrams.sum()),
    }


def _check_output(out: str, inputs: list[str]) -> str:
    """Counts may be all that is left of a corpus, and `--out *.counts` is an easy slip."""
    if is_arpa_name(out) or out.endswith(".jaxlm"):
        raise InputError(f"{out} is the name of a model; use one such as corpus.counts.")
    return guard(out, signatures.COUNTS, inputs, replace_existing=False)
