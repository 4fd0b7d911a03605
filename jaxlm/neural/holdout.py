"""Validation text taken from the training stream, for a run that is given none."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxlm.errors import InputError
from jaxlm.text.streams import PAD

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
