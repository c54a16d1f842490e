"""Marker files and locks, which show what other writers may be about to publish a generation."""

import re
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardstream.write.names import make_unfinished_name

_MARKER_NAME = re.compile(r"unfinished-\d+-writer-([0-9a-f]{32})")


def _get_lock_path(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"shardstream-{token}.lock")


def filter_markers(files: Iterable[str]) -> list[str]:
    """Return those of `files` that are writers' markers."""
    return [file for file in files if _MARKER_NAME.fullmatch(file)]


def is_running(marker: str) -> bool | None:
    """Return whether the writer of `marker` is alive, or None if this machine cannot tell."""
    token = marker.rpartition("-")[2]
    lock_path = _get_lock_path(token)
    if not lock_path.exists():
        return None
    try:
        # The operating system releases a lock when its process dies.
        with FileLock(lock_path, timeout=0):
            lock_path.unlink(missing_ok=True)
    except Timeout:
        return True
    except OSError, NotImplementedError:
        return None
    return False


class WriterLock:
    """A writer's random token, and a file lock that shows other local writers that it is alive."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        self._lock = FileLock(_get_lock_path(self.token), thread_local=False)
        try:
            self._lock.acquire()
        except OSError, NotImplementedError:
            # Without the lock, a second writer still fails, but only at its commit.
            self.release()

    def make_marker_name(self, generation: int) -> str:
        """Return the name of this writer's marker file in `generation`."""
        return make_unfinished_name(generation, f"writer-{self.token}")

    def release(self, has_marker: bool = False) -> None:
        """Release the lock. `has_marker` says that the marker file could not be deleted."""
        self._lock.release()
        with suppress(OSError):
            if has_marker:
                # An unlocked lock file tells a later writer that the marker is stale.
                _get_lock_path(self.token).touch()
            else:
                _get_lock_path(self.token).unlink()
