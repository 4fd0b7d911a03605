"""A batched CTC prefix beam search with a fused n-gram model, as one compiled function.

Usage: python examples/ctc_beam_search.py

The labels are the ids of the language model, whose boundary serves as CTC's blank. The score of a
transcript is `log P_ctc + weight * log P_lm + bonus * length`, where `P_ctc` sums over alignments.
To try the search, a simulated recognizer hears the names that come with jaxlm through noise.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxlm
from jaxlm import ngram


class Fusion(NamedTuple):
    """A language model, the weight of its log-probabilities, and a bonus for each label."""

    lm: ngram.BackoffModel
    weight: float = 1.0
    bonus: float = 0.0

    def step(self, state: Array, label: Array) -> tuple[Array, Array]:
        log_prob, state = ngram.score_step(self.lm, state, label)
        # Without the `where`, a weight of 0 would turn a probability of 0 into NaN.
        score = jnp.where(self.weight == 0, 0, self.weight * log_prob)
        return score + self.bonus * (label != self.lm.alphabet.boundary), state


class Prefixes(NamedTuple):
    """Beginnings of a transcript, one in each row. An unused row scores minus infinity."""

    length: Array
    last: Array  # The last label.
    in_blank: Array  # The log-probability of the alignments that end in a blank,
    in_label: Array  # and of those that end in the last label.
    fused: Array  # The sum of the scores from `Fusion.step`.
    state: Array  # The state of the language model.

    @property
    def acoustic(self) -> Array:
        return jnp.logaddexp(self.in_blank, self.in_label)


class Beam(NamedTuple):
    """Distinct prefixes, and what it takes to compare them exactly without reading them whole."""

    prefixes: Prefixes
    ids: Array  # The labels of each prefix, padded with blanks.
    begins: Array  # `begins[i, j]` says whether prefix i is a beginning of prefix j.


def start(lm: ngram.BackoffModel, width: int, frames: int) -> Beam:
    """Return a beam that holds only the empty prefix."""
    blank, never = lm.alphabet.boundary, jnp.full(width, -jnp.inf)
    empty = Prefixes(
        length=jnp.zeros(width, int),
        last=jnp.full(width, blank),
        in_blank=never.at[0].set(0),
        in_label=never,
        fused=jnp.zeros(width),
        state=jnp.tile(ngram.start_state(lm), (width, 1)),
    )
    # Every frame copies the ids, so they get the smallest type that holds them.
    ids = jnp.full((width, frames), blank, np.min_scalar_type(lm.alphabet.size - 1))
    return Beam(empty, ids, jnp.ones((width, width), bool))


def advance(fusion: Fusion, labels: int, beam: Beam, frame: Array) -> Beam:
    """Read the log-probabilities of one frame."""
    old, blank, width = beam.prefixes, fusion.lm.alphabet.boundary, len(beam.ids)

    # Extend each prefix by the likeliest labels. A label can follow itself only after a blank.
    heard, label = lax.top_k(frame.at[blank].set(-jnp.inf), min(labels, len(frame)))
    repeats = label == old.last[:, None]
    extended = heard + jnp.where(repeats, old.in_blank[:, None], old.acoustic[:, None])

    # The language model scores only the most promising extensions.
    best = lax.top_k((extended + old.fused[:, None]).ravel(), width)[1]
    parent, column = jnp.divmod(best, len(label))
    label, extended, length = label[column], extended[parent, column], old.length[parent] + 1
    score, state = fusion.step(old.state[parent], label)

    # An extension that spells a prefix of the beam adds its probability to that prefix.
    same = beam.begins[parent] & (length[:, None] == old.length) & (label[:, None] == old.last)
    same &= old.acoustic > -jnp.inf  # An unused row takes nothing.
    merged = jnp.where(same, extended[:, None], -jnp.inf).max(axis=0)
    unchanged = Prefixes(
        length=old.length,
        last=old.last,
        in_blank=old.acoustic + frame[blank],
        in_label=jnp.logaddexp(old.in_label + frame[old.last], merged),
        fused=old.fused,
        state=old.state,
    )
    new = Prefixes(
        length=length,
        last=label,
        in_blank=jnp.full(width, -jnp.inf),
        in_label=jnp.where(same.any(axis=1), -jnp.inf, extended),
        fused=old.fused[parent] + score,
        state=state,
    )
    return select(beam, unchanged, new, parent)


def select(beam: Beam, unchanged: Prefixes, new: Prefixes, parent: Array) -> Beam:
    """Keep the better half of the beam's own prefixes and of the new ones, which extend them."""
    rows = jnp.arange(width := len(beam.ids))
    both = jax.tree.map(lambda *fields: jnp.concatenate(fields), unchanged, new)
    best = lax.top_k(both.acoustic + both.fused, width)[1]
    kept = jax.tree.map(lambda field: field[best], both)

    origin, end = jnp.concatenate([rows, parent])[best], jnp.maximum(kept.length - 1, 0)
    ids = beam.ids[origin].at[rows, end].set(kept.last.astype(beam.ids.dtype))
    # A prefix begins another if its origin did, and if the other has the label that it gained.
    agrees = (best < width)[:, None] | (ids[:, end] == kept.last).T
    return Beam(kept, ids, beam.begins[origin][:, origin] & agrees)


def finish(fusion: Fusion, beam: Beam) -> tuple[Array, Array]:
    """Score the end of the sentence, and sort the transcripts."""
    found, end = beam.prefixes, fusion.lm.alphabet.boundary
    ending, _ = fusion.step(found.state, jnp.array(end))
    scores, best = lax.top_k(found.acoustic + found.fused + ending, len(beam.ids))
    return jnp.where(beam.ids == end, jaxlm.PAD, beam.ids.astype(int))[best], scores


@jax.jit(static_argnames=("width", "labels"))
def beam_search(
    fusion: Fusion, log_probs: Array, lengths: Array, width: int = 32, labels: int = 8
) -> tuple[Array, Array]:
    """Find the best transcripts of a padded batch of utterances.

    Args:
        fusion: The language model and its weights.
        log_probs: The recognizer's output, of shape `[batch, frames, alphabet.size]`.
        lengths: The number of real frames in each utterance.
        width: How many prefixes to keep.
        labels: How many labels of each frame may extend a prefix.

    Returns:
        Ids of shape `[batch, width, frames]`, padded with `PAD`, and their scores, best first.
    """
    alphabet, (_, frames, size) = fusion.lm.alphabet, log_probs.shape
    if size != alphabet.size:
        raise ValueError(f"A frame has {size} labels, but the model has {alphabet.size} ids.")
    # Padding is read as a certain blank, which changes no score. Its type widens 16-bit frames.
    silence = jnp.full(size, -jnp.inf, jnp.float32).at[alphabet.boundary].set(0)

    def read(t: Array, beams: Beam) -> Beam:
        heard = jnp.where(t < lengths[:, None], log_probs[:, t], silence)
        return jax.vmap(partial(advance, fusion, labels))(beams, heard)

    beams = jax.vmap(lambda _: start(fusion.lm, width, frames))(lengths)
    beams = lax.fori_loop(0, jnp.minimum(lengths.max(), frames), read, beams)
    return jax.vmap(partial(finish, fusion))(beams)


def shorten(frames: np.ndarray, blank: int, doubt: float = 1e-3) -> np.ndarray:
    """Drop the frames that CTC would collapse anyway, except with a probability below `doubt`."""
    if ((highest := frames.max(axis=1)) > doubt).any():
        raise ValueError("The frames are not log-probabilities; apply log_softmax to logits.")
    certain = np.where(highest > np.log1p(-doubt), frames.argmax(axis=1), -1)
    needed = (certain < 0) | (np.diff(certain, prepend=-1) != 0)
    frames, certain = frames[needed], certain[needed]
    # A blank matters only between two frames that could have the same label.
    alike = np.exp(np.roll(frames, 1, axis=0) + np.roll(frames, -1, axis=0)).sum(axis=1)
    return frames[(certain != blank) | (alike > doubt)]


def decode(
    fusion: Fusion, utterances: Sequence[np.ndarray], batch: int = 8, **options: Any
) -> list[np.ndarray]:
    """Return the best ids for each utterance, an array of shape `[frames, alphabet.size]`.

    A batch takes as long as its longest utterance and keeps about one core busy, so this function
    groups utterances by length and searches on a pool of threads. Give a GPU one large batch.
    """
    utterances = [shorten(frames, fusion.lm.alphabet.boundary) for frames in utterances]
    order = sorted(range(len(utterances)), key=lambda n: -len(utterances[n]))
    # Few shapes need compiling if the number of frames is rounded up.
    frames = max(map(len, utterances), default=0) // 128 * 128 + 128

    def search(first: int) -> dict[int, np.ndarray]:
        group, lengths = order[first : first + batch], np.zeros(batch, np.int32)
        padded = np.zeros((batch, frames, utterances[0].shape[1]), np.float32)
        for row, n in enumerate(group):
            lengths[row] = len(utterances[n])
            padded[row, : lengths[row]] = utterances[n]
        best = np.asarray(beam_search(fusion, padded, lengths, **options)[0])[:, 0]
        return {n: ids[ids != jaxlm.PAD] for n, ids in zip(group, best, strict=False)}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        groups = pool.map(search, range(0, len(order), batch))
        found = {n: ids for group in groups for n, ids in group.items()}
    return [found[n] for n in range(len(order))]


def hear(
    ids: np.ndarray, alphabet: jaxlm.Alphabet, clarity: float, random: np.random.Generator
) -> np.ndarray:
    """Simulate a recognizer. A label lasts one or two frames, and up to two blanks follow it."""
    blank = alphabet.boundary
    gaps = np.maximum(random.integers(0, 3, len(ids)), np.diff(ids, append=blank) == 0)
    durations = np.column_stack([random.integers(1, 3, len(ids)), gaps])
    path = np.column_stack([ids, np.full_like(ids, blank)]).ravel().repeat(durations.ravel())
    sound = random.normal(size=(len(path), alphabet.size))
    sound[np.arange(len(path)), path] += clarity
    # This is the exact posterior of a frame's label, if 40% of the frames are blank.
    prior = np.where(np.arange(alphabet.size) == blank, 0.4, 0.6 / (alphabet.size - 1))
    logits = clarity * sound + np.log(prior)
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)


def greedy(frames: np.ndarray, blank: int) -> np.ndarray:
    """Take the likeliest label of each frame, and drop the repeats and the blanks."""
    path = frames.argmax(axis=1)
    return path[(np.diff(path, prepend=blank) != 0) & (path != blank)]


def main() -> None:
    train, _, test = jaxlm.split_text(files("jaxlm").joinpath("data/names.txt").read_text())
    tokenizer, stream = jaxlm.tokenize(train, unit="char")
    alphabet, random = tokenizer.alphabet, np.random.default_rng(0)
    lm = ngram.estimate(ngram.count(stream, alphabet, 4), ngram.KneserNey())

    spoken = [tokenizer.encode_prompt(name) for name in test.lines()]
    heard = [hear(ids, alphabet, 3.5, random) for ids in spoken]
    results = {
        "greedy decoding": [greedy(frames, alphabet.boundary) for frames in heard],
        "beam search": decode(Fusion(lm, weight=0.0), heard),
        "beam search with the 4-gram": decode(Fusion(lm, weight=1.0, bonus=2.0), heard),
    }
    for method, found in results.items():
        right = np.mean([*map(np.array_equal, found, spoken)])
        print(f"{method}: {right:.0%} of the names are right")


if __name__ == "__main__":
    main()
