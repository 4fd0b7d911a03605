"""Which of the files under a folder are its corpus, and which are jaxlm's own outputs."""

import codecs
import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator

from jaxlm.errors import InputError
from jaxlm.text import signatures
from jaxlm.text.signatures import Kind
from jaxlm.text.sources import open_source, size_of, unreadable

SPLIT_NAMES = "train.txt", "valid.txt", "test.txt"

# In the header of a count file: how many distinct n-grams one order has.
_NGRAMS = re.compile(rb'"\d+/tokens":\{"dtype":"\w+","shape":\[(\d+)\]')
_BLOCK_BYTES = 1 << 22


def kind_of(path: str, kinds: Iterable[Kind] = signatures.OUTPUTS) -> Kind | None:
    """Return the first of the kinds that a regular file has. A stream is never opened."""
    if path == "-" or not os.path.isfile(path):
        return None
    head = b""
    # If the file is damaged or unreadable, whoever reads it will report the cause.
    with contextlib.suppress(InputError), open_source(path) as source:
        head = source.head
    return next((kind for kind in kinds if kind.matches(head, path)), None)


def files_of(path: str) -> list[str]:
    """Return a file, or the corpus under a folder in order of the files' names.

    A folder's corpus is its text, without anything that jaxlm wrote there. Only in a folder that
    has no text is it the count files.
    """
    if path == "-" or not os.path.isdir(path):
        return [path]
    kinds = {file: kind_of(file) for file in walk(path) if not _is_being_printed_to(file)}
    wanted = signatures.COUNTS if is_folder_of_counts(path) else None
    found = [file for file, kind in kinds.items() if kind in (None, wanted)]
    if not found:
        but = " but jaxlm's own outputs" if kinds else ""
        raise InputError(f"The folder {path} holds no files{but}; give one that holds a corpus.")
    # The other outputs could not be read as a corpus anyway.
    readable = {signatures.COUNTS, signatures.CLASSES} - {wanted}
    passed = [file for file, kind in kinds.items() if kind in readable]
    _check_counted_here(path, [file for file in passed if kinds[file] is signatures.COUNTS], found)
    if splits := _splits_among(found):
        found, passed = [file for file in found if file not in splits], passed + splits
    if passed:
        warnings.warn(
            f"Passed over what jaxlm wrote in {path}: {', '.join(passed):.200}. To add such a file "
            "to the corpus, name it as well as the folder.",
            stacklevel=2,
        )
    return found


def is_folder_of_counts(path: str) -> bool:
    """Return whether a folder holds count files and no text, apart from a README or a licence."""
    found = False
    for file in walk(path) if os.path.isdir(path) else ():
        kind = kind_of(file)
        is_note = os.path.basename(file).upper().startswith(("README", "LICENSE", "LICENCE"))
        if kind is None and size_of(file) and not (is_note or _is_being_printed_to(file)):
            return False
        found |= kind is signatures.COUNTS
    return found


def walk(folder: str, entered: set[str] | None = None) -> Iterator[str]:
    """Yield the files under a folder, and add the real path of each folder to `entered`."""
    entered = set() if entered is None else entered
    if (real := os.path.realpath(folder)) in entered:  # links may run in a circle
        return
    entered.add(real)
    try:
        names = sorted(name for name in os.listdir(folder) if not is_hidden(name))
    except OSError as error:
        raise unreadable(error) from None
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isdir(path):
            yield from walk(path, entered)
        else:
            yield path


def is_hidden(name: str) -> bool:
    """As in Spark's and Arrow's data sets, a folder's corpus leaves out the names that start with
    `.` or `_`. It also leaves out checkpoints.
    """
    return name.startswith((".", "_", "jaxlm-step-", "jaxlm-unfinished"))


def _is_being_printed_to(path: str) -> bool:
    """The shell makes the file of `> corpus/log.txt` before the command lists the folder."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False


def _check_counted_here(folder: str, counts: list[str], texts: list[str]) -> None:
    """Counts that are too large to be those of the folder's text may be what was meant."""
    size = sum(map(size_of, texts))
    for file in counts:
        with open_source(file) as source:
            if max(map(int, _NGRAMS.findall(source.head)), default=0) > size:
                raise InputError(
                    f"{folder} holds both text, such as {texts[0]}, and counts of other text, such "
                    f"as {file}. Name the files that you mean, as in {folder}/*.counts."
                )


def _splits_among(files: list[str]) -> list[str]:
    """Return the files that `jaxlm split` made from the others, judging by their first lines."""
    copies, listed = [], set(files)
    for train in (file for file in files if os.path.basename(file) == SPLIT_NAMES[0]):
        splits = [train.removesuffix(SPLIT_NAMES[0]) + name for name in SPLIT_NAMES]
        others = [file for file in files if file not in splits and file not in copies]
        if not (others and listed.issuperset(splits)):
            continue
        missing = {line for file in splits for line in next(_line_blocks(file, 0))} - {b""}
        if not missing:
            continue
        blocks = (block for file in others for block in _line_blocks(file, _BLOCK_BYTES))
        while missing and (block := next(blocks, None)) is not None:
            missing -= block
        copies += [] if missing else splits
    return copies


def _line_blocks(path: str, size: int) -> Iterator[set[bytes]]:
    """Yield the distinct lines of each block of a file. A line longer than a block is mangled."""
    rest = b""
    with open_source(path) as source:
        for part in source.parts(size or len(source.head)):
            *lines, rest = re.split(rb"[\r\n]", rest[-_BLOCK_BYTES:] + part)
            yield {line.removeprefix(codecs.BOM_UTF8).strip() for line in lines}
    yield {rest.strip()}
