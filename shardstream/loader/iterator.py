"""The one iteration over an epoch, which plain loops, DataLoader workers and `Loader` all run."""

import atexit
import json
import os
import weakref
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from shardstream.errors import OptionError, ShardstreamError
from shardstream.integrations import list_frameworks
from shardstream.integrations.torch import DataLoaderSettings, find_enclosing_data_loader
from shardstream.loader.consistency import check_consistency
from shardstream.loader.cursor import IterationState, SharedCursor
from shardstream.loader.items import Batch
from shardstream.loader.protocol import EpochReader, Items
from shardstream.loader.ranks import SHARDING_OVERRIDE, Worker, get_current_worker
from shardstream.loader.worker_start import ParentValue
from shardstream.plan.cursor import Cursor, flatten_state
from shardstream.ragged import ceil_div

# The settings of the plain DataLoader that iterates the dataset, if one does.
ENCLOSING_DATA_LOADER = ParentValue("data_loader", find_enclosing_data_loader)
_NO_DATA_LOADER = DataLoaderSettings(worker_count=0, batch_size=1, prefetch_factor=0)
# One batch from a DataLoader is a peek, and the second commits the iteration.
_COMMIT_BATCH_COUNT = 2


class Iteration:
    """One loop over a dataset. Creating it fixes its start, and `run` yields its items.

    Args:
        reader: Reads the dataset.
        cursor: Gives the start, and advances with the consumer.
        suspended: Keeps a stream's iterator open between two iterations.
        lane_count: The lanes of a `Loader`. With None, this process reads only its lane.
        start: Overrides the start that `cursor` gives.

    Attributes:
        state: The progress so far.
    """

    def __init__(
        self,
        reader: EpochReader,
        cursor: SharedCursor,
        suspended: SuspendedIterator,
        *,
        lane_count: int | None = None,
        start: Cursor | None = None,
    ) -> None:
        self._reader = reader
        self._cursor = cursor
        self._suspended = suspended
        self.state = self._make_state(lane_count, start)
        reader.check_start(self.state.start)

    def _make_state(self, lane_count: int | None, start: Cursor | None) -> IterationState:
        reader = self._reader
        cursor = self._cursor
        rank = reader.ranks.resolve()
        worker = Worker()
        data_loader = _NO_DATA_LOADER
        if lane_count is None:
            worker = get_current_worker()
            lane_count = worker.lane_count
            data_loader = _get_data_loader_settings()
        if worker.count:
            cursor.begin_worker_iteration()

        topology = reader.get_topology(rank, lane_count)
        start = (start or cursor.get_next_start()).with_topology(topology)
        is_continuation = (
            reader.capabilities.resumes_by_replay
            and start.steps > 0
            and cursor.restored_epoch is None
        )
        if is_continuation and len(start.segments) > 1:
            # A stream's order depends on the topology, so it cannot continue on another one.
            start = Cursor(start.epoch + 1).with_topology(topology)
            is_continuation = False

        rank_step_count = reader.count_steps(start)
        step_count = None
        min_batch_count = _COMMIT_BATCH_COUNT
        if rank_step_count is not None:
            step_count = len(range(worker.id, rank_step_count, worker.lane_count))
            batch_count = ceil_div(rank_step_count, data_loader.batch_size)
            min_batch_count = min(batch_count, min_batch_count)

        # A DataLoader prefetches from every worker, and requests one more batch from worker 0
        # when the consumer takes the first.
        peek_batch_count = data_loader.prefetch_factor
        if worker.id == 0:
            peek_batch_count += 1
            if worker.count:
                cursor.record_worker_start(start.epoch, min_batch_count)
        return IterationState(
            start,
            rank,
            worker,
            step_count=step_count,
            peek_count=peek_batch_count * data_loader.batch_size,
            continues_after_break=(
                reader.capabilities.continues_after_break and not is_framework_evaluating()
            ),
            user_move_count=cursor.user_move_count,
            is_continuation=is_continuation,
        )

    def check_ranks(self, worker_count: int) -> None:
        """Raise `OptionError` if another rank has a different plan or `worker_count`."""
        if self.state.rank.world_size == 1:
            return
        settings = {
            "num_workers": worker_count,
            **flatten_state(self._reader.dump_state(self.state.start)),
            **self._reader.describe_for_ranks(),
        }
        if not self._reader.capabilities.varies_by_epoch:
            del settings["epoch"]
        check_consistency(self.state.rank, settings)

    def run_lane(self, dataset_name: str) -> Items:
        """Yield the lane of this process, without a `Loader`. `dataset_name` is for errors."""
        reader = self._reader
        state = self.state
        reader.check_direct_iteration(state.start, state.rank, state.worker)
        # A plain loop with an explicit rank may only be inspecting that rank's data, and then
        # there are no other ranks to wait for.
        is_training = ENCLOSING_DATA_LOADER.get() or not reader.ranks.explicit_rank
        on_commit = None
        if is_training and state.worker.id == 0 and not SHARDING_OVERRIDE.get():
            on_commit = partial(self.check_ranks, state.worker.count)
        read_items = partial(
            reader.read_lane, state.start, state.rank, state.worker, state.delivered_count
        )
        return self.run(read_items, dataset_name, on_commit)

    def run(
        self,
        read_items: Callable[[], Items],
        dataset_name: str,
        on_commit: Callable[[], None] | None = None,
    ) -> Items:
        """Yield the items, count them in `state`, and advance the cursor.

        Args:
            read_items: Starts reading. It is not called if the suspended iterator can continue.
            dataset_name: The dataset's class, for errors.
            on_commit: Called once, when the iteration stops being a peek.
        """
        state = self.state
        worker = state.worker
        is_replayed = self._reader.capabilities.resumes_by_replay
        items = self._suspended.take(self._get_position_key) or read_items()
        remaining_count = state.step_count
        if remaining_count:
            remaining_count -= state.delivered_count
        # A stream's stages do not know the step of a batch, so its state is set here. The workers
        # of a finite stream end at different steps, and then only a Loader knows the step.
        start_state = ""
        if is_replayed and (remaining_count is not None or worker.lane_count == 1):
            start_state = json.dumps(self._reader.dump_state(state.start))
        is_finished = False
        is_suspended = False
        try:
            for item in islice(items, remaining_count):
                if start_state and type(item) is Batch:
                    step = worker.id + state.delivered_count * worker.lane_count
                    item.set_state(start_state, step + 1)
                state.delivered_count += 1
                # Frameworks stop after `len` items, so the code after the last yield may not run.
                is_finished = state.delivered_count == state.step_count
                if is_finished:
                    is_suspended = self._finish(items, dataset_name)
                yield item
                if state.delivered_count >= state.peek_count:
                    self._commit(on_commit)
            if not is_finished:
                is_suspended = self._finish(items, dataset_name)
            state.has_ended = True
            self._commit(on_commit)
        except GeneratorExit:
            # The consumer left early. Keeping a stream open saves the next iteration a replay.
            is_resumable = not (is_finished or state.is_peek or worker.count)
            if is_replayed and state.continues_after_break and is_resumable:
                self._suspended.put(self._get_position_key(), items)
                is_suspended = True
            raise
        finally:
            self._cursor.release(state)
            if not is_suspended:
                items.close()

    def _commit(self, on_commit: Callable[[], None] | None) -> None:
        if self.state.is_peek and on_commit:
            on_commit()
        self._cursor.commit(self.state)

    def _finish(self, items: Items, dataset_name: str) -> bool:
        """Suspend an endless stream and return True, or check that `items` is exhausted."""
        expected_count = self.state.step_count
        if expected_count is None:
            return False
        if self._reader.capabilities.resumes_by_replay:
            self._suspended.put(self._get_position_key(), items)
            return True
        item_count = self.state.delivered_count + sum(1 for _ in items)
        if item_count != expected_count:
            raise ShardstreamError(
                f"{dataset_name} gave {item_count:,} items in a pass of {expected_count:,} steps, "
                "so ranks would fall out of step. A subclass must yield one item for each that "
                "ShardDataset yields."
            )
        return False

    def _get_position_key(self) -> object:
        """Return a value that is equal for two iterations whose next item is the same."""
        state = self.state
        start = state.start
        step = start.steps + state.worker.id + state.delivered_count * state.worker.lane_count
        steps_per_epoch = self._reader.count_steps(
            Cursor(0).with_topology(start.segments[-1].topology)
        )
        position: object = (start.epoch, step, state.user_move_count)
        if steps_per_epoch:
            # An endless stream continues into the next epoch, even if a framework sets that epoch.
            position = start.epoch * steps_per_epoch + step
        return os.getpid(), state.rank, position, start.version


def is_framework_evaluating() -> bool:
    """Return whether a training framework is running its evaluation loop."""
    return any(framework.is_evaluating() for framework in list_frameworks())


def _get_data_loader_settings() -> DataLoaderSettings:
    # A DataLoader around a stream does not read the datasets inside that stream's source.
    if SHARDING_OVERRIDE.get():
        return _NO_DATA_LOADER
    settings = ENCLOSING_DATA_LOADER.get() or _NO_DATA_LOADER
    if not settings.in_order:
        raise OptionError(
            "DataLoader(in_order=False) reorders the workers' batches, so a resume would lose "
            "and repeat samples. Pass in_order=True, or use shardstream.Loader."
        )
    return settings


class SuspendedIterator:
    """Keeps a stream's iterator open between two iterations, so that the second needs no replay."""

    def __init__(self) -> None:
        self._position_key: object = None
        self._items: Items | None = None

    def take(self, get_position_key: Callable[[], object]) -> Items | None:
        """Remove the iterator, and return it if it was suspended at `get_position_key()`."""
        items = self._items
        self._items = None
        if items and self._position_key == get_position_key():
            return items
        return None

    def put(self, position_key: object, items: Items) -> None:
        """Keep `items`, whose next item is the one at `position_key`."""
        self._position_key = position_key
        self._items = items
        _owner_pids[self] = os.getpid()

    def close(self) -> None:
        """Close the iterator, which ends its threads and workers."""
        if self._items:
            self._items.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A generator cannot be pickled, so a copy starts empty and replays the stream.
        return type(self), ()


_owner_pids: weakref.WeakKeyDictionary[SuspendedIterator, int] = weakref.WeakKeyDictionary()


@atexit.register
def _close_suspended_iterators() -> None:
    # The garbage collector would close them after the modules that they need are unloaded.
    for suspended, pid in list(_owner_pids.items()):
        if pid == os.getpid():
            suspended.close()
