"""`jaxlm profile`."""

from typing import Annotated

from typer import Option

from jaxlm.cli import models, options
from jaxlm.cli.checks import check_flags
from jaxlm.cli.output import print_record
from jaxlm.cli.runtime import start_jax
from jaxlm.errors import check_integer
from jaxlm.limits import MAX_SEED


def profile(
    model: options.ModelPath,
    count: Annotated[
        int, Option(metavar="N", help="How many sentences are drawn at once, for throughput.")
    ] = 256,
    max_length: Annotated[int, Option(metavar="N", help="The most tokens to draw.")] = 200,
    seed: options.Seed = 0,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure a model's size, memory, latency and throughput."""
    check_integer("--count", count, 1)
    check_integer("--max-length", max_length, 1)
    check_integer("--seed", seed, 0, MAX_SEED)
    check_flags(tokens)
    device = start_jax(device)
    from jaxlm.inference import profiling
    from jaxlm.storage.kinds import summarize

    loaded = models.load(model, tokens).model
    summary = summarize(loaded)
    record = {"file": model, **{name: summary[name] for name in ("kind", "parameters")}}
    costs = profiling.profile(loaded, count, max_length, seed)
    print_record(record | costs | {"device": device}, as_json)
