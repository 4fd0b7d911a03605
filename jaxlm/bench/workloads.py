"""The work that the lab times: scoring, training and building, in loops and in batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxlm import neural, ngram
from jaxlm.bench.corpus import Corpus
from jaxlm.bench.costs import cost
from jaxlm.bench.results import Cost
from jaxlm.bench.shapes import ADAM, Shape
from jaxlm.bench.variants import Variant
from jaxlm.model import Model
from jaxlm.neural import steps
from jaxlm.neural.batches import examples_at
from jaxlm.runtime import devices
from jaxlm.streams import PAD, Alphabet

# A run makes up to this many calls, each on other tokens, and fewer if they would exceed this work.
_MAX_CALLS, _RUN_FLOPS, _RUN_BYTES = 64, 2e9, 1e8
_MAX_LOOP = 1024
# This many scores of a batch are checked against those of a separate call.
_CHECKED = 8


def windows(model: Model, stream: np.ndarray) -> np.ndarray:
    """Return each token after its context, as a loop over tokens reads them."""
    size = model.context_size
    return sliding_window_view(np.pad(stream, (size, 0), constant_values=PAD), size + 1)


def window_scorer(model: Model) -> Callable[[Model, Any], jax.Array]:
    """Return the cheaper way for this kind of model to score the last token of a window."""

    def work(score: Callable[..., jax.Array]) -> float:
        each = cost(score, model, jax.ShapeDtypeStruct((model.context_size + 1,), np.int32))
        return each.flops + each.lookups

    return min(
        lambda model, window: model.log_probs(window)[-1],
        lambda model, window: model.next_log_probs(window[:-1])[window[-1]],
        key=work,
    )


def jitted_loop(model: Model, rows: np.ndarray) -> Variant:
    """Call a jitted function for each of some `windows`, which are already on the device."""
    step = jax.jit(_next_score)

    def run(model: Model, state: Any, *rows: Any) -> list[jax.Array]:
        scores = []
        for row in rows:
            state, score = step(model, state, row)
            scores.append(score)
        return scores

    return Variant(run, len(rows), (model, _first_state(model), *rows), calls=len(rows))


def compiled_loop(model: Model, rows: np.ndarray) -> Variant:
    """Score one token in each step of a single compiled loop."""

    def run(model: Model, rows: Any) -> jax.Array:
        return jax.lax.scan(partial(_next_score, model), _first_state(model), rows)[1]

    return Variant(jax.jit(run), len(rows), (model, rows))


def loops(model: Model, stream: np.ndarray) -> list[Variant]:
    """Return the jitted loop and the compiled loop, on as many tokens as suit the model's size."""
    each = cost(_next_score, model, _first_state(model), windows(model, stream[:1])[0])
    count = min(max(4 * _affordable(each), 4), _MAX_LOOP)
    rows = windows(model, np.resize(stream[:count], count))
    jitted, compiled = jitted_loop(model, rows), compiled_loop(model, rows)
    whole = cost(compiled.run, *compiled.inputs)
    return [replace(jitted, cost=each), replace(compiled, cost=whole)]


def scoring(model: Model, stream: np.ndarray, batch: int) -> Variant:
    """Call `log_probs` on `batch` tokens at a time, and wait for each call."""

    def score(model: Model, tokens: jax.Array) -> jax.Array:
        return model.log_probs(tokens)

    variant = _calls(score, model, lambda program, tokens: program(model, tokens), stream, batch)
    expected = np.asarray(model.log_probs(np.resize(stream[:_CHECKED], _CHECKED)))[:batch]
    return replace(
        variant, answer=lambda scores: np.asarray(scores[0])[:_CHECKED], expected=expected
    )


def training(shape: Shape, stream: np.ndarray, batches: Sequence[int]) -> list[Variant]:
    """Take one step of Adam a call, at each batch size. The variants share the model's buffers."""
    abstract, held = jax.eval_shape(partial(_initial_state, shape)), list[Any]()

    def call(program: Any, tokens: jax.Array) -> jax.Array:
        # A step that runs out of memory has consumed the state.
        state, loss = program(held.pop() if held else _initial_state(shape), tokens)
        held.append(state)
        return loss

    def variant(sized: Shape) -> Variant:
        options = dict(steps.compiler_options(abstract[0], sized.recipe()))
        how: Any = {"donate_argnums": 0, "compiler_options": options}
        return _calls(partial(_step, sized), abstract, call, stream, sized.batch, held, **how)

    return [variant(shape._replace(batch=batch)) for batch in batches]


def training_cost(shape: Shape) -> Cost:
    """Return the cost of one step."""
    state = jax.eval_shape(partial(_initial_state, shape))
    return cost(partial(_step, shape), state, jax.ShapeDtypeStruct((shape.batch,), np.int32))


def count_model(stream: Any, alphabet: Alphabet, order: int) -> ngram.BackoffModel:
    return ngram.estimate(ngram.count(stream, alphabet, order))


def building(corpus: Corpus, order: int) -> Variant:
    """Turn ids on the device into an indexed model, and report the n-grams of orders 2 and up."""
    details: dict[str, Any] = {"order": order, "tokens": len(corpus), "dtype": "int32"}

    def answer(model: ngram.BackoffModel) -> list[int]:
        details["ngrams"] = model.sizes.tolist()
        return details["ngrams"][1:] or details["ngrams"]

    build = partial(count_model, alphabet=corpus.alphabet, order=order)
    each = partial(building_cost, tokens=len(corpus))
    return Variant(build, len(corpus), (corpus.stream,), answer=answer, details=details, cost=each)


def building_cost(model: ngram.BackoffModel, tokens: int) -> Cost:
    """Return the cost of building `model`, which takes many programs and so is counted by hand.

    It reads the ids, reads and writes an 8-byte key for each token at each order above the first,
    puts each key in its place once, and writes the model. An n-gram's probability takes a
    subtraction, a division, a multiplication, an addition and a logarithm.
    """
    moved = tokens * (4 + 16 * (len(model.sizes) - 1)) + _bytes(model)
    return Cost(5 * sum(model.sizes.tolist()), moved, lookups=tokens * (len(model.sizes) - 1))


def _calls(
    function: Callable[[Any, jax.Array], Any],
    state: Any,
    call: Callable[[Any, jax.Array], Any],
    stream: np.ndarray,
    batch: int,
    held: Sequence[Any] | None = None,
    **options: Any,
) -> Variant:
    """Time `call(program, tokens)`, where the program is `function(state, tokens)` under `jit`.

    The first run compiles it, and allocates nothing unless all its buffers fit. Linux would grant
    the memory and then kill the process. While `held` is empty, the state must find room too.
    """
    tokens = jax.ShapeDtypeStruct((batch,), np.int32)
    each, details = cost(function, state, tokens), dict[str, Any]()
    count = max(min(_affordable(each), len(stream) // batch, _MAX_CALLS), 1)

    @cache
    def prepared() -> tuple[Any, list[jax.Array]]:
        program: Any = jax.jit(function, **options).lower(state, tokens).compile()
        plan = program.memory_analysis()
        added = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        added += _bytes(tokens)
        details["planned_bytes"] = added + _bytes(state)
        needed = details["planned_bytes"] if held == [] else added
        devices.require_memory(needed, "one call", "Use a smaller batch or model.")
        return program, jax.device_put([*np.resize(stream[: count * batch], (count, batch))])

    def run() -> list[jax.Array]:
        program, blocks = prepared()
        return [jax.block_until_ready(call(program, block)) for block in blocks]

    facts: Any = {"calls": count, "waits": True, "cost": each, "details": details}
    return Variant(run, count * batch, compare=False, **facts)


def _first_state(model: Model) -> jax.Array | None:
    return ngram.start_state(model) if isinstance(model, ngram.BackoffModel) else None


def _next_score(model: Model, state: Any, window: Any) -> tuple[Any, jax.Array]:
    """An n-gram model carries a state, as KenLM does, which saves looking up the context again."""
    if state is None:
        return None, window_scorer(model)(model, window)
    return ngram.score_step(model, state, window[-1])[::-1]


def _affordable(each: Cost) -> int:
    return int(min(_RUN_FLOPS / max(each.flops, 1), _RUN_BYTES / each.bytes))


def _initial_state(shape: Shape) -> tuple[neural.FeedForward, Any]:
    return (model := shape.model()), ADAM.init(model)


def _step(shape: Shape, state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    """Take the step that `neural.train` takes, on the examples of a run of tokens."""
    model, moments = state
    update = steps.choose_step(model, None, shape.recipe(), 1)
    batch = examples_at(model, tokens, jax.numpy.arange(len(tokens)))
    model, moments, loss = update(model, moments, batch, None)
    return (model, moments), loss


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
