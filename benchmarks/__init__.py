"""jaxlm beside its peers, measured in one run. `docs/benchmarks.md` gives the method."""
