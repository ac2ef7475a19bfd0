"""Runs work ahead of its consumer, in order and within bounds."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_ahead(
    pool: Executor,
    work: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    max_items: int,
    slow_start: bool = False,
    weigh: Callable[[Item], float] = lambda _: 0,
    max_weight: float = float("inf"),
) -> Iterator[Result]:
    """Yield `work(item)` for each item. Results that are running or waiting number at most
    `max_items` and, beyond the first, weigh at most `max_weight`.

    With `slow_start` the window opens from one item, for a consumer that may need no more.
    """
    pending: deque[tuple[Future[Result], float]] = deque()
    window = 1 if slow_start else max_items
    weight = 0.0
    for item in items:
        item_weight = weigh(item)
        while pending and weight + item_weight > max_weight:
            weight -= pending[0][1]
            yield pending.popleft()[0].result()
        pending.append((pool.submit(work, item), item_weight))
        weight += item_weight
        while pending and (len(pending) >= window or pending[0][0].done()):
            weight -= pending[0][1]
            yield pending.popleft()[0].result()
            window = min(window + 1, max_items)
    while pending:
        yield pending.popleft()[0].result()
