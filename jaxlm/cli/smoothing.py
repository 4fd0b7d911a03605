"""The smoother that a command's flags name."""

from dataclasses import fields
from typing import Annotated

from typer import Option

import jaxlm
from jaxlm.errors import InputError, check_choice

# The keys of `ngram.smoothers.SMOOTHERS`, which cannot be imported without JAX.
SMOOTHINGS = (
    "mle", "add-k", "interpolated", "dirichlet", "witten-bell", "absolute", "kneser-ney",
    "modified-kneser-ney",
)  # fmt: skip
_SMOOTHING_HELP = f"{', '.join(SMOOTHINGS[:-1])} or {SMOOTHINGS[-1]}."
_PARAMETER_HELP = "The smoother's k, weight, alpha or discount: one number, or one for each order."

Smoothing = Annotated[str, Option(metavar="NAME", help=_SMOOTHING_HELP)]
Parameter = Annotated[str | None, Option(metavar="X[,X...]", help=_PARAMETER_HELP)]


def smoother(name: str, parameter: str | None, order: int) -> "jaxlm.ngram.Smoother":
    from jaxlm.ngram.estimation import per_order
    from jaxlm.ngram.fitting import is_fittable
    from jaxlm.ngram.smoothers import SMOOTHERS

    check_choice("--smoothing", name, SMOOTHERS)
    default = SMOOTHERS[name]()
    if parameter is None:
        return default
    if not is_fittable(default):
        raise InputError(f"{name} takes no --parameter; leave it out, or change --smoothing.")
    try:
        values = [float(value) for value in parameter.split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, order):
        raise InputError(f"--parameter is {parameter!r}; give one number, or {order} with commas.")
    setting = {fields(default)[0].name: values * (order // len(values))}
    return per_order(SMOOTHERS[name](**setting), order)
