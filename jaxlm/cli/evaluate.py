"""`jaxlm eval`."""

from typing import Annotated

from typer import Argument

import jaxlm
from jaxlm.cli import models, options, spelling
from jaxlm.cli.checks import check_flags
from jaxlm.cli.corpus import input_paths
from jaxlm.cli.output import print_record
from jaxlm.cli.runtime import check_shared, start_cluster

_MEASURES = (
    "log_likelihood",
    "tokens",
    "oov",
    "perplexity",
    "perplexity_excluding_oov",
    "bits_per_token",
    "bits_per_byte",
)


def evaluate(
    model: options.ModelPath,
    files: Annotated[list[str], Argument(metavar="FILE...", help="As for training; - is stdin.")],
    *,
    unknown_words: spelling.Spelling,
    reading: options.Reading,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Measure a model's perplexity on text."""
    unknown_words.check()
    check_flags(tokens, reading)
    device, mesh = start_cluster(device, cluster)
    check_shared(*files)
    from jaxlm.text.reading import documents

    text_model = models.load(model, tokens, mesh=mesh)
    text = jaxlm.read_text(*input_paths(files), **vars(reading))
    models.check_numbering(model, tokens, text_model.tokenizer, documents(text))
    result = (unknown_words.open(text_model, model) or text_model).evaluate(text, mesh=mesh)
    print_record({name: getattr(result, name) for name in _MEASURES} | {"device": device}, as_json)
