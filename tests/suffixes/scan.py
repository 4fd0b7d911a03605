"""The answers of a suffix array, from a plain scan of lists."""

import math
from collections import Counter

from jaxlm import PAD


def occurrences(stream, phrase, unknown=None):
    if PAD in phrase or unknown in phrase:
        return []
    size = len(phrase)
    return [n for n in range(len(stream)) if stream[n : n + size] == phrase and stream[n] != PAD]


def match_lengths(stream, text, unknown=None):
    lengths = [0]
    for stop in range(1, len(text) + 1):
        size = lengths[-1] + 1
        while size and not occurrences(stream, text[stop - size : stop], unknown):
            size -= 1
        lengths.append(size)
    return lengths[1:]


def followers(stream, context):
    size = len(context)
    places = (n for n in range(size, len(stream)) if stream[n - size : n] == context)
    return Counter(stream[n] for n in places if stream[n] != PAD)


def continuations(stream, context, unknown=None):
    for start in range(len(context) + 1):
        ending = context[start:]
        if PAD not in ending and unknown not in ending and (found := followers(stream, ending)):
            return found, len(ending)


def probabilities(stream, context, alphabet, weights, longest_context):
    """The model's distribution, as the guide defines it."""
    stream, history = [PAD, *stream], []
    after = {symbol: followers(stream, [symbol]).total() for symbol in (alphabet.boundary, PAD)}
    opener = max(after, key=after.get)
    for token in [PAD, *context]:
        symbol = opener if token in (PAD, alphabet.boundary) else token
        history = [symbol] if PAD in (token, symbol) else [*history, symbol]
        history = [] if token == alphabet.unknown else history[-longest_context:]
    found = [followers(stream, history[-size:]) for size in range(1, len(history) + 1)]
    found = [counts for counts in found if counts]

    unigrams = followers(stream, [])
    total = unigrams.total() + alphabet.size
    result = [(unigrams[token] + 1) / total for token in range(alphabet.size)]
    for level, counts in enumerate(found[:7] + found[7:][-1:], 1):
        features = 1, math.log(counts.total()), len(counts) == 1, math.log(len(found) / level)
        logit = sum(w * x for w, x in zip(weights[level - 1], features, strict=True))
        share = 1 / (1 + math.exp(-logit))
        result = [
            share * counts[n] / counts.total() + (1 - share) * p for n, p in enumerate(result)
        ]
    return result
