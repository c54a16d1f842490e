"""Where `compute_fields` saves its results, and how they become added fields."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardstream.errors import CommitConflictError, InputError, OptionError, StorageError
from shardstream.format.block import Column
from shardstream.format.schema import Field
from shardstream.ragged import Array
from shardstream.storage.directory import Directory, Location
from shardstream.storage.field_files import open_added_fields
from shardstream.storage.local import LocalDirectory
from shardstream.storage.opening import Storage
from shardstream.storage.shards import Snapshot
from shardstream.storage.threads import map_in_threads
from shardstream.write.field_commit import FieldCommit, begin_field_commit
from shardstream.write.field_results import ResultFile, merge_results, read_results, save_results


class FieldStatus(NamedTuple):
    """A field that has values, committed or only saved.

    Attributes:
        field: Its kind and special ids.
        done_bits: A packed mask of the samples that have a value, or None if all have one.
    """

    field: Field
    done_bits: Array | None


class ResultStore:
    """Saves results for the samples of `dataset`, beside it or in `checkpoint_directory`."""

    def __init__(self, dataset: Snapshot, checkpoint_directory: Location | None) -> None:
        self._dataset = dataset
        self._result_directory = copy.copy(dataset.directory)
        if checkpoint_directory is not None:
            storage = Storage(dataset.directory.options)
            self._result_directory = storage.open_directory(checkpoint_directory)
        if self._result_directory.url.startswith("hf://"):
            raise OptionError(
                f"{self._result_directory.name} is on the Hub, which stores files only in commits, "
                "so it cannot hold unfinished results.",
                remedy="Pass a checkpoint_directory that all ranks can access.",
            )
        if dataset.directory.is_http:
            raise OptionError(
                f"{dataset.directory.name} is on a web server, which cannot be written to.",
                remedy="Copy the dataset to a disk or an object store.",
            )
        self._result_directory.can_list = True

    def open_latest(self) -> Snapshot:
        """Return the dataset with the fields that it has now. Raise if it was overwritten."""
        latest = Snapshot(self._reopen_directory())
        self._check_same_samples(latest)
        return latest

    def iter_saved_results(self, name: str) -> Iterator[tuple[Array, Column]]:
        """Yield the indices and the values of the field `name` that are saved for a commit."""
        files_by_name, _ = read_results(self._result_directory, self.open_latest().shards)
        return merge_results(self._result_directory, files_by_name.get(name, []))

    def read_status(self) -> dict[str, FieldStatus]:
        """Return every field that has values now, which may be more than `dataset` knows of."""
        if isinstance(self._result_directory, LocalDirectory):
            self._result_directory.make_directories()
        sample_count = self._dataset.sample_count
        latest = self.open_latest()
        files_by_name, saved_masks = read_results(self._result_directory, latest.shards)
        fields = {name: files[0].field for name, files in files_by_name.items()}
        masks = {name: mask[:sample_count] for name, mask in saved_masks.items()}
        status = {}
        for name, files in open_added_fields(latest).items():
            status[name] = FieldStatus(files.field, None)
            if not files.is_complete:
                fields[name] = files.field
                masks[name] = files.get_value_mask(0, sample_count) | masks.get(name, False)
            else:
                fields.pop(name, None)
        for name, field in fields.items():
            status[name] = FieldStatus(field, np.packbits(masks[name]))
        return status

    def save(self, field: Field, indices: Array, column: Column) -> None:
        """Store the values `column` of the samples `indices`, so that a later call finds them."""
        save_results(self._result_directory, self._dataset.shards, field, indices, column)

    def commit(self, names: Collection[str], is_required: Array) -> int:
        """Commit the saved results for `names`. Return the number of samples that got a value.

        Raise unless every sample of the mask `is_required` then has all those fields.
        """
        directory = self._reopen_directory()
        latest = Snapshot(directory)
        self._check_same_samples(latest)
        files_by_name, _ = read_results(self._result_directory, latest.shards)
        files_by_name = {name: files_by_name.get(name, []) for name in names}
        is_new = np.zeros(latest.sample_count, bool)
        if not any(files_by_name.values()):
            added_fields = open_added_fields(latest)
            for name in names:
                has_value = np.zeros(len(is_required), bool)
                if name in added_fields:
                    has_value = added_fields[name].get_value_mask(0, len(is_required))
                self._check_complete(name, is_required, has_value)
            return 0
        try:
            with begin_field_commit(directory) as commit:
                self._check_same_samples(commit.dataset)
                for name, files in files_by_name.items():
                    has_value = self._write_field(commit, name, files, is_new)
                    self._check_complete(name, is_required, has_value)
                commit.publish()
        except Exception as error:
            error.add_note("The results are saved. Call compute_fields again to commit them.")
            raise
        # Only these, since another job may be saving results for other samples.
        merged_files = [file.header.file for files in files_by_name.values() for file in files]
        result_directory = self._result_directory
        map_in_threads(result_directory.delete, merged_files, result_directory.is_local)
        return int(is_new.sum())

    def _write_field(
        self, commit: FieldCommit, name: str, files: Sequence[ResultFile], is_new: Array
    ) -> Array:
        """Fill the field from `files`, mark those samples in `is_new`, and return its mask."""
        existing = commit.existing.get(name)
        has_value = np.zeros(len(is_new), bool)
        fields = {file.field for file in files}
        if existing:
            has_value = existing.get_value_mask(0, len(is_new))
            fields.add(existing.field)
        if len(fields) > 1:
            raise InputError(
                f"The values of {name!r} have different types: "
                f"{[field.to_json() for field in fields]}.",
                remedy=f"Discard them with drop_fields(url, {name!r}).",
            )
        if files:
            writer = commit.open_writer(files[0].field, fills=True)
            for indices, column in merge_results(self._result_directory, files):
                rows = np.flatnonzero(~has_value[indices])
                writer.push(indices[rows], column.take(rows))
                is_new[indices[rows]] = True
                has_value[indices] = True
        return has_value

    def _check_complete(self, name: str, is_required: Array, has_value: Array) -> None:
        missing_count = np.count_nonzero(is_required & ~has_value[: len(is_required)])
        if missing_count:
            raise StorageError(
                f"{self._result_directory.name} lacks the results of {missing_count:,} sample(s) "
                f"for {name!r}, so nothing was committed.",
                remedy="All ranks must see the same directory. If they do, call compute_fields "
                "again.",
            )

    def _check_same_samples(self, latest: Snapshot) -> None:
        hashes = [shard.hash for shard in self._dataset.shards]
        if [shard.hash for shard in latest.shards[: len(hashes)]] != hashes:
            raise CommitConflictError(
                f"{latest.directory.name} was overwritten after the dataset was opened.",
                remedy="Open it again.",
            )

    def _reopen_directory(self) -> Directory:
        # A commit changes the object, which the dataset's readers share.
        directory = self._dataset.directory
        if directory.url.startswith("hf://"):
            # That object is pinned to the revision that the dataset was opened at.
            return Storage(directory.options).open_directory(directory.url)
        return copy.copy(directory)
