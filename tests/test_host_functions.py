"""Every public host function that takes a model or a stream says what to do when it is misused."""

import inspect

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import mixtures, neural, ngram, suffixes
from tests.models import ALPHABET, CLASSES, STREAM, TOKENIZER, build

MODELS, STREAMS = {"model", "models"}, {"stream", "context"}
# Values for the other required arguments, by name.
OTHERS = {
    "alphabet": ALPHABET,
    "answer": "cat",
    "answers": ["cat", "dog"],
    "batch_size": 2,
    "classes": CLASSES,
    "data": b"a cat",
    "distances": (1, 3),
    "ids": [2, 3],
    "order": 2,
    "prompt": "the",
    "size": 2,
    "text": "the cat",
    "token": 2,
    "tokens": 100,
    "topics": [0, 1, 0, 0, 1, 1],
    "word": "cat",
}
# Optional arguments of which these functions need one.
NEEDED = {"mix": {"weights": [1]}, "prune_by_entropy": {"size": 20}}


def required(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL}


def host_functions():
    for module in jaxlm, ngram, neural, mixtures, suffixes:
        for name in module.__all__:
            function = getattr(module, name)
            if not inspect.isfunction(function) or "is pure" in " ".join(function.__doc__.split()):
                continue
            for argument in sorted(required(function).keys() & (MODELS | STREAMS)):
                yield pytest.param(function, argument, id=f"{module.__name__}.{name}-{argument}")


CASES = [*host_functions()]


pytestmark = pytest.mark.usefixtures("without_type_checks")


def call(function, change, swap_kind=False):
    """Call a function with valid arguments, after applying `change(name, value)` to them."""
    arguments = {}
    for name, parameter in required(function).items():
        if name in MODELS:
            value = change(name, build("mlp" if ".neural." in function.__module__ else "mle"))
            if ("TextModel" in str(parameter.annotation)) != swap_kind:
                value = jaxlm.TextModel(value, TOKENIZER)
            if name == "models":
                value = {"one": value} if "Mapping" in str(parameter.annotation) else [value]
        elif name in STREAMS:
            value = change(name, STREAM)
        elif name == "key":
            value = jax.random.key(0)
        elif name == "mesh":
            value = jax.make_mesh((1,), ("devices",))
        else:
            value = OTHERS[name]
        arguments[name] = value
    result = function(**arguments, **NEEDED.get(function.__name__, {}))
    return list(result) if inspect.isgenerator(result) else result


def test_the_search_finds_the_host_functions():
    found = {case.values[0] for case in CASES}
    assert {jaxlm.evaluate, jaxlm.rank, ngram.count, neural.train, mixtures.mix} <= found


# `default_recipe` reads only shapes, so it also works on a traced model.
NEED_VALUES = [case for case in CASES if case.values[0] is not neural.default_recipe]


@pytest.mark.parametrize(
    ("function", "argument"), [c for c in NEED_VALUES if c.values[0] is not jaxlm.batches]
)
def test_a_call_under_jit_is_refused_without_tracers_too(function, argument):
    build("mle"), build("mlp")
    with pytest.raises(jaxlm.InputError, match="runs on the host"):
        jax.eval_shape(lambda: call(function, lambda _, value: value))


def test_grad_allows_a_host_call_on_constants():
    expected = jaxlm.evaluate(build("mle"), STREAM).perplexity
    slope = jax.grad(lambda x: x * jaxlm.evaluate(build("mle"), STREAM).perplexity)(1.0)
    assert slope == pytest.approx(expected)


@pytest.mark.parametrize(
    "make",
    [neural.log_linear, jaxlm.id_tokenizer, lambda alphabet: ngram.count(STREAM, alphabet, 2)],
)
def test_a_tokenizer_is_not_taken_for_its_alphabet(make):
    with pytest.raises(jaxlm.InputError, match=r"a Tokenizer; give a tokenizer's `\.alphabet`"):
        make(TOKENIZER)


def test_a_batch_of_counts_is_refused():
    batch = jax.tree.map(lambda x: np.stack([x, x]), ngram.count(STREAM, ALPHABET, 2))
    with pytest.raises(jaxlm.InputError, match=r"a batch of counts; .* jax\.vmap"):
        ngram.estimate(batch)


def test_a_smoother_needs_numbers():
    with pytest.raises(jaxlm.InputError, match="k is 'x'; give a number"):
        ngram.estimate(ngram.count(STREAM, ALPHABET, 2), ngram.AddK("x"))


@pytest.mark.parametrize(("function", "argument"), NEED_VALUES)
def test_a_traced_argument_is_refused(function, argument):
    def with_tracers(tracer):
        def change(name, value):
            return jax.tree.map(lambda x: x + tracer, value) if name == argument else value

        call(function, change)

    build("mle"), build("mlp")  # These are cached, so they must not be built under the trace.
    with pytest.raises(jaxlm.InputError, match=r"runs on the host, so it cannot .*; \w+"):
        jax.eval_shape(with_tracers, 0)


@pytest.mark.parametrize(("function", "argument"), [c for c in CASES if c.values[1] in MODELS])
def test_a_text_model_and_a_model_are_told_apart(function, argument):
    with pytest.raises(jaxlm.InputError, match="TextModel"):
        call(function, lambda _, value: value, swap_kind=True)


@pytest.mark.parametrize("method", ["evaluate", "score", "next", "sample", "save"])
def test_a_text_model_of_tracers_is_refused(method, tmp_path):
    arguments = {"sample": [], "save": [tmp_path / "model"]}.get(method, ["the cat"])

    def with_tracers(model):
        getattr(jaxlm.TextModel(model, TOKENIZER), method)(*arguments)

    with pytest.raises(jaxlm.InputError, match="runs on the host"):
        jax.eval_shape(with_tracers, build("mle"))
