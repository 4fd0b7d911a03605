"""What the results show, as sentences of plain text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from jaxlm.bench.report import scores, series
from jaxlm.bench.report.series import Crossover, Curve, Row
from jaxlm.bench.report.tables import figure, per_second, percent
from jaxlm.bench.results import FAILED, OUT_OF_MEMORY, REHEARSAL, Measurement, Run

# The most things that the opening describes one by one, and that a sentence lists.
_FEW = 3
# Below this share of its roofline, a call's time is not explained by the limit that binds.
_BOUND = 0.5


def findings(runs: Mapping[str, Run]) -> list[str]:
    """Return the chief findings of some runs, each as a sentence or two. Runs on the host."""
    found = series.rows(runs)
    works, peers = series.works(found), [*_peers(found)]
    batched = [work for work in works if series.is_batched(work[0].result)]
    told = {id(row.result) for row, _ in series.against_fastest_peers(found)}
    for curve in (curve for work in batched for curve in series.curves(work)):
        told |= {id(m) for m in (*curve.points, *series.loops(curve, found).values())}
    others = [work for work in works if not any(id(row.result) in told for row in work)]
    if len(batched) > _FEW:
        batched = sorted(batched, key=lambda work: "score" not in work[0].result.work)[:2]
    if len(others) > _FEW:
        others = [] if batched or peers else sorted(others, key=_spread, reverse=True)[:_FEW]
    chosen = batched + others
    return [
        *(sentence for work in chosen for sentence in _work(work, found)),
        *_devices(chosen, found),
        *peers,
        *_targets(found),
        *_failures(found),
    ]


def of_study(found: list[Row]) -> list[str]:
    """Return the findings of each curve in one study. Its races need only their table."""
    sentences = []
    for work in (work for work in series.works(found) if work[0].result.size is not None):
        sentences += [*_work(work, found), *map(_crossover, series.crossovers(work))]
        if (work[0].result.study, work[0].result.axis) == ("counting", "tokens"):
            sentences += [text for curve in series.curves(work) for text in _growth(curve)]
    return sentences


def _work(work: list[Row], found: list[Row]) -> Iterator[str]:
    for rows in series.grouped(work, lambda row: row.place).values():
        curves = series.curves(rows)
        if (
            all(len(curve.points) == 1 for curve in curves)
            and len({r.result.size for r in rows}) < 2
        ):
            yield _race(rows)
        elif not series.is_batched(rows[0].result):
            yield _trend(rows)
        elif len(curves) == 1:
            yield _batching(curves[0], found)
        else:
            yield _sweep(curves, found)


def _batching(curve: Curve, found: list[Row]) -> str:
    best, loops = curve.best, series.loops(curve, found)
    rivals = {f"the {name}": loops.get(name) for name in ("jitted loop", "compiled loop")}
    if not rivals["the jitted loop"] and best is not curve.points[0]:
        rivals = {f"at {_at(curve.points[0])}": curve.points[0]} | rivals
    gains = [f"{figure(best.rate / m.rate)} times as fast as {n}" for n, m in rivals.items() if m]
    gain = f", which is {_listed(gains)}" if gains else ""
    if curve.level is None:
        level = f"The rate is still rising at {_at(curve.points[-1])}, the largest size measured."
    elif curve.level is curve.points[0]:
        level = "Larger batches gain little or nothing."
    else:
        level = f"The rate levels off at {_at(curve.level)}."
    why = _why(curve.points[0], curve.points[-1] if best is curve.points[0] else best)
    return (
        f"{_subject(best, curve.place)} reaches {per_second(best)} at {_at(best)}{gain}. "
        f"{level}{why}"
    )


def _sweep(curves: list[Curve], found: list[Row]) -> str:
    """Summarise several systems' curves by the fastest, the slowest and the range of the gains."""
    slowest, *_, fastest = sorted(curves, key=lambda curve: curve.best.rate)
    text = (
        f"{_subject(fastest.best, fastest.place)} is fastest with “{fastest.system}”, at "
        f"{per_second(fastest.best)} and {_at(fastest.best)}. The slowest of the {len(curves)} "
        f"variants, “{slowest.system}”, reaches {per_second(slowest.best)}."
    )

    def some(count: int) -> str:
        return "all of them" if count == len(curves) else f"{count} of them"

    if long := [curve for curve in curves if len(curve.points) > 1]:
        loop = series.loops(fastest, found).get("jitted loop")
        gains = _range(figure, [c.best.rate / (loop or c.points[0]).rate for c in long])
        rival = "the jitted loop" if loop else "its smallest"
        text += f" A variant's best batch is {gains} times as fast as {rival}."
        levels = [curve.level.size or 0 for curve in long if curve.level]
        rising, ends = len(long) - len(levels), []
        if levels:
            sizes = _range("{:,}".format, levels)
            ends.append(f"levels off at {sizes} {fastest.best.axis} for {some(len(levels))}")
        if rising:
            ends.append(f"is still rising at the largest size for {some(rising)}")
        text += f" The rate {_listed(ends)}."
    return text + _why(fastest.points[0], fastest.best, whose="The fastest variant's")


def _why(*points: Measurement, whose: str = "Its") -> str:
    """Return a space and a sentence that names the limit at each point, if they have rooflines."""
    known = {m.size: m for m in points if m.roofline and m.share}
    if not known:
        return ""
    clauses = [
        f"{_limit(m)}{f' at {_at(m)}' if len(known) > 1 else ''} ({percent(m.share or 0)} reached)"
        for m in known.values()
    ]
    low = [m for m in known.values() if round(m.share or 0, 2) < _BOUND]
    where = "" if len(low) in (0, len(known)) else f" at {_at(low[0])}"
    caution = f", so most of the time{where} goes to other costs" if low else ""
    return f" {whose} tightest limit is {_listed(clauses)}{caution}."


def _limit(m: Measurement) -> str:
    roofline = m.roofline
    assert roofline
    if roofline.limit != "memory":
        return roofline.limit
    streaming = roofline.cost.bytes / roofline.bytes_per_second
    return "memory lookups" if roofline.floors["memory"] > streaming else "memory bandwidth"


def _race(rows: list[Row]) -> str:
    fastest, *others = sorted(rows, key=lambda row: -row.result.rate)
    m, subject = fastest.result, _subject(fastest.result, fastest.place)
    at = "" if m.size is None else f" at {_at(m)}"
    why = _why(m)
    if not others:
        return f"{subject} runs at {per_second(m)}{at}.{why}"
    rival, role = fastest.baseline, "the baseline"
    if rival is None or rival is m:
        rival, role = others[0].result, "the next fastest"
    middle, low, _ = series.lead(m, rival)
    doubt = "" if low > 1 else ", although their samples overlap"
    return (
        f"{subject}{at} is fastest with “{m.system}”, at {per_second(m)}, which is "
        f"{figure(middle)} times as fast as {role}, “{rival.system}”{doubt}.{why}"
    )


def _trend(rows: list[Row]) -> str:
    """Describe curves over an axis that is not a batch size."""
    first, *_, last = series.grouped(sorted(rows, key=_size), _size).values()
    if len(curves := series.curves(rows)) > 1:
        return " ".join(map(_race, (first, last)))
    start, end, best = first[0].result, last[0].result, curves[0].best
    peak = "" if best in (start, end) else f", with a peak of {per_second(best)} at {_at(best)}"
    return (
        f"{_subject(start, rows[0].place)} goes from {per_second(start)} at {_at(start)} to "
        f"{per_second(end)} at {_at(end)}{peak}.{_why(start, end)}"
    )


def _growth(curve: Curve) -> Iterator[str]:
    for small, large in pairwise(curve.points):
        costs = [f"{figure(large.seconds / small.seconds)} times the time"]
        if (less := small.typical("peak_bytes")) and (more := large.typical("peak_bytes")):
            costs.append(f"{figure(more / less)} times the memory")
        step = f"{large.items:,} tokens instead of {small.items:,}"
        yield f"On the {curve.place}, {step} take {_listed(costs)}."


def _devices(chosen: list[list[Row]], found: list[Row]) -> Iterator[str]:
    if not any(row.measured and row.result.device not in ("cpu", REHEARSAL) for row in found):
        yield "No GPU or TPU was measured."
    for work in chosen or series.works(found)[:_FEW]:
        swept = len({row.result.size for row in work}) > 1
        pairs = series.grouped(
            series.crossovers(work), lambda c: (c.accelerator.place, c.cpu.place)
        )
        for (accelerator, cpu), group in pairs.items():
            if len(group) == 1:
                yield _crossover(group[0])
                continue
            sizes = [each.start.size for each in group if each.start]
            text = f"In “{work[0].result.work}”, the {accelerator} is ahead of the {cpu} for "
            text += f"{len(sizes)} of {len(group)} variants"
            if sizes and swept:
                text += f", starting at {_range('{:,}'.format, sizes)} {work[0].result.axis}"
            ratios = _range(figure, [each.ratio for each in group])
            end = " at the largest size" if swept else ""
            yield f"{text}. It is {ratios} times as fast{end}."


def _crossover(each: Crossover) -> str:
    last, cpu = each.last, each.cpu.place
    system = "" if last.system == "jaxlm" else f" with “{last.system}”"
    subject = f"In “{last.work}”{system}, the {each.accelerator.place}"
    speed = f"{figure(each.ratio)} times as fast"
    if last.size is None:
        return f"{subject} is {speed} as the {cpu}."
    if each.start is None:
        return f"{subject} is behind the {cpu} at {_at(last)}, where it is {speed}."
    if each.start is last:
        return f"{subject} is ahead of the {cpu} at {_at(last)}, the largest size, and {speed}."
    return f"{subject} is ahead of the {cpu} from {_at(each.start)} on, and {speed} at {_at(last)}."


def _peers(found: list[Row]) -> Iterator[str]:
    places = series.grouped(series.against_fastest_peers(found), lambda pair: pair[0].place)
    for place, pairs in places.items():
        wins = [middle for _, (middle, low, _) in pairs if low > 1]
        losses = [
            f"“{row.result.work}” ({row.result.system}: {figure(1 / middle)} times as fast)"
            for row, (middle, _, high) in sorted(pairs, key=lambda pair: pair[1])
            if high < 1
        ]
        races = f"{len(wins)} of {len(pairs)} {'races' if len(pairs) > 1 else 'race'}"
        text = f"On the {place}, jaxlm beats the fastest peer in {races}"
        text += f", where it is {_range(figure, wins)} times as fast." if wins else "."
        if ties := len(pairs) - len(wins) - len(losses):
            text += f" The samples are too close to tell in {ties}."
        yield text + (f" It loses in {_listed(losses, len(losses))}." if losses else "")


def _targets(found: list[Row]) -> Iterator[str]:
    verdicts = [(row.result, scores.meets_target(row.result)) for row in found if row.measured]
    if judged := [(m, met) for m, met in verdicts if met is not None]:
        missed = [f"“{m.system}”" for m, met in judged if not met]
        text = f"The models meet {len(judged) - len(missed)} of {len(judged)} targets for quality."
        yield text + (f" The target is missed by {_listed(missed)}." if missed else "")


def _failures(found: list[Row]) -> Iterator[str]:
    for status, verb in (OUT_OF_MEMORY, "did not fit in memory"), (FAILED, "failed"):
        if names := [_name(row) for row in found if row.result.status == status]:
            count = "One measurement" if len(names) == 1 else f"{len(names)} measurements"
            yield f"{count} {verb}: {_listed(names)}."


def _name(row: Row) -> str:
    m = row.result
    system = "" if m.system in ("", "jaxlm") else f" with “{m.system}”"
    at = "" if m.size is None else f" at {_at(m)}"
    return f"“{m.work or m.study}”{system}{at} on the {row.place}"


def _subject(m: Measurement, place: str) -> str:
    return f"On the {place}, “{m.work.removesuffix(' by batch')}”"


def _at(m: Measurement) -> str:
    """Return a phrase such as `16 tokens a call`, `64 hidden units` or `order 5`."""
    noun, space, rest = (m.axis or "size").partition(" ")
    if not noun.endswith("s") and (" " in rest or not rest.endswith("s")):
        return f"{m.axis or 'size'} {m.size:,}"
    return f"{m.size:,} {noun.removesuffix('s') if m.size == 1 else noun}{space}{rest}"


def _size(row: Row) -> int:
    return row.result.size or 0


def _spread(work: list[Row]) -> float:
    return max(row.result.rate for row in work) / min(row.result.rate for row in work)


def _range(show: Callable[[Any], str], values: Sequence[Any]) -> str:
    return " to ".join(dict.fromkeys(map(show, (min(values), max(values)))))


def _listed(items: Iterable[str], most: int = _FEW) -> str:
    names = [*items]
    if len(names) > most + 1:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
