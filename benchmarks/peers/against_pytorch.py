"""Train feed-forward models beside PyTorch. Both shuffle, then take steps of plain Adam."""

import gc
import importlib.util
import sys
from dataclasses import replace
from functools import cache

import jax

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.variants import training
from jaxlm import neural
from jaxlm.bench.corpus import SEED
from jaxlm.bench.shapes import Shape
from jaxlm.bench.variants import Absent, Variant
from jaxlm.runtime.threads import cores

# From the same weights, the losses must agree after this many steps on one batch.
_CHECKED_STEPS = 5


def small(bench: Bench) -> None:
    _race(bench, "small")


def large(bench: Bench) -> None:
    """The network that fills the device, which on a CPU is the medium one."""
    _race(bench, [*workloads.networks(bench)][-1])


def _race(bench: Bench, name: str) -> None:
    shape, steps = workloads.networks(bench)[name]
    variants: dict[str, Variant | Absent] = {"jaxlm": _ours(bench, shape, steps)}
    for label, (mode, threads) in _modes(bench, name).items():
        variants[f"PyTorch {label}"] = _theirs(bench, shape, steps, mode, threads)
    exact = bench.device == "cpu" and shape.dtype == "float32"
    tolerance = 1e-4 if exact else 1e-2
    bench.race(f"train the {name} network", variants, tolerance=tolerance, **shape._asdict())
    del variants
    if torch := sys.modules.get("torch"):
        gc.collect()
        torch.cuda.empty_cache()


def _modes(bench: Bench, name: str) -> dict[str, tuple[str, int]]:
    """An outline has the form that suits the network on an accelerator, and on a CPU the fastest
    forms that need no compilation.
    """
    modes = {"eager": ("eager", cores())}
    if name == "small" and not bench.accelerated:
        modes["eager, one thread"] = "eager", 1
    modes["eager, fused Adam"] = "fused", cores()
    modes |= {"compiled": ("compiled", cores()), "as a CUDA graph": ("graph", cores())}
    if not bench.outline:
        return modes
    chosen = ["eager, one thread", "eager, fused Adam"]
    if bench.accelerated:
        chosen = ["as a CUDA graph" if name == "small" else "compiled"]
    return {label: mode for label, mode in modes.items() if label in chosen}


def _ours(bench: Bench, shape: Shape, steps: int) -> Variant:
    def answer(_: object) -> jax.Array:
        stream, recipe = shape.stream(bench.corpus, steps), shape.recipe(_CHECKED_STEPS)
        run = neural.train(shape.model(), stream[: shape.batch], jax.random.key(SEED), recipe)
        return run.train_loss[-1]

    return replace(training(shape, bench.corpus, steps), answer=answer)


def _theirs(bench: Bench, shape: Shape, steps: int, mode: str, threads: int) -> Variant | Absent:
    if not importlib.util.find_spec("torch"):
        return Absent("torch is not installed")
    if mode == "graph" and bench.device != "gpu":
        return Absent("it needs a GPU")
    if mode == "compiled" and bench.scale != "full" and not bench.rehearsal:
        return Absent("only a full run waits for it to compile")
    import torch

    from benchmarks.baselines.pytorch import Trainer, products

    if bench.device == "tpu" or (bench.device == "gpu" and not torch.cuda.is_available()):
        return Absent(f"this PyTorch cannot use the {bench.device.upper()}")

    device = bench.device.replace("gpu", "cuda")

    @cache  # made in the first run, so that its failure is this variant's alone
    def trainer() -> Trainer:
        data = neural.examples(shape.model(), shape.stream(bench.corpus, steps))
        return Trainer(shape, data, device, mode, threads)

    return Variant(
        lambda: trainer().epoch(),
        steps * shape.batch,
        calls=steps,
        answer=lambda _: trainer().loss_at_step(_CHECKED_STEPS),
        details={"threads": threads, "products": products(shape.dtype, device)},
    )
