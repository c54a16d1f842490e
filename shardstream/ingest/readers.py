"""The steps that turn the records of every format into Arrow tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardstream.errors import InputError, OptionError
from shardstream.ingest.chat import assemble_chats
from shardstream.ingest.context import ReadContext, ReadOptions
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.arrow import read_batches
from shardstream.ingest.formats.datasets import read_stored_tables
from shardstream.ingest.formats.parallel import has_lines, read_parallel
from shardstream.ingest.formats.records import RecordConverter, copy_record
from shardstream.ingest.formats.registry import get_format
from shardstream.ingest.inference.labels import convert_labels
from shardstream.ingest.inference.padding import check_not_padded
from shardstream.ingest.inference.type_inference import (
    check_inferred_sides,
    convert_types,
    infer_types,
)
from shardstream.ingest.line_ranges import LineRule
from shardstream.ingest.lines import is_utf8
from shardstream.ingest.provenance import describe_columns
from shardstream.ingest.rows import FILE, LINE, RUN_ROWS, Records, RowLocations
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.strings import is_blank
from shardstream.ragged import Array
from shardstream.sources.concat import ConcatSource

# Files that are read together: a single record file, or one parallel file for each field.
type FileGroup = tuple[InputFile, ...]


@dataclass(frozen=True)
class TableReader(ABC):
    """Converts the runs of records that a subclass yields to tables. Call it to read files.

    Attributes:
        context: The options, and the state of inference.
        common_directory: The prefix that is removed from file names in the field `file`.
    """

    context: ReadContext
    common_directory: str

    @abstractmethod
    def _read_runs(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]: ...

    def get_line_rule(self, group: FileGroup) -> LineRule | None:
        """Return between which lines the files may be split, if they have lines."""
        return None

    def get_row_group_task(self, group: FileGroup) -> Callable[[], Array] | None:
        """Return a task that finds the size of each row group, if the file has those."""
        return None

    @property
    def infers_labels(self) -> bool:
        """Whether a label's id may depend on all the records."""
        return self.context.mapping.has_label and self.context.options.classes is None

    def __call__(self, file_groups: Sequence[FileGroup], stats: ReadStats) -> Iterator[pa.Table]:
        context = replace(self.context, stats=stats)
        runs = self.read_records(file_groups, context)
        tables: Iterator[pa.Table] = (pa.table(records.columns) for records in runs)
        if context.mapping.has_label:
            tables = convert_labels(runs, context)
        for table in tables:
            stats.good_count += len(table)
            yield table

    def read_records(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        """Yield the validated records of `file_groups`, before their labels are converted."""
        # Data in Python has no files, and is read as one group.
        for groups in [[group] for group in file_groups] or [[]]:
            file_context = replace(context, columns=context.columns.create_file_inference())
            yield from self._read_file_records(groups, file_context)
            file_mapping = file_context.mapping
            if file_mapping.fields and file_mapping.fields != context.mapping.fields:
                context.stats.add_other_columns(describe_columns(file_mapping))

    def _read_file_records(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        for raw_records in self._read_runs(file_groups, context):
            infer_types(raw_records, context)
            # An empty row would fail as a conversation before any filter could drop it.
            if context.mapping.has_chats and not raw_records.has_chats:
                raw_records = _drop_blank_rows(raw_records, context.stats)
            convert = partial(_convert_records, raw_records, context)
            records = context.stats.convert_valid_rows(len(raw_records), convert)
            if not records:
                continue
            # These checks concern entire columns, so they run outside the search for bad rows.
            check_not_padded(records, context)
            check_inferred_sides(records, context)
            if context.options.line_numbers:
                name = records.locations.name.removeprefix(self.common_directory)
                locations = {
                    FILE: pa.repeat(name, len(records)),
                    LINE: pa.array(records.locations.numbers),
                }
                records = records.with_columns(records.columns | locations)
            if context.options.tracks_locations:
                records = records.with_location_columns()
            yield records


def _drop_blank_rows(records: Records, stats: ReadStats) -> Records:
    """Drop and count the rows of only empty cells, which spreadsheets save."""
    columns = records.columns.values()
    if not all(values.type in (pa.string(), pa.large_string()) for values in columns):
        return records
    blank_mask = np.all([is_blank(values).fill_null(True) for values in columns], axis=0)
    if not blank_mask.any():
        return records
    stats.drop_records("empty", records.locations.name, records.locations.numbers[blank_mask])
    return records.take(np.flatnonzero(~blank_mask))


def _convert_records(records: Records, context: ReadContext, rows: Array | None) -> Records:
    """Assemble the chats and convert the types of `rows`, or of all records if that is None."""
    if rows is not None:
        records = records.take(rows)
    mapping = context.mapping
    if mapping.has_chats and not records.has_chats:
        chats, other_columns = assemble_chats(
            records.columns,
            mapping.get_chat_parts(records.columns),
            records.locations,
            templates=mapping.templates,
            column_names=mapping.all_columns,
            has_class_label=mapping.has_label,
            stats=context.stats,
        )
        records = records.with_columns(chats | other_columns)
    return convert_types(records, context)


@dataclass(frozen=True)
class ParallelReader(TableReader):
    """Reads groups of aligned files, with one file for each field."""

    def _read_runs(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        for group in file_groups:
            files = dict(zip(context.mapping.stored_columns, group, strict=True))
            yield from read_parallel(files, context)

    def get_line_rule(self, group: FileGroup) -> LineRule | None:
        if all(map(has_lines, group)) and is_utf8(self.context.options.text_encoding):
            return LineRule()
        return None


@dataclass(frozen=True)
class RecordReader(TableReader):
    """Reads record files in `format` or, if there are no files, the Python object `data`."""

    format: str | None
    data: Any

    def _read_runs(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        for (file,) in file_groups:
            yield from get_format(file, self.format).read(file, context)
        if not file_groups:
            yield from _read_python_data(self.data, context)

    def get_line_rule(self, group: FileGroup) -> LineRule | None:
        get_rule = get_format(group[0], self.format).get_line_rule
        if get_rule is None or not is_utf8(self.context.options.text_encoding):
            return None
        return get_rule(self.context.options)

    def get_row_group_task(self, group: FileGroup) -> Callable[[], Array] | None:
        get_sizes = get_format(group[0], self.format).get_row_group_sizes
        if get_sizes is None:
            return None
        return partial(get_sizes, group[0])


@dataclass(frozen=True)
class StoredDatasetReader(TableReader):
    """Stored samples have been validated, so they skip inference and keep their types."""

    data: ConcatSource
    # A writer disables this, since it copies the special tokens in the fields' schema.
    adds_special_tokens: bool = True

    @classmethod
    def create(cls, data: ConcatSource, context: ReadContext, format_name: str | None) -> Self:
        """Validate the options, and select all fields if the user named none."""
        mapping = context.mapping
        has_file_options = format_name or context.options != ReadOptions()
        has_conversions = (
            mapping.has_chats
            or mapping.templates
            or mapping.has_label
            or mapping.ignore
            or context.types.scalar_types
        )
        if has_file_options or has_conversions:
            raise OptionError(
                f"{data.name} is a dataset, so options for reading files do not apply.",
                remedy="Only fields can be chosen.",
            )
        schema = data.members[0].schema
        if any(member.schema.fields != schema.fields for member in data.members):
            raise OptionError(
                f"{data.name} differ in their special tokens.", remedy="Write them one at a time."
            )
        names = [field.name for field in schema.fields]
        if not mapping.fields:
            mapping = replace(mapping, fields={name: name for name in names})
        mapping.find_indices(names, data.name)  # raises for an unknown column
        for column in mapping.fields.values():
            if not schema.get(column):  # a number, or a name in another letter case
                raise OptionError(
                    f"{data.name} has no field {column!r}. It holds {schema.describe()}."
                )
        return cls(context.fork(mapping), "", data)

    def _read_runs(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        sample_count = 0
        for table in read_stored_tables(
            self.data, context.mapping.all_columns, self.adds_special_tokens
        ):
            columns = {name: table[name].combine_chunks() for name in table.column_names}
            # Samples are numbered from 0, unlike lines.
            locations = RowLocations.from_range(
                self.data.name, "sample", sample_count - 1, len(table)
            )
            records = Records(columns, locations)
            if context.options.tracks_locations:
                records = records.with_location_columns()
            yield records
            sample_count += len(table)

    def __call__(self, file_groups: Sequence[FileGroup], stats: ReadStats) -> Iterator[pa.Table]:
        return (pa.table(records.columns) for records in self._read_runs(file_groups, self.context))

    def read_records(
        self, file_groups: Sequence[FileGroup], context: ReadContext
    ) -> Iterator[Records]:
        return self._read_runs(file_groups, context)


def to_arrow_batches(source: Any) -> Iterator[pa.RecordBatch] | None:
    """Return the batches of `source` if it is a table or a Hugging Face dataset, or else None."""
    if isinstance(source, pa.RecordBatch):
        return iter([source])
    if isinstance(source, pa.Table):
        return (batch for batch in source.to_batches())
    if isinstance(source, Mapping):
        raise InputError(f"Pass one split or a list of samples, not a mapping of {list(source)}.")
    if not hasattr(source, "with_format"):
        return None
    tables = source.with_format("arrow").iter(RUN_ROWS)
    return (batch for table in tables for batch in table.combine_chunks().to_batches())


def _read_python_data(source: Any, context: ReadContext) -> Iterator[Records]:
    batches = to_arrow_batches(source)
    if batches is not None:
        yield from read_batches(batches, "The data", context)
        return
    converter = RecordConverter(context)
    records = iter(source)
    record_offset = 0
    # Python records are larger than Arrow rows, so their runs are shorter.
    while run := [copy_record(record) for record in islice(records, RUN_ROWS // 8)]:
        locations = RowLocations.from_range("The data", "record", record_offset, len(run))
        yield from converter.convert_run(run, locations)
        record_offset += len(run)
