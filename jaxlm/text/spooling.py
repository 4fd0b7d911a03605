"""`tokenize` and `encode_corpus` for a corpus of any length, which many processes may share."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxlm import hosts
from jaxlm.text.arrays import check_array, flat_parts
from jaxlm.text.assembly import Coded
from jaxlm.text.corpora import tally_unknown, warn_if_unknown
from jaxlm.text.discovery import Discovery
from jaxlm.text.documents import Document
from jaxlm.text.normalization import Normalizer
from jaxlm.text.shares import Share, batch_bytes
from jaxlm.text.spool import Spool
from jaxlm.text.streams import PAD, PART, count_tokens, drop_pages, has_tokens, slabs
from jaxlm.text.tokenizer import Stream, Tokenizer
from jaxlm.text.vocabulary import BOUNDARY, UNKNOWN, most_frequent


class Spooled(NamedTuple):
    tokenizer: Tokenizer
    # Of this process's share. If it is long, a read-only map.
    stream: Stream
    # Of the whole corpus: its length without padding, and the processes whose stream follows
    # padding in it.
    tokens: int
    breaks: list[int]


def tokenize_share(
    share: Share,
    unit: str,
    normalizer: Normalizer,
    min_count: int,
    max_size: int | None,
    ranked: bool,
) -> Spooled:
    """Codes are spooled as the types grow, and become ids once all have been counted."""
    with Spool(share.beside, share.size) as spool:
        discovery = Discovery(unit, normalizer, spool, min(share.size, PART))
        for n, batch in enumerate(share.batches(raw=False)):
            _append(spool, share, batch, discovery.encode(batch), first=n == 0)
        breaks = share.finish()
        types, type_counts, places = discovery.agree()
        tokens, ids = most_frequent(types, type_counts, min_count, max_size, ranked=ranked)
        discovery.renumber(ids[places])
        stream = spool.array()
    total = int(type_counts.sum())
    unknown, ends = (int(type_counts[ids == special].sum()) for special in (UNKNOWN, BOUNDARY))
    warn_if_unknown(unknown, total - ends, str(share))
    return Spooled(Tokenizer._of(unit, tokens, normalizer), stream, total, breaks)


def encode_share(share: Share, tokenizer: Tokenizer) -> Spooled:
    """One array of int32 is its own stream."""
    alphabet, own = tokenizer.alphabet, None
    with Spool(share.beside, share.size) as spool:
        for n, batch in enumerate(share.batches(raw=tokenizer.unit == "byte")):
            name, ids = batch[0].name, batch[0].ids
            if ids is None:
                _append(spool, share, batch, tokenizer._encode(batch, False), first=n == 0)
                continue
            check_array(name, ids, alphabet)
            share.note_sizes(batch, [int(has_tokens(ids))])
            if share.files == 1 and _is_stream(ids):
                own = ids
                continue
            for part in chain([np.array([PAD])] if n else [], flat_parts(ids)):
                spool.append(part)
        breaks = share.finish()
        stream = spool.array() if own is None else own
    tallies = np.zeros(3, np.int64)
    for slab in slabs(stream):
        tallies += *tally_unknown(slab, alphabet), count_tokens(slab)
    unknown, words, tokens = sum(hosts.gather(tallies), 0 * tallies).tolist()
    warn_if_unknown(unknown, words, str(share))
    return Spooled(tokenizer, stream, tokens, breaks)


def set_aside(stream: Stream, beside: str | None, memory: int | None) -> Stream:
    """A long stream that is in memory as a map."""
    with Spool(beside, batch_bytes(memory)) as spool:
        spool.append(stream)
        return spool.array()


def whole_stream(share: Share, own: Spooled) -> Stream:
    """The streams of all processes as one."""
    if hosts.count() == 1:
        return own.stream
    if (ids := share.sole_array()) is not None and _is_stream(ids):
        return ids
    breaks, sent = list(own.breaks), 0
    with Spool(share.beside, share.size) as spool:
        for process, block in hosts.exchange(own.stream):
            while breaks and breaks[0] <= process:
                spool.append(np.array([PAD]))
                del breaks[0]
            spool.append(block.copy())
            if process == hosts.index():
                drop_pages(own.stream[sent : (sent := sent + len(block))])
        spool.append(np.full(len(breaks), PAD))
        return spool.array()


def _is_stream(ids: np.ndarray) -> bool:
    return ids.ndim == 1 and ids.dtype == np.int32


def _append(spool: Spool, share: Share, batch: list[Document], coded: Coded, first: bool) -> None:
    share.note_sizes(batch, coded.sizes)
    if not (first or batch[0].continues):
        spool.append(np.array([PAD]))
    spool.append(coded.stream)
    share.note_length(batch, len(spool))
