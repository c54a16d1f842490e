"""The file of `Writer(rejected=...)`, which has a line of JSON for each dropped record.

A sample's location travels with it as two extra columns of its block, which are never stored.
"""

import json
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import zstandard

from shardstream.encode.chat_texts import CHAT_FIELDS
from shardstream.encode.columns import take_rows
from shardstream.encode.encoder import Encoder, EncodeResult
from shardstream.errors import OptionError, StorageError, format_option
from shardstream.format.block import Block, Column, count_samples
from shardstream.format.schema import Field
from shardstream.ingest.formats.datasets import to_arrow_array
from shardstream.ingest.rows import LOCATION_COLUMNS, LOCATION_FILE, LOCATION_LINE
from shardstream.ingest.stats import DroppedRecord
from shardstream.ingest.strings import column_to_strings, strings_to_column
from shardstream.storage.directory import Location

_OPTION = format_option("rejected")


def split_locations(table: pa.Table) -> tuple[pa.Table, Block | None]:
    """Return `table` without its location columns, and those columns if it has them."""
    if LOCATION_LINE not in table.column_names:
        return table, None
    locations = {
        LOCATION_FILE: strings_to_column(table[LOCATION_FILE].combine_chunks()),
        LOCATION_LINE: Column(table[LOCATION_LINE].to_numpy().astype(np.int64)),
    }
    return table.drop_columns(list(LOCATION_COLUMNS)), locations


def number_samples(first_index: int, count: int) -> Block:
    """Return the locations of samples that come from Python: no file, and numbers from 1."""
    return {
        LOCATION_FILE: strings_to_column(pa.repeat("", count)),
        LOCATION_LINE: Column(np.arange(first_index + 1, first_index + 1 + count)),
    }


def attach_locations(blocks: Iterable[Block], locations: Block | None) -> Iterator[Block]:
    """Yield consecutive `blocks`, each with its rows of `locations`."""
    start = 0
    for block in blocks:
        stop = start + count_samples(block)
        columns = {name: column.slice(start, stop) for name, column in (locations or {}).items()}
        yield block | columns
        start = stop


def format_dropped_samples(
    encoder: Encoder, samples: Block, locations: Block, result: EncodeResult
) -> bytes:
    """Return the compressed lines for those of the input `samples` that `result` dropped."""
    reasons = {row: reason for reason, rows in result.dropped_rows for row in rows.tolist()}
    if not reasons:
        return b""
    rows = np.array(sorted(reasons))
    dropped = take_rows(samples | locations, rows)
    files = column_to_strings(dropped[LOCATION_FILE]).to_pylist()
    lines = dropped[LOCATION_LINE].values.tolist()
    columns = {
        field.name: _convert_values(encoder, field, dropped[field.name])
        for field in encoder.input_fields
    }
    entries = [
        {
            "file": files[index] or None,
            "line": lines[index],
            "reason": reasons[row],
            "sample": {name: values[index] for name, values in columns.items()},
        }
        for index, row in enumerate(rows.tolist())
    ]
    return _compress_lines(entries)


def _convert_values(encoder: Encoder, field: Field, column: Column) -> list[Any]:
    """Return the values of an input field as a reader of the file expects them: text as text."""
    if column.items is not None:
        return column.group_values(_convert_values(encoder, field, column.flatten()))
    values: list[Any] = to_arrow_array(field, column).to_pylist()
    tokenizer = encoder.get_tokenizer(field.name)
    if field.kind == "tokens" and tokenizer:
        # A sample may have been dropped before its ids were validated.
        size = tokenizer.size
        return [tokenizer.decode(ids) if max(ids, default=0) < size else ids for ids in values]
    if field.labels:
        return [field.labels[class_id] for class_id in values]
    if encoder.config.chat and field.name in CHAT_FIELDS:
        return [json.loads(conversation) for conversation in values]
    return values


def _compress_lines(entries: list[dict[str, Any]]) -> bytes:
    return zstandard.compress(msgspec.json.Encoder().encode_lines(entries))


class RejectedFile:
    """Collects the lines in a temporary file, so that a failed write does not touch `path`."""

    def __init__(self, path: Location) -> None:
        name = os.fspath(path)
        if "://" in name or not name or os.path.isdir(name):
            raise OptionError(f"{_OPTION} must name a local file, got {name!r}.")
        self._path = Path(name).absolute()
        # Fail now, and not after the whole corpus has been written.
        existing = next(path for path in (self._path, *self._path.parents) if path.exists())
        is_below_file = existing != self._path and not existing.is_dir()
        if is_below_file or not os.access(existing, os.W_OK):
            raise StorageError(f"{_OPTION} names {name}, which cannot be written.")
        self._unread_records: list[DroppedRecord] = []
        self._chunk_count = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def check_not_input(self, input_paths: Iterable[Any]) -> None:
        """Raise if one of `input_paths` is this file, which would be overwritten."""
        for path in input_paths:
            # A URL or a missing file is not the same file.
            with suppress(OSError, TypeError):
                if self._path.samefile(path):
                    raise OptionError(f"{_OPTION} would overwrite the input {path}.")

    def add_records(self, records: Iterable[DroppedRecord]) -> None:
        """Add `records`, which were dropped before they became samples."""
        self._unread_records += records

    def add_chunk(self, chunk: bytes) -> None:
        """Add a result of `format_dropped_samples`."""
        if chunk:
            pickle.dump(chunk, self._spool)
            self._chunk_count += 1

    def save(self) -> None:
        """Write the file: first the records that reading dropped, and then those of the filters."""
        encoder = msgspec.json.Encoder()
        self._spool.seek(0)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("wb") as file:
                file.write(encoder.encode_lines(self._unread_records))
                for _ in range(self._chunk_count):
                    # Unpickling is safe: this process wrote the file, which has no name.
                    file.write(zstandard.decompress(pickle.load(self._spool)))
        except OSError as error:
            raise StorageError(f"{self._path} cannot be written: {error}.") from error

    def close(self) -> None:
        """Delete the temporary file."""
        self._spool.close()
