"""Stores the files of an uncommitted write, from any process."""

import json
from dataclasses import dataclass
from typing import Any

from shardstream.errors import CommitConflictError
from shardstream.storage.directory import Directory
from shardstream.write.names import make_alternative_name


def make_conflict_error(directory: Directory) -> CommitConflictError:
    """Return the error for a write that another writer of `directory` has committed before."""
    return CommitConflictError(
        f"Another writer changed {directory.name} during this write, and its dataset is intact. "
        "This one added nothing. Inspect the dataset with `shardstream info`, then write again."
    )


@dataclass(frozen=True)
class Uploader:
    """Creates files and never replaces one, so that no delayed request can corrupt a dataset.

    Attributes:
        directory: The dataset's directory.
        generation: The generation that is being written.
        marker: A file that exists for as long as this write can be published. None if the storage
            has no markers and no checkpoints.
    """

    directory: Directory
    generation: int
    marker: str | None

    def is_active(self) -> bool:
        """Return False if the write has ended, or if this machine sees a different directory."""
        return not self.marker or self.directory.exists(self.marker)

    def can_write(self) -> bool:
        """Return `is_active()`. Raise StorageError if this process has read-only access."""
        if not self.is_active():
            return False
        if self.marker:
            # The marker exists, so this only tests the permission.
            self.directory.create(self.marker, b"writer", is_durable=False)
        return True

    def upload(self, file: str, data: bytes) -> str:
        """Store `data` as `file` or, if that has other content, under the next alternative name.

        Return the name that was used.
        """
        if not self.is_active():
            raise make_conflict_error(self.directory)
        collision_count = 0
        while True:
            name = make_alternative_name(file, collision_count)
            # A file with equal content is from an earlier attempt, or from an identical write.
            if self.directory.create(name, data) or self.directory.read(name) == data:
                return name
            collision_count += 1

    def write_checkpoint(self, file: str, state: dict[str, Any]) -> None:
        """Store `state` as JSON in `file`, if this write can be resumed."""
        if self.marker:
            self.directory.create(file, json.dumps(state).encode(), is_durable=False)

    def read_checkpoint(self, file: str) -> dict[str, Any] | None:
        """Return the state in `file`, or None if it is missing or a power failure truncated it."""
        try:
            return dict(json.loads(self.directory.read(file) or b""))
        except ValueError:
            return None
