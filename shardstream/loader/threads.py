"""Prefetching one item of a generator, in a thread that ends with the loop."""

import atexit
import os
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

from shardstream.storage.threads import POLL_SECONDS, stop_when

# A thread that outlasts this timeout ends by itself, once it has produced its current item.
_JOIN_TIMEOUT_SECONDS = 3.0
_running_threads: set[_PrefetchThread] = set()


class _PrefetchThread(threading.Thread):
    """Produces one item for each call of `request_item`."""

    def __init__(
        self, items: Generator[Any], interrupt: Callable[[], object], may_block: bool
    ) -> None:
        super().__init__(name="shardstream", daemon=True)
        self.may_block = may_block
        self._items = items
        self._interrupt = interrupt
        self._owner_pid = os.getpid()
        self._should_stop = False
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        # The context holds the parent thread's stop conditions, which apply to this one too.
        self._parent_context = copy_context()

    def run(self) -> None:
        self._parent_context.run(self._produce_items)

    def _produce_items(self) -> None:
        try:
            with stop_when(lambda: self._should_stop), closing(self._items):
                while True:
                    self._requests.get()
                    if self._should_stop:
                        break
                    self._results.put((next(self._items), None))
            # A consumer can still be waiting only if `_stop_threads` has stopped this at exit.
            raise SystemExit
        except BaseException as error:
            self._results.put((None, error))
        finally:
            _running_threads.discard(self)

    def request_item(self) -> None:
        self._requests.put(None)

    def wait_for_result(self) -> tuple[Any, BaseException | None]:
        while True:
            # Another thread may receive Ctrl-C, which Python raises only once this one wakes.
            with suppress(Empty):
                return self._results.get(timeout=POLL_SECONDS)

    def stop(self) -> None:
        # A forked process has a copy of this object, but not the thread.
        if not self._should_stop and os.getpid() == self._owner_pid:
            self._should_stop = True
            self._requests.put(None)
            self._interrupt()


def prefetch_in_thread[T](
    items: Generator[T],
    interrupt: Callable[[], object] = lambda: None,
    may_block: bool = False,
) -> Generator[T]:
    """Yield `items`, while a thread produces the next one.

    Args:
        items: The generator that the thread runs and closes.
        interrupt: Called when the consumer stops, to end the production of the current item.
        may_block: `items` may block indefinitely, as on a pipe. At exit, the process then waits
            for the thread only up to a timeout.
    """
    thread = _PrefetchThread(items, interrupt, may_block)
    _running_threads.add(thread)
    thread.start()
    try:
        thread.request_item()
        while True:
            thread.request_item()
            # The item is popped from a list, so that this frame does not keep a window in memory.
            *result, error = thread.wait_for_result()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield result.pop()
    finally:
        thread.stop()
        # The garbage collector may close this generator in the thread itself.
        if thread in _running_threads and thread is not threading.current_thread():
            thread.join(_JOIN_TIMEOUT_SECONDS)


@atexit.register
def _stop_threads() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    threads = list(_running_threads)
    for thread in threads:
        thread.stop()
    for thread in threads:
        if thread.may_block:
            thread.join(_JOIN_TIMEOUT_SECONDS)
        else:
            thread.join()
    _running_threads.clear()
