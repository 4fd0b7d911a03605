"""Learn a byte-pair vocabulary (Sennrich et al. 2016), with SentencePiece's trainer."""

import io
import re

from jaxlm import memory, threads
from jaxlm.errors import InputError, check_integer
from jaxlm.text.decoding import decode
from jaxlm.text.engines import library
from jaxlm.text.normalization import Normalizer
from jaxlm.text.pretrained import from_file
from jaxlm.text.reading import TextLike, as_corpus, documents
from jaxlm.text.tokenizer import Tokenizer
from jaxlm.text.vocabulary import BOUNDARY, UNKNOWN

# From this size on, 256 ids are spared for the bytes that spell an unseen character.
_WITH_BYTES = 1000
# The trainer passes over long lines, so it gets runs of whole words. No subword spans two words.
_RUN = re.compile(r"[^ \t\0\n](?:[^\n]{0,999}(?=[ \t\0\n])|[^\n]{999})")
_PEAK_BYTES = 12


def train_bpe(
    text: TextLike, size: int, *, lowercase: bool = False, normalize: str | None = None
) -> Tokenizer:
    """A tokenizer of `size` subwords with `</s>` and `<unk>`, or as many as the text has."""
    check_integer("The BPE vocabulary size", size, 4, 10**7)
    trainer, normalizer = library("sentencepiece"), Normalizer(lowercase, normalize)
    text = as_corpus(text)
    needed = _PEAK_BYTES * sum(len(document.data) for document in documents(text))
    memory.require(needed, f"learning subwords from {text}", "Learn them from a part of it.")
    decoded = (normalizer.apply(decode(document)).decode() for document in documents(text))
    runs = [run for lines in decoded for run in _RUN.findall(lines)]
    if not runs:
        raise InputError(f"There is no text in {text} to learn subwords from; give some.")
    file = io.BytesIO()
    try:
        trainer.SentencePieceTrainer.train(
            sentence_iterator=iter(runs),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=size >= _WITH_BYTES,
            character_coverage=1.0,
            normalization_rule_name="identity",
            eos_id=BOUNDARY,
            unk_id=UNKNOWN,
            bos_id=-1,
            num_threads=threads.cores(),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        least = re.search(r"\d+ vs (\d+)", str(error))
        cause = f"its characters alone take {least[1]}" if least else f"{error!s:.200}"
        raise InputError(
            f"Cannot learn {size} subwords from {text}: {cause}. Ask for more, or give other text."
        ) from None
    return from_file("sentencepiece", file.getvalue(), normalizer, None)
