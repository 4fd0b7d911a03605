"""Count the arithmetic and the memory traffic of a function, from its jaxpr.

XLA's own `cost_analysis` counts the body of a scan once, charges a gather for its whole table, and
differs between devices.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxlm.bench.results import Cost
from jaxlm.errors import InputError

# These take one operation for each element of their result, and for each one of their input.
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "sin", "cos"),
}
_REDUCTIONS = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum", "cumlogsumexp"}
# These read only as much of their first input as is read of their result.
_VIEWS = {"reshape", "squeeze", "transpose", "convert_element_type", "bitcast_convert_type"}
_LOOKUPS = {"gather", "dynamic_slice", "slice"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_UNCOUNTED = {
    *("pallas_call", "ffi_call", "pure_callback", "ragged_dot_general", "scaled_dot", "fft"),
    *("lu", "qr", "svd", "eigh", "cholesky", "triangular_solve", "custom_linear_solve"),
}
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


def cost(function: Callable[..., Any], *inputs: Any) -> Cost:
    """Count the least work of `function(*inputs)`. This function runs on the host.

    A matrix product of `m` by `k` and `k` by `n` is `2 * m * k * n` operations, and any other
    floating-point operation is one for each element. The bytes are those of every input and result,
    once, except that a table counts only for the entries that are gathered from it. A `scan` counts
    every iteration, a `while_loop` only one, and a `cond` its cheapest branch.

    Args:
        function: A function that `jax.jit` can trace.
        *inputs: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.

    Returns:
        The cost of one call.

    Examples:
        >>> jaxlm.bench.cost(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 4)))
        Cost(flops=48, bytes=104, product_flops=48, dtype='float32', lookups=0)
    """
    try:
        traced = jax.make_jaxpr(function)(*inputs)
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"JAX cannot trace the function ({type(error).__name__}); count its work by hand, and "
            "give that as Cost(flops, bytes)."
        ) from error
    tally, results = _Tally(), [_bytes(var) for var in traced.jaxpr.outvars]
    reads = _visit(traced, results, 1, tally)
    if tally.uncounted:
        warnings.warn(
            f"The arithmetic of {', '.join(sorted(tally.uncounted))} is not counted; count it by "
            "hand, and give Cost(flops, bytes).",
            stacklevel=2,
        )
    moved = sum(map(min, reads, map(_bytes, traced.jaxpr.invars))) + tally.constants + sum(results)
    dtype = max(tally.products or tally.flops, key=tally.flops.__getitem__, default="float32")
    return Cost(tally.flops.total(), round(moved), tally.products.total(), dtype, tally.lookups)


@dataclass
class _Tally:
    """The operations by dtype, the lookups, and the bytes read of arrays that were closed over."""

    flops: Counter[str] = field(default_factory=Counter)
    products: Counter[str] = field(default_factory=Counter)
    uncounted: set[str] = field(default_factory=set)
    lookups: int = 0
    constants: float = 0


def _visit(closed: Any, wanted: Sequence[float], times: int, tally: _Tally) -> list[float]:
    """Add `times` runs of a jaxpr to the tally, and return the bytes that one reads of each input.

    `wanted` has the bytes that are read of each result. Going backwards skips the dead code.
    """
    jaxpr, read = getattr(closed, "jaxpr", closed), dict[Any, float]()

    def note(variables: Sequence[Any], amounts: Sequence[float]) -> None:
        for var, amount in zip(variables, amounts, strict=True):
            if not isinstance(var, Literal):
                read[var] = read.get(var, 0) + amount

    note(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        if any(used := [min(read.get(var, 0), _bytes(var)) for var in equation.outvars]):
            note(equation.invars, _visit_equation(equation, used, times, tally))
    tally.constants += sum(min(times * read.get(var, 0), _bytes(var)) for var in jaxpr.constvars)
    return [read.get(var, 0) for var in jaxpr.invars]


def _visit_equation(equation: Any, used: list[float], times: int, tally: _Tally) -> list[float]:
    name, params = equation.primitive.name, equation.params
    whole, results = ([*map(_bytes, side)] for side in (equation.invars, equation.outvars))
    if name in _CALLS:
        return _visit(params.get("jaxpr") or params["call_jaxpr"], used, times, tally)
    if name == "shard_map":
        shards = params["mesh"].size
        return [shards * size for size in _visit_body(params["jaxpr"], times * shards, tally)]
    if name == "scan":
        length = params["length"]
        return [length * size for size in _visit_body(params["jaxpr"], times * length, tally)]
    if name == "while":
        return [0] * params["cond_nconsts"] + _visit_body(params["body_jaxpr"], times, tally)
    if name == "cond":
        branch = min(params["branches"], key=_flops_of)
        return [whole[0], *_visit(branch, used, times, tally)]
    if name in _VIEWS:
        return [whole[0] * used[0] / results[0], *whole[1:]]
    if name == "gather":
        tally.lookups += times * math.prod(equation.invars[1].aval.shape[:-1])
    if name in _LOOKUPS:
        return [used[0], *whole[1:]]
    _count(equation, times, tally)
    return whole


def _visit_body(body: Any, times: int, tally: _Tally) -> list[float]:
    return _visit(body, [*map(_bytes, getattr(body, "jaxpr", body).outvars)], times, tally)


def _flops_of(branch: Any) -> int:
    _visit_body(branch, 1, tally := _Tally())
    return tally.flops.total()


def _count(equation: Any, times: int, tally: _Tally) -> None:
    name, params = equation.primitive.name, equation.params
    inputs, result = [var.aval for var in equation.invars], equation.outvars[0].aval
    if name in _UNCOUNTED:
        tally.uncounted.add(name)
    if not inputs or not (name in _PRODUCTS or jnp.issubdtype(inputs[0].dtype, jnp.inexact)):
        return
    products = others = 0
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        products = 2 * result.size * math.prod(inputs[0].shape[axis] for axis in summed)
    elif name == "conv_general_dilated":
        features = inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
        products = 2 * result.size * inputs[1].size // features
    elif name in _ELEMENTWISE:
        others = result.size
    elif name in _REDUCTIONS:
        others = inputs[0].size
    elif name == "scatter-add":
        others = inputs[-1].size
    tally.flops += Counter({inputs[0].dtype.name: times * (products + others)})
    tally.products += Counter({inputs[0].dtype.name: times * products})


def _bytes(var: Any) -> float:
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0
