"""Files that hold the values of added fields, with one record for each sample."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardstream.errors import OptionError, format_option
from shardstream.ingest.context import ReadContext
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.discovery import find_parallel_files, find_record_files
from shardstream.ingest.formats.registry import get_format
from shardstream.ingest.inference.columns import ColumnInference
from shardstream.ingest.options import (
    add_table_options,
    build_field_types,
    build_mapping,
    build_read_options,
)
from shardstream.ingest.readers import ParallelReader, RecordReader
from shardstream.storage.opening import Storage


def open_value_files(
    files: Sequence[str],
    columns: Mapping[str, str],
    *,
    text_names: Collection[str],
    types: Mapping[str, str],
    has_lines: bool,
    format_name: str | None,
    encoding: str | None,
    **table_options: Any,
) -> Corpus:
    """Return a corpus of `files` in which no field is a side, so that every type is inferred.

    Args:
        files: The files, in the order of their samples.
        columns: The column of each field.
        text_names: The fields whose text must not be read as numbers.
        types: "int", "float" or "string", by field.
        has_lines: Whether each line is the value of the only field.
        format_name: The format of the files. By default, their suffixes determine it.
        encoding: The encoding of text files.
        table_options: The `delimiter`, `quoted`, `skip_rows` and `sheet` of `Corpus.records`.
    """
    mapping = replace(build_mapping(columns, None), has_sides=False)
    options = build_read_options(
        mapping,
        encoding=encoding,
        ids=False,
        labels=None,
        padding=None,
        skip_bad=False,
        line_numbers=False,
    )
    field_types = build_field_types(types, columns)
    field_types.text_fields.update(text_names)
    options = add_table_options(options, **table_options)
    context = ReadContext(options, ColumnInference(mapping), field_types)
    storage = Storage()
    if has_lines:
        if len(columns) > 1 or format_name or any(table_options.values()):
            raise OptionError(f"{format_option('lines')} takes one field, and no option of tables.")
        line_files = find_parallel_files(files, storage)
        return Corpus(ParallelReader(context, ""), [(file,) for file in line_files])
    record_files = find_record_files(files, storage, format_name)
    for file in record_files:
        get_format(file, format_name)  # raises for an unknown format
    return Corpus(RecordReader(context, "", format_name, None), [(file,) for file in record_files])
