"""Every public name is documented, and every type that it takes or returns is public too."""

import dataclasses
import functools
import inspect
import re
import sys
import typing
from pathlib import Path

import jaxlm
from jaxlm import bench, mixtures, neural, ngram, suffixes

ROOT = Path(__file__).parent.parent
# The members that the API reference leaves out.
INTERNAL = re.compile("|".join(re.findall(r'- "!(.*)"', (ROOT / "mkdocs.yml").read_text())))
# `Model` documents these once for every kind of model.
OF_EVERY_MODEL = {"alphabet", "context_size", "scoring_width", "log_probs", "next_log_probs"}
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (jaxlm, ngram, neural, mixtures, suffixes, bench)
    for name in package.__all__
}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
MAIN_NAMES = {
    jaxlm: "TextModel Classifier train_ngram tokenize read_text evaluate score_tokens score_next "
    "sample mix compare rank correct compress score_files",
    ngram: "count estimate Smoother",
    neural: "feed_forward train plan_training",
    mixtures: "mix",
}


def members():
    """Yield the name, the object and the docstring of each public function, method and property."""
    for name, value in PUBLIC.items():
        if callable(value) and name not in CLASSES:
            yield name, value, inspect.getdoc(value) or ""
    for owner, cls in CLASSES.items():
        is_model = cls is not jaxlm.Model and hasattr(cls, "log_probs")
        for name in vars(cls):
            if INTERNAL.match(name) or (is_model and name in OF_EVERY_MODEL):
                continue
            value = getattr(cls, name)
            is_property = isinstance(value, property | functools.cached_property)
            if is_property or (inspect.isroutine(value) and name not in public_fields(cls)):
                yield f"{owner}.{name}", value, inspect.getdoc(value) or ""


def functions():
    return [(name, value, doc) for name, value, doc in members() if callable(value)]


def constructor(cls):
    """Return the `__init__` that a class defines by hand, if there is one for users to call."""
    init = vars(cls).get("__init__")
    is_own = init and init.__module__.startswith("jaxlm.") and not dataclasses.is_dataclass(cls)
    return init if is_own and cls is not jaxlm.ScoredBatch else None


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def public_fields(cls):
    is_dataclass = dataclasses.is_dataclass(cls)
    names = [f.name for f in dataclasses.fields(cls)] if is_dataclass else vars(cls).get("_fields")
    return {name for name in names or () if not INTERNAL.match(name)}


def entries(doc, section):
    """Return the names that a section of a Google-style docstring describes."""
    body = "".join(re.findall(rf"^{section}:\n((?:    .*\n|\n)*)", doc + "\n", re.M))
    return set(re.findall(r"^    \**(\w+)(?: \(.*\))?:", body, re.M))


def types_in(annotation, module):
    """Yield the jaxlm classes that an annotation mentions."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        names = re.findall(r"\w+", annotation)
        found = (vars(sys.modules[module]).get(name) for name in names)
        arguments = [value for value in found if inspect.isclass(value)]
    elif isinstance(annotation, list):
        arguments = annotation
    else:
        arguments = typing.get_args(annotation)
    if inspect.isclass(annotation) and annotation.__module__.startswith("jaxlm."):
        yield annotation
    for argument in arguments:
        yield from types_in(argument, module)


def test_every_name_has_a_docstring():
    missing = [name for name, _, doc in members() if not doc]
    # A dataclass or a named tuple without a docstring gets its signature as one.
    for name, cls in CLASSES.items():
        if not cls.__doc__ or cls.__doc__.startswith(f"{cls.__name__}("):
            missing.append(name)
    assert missing == []


def test_docstrings_describe_every_argument_and_field():
    wrong = {name: parameters(value) ^ entries(doc, "Args") for name, value, doc in functions()}
    for name, cls in CLASSES.items():
        doc, init = inspect.getdoc(cls) or "", constructor(cls)
        if init:
            doc += "\n" + (inspect.getdoc(init) or "")
        expected = parameters(init) if init else public_fields(cls)
        wrong[name] = expected - entries(doc, "Args") - entries(doc, "Attributes")
    assert {name: names for name, names in wrong.items() if names} == {}


def test_docstrings_describe_the_result():
    assert [
        name
        for name, value, doc in functions()
        if inspect.signature(value).return_annotation is not None
        and not re.search("^(Returns|Yields):$", doc, re.M)
    ] == []


def test_docstrings_say_whether_a_function_is_pure():
    statement = re.compile(r"\b(is\s+pure|runs\s+on\s+the\s+host)\b")
    assert [name for name, _, doc in functions() if not statement.search(doc)] == []


def test_the_main_names_have_an_example():
    docs = {
        f"{package.__name__}.{name}": inspect.getdoc(getattr(package, name))
        for package, names in MAIN_NAMES.items()
        for name in names.split()
    }
    assert [name for name, doc in docs.items() if ">>> " not in doc] == []


def test_every_type_in_a_signature_is_exported():
    annotated = {name: getattr(v, "fget", getattr(v, "func", v)) for name, v, _ in members()}
    annotated |= {name: init for name, cls in CLASSES.items() if (init := constructor(cls))}
    hidden = {
        (name, cls.__name__)
        for name, function in annotated.items()
        for annotation in inspect.get_annotations(inspect.unwrap(function)).values()
        for cls in types_in(annotation, function.__module__)
        if cls not in CLASSES.values()
    }
    for name, owner in CLASSES.items():
        annotations = inspect.get_annotations(owner)
        for field in (field for field in annotations if not INTERNAL.match(field)):
            found = types_in(annotations[field], owner.__module__)
            hidden |= {(name, cls.__name__) for cls in found if cls not in CLASSES.values()}
    assert sorted(hidden) == []


def test_the_api_reference_lists_every_name():
    """A subpackage's entry stands for everything in its `__all__`."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api*.md"))
    listed = re.findall(r"^::: jaxlm\.(\w+)$", pages, re.M)
    assert sorted(listed) == sorted(jaxlm.__all__)
