"""`add_fields` and `drop_fields`, which change a dataset's fields without rewriting its shards."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardstream.encode.field_values import (
    TokenRows,
    Values,
    convert_values,
    has_token_settings,
    infer_added_field,
    make_token_rows,
    normalize_values,
)
from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.manifest import Manifest
from shardstream.format.schema import Field
from shardstream.sources.view import View
from shardstream.storage.directory import Directory, Location
from shardstream.storage.opening import Storage
from shardstream.storage.retries import Retries
from shardstream.text.stored import load_tokenizer
from shardstream.write.field_commit import FieldCommit, begin_field_commit, check_field_name
from shardstream.write.field_results import delete_results, list_result_files
from shardstream.write.field_writer import FieldWriter, Indices

# This bounds the memory that converting Python values or tokenizing takes.
_SLICE_SAMPLES = 2**14


def add_fields(
    dataset: Location,
    fields: Mapping[str, Any],
    *,
    like: Mapping[str, str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    retries: Retries | None = None,
) -> None:
    """Add fields to a dataset in one commit. Its shards are not rewritten, and open readers go on.

    If a field exists and some samples lack it, as after an append, pass the values of those
    samples alone.

    Args:
        dataset: The dataset's directory or URL.
        fields: Maps each name to one value for each sample, in write order: numbers, strings, float
            arrays or rows of ids, in a list, a tensor, or a NumPy or Arrow array.
        like: Maps a name to a token field, such as "tgt", whose tokenizer and special tokens it
            gets. Strings are then tokenized, and rows of ids lose their padding. Other values are
            stored unchanged.
        overwrite: Replace the values of an added field that exists.
        storage_options: Passed to the fsspec file system.
        retries: The retry policy for remote requests.
    """
    if not (isinstance(fields, Mapping) and fields):
        raise OptionError(
            f'fields must map names to values, as in {{"score": scores}}, got {fields!r:.60}.'
        )
    values = {name: normalize_values(name, values) for name, values in fields.items()}
    directory = _open_directory(dataset, storage_options, retries)
    add_field_tables(directory, [values], like or {}, overwrite)


def drop_fields(
    dataset: Location,
    names: str | Iterable[str],
    *,
    purge: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    retries: Retries | None = None,
) -> None:
    """Remove added fields from a dataset in one commit.

    It also discards the results that an interrupted `compute_fields` saved for them.

    Args:
        dataset: The dataset's directory or URL.
        names: The fields to remove.
        purge: Delete their files now, also if the fields were dropped earlier. By default the files
            stay for open readers, until a later field of that name is dropped or replaced.
        storage_options: Passed to the fsspec file system.
        retries: The retry policy for remote requests.
    """
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise OptionError("names must list at least one field.")
    directory = _open_directory(dataset, storage_options, retries)
    with begin_field_commit(directory) as commit:
        manifest = commit.dataset.manifest
        files = directory.list_file_sizes()
        for name in names:
            is_retained = purge and name in manifest.retained_files
            if not (name in commit.existing or is_retained or list_result_files(files, name)):
                raise _make_not_added_error(name, manifest, directory)
        commit.publish(names, purge)
    delete_results(directory, names)


def add_field_tables(
    directory: Directory,
    tables: Iterable[Mapping[str, Values]],
    like: Mapping[str, str],
    overwrite: bool,
) -> Manifest:
    """Like `add_fields`, for values that arrive in consecutive `tables`. Return the manifest."""
    if not isinstance(like, Mapping):
        raise OptionError(
            f'like must map names to token fields, as in {{"hypothesis": "tgt"}}, got {like!r:.60}.'
        )
    with begin_field_commit(directory) as commit:
        inputs: dict[str, _FieldInput] = {}
        for table in tables:
            if not inputs:
                check_like_names(like, table)
                for name in table:
                    inputs[name] = _FieldInput(commit, name, like.get(name), overwrite)
            for name, field_input in inputs.items():
                field_input.push(table[name])
        for field_input in inputs.values():
            field_input.check_count()
        manifest = commit.publish()
    delete_results(directory, inputs)
    return manifest


def check_like_names(like: Iterable[str], names: Iterable[str]) -> None:
    """Raise `OptionError` if `like` has a key that is not among the new fields `names`."""
    unknown_names = sorted(set(like) - set(names))
    if unknown_names:
        raise OptionError(
            f"{format_option('like')} names {unknown_names[0]!r}, and the new fields are "
            f"{list(names)}."
        )


class _FieldInput:
    """Converts and counts the values of the field `name`, and passes them to its writer."""

    def __init__(
        self, commit: FieldCommit, name: str, like_name: str | None, overwrite: bool
    ) -> None:
        dataset = commit.dataset
        check_field_name(dataset.manifest, name, dataset.directory)
        self._commit = commit
        self._name = name
        self._count = 0
        self._writer: FieldWriter | None = None
        self._token_rows: TokenRows | None = None
        if like_name is not None:
            self._token_rows = self._make_token_rows(like_name)
        self._indices: Indices = range(dataset.sample_count)
        self._existing = None if overwrite else commit.existing.get(name)
        if self._existing:
            self._indices = np.flatnonzero(~self._existing.get_value_mask(0, dataset.sample_count))
            # The new rows of a token field must be stored in the same form as the earlier ones.
            if has_token_settings(self._existing.field):
                if self._token_rows and self._token_rows.field != self._existing.field:
                    raise OptionError(
                        f"The earlier values of {name!r} were stored with other special tokens "
                        f"than those of {like_name!r}.",
                        remedy=f"Fill it without {format_option('like')}.",
                    )
                self._token_rows = self._make_token_rows(name)
            elif self._token_rows:
                raise OptionError(
                    f"{name!r} was added without {format_option('like')}, so fill it without."
                )

    def push(self, values: Values) -> None:
        """Add the next samples' values."""
        first = self._count
        self._count += len(values)
        # Surplus values are only counted, for the error message.
        if not len(values) or self._count > len(self._indices):
            return
        if not self._writer:
            self._writer = self._commit.open_writer(
                self._choose_field(values), bool(self._existing)
            )
        field = self._writer.field
        slice_samples = _SLICE_SAMPLES
        if isinstance(values, np.ndarray) and not field.has_lengths:
            slice_samples = len(values)
        for start in range(0, len(values), slice_samples):
            part = values[start : start + slice_samples]
            indices = self._indices[first + start : first + start + len(part)]
            if self._token_rows:
                column = self._token_rows.convert(part, int(indices[0]))
            else:
                column = convert_values(field, part, int(indices[0]))
            self._writer.push(indices, column)

    def check_count(self) -> None:
        """Raise unless there was one value for each sample that needs one."""
        expected_count = len(self._indices)
        if expected_count and self._count == expected_count:
            return
        location = self._commit.dataset.directory.name
        if not self._existing:
            raise InputError(
                f"Field {self._name!r} has {self._count:,} values, and {location} has "
                f"{expected_count:,} samples. Nothing was added.",
                remedy="Give one value for each stored sample, in write order.",
            )
        overwrite_advice = f"To replace its values, pass {format_option('overwrite', True)}."
        if not expected_count:
            raise OptionError(f"{location} has the field {self._name!r}.", remedy=overwrite_advice)
        raise InputError(
            f"Field {self._name!r} has {self._count:,} values, and {expected_count:,} samples of "
            f"{location} lack it. Nothing was added.",
            remedy=f"Give the values of those samples, in write order. {overwrite_advice}",
        )

    def _choose_field(self, values: Values) -> Field:
        if self._existing:
            return self._existing.field
        if self._token_rows:
            return self._token_rows.field
        return infer_added_field(self._name, values, 0)

    def _make_token_rows(self, like_name: str) -> TokenRows:
        view = View.from_shards(self._commit.dataset)
        like = view.schema.get(like_name)
        return make_token_rows(
            self._name, like, like_name, lambda field: load_tokenizer([view], field.tokenizer or "")
        )


def _open_directory(
    dataset: Location, storage_options: Mapping[str, Any] | None, retries: Retries | None
) -> Directory:
    if not (isinstance(dataset, str) or hasattr(dataset, "__fspath__")):
        raise OptionError(
            f"dataset must be a directory or a URL, got a {type(dataset).__name__}.",
            remedy="To give values to only some samples, use compute_fields.",
        )
    return Storage(storage_options, retries).open_directory(dataset)


def _make_not_added_error(name: str, manifest: Manifest, directory: Directory) -> OptionError:
    if manifest.schema.get(name):
        return OptionError(
            f"The field {name!r} is stored in the shards of {directory.name}, which never change.",
            remedy=f'To read without it, use Source(url, fields={{"{name}": None}}).',
        )
    added_names = [entry.field.name for entry in manifest.added_fields]
    return OptionError(
        f"{directory.name} has no added field {name!r}. Its added fields are {added_names}."
    )
