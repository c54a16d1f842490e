"""The transaction that adds, fills, replaces or drops fields beside a dataset's shards."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shardstream.errors import OptionError
from shardstream.format.manifest import AddedField, Manifest
from shardstream.format.schema import Field
from shardstream.storage.directory import Directory
from shardstream.storage.field_files import open_added_fields
from shardstream.storage.manifest_chain import require_latest_manifest
from shardstream.write.commit import Commit
from shardstream.write.field_writer import FieldWriter
from shardstream.write.writer import begin_commit


class FieldCommit:
    """Changes the added fields of the dataset that `commit` builds on.

    Attributes:
        dataset: The dataset before the change.
        existing: Its added fields, by name.
    """

    def __init__(self, commit: Commit) -> None:
        assert commit.base
        self.dataset = commit.base
        self.existing = open_added_fields(commit.base)
        self._commit = commit
        self._writers: list[FieldWriter] = []

    def open_writer(self, field: Field, fills: bool) -> FieldWriter:
        """Return a writer of `field`. If `fills`, the values that it has already are kept."""
        check_field_name(self.dataset.manifest, field.name, self.dataset.directory)
        existing = self.existing.get(field.name) if fills else None
        writer = FieldWriter(self._commit.uploader, self.dataset, field, existing)
        self._writers.append(writer)
        return writer

    def publish(self, dropped_names: Collection[str] = (), purge: bool = False) -> Manifest:
        """Commit the fields of all writers, and remove `dropped_names`.

        A file that leaves a field is retained for open readers, until that field changes again.
        With `purge`, the files of `dropped_names` are deleted now.
        """
        parent = self.dataset.manifest
        entries = {entry.field.name: entry for entry in parent.added_fields}
        retained_files = dict(parent.retained_files)
        changes: dict[str, AddedField | None] = dict.fromkeys(dropped_names)
        changes |= {writer.field.name: writer.finish() for writer in self._writers}
        for name, entry in changes.items():
            old_files = _list_files(entries, name)
            if entry:
                entries[name] = entry
            else:
                entries.pop(name, None)
            removed_files = sorted(old_files - _list_files(entries, name))
            if purge:
                retained_files.pop(name, None)
            elif removed_files:
                retained_files[name] = tuple(removed_files)
        manifest = replace(
            parent,
            generation=self._commit.generation,
            first_generation=self._commit.first_generation,
            writer=None,
            added_fields=tuple(entries.values()),
            retained_files=retained_files,
        )
        return self._commit.publish(manifest, {})


@contextmanager
def begin_field_commit(directory: Directory) -> Iterator[FieldCommit]:
    """Yield a transaction on the dataset in `directory`, which an error in the block aborts."""
    # An append would create a missing dataset.
    directory.can_list = True
    require_latest_manifest(directory)
    commit = begin_commit(directory, "append")
    try:
        yield FieldCommit(commit)
    except BaseException as error:
        note = commit.abort(keep_shards=False)
        # An interrupted append may have left checkpoints, and the note would be about those.
        if note and not commit.checkpoints:
            error.add_note(note)
        raise


def check_field_name(manifest: Manifest, name: object, directory: Directory) -> None:
    """Raise `OptionError` unless `name` can be an added field of the dataset in `directory`."""
    if not (isinstance(name, str) and name):
        raise OptionError(f"A field's name must be a string that is not empty, got {name!r:.60}.")
    if manifest.schema.get(name):
        raise OptionError(
            f"The field {name!r} is stored in the shards of {directory.name}, which never change.",
            remedy=f"Add the values under another name, and read them as {name!r} with "
            f'Source(url, fields={{"{name}": OTHER_NAME}}).',
        )


def _list_files(entries: Mapping[str, AddedField], name: str) -> set[str]:
    if name not in entries:
        return set()
    return {file.file for file in entries[name].files}
