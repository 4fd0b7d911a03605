"""Build a tokengrams index and count phrases in it, in a process of its own.

The wheel of tokengrams needs Python 3.11, so this file also runs as a script in another
interpreter, which the variable `TOKENGRAMS_PYTHON` names. It imports nothing from the suite.
"""

import json
import multiprocessing
import sys
import time
from pathlib import Path
from typing import Any

_index: Any = None
_phrases: list[list[int]] = []


def _count(part: slice) -> list[int]:
    return [*map(_index.count, _phrases[part])]


def main(tokens: str, vocabulary: str, phrases: str, workers: str) -> None:
    """Print the counts, and the seconds that building and a second pass of counting took."""
    from tokengrams import InMemoryIndex

    global _index, _phrases
    _phrases, size = json.loads(Path(phrases).read_text()), int(workers)
    start = time.perf_counter()
    _index = InMemoryIndex.from_token_file(tokens, vocab=int(vocabulary))
    result: dict[str, Any] = {"building": time.perf_counter() - start}

    # Forked workers share the index and the phrases, so only the counts pass between processes.
    step = -(-len(_phrases) // size)
    parts = [slice(n, n + step) for n in range(0, len(_phrases), step)]
    with multiprocessing.get_context("fork").Pool(size) as pool:
        for _ in range(2):
            start = time.perf_counter()
            found = pool.map(_count, parts) if size > 1 else [*map(_count, parts)]
            result["counting"] = time.perf_counter() - start
    print(json.dumps(result | {"counts": [count for part in found for count in part]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
