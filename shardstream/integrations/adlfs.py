"""adlfs, which has no option for the retries of Azure's client, and closes it too late."""

import atexit
import weakref
from typing import Any

from shardstream.integrations.private_names import check_private_names

check_private_names("python", weakref, "finalize._registry")


def disable_client_retries(fs: Any) -> Any:
    """Return `fs` with its client's retries off. They delay a connection error by a minute."""
    client = fs.service_client
    # This is an instance attribute, so it cannot be checked at import.
    check_private_names("azure-storage-blob", client, "_config.retry_policy.total_retries")
    client._config.retry_policy.total_retries = 0
    return fs


def close_before_event_loop_stops(fs: Any) -> None:
    """Run the finalizers of `fs` at exit, while fsspec's event loop can still serve them.

    Exit hooks run in reverse order of registration. If any finalizer was created before fsspec
    was imported, as torch does, the loop stops first and each of these prints a traceback.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        state = finalizer.peek()
        if state is not None and state[0] is fs:
            atexit.register(finalizer)
