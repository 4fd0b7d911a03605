"""From a stream to training batches: context windows, epoch order and validation text."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxlm import streams
from jaxlm.errors import InputError, check_tokens
from jaxlm.model import Ids, Model
from jaxlm.neural import replicas
from jaxlm.runtime import devices, forks
from jaxlm.runtime.transfers import checked_corpus
from jaxlm.streams import PAD, Alphabet

# The fixed windows of context that neural models read.


class Examples(NamedTuple):
    """Tokens to predict, each with its window of context. A `PAD` target counts for nothing."""

    contexts: Int[Array, "*examples size"]
    targets: Int[Array, "*examples"]


@forks.checked
def examples(model: Model, ids: Int[jax.typing.ArrayLike, "*rows tokens"]) -> Examples:
    """One example for each token of a stream, or of a padded batch of sentences."""

    def of_stream(stream: Array) -> Examples:
        return examples_at(model, stream, jnp.arange(len(stream)))

    return Examples(*jnp.vectorize(of_stream, signature="(n)->(n,c),(n)")(jnp.asarray(ids)))


def examples_at(model: Model, stream: Ids, positions: Int[Array, "*examples"]) -> Examples:
    """The examples at some positions of a stream. Outside the stream there is only padding."""
    places = positions[..., None] + jnp.arange(-model.context_size, 1)
    stream = jnp.asarray(stream, jnp.int32)
    tokens = stream.at[places].get(mode="fill", fill_value=PAD, wrap_negative_indices=False)
    return Examples(forget_earlier(tokens[..., :-1], model.alphabet.boundary), tokens[..., -1])


def forget_earlier(windows: Int[Array, "*n size"], boundary: int) -> Int[Array, "*n size"]:
    """Fill each window with the boundary, up to its last boundary or padding."""
    places = jnp.arange(windows.shape[-1])
    stops = jnp.where((windows == boundary) | (windows == PAD), places, -1)
    return jnp.where(places <= stops.max(axis=-1, keepdims=True), boundary, windows)


def in_batches(positions: Int[Array, " tokens"], batch_size: int) -> Int[Array, "steps batch"]:
    """Rows of `batch_size` positions. Positions outside the stream fill the last."""
    size = min(batch_size, len(positions))
    return jnp.pad(positions, (0, -len(positions) % size), constant_values=-1).reshape(-1, size)


# The order of an epoch, in memory that does not grow with the stream.
#
# A short stream is shuffled whole, in one round. A long one is cut into blocks, and each run of as
# many blocks as there are rounds is dealt out, one to a round. So a round samples the whole stream
# evenly, and its tokens are then shuffled. The order depends on the key and the length alone.

# In tokens. A block is long enough to be worth a disk's seek.
ROUND = 1 << 24
BLOCK = 1 << 14


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rounds:
    """`count` rounds of `blocks` blocks of `block` tokens. Past the stream's end is padding."""

    count: int
    blocks: int
    block: int
    batch_size: int

    @classmethod
    def of(cls, tokens: int, batch_size: int) -> "Rounds":
        count = -(-tokens // ROUND)
        block = tokens if count == 1 else BLOCK
        return cls(count, -(-tokens // (count * block)), block, int(batch_size))

    @property
    def tokens(self) -> int:
        """In one round."""
        return self.blocks * self.block

    @property
    def steps(self) -> int:
        """In one round."""
        return -(-self.tokens // self.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return self.count * self.steps


@jax.jit
def deal(
    rounds: Rounds, key: PRNGKeyArray, epoch: int | Array, turn: int | Array
) -> Int[Array, " blocks"]:
    """The numbers of the blocks in an epoch's round `turn`, in rising order."""
    key = jax.random.fold_in(jax.random.fold_in(key, epoch), rounds.count)
    shifts = jax.random.randint(key, (rounds.blocks,), 0, rounds.count, jnp.int32)
    return jnp.arange(rounds.blocks) * rounds.count + (shifts + turn) % rounds.count


@jax.jit
def shuffle(
    rounds: Rounds, key: PRNGKeyArray, epoch: int | Array, turn: int | Array, starts: Array | None
) -> tuple[Int[Array, "steps batch"], Array]:
    """A round's batches of positions, and a dropout key for each.

    `starts` says where its blocks lie in the array that will be read. A lone round needs none.
    """
    key = jax.random.fold_in(key, epoch)
    order_key, dropout_key = jax.random.split(
        key if starts is None else jax.random.fold_in(key, turn)
    )
    order = jax.random.permutation(order_key, rounds.tokens)
    if starts is not None:
        order = starts[order // rounds.block] + order % rounds.block
    return in_batches(order, rounds.batch_size), jax.random.split(dropout_key, rounds.steps)


# Validation text taken from the training stream, for a run that is given none.

# The length of a passage in tokens, which is enough for several sentences of words.
_PASSAGE = 256


def passages(tokens: int, share: float) -> Int[np.ndarray, "passages length"]:
    """Return the positions of evenly spaced passages that cover `share` of a stream."""
    if (held := int(share * tokens)) < 2:
        raise nothing_held_out(tokens, share)
    count = max(held // _PASSAGE, 1)
    length, stride = held // count, tokens // count
    return (stride * np.arange(count) + (stride - length) // 2)[:, None] + np.arange(length)


def nothing_held_out(tokens: int, share: float) -> InputError:
    return InputError(
        f"Holding out {share:g} of {tokens:,} tokens leaves nothing to validate on; give a larger "
        "share, or 0 to hold nothing out."
    )


def split(ids: Any, boundary: int) -> tuple[Any, Any]:
    """Split the ids of passages into those that are still trained on and a validation stream.

    The whole sentences of each passage are held out. A passage that contains no whole sentence is
    held out from its second token on. Both results have padding in place of the other's tokens, so
    their shapes are fixed. `ids` is a NumPy or a JAX array of int32.
    """
    xp = ids.__array_namespace__()
    ends = (ids == boundary) | (ids == PAD)
    sentence, last = ends.cumsum(axis=1) - ends, ends.sum(axis=1, keepdims=True)
    whole = (sentence > 0) & (sentence < last) & (ids != PAD)
    held = xp.where(whole.any(axis=1, keepdims=True), whole, np.arange(ids.shape[1]) > 0)
    return xp.where(held, PAD, ids), xp.where(held, ids, PAD).ravel()


# Bring a stream to the devices: a short one once, a long one round by round.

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
    stream, places = np.asarray(stream), passages(len(stream), share)
    check_tokens(places.size)
    _, valid = split(stream[places].astype(np.int32), boundary)
    streams.drop_pages(stream)
    if not streams.has_tokens(valid):
        raise nothing_held_out(len(stream), share)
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
