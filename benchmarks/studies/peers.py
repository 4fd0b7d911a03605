"""jaxlm against KenLM, NLTK and PyTorch, on the same data and in turns.

Text to a saved model is timed as whole processes, jaxlm's from an empty compilation cache. The rest
is warm. `lmplz` to its intermediate files also reads and writes, while jaxlm starts from ids on the
device and ends there. Scoring ids goes from the host to the host on a CPU, but stays on an
accelerator, where a second row adds the transfers. KenLM cannot sample, so real tokens drawn stand
against its queries.
"""

from benchmarks.bench import Bench
from benchmarks.peers import against_kenlm, against_nltk, against_pytorch

HEADLINE = True

# Only one process can hold a TPU, so whole processes go before this one takes the device.
# PyTorch goes next, because JAX never gives back the GPU memory that counting takes.
PARTS = {
    "build": against_kenlm.build,
    "build-small": against_kenlm.build_small,
    "load": against_kenlm.load,
    "small-network": against_pytorch.small,
    "large-network": against_pytorch.large,
    "estimate": against_kenlm.estimate,
    "score": against_kenlm.score,
    "score-text": against_kenlm.score_text,
    "sample": against_kenlm.sample,
    "nltk": against_nltk.run,
}


def run(bench: Bench) -> None:
    bench.run_parts(PARTS)
