"""jaxlm against KenLM, NLTK and PyTorch, on the same data and in turns.

Text to a saved model is timed as whole processes, jaxlm's from an empty compilation cache. The rest
is warm. `lmplz` to its intermediate files also reads and writes, while jaxlm starts from ids on the
device and ends there. KenLM cannot sample, so real tokens drawn stand against its queries.
"""

from benchmarks.bench import Bench
from benchmarks.peers import against_kenlm, against_nltk, against_pytorch

HEADLINE = True


def run(bench: Bench) -> None:
    for name, peer in (
        ("KenLM", against_kenlm),
        ("NLTK", against_nltk),
        ("PyTorch", against_pytorch),
    ):
        with bench.part(f"against {name}"):
            peer.run(bench)
