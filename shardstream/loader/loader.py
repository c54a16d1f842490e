"""`Loader`: a dataset as a training loop should see it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import torch

from shardstream.errors import OptionError, validate_int
from shardstream.integrations import list_frameworks
from shardstream.loader.cursor import IterationState
from shardstream.loader.dataset import (
    ResumableDataset,
    copy_dataset,
    get_cursor,
    get_epoch_reader,
    register_loader,
    use_cursor,
)
from shardstream.loader.items import supports_async_copy
from shardstream.loader.iterator import Iteration, SuspendedIterator, is_framework_evaluating
from shardstream.loader.prefetch import Prefetcher
from shardstream.loader.protocol import EpochReader
from shardstream.loader.updates import Update
from shardstream.plan.cursor import Cursor


class _BreakPosition(NamedTuple):
    """Where a loop was left early. It is valid while the cursor still has `cursor_key`."""

    position: Cursor
    cursor_key: object


class Loader:
    """Prefetches a dataset, counts what reached the training loop, and advances by epochs.

    It wraps a DataLoader and is not one, so that frameworks do not shard it again. Each Loader has
    a separate position, which starts where the dataset's latest loop ended.

    Args:
        dataset: A `ShardDataset`, or a `Stream`, on whose end the ranks then agree.
        num_workers: Processes that read and run `transform`. With 0, a thread reads.
        transform: A function applied to each batch or sample. What it draws from the global
            generators of torch, NumPy and `random` is fixed by the seed, the epoch and the batch.
        device: Move each batch there, without blocking if it is an accelerator.
        pin_memory: Pin batches, if there is an accelerator. By default, when `device` is one.
        multiprocessing_context: How workers start, as for a DataLoader.
        strict: What `load_state_dict` does by default, for frameworks that call it themselves.
    """

    def __init__(
        self,
        dataset: ResumableDataset,
        *,
        num_workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        strict: bool = True,
    ) -> None:
        if not isinstance(dataset, ResumableDataset):
            raise OptionError(
                f"Loader takes a ShardDataset or a Stream, not a {type(dataset).__name__}."
            )
        self.dataset: Any = dataset
        self._cursor = get_cursor(dataset).make_loader_cursor(is_framework_evaluating())
        self._strict = strict
        if device is not None:
            device = torch.device(device)
        if pin_memory is None:
            pin_memory = supports_async_copy(device)
        worker_count = validate_int("num_workers", num_workers, 0)
        self._lane_count = max(worker_count, 1)
        register_loader(dataset, self._lane_count)
        self._prefetcher = Prefetcher(
            worker_count, transform, pin_memory, device, multiprocessing_context
        )
        self._suspended = SuspendedIterator()
        # The open iterations, oldest first. Each has its `delivered_count` at the time when a later
        # one superseded it, or -1.
        self._open_iterations: dict[IterationState, int] = {}
        self._break_position: _BreakPosition | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the loop that is running, or else of the next one."""
        return self._cursor.epoch

    @property
    def sampler(self) -> Loader:
        """Lightning sets the epoch through `loader.sampler.set_epoch`."""
        return self

    @property
    def _reader(self) -> EpochReader:
        return get_epoch_reader(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """As `ShardDataset.set_epoch`. Without it, each full loop advances to the next epoch.

        Args:
            epoch: The epoch, counted from 0.
        """
        with use_cursor(self.dataset, self._cursor):
            self.dataset.set_epoch(epoch)
        self._break_position = None
        start = self._cursor.get_next_start()
        # A restored position survives `set_epoch`, and the framework must count from there.
        if start.steps and self._reader.count_steps(start) is not None:
            for framework in list_frameworks():
                remaining_count = self._reader.count_rank_steps(start, self._lane_count)
                framework.align_progress(len(self) - remaining_count)

    def __len__(self) -> int:
        """The steps that each rank takes in a full epoch. A finite stream raises `TypeError`."""
        # Lightning calls `len` before it counts its optimizer steps, which depend on this.
        self._configure_accumulation()
        count_steps = partial(self._reader.count_rank_steps, Cursor(0))
        # It is also the last call before Lightning decides whether to load the saved state.
        for framework in list_frameworks():
            framework.reopen_epoch(count_steps)
        return int(count_steps())

    def __bool__(self) -> bool:
        # The default would call `__len__`, which may raise.
        return True

    def steps_left(self) -> int:
        """Return the steps that remain of the loop that is running, or else of the next one."""
        start = self._get_loop_position() or self._cursor.get_next_start()
        return int(self._reader.count_rank_steps(start, self._lane_count))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last item that the loop took. All ranks give the same.

        A finished peek, such as `next(iter(loader))`, does not count: the next loop repeats it.
        """
        position = (
            self._get_loop_position() or self._get_break_position() or self._cursor.get_next_start()
        )
        return self._reader.dump_state(position)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool | None = None) -> None:
        """As `ShardDataset.load_state_dict`.

        Args:
            state: The value of `batch.state` or `state_dict()`.
            strict: Whether a state of other data or options raises. By default, the Loader's.
        """
        if strict is None:
            strict = self._strict
        with use_cursor(self.dataset, self._cursor):
            self.dataset.load_state_dict(state, strict=strict)
        self._open_iterations = {}

    def updates(self) -> Iterator[Update]:
        """Yield this rank's batches for each optimizer step. It advances like any other loop.

        An update has `ceil(global_batches / ranks)` batches, or else `step_multiple`. Each takes
        one small all-reduce, so every rank must run the loop.
        """
        return self._iterate(yields_updates=True)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(yields_updates=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open_iterations": {}, "_break_position": None}

    def _iterate(self, yields_updates: bool) -> Iterator[Any]:
        # A generator runs nothing until `next`, and Lightning calls `iter` before `set_epoch`.
        for framework in list_frameworks():
            framework.check_loop(yields_updates=yields_updates)
        while True:
            with self._open_iteration() as (state, items):
                if yields_updates:
                    yield from _group_updates(state, items)
                else:
                    yield from self._apply_framework_weights(state, items)
            if not state.is_empty_continuation:
                return

    def _apply_framework_weights(
        self, state: IterationState, items: Iterator[Any]
    ) -> Iterator[Any]:
        loss_scale = self._configure_accumulation()
        if loss_scale:
            return _iter_weighted_batches(state, items, loss_scale)
        return items

    def _configure_accumulation(self) -> int | None:
        """Make a framework accumulate full updates, and return what it divides each loss by."""
        if not self._reader.capabilities.global_batches:
            return None
        step_count = self._reader.count_update_steps()
        for framework in list_frameworks():
            loss_scale = framework.configure_accumulation(step_count)
            if loss_scale:
                return loss_scale
        return None

    @contextmanager
    def _open_iteration(self) -> Iterator[tuple[IterationState, Iterator[Any]]]:
        reader = self._reader
        prefetcher = self._prefetcher
        self._set_framework_epoch()
        iteration = Iteration(reader, self._cursor, self._suspended, lane_count=self._lane_count)
        state = iteration.state
        framework_queue = _find_framework_queue()
        if framework_queue is not None:
            state.prefetched = framework_queue
        iteration.check_ranks(prefetcher.worker_count)

        # Workers get a copy, which later changes to the dataset's attributes do not affect.
        read_lanes = partial(prefetcher.read, copy_dataset(self.dataset, state.start), state.rank)
        read_items = partial(
            reader.read_rank, state.start, state.rank, prefetcher.worker_count, read_lanes
        )
        self._open_iterations[state] = -1
        try:
            with closing(iteration.run(read_items, type(self.dataset).__name__)) as items:
                if prefetcher.device:
                    yield state, map(prefetcher.move_item, items)
                else:
                    yield state, items
        finally:
            # A framework trains on its first batch even if it stops there, so that is no peek.
            if not state.is_peek or framework_queue is not None:
                self._record_break(state)
            self._open_iterations.pop(state, None)

    def _set_framework_epoch(self) -> None:
        """Apply the epoch of a framework that starts prefetching before it calls `set_epoch`."""
        for framework in list_frameworks():
            epoch = framework.get_upcoming_epoch()
            if epoch is not None and self._cursor.restored_epoch is None:
                with use_cursor(self.dataset, self._cursor):
                    self.dataset.set_epoch(epoch)

    def _get_loop_position(self) -> Cursor | None:
        """Return the position of the innermost running loop."""
        for state, superseded_count in reversed(list(self._open_iterations.items())):
            # An iterator that has not advanced since it was superseded is only being referenced.
            if state.delivered_count > superseded_count:
                return state.position
        return None

    def _get_break_position(self) -> Cursor | None:
        if self._break_position and self._break_position.cursor_key == self._get_cursor_key():
            return self._break_position.position
        return None

    def _record_break(self, state: IterationState) -> None:
        """Record where the closing iteration of `state` stopped, and supersede older ones."""
        superseded_count = self._open_iterations.get(state)
        if superseded_count is None or state.delivered_count <= superseded_count:
            return
        # Unshuffled data restarts after a break, but `state_dict` must still give the position.
        self._break_position = None
        if not state.has_ended and state.user_move_count == self._cursor.user_move_count:
            self._break_position = _BreakPosition(state.position, self._get_cursor_key())
        if state.is_peek:
            return
        for older_state in self._open_iterations:
            if older_state is state:
                break
            self._open_iterations[older_state] = older_state.delivered_count

    def _get_cursor_key(self) -> object:
        return self._cursor.user_move_count, self._cursor.get_next_start()


def _find_framework_queue() -> list[Any] | None:
    """Return the list in which a framework buffers items that it has not yet trained on."""
    for framework in list_frameworks():
        queue = framework.get_prefetch_buffer()
        if queue is not None:
            return queue
    return None


def _group_updates(
    state: IterationState, items: Iterator[Any], loss_scale: int = 1
) -> Iterator[Update]:
    steps_per_update = state.start.segments[-1].step_multiple
    # After a resume within an update, the first group is the rest of that update.
    batch_count = (state.step_count or 0) % steps_per_update or steps_per_update
    # Taking only the first update is a peek, as taking only the first batch is.
    state.peek_count = batch_count
    while True:
        batches = list(islice(items, batch_count))
        if not batches:
            return
        yield Update(batches, state.rank, loss_scale)
        batch_count = steps_per_update


def _iter_weighted_batches(
    state: IterationState, items: Iterator[Any], loss_scale: int
) -> Iterator[Any]:
    """Yield the batches of full updates one by one, for a framework that accumulates them."""
    for update in _group_updates(state, items, loss_scale):
        # A saved state must not count the batches that are still buffered here.
        state.prefetched = list(update)
        while state.prefetched:
            yield state.prefetched.pop(0)
