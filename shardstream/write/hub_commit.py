"""Commits a dataset on the Hugging Face Hub, whose commits are atomic and name their parent."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardstream.errors import CommitConflictError, StorageError
from shardstream.format.manifest import MANIFEST, Manifest
from shardstream.storage.hub import HubDirectory
from shardstream.write.commit import IN_DOUBT_NOTE, Commit, Mode
from shardstream.write.names import make_file_name, make_shard_name
from shardstream.write.uploader import Uploader

_MAX_ATTEMPTS = 20


class HubCommit(Commit):
    """Publishes all files in one Hub commit. Before that, there is nothing to delete or resume."""

    def __init__(self, directory: HubDirectory, mode: Mode) -> None:
        super().__init__(directory, mode)
        self._check_mode()
        self._hub = directory
        self.uploader = Uploader(directory, self.generation, None)
        directory.file_count = self._count_retained_files()
        # Fail before the input is read, not when the last of these files is uploaded.
        required_files = [
            make_shard_name(self.generation, "000000"),
            make_file_name("index", self.generation, ".mp"),
            MANIFEST,
        ]
        directory.check_file_count(directory.file_count + len(required_files))
        directory.check_writable(required_files)

    def _count_retained_files(self) -> int:
        """Return how many of the directory's files this write neither replaces nor deletes."""
        retained = set(self._initial_files) - {MANIFEST}
        # An append replaces only the index. An overwrite replaces all files of the parent.
        if self._parent and self.base:
            retained.discard(self._parent.index.file)
        elif self._parent:
            retained -= {entry.file for entry in self._parent.files}
        return len(retained)

    def publish(self, manifest: Manifest, staged: Mapping[str, Any]) -> Manifest:
        hub = self._hub
        if self._mode == "append":
            # Two concurrent appends of equal data must differ, or both would report success.
            manifest = replace(manifest, writer=secrets.token_hex(16))
        hub.staged |= staged
        manifest_data = manifest.pack()
        hub.create(MANIFEST, manifest_data)
        message = f"Write generation {self.generation}: {manifest.samples:,} samples"
        for _ in range(_MAX_ATTEMPTS):
            existing_files = hub.list_file_sizes()
            obsolete_files = self._list_obsolete_files(manifest, existing_files)
            # Each worker has counted only the files that it uploaded.
            hub.check_file_count(len({*existing_files, *hub.staged}) - len(obsolete_files))
            if hub.commit(message, obsolete_files):
                return manifest
            # The branch has a new commit: an attempt that timed out, another writer's, or one that
            # changed unrelated files. Only the last is retried.
            hub.refresh()
            if hub.read(MANIFEST) == manifest_data:
                return manifest
            try:
                self._check_unchanged()
            except CommitConflictError:
                if not hub.is_commit_uncertain:
                    raise
                raise StorageError(
                    f"Another writer changed {hub.name} while a commit request had no response."
                ) from None
        raise StorageError(
            f"{hub.name} received other commits during each of {_MAX_ATTEMPTS} attempts. Write "
            "again when it is idle."
        )

    def abort(self, keep_shards: bool) -> str:
        if self._hub.is_commit_uncertain:
            return IN_DOUBT_NOTE
        return ""
