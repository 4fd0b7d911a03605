"""jaxlm beside its baselines and peers. `docs/benchmark-suite.md` gives the method."""
