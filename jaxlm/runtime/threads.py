"""Run work that releases the GIL on all the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(function: Callable[..., Any], items: Sequence[Any], *others: Iterable[Any]) -> list[Any]:
    """Like `map`, in threads. The results are in order."""
    if len(items) < 2:
        return list(map(function, items, *others))
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, items, *others))


def streamed(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int | None = None
) -> Iterator[Any]:
    """Like `each`, but lazy: only a few items are taken ahead of the results."""
    workers = workers or cores()
    with ThreadPoolExecutor(workers) as pool:
        for future in prefetch((pool.submit(function, item) for item in items), 2 * workers):
            yield future.result()


def prefetch(items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Yield each item only after `ahead` later ones have been produced, so that work overlaps."""
    pending: deque[Any] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > ahead:
            yield pending.popleft()
    yield from pending


def slices(size: int) -> list[slice]:
    """Cut `size` rows into one or more slices whose temporary arrays fit in the cache."""
    step = 1 << 16
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]
