"""What `jaxlm count` and `jaxlm train ngram` share: from text and count files to counts."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxlm.cli.corpus import TrainingData, read_training_data
from jaxlm.cli.count_files import is_count_file
from jaxlm.cli.options import Reading, Tokens, Vocabulary
from jaxlm.errors import InputError
from jaxlm.limits import MAX_ORDER, MIN_MEMORY

if TYPE_CHECKING:
    import jaxlm.ngram.tallies
    import jaxlm.storage.count_file

Corpus = Annotated[
    list[str],
    Argument(metavar="CORPUS...", help="Text, tables, .npy ids, counts or folders; - is stdin."),
]
Order = Annotated[int, Option(metavar="N", help=f"From 1 to {MAX_ORDER}.")]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="What each device may use to count a chunk, such as 500M or 2G."),
]


@dataclass(frozen=True)
class Counter:
    """The settings of a count. Of many processes, the first gets the result and the rest None."""

    order: int
    memory: int | None
    mesh: Any
    # The peak of what will be done with the counts, for each n-gram.
    row_bytes: int
    show: Callable[[str, int, int], None]

    def counts(self, data: TrainingData) -> "jaxlm.ngram.Counts | None":
        from jaxlm import hosts, ngram
        from jaxlm.ngram.merging import counts_of

        alphabet = data.tokenizer.alphabet
        if hosts.count() == 1:
            how = {"memory": self.memory, "mesh": self.mesh, "report": self._report}
            return ngram.count(data.stream, alphabet, self.order, **how)
        tally = self._tally(data)
        return counts_of(tally, alphabet) if hosts.is_first() else None

    def join(
        self, paths: list[str], reading: Reading, tokens: Tokens, out: str
    ) -> "jaxlm.storage.count_file.Counted | None":
        """Texts and count files, in their order. Long texts wait on the disk that `out` is on."""
        from jaxlm import hosts
        from jaxlm.applications.counted import joined
        from jaxlm.storage import count_file

        def count(texts: list[str]) -> count_file.Counted:
            self.show("reading", 0, 1)
            how: dict[str, Any] = {"memory": self.memory, "ranked": False, "own_share": True}
            data = read_training_data(texts, None, reading, tokens, Vocabulary(), beside=out, **how)
            return count_file.Counted(data.tokenizer, self._tally(data))

        def parts() -> Iterator[tuple[str, count_file.Counted]]:
            for counted, some in groupby(paths, is_count_file):
                if not counted:
                    yield (texts := [*some])[0], count(texts)
                for path in some if counted and hosts.is_first() else ():
                    self.show(f"reading {path}", 0, 1)
                    yield path, count_file.load(path, self.order)

        if hosts.is_first():
            return joined(parts())
        deque(parts(), 0)
        return None

    def _tally(self, data: TrainingData) -> "jaxlm.ngram.tallies.Tally":
        from jaxlm import meshes
        from jaxlm.ngram.chunks import Chunks

        alphabet, mesh = data.tokenizer.alphabet, meshes.flat(self.mesh)
        chunks = Chunks(data.stream, alphabet, self.order, self.memory, mesh, own_share=True)
        chunks.check_size(self.row_bytes)
        return chunks.tally(self._report, everywhere=False)

    def _report(self, progress: "jaxlm.ngram.Progress") -> None:
        self.show("counting", sum(progress.loads), progress.tokens)


def budget(memory: str | None) -> int | None:
    """In bytes. As in `lmplz` and `sort`, the units are powers of 1,024."""
    if memory is None:
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?) ?(?:([KMGT])i?)?B?", memory, re.I | re.A)
    size = int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper())) if found else 0
    if size < MIN_MEMORY:
        least = f"{MIN_MEMORY >> 10}K"
        raise InputError(f"--memory is {memory!r}; give {least} or more, such as 500M or 2G.")
    return min(size, 2**62)
