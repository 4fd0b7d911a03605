"""ARPA's back-off rule with a dictionary, sharing nothing with the library."""

import math
import re


def parse(text):
    """Each n-gram's log10 probability and back-off weight."""
    grams, order = {}, 0
    for line in re.split("[\r\n]", text[re.search(r"^\ufeff?\\data\\\s", text, re.M).end() :]):
        fields = re.findall("[^ \t\0]+", line)
        if found := re.fullmatch(r"\\(\d+)-grams:", line.strip()):
            order = int(found[1])
        elif order and fields and line.strip() != "\\end\\":
            backoff = float(fields[order + 1]) if len(fields) > order + 1 else 0
            grams[tuple(fields[1 : order + 1])] = min(float(fields[0]), 0), backoff
    return grams, order


def score(text, sentences, bos=True, eos=True):
    """Natural logs."""
    grams, order = parse(text)
    unknown = "<UNK>" if ("<UNK>",) in grams and ("<unk>",) not in grams else "<unk>"
    grams.setdefault((unknown,), (-100, 0))

    def log10(gram):
        if gram in grams:
            return grams[gram][0]
        return grams.get(gram[:-1], (0, 0))[1] + log10(gram[1:])

    totals = []
    for sentence in sentences:
        known = (w if (w,) in grams else unknown for w in re.findall("[^ \t]+", sentence))
        words = ("<s>" if bos else None, *known, *["</s>"] * eos)
        spans = (words[max(n - order + 1, 0) : n + 1] for n in range(1, len(words)))
        totals.append(sum(map(log10, spans)) * math.log(10))
    return totals


def write(grams, order):
    orders = [[gram for gram in grams if len(gram) == n] for n in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(some)}" for n, some in enumerate(orders, 1))]
    for n, some in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [f"{grams[g][0]}\t{' '.join(g)}" + f"\t{grams[g][1]}" * (n < order) for g in some]
    return "\n".join([*lines, "", "\\end\\", ""])


def is_sorted(text):
    """Whether each section lists its n-grams in the order of the unigrams."""
    grams = [*parse(text)[0]]
    ranks = {gram[0]: rank for rank, gram in enumerate(grams) if len(gram) == 1}
    return grams == sorted(grams, key=lambda gram: (len(gram), [ranks[word] for word in gram]))
