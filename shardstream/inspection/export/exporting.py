"""`export`: writes the samples of a dataset or a `Source` in another format."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from shardstream.inspection.export.destination import Destination
from shardstream.inspection.export.formats import WRITERS, resolve_format
from shardstream.inspection.export.tables import read_tables
from shardstream.read.opening import open_source
from shardstream.storage.directory import Location
from shardstream.storage.retries import Retries


def export(
    source: Any,
    destination: Location,
    *,
    format: str | None = None,
    fields: Sequence[str] = (),
    decode: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    retries: Retries | None = None,
) -> list[str]:
    """Write the samples of `source` to files, in write order, and return the files' names.

    Args:
        source: A dataset's location, a `Source`, or a list of those.
        destination: A path or URL, such as `NAME.jsonl`, `NAME.parquet` or `NAME-%06d.tar`.
        format: "text", "jsonl", "parquet" or "webdataset". By default, the suffix determines it.
        fields: The fields to export. By default, all.
        decode: Export text and class names instead of ids.
        overwrite: Replace existing files.
        storage_options: Passed to the fsspec file system of `source`.
        retries: The retry policy for reading `source`.
    """
    url = os.fspath(destination)
    write_tables = WRITERS[resolve_format(url, format)]
    if isinstance(fields, str):
        fields = [fields]
    data = open_source(source, storage_options, retries)
    with ExitStack() as stack:
        output = Destination(overwrite, stack)
        write_tables(read_tables(data, fields, decode), url, output)
        output.publish()
    return list(output.staged_files)
