"""Bring a stream to the devices: a short one once, a long one round by round."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import devices
from jaxlm.limits import check_tokens
from jaxlm.neural import holdout, replicas
from jaxlm.neural.rounds import Rounds, deal, shuffle
from jaxlm.text import streams
from jaxlm.text.streams import PAD, Alphabet
from jaxlm.transfers import checked_corpus

NOWHERE = np.zeros(0, np.int64)


def checked_stream(stream: Any, alphabet: Alphabet) -> Any:
    """`checked_corpus`, except that ids of any width stay as they are: a copy might not fit."""
    flat = isinstance(stream, np.ndarray) and stream.ndim == 1 and stream.dtype.kind in "iu"
    if not (flat and streams.has_tokens(stream)):
        return checked_corpus(stream, alphabet)
    streams.check_ids(stream, alphabet)
    return stream


def count_ids(stream: Any, vocabulary: int) -> Float[np.ndarray, " vocabulary"]:
    counts = np.zeros(vocabulary, np.int64)
    for _, part in streams.parts(np.asarray(stream)):
        counts += np.bincount(part - PAD, minlength=vocabulary + 1)[1:]
    return counts.astype(np.float32)


def hold_out(stream: Any, share: float, boundary: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the held-out positions in rising order, and the validation stream that they make."""
    stream, places = np.asarray(stream), holdout.passages(len(stream), share)
    check_tokens(places.size)
    _, valid = holdout.split(stream[places].astype(np.int32), boundary)
    streams.drop_pages(stream)
    if not streams.has_tokens(valid):
        raise holdout.nothing_held_out(len(stream), share)
    return places.ravel()[valid != PAD], valid


def feed(
    stream: Any,
    rounds: Rounds,
    context: int,
    key: PRNGKeyArray,
    first: int,
    mesh: Mesh | None,
    held_out: np.ndarray = NOWHERE,
) -> Generator[tuple[Array, ...], None, None]:
    """Each round's tokens, batches of positions in those, and keys, from the run's round `first`.

    A thread reads the next round, and sends it to the devices, while this one is trained on.
    The positions `held_out` read as padding, so a mapped stream is never copied or changed.
    """
    shared_key, starts = replicas.place(key, mesh), None
    if rounds.count == 1:
        if held_out.size:
            stream = read_blocks(np.asarray(stream), [0], len(stream), 0, held_out)
        tokens = replicas.place(stream.astype(np.int32, copy=False), mesh)
        for epoch in count(first):
            yield tokens, *shuffle(rounds, shared_key, epoch, 0, starts)

    stream, device = np.asarray(stream), devices.current()
    starts = replicas.place(context + (context + rounds.block) * np.arange(rounds.blocks), mesh)

    def blocks(number: int) -> list[int]:  # not on the thread, where it would wait for training
        return deal(rounds, key, *divmod(number, rounds.count)).tolist()

    def fetch(blocks: list[int]) -> Array:
        with jax.default_device(device):
            tokens = read_blocks(stream, blocks, rounds.block, context, held_out)
            return replicas.place(tokens, mesh)

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(fetch, blocks(first))
        for number in count(first):
            tokens, coming = coming.result(), pool.submit(fetch, blocks(number + 1))
            yield tokens, *shuffle(rounds, shared_key, *divmod(number, rounds.count), starts)


def read_blocks(
    stream: np.ndarray, blocks: list[int], size: int, context: int, held_out: np.ndarray = NOWHERE
) -> Int[np.ndarray, " tokens"]:
    """The blocks end to end, each behind the `context` tokens that precede it."""
    rows = np.full((len(blocks), context + size), PAD, np.int32)
    for row, block in zip(rows, blocks, strict=True):
        start = block * size - context
        part = stream[max(start, 0) : start + len(row)]
        row[max(-start, 0) :][: len(part)] = part
        streams.drop_pages(part)
        low, high = np.searchsorted(held_out, [start, start + len(row)])
        row[held_out[low:high] - start] = PAD
    return rows.ravel()
