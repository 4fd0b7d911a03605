"""`jaxlm sample` and `jaxlm next`."""

from typing import Annotated

from typer import Argument, Option

from jaxlm.cli import models, options
from jaxlm.cli.output import note, print_lines, printable
from jaxlm.cli.startup import start_cluster, start_jax
from jaxlm.io.outputs import to_json, visible


def sample(
    model: options.ModelPath,
    count: Annotated[int, Option(metavar="N", help="The number of sentences.")] = 10,
    prompt: Annotated[str, Option(metavar="TEXT", help="The start of every sentence.")] = "",
    seed: options.Seed = 0,
    max_length: Annotated[int, Option(metavar="N", help="The token limit per sentence.")] = 200,
    temperature: Annotated[
        float, Option(metavar="X", help="Lower is more conservative; 0 takes the likeliest token.")
    ] = 1.0,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Draw only among the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(metavar="P", help="Draw only among the likeliest tokens that add up to P."),
    ] = None,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
    as_json: options.Json = False,
) -> None:
    """Sample sentences from a model, one per line.

    A sentence that reached --max-length before it ended is followed by a tab and "truncated". A
    line break inside a sample is printed as \\n; --json prints the exact text.
    """
    device, mesh = start_cluster(device, cluster)
    sentences = models.load(model, tokens, mesh=mesh).sample(
        count,
        prompt=prompt,
        seed=seed,
        max_length=max_length,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        mesh=mesh,
    )
    if as_json:
        print_lines(to_json({"text": s, "truncated": s.truncated}) for s in sentences)
    else:
        print_lines(printable(s) + ("\ttruncated" if s.truncated else "") for s in sentences)
    note(f"Sampled on {device}.")


def next_tokens(
    model: options.ModelPath,
    text: Annotated[str, Argument(metavar="TEXT", help="The start of a sentence; may be empty.")],
    top: Annotated[int, Option(metavar="K", help="The number of tokens to list.")] = 10,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """List the likeliest next tokens and their probabilities."""
    device = start_jax(device)
    ranked = models.load(model, tokens).next(text, top)
    if as_json:
        print(to_json([{"token": token, "probability": p} for token, p in ranked]))
    else:
        print("\n".join(f"{visible(token)}\t{p:.6g}" for token, p in ranked))
    note(f"Predicted on {device}.")
