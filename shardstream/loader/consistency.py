"""Checking that all ranks have the same plan, through torch.distributed's rendezvous store.

Unlike a collective, a message in the store cannot hang or interfere with those of training.
"""

import json
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardstream.errors import OptionError
from shardstream.integrations import RankInfo
from shardstream.integrations.torch import get_default_store
from shardstream.loader.worker_start import ParentValue
from shardstream.plan.cursor import describe_differences

_TIMEOUT_SECONDS = 10.0
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.1
_PROGRAM_ID = secrets.token_hex(8)


class StoreClient(NamedTuple):
    """The identity of a rank in the store.

    Attributes:
        global_rank: The rank in the default process group.
        world_size: The size of that group.
        token: Differs from the token of every process before a restart of the job.
        address: The store's host and port, its file, or nothing.
    """

    global_rank: int
    world_size: int
    token: str
    address: tuple[Any, ...]

    @classmethod
    def find(cls) -> StoreClient | None:
        """Return this process's client, or None if torch.distributed has no store."""
        store = get_default_store()
        if store is None:
            return None
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        names = [name for name in ("host", "port", "path") if hasattr(store, name)]
        address = tuple(getattr(store, name) for name in names)
        pid = os.getpid()
        # A forked worker acts for its rank's main process.
        if get_worker_info():
            pid = os.getppid()
        return cls(dist.get_rank(), dist.get_world_size(), f"{_PROGRAM_ID}-{pid}", address)

    def connect(self) -> Any:
        """Return the store, or None if this process cannot reach it."""
        if not get_worker_info():
            return get_default_store()
        # A worker must not use the connection that it inherited.
        if len(self.address) == 2:
            timeout = timedelta(seconds=_TIMEOUT_SECONDS)
            return dist.TCPStore(*self.address, timeout=timeout, wait_for_workers=False)
        if self.address:
            return dist.FileStore(self.address[0], -1)
        return None

    def get_attempt_prefix(self, store: Any) -> str:
        """Return a prefix for keys in `store`, which changes when torchrun restarts the job."""
        # The store outlives a restart, and each node counts restarts separately. So a rank whose
        # key holds the token of an earlier process begins the next attempt for all ranks.
        while True:
            attempt = store.compare_set("shardstream/attempt", "", "0").decode()
            rank_key = f"shardstream/{attempt}/rank-{self.global_rank}"
            if store.compare_set(rank_key, "", self.token).decode() == self.token:
                return f"shardstream/{attempt}"
            store.compare_set("shardstream/attempt", attempt, str(int(attempt) + 1))


_STORE_CLIENT = ParentValue("store_client", StoreClient.find)


def check_consistency(rank: RankInfo, settings: Mapping[str, Any]) -> None:
    """Raise `OptionError` if the JSON values in `settings` differ between the ranks of `rank`.

    A rank that arrives after the others have timed out is still compared with the first.
    """
    client = _STORE_CLIENT.get()
    if client is None:
        return
    mismatch = ""
    # The store may be a placeholder, or may have exited with rank 0. Reading needs no store.
    with suppress(RuntimeError):
        store = client.connect()
        if store is not None:
            mismatch = _find_mismatch(client, store, rank, json.dumps(settings))
    if mismatch:
        raise OptionError(
            f"The ranks disagree, and would hang or repeat samples: {mismatch}. "
            "Give every rank the same data, options, seed, epoch, state and num_workers. For a "
            "loader that only one rank runs, make its dataset with world_size=1."
        )


def _find_mismatch(client: StoreClient, store: Any, rank: RankInfo, settings_json: str) -> str:
    """Return a description of how the ranks differ, or an empty string."""
    group = f"{rank.world_size}-{hash(rank.members)}"
    # The number of checks is kept in the store, because short-lived workers also make checks.
    history_key = f"shardstream/{client.token}/{client.global_rank}/{group}"
    check_index, previous_json = json.loads(store.compare_set(history_key, "", '[0, ""]'))
    # One rank may begin the same iteration twice, after a peek that the others did not make.
    if settings_json == previous_json:
        return ""
    store.set(history_key, json.dumps([check_index + 1, settings_json]))

    # If the model is split, several processes legitimately have the same data-parallel rank.
    allows_duplicates = rank.world_size != client.world_size
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    poll_seconds = _MIN_POLL_SECONDS
    registered_prefix = None
    while True:
        # Another rank may detect a restart during the wait, and then this one registers again.
        prefix = client.get_attempt_prefix(store)
        if prefix != registered_prefix:
            registered_prefix = prefix
            check_store = dist.PrefixStore(f"{prefix}/{group}/check-{check_index}", store)
            _register_settings(check_store, rank, settings_json, allows_duplicates)
        if check_store.add("arrived", 0) >= rank.world_size or time.monotonic() > deadline:
            break
        time.sleep(poll_seconds)
        poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
    if not check_store.check(["problem"]):
        return ""
    # A failed check must run again if the same iteration is retried.
    store.set(history_key, json.dumps([check_index + 1, ""]))
    return check_store.get("problem").decode()


def _register_settings(
    store: Any, rank: RankInfo, settings_json: str, allows_duplicates: bool
) -> None:
    """Compare this rank's settings with those of the first to arrive, and store any mismatch."""
    first_entry = store.compare_set("first", "", json.dumps([rank.rank, settings_json]))
    first_rank, first_json = json.loads(first_entry)
    mismatch = describe_differences(
        json.loads(first_json),
        f"on rank {first_rank}",
        json.loads(settings_json),
        f"on rank {rank.rank}",
    )
    if not (mismatch or allows_duplicates) and store.add(f"rank-{rank.rank}", 1) > 1:
        mismatch = f"two processes both take rank={rank.rank}"
    if mismatch:
        store.set("problem", mismatch)
    store.add("arrived", 1)
