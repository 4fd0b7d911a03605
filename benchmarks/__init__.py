"""jaxlm beside its baselines and peers. `docs/benchmark-suite.md` gives the method."""

import time

# A budget counts from here, before the slow imports.
STARTED = time.monotonic()
