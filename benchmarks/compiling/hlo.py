"""Read kernels, sorts, loops, matrix products and atomics from a GPU program's optimised HLO."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.M)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{.*?\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")

# Instructions that run the computations which they name.
_CONTROL = {"while", "conditional", "call", "async-start", "fusion-start"}
# Instructions that launch nothing.
_FREE = {
    "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all",
    "add-dependency",
}  # fmt: skip


@dataclass
class Sort:
    """A sort of `rows` separate rows of `size` keys, by CUB's radix sort or by comparators."""

    size: int
    radix: bool
    rows: int = 1


@dataclass
class Contents:
    """What a program holds. The body of a loop counts once, except in `matmul_flops`."""

    # Fusions, library calls, copies and collectives. A library call may launch several kernels.
    kernels: int = 0
    sorts: list[Sort] = field(default_factory=list)
    # The trip count of each loop, or None if it depends on the data.
    loops: list[int | None] = field(default_factory=list)
    # For one call. A loop without a known trip count is taken to run once.
    matmul_flops: int = 0
    float_atomics: int = 0


class _Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def dimensions(self) -> list[int]:
        """The dimensions of the result, or of its first array if it is a tuple."""
        return _integers(_ARRAY.findall(self.shape)[0][1])

    @property
    def callees(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


_Computation = dict[str, _Instruction]


def read(text: str) -> Contents:
    """Summarise the text that a compiled program's `as_text` returns."""
    computations, entry = _parse(text)
    found = Contents()
    for each, siblings, repeats, fused in _walk(computations, entry, 1, False):
        target = each.find(r'custom_call_target="(.*?)"')
        idle = each.opcode in _FREE | _CONTROL or each.opcode.endswith("-done")
        found.kernels += not (fused or idle)
        if each.opcode == "while":
            found.loops.append(_trips(each))
        elif each.opcode == "sort" or "cub_sort" in target:
            size = each.dimensions[int(each.find(r"dimensions=\{(\d+)") or -1)]
            rows = math.prod(each.dimensions) // size
            found.sorts.append(Sort(size, each.opcode != "sort", rows))
        elif each.opcode == "dot" or target.startswith("__cublas"):
            left = siblings[each.operands[0]].dimensions
            axes = _integers(each.find(r'lhs_contracting_dim\w+"?[=:][\[{](.*?)[\]}]'))
            depth = math.prod(left[axis] for axis in axes)
            found.matmul_flops += 2 * repeats * depth * math.prod(each.dimensions)
        elif each.opcode == "scatter":
            found.float_atomics += _is_float_atomic(each, computations[each.callees[0]])
    return found


def _parse(text: str) -> tuple[dict[str, _Computation], str]:
    """Return the computations by name, and the name of the entry computation."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        lines = _INSTRUCTION.findall(body)
        if len(lines) != body.count("\n"):
            raise ValueError(f"The HLO of {name} has an instruction in an unknown format.")
        computations[name] = {
            own: _Instruction(shape, opcode, _NAME.findall(operands), attributes)
            for own, shape, opcode, operands, attributes in lines
        }
        entry = name if is_entry else entry
    if not entry:
        raise ValueError("The HLO has no entry computation.")
    return computations, entry


def _walk(
    computations: dict[str, _Computation], name: str, repeats: int, fused: bool
) -> Iterator[tuple[_Instruction, _Computation, int, bool]]:
    """Yield each instruction, its computation, how often it runs, and whether it is fused."""
    for each in computations[name].values():
        yield each, computations[name], repeats, fused
        if each.opcode in _CONTROL or each.opcode == "fusion":
            inside = repeats * (_trips(each) or 1), fused or each.opcode == "fusion"
            for callee in each.callees:
                yield from _walk(computations, callee, *inside)


def _trips(loop: _Instruction) -> int | None:
    trips = loop.find(r'"known_trip_count":\{"n":"(\d+)"')
    return int(trips) if trips else None


def _is_float_atomic(scatter: _Instruction, combiner: _Computation) -> bool:
    """XLA emits an atomic update for a scatter that combines values at indices which may repeat."""
    floats = any(re.match(r"b?f\d|c\d", dtype) for dtype, _ in _ARRAY.findall(scatter.shape))
    overwrites = all(each.opcode in ("parameter", "tuple") for each in combiner.values())
    return floats and not overwrites and "unique_indices=true" not in scatter.attributes


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
