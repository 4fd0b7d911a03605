"""The suffix array as users see it: its queries, its interface as a model, and how it is made."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.errors import InputError, check_integer
from jaxlm.inference.blocks import map_stream
from jaxlm.inference.text_scoring import KnowsUnknown
from jaxlm.model import (
    Ids,
    Integers,
    Storable,
    Stored,
    as_integers,
    as_rows,
    check_host_call,
    count_parameters,
    last_tokens,
)
from jaxlm.runtime import forks
from jaxlm.runtime.transfers import checked_corpus, tree_to_device, tree_to_host
from jaxlm.streams import PAD, Alphabet, as_corpus, check_alphabet
from jaxlm.suffixes import interpolation, queries
from jaxlm.suffixes.interpolation import DEFAULT_WEIGHTS, LEVELS, Observed, Weights
from jaxlm.suffixes.search import Suffixes
from jaxlm.suffixes.sorting import sort_suffixes

# Scoring a block repeats the work on its context, and a sampler's lane holds a whole one.
_MAX_CONTEXT = 1 << 16
# A sample of this many held-out tokens is plenty for so few weights.
_FITTED_TOKENS = 1 << 17


class Continuations(NamedTuple):
    """What follows the longest match of a context, as `SuffixArray.continuations` returns it.

    Attributes:
        counts: How often each id follows the match, of shape `[*batch, alphabet.size]`.
        length: The number of tokens in the match, of shape `[*batch]`.
    """

    counts: Int[Array, "*batch vocabulary"]
    length: Int[Array, "*batch"]

    @property
    def probs(self) -> Float[Array, "*batch vocabulary"]:
        """The counts divided by their sum, which is never 0."""
        counts = self.counts.astype(jnp.float32)
        return counts / counts.sum(axis=-1, keepdims=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SuffixArray(KnowsUnknown, Storable):
    """An index of the n-grams of every length in a stream. `build` makes one.

    A match may span the end of a sentence, but never `PAD`. The unknown id matches nothing, not
    even itself, and neither does an id outside the alphabet.

    The index is also a model: the unbounded n-gram (Liu et al. 2024), interpolated with its last
    one to seven tokens and with the unigrams.

    Attributes:
        suffixes: The sorted suffixes, which take 8 bytes for each token. Their layout is internal.
        weights: The parameters of the interpolation. `fit` tunes them.
        alphabet: The ids of the stream.
        context_size: The longest context that the model consults. The queries of the index have no
            such limit.
    """

    suffixes: Suffixes
    weights: Weights
    alphabet: Alphabet = field(metadata={"static": True})
    context_size: int = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"<SuffixArray of {self.size:,} ids>"

    @property
    def size(self) -> int:
        """The length of the indexed stream."""
        return np.shape(self.suffixes.ranks)[-1] - 2

    @property
    def scoring_width(self) -> int:
        return 16 * LEVELS

    @forks.checked
    def count(self, phrases: Integers) -> Int[Array, "..."]:
        """Count the occurrences of phrases, which may overlap. This method is pure.

        Args:
            phrases: Ids of shape `[*batch, length]`. `PAD` follows a shorter phrase. The empty
                phrase occurs before every token.

        Returns:
            The counts, of shape `[*batch]`.

        Examples:
            >>> index = suffixes.build([1, 2, 1, 2, 1, 0], jaxlm.Alphabet(3))
            >>> index.count([[1, 2, 1], [1, jaxlm.PAD, jaxlm.PAD], [2, 2, jaxlm.PAD]]).tolist()
            [2, 3, 0]
        """
        return queries.count(self.suffixes, self.alphabet, as_rows("phrases", phrases))

    @forks.checked
    def locate(self, phrases: Integers, limit: int) -> Int[Array, "..."]:
        """Find where phrases occur. This method is pure, and `limit` must not be traced.

        Args:
            phrases: Ids of shape `[*batch, length]`, as in `count`.
            limit: The most occurrences to return for a phrase. Of more than that, those come first
                whose following ids are the lowest.

        Returns:
            The positions in the stream at which each phrase starts, in increasing order and
                followed by -1, of shape `[*batch, limit]`.

        Examples:
            >>> suffixes.build([1, 2, 1, 2, 1, 0], jaxlm.Alphabet(3)).locate([2, 1], 3).tolist()
            [1, 3, -1]
        """
        check_integer("`limit`", limit, 1)
        return queries.locate(self.suffixes, self.alphabet, as_rows("phrases", phrases), int(limit))

    @forks.checked
    def read(self, positions: Integers) -> Int[Array, "..."]:
        """Read ids of the indexed stream. This method is pure.

        Args:
            positions: Positions in the stream, of any shape.

        Returns:
            The id at each position, or `PAD` outside the stream.
        """
        return queries.read(self.suffixes, as_integers("positions", positions))

    @forks.checked
    def match_lengths(self, text: Integers) -> Int[Array, "..."]:
        """Find the longest match that ends at each position of a text. This method is pure.

        Args:
            text: Ids of shape `[*batch, tokens]`.

        Returns:
            The number of tokens in each match, including the one at the position, of shape
                `[*batch, tokens]`. It is 0 for a token that the stream does not hold.

        Examples:
            >>> index = suffixes.build([1, 2, 1, 2, 1, 0], jaxlm.Alphabet(4))
            >>> index.match_lengths([2, 1, 2, 2, 3, 1]).tolist()
            [1, 2, 3, 1, 0, 1]
        """
        return queries.match_lengths(self.suffixes, self.alphabet, as_rows("text", text))

    @forks.checked
    def continuations(self, contexts: Integers) -> Continuations:
        """Count the tokens that follow the longest match of each context. This method is pure.

        The match is the longest ending of the context that some token follows in the stream. If
        there is none, it is empty, and the counts are those of the unigrams.

        Args:
            contexts: Ids of shape `[*batch, length]`. A context ends at its last id that is not
                `PAD`.

        Returns:
            The counts, their distribution, and the length of each match.

        Examples:
            >>> index = suffixes.build([1, 2, 1, 2, 1, 0], jaxlm.Alphabet(3))
            >>> found = index.continuations([0, 2, 1])
            >>> found.probs.tolist(), int(found.length)
            ([0.5, 0.0, 0.5], 2)
        """
        rows = as_rows("contexts", contexts)
        return Continuations(*queries.continuations(self.suffixes, self.alphabet, rows))

    @forks.checked
    @jax.jit
    def log_probs(self, stream: Ids) -> Float[Array, " tokens"]:
        """Score every token of a stream, as `Model.log_probs` describes. This method is pure."""
        stream = jnp.asarray(stream, jnp.int32)
        return jnp.where(stream == PAD, 0, _observe(self, stream).log_probs(self.weights))

    @forks.checked
    @jax.jit
    def next_log_probs(self, context: Ids) -> Float[Array, " vocabulary"]:
        """Predict the next token, as `Model.next_log_probs` describes. This method is pure."""
        ids = last_tokens(context, min(self.context_size, np.size(context) + 1))
        return interpolation.predict(self.suffixes, self.alphabet, self.weights, ids)

    def learnt_unknown(self) -> bool:
        """Say whether the stream holds `<unk>`. This method runs on the host, and is internal."""
        low, high = np.asarray(self.suffixes.starts)[self.alphabet.unknown :][:2]
        return bool(high > low)

    def to_stored(self) -> Stored:
        arrays = {**tree_to_host(self.suffixes)._asdict(), "weights": np.stack(self.weights)}
        return Stored({"context_size": self.context_size}, arrays)

    @classmethod
    def from_stored(cls, stored: Stored, alphabet: Alphabet) -> "SuffixArray":
        stored.check_settings("context_size")
        check_integer("The context", size := stored.settings["context_size"], 1, _MAX_CONTEXT)
        weights, suffixes = stored.arrays.pop("weights"), Suffixes(**stored.arrays)
        slots, starts = len(suffixes.ranks), suffixes.starts
        expected = [(slots,), (slots,), (alphabet.size + 1,), np.shape(DEFAULT_WEIGHTS)]
        if [x.shape for x in (*suffixes, weights)] != expected or weights.dtype != np.float32:
            raise ValueError("the arrays differ in size")
        is_sorted = 2 <= starts[0] < starts[-1] == slots and (np.diff(starts) >= 0).all()
        if not is_sorted or any(x.dtype != np.int32 for x in suffixes):
            raise ValueError("the slots of the ids are out of order")
        return cls(suffixes, Weights(*weights), alphabet, size)

    def summary(self, summarize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        tokens = self.size + 2 - int(np.asarray(self.suffixes.starts)[0])
        parameters = count_parameters(self.weights)
        return {"parameters": parameters, "indexed_tokens": tokens, "context": self.context_size}


@forks.checked
def build(stream: Any, alphabet: Alphabet, *, context: int = 256) -> SuffixArray:
    """Build the suffix array of a stream on the current device. This function runs on the host.

    Args:
        stream: The ids, of shape `[tokens]`, on the host or on the device.
        alphabet: The alphabet of the ids.
        context: The longest context that the model consults, at most 65,536. It does not change
            the index.

    Returns:
        The index, with the default weights.

    Raises:
        InputError: If sorting the stream would not fit in the device's memory.
    """
    check_host_call("build", "build the index first, and pass it in", stream)
    check_alphabet(alphabet)
    check_context(context)
    stream = checked_corpus(stream, alphabet)
    suffixes = sort_suffixes(stream, alphabet.size)
    return SuffixArray(suffixes, tree_to_device(DEFAULT_WEIGHTS), alphabet, int(context))


@forks.checked
def fit(index: SuffixArray, valid: Any) -> SuffixArray:
    """Fit the weights of the interpolation to held-out text. This function runs on the host.

    Args:
        index: The index, whose weights start the search.
        valid: The held-out ids, of shape `[tokens]`.

    Returns:
        The same index, with the weights that make `valid` most likely.
    """
    if not isinstance(index, SuffixArray):
        raise InputError(f"`index` is a {type(index).__name__}; give the result of `build`.")
    check_host_call("fit", "differentiate `log_probs` instead", index, valid)
    stream = as_corpus(valid, index.alphabet)
    observed = map_stream(_observe_as_rows, index.scoring_width, index, stream)[stream != PAD]
    observed = observed[:: -(-len(observed) // _FITTED_TOKENS)]
    return replace(index, weights=interpolation.fit(index.weights, Observed.from_rows(observed)))


def check_context(context: int) -> None:
    check_integer("`context`", context, 1, _MAX_CONTEXT)


def _observe(index: SuffixArray, stream: Array) -> Observed:
    return interpolation.observe(index.suffixes, index.alphabet, stream, index.context_size)


def _observe_as_rows(index: SuffixArray, stream: Array) -> Array:
    return _observe(index, stream).as_rows()
