"""The sources of a stream's items, and the partition that each lane reads."""

import io
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextvars import copy_context
from itertools import islice, repeat
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from shardstream.errors import OptionError
from shardstream.format.wire import compute_hex_hash
from shardstream.integrations import RankInfo
from shardstream.integrations.torch import fetch_with_worker_check, find_enclosing_data_loader
from shardstream.loader.dataset import ResumableDataset
from shardstream.loader.ranks import SHARDING_OVERRIDE, ShardingOverride, get_rank_override
from shardstream.plan.rules import OrderRules
from shardstream.read.dataset import ShardDataset
from shardstream.read.random_access import RandomAccessDataset
from shardstream.read.reader import get_dataset_reader
from shardstream.stream.stages import Items, Lane

Split = Literal["auto", "all", "workers", "none"]
# A digest covers this many items of each container, to this depth.
_DIGEST_ITEMS = 16
_DIGEST_DEPTH = 3


class Partition(NamedTuple):
    """Part `index` of `count` equal parts of a source."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


class StreamSource(ABC):
    """Yields one partition of the data for each lane.

    All streams that are derived from a source share it, so a single-pass source is read by only
    one of them.
    """

    # The subject of error messages.
    name = "The source"
    is_shuffled = False
    # Whether the partitions depend on file sizes that state version 1 did not fetch.
    is_split_by_size = False
    # Whether it can be read only once, and by one process.
    is_single_pass = False
    # Whether it is a pipe, which all ranks of a job may have inherited.
    is_pipe = False
    # User code may query its worker or rank, and so partition the data itself.
    runs_user_code = False

    def __init__(self) -> None:
        self._was_read = False

    @abstractmethod
    def _read(self, lane: Lane, partition: Partition, split: Split) -> Items:
        """Return the items of `partition` for one pass of `lane`."""

    @abstractmethod
    def describe(self, rules: OrderRules) -> str:
        """Return the text that identifies the data in a state with the version of `rules`."""

    def compute_digest(self) -> str | None:
        """Return a digest of some items, if they can be read without side effects."""
        return None

    def _require_explicit_split(self, lane: Lane, split: Split) -> None:
        """Raise for a source of which it is unknown whether every rank has all of it."""
        if split == "auto" and lane.rank.world_size > 1:
            raise OptionError(
                f"{self.name} may split itself across the {lane.rank.world_size} ranks, and "
                'splitting it again would lose samples. Pass split="all" to the Stream if every '
                'rank gets all of the data, or split="workers" if it is this rank\'s own.'
            )

    def prepare(self, lane: Lane, split: Split) -> Partition:
        """Return the partition of `lane` under `split`. Raise if it would lose or repeat items."""
        if self.is_single_pass and lane.worker.count:
            raise OptionError(
                f"{self.name} can be read only by one process, so workers cannot share it. Use "
                "num_workers=0, or pass files, a list or a function that returns a new iterator."
            )
        if self.is_single_pass and self._was_read:
            raise OptionError(
                f"{self.name} can be read only once, and has been. For more passes, pass files, a "
                "list or a function that returns a new iterator."
            )
        if self.is_pipe and lane.rank.world_size > 1 and split in ("auto", "all"):
            raise OptionError(
                f"{self.name} cannot be shared by {lane.rank.world_size} ranks. Pass files or, if "
                'each rank has a separate pipe with different samples, pass split="none".'
            )
        if split in ("auto", "all"):
            return Partition(lane.index, lane.count)
        if split == "workers":
            return Partition(lane.worker.id, lane.worker.lane_count)
        return Partition(0, 1)

    def read_items(self, lane: Lane, split: Split) -> Items:
        """Yield one pass of the items that `lane` reads under `split`."""
        partition = self.prepare(lane, split)
        self._was_read = True
        items = self._read(lane, partition, split)
        if self.runs_user_code:
            items = self._isolate_sharding(items, lane, split, partition)
        yield from items

    def _isolate_sharding(
        self, items: Items, lane: Lane, split: Split, partition: Partition
    ) -> Items:
        """Yield `items` in a context in which no nested dataset partitions itself again."""
        rank = get_rank_override()
        if partition.count > 1:
            rank = lane.rank if split == "workers" else RankInfo(0, 1)
        epoch = lane.epoch if lane.rules.advances_nested_datasets else None
        context = copy_context()
        context.run(SHARDING_OVERRIDE.set, ShardingOverride(rank, epoch, lane.rules.state_version))
        # The override applies only while the source runs, and not to the consumer of its items.
        isolated_items = map(context.run, repeat(next), repeat(items))
        # Loader hides its workers from `get_worker_info`, but a DataLoader does not.
        if split != "none" and lane.worker.count > 1 and get_worker_info():
            first_items, reads_worker_info = fetch_with_worker_check(isolated_items)
            if reads_worker_info:
                raise OptionError(
                    f"{self.name} calls get_worker_info(), so it may split itself, "
                    "and splitting it again would lose samples. Read the stream through "
                    'shardstream.Loader or, if the source does split itself, pass split="none".'
                )
            yield from first_items
        yield from isolated_items


class IterableSource(StreamSource):
    """`source` is an iterable, or a function that returns one. Lanes take items round-robin."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._is_factory = callable(source) and not isinstance(source, Iterable)
        is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if isinstance(source, str | bytes) or not (self._is_factory or is_iterable):
            raise OptionError(
                f"A Stream takes an iterable, or a function that returns one, not {source!r:.60}. "
                "For files, use Stream.from_corpus or Stream.from_webdataset."
            )
        self._source = source
        self._had_items = False
        self.name = "Standard input" if source is sys.stdin else f"A {type(source).__name__}"
        self.is_single_pass = isinstance(source, Iterator)
        is_unseekable = isinstance(source, io.IOBase) and not source.seekable()
        self.is_pipe = is_unseekable or source is sys.stdin
        self.runs_user_code = not isinstance(source, list | tuple | range)

    def __getstate__(self) -> dict[str, Any]:
        if (
            self.is_single_pass
            and get_spawning_popen() is not None
            and find_enclosing_data_loader()
        ):
            # An iterator may not be picklable, and `prepare` rejects it in the worker anyway.
            return {**vars(self), "_source": None}
        return vars(self)

    def describe(self, rules: OrderRules) -> str:
        if isinstance(self._source, Sequence):
            return f"{len(self._source)} items"
        return "an iterable"

    def compute_digest(self) -> str | None:
        if self.runs_user_code:
            return None
        return compute_hex_hash(repr(_summarize_value(self._source, _DIGEST_DEPTH)).encode())

    def _read(self, lane: Lane, partition: Partition, split: Split) -> Items:
        source = self._source() if self._is_factory else self._source
        if isinstance(source, Set) and partition.count > 1:
            raise OptionError("A set has another order in each process. Pass sorted(items).")
        if isinstance(source, ShardDataset | RandomAccessDataset):
            lane.schemas[:] = get_dataset_reader(source).collator.schemas
        if self.runs_user_code and not isinstance(source, ResumableDataset | RandomAccessDataset):
            self._require_explicit_split(lane, split)
        if hasattr(source, "set_epoch"):
            source.set_epoch(lane.epoch)
        items = iter(source)
        # Every lane reads the first item, to detect an iterator that an earlier pass exhausted.
        first_items = list(islice(items, 1))
        if self._had_items and not first_items:
            raise OptionError(
                f"{self.name} gave items in the last pass and none in this one, so it cannot be "
                "read twice. Pass a list, or a function that returns a new iterator."
            )
        self._had_items = bool(first_items)
        if partition.index == 0:
            yield from first_items
        yield from islice(items, (partition.index - 1) % partition.count, None, partition.count)


def _summarize_value(value: Any, depth: int) -> Any:
    """Return a bounded excerpt of `value` whose `repr` is the same in every process."""
    if isinstance(value, str | bytes):
        return value[:1024]
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.reshape(-1)[:_DIGEST_ITEMS].tolist()
    if depth and isinstance(value, Mapping):
        # The order of keys may come from a set.
        values = (value[key] for key in sorted(key for key in value if isinstance(key, str)))
        return [_summarize_value(item, depth - 1) for item in islice(values, _DIGEST_ITEMS)]
    if depth and isinstance(value, list | tuple | range):
        stride = len(value) // _DIGEST_ITEMS + 1
        return [_summarize_value(item, depth - 1) for item in value[::stride]]
    return None
