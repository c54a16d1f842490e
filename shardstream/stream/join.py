"""Ranks agreeing on where a stream ends, one round of steps ahead of the training loop.

In each round, every rank publishes how many items it has buffered, up to two rounds' worth. While
any rank has that many, all take one round's steps. Otherwise all take as many steps as the rank
with the largest count. The outcome depends only on the items, so a replay gives the same steps.
"""

import pickle
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any

from shardstream.integrations import RankInfo
from shardstream.stream.exchange import Exchange
from shardstream.stream.pad_steps import copy_first_row, mark_as_filler, split_items


def equalize_steps(items: Generator[Any], rank: RankInfo, round_steps: int) -> Generator[Any]:
    """Yield the `items` of `rank` in as many steps as every other rank takes.

    The ranks exchange their counts once every `round_steps` steps.
    """
    with closing(items), Exchange(rank) as exchange:
        yield from _run_rounds(items, exchange, round_steps)


def _run_rounds(items: Iterator[Any], exchange: Exchange, round_steps: int) -> Iterator[Any]:
    capacity = 2 * round_steps
    buffered = list(islice(items, capacity))
    # One item is read for each that is yielded, so that no step waits for a whole round of them.
    prefetched: list[Any] = []
    filler_template = None
    exchange.send_count(0, len(buffered))
    for round_index in count():
        counts = exchange.receive_counts(round_index)
        max_count = max(counts)
        if round_index == 0 and max_count > 0:
            filler_template = _make_filler_template(exchange, buffered, min(counts) == 0)
        if 0 < len(buffered) < max_count:
            buffered = split_items(buffered, max_count)
        step_count = round_steps if max_count == capacity else max_count
        round_items = buffered[:step_count]
        buffered = buffered[step_count:]
        if max_count < capacity:
            exchange.end()
        else:
            # The next round's count is sent now, so that no rank waits for it.
            buffered += [*prefetched, *islice(items, round_steps - len(prefetched))]
            prefetched = []
            exchange.send_count(round_index + 1, len(buffered))
        for item in round_items:
            yield item
            prefetched += islice(items, 1)
        for _ in range(step_count - len(round_items)):
            yield mark_as_filler(copy_first_row(filler_template))
        if exchange.has_ended:
            return


def _make_filler_template(exchange: Exchange, items: list[Any], is_any_rank_empty: bool) -> Any:
    """Return the item that this rank's fillers copy. A rank without `items` receives one."""
    if not items:
        return pickle.loads(exchange.receive_item())
    # An item that cannot be marked raises now, and not at the end of the epoch.
    mark_as_filler(copy_first_row(items[0]))
    if is_any_rank_empty:
        exchange.send_item(pickle.dumps(copy_first_row(items[0])))
    return copy_first_row(items[0])
