"""Commits a dataset on a file system or in an object store.

Correctness does not depend on timing. A write commits by creating one file, whose name is derived
from the parent manifest, and which is never deleted (`storage/manifest_chain.py`). Other files are
only ever created, and are deleted only once no future manifest can list them.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from shardstream.errors import ShardstreamError, StorageError
from shardstream.format.manifest import MANIFEST, FileEntry, Manifest
from shardstream.format.wire import compute_hex_hash, make_corruption_error
from shardstream.storage.directory import Directory
from shardstream.storage.local import LocalDirectory
from shardstream.storage.manifest_chain import (
    ManifestRef,
    find_chain_ends,
    find_latest_manifest,
    get_record_name,
)
from shardstream.storage.remote import RemoteDirectory
from shardstream.storage.threads import StopRequested, map_in_threads, stop_when
from shardstream.write.commit import IN_DOUBT_NOTE, Commit, Mode
from shardstream.write.markers import WriterLock, filter_markers, is_running
from shardstream.write.names import (
    filter_by_prefix,
    make_file_name,
    make_unfinished_name,
    parse_generation,
    strip_alternative_suffix,
)
from shardstream.write.uploader import Uploader, make_conflict_error

_ABORT_TIMEOUT_SECONDS = 1
_CLEANUP_TIMEOUT_SECONDS = 120


@contextmanager
def _run_best_effort(timeout_seconds: float) -> Iterator[None]:
    """Leave the block without an error if storage fails or `timeout_seconds` elapse."""
    deadline = time.monotonic() + timeout_seconds
    with suppress(StorageError, StopRequested), stop_when(lambda: time.monotonic() > deadline):
        yield


def _make_manifest_name(manifest: Manifest, manifest_ref: ManifestRef) -> str:
    return make_file_name("manifest", manifest.generation, f"-{manifest_ref.hash}.json")


class DirectoryCommit(Commit):
    """A commit that relies only on create-only writes.

    Writers with the same parent share a generation's file names, so that a rerun finds its finished
    shards. Each writer creates a marker file. To delete files of an uncommitted generation, a
    writer first creates the generation's "closed" file, and then lists the other markers. A new
    writer first creates its marker, and then checks for the "closed" file. So at least one of the
    two sees the other.
    """

    def __init__(self, directory: Directory, mode: Mode) -> None:
        super().__init__(directory, mode)
        self._local_directory = directory if isinstance(directory, LocalDirectory) else None
        self._set_generation(self.generation)
        if self._parent_ref and self._parent:
            # The parent's writer may have been killed before it cleaned up.
            self._delete_obsolete_files(self._parent_ref, self._parent, self._initial_files)
        self._check_mode()
        self._check_no_running_writer()
        self._writer_lock = WriterLock()
        # Whether the request that commits was sent and not rejected, and whether it succeeded.
        self._may_be_committed = False
        self._is_committed = False
        try:
            if self._local_directory:
                self._local_directory.make_directories()
            self._register_writer()
        except BaseException:
            self.abort(keep_shards=True)
            raise

    def publish(self, manifest: Manifest, staged: Mapping[str, Any]) -> Manifest:
        directory = self.directory
        manifest = self._restore_primary_names(manifest)
        files = directory.list_file_sizes()
        self._check_can_publish(manifest, files)
        if self._list_other_writers(files) and self._mode == "append":
            # Two concurrent appends of equal data must differ, or both would report success.
            manifest = replace(manifest, writer=self._writer_lock.token)
        manifest_data = manifest.pack()
        manifest_ref = ManifestRef(MANIFEST, compute_hex_hash(manifest_data), manifest_data)
        # If manifest.json is corrupt or deleted, no record links the earlier manifests to this one.
        chain_ends = []
        if not self._parent:
            chain_ends = find_chain_ends(directory, self._initial_files)
        if self._parent_ref or chain_ends:
            file = self.uploader.upload(_make_manifest_name(manifest, manifest_ref), manifest_data)
            manifest_ref = manifest_ref._replace(file=file)

        if self._parent_ref:
            self._link_chains(chain_ends, self._parent_ref)
            record_file = get_record_name(self._parent_ref.hash)
            self._create_commit_file(record_file, manifest_ref.pack_record(), manifest_ref)
        else:
            self._create_commit_file(MANIFEST, manifest_data, manifest_ref)
            self._link_chains(chain_ends, manifest_ref)
        directory.sync()
        self._is_committed = True
        self._delete_obsolete_files(manifest_ref, manifest, files)
        self._writer_lock.release()
        return manifest

    def _create_commit_file(self, file: str, data: bytes, manifest_ref: ManifestRef) -> None:
        """Commit `manifest_ref` by creating `file`. Raise if another writer has created it."""
        directory = self.directory
        # The files that the manifest lists must be durable before it is.
        directory.sync()
        self._may_be_committed = True
        # An attempt that timed out may have succeeded. If it created manifest.json, a later writer
        # may have replaced that since, in which case a record follows this manifest.
        if (
            directory.create(file, data)
            or directory.read(file) == data
            or directory.exists(get_record_name(manifest_ref.hash))
        ):
            return
        self._may_be_committed = False
        self._check_unchanged()
        raise StorageError(
            f"Another writer is creating {directory.describe(file)}, or was killed while doing so. "
            "This one added nothing. If none is running, delete that file and write again."
        )

    def abort(self, keep_shards: bool) -> str:
        has_marker = True
        if self._is_committed:
            note = "The write was published, so do not run it again."
        elif self._may_be_committed:
            # The commit request may still succeed, so no file can be deleted.
            note = IN_DOUBT_NOTE
        else:
            # Assumed until the directory shows otherwise.
            has_checkpoints = True
            # After a transient failure or Ctrl-C, the store may be unreachable.
            with _run_best_effort(_ABORT_TIMEOUT_SECONDS if keep_shards else math.inf):
                # The failure that caused the abort is the one to report.
                with suppress(ShardstreamError):
                    files = self.directory.list_file_sizes()
                    has_checkpoints = bool(filter_by_prefix(files, self._checkpoint_prefix))
                    if not (keep_shards and has_checkpoints) and self._delete_generation():
                        has_checkpoints = False
                self.directory.delete(self._marker_file)
                has_marker = False
            note = ""
            if has_checkpoints:
                note = "Finished shards are kept. Run the write again to resume from them."
        self._writer_lock.release(has_marker)
        if self._local_directory:
            self._local_directory.remove_if_new_and_empty()
        return note

    def _link_chains(self, chain_ends: list[str], target: ManifestRef) -> None:
        """Lead readers to `target` even if a delayed request restores an old manifest.json."""
        data = target.pack_record()
        for manifest_hash in chain_ends:
            if manifest_hash == target.hash:
                continue
            record = get_record_name(manifest_hash)
            if not self.directory.create(record, data) and self.directory.read(record) != data:
                raise make_conflict_error(self.directory)

    def _check_no_running_writer(self) -> None:
        """Raise if a writer on this machine is running, and delete markers of dead local ones."""
        for marker in filter_markers(self._initial_files):
            is_alive = is_running(marker)
            if is_alive:
                raise ShardstreamError(
                    f"Another writer of {self.directory.name} is running, so this one wrote "
                    "nothing. Write again when the other has finished."
                )
            # On remote storage, a dead writer's requests may still be in flight.
            if is_alive is False and self.directory.is_local:
                self.directory.delete(marker)

    def _set_generation(self, generation: int) -> None:
        self.generation = generation
        if self._local_directory:
            self._local_directory.temporary_prefix = make_unfinished_name(generation, "scratch-")

    def _register_writer(self) -> None:
        """Create this writer's marker in the first generation that is not closed."""
        directory = self.directory
        files = self._initial_files
        for generation in count(self.generation):
            self._set_generation(generation)
            if self._closed_file in files:
                continue
            directory.create(self._marker_file, b"writer", is_durable=False)
            files = directory.list_file_sizes()
            # Check again after creating the marker: the class docstring explains the order.
            if self._closed_file not in files:
                break
            directory.delete(self._marker_file)
        # Some S3-compatible stores ignore the create-only condition. The marker exists, so creating
        # it again must fail.
        if (
            isinstance(directory, RemoteDirectory)
            and directory.url.startswith(("s3://", "s3a://"))
            and directory.create(self._marker_file, b"writer")
        ):
            # The marker may instead have been deleted by a writer that has just committed.
            self._check_unchanged()
            raise directory.make_create_only_error()
        self._check_unchanged()
        self.uploader = Uploader(directory, self.generation, self._marker_file)
        self.checkpoints = filter_by_prefix(files, self._checkpoint_prefix)

    def _check_can_publish(self, manifest: Manifest, file_sizes: Mapping[str, int]) -> None:
        # Hours may have passed since the first shard was stored, so verify that each still exists.
        with self._report_conflict_first():
            for entry in manifest.files:
                is_new = parse_generation(entry.file) == self.generation
                if is_new and file_sizes.get(entry.file) != entry.bytes:
                    location = self.directory.describe(entry.file)
                    raise make_corruption_error(location, "it is missing or truncated")
        self._check_unchanged()
        other_markers = self._list_other_writers(file_sizes)
        if other_markers and not self.directory.creates_exclusively:
            raise StorageError(
                f"Another writer of {self.directory.name} may be running, and this mount cannot "
                f"tell which of two was first. If none is, delete {other_markers[0]} there and "
                "write again."
            )

    def _restore_primary_names(self, manifest: Manifest) -> Manifest:
        """Rename `-alt` files over those that an interrupted write of other input left.

        This requires a local directory that no other writer uses.
        """
        directory = self._local_directory
        files = [entry.file for entry in manifest.files]
        if not directory or all(strip_alternative_suffix(file) == file for file in files):
            return manifest

        def rename_entry[E: FileEntry](entry: E) -> E:
            primary_name = strip_alternative_suffix(entry.file)
            is_new = parse_generation(primary_name) == self.generation
            if primary_name != entry.file and is_new and directory.rename(entry.file, primary_name):
                return msgspec.structs.replace(entry, file=primary_name)
            return entry

        with self._close_generation() as is_exclusive:
            if not is_exclusive:
                return manifest
            tokenizers = {key: rename_entry(entry) for key, entry in manifest.tokenizers.items()}
            shards = tuple(rename_entry(entry) for entry in manifest.shards)
            index = rename_entry(manifest.index)
        return replace(manifest, shards=shards, index=index, tokenizers=tokenizers)

    def _delete_generation(self) -> bool:
        """Delete this generation's files. Return False if another writer may still need them."""
        directory = self.directory
        if not self._filter_generation_files(directory.list_file_sizes()):
            return True
        with self._close_generation() as is_exclusive:
            if is_exclusive:
                self._delete_files(self._filter_generation_files(directory.list_file_sizes()))
                return True
        # If another writer has committed this generation, its manifest says what is obsolete.
        latest_ref = find_latest_manifest(directory)
        if not latest_ref:
            return False
        latest = latest_ref.parse_manifest(directory)
        if latest.generation < self.generation:
            return False
        self._delete_obsolete_files(latest_ref, latest, directory.list_file_sizes())
        return True

    @contextmanager
    def _close_generation(self) -> Iterator[bool]:
        """Exclude new writers, and yield whether no other writer can use the generation's files."""
        if self._list_other_writers(self.directory.list_file_sizes()):
            yield False
            return
        self.directory.create(self._closed_file, b"closed", is_durable=False)
        other_markers = self._list_other_writers(self.directory.list_file_sizes())
        # Read the manifest after the markers, since a writer commits and then deletes its marker.
        latest = self._parse_manifest(find_latest_manifest(self.directory))
        is_committed = latest and latest.generation >= self.generation
        yield not other_markers and not is_committed
        # On remote storage a retried delete may still be in flight, so the generation stays closed.
        if self._local_directory:
            self.directory.delete(self._closed_file)

    def _delete_obsolete_files(
        self, manifest_ref: ManifestRef, manifest: Manifest, files: Collection[str]
    ) -> None:
        """Update manifest.json, and delete those of `files` that `manifest` makes obsolete."""
        # The dataset is valid without this, and the next writer repeats it.
        with _run_best_effort(_CLEANUP_TIMEOUT_SECONDS):
            if manifest_ref.text and manifest_ref.file != MANIFEST:
                # Some mounts cannot replace a file, and readers do not depend on this copy.
                with suppress(StorageError):
                    self.directory.replace(MANIFEST, manifest_ref.text)
            # Keep the manifest's numbered file, in case a delayed request restores an old copy.
            manifest_files = (
                strip_alternative_suffix(manifest_ref.file),
                _make_manifest_name(manifest, manifest_ref),
            )
            obsolete_files = [
                file
                for file in self._list_obsolete_files(manifest, files)
                if strip_alternative_suffix(file) not in manifest_files
            ]
            if obsolete_files:
                self.directory.sync()
                self._delete_files(obsolete_files)

    def _delete_files(self, files: list[str]) -> None:
        map_in_threads(self.directory.delete, files, self.directory.is_local)

    def _filter_generation_files(self, files: Collection[str]) -> list[str]:
        """Return this generation's files, except for this writer's marker and the "closed" file."""
        excluded = (self._marker_file, self._closed_file)
        return [
            file
            for file in files
            if parse_generation(file) == self.generation and file not in excluded
        ]

    def _list_other_writers(self, files: Collection[str]) -> list[str]:
        """Return the markers of this generation's other writers."""
        return filter_markers(self._filter_generation_files(files))

    @property
    def _marker_file(self) -> str:
        return self._writer_lock.make_marker_name(self.generation)

    @property
    def _closed_file(self) -> str:
        return make_unfinished_name(self.generation, "closed")

    @property
    def _checkpoint_prefix(self) -> str:
        return make_unfinished_name(self.generation, "checkpoint-")
