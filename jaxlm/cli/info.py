"""`jaxlm info`."""

from jaxlm.cli import count, models, options
from jaxlm.cli.count_files import is_count_file
from jaxlm.cli.output import print_record
from jaxlm.cli.runtime import start_jax


def info(
    model: options.ModelPath, *, tokens: options.Tokens, as_json: options.Json = False
) -> None:
    """Check a model or a count file, and say what it holds."""
    start_jax("cpu")
    from jaxlm.storage import count_file

    if is_count_file(model):
        print_record(count.of_file(model) | count.summarize(count_file.load(model)), as_json)
    else:
        print_record(models.describe(models.load(model, tokens), model), as_json)
