"""What a study's process knows of the run's budget, and of the races that earlier runs finished."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxlm.bench.results import Measurement

# Work that was cut off is tried again only with this many times the seconds that it had.
_MARGIN = 1.1


@dataclass(frozen=True)
class Budget:
    # When the process will be stopped, by `time.monotonic`.
    deadline: float
    # The result file's measurements of this study on this device, by race and system.
    earlier: Mapping[str, Mapping[str, Measurement]] = field(default_factory=dict)
    # For each race that was cut off before, the seconds that were too few.
    needs: Mapping[str, float] = field(default_factory=dict)
    # Whether to leave out the variants and sizes that matter least.
    outline: bool = False
    # Whether nothing else is left to do, so that work is tried even if it is expected to overrun.
    insist: bool = False

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def is_too_short_for(self, race: str) -> bool:
        return race in self.needs and self.left < _MARGIN * self.needs[race]
