"""Run jaxlm's host code while its jitted functions are compiled for a GPU instead of being run.

Each call returns blank arrays of the right shapes on the CPU. The host code therefore chooses the
programs and their sizes, and keeps and frees arrays, as it would with a card.
"""

import importlib
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jaxlm
from benchmarks.compiling import blanks, hlo
from benchmarks.compiling.results import Memory, Program
from benchmarks.compiling.targets import Target
from jaxlm.model import is_traced
from jaxlm.runtime import devices, memory, threads, tuning

# Enough that jaxlm refuses no job for the host's sake, whichever machine compiles.
_HOST_MEMORY = 1 << 40


class Plan(NamedTuple):
    """The bytes that jaxlm allows for some work, which leave out `others` that a device holds."""

    name: str
    planned: int
    others: int = 0


@dataclass(eq=False)
class _Compiled:
    contents: hlo.Contents
    stats: Any
    shardings: list[Any]


def jitted_functions() -> Iterator[tuple[Any, str, Any]]:
    """Yield each module or class of jaxlm that holds a jitted function, the name, and the value."""
    for found in pkgutil.walk_packages(jaxlm.__path__, "jaxlm."):
        if found.name.split(".")[1] in ("__main__", "cli"):
            continue
        module = importlib.import_module(found.name)
        classes = [x for x in vars(module).values() if isinstance(x, type)]
        for owner in module, *(x for x in classes if x.__module__ == found.name):
            for name, value in [*vars(owner).items()]:
                for function in value, getattr(value, "__wrapped__", None):  # see `forks.checked`
                    if isinstance(function, jax.stages.Wrapped):
                        yield owner, name, function
                        break


def name_of(function: Any) -> str:
    return f"{function.__module__.removeprefix('jaxlm.')}.{function.__qualname__}"


class Rehearsal:
    """Compiles and records the programs that jaxlm dispatches within `job`."""

    def __init__(self, target: Target, cards: Sequence[jax.Device]) -> None:
        self.programs: list[Program] = []
        # By program: a function that replaces blank results which the host code reads.
        self.answers: dict[str, Callable[[Any], Any]] = {}
        # By program: a function that tells from its results how many steps a call takes.
        self.steps: dict[str, Callable[[Any], int]] = {}
        self._target, self._cards = target, cards
        self._compiled: dict[str, _Compiled] = {}
        self._recorded: dict[Any, Program] = {}
        self._plans: list[Plan] = []
        self._lock, self._tracing = threading.RLock(), False
        self._job: str | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace jaxlm's jitted functions, and give it the target's tuning and memory."""
        with ExitStack() as stack:
            for owner, name, function in [*jitted_functions()]:
                stack.enter_context(patch.object(owner, name, self.stand_in(function)))
            stack.enter_context(patch.object(devices, "free_memory", self._free_memory))
            stack.enter_context(patch.object(memory, "free", lambda: _HOST_MEMORY))
            # The devices of a mesh then take turns, so that every run records the same.
            stack.enter_context(patch.object(threads, "cores", lambda: 1))
            stack.enter_context(tuning.using(self._target.tuning))
            yield

    @contextmanager
    def job(self, name: str) -> Iterator[None]:
        """Record under this name. Outside a job, calls return blanks and compile nothing."""
        self._job = name
        try:
            yield
        finally:
            self._job = None

    @contextmanager
    def planning(self, plan: Plan) -> Iterator[None]:
        """Compare the calls in the block with a plan, unless an inner block has its own."""
        self._plans.append(plan)
        try:
            yield
        finally:
            self._plans.pop()

    def _free_memory(self) -> int:
        return self._target.usable_memory - blanks.held()[devices.current()]

    def stand_in(self, function: Any) -> Any:
        """Return what replaces a jitted function. A job calls this for one outside jaxlm."""

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with self._lock:
                if self._tracing or is_traced((arguments, keywords)):
                    return function(*arguments, **keywords)
                given = arguments, keywords
                return self._dispatch(function, self._shapes(given), given)

        def lower(*arguments: Any, **keywords: Any) -> Any:
            shapes = self._shapes((arguments, keywords))

            def run(*dynamic: Any) -> Any:
                with self._lock:
                    return self._dispatch(function, shapes, dynamic)

            return SimpleNamespace(compile=lambda: run)

        vars(call)["lower"] = lower
        return call

    def _shapes(self, tree: Any) -> Any:
        """Replace the arrays and meshes of a call by shapes and meshes on the target."""

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Mesh):
                cards = np.reshape(np.array(self._cards[: leaf.size]), leaf.devices.shape)
                return Mesh(cards, leaf.axis_names)
            if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
                return leaf
            old: Any = getattr(leaf, "sharding", None)
            if old is not None and old.num_devices > 1:
                new = NamedSharding(convert(old.mesh), old.spec)
            else:
                new = jax.sharding.make_single_device_sharding(self._cards[0])
            weak = getattr(leaf, "weak_type", False)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=new, weak_type=weak)

        return jax.tree.map(convert, tree)

    def _dispatch(self, function: Any, shapes: Any, arguments: Any) -> Any:
        self._tracing = True
        try:
            traced = function.trace(*shapes[0], **shapes[1])
        finally:
            self._tracing = False
        name, (likes, structure) = name_of(function), jax.tree.flatten(traced.out_info)
        places: list[Any] = [devices.current()] * len(likes)
        if self._job is not None:
            compiled = self._record(name, traced)
            meshes = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Mesh)]
            if meshes:
                places = [NamedSharding(meshes[0], each.spec) for each in compiled.shardings]
        _delete_donated(arguments, traced.args_info)
        results = jax.tree.unflatten(structure, map(blanks.on_device, likes, places))
        return self.answers.get(name, lambda blank: blank)(results)

    def _compile(self, traced: Any) -> _Compiled:
        """Compile a program once. Each device of a mesh traces its own, so their texts decide."""
        lowered = traced.lower(lowering_platforms=("cuda",))
        if (text := lowered.as_text()) not in self._compiled:
            done = lowered.compile()
            shardings = jax.tree.leaves(done.output_shardings)
            contents = hlo.read(done.as_text())
            self._compiled[text] = _Compiled(contents, done.memory_analysis(), shardings)
        return self._compiled[text]

    def _record(self, name: str, traced: Any) -> _Compiled:
        assert self._job is not None
        compiled, plan = self._compile(traced), self._plans[-1] if self._plans else None
        stats, place = compiled.stats, (self._job, compiled, plan and plan.name)
        if place not in self._recorded:
            sizes = Memory(
                stats.argument_size_in_bytes,
                stats.output_size_in_bytes - stats.alias_size_in_bytes,
                stats.temp_size_in_bytes,
            )
            steps = self.steps[name](traced.out_info) if name in self.steps else None
            program = Program(self._job, name, 0, steps, compiled.contents, sizes)
            self.programs.append(self._recorded.setdefault(place, program))
        program = self._recorded[place]
        program.calls += 1
        if plan:
            sizes = program.memory
            peak = blanks.held()[devices.current()] - plan.others + sizes.results + sizes.scratch
            # Of many calls, keep the one that comes closest to its plan.
            if sizes.peak is None or peak / plan.planned > sizes.peak / (sizes.planned or 1):
                sizes.plan, sizes.planned, sizes.peak = plan.name, plan.planned, peak
        return compiled


def _delete_donated(arguments: Any, infos: Any) -> None:
    """Free the donated arrays, which the caller may still name.

    Scalars are left alone, because `infos` omits the static ones and so would not line up.
    """
    arrays, known = (
        [
            leaf
            for leaf in jax.tree.leaves(tree)
            if getattr(leaf, "shape", ()) and not isinstance(leaf, Mesh)
        ]
        for tree in (arguments, infos)
    )
    for array, info in zip(arrays, known, strict=True):
        if info.donated:
            array.delete()
