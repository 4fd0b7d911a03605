"""`jaxlm index`, `find` and `overlap`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import jaxlm
from jaxlm.cli import models, options
from jaxlm.cli.output import format_value, note, print_lines, print_record, printable, progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.errors import check_integer
from jaxlm.io.outputs import to_json

IndexPath = Annotated[str, Argument(metavar="INDEX", help="A file that `jaxlm index` wrote.")]


def index(
    corpus: options.Corpus,
    out: Annotated[str, Option(metavar="INDEX", help="The index file to write.")],
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Held-out text to fit the model's weights on.")
    ] = None,
    context: Annotated[
        int, Option(metavar="N", help="The model's longest context. It does not limit searches.")
    ] = 256,
    *,
    tokens: options.Tokens,
    vocabulary: options.Vocabulary,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Index the n-grams of every length, in a suffix array.

    The index is also a model. Its file holds the whole corpus, which anyone can read back from it.
    """
    inputs = options.input_paths(corpus, valid, vocabulary.vocab)
    out = models.check_output(out, inputs, tokens, arpa=False)
    device = start_jax(device)
    from jaxlm.pipeline import folder_of

    settings = options.library_options(tokens, vocabulary, reading)
    settings |= {"valid": valid, "context": context, "temp_dir": folder_of(out)}
    with progress_bar() as show:
        text_model = jaxlm.build_index(corpus, report=show, **settings)
        text_model.save(out)
    print_record(models.describe(text_model, out) | {"device": device}, as_json)


def find(
    path: IndexPath,
    phrases: Annotated[list[str], Argument(metavar="PHRASE", help="A phrase, in quotes.")],
    show: Annotated[
        int, Option(metavar="N", help="Add the first N occurrences, with their surroundings.")
    ] = 0,
    *,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Count and show phrases in an indexed corpus.

    The columns are the count and the phrase. A phrase with an unknown word has the count 0, and the
    empty phrase occurs before every token. Put -- before a phrase that starts with a dash.
    """
    check_integer("--show", show, 0)
    device = start_jax(device)
    results = jaxlm.find(models.load(path, options.Tokens()), phrases, show=show)
    for found in results:
        if as_json:
            row = asdict(found)
            if not show:
                del row["occurrences"]
            print_lines([to_json(row)])
        else:
            shown = (f"\t{each.position}\t{printable(each.text)}" for each in found.occurrences)
            print_lines([f"{found.count}\t{printable(found.phrase)}", *shown])
    unknown = sum(found.oov > 0 for found in results)
    remark = f" Phrases with an unknown token, which matches nothing: {unknown:,}."
    note(f"Searched on {device}.{remark if unknown else ''}")


def overlap(
    path: IndexPath,
    file: Annotated[str, Argument(metavar="FILE", help=options.TEXT_HELP)] = "-",
    length: Annotated[
        int, Option(metavar="N", help="The fewest tokens of a match that counts as coverage.")
    ] = 8,
    *,
    reading: options.Reading,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure how much of a text is in an indexed corpus.

    Each line or record gets a row. The columns are longest_match (in tokens), coverage (the share
    of the tokens that lie in matches of at least --length tokens), tokens, line and file.
    """
    check_integer("--length", length, 1)
    device = start_jax(device)
    indexed = models.load(path, options.Tokens())
    total = covered = 0
    for batch in jaxlm.overlap(indexed, file, length=length, **vars(reading)):
        print_lines(map(to_json if as_json else _tabulate, batch.to_dicts()))
        total, covered = total + batch.tokens.sum(), covered + batch.coverage @ batch.tokens
    share = covered / max(total, 1)
    summary = f"Matched on {device}. The coverage of all {total:,} tokens is {share:.1%}."
    note(summary if as_json else f"{summary} Columns: longest_match, coverage, tokens, line, file.")


def _tabulate(row: dict[str, Any]) -> str:
    return "\t".join(map(format_value, row.values()))
