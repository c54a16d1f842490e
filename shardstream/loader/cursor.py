"""Where the next iteration starts: the one rule for that, and sharing the result with workers."""

import os
import pickle
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from shardstream.errors import StateError
from shardstream.integrations import RankInfo, list_frameworks
from shardstream.integrations.torch import count_delivered_batches, find_enclosing_data_loader
from shardstream.loader.ranks import Worker, get_current_worker
from shardstream.plan.cursor import Cursor
from shardstream.ragged import Array

# The shared memory starts with the slots that workers write. The rest holds the pickled cursor
# that the main process publishes.
_MEMORY_BYTES = 2**16
_SLOT_TABLE_BYTES = 128
_SLOT_COUNT = 4
# Slots 0 and 1 hold the epoch of the latest even and odd committed iteration. There are two, since
# one worker may commit the next iteration before another has read the slot of the previous one.
_STARTED_SLOT = 2
_ENDED_SLOT = 3

_live_cursors: weakref.WeakSet[SharedCursor] = weakref.WeakSet()


@dataclass(eq=False)
class IterationState:
    """The progress of one process through one iteration.

    The iteration is a peek, and does not advance the cursor, until the consumer requests more than
    `peek_count` items. It is then committed.

    Attributes:
        start: The cursor at which the iteration began.
        rank: The rank of this process.
        worker: The DataLoader worker that this process is.
        step_count: The items that this process will deliver, or None if that is unknown.
        peek_count: The items that a consumer may take without committing the iteration.
        continues_after_break: If the consumer leaves early, the next iteration continues there.
        user_move_count: The value of `SharedCursor.user_move_count` when the iteration began.
        is_continuation: The iteration continues a stream that an earlier one left early.
        delivered_count: The items that were yielded so far.
        is_peek: The iteration is not committed yet.
        has_ended: The consumer requested an item after the last one.
        prefetched: Items that a framework has taken and not yet trained on.
    """

    start: Cursor
    rank: RankInfo
    worker: Worker
    step_count: int | None
    peek_count: int
    continues_after_break: bool
    user_move_count: int
    is_continuation: bool = False
    delivered_count: int = 0
    is_peek: bool = True
    has_ended: bool = False
    prefetched: list[Any] = field(default_factory=list)

    @property
    def consumed_count(self) -> int:
        """The items that have reached the training step."""
        return self.delivered_count - len(self.prefetched)

    @property
    def position(self) -> Cursor:
        """The cursor after the last consumed item."""
        return self.start.advance(self.consumed_count)

    @property
    def is_empty_continuation(self) -> bool:
        """Whether the earlier iteration turned out to have been left at the stream's last item."""
        return self.is_continuation and not self.delivered_count

    def get_next_start(self) -> Cursor:
        """Return where the next iteration starts if this one stops now."""
        is_complete = self.has_ended or self.consumed_count == self.step_count
        # A DataLoader's worker reads ahead, and never learns where the consumer stopped.
        if is_complete or self.worker.count:
            return Cursor(self.start.epoch + 1)
        if self.continues_after_break:
            return self.position
        return Cursor(self.start.epoch)


class _RestoredState(NamedTuple):
    start: Cursor
    saved_epoch: int  # one less than `start.epoch` if strict=False skipped the rest of the epoch


class _Snapshot(NamedTuple):
    start: Cursor
    restored: _RestoredState | None
    active: IterationState | None


class SharedCursor:
    """The start of the next iteration, which `set_epoch`, restored states and iterations move.

    A plain DataLoader's workers iterate copies of the dataset, so they share a small memory region
    with the main process. The main process publishes its moves there for persistent workers, and
    workers record the epoch that they read.

    Args:
        start: Where the first iteration starts.

    Attributes:
        user_move_count: How often the user has moved the cursor. An iteration that began before
            the latest such move no longer advances the cursor.
    """

    def __init__(self, start: Cursor) -> None:
        self.user_move_count = 0
        self._start = start
        self._restored: _RestoredState | None = None
        # A committed iteration that is still open takes precedence over `_start`.
        self._active: IterationState | None = None

        self._memory: torch.Tensor | None = None
        self._owner_pid = os.getpid()
        # Slots start at version 0, which makes them invalid until a worker writes them.
        self._memory_version = 1
        self._launch_id = 0
        self._launch_start: Cursor | None = None
        self._worker_iteration_count = 0
        self._last_committed_iteration = 0

        self._loader_cursors: weakref.WeakSet[LoaderCursor] = weakref.WeakSet()
        # Set only while the latest move is a Loader's.
        self._loader_snapshot: _Snapshot | None = None
        self._is_iterated_directly = False
        _live_cursors.add(self)

    @property
    def epoch(self) -> int:
        """The epoch of the active iteration, or else of the next one."""
        if self._active:
            return self._active.start.epoch
        epoch, _ = self._read_worker_progress()
        return epoch

    @property
    def restored_epoch(self) -> int | None:
        """The epoch of a restored state that no iteration has advanced from."""
        if self._restored and self._restored.start == self.get_next_start():
            return self._restored.saved_epoch
        return None

    def get_next_start(self) -> Cursor:
        """Return where the next iteration starts."""
        if self._active:
            return self._active.get_next_start()
        _, start = self._read_worker_progress()
        return start

    def get_history(self) -> Cursor:
        """Return a cursor with the steps of `epoch` that are known to have been delivered."""
        start = self._start
        if self._active:
            start = self._active.start
        if start.epoch == self.epoch:
            return start
        return Cursor(self.epoch)

    def restore(self, start: Cursor, saved_epoch: int) -> None:
        """Move to `start`, which was loaded from a state of `saved_epoch`."""
        self.refresh()
        self._restored = _RestoredState(start, saved_epoch)
        self.user_move_count += 1
        self._publish(start)
        for cursor in self._loader_cursors:
            # The override in LoaderCursor would report the move back to this cursor.
            SharedCursor.restore(cursor, start, saved_epoch)
        self._loader_snapshot = None
        self._is_iterated_directly = False

    def set_epoch(self, epoch: int, allow_rewind: bool = False) -> None:
        """Move to the start of `epoch`.

        Raises:
            StateError: `epoch` precedes a state that was just restored, unless `allow_rewind`.
        """
        self.refresh()
        start = self.get_next_start()
        restored_epoch = self.restored_epoch
        if restored_epoch is not None and epoch < restored_epoch and not allow_rewind:
            raise StateError(
                f"set_epoch({epoch}) would start over, although a state of epoch {restored_epoch} "
                "was just restored. Start the loop there: "
                "`for epoch in range(loader.epoch, epochs)`."
            )
        # Frameworks set a restored state's epoch before they iterate, which must keep its position.
        is_unused = start is self._start and (restored_epoch is not None or not start.steps)
        if not (is_unused and epoch == start.epoch):
            self._restored = None
            self.user_move_count += 1
            self._publish(Cursor(epoch))
        for cursor in self._loader_cursors:
            SharedCursor.set_epoch(cursor, epoch, allow_rewind)
        self._loader_snapshot = None
        self._is_iterated_directly = False

    def commit(self, state: IterationState) -> None:
        """Make the cursor track the iteration of `state`, which is no longer a peek."""
        was_peek = state.is_peek
        state.is_peek = False
        if state.user_move_count != self.user_move_count:
            return
        self._active = state
        self._loader_snapshot = None
        self._is_iterated_directly = True
        if state.worker.count and (was_peek or state.has_ended):
            self._last_committed_iteration = self._worker_iteration_count
            slots = [self._worker_iteration_count % 2]
            if state.has_ended:
                slots.append(_ENDED_SLOT)
            self._write_slots(slots, state.start.epoch)

    def release(self, state: IterationState) -> None:
        """Stop tracking the iteration of `state`, which has ended or was closed."""
        if self._active is state:
            self._publish(state.get_next_start())

    def make_loader_cursor(self, is_evaluating: bool) -> LoaderCursor:
        """Return the cursor of a new Loader, which continues after the dataset's latest loop.

        `is_evaluating` is true if a framework creates the Loader for evaluation.
        """
        snapshot = self._loader_snapshot
        start, restored, active = snapshot or (self.get_next_start(), self._restored, self._active)
        if active:
            start = active.get_next_start()
        # The rest of the epoch belongs to the active iteration, or to the training Loader.
        if start.steps and (active or (snapshot and is_evaluating)):
            return LoaderCursor(self, Cursor(start.epoch), None)
        return LoaderCursor(self, start, restored)

    def _record_loader_move(self, snapshot: _Snapshot) -> None:
        self._loader_snapshot = snapshot
        # A direct loop over the dataset would lose its position if this adopted the Loader's.
        if not (self._is_iterated_directly or self._read_slot(_STARTED_SLOT)):
            self._restored = snapshot.restored
            self._publish(snapshot.start)
            self._active = snapshot.active

    def share(self, launch_id: int) -> None:
        """Prepare the shared memory before the DataLoader workers of `launch_id` start."""
        if launch_id == self._launch_id and self._owner_pid == os.getpid():
            return
        # A forked rank must not write to the memory of the process that it was forked from.
        if self._memory is None or self._owner_pid != os.getpid():
            self._memory = torch.from_numpy(np.zeros(_MEMORY_BYTES, np.uint8))
            self._memory.share_memory_()  # type: ignore[no-untyped-call]
            self._owner_pid = os.getpid()
            self._publish(self.get_next_start())
        elif self._active:
            self._publish(self.get_next_start())
        self._launch_start = self.get_next_start()
        self._launch_id = launch_id

    def refresh(self) -> None:
        """In a worker, adopt what the main process has published since the last iteration."""
        if self._memory is None or not get_current_worker().count:
            return
        # All workers of a launch start from this copy, whatever is published while they start.
        if self._launch_start:
            self._start = self._launch_start
            self._launch_start = None
        if not self._worker_iteration_count:
            return
        version, start, restored = pickle.loads(self._memory.numpy()[_SLOT_TABLE_BYTES:].data)
        if version != self._memory_version:
            self._memory_version = version
            self._start = start
            self._restored = restored
            self._active = None
            self.user_move_count += 1

    def begin_worker_iteration(self) -> None:
        """In a worker, count a new iteration."""
        # The previous iteration may have been a peek for this worker, and committed by another.
        if self._worker_iteration_count > self._last_committed_iteration:
            committed = self._read_slot(self._worker_iteration_count % 2)
            if committed and committed[0] >= self._start.epoch:
                self._start = Cursor(committed[0] + 1)
        self._worker_iteration_count += 1

    def record_worker_start(self, epoch: int, min_batch_count: int) -> None:
        """In a worker, record that `epoch` is committed once `min_batch_count` are delivered."""
        started = self._read_slot(_STARTED_SLOT)
        # Workers that were launched only as a probe may get here after those that replace them.
        is_superseded = bool(started) and started[1] > self._launch_id
        if self._worker_iteration_count > 1 or not is_superseded:
            self._write_slots([_STARTED_SLOT], epoch, self._launch_id, min_batch_count)

    def _read_worker_progress(self) -> tuple[int, Cursor]:
        """Return the current epoch and the next start, after what DataLoader workers have read."""
        if get_current_worker().count:
            return self._start.epoch, self._start
        started = self._read_slot(_STARTED_SLOT)
        if not started:
            return self._start.epoch, self._start
        epoch, launch_id, min_batch_count = started
        # Unlike the number of prefetched batches, this count is the same on every rank.
        if count_delivered_batches(launch_id) < min_batch_count:
            if epoch == self._start.epoch:
                return epoch, self._start
            return epoch, Cursor(epoch)
        ended = self._read_slot(_ENDED_SLOT)
        if ended and ended[0] == epoch:
            return epoch + 1, Cursor(epoch + 1)
        return epoch, Cursor(epoch + 1)

    def _publish(self, start: Cursor) -> None:
        self._start = start
        self._active = None
        if self._memory is None or self._owner_pid != os.getpid() or get_current_worker().count:
            return
        # The new version also invalidates every slot.
        self._memory_version += 1
        payload = pickle.dumps((self._memory_version, start, self._restored))
        self._memory.numpy()[_SLOT_TABLE_BYTES:].data[: len(payload)] = payload

    def _get_slot_table(self) -> Array | None:
        """Return one row for each slot: the memory version of its write, and three values."""
        if self._memory is None:
            return None
        if not (get_current_worker().count or self._owner_pid == os.getpid()):
            return None
        return self._memory.numpy()[:_SLOT_TABLE_BYTES].view(np.int64).reshape(_SLOT_COUNT, -1)

    def _write_slots(self, slots: list[int], *values: int) -> None:
        table = self._get_slot_table()
        if table is not None:
            table[slots, 1 : 1 + len(values)] = values
            # The version is written last, so that no reader accepts a partly written slot.
            table[slots, 0] = self._memory_version

    def _read_slot(self, slot: int) -> list[int]:
        """Return the values of `slot`, or none if it was written before the latest `_publish`."""
        table = self._get_slot_table()
        if table is None or table[slot, 0] != self._memory_version:
            return []
        values: list[int] = table[slot, 1:].tolist()
        return values

    def check_framework_resume(self) -> None:
        """Raise if a framework resumes from a checkpoint, and cannot move this cursor there."""
        if self.restored_epoch is None:
            for framework in list_frameworks():
                framework.check_resume(self.epoch)

    def __getstate__(self) -> dict[str, Any]:
        launch_id = _get_starting_launch_id()
        if launch_id:
            self.check_framework_resume()
            self.share(launch_id)
            state = vars(self)
        else:
            # Any other copy is independent, so it gets the position without the memory.
            state = {**vars(SharedCursor(self.get_next_start())), "_restored": self._restored}
        return {**state, "_loader_cursors": None, "_loader_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._loader_cursors = weakref.WeakSet()
        _live_cursors.add(self)


class LoaderCursor(SharedCursor):
    """The position of one Loader, which other loops over its dataset do not move.

    `set_epoch` and `load_state_dict` on the dataset move it. It reports its moves to the dataset's
    cursor, so that a Loader that is created later continues from there.

    Args:
        parent: The dataset's cursor.
        start: Where the Loader's first iteration starts.
        restored: The state that `start` was loaded from, if any.
    """

    def __init__(
        self, parent: SharedCursor, start: Cursor, restored: _RestoredState | None
    ) -> None:
        super().__init__(start)
        self._parent = parent
        self._restored = restored
        parent._loader_cursors.add(self)
        # A Loader passes the start to its workers, so they need no shared memory.
        _live_cursors.discard(self)

    def restore(self, start: Cursor, saved_epoch: int) -> None:
        super().restore(start, saved_epoch)
        self._report_move()

    def set_epoch(self, epoch: int, allow_rewind: bool = False) -> None:
        super().set_epoch(epoch, allow_rewind)
        self._report_move()

    def commit(self, state: IterationState) -> None:
        super().commit(state)
        if self._active is state:
            self._report_move()

    def release(self, state: IterationState) -> None:
        if self._active is state:
            super().release(state)
            self._report_move()

    def _report_move(self) -> None:
        snapshot = _Snapshot(self._start, self._restored, self._active)
        if snapshot != self._parent._loader_snapshot:
            self._parent._record_loader_move(snapshot)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parent, self.get_next_start(), self._restored)


def _get_starting_launch_id() -> int:
    """Return the launch id if a plain DataLoader is starting workers on this stack, or else 0."""
    if get_current_worker().count:
        return 0
    data_loader = find_enclosing_data_loader()
    if data_loader is None:
        return 0
    return data_loader.launch_id


def _share_live_cursors() -> None:
    if not _live_cursors:
        return
    launch_id = _get_starting_launch_id()
    if launch_id:
        for cursor in list(_live_cursors):
            cursor.share(launch_id)


# Forked workers get their dataset without pickling, so `__getstate__` does not run for them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_live_cursors)
