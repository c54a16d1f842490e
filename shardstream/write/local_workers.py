"""Decides whether a task runs in the writer's process or in a local worker process."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from shardstream.storage.threads import StopRequested

# A worker needs about this long to start, load the tokenizer and finish its first task. With less
# work than this remaining, the writer would finish sooner alone.
MIN_REMAINING_SECONDS = 1.5
# An input of unknown length is assumed to continue for this fraction of its time so far.
_REMAINING_FRACTION = 0.5
_POLL_SECONDS = 0.1


class LocalWorkers:
    """One slot in the writer's process, and worker processes that start only if they save time.

    No task waits for a worker to start, so a slow import of the user's script delays nothing.

    Args:
        worker_count: The number of worker processes.
        initializer: Runs in each worker. Its argument is an event that `stop` sets.
    """

    def __init__(self, worker_count: int, initializer: Callable[[Any], None]) -> None:
        self.executor: ProcessPoolExecutor | None = None
        self._worker_count = worker_count
        self._initializer = initializer
        self._stop_event: Any = None
        self._condition = threading.Condition()
        self._is_stopped = False
        self._is_ready = False
        self._busy_worker_count = 0
        self._has_used_workers = False
        # Tasks are numbered as they are submitted, and start in that order.
        self._submitted_count = 0
        self._started_count = 0
        self._expected_count = 0
        # When the writer began its current task, if it has one.
        self._task_start_time: float | None = None
        self._last_task_seconds = 0.0
        self._total_task_seconds = 0.0

    def expect_tasks(self, task_count: int) -> None:
        """Announce the number of tasks that are about to be submitted."""
        with self._condition:
            self._expected_count = self._submitted_count + task_count

    def add_task(self) -> int:
        """Return the number of a new task, for `acquire`."""
        with self._condition:
            self._submitted_count += 1
            return self._submitted_count - 1

    def acquire(self, task_number: int) -> bool:
        """Wait for a slot, and return whether it is the writer's."""
        with self._condition:
            while not self._is_stopped:
                if task_number == self._started_count:
                    is_in_writer = self._task_start_time is None
                    if is_in_writer or self._has_free_worker():
                        self._start_task(is_in_writer)
                        return is_in_writer
                # The estimate of the remaining time grows while the writer's task runs.
                self._condition.wait(_POLL_SECONDS)
            raise StopRequested

    def release(self, is_in_writer: bool) -> None:
        """Free the slot that `acquire` returned."""
        with self._condition:
            if is_in_writer:
                self._last_task_seconds = self._get_running_seconds()
                self._total_task_seconds += self._last_task_seconds
                self._task_start_time = None
            else:
                self._busy_worker_count -= 1
            self._condition.notify_all()

    def stop(self) -> None:
        """Interrupt the tasks that wait for a slot, and those that run in workers."""
        with self._condition:
            self._is_stopped = True
            if self._stop_event:
                self._stop_event.set()
            self._condition.notify_all()

    def close(self) -> None:
        """End the worker processes."""
        executor = self.executor
        self.executor = None
        if not executor:
            return
        if self._has_used_workers:
            executor.shutdown(cancel_futures=True)
        else:
            # They may still be importing the script.
            executor.kill_workers()

    def _start_task(self, is_in_writer: bool) -> None:
        self._started_count += 1
        if is_in_writer:
            self._task_start_time = time.monotonic()
        else:
            self._busy_worker_count += 1
            self._has_used_workers = True
        self._condition.notify_all()

    def _has_free_worker(self) -> bool:
        remaining_seconds = self._estimate_remaining_seconds()
        if not self.executor and remaining_seconds >= MIN_REMAINING_SECONDS:
            self._start_workers()
        if not self._is_ready or self._busy_worker_count == self._worker_count:
            return False
        # A worker's first task also loads the tokenizer, which is about half of its start.
        return self._has_used_workers or remaining_seconds >= MIN_REMAINING_SECONDS / 2

    def _estimate_remaining_seconds(self) -> float:
        """Return how long the writer alone would need for the tasks that have not started."""
        running_seconds = self._get_running_seconds()
        task_count = max(self._submitted_count, self._expected_count) - self._started_count
        seconds = task_count * max(self._last_task_seconds, running_seconds)
        if self._submitted_count > self._expected_count:
            return max(seconds, _REMAINING_FRACTION * (self._total_task_seconds + running_seconds))
        return seconds

    def _get_running_seconds(self) -> float:
        if self._task_start_time is None:
            return 0.0
        return time.monotonic() - self._task_start_time

    def _start_workers(self) -> None:
        # Forking is unsafe while the threads of Arrow and of the tokenizers run.
        context = multiprocessing.get_context("spawn")
        self._stop_event = context.Event()
        self.executor = ProcessPoolExecutor(
            self._worker_count, context, self._initializer, (self._stop_event,)
        )
        # Each call starts one process.
        for _ in range(self._worker_count):
            self.executor.submit(os.getpid).add_done_callback(self._mark_ready)

    def _mark_ready(self, _: Future[int]) -> None:
        # Also if a worker failed to start: the next task then reports that.
        with self._condition:
            self._is_ready = True
            self._condition.notify_all()
