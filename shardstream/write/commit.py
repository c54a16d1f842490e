"""Publishes a generation of a dataset atomically."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from shardstream.errors import DamagedDataError, DatasetExistsError, format_option
from shardstream.format.manifest import MANIFEST, Manifest
from shardstream.storage.directory import Directory
from shardstream.storage.manifest_chain import RECORD_PREFIX, ManifestRef, find_latest_manifest
from shardstream.storage.shards import Snapshot
from shardstream.write.field_results import is_stale_result
from shardstream.write.names import filter_by_prefix, parse_generation
from shardstream.write.uploader import Uploader, make_conflict_error

Mode = Literal["create", "append", "overwrite"]
IN_DOUBT_NOTE = (
    "The write may have been published. Check with `shardstream info` before you run it again."
)


class Commit(ABC):
    """The transaction that creates the next generation of the dataset in `directory`.

    Its parent is the manifest that is the latest when it starts. It fails if that changes.

    Attributes:
        generation: The generation that is being written.
        first_generation: The first generation whose files belong to this dataset.
        base: The dataset that is being appended to, if any.
        checkpoints: The checkpoint files that interrupted writes of this generation left.
        uploader: Stores this generation's files.
    """

    uploader: Uploader

    def __init__(self, directory: Directory, mode: Mode) -> None:
        directory.can_list = True
        self.directory = directory
        self._mode = mode
        self._parent_ref = find_latest_manifest(directory)
        self._parent = self._parse_manifest(self._parent_ref)
        self._initial_files = directory.list_file_sizes()
        self.checkpoints: list[str] = []
        self.base: Snapshot | None = None
        if self._parent and mode == "append":
            with self._report_conflict_first():
                self.base = Snapshot(directory, manifest_ref=self._parent_ref)
        if self._parent:
            self.first_generation = _get_first_generation(self._parent)
            self.generation = self._parent.generation + 1
        else:
            self.first_generation = _find_unused_generation(self._initial_files)
            self.generation = self.first_generation

    @abstractmethod
    def publish(self, manifest: Manifest, staged: Mapping[str, Any]) -> Manifest:
        """Commit `manifest`, delete the files that it replaces, and return it as published.

        `staged` holds the uploads, by file name, that become visible only with the commit.
        """

    @abstractmethod
    def abort(self, keep_shards: bool) -> str:
        """Delete this generation's files, except for finished shards if `keep_shards`.

        Return a note for the user's error message, or "".
        """

    def _check_mode(self) -> None:
        """Raise DatasetExistsError if the mode is "create" and there is a dataset."""
        if self._parent and self._mode == "create":
            option = format_option("mode", "overwrite", flag="--overwrite")
            raise DatasetExistsError(
                f"{self.directory.name} already holds a dataset of {self._parent.samples:,} "
                f"samples. To replace it, pass {option}."
            )

    def _parse_manifest(self, manifest_ref: ManifestRef | None) -> Manifest | None:
        """Return None if there is no manifest, or if it is corrupt and is being overwritten."""
        if not manifest_ref:
            return None
        try:
            return manifest_ref.parse_manifest(self.directory)
        except DamagedDataError:
            if self._mode == "overwrite":
                return None
            raise

    def _check_unchanged(self) -> None:
        """Raise CommitConflictError if another writer has committed since this one started."""
        latest_ref = find_latest_manifest(self.directory)
        latest_hash = latest_ref and latest_ref.hash
        parent_hash = self._parent_ref and self._parent_ref.hash
        if latest_hash != parent_hash:
            raise make_conflict_error(self.directory)

    @contextmanager
    def _report_conflict_first(self) -> Iterator[None]:
        """Report a missing file as a conflict if another writer has committed and deleted it."""
        try:
            yield
        except DamagedDataError:
            self._check_unchanged()
            raise

    def _list_obsolete_files(self, manifest: Manifest, files: Collection[str]) -> list[str]:
        """Return those of `files` that neither `manifest` nor any later manifest can list."""
        # A later manifest lists only files of this one, and files of later generations.
        generations = range(_get_first_generation(manifest), manifest.generation + 1)
        parent_files = set()
        if self._parent and manifest.generation > self._parent.generation:
            parent_files = {entry.file for entry in self._parent.files}
        live_files = {MANIFEST, *(entry.file for entry in manifest.files)}
        live_files.update(*manifest.retained_files.values())
        obsolete_files = [
            file
            for file in files
            if (parse_generation(file) in generations or file in parent_files)
            and file not in live_files
        ]
        if not self._parent or manifest.generation <= self._parent.generation:
            return obsolete_files
        # An overwrite makes the saved results of an interrupted `compute_fields` useless.
        return obsolete_files + [file for file in files if is_stale_result(file, manifest.shards)]


def _get_first_generation(manifest: Manifest) -> int:
    if manifest.first_generation:
        return manifest.first_generation
    # The manifest does not record it, so infer it from the file names.
    generations = {parse_generation(entry.file) for entry in manifest.files} - {0}
    return min(generations, default=manifest.generation)


def _find_unused_generation(files: Collection[str]) -> int:
    """Return the generation to start with in a directory that has `files` but no manifest."""
    # Files of an unfinished write may be resumed or deleted. Any others, such as shards that were
    # copied here without a manifest, must be left alone, so their generations are skipped.
    unfinished = {parse_generation(file) for file in filter_by_prefix(files, "unfinished-")}
    occupied = {parse_generation(file) for file in files} - unfinished
    record_count = len(filter_by_prefix(files, RECORD_PREFIX))
    return 1 + max([record_count, *occupied])
