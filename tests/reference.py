"""The smoothers' formulas with dictionaries and loops, sharing nothing with the library."""

import math
from collections import Counter, defaultdict
from fractions import Fraction

START, END = "<s>", 0


def ngrams(sentences, order):
    counts = Counter()
    for sentence in sentences:
        tokens = (START, *sentence, END)
        for stop in range(2, len(tokens) + 1):
            for start in range(max(stop - order, 0), stop):
                counts[tokens[start:stop]] += 1
    return counts


class Reference:
    def __init__(self, sentences, size, order, smoothing, parameters=None):
        self.size, self.order, self.smoothing = size, order, smoothing
        default = {"add-k": 1, "interpolated": 0.7, "dirichlet": 1}.get(smoothing, 0.75)
        self.parameters = parameters or [default] * order
        counts = ngrams(sentences, order)
        if smoothing.endswith("kneser-ney"):
            before = Counter(gram[1:] for gram in counts)
            counts = {
                gram: count if len(gram) == order or gram[0] == START else before[gram]
                for gram, count in counts.items()
            }
        self.after = defaultdict(dict)
        for gram, count in counts.items():
            self.after[gram[:-1]][gram[-1]] = count
        self.discounts = [
            discounts(Counter(count for gram, count in counts.items() if len(gram) == n + 1))
            for n in range(order)
        ]

    def prob(self, h, w):
        after, x = self.after.get(h, {}), self.parameters[len(h)]
        c, total = after.get(w, 0), sum(after.values())
        if self.smoothing == "add-k":
            return (c + x) / (total + x * self.size)
        lower = self.prob(h[1:], w) if h else 1 / self.size
        if total == 0:
            return lower
        match self.smoothing:
            case "mle":
                return c / total
            case "interpolated":
                return x * c / total + (1 - x) * lower
            case "dirichlet":
                return (c + x * lower) / (total + x)
            case "witten-bell":
                return (c + len(after) * lower) / (total + len(after))
            case "absolute" | "kneser-ney":
                return (max(c - x, 0) + x * len(after) * lower) / total
        d = [0, *self.discounts[len(h)]]
        return (c - d[min(c, 3)] + sum(d[min(n, 3)] for n in after.values()) * lower) / total

    def log_probs(self, sentences):
        result = []
        for sentence in sentences:
            tokens = (START, *sentence, END)
            for t in range(1, len(tokens)):
                p = self.prob(tokens[max(t - self.order + 1, 0) : t], tokens[t])
                result.append(math.log(p) if p else -math.inf)
        return result


def discounts(n):
    if n[1] and n[2] and n[3]:
        y = Fraction(n[1], n[1] + 2 * n[2])
        d = [k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3)]
        if all(0 < value <= k for k, value in enumerate(d, 1)):
            return [float(value) for value in d]
    return [0.5, 1, 1.5]


def stream(sentences):
    return [token for sentence in sentences for token in (*sentence, END)]
