"""Run one study on one device, and write each measurement as soon as it is made."""

import json
import runpy
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from benchmarks.bench import Bench
from benchmarks.results import Measurement


def main(
    path: str, log: str, folder: str, trace: str | None, data: str | None, **settings: Any
) -> None:
    jax.config.update("jax_default_device", settings["device"])
    warnings.filterwarnings("ignore", "Using the discounts|.* are unknown to the model")
    if settings["processes"] > 1:  # the first compiles for the rest
        cache = Path(folder) / f"compiled-{Path(path).stem}-{settings['device']}"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with open(log, "w", buffering=1) as file:

        def record(result: Measurement) -> None:
            for process in result.processes if settings["process"] else ():
                process.first_run = process.compilation = None
            print(json.dumps(asdict(result), default=_plain), file=file)

        settings |= {name: Path(x) for name, x in (("trace", trace), ("data", data)) if x}
        bench = Bench(Path(path).stem, folder=Path(folder), record=record, **settings)
        with bench.part("the study"):
            runpy.run_path(path)["run"](bench)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
