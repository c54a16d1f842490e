"""The stages that map items to items. Each flushes its buffer when its input ends."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from shardstream.format.schema import Schema
from shardstream.integrations import RankInfo
from shardstream.loader.ranks import Worker
from shardstream.plan.rng import Draw, RandomPurpose, make_bit_generator
from shardstream.plan.rules import OrderRules
from shardstream.plan.streams import shuffle_items

Items = Iterator[Any]


@dataclass(frozen=True)
class Lane:
    """One worker's run of a stream."""

    rank: RankInfo
    worker: Worker
    seed: int
    # In an endless stream, this is the index of the pass over the source.
    epoch: int
    # Whether any stage shuffles, in which case files are shuffled and interleaved too.
    is_shuffled: bool
    # The rules under which the epoch began.
    rules: OrderRules
    # A source that knows its schemas stores them here before its first item, for `bucket`.
    schemas: list[Schema] = field(default_factory=list)

    @property
    def index(self) -> int:
        """The index of this lane among those of all ranks."""
        return self.rank.rank * self.worker.lane_count + self.worker.id

    @property
    def count(self) -> int:
        """The number of lanes on all ranks."""
        return self.rank.world_size * self.worker.lane_count

    def rotate(self, offset: int, group_size: int) -> Lane:
        """Return the lane `offset` after this one, cyclically within its `group_size` lanes."""
        group_start = self.index - self.index % group_size
        index = group_start + (self.index + offset) % group_size
        rank, worker_id = divmod(index, self.worker.lane_count)
        return replace(
            self, rank=self.rank._replace(rank=rank), worker=self.worker._replace(id=worker_id)
        )

    def make_draw(self, stage_index: int) -> Draw:
        """Return a `Draw` for this lane, epoch and `stage_index`. Each call gives new bits."""
        generator = make_bit_generator(
            self.seed, self.epoch, RandomPurpose.STAGE, self.index, stage_index
        )
        return generator.random_raw

    def __str__(self) -> str:
        return f"rank {self.rank.rank}, worker {self.worker.id}"


class Stage(NamedTuple):
    """One step of a pipeline."""

    # Includes the stage's options. States record it.
    name: str
    # Takes the input items, the lane, and the index of the stage in the pipeline.
    run: Callable[[Items, Lane, int], Iterable[Any]]
    shuffles: bool = False
    makes_batches: bool = False
    # The items that it may buffer before its first output, or None if it never drops an item.
    max_buffered_items: int | None = None


class Group(list[Any]):
    """One output of `Stream.batch`."""

    is_filler: bool = False


@dataclass(frozen=True)
class IteratorTransform:
    """A picklable `Stage.run` whose `function` needs only the items."""

    function: Callable[[Items], Iterable[Any]]

    def __call__(self, items: Items, lane: Lane, stage_index: int) -> Iterable[Any]:
        return self.function(items)


# These implement the `Stream` methods of the same names, whose arguments come first.


def map_items(function: Callable[[Any], Any], items: Items) -> Items:
    # Unlike `map`, a generator does not mistake a StopIteration in `function` for the end.
    return (function(item) for item in items)


def filter_items(predicate: Callable[[Any], object], items: Items) -> Items:
    return (item for item in items if predicate(item))


def flat_map_items(function: Callable[[Any], Iterable[Any]], items: Items) -> Items:
    return chain.from_iterable(map_items(function, items))


def batch_items(size: int, items: Items) -> Iterator[Group]:
    while True:
        group = Group(islice(items, size))
        if not group:
            return
        yield group


def sort_items(size: int, key: Callable[[Any], Any] | None, reverse: bool, items: Items) -> Items:
    for group in batch_items(size, items):
        group.sort(key=key, reverse=reverse)
        yield from group


def shuffle_lane_items(size: int, items: Items, lane: Lane, stage_index: int) -> Items:
    return shuffle_items(items, size, lane.make_draw(stage_index))
