"""Interruptible waits for storage, so that no outage delays Ctrl-C."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial

CONCURRENT_REQUESTS = 32
POLL_SECONDS = 0.1
_stop_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("stop", default=())


class StopRequested(BaseException):
    """Raised by `check_stop()` when a registered stop condition is true.

    It is no `Exception`, so that it is neither retried nor wrapped as a storage error.
    """


@contextmanager
def stop_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Register `condition` for this context, and for threads that run in a copy of it."""
    token = _stop_conditions.set((*_stop_conditions.get(), condition))
    try:
        yield
    finally:
        _stop_conditions.reset(token)


def check_stop() -> None:
    """Raise `StopRequested` if a condition that `stop_when` registered is true."""
    if any(condition() for condition in _stop_conditions.get()):
        raise StopRequested


def sleep(seconds: float) -> None:
    """Sleep for `seconds`, and call `check_stop` meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            return
        check_stop()
        time.sleep(min(remaining_seconds, POLL_SECONDS))


def wait_for_result[T](future: Future[T], poll_seconds: float = POLL_SECONDS) -> T:
    """Return the result of `future`, and call `check_stop` every `poll_seconds` until then."""
    while not wait([future], poll_seconds).done:
        check_stop()
    return future.result()


def _start_daemon_thread[T](call: Callable[[], T]) -> Future[T]:
    # The interpreter would wait for an executor's threads at exit.
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage request", daemon=True).start()
    return future


def run_detached[T](call: Callable[[], T]) -> T:
    """Return `call()`, run in a daemon thread that is abandoned if a stop is requested."""
    check_stop()
    return wait_for_result(_start_daemon_thread(call))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], is_local: bool) -> list[R]:
    """Return `function(item)` for each of `items`, in order. The first error stops all threads.

    If `is_local`, the calls wait only for a local disk, and run in the calling thread.
    """
    if is_local or len(items) < 2:
        return [function(item) for item in items]
    is_finished = threading.Event()
    # The threads share this iterator as their work queue.
    pending_items = enumerate(items)
    results: dict[int, R] = {}

    def process_items() -> None:
        for index, item in pending_items:
            check_stop()
            results[index] = function(item)

    try:
        futures = set()
        # Each thread copies the context here, so it sees the caller's stop conditions and this
        # one. After an error, that ends the retries of the other threads.
        with stop_when(is_finished.is_set):
            for _ in range(min(len(items), CONCURRENT_REQUESTS)):
                futures.add(_start_daemon_thread(partial(copy_context().run, process_items)))
        while futures:
            done, futures = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        is_finished.set()
    return [results[index] for index in range(len(items))]
