"""Runs tasks in the calling thread, in local worker processes, or on a user's executor."""

import io
import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from shardstream.errors import InaccessiblePathError, OptionError, ShardstreamError
from shardstream.format.wire import compress, compute_hash, decompress
from shardstream.integrations.multiprocessing import check_main_guard, follow_parent
from shardstream.storage.threads import StopRequested, stop_when, wait_for_result
from shardstream.text.json_tokenizer import use_one_thread
from shardstream.write.local_workers import LocalWorkers
lazy from shardstream.integrations.cloudpickle import UserCodePickler

# The maximum number of tasks that run in the writer because workers cannot. It bounds memory.
_MAX_FALLBACK_TASKS = 16
_log = logging.getLogger("shardstream")

# The hash and the compressed pickle of the argument that tasks share. A hash of 0 stands for None.
type _Payload = tuple[int, bytes]


class _WorkerState:
    """What a worker process keeps between tasks. Not every executor has an initializer."""

    payload: _Payload = (0, b"")
    # Each thread unpickles a separate copy, since an encoder's caches are not thread-safe.
    unpickled = threading.local()
    is_stopped: Callable[[], bool] = staticmethod(lambda: False)


def _init_local_worker(stop_event: Any) -> None:
    follow_parent()
    # The processes already occupy the cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    use_one_thread()
    _WorkerState.is_stopped = stop_event.is_set


def _run_in_worker[T, R](
    function: Callable[[Any, T], R], shared_hash: int, shared_data: bytes, task: T
) -> tuple[R] | None:
    """Return the task's result in a tuple, or None if this worker needs `shared_data`.

    The shared argument may contain megabytes of tokenizer, so it is sent only on request.
    """
    shared = None
    if shared_hash:
        unpickled = _WorkerState.unpickled
        if getattr(unpickled, "hash", 0) != shared_hash:
            # Read into a local, since another thread may replace the payload.
            payload = _WorkerState.payload
            if shared_data:
                payload = (shared_hash, shared_data)
                _WorkerState.payload = payload
            payload_hash, payload_data = payload
            if payload_hash != shared_hash:
                return None
            unpickled.value = pickle.loads(decompress(payload_data, 2**40))
            unpickled.hash = shared_hash
        shared = unpickled.value
    with stop_when(_WorkerState.is_stopped), _use_subtask_pool(None):
        return (function(shared, task),)


def _run_callable[R](_: None, call: Callable[[], R]) -> R:
    return call()


def _run_to_future[R](call: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    try:
        future.set_result(call())
    except ShardstreamError as error:
        # Deferred, so that an earlier task's error is raised first.
        future.set_exception(error)
    return future


class Pool:
    """Runs each task immediately, in the calling thread.

    A task is a call `function(shared, task)`. It must be idempotent, since the executor of a
    subclass may run it twice.

    Attributes:
        processes: The number of tasks that run concurrently.
        max_pending: The number of submitted tasks that keeps all workers busy.
        is_remote: Whether workers may run on other machines.
    """

    processes = 1
    max_pending = 0
    is_remote = False

    def submit[S, T, R](
        self, function: Callable[[S, T], R], shared: S, task: T, inline: bool = False
    ) -> Future[R]:
        """Start `function(shared, task)`. With `inline`, run it to completion in this thread."""
        return _run_to_future(lambda: function(shared, task))

    def map[S, T, R](
        self, function: Callable[[S, T], R], shared: S, tasks: Iterable[T]
    ) -> Iterator[R]:
        """Yield `function(shared, task)` for each of `tasks`, in order."""
        return self.iter_results(self.submit(function, shared, task) for task in tasks)

    def run_all[R](self, calls: Iterable[Callable[[], R]]) -> Iterator[R]:
        """Yield the result of each of `calls`, in order."""
        return self.map(_run_callable, None, calls)

    def iter_results[R](self, futures: Iterable[Future[R]]) -> Iterator[R]:
        """Yield the results of `futures` in order, consuming at most `max_pending` ahead."""
        pending: deque[Future[R]] = deque()
        for future in futures:
            pending.append(future)
            while pending and (pending[0].done() or len(pending) > self.max_pending):
                yield wait_for_result(pending.popleft())
        for future in pending:
            yield wait_for_result(future)

    def expect_tasks(self, task_count: int) -> None:
        """Announce the number of tasks that are about to be submitted."""

    def can_send(self, value: object) -> bool:
        """Return whether `value` can be pickled. Storage options may contain sessions and locks."""
        try:
            pickle.dumps(value)
        except Exception:  # each object raises its own type
            return False
        return True

    def close(self, wait: bool) -> None:
        """Stop all tasks. With `wait`, none is running when this returns."""


class ParallelPool(Pool):
    """Runs `processes` tasks concurrently, each from a thread that waits for its result.

    Without an `executor`, this process is one worker, and `LocalWorkers` starts the others. A task
    whose files the workers cannot access runs in this process, and sends its subtasks to them.
    """

    def __init__(self, processes: int, executor: Executor | None) -> None:
        if executor is None:
            check_main_guard("processes=1")
        self.processes = processes
        self.max_pending = 4 * processes
        self.is_remote = bool(executor)
        self._executor = executor
        self._local_workers = None
        if executor is None:
            self._local_workers = LocalWorkers(processes - 1, _init_local_worker)
        # Queueing a second task for each remote worker hides the network latency.
        thread_count = 2 * processes if executor else processes
        self._threads = ThreadPoolExecutor(thread_count, "shardstream-task")
        self._fallback_slots = threading.Semaphore(_MAX_FALLBACK_TASKS)
        self._is_stopped = False
        self._is_abandoned = False
        self._has_warned = False
        self._payloads: dict[Any, _Payload] = {None: (0, b"")}

    def submit[S, T, R](
        self, function: Callable[[S, T], R], shared: S, task: T, inline: bool = False
    ) -> Future[R]:
        if inline:
            return super().submit(function, shared, task)
        # Pickle in this thread, so that a pickling error is raised before any task starts.
        self._get_payload(shared)
        if not self._local_workers:
            return self._threads.submit(self._run_worker_task, function, shared, task)
        task_number = self._local_workers.add_task()
        return self._threads.submit(self._run_local_task, task_number, function, shared, task)

    def expect_tasks(self, task_count: int) -> None:
        if self._local_workers:
            self._local_workers.expect_tasks(task_count)

    def close(self, wait: bool) -> None:
        self._is_stopped = True
        self._is_abandoned = not wait
        if self._local_workers:
            self._local_workers.stop()
        self._threads.shutdown(cancel_futures=True)
        if self._local_workers:
            self._local_workers.close()

    def run_on_worker[S, T, R](self, function: Callable[[S, T], R], shared: S, task: T) -> R:
        """Run `function(shared, task)` on a worker, and wait for its result."""
        shared_hash, shared_data = self._get_payload(shared)
        response = self._call_worker(function, shared_hash, b"", task)
        if not response:
            response = self._call_worker(function, shared_hash, shared_data, task)
        result: R = response[0]
        return result

    def _get_payload(self, shared: Any) -> _Payload:
        if shared not in self._payloads:
            pickled = _pickle_user_code(shared)
            self._payloads.setdefault(shared, (compute_hash(pickled), compress(pickled)))
        return self._payloads[shared]

    def _run_local_task[S, T, R](
        self, task_number: int, function: Callable[[S, T], R], shared: S, task: T
    ) -> R:
        assert self._local_workers
        is_in_writer = self._local_workers.acquire(task_number)
        try:
            if is_in_writer:
                return self._run_in_writer(function, shared, task)
            self._executor = self._local_workers.executor
            return self._run_worker_task(function, shared, task)
        finally:
            self._local_workers.release(is_in_writer)

    def _run_worker_task[S, T, R](self, function: Callable[[S, T], R], shared: S, task: T) -> R:
        try:
            return self.run_on_worker(function, shared, task)
        except InaccessiblePathError as error:
            if self.is_remote and not self._has_warned:
                self._has_warned = True
                _log.warning("%s Its data goes through this machine, which is slower.", error)
        # Fall back to reading and storing here. Remote workers can still do the tokenizing.
        subtask_pool = _SubtaskPool(self) if self.is_remote else Pool()
        with self._fallback_slots, _use_subtask_pool(subtask_pool):
            return self._run_in_writer(function, shared, task)

    def _run_in_writer[S, T, R](self, function: Callable[[S, T], R], shared: S, task: T) -> R:
        with stop_when(lambda: self._is_stopped):
            return function(shared, task)

    def _call_worker(self, *arguments: Any) -> Any:
        """Return `_run_in_worker(*arguments)` from a worker."""
        assert self._executor
        try:
            future = self._executor.submit(_run_in_worker, *arguments)
            try:
                with stop_when(lambda: self._is_abandoned):
                    return wait_for_result(future, poll_seconds=0.5)
            except StopRequested:
                with suppress(Exception):
                    future.cancel()
                raise
        except BrokenProcessPool as error:
            raise ShardstreamError(
                "A helper process died, and the write is unfinished. If it ran out of memory, use "
                "fewer processes."
            ) from error
        except ShardstreamError:
            raise
        except Exception as error:  # each executor has its own types for lost workers
            raise ShardstreamError(
                f"A task failed, and the write is unfinished: {error!r}"
            ) from error


class _SubtaskPool(Pool):
    """Runs subtasks on the workers of `pool`, one at a time.

    The parent task occupies one of the pool's threads, so waiting for another could deadlock.
    """

    def __init__(self, pool: ParallelPool) -> None:
        self._pool = pool

    def submit[S, T, R](
        self, function: Callable[[S, T], R], shared: S, task: T, inline: bool = False
    ) -> Future[R]:
        if inline:
            return super().submit(function, shared, task)
        return _run_to_future(lambda: self._pool.run_on_worker(function, shared, task))


_subtask_pool: ContextVar[Pool | None] = ContextVar("pool", default=Pool())  # noqa: B039


@contextmanager
def _use_subtask_pool(pool: Pool | None) -> Iterator[None]:
    token = _subtask_pool.set(pool)
    try:
        yield
    finally:
        _subtask_pool.reset(token)


def get_subtask_pool() -> Pool | None:
    """Return the pool for the current task's subtasks in the writer, and None in a worker."""
    return _subtask_pool.get()


def _pickle_user_code(value: object) -> bytes:
    """Pickle `value`, with lambdas, closures, local classes and the script's functions by value."""
    file = io.BytesIO()
    try:
        UserCodePickler(file).dump(value)
    except Exception as error:  # each object raises its own type
        # A script's function may use a global that cannot be pickled, such as a loaded model.
        # It can still be sent by name, since each worker imports the script.
        with suppress(Exception):
            return pickle.dumps(value)
        raise OptionError(
            f"The tokenizer or a filter cannot be sent to other processes ({error}). Pass "
            "processes=1, or a module-level function that keeps that object in a global variable."
        ) from error
    return file.getvalue()
