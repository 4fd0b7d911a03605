"""What `pyproject.toml` declares agrees with what the package says."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxlm.runtime import devices

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
def test_cuda_extras_exclude_the_slow_scatter(extra):
    [requirement] = PROJECT["optional-dependencies"][extra]
    allowed = Requirement(requirement).specifier.filter(["0.10.2", "0.11.0", "0.11.1"])
    assert [*allowed] == ["0.11.1"]
    assert requirement.partition(";")[0] in devices.INSTALL["gpu"]
