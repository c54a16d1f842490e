"""The worker pool of `shardstream write`: local processes or a Dask cluster."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from distributed import Client

from shardstream.errors import OptionError
lazy from shardstream.storage.messages import redact_secrets

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_worker_pool(scheduler: str | None, processes: int | None) -> Iterator[dict[str, Any]]:
    """Yield the `processes` and `executor` keywords of a `Writer`.

    `scheduler` is the address of a Dask scheduler, or None for local processes. `processes`
    defaults to the number of local cores, or of the cluster's threads.
    """
    if not scheduler:
        if processes is None:
            processes = os.process_cpu_count()
        yield {"processes": processes}
        return
    try:
        # The first use of the name resolves the lazy import.
        client_class = Client
    except ImportError:
        raise OptionError("--scheduler needs Dask: pip install distributed") from None
    address = redact_secrets(scheduler)
    try:
        client = client_class(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise OptionError(f"No Dask scheduler answers at {address}. Check the address.") from error
    with client, warnings.catch_warnings():
        # Tasks carry their tokenizer, so they are expected to be large.
        warnings.filterwarnings("ignore", "Sending large graph")
        thread_count = sum(client.nthreads().values())
        if thread_count == 0:
            raise OptionError(f"The Dask scheduler at {address} has no workers. Start one or more.")
        if processes is None:
            processes = thread_count
        # Tasks write files, so Dask must not deduplicate those with equal arguments.
        yield {"processes": processes, "executor": client.get_executor(pure=False)}
