"""`jaxlm info`."""

from jaxlm.cli import models, options
from jaxlm.cli.output import print_record
from jaxlm.cli.runtime import start_jax


def info(
    model: options.ModelPath, *, tokens: options.Tokens, as_json: options.Json = False
) -> None:
    """Check a model, and say what it holds."""
    start_jax("cpu")
    print_record(models.describe(models.load(model, tokens), model), as_json)
