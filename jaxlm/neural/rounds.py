"""The order of an epoch, in memory that does not grow with the stream.

A short stream is shuffled whole, in one round. A long one is cut into blocks, and each run of as
many blocks as there are rounds is dealt out, one to a round. So a round samples the whole stream
evenly, and its tokens are then shuffled. The order depends on the key and the length alone.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxlm.neural.steps import in_batches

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
