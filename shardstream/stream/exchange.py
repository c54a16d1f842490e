"""Messages among the ranks of one pass over a stream, in torch.distributed's rendezvous store."""

import atexit
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import torch.distributed as dist

from shardstream.errors import OptionError, ShardstreamError
from shardstream.format.wire import compute_hex_hash
from shardstream.integrations import RankInfo
from shardstream.integrations.torch import get_default_store
from shardstream.loader.consistency import StoreClient

_HEARTBEAT_SECONDS = 4.0
# A rank counts as crashed after this many intervals without a heartbeat.
_MAX_MISSED_HEARTBEATS = 10
_WARNING_DELAY_SECONDS = 120.0
_MAX_POLL_SECONDS = 0.05
_REMEDY = (
    "Every rank must run the same loops over it. For a stream that only one rank reads or "
    "inspects, pass world_size=1."
)
_log = logging.getLogger("shardstream")
# By group of ranks: the passes that this process has begun. All members count identically.
_pass_counts: Counter[str] = Counter()
# By `StoreClient.token`.
_heartbeat_threads: dict[str, threading.Thread] = {}
_is_exiting = threading.Event()


def start_heartbeat() -> None:
    """Signal to the other ranks that this process is alive, until torch.distributed ends."""
    client = StoreClient.find()
    if not client:
        return
    thread = _heartbeat_threads.get(client.token)
    if thread and thread.is_alive():
        return
    thread = threading.Thread(
        target=_send_heartbeats, args=(client,), name="shardstream", daemon=True
    )
    _heartbeat_threads[client.token] = thread
    thread.start()


def _send_heartbeats(client: StoreClient) -> None:
    # These errors mean that the store or the process group has been destroyed.
    with suppress(RuntimeError, ValueError):
        while True:
            store = get_default_store()
            if store is None:
                return
            store.add(f"{client.get_attempt_prefix(store)}/beats-{client.global_rank}", 1)
            # A reference would keep the store open after rank 0 destroys the process group.
            del store
            if _is_exiting.wait(_HEARTBEAT_SECONDS):
                return


@atexit.register
def _stop_heartbeats() -> None:
    # A thread that is inside torch when the interpreter exits aborts the process.
    _is_exiting.set()
    for thread in _heartbeat_threads.values():
        thread.join(_HEARTBEAT_SECONDS)


class Exchange:
    """A context in which `rank` exchanges messages with the other ranks that read a stream.

    Any wait raises `ShardstreamError` if another rank has left the pass, or has crashed.
    """

    def __init__(self, rank: RankInfo) -> None:
        client = StoreClient.find()
        if not client:
            raise OptionError(
                f"The {rank.world_size} ranks must agree on where this stream ends. Start "
                "torch.distributed first, with a backend other than MPI, or set the steps with "
                "stream.endless(steps)."
            )
        if not rank.members and rank.world_size != client.world_size:
            raise OptionError(
                f"world_size={rank.world_size} does not identify which of the {client.world_size} "
                "processes share this stream. Pass process_group instead of rank and world_size."
            )
        self._client = client
        self._members = rank.members or tuple(range(rank.world_size))
        self._store = client.connect()
        # The prefix of this pass's keys, which is empty until the rendezvous is complete.
        self._prefix = ""
        self._sent_keys: set[str] = set()
        self.has_ended = False

    def __enter__(self) -> Self:
        start_heartbeat()
        group = str(hash(self._members))
        _pass_counts[group] += 1
        self._wait_for_ranks(lambda: self._try_rendezvous(f"{group}/stream-{_pass_counts[group]}"))
        return self

    def _try_rendezvous(self, name: str) -> list[int]:
        """Set `_prefix` if all ranks have arrived, and return those that have not."""
        key = f"{self._client.get_attempt_prefix(self._store)}/{name}"
        tokens = self._exchange_messages(key, self._client.token)
        missing_ranks = self._find_missing_ranks(tokens)
        if missing_ranks:
            return missing_ranks
        # The store may have tokens of an earlier run. A prefix that hashes all tokens has no stale
        # messages, and all ranks confirm it only once they have read the current tokens.
        prefix = f"shardstream/{compute_hex_hash(repr([key, sorted(tokens.items())]).encode())}"
        missing_ranks = self._poll_barrier(f"{prefix}/met")
        if not missing_ranks:
            self._prefix = prefix
        return missing_ranks

    def send_count(self, round_index: int, count: int) -> None:
        """Publish this rank's `count` for round `round_index`, without waiting."""
        with self._wrap_store_errors():
            self._exchange_messages(f"{self._prefix}/counts-{round_index}", str(count))

    def receive_counts(self, round_index: int) -> list[int]:
        """Return every rank's count for round `round_index`, in no particular order."""
        messages: dict[int, str] = {}

        def poll_counts() -> list[int]:
            messages.update(self._exchange_messages(f"{self._prefix}/counts-{round_index}", ""))
            return self._find_missing_ranks(messages)

        self._wait_for_ranks(poll_counts)
        # A rank sends a count only after it has read the previous round, which is now obsolete.
        previous_key = f"{self._prefix}/counts-{round_index - 1}"
        self._sent_keys.discard(previous_key)
        if round_index > 0 and self._client.global_rank == self._members[0]:
            self._store.delete_key(previous_key)
        return [int(message) for message in messages.values()]

    def send_item(self, data: bytes) -> None:
        """Publish `data` for `receive_item`, unless another rank has published its item first."""
        if self._store.add(f"{self._prefix}/lenders", 1) == 1:
            self._store.set(f"{self._prefix}/item", data)

    def receive_item(self) -> bytes:
        """Wait for the data of another rank's `send_item`, and return it."""
        key = f"{self._prefix}/item"
        self._wait_for_ranks(lambda: [] if self._store.check([key]) else list(self._members))
        return bytes(self._store.get(key))

    def end(self) -> None:
        """Signal that this rank needs no further message."""
        self.has_ended = True
        with suppress(RuntimeError):
            self._store.append(f"{self._prefix}/ended", f"{self._client.global_rank}: ")

    def __exit__(self, *exception_info: object) -> None:
        # This rank needs no further message, so a failure here does not affect it.
        with suppress(RuntimeError, ShardstreamError):
            if not self.has_ended:
                self._store.add(f"{self._prefix}/left", 1)
            elif self._client.global_rank == 0:
                # Rank 0 may host the store, which the others still need.
                self._wait_for_ranks(lambda: self._poll_barrier(f"{self._prefix}/ended"))

    def _exchange_messages(self, key: str, message: str) -> dict[int, str]:
        """Append `message` to `key` on the first call. Return the messages so far, by rank."""
        if key not in self._sent_keys:
            self._sent_keys.add(key)
            self._store.append(key, f"{self._client.global_rank}:{message} ")
        entries = (entry.split(":") for entry in self._store.get(key).decode().split())
        return {int(rank): text for rank, text in entries}

    def _poll_barrier(self, key: str) -> list[int]:
        """Register this rank under `key`, and return the ranks that have not registered."""
        return self._find_missing_ranks(self._exchange_messages(key, ""))

    def _find_missing_ranks(self, messages: dict[int, str]) -> list[int]:
        return [rank for rank in self._members if rank not in messages]

    def _wait_for_ranks(self, poll: Callable[[], list[int]]) -> None:
        """Call `poll`, which returns the missing ranks, until there are none."""
        # A blocking call on the store would block every other user of this process's connection.
        start_time = time.monotonic()
        delay_seconds = 0.0001
        check_count = 0
        has_warned = False
        last_heartbeats: dict[int, tuple[int, int]] = {}
        rank = self._client.global_rank
        with self._wrap_store_errors():
            while True:
                # This is read first, so that a rank that sends and then leaves is no error.
                has_rank_left = self._prefix and self._store.add(f"{self._prefix}/left", 0)
                missing_ranks = poll()
                if not missing_ranks:
                    return
                elapsed_seconds = time.monotonic() - start_time
                if has_rank_left or elapsed_seconds > self._store.timeout.total_seconds():
                    raise ShardstreamError(
                        f"Rank {rank} is still reading a stream that another rank has left or "
                        f"never began. {_REMEDY}"
                    )
                if elapsed_seconds > (check_count + 1) * _HEARTBEAT_SECONDS:
                    check_count += 1
                    self._check_heartbeats(missing_ranks, last_heartbeats, check_count)
                if elapsed_seconds > _WARNING_DELAY_SECONDS and not has_warned:
                    _log.warning(
                        "Rank %s is waiting for ranks %s to read a stream. %s",
                        rank,
                        missing_ranks,
                        _REMEDY,
                    )
                    has_warned = True
                delay_seconds = min(2 * delay_seconds, _MAX_POLL_SECONDS)
                time.sleep(delay_seconds)

    def _check_heartbeats(
        self, ranks: list[int], last_heartbeats: dict[int, tuple[int, int]], check_index: int
    ) -> None:
        """Raise if one of `ranks` has stopped sending heartbeats.

        `last_heartbeats` has each rank's heartbeat count, and the check at which that changed.
        """
        attempt_prefix = self._client.get_attempt_prefix(self._store)
        for rank in ranks:
            count = self._store.add(f"{attempt_prefix}/beats-{rank}", 0)
            last_count, last_check_index = last_heartbeats.get(rank, (0, 0))
            # A rank with no heartbeat has not started yet.
            if count == 0 or count != last_count:
                last_heartbeats[rank] = (count, check_index)
            elif check_index - last_check_index >= _MAX_MISSED_HEARTBEATS:
                raise ShardstreamError(
                    f"Rank {rank} has crashed or exited, so rank {self._client.global_rank} cannot "
                    "finish this stream. See that rank's log, and resume from a checkpoint."
                )

    @contextmanager
    def _wrap_store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise ShardstreamError(
                "torch.distributed's store has gone, so the ranks cannot agree on where this "
                "stream ends. The process that hosted it, usually rank 0, has crashed or exited."
            ) from error
