"""Read or generate a run's corpora. This is a process of its own, so that a budget can end it."""

import json
import sys
from pathlib import Path
from typing import Any

import jaxlm
from jaxlm.bench import corpus

_TOKENS = {"tiny": 2_000, "quick": 200_000, "full": 10_000_000}
_SAMPLING_TOKENS = 1_000_000


def prepare(folder: str, scale: str, text: str | None, sampling: str | None) -> dict[str, Any]:
    """Save both corpora in `folder`, and describe them."""

    def read(path: str) -> corpus.Corpus:
        whole = corpus.read(Path(path))
        return whole if scale == "full" else whole.sized(min(len(whole), _TOKENS[scale]))

    main = read(text) if text else corpus.generate(_TOKENS[scale])
    name = Path(text).name if text else "generated"
    small, small_name = main.sized(min(len(main), _SAMPLING_TOKENS)), name
    if sampling:
        small, small_name = read(sampling), Path(sampling).name
    main.save(Path(folder, "corpus.npz"))
    small.save(Path(folder, "sampling.npz"))
    return main.describe(name) | {"sampling": small.describe(small_name)}


if __name__ == "__main__":
    try:
        print(json.dumps(prepare(*json.loads(sys.argv[1]))))
    except jaxlm.InputError as error:
        print(json.dumps({"error": str(error)}))
