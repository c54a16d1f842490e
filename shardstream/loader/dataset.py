"""The base class of `ShardDataset` and `Stream`, and the functions that operate on one.

Those classes have only documented public names. So the rest of the package reaches a dataset's
`EpochReader` and cursor through the functions below, and not through attributes.
"""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from shardstream.errors import StateError, validate_int
from shardstream.integrations import RankInfo, list_frameworks
from shardstream.integrations.torchdata import is_loading_without_iterator_state
from shardstream.loader.cursor import SharedCursor
from shardstream.loader.iterator import Iteration, SuspendedIterator
from shardstream.loader.protocol import EpochReader, Items
from shardstream.loader.ranks import SHARDING_OVERRIDE, Worker
from shardstream.loader.worker_start import WorkerArgument
from shardstream.plan.cursor import Cursor

_MAX_EPOCH = 2**62 - 1


class ResumableDataset(WorkerArgument, IterableDataset[Any]):
    """An `EpochReader` together with the cursor of the next iteration.

    Args:
        epoch_reader: Reads the items from any cursor.
        start: Where the first iteration starts.
    """

    def __init__(self, epoch_reader: EpochReader, start: Cursor) -> None:
        self._epoch_reader = epoch_reader
        self._cursor = SharedCursor(start)
        self._suspended = SuspendedIterator()
        # Set only in the copy that `iter_lane` makes.
        self._read_assigned_lane: Callable[[], Items] | None = None
        self._loader_lane_count = 1

    @property
    def epoch(self) -> int:
        """The epoch of the loop that is running, or else of the next one."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration read `epoch` from its start.

        Directly after `load_state_dict`, the state's epoch keeps the restored position, and an
        earlier epoch raises `StateError`.

        Args:
            epoch: The epoch, counted from 0.
        """
        for framework in list_frameworks():
            framework.check_use()
        # Lightning restarts a short loader within an epoch, so the loader's epoch can exceed its.
        allow_rewind = any(framework.is_setting_epoch() for framework in list_frameworks())
        self._cursor.set_epoch(validate_int("epoch", epoch, 0, _MAX_EPOCH), allow_rewind)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Make the next iteration deliver the rest of a saved epoch.

        Args:
            state: The value of `batch.state` or `Loader.state_dict()`.
            strict: If True, a state of other data or options raises `StateError`. If False, it
                moves the dataset to the start of the next epoch.
        """
        start = self._epoch_reader.load_state(state, strict)
        if start.steps:
            # This raises if the state has more steps than the epoch.
            self._epoch_reader.count_steps(start)
        else:
            # An epoch that has not begun uses the current order and all appended data.
            start = Cursor(start.epoch)
        self._cursor.restore(start, state["epoch"])

    def __len__(self) -> int:
        """The steps that each rank takes in a full epoch. A finite stream raises `TypeError`."""
        capabilities = self._epoch_reader.capabilities
        yields_samples = not (capabilities.layout or capabilities.resumes_by_replay)
        for framework in list_frameworks():
            framework.check_use()
            framework.check_len(yields_samples=yields_samples)
        return self._epoch_reader.count_rank_steps(Cursor(0))

    def __bool__(self) -> bool:
        # The default would call `__len__`, which may raise.
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._read_assigned_lane:
            return self._read_assigned_lane()
        for framework in list_frameworks():
            framework.check_use()
        self._cursor.refresh()
        override = SHARDING_OVERRIDE.get()
        if override is None:
            self._cursor.check_framework_resume()
            iterator = _StatefulIterator(self)
            if is_loading_without_iterator_state():
                # Earlier releases saved no state for a stream. torchdata skips the saved number
                # of steps only for an iterator that has no `state_dict`.
                return (item for item in iterator)
            return iterator
        # A stream replays its source, so a dataset inside one must not advance its cursor.
        start = self._cursor.get_next_start()
        if override.epoch is not None and not self._cursor.user_move_count:
            start = Cursor(override.epoch)
        if not start.steps:
            start = replace(start, version=override.version)
        return _StatefulIterator(copy_dataset(self, start))

    def _begin_iteration(self, start: Cursor | None = None) -> Iteration:
        return Iteration(self._epoch_reader, self._cursor, self._suspended, start=start)


class _StatefulIterator(Iterator[Any]):
    """An iterator with the two methods that torchdata's StatefulDataLoader calls in a worker.

    It begins at the first call of a method, because frameworks create iterators as probes.
    """

    def __init__(self, dataset: ResumableDataset) -> None:
        self._dataset = dataset
        self._iteration: Iteration | None = None
        self._items: Items | None = None
        # StatefulDataLoader requests a state at every step, so the start is serialized once.
        self._start_state = ""

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._get_iteration().run_lane(type(self._dataset).__name__)
        try:
            return next(self._items)
        except StopIteration:
            if not self._get_iteration().state.is_empty_continuation:
                raise
        # The previous loop was left at a stream's last item, so this one reads the next epoch.
        self._iteration = None
        self._items = None
        self._start_state = ""
        return next(self)

    def close(self) -> None:
        if self._items:
            self._items.close()

    def state_dict(self) -> dict[str, Any]:
        state = self._get_iteration().state
        if not self._start_state:
            self._start_state = json.dumps(self._dataset._epoch_reader.dump_state(state.start))
        return {"start": self._start_state, "yielded": state.delivered_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        start = self._dataset._epoch_reader.load_state(json.loads(state["start"]))
        iteration = self._dataset._begin_iteration(start)
        saved_topology = start.segments[-1].topology
        topology = iteration.state.start.segments[-1].topology
        if saved_topology != topology:
            raise StateError(
                f"This loader's state is for {saved_topology}, and this is {topology}. To resume "
                "on another topology, save batch.state and pass it to dataset.load_state_dict, or "
                "use shardstream.Loader."
            )
        iteration.state.delivered_count = state["yielded"]
        # If the saved iteration had ended, no item is requested that would commit this one.
        self._dataset._cursor.commit(iteration.state)
        self._iteration = iteration
        self._items = None
        self._start_state = state["start"]

    def _get_iteration(self) -> Iteration:
        if self._iteration is None:
            self._iteration = self._dataset._begin_iteration()
        return self._iteration


def get_epoch_reader(dataset: ResumableDataset) -> EpochReader:
    """Return the protocol through which `dataset` is read."""
    return dataset._epoch_reader


def get_cursor(dataset: ResumableDataset) -> SharedCursor:
    """Return the cursor that direct loops over `dataset` advance."""
    return dataset._cursor


def copy_dataset[D: ResumableDataset](
    dataset: D, start: Cursor, epoch_reader: EpochReader | None = None
) -> D:
    """Return a shallow copy of `dataset` with a new cursor at `start`.

    `epoch_reader` replaces that of `dataset` in the copy.
    """
    clone = copy.copy(dataset)
    ResumableDataset.__init__(clone, epoch_reader or dataset._epoch_reader, start)
    return clone


def register_loader(dataset: ResumableDataset, lane_count: int) -> None:
    """Prepare `dataset` for a new `Loader` with `lane_count` lanes."""
    dataset._loader_lane_count = lane_count
    dataset._epoch_reader.prepare_loader()


@contextmanager
def use_cursor(dataset: ResumableDataset, cursor: SharedCursor) -> Iterator[None]:
    """Make the methods of `dataset` move `cursor`, for the duration of the block.

    Calling them on a copy would lose the side effects of a subclass's `set_epoch`.
    """
    original_cursor = dataset._cursor
    dataset._cursor = cursor
    try:
        yield
    finally:
        dataset._cursor = original_cursor


def iter_lane(
    dataset: ResumableDataset, start: Cursor, rank: RankInfo, worker: Worker
) -> Iterator[Any]:
    """Return the items of `worker` on `rank` from `start` on, without moving any cursor.

    They pass through `dataset.__iter__`, so that a subclass can change them.
    """
    clone = copy_dataset(dataset, start)
    clone._read_assigned_lane = partial(dataset._epoch_reader.read_lane, start, rank, worker)
    return iter(clone)
