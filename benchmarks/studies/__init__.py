"""A study is a file with a docstring and a function `run(bench)`. It may also set:

`HEADLINE = True`, to be repeated in several processes in a full run;
`BESIDE_CPU = True`, to be run on the CPU whichever device is asked for;
`OWN_DATA = True`, if it reads `bench.data` and not the run's corpus.

A built-in study that a budget takes piece by piece also has `PARTS`, which maps the names in
`benchmarks/schedule.py` to functions like `run`.
"""

from pathlib import Path

import jaxlm
from benchmarks import schedule


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}


def split(names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Separate names such as `peers:build` into the studies, and the parts of those not whole."""
    plain, parts = [], dict[str, list[str]]()
    for name in names:
        study, colon, part = name.partition(":")
        if colon and study in built_in():
            schedule.check_part(study, part)
            parts.setdefault(study, []).append(part)
            name = study
        plain.append(name)
    return plain, {study: chosen for study, chosen in parts.items() if study not in names}


def find(names: list[str]) -> dict[str, Path]:
    """The files of studies given by name or by path; of all the built-in ones, if none is."""
    known = built_in()
    found: dict[str, Path] = {}
    for name in names or known:
        path = known.get(name, Path(name)).resolve()
        if path.suffix != ".py" or not path.is_file():
            raise jaxlm.InputError(
                f"There is no study {name!r}; choose from {', '.join(known)}, or give a .py file."
            )
        if found.setdefault(path.stem, path) != path:
            raise jaxlm.InputError(f"Two studies are named {path.stem}; rename one.")
    return found
