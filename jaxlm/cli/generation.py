"""`jaxlm sample` and `jaxlm next`."""

from typing import Annotated

from typer import Argument, Option

from jaxlm.cli import models, options
from jaxlm.cli.output import note, print_lines
from jaxlm.cli.startup import start_cluster, start_jax
from jaxlm.io.outputs import visible
from jaxlm.io.rows import to_json


def sample(
    model: options.ModelPath,
    count: Annotated[int, Option(metavar="N", help="How many sentences.")] = 10,
    prompt: Annotated[str, Option(metavar="TEXT", help="How each sentence begins.")] = "",
    seed: options.Seed = 0,
    max_length: Annotated[int, Option(metavar="N", help="The most tokens to draw.")] = 200,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw among the K likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Draw among the likeliest that add up to P.")
    ] = None,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    cluster: options.Cluster,
) -> None:
    """Draw sentences from a model, one a line.

    A tab and the word truncated follow a sentence that reached --max-length before it ended.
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
    print_lines(_printable(s) + ("\ttruncated" if s.truncated else "") for s in sentences)
    note(f"Sampled on {device}.")


def next_tokens(
    model: options.ModelPath,
    text: Annotated[str, Argument(metavar="TEXT", help="The start of a sentence; may be empty.")],
    top: Annotated[int, Option(metavar="K", help="How many tokens to list.")] = 10,
    *,
    tokens: options.Tokens,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """List the likeliest next tokens, with their probabilities."""
    device = start_jax(device)
    ranked = models.load(model, tokens).next(text, top)
    if as_json:
        print(to_json([{"token": token, "probability": p} for token, p in ranked]))
    else:
        print("\n".join(f"{visible(token)}\t{p:.6g}" for token, p in ranked))
    note(f"Predicted on {device}.")


def _printable(sentence: str) -> str:
    """A subword can hold a line break, and bytes need not be UTF-8."""
    line = sentence.replace("\n", "\\n")
    return line.encode(errors="surrogateescape").decode(errors="backslashreplace")
