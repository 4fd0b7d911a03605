"""What a file's name asks for."""

from pathlib import Path

from jaxlm.errors import InputError
from jaxlm.storage.atomic import PathLike
from jaxlm.text.compression import by_name, inner_suffix

NO_ZEROS_IN_ARPA = (
    "ARPA cannot hold an mle model, or any with probabilities of zero; use another --smoothing, "
    "or a .jaxlm file."
)
_FOREIGN = ".bin", ".binary", ".klm", ".trie", ".mmap", ".zip", ".lz4", ".7z"


def is_arpa_name(path: PathLike) -> bool:
    """A name that promises what would not be written is refused."""
    if inner_suffix(path) in (".arpa", ".lm"):
        return True
    if by_name(path) or (Path(path).suffix.lower() in _FOREIGN and ".arpa" in str(path).lower()):
        raise InputError(
            f"Cannot write {path} as its name asks. Use .jaxlm, or .arpa with or without .gz, "
            ".bz2, .xz or .zst; KenLM's build_binary makes its binary file from that."
        )
    return False
