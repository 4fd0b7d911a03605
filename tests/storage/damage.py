"""Damage files in seeded ways, and load each under a cap on memory. `test_damage` runs this."""

import gzip
import json
import random
import re
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import jaxlm
from jaxlm.io import container
from tests.storage import arpa_reference

TESTS = Path(__file__).parent.parent
SENTENCES = ["tea is hot", "the ferry leaves at noon", "the cat sat", "cold milk", ""]
HUGE = [2**31 - 1, 1_999_999_999, 2**32, 2**63, 10**30]


def damaged(data, rng):
    at = rng.randrange(len(data))
    number = rng.choice([*re.finditer(rb"(?<=[=:,\[ ])\d+", data)] or [re.match(b"", data)])
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + rng.randrange(1, 30) :],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + bytes([rng.choice(b"0123456789 \t\n-.e\\")]) + data[at + 1 :],
            data[: number.start()] + b"%d" % rng.choice(HUGE) + data[number.end() :],
            rng.choice(HUGE[:4]).to_bytes(8, "little") + data[8:],
        ]
    )


def with_huge_size(path, out, rng):
    """With a checksum that matches, so that only the sizes can give it away."""
    header, arrays = container.read(path)
    text = json.dumps(header["model"])
    number = rng.choice([*re.finditer(r"(?<![\w.])\d+(?![\w.])", text)])
    model = json.loads(f"{text[: number.start()]}{rng.choice(HUGE)}{text[number.end() :]}")
    out.unlink(missing_ok=True)  # the last damaged copy may no longer be a model
    container.write(out, header | {"model": model}, arrays)


def scores(path):
    return jaxlm.TextModel.load(path).score(SENTENCES).log_prob


def main(out):
    warnings.simplefilter("ignore")
    names = "unsorted", "irstlm", "missing_context", "sphinx"
    texts = [TESTS / f"cases/arpa/{name}.arpa" for name in names]
    (packed := out.with_suffix(".gz")).write_bytes(gzip.compress(texts[0].read_bytes(), mtime=0))
    kinds = "ngram", "padded", "mlp", "subword", "mixture", "packed"
    models = [TESTS / f"stored/{name}-v1.jaxlm" for name in kinds]
    sound = {path: scores(path) for path in (*texts, packed, *models)}
    cap = psutil.Process().memory_info().vms + 10**9
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = Counter()
    for seed in range(1200):
        rng = random.Random(seed)
        path = rng.choice([*sound])
        if path in models and seed % 3 == 0:
            with_huge_size(path, out, rng)
        else:
            out.write_bytes(damaged(path.read_bytes(), rng))
        try:
            found = scores(out)
        except jaxlm.InputError as error:
            outcomes[
                "unclear" if out.name not in str(error) or "memory" in str(error) else "refused"
            ] += 1
            continue
        # ARPA has no checksum, so a changed digit makes another valid model.
        text = out.read_bytes().decode(errors="surrogateescape")
        expected = arpa_reference.score(text, SENTENCES) if path in texts else sound[path]
        np.testing.assert_allclose(found, expected, 1e-5, 1e-4, err_msg=f"seed {seed}")
        outcomes["loaded"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
