"""`jaxlm demo`."""

import warnings

from jaxlm.cli import options
from jaxlm.cli.output import progress_bar
from jaxlm.cli.startup import start_jax
from jaxlm.errors import MAX_SEED, check_integer


def demo(seed: options.Seed = 0, device: options.Device = "auto") -> None:
    """Train three models on names, and compare them."""
    check_integer("--seed", seed, 0, MAX_SEED)
    device = start_jax(device)
    from jaxlm.applications.demo import demo_names, run_demo

    names = len(demo_names().split())
    print(f"{names:,} first names from the 1990 US Census, by character, on {device}\n")
    with progress_bar() as show, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using the discounts")  # Characters always cause this.
        warnings.filterwarnings("ignore", ".* were truncated")  # The table marks those samples.
        results, looped = run_demo(seed, show)
    print(f"{'model':<19}{'test perplexity':>15}{'scored tokens/s':>17}  sampled names")
    for name, perplexity, batched, samples in results:
        sampled = " ".join(f"{each}..." if each.truncated else each for each in samples)
        print(f"{name:<19}{perplexity:>15.2f}{batched:>17,.0f}  {sampled}")
    print(
        f"\nBatched, the {name} model scores {batched / looped:,.0f} times as fast as a jitted "
        f"per-token loop ({looped:,.0f} tokens/s)."
    )
