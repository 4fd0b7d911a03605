"""The steps of a run, and under a budget their order of importance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import jaxlm

_HEADLINE_PROCESSES = 3
_MAIN, _HOST, _BOTH = "main", "host", "both"

# A line is one process on each of its devices. The main devices are those that were asked for,
# and the host is the CPU beside them. A `~` marks an outline, which a later line completes.
_ORDER = (
    (_BOTH, "batching:score"),
    (_MAIN, "limits:networks peers:large-network~ peers:small-network~"),
    (_MAIN, "limits:count-models batching:train~ batching:sample~ batching:score-curves"),
    (_HOST, "batching:train~ batching:sample~ batching:score-curves"),
    (_MAIN, "devices:sizes~"),
    (_HOST, "devices:sizes~ limits:count-models peers:small-network~ peers:large-network~"),
    # KenLM takes minutes. Its queries need the model that it has just built.
    (_MAIN, "peers:build peers:score~"),
    (_MAIN, "peers:estimate"),
    (_MAIN, "peers:build-small peers:load peers:sample peers:nltk"),
    (_MAIN, "peers:score peers:score-text"),
    (_BOTH, "batching:train batching:sample batching:train-curves batching:sample-curves"),
    (_BOTH, "batching:phrases batching:phrase-curves"),
    (_BOTH, "devices:sizes limits:copy"),
    (_BOTH, "peers:small-network peers:large-network"),
    (_HOST, "limits:networks"),
)
# The studies that have no parts follow, the slowest last.
_REST = (
    "counting",
    "sweeps",
    "tricks",
    "classify",
    "calls",
    "decoding",
    "stages",
    "arpa",
    "compact",
    "sharing",
    "suffixes",
    "scaling",
    "quality",
)


@dataclass(frozen=True)
class Step:
    """A study, or one of its parts, on one device. It is process `process` of `processes`."""

    device: str
    study: str
    part: str | None = None
    # An outline leaves out the variants and sizes that matter least.
    outline: bool = False
    process: int = 0
    processes: int = 1
    # Neighbouring steps of one group and device share a process.
    group: object = field(default=None, compare=False)

    @property
    def title(self) -> str:
        part = f":{self.part}" if self.part else ""
        return f"{self.study}{part}{' (outline)' if self.outline else ''}"

    @property
    def name(self) -> str:
        return f"{self.title} on {self.device}"


@dataclass(frozen=True)
class Study:
    """What the schedule needs to know of a study. `parts` are those asked for, if not all."""

    built_in: bool
    headline: bool = False
    beside_cpu: bool = False
    parts: tuple[str, ...] = ()


def parts_of(study: str) -> list[str]:
    found = (part for _, line in _ORDER for name, part, _ in _entries(line) if name == study)
    return [*dict.fromkeys(found)]


def check_part(study: str, part: str) -> None:
    if part not in (known := parts_of(study)):
        remedy = f"choose from {', '.join(known)}" if known else "name the whole study"
        raise jaxlm.InputError(f"The study {study} has no part {part!r}; {remedy}.")


def in_turn(studies: Mapping[str, Study], devices: list[str], repeat: bool) -> list[Step]:
    """Whole studies as they were named, each in its own process, or in several if `repeat`."""
    steps = []
    for name, study in studies.items():
        count = _HEADLINE_PROCESSES if study.headline and repeat else 1
        for device in dict.fromkeys(["cpu", *devices] if study.beside_cpu else devices):
            steps += [
                Step(device, name, process=n, processes=count, group=(name, n))
                for n in range(count)
            ]
    return steps


def by_importance(studies: Mapping[str, Study], devices: list[str]) -> list[Step]:
    """The steps of a run with a budget. Given an accelerator too, the CPU starts as its host."""
    main = [device for device in devices if device != "cpu"] or devices
    places = {_MAIN: main, _HOST: ["cpu"], _BOTH: [*main, "cpu"]}
    lines = [(places[where], line) for where, line in _ORDER]
    lines += [(devices, line) for _, line in _ORDER]  # whatever a device has not had by then
    steps = [
        Step(device, name, part, outline, group=group)
        for group, (chosen, line) in enumerate(lines)
        for device in chosen
        for name, part, outline in _entries(line)
        if (study := studies.get(name)) and study.built_in and part in (study.parts or [part])
        if not (outline and group >= len(_ORDER))
    ]
    whole = [name for name, study in studies.items() if not (study.built_in and parts_of(name))]
    whole.sort(key=lambda name: _REST.index(name) if name in _REST else -1)
    rest = in_turn({name: studies[name] for name in whole}, devices, repeat=False)
    return [*dict.fromkeys(steps), *rest]


def _entries(line: str) -> Iterator[tuple[str, str, bool]]:
    for entry in line.split():
        study, part = entry.removesuffix("~").split(":")
        yield study, part, entry.endswith("~")
