"""Format selection, and the writers of parallel text, JSON Lines and Parquet."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from shardstream.errors import OptionError, check_choice, format_option
from shardstream.ingest.strings import strings_to_column
from shardstream.inspection.export.columns import (
    Tables,
    is_id_array,
    is_list_of_texts,
    iterate_columns,
    validate_file_name,
)
from shardstream.inspection.export.destination import CODECS, STDOUT, Destination, is_stream
from shardstream.inspection.export.webdataset import write_webdataset

_MAX_LOOKUP_BITS = 19  # larger ids are formatted without a lookup table
_FORMATS_BY_SUFFIX = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".tar": "webdataset",
}


def _split_suffixes(url: str) -> tuple[str, str, str]:
    """Split `url` into its stem, format suffix and codec suffix. An unknown suffix is empty."""
    codec_suffix = PurePosixPath(url).suffix
    if codec_suffix not in CODECS:
        codec_suffix = ""
    uncompressed_url = url.removesuffix(codec_suffix)
    format_suffix = PurePosixPath(uncompressed_url).suffix
    if format_suffix.lower() not in _FORMATS_BY_SUFFIX:
        format_suffix = ""
    return uncompressed_url.removesuffix(format_suffix), format_suffix, codec_suffix


@lru_cache(4)
def _build_id_strings(bit_count: int, separator: str) -> pa.Array:
    """Return the decimal string of each id below `2**bit_count`, followed by `separator`."""
    id_strings = pa.array(np.arange(2**bit_count)).cast(pa.string())
    return pc.binary_join_element_wise(id_strings, "", separator)


def _join_ids(values: pa.Array, separator: str) -> pa.Array:
    """Return one string for each row of `values`: its ids, joined with `separator`."""
    ids = values.flatten()
    bit_count = int(ids.to_numpy().max(initial=0)).bit_length()
    if bit_count > _MAX_LOOKUP_BITS:
        return pc.binary_join(values.cast(pa.list_(pa.string())), separator)
    # A lookup is several times as fast as formatting. It leaves the strings contiguous in one
    # buffer, so joining a row only takes new offsets.
    id_strings = _build_id_strings(bit_count, separator).take(ids)
    _, id_offsets, text = id_strings.buffers()
    row_offsets = np.frombuffer(id_offsets, np.int32)[values.offsets.to_numpy()]
    rows = pa.StringArray.from_buffers(len(values), pa.py_buffer(row_offsets), text)
    return pc.ascii_rtrim(rows, separator)


def _write_lines(file: Any, *parts: pa.Array | str) -> None:
    """Write one line per row: the concatenation of `parts`, each a column or a constant."""
    # Arrow takes the last argument as the separator.
    lines = pc.binary_join_element_wise(*parts, "\n", "")
    file.write(strings_to_column(lines).values.data)


def write_text(tables: Tables, url: str, destination: Destination) -> None:
    """Write `tables` to `destination` as one file per field: `a.txt` as `url` gives `a.src.txt`."""
    stem, format_suffix, codec_suffix = _split_suffixes(url)
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        first_index = 0
        for table in tables:
            for name, values in iterate_columns(table):
                if name not in files:
                    field_url = f"{stem}.{validate_file_name(name)}{format_suffix}{codec_suffix}"
                    if is_stream(url):
                        if table.num_columns > 1:
                            raise OptionError(
                                f"A pipe takes one field. Select it with {format_option('field')}."
                            )
                        field_url = url
                    files[name] = stack.enter_context(destination.open(field_url))
                _write_lines(files[name], _format_lines(name, values, first_index))
            first_index += len(table)


def _format_lines(name: str, values: pa.Array, first_index: int) -> pa.Array:
    """Return one line for each of `values`, which are field `name` from sample `first_index`."""
    remedy = f"Export to .jsonl or .parquet, or choose other fields with {format_option('field')}."
    if is_id_array(values):
        return _join_ids(values, " ")
    if is_list_of_texts(values):
        raise OptionError(f"{name!r} holds lists of texts, which are not single lines. {remedy}")
    if pa.types.is_list(values.type):
        raise OptionError(f"{name!r} holds float arrays, which are not lines of text. {remedy}")
    lines = values.cast(pa.string())
    # A trailing carriage return would be read back as part of the line ending.
    invalid_row = pc.match_substring_regex(lines, r"\n|\r$").index(True).as_py()
    if invalid_row >= 0:
        sample_index = first_index + invalid_row
        raise OptionError(f"{name!r} of sample {sample_index:,} has a line break. {remedy}")
    return lines


def write_jsonl(tables: Tables, url: str, destination: Destination) -> None:
    """Write `tables` to `url` in `destination`, as one JSON object per sample."""
    # A terminal interprets some non-ASCII control characters, which JSON does not escape.
    is_terminal = url == STDOUT and sys.stdout.isatty()
    encode_json = json.JSONEncoder(ensure_ascii=is_terminal).encode
    with destination.open(url) as file:
        for table in tables:
            # The objects are assembled column by column, so that ids never become Python ints.
            parts: list[Any] = []
            for name, values in iterate_columns(table):
                parts += [", " if parts else "{", encode_json(name), ": "]
                if is_id_array(values):
                    parts += ["[", _join_ids(values, ", "), "]"]
                else:
                    parts.append(pa.array([encode_json(value) for value in values.to_pylist()]))
            _write_lines(file, *parts, "}")


def write_parquet(tables: Tables, url: str, destination: Destination) -> None:
    """Write `tables` to `url` in `destination`, as one Parquet file."""
    first_table = next(tables)
    # The dtype of ids varies between tables, but a Parquet file has one schema.
    id_type = pa.list_(pa.int64())
    schema = pa.schema(
        (name, id_type if is_id_array(values) else values.type)
        for name, values in iterate_columns(first_table)
    )
    schema = schema.with_metadata(first_table.schema.metadata or {})
    # A dictionary of ids takes more than twice as long to build as bit-packing, and saves little.
    id_paths = []
    other_paths = []
    for field in schema:
        path = field.name
        value_type = field.type
        while pa.types.is_list(value_type):
            path += ".list.element"
            value_type = value_type.value_type
        if path != field.name and value_type == pa.int64():
            id_paths.append(path)
        else:
            other_paths.append(path)
    options = {
        "column_encoding": dict.fromkeys(id_paths, "DELTA_BINARY_PACKED"),
        "use_dictionary": other_paths,
        "write_statistics": False,
        "write_batch_size": 2**14,
    }
    with destination.open(url) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(schema))


WRITERS: dict[str, Callable[[Tables, str, Destination], None]] = {
    "text": write_text,
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "webdataset": write_webdataset,
}


def resolve_format(url: str, requested_format: str | None) -> str:
    """Return a key of `WRITERS`: `requested_format`, or else the format that `url` implies."""
    format_name = requested_format or _infer_format(url)
    check_choice(format_option("format"), format_name, WRITERS)
    if url.endswith(("/", ".tgz", ".xz", ".zip")):
        raise OptionError(f"Name a file, either uncompressed or ending in {' or '.join(CODECS)}.")
    if url == STDOUT and sys.stdout.isatty() and format_name != "jsonl":
        raise OptionError(
            "A terminal would interpret control characters in the data. "
            "Export to a file or a pipe, or as jsonl."
        )
    return format_name


def _infer_format(url: str) -> str:
    if url == STDOUT:
        return "jsonl"
    _, format_suffix, _ = _split_suffixes(url)
    if not format_suffix:
        raise OptionError(
            f"Cannot infer a format from the name {PurePosixPath(url).name!r}. End it in one of "
            f"{', '.join(_FORMATS_BY_SUFFIX)}, optionally followed by {' or '.join(CODECS)}, "
            f"or pass {format_option('format')}."
        )
    return _FORMATS_BY_SUFFIX[format_suffix.lower()]
