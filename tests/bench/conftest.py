import pytest

from jaxlm.bench import Effort, lab, limits, sweeps
from jaxlm.bench.shapes import Shape

BRIEF = Effort(1, 1, 0, 0, memory=False)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """No test depends on a time, so the probes and the default shapes may be tiny."""
    sizes = {"_BUFFERS": (1 << 10, 1 << 14), "_SWEPT": 1 << 14, "_IMPLAUSIBLE": 1e6}
    sizes |= {"_ROWS": 32, "_ROWS_ON_CPU": 32, "_LOOKUPS": 64, "_LOOKUPS_ON_CPU": 64}
    for name, value in sizes.items():
        monkeypatch.setattr(limits, name, value)
    monkeypatch.setattr(lab, "_EFFORT", BRIEF)
    monkeypatch.setattr(sweeps, "_TOKENS", 2000)
    monkeypatch.setattr(sweeps, "_ORDER", 2)
    monkeypatch.setattr(sweeps, "MEDIUM", Shape(50, 2, 4, 8, 1))
