"""Describe the machine, its peers and the clone. This starts JAX, so it is a process of its own."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

PEER_PACKAGES = "torch", "kenlm", "nltk", "pyctcdecode"
KENLM_PROGRAMS = "lmplz", "build_binary", "kenlm_benchmark"


def describe() -> dict[str, Any]:
    from jaxlm.bench import machine

    versions = {name: machine.version(name) for name in PEER_PACKAGES}
    return machine.describe() | versions | {"commit": _commit()}


def peers(machine: dict[str, Any]) -> list[str]:
    """The peers that a machine's description and `PATH` offer."""
    packages = [f"{name} {machine[name]}" for name in PEER_PACKAGES if machine.get(name)]
    return packages + [name for name in KENLM_PROGRAMS if shutil.which(name)]


def _commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


if __name__ == "__main__":
    print(json.dumps(describe()))
