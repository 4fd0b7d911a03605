"""What a file's name asks for."""

import warnings
from pathlib import Path

from jaxlm.errors import InputError
from jaxlm.storage.atomic import PathLike
from jaxlm.text.compression import by_name, inner_suffix

NO_ZEROS_IN_ARPA = (
    "ARPA cannot hold an mle model, or any with back-off weights of zero; use another "
    "--smoothing, or a .jaxlm file."
)
_OF_KENLM = ".bin", ".binary", ".klm", ".trie", ".mmap"
_FOREIGN = *_OF_KENLM, ".zip", ".lz4", ".7z", ".txt"


def is_arpa_name(path: PathLike) -> bool:
    """A name that promises what would not be written is refused."""
    if inner_suffix(path) in (".arpa", ".lm"):
        return True
    name = Path(Path(path).name.lower())
    if by_name(name) or (name.suffix in _FOREIGN and ".arpa" in name.suffixes):
        raise InputError(
            f"Cannot write {path} as its name asks. Use .jaxlm, or .arpa with or without .gz, "
            ".bz2, .xz or .zst; KenLM's build_binary makes its binary file from that."
        )
    return False


def warn_if_kenlm_name(path: PathLike) -> None:
    if Path(path).suffix.lower() in _OF_KENLM:
        warnings.warn(
            f"{path} is a jaxlm model file, which KenLM cannot read; for KenLM, name it .arpa.",
            stacklevel=4,
        )
