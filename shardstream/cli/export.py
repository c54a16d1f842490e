"""`shardstream export`."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Argument, Option

from shardstream.cli.arguments import AsJson, Definition, RepeatedValues
from shardstream.cli.definitions import load_definition
from shardstream.cli.output import escape_control_characters, show_progress
lazy from shardstream.inspection.export.destination import STDOUT, Destination
lazy from shardstream.inspection.export.formats import WRITERS, resolve_format
lazy from shardstream.inspection.export.tables import read_tables
lazy from shardstream.storage.messages import redact_secrets

_MAX_LISTED_FILES = 8


def export(
    dataset: Definition,
    dest: Annotated[
        str,
        Argument(
            help="Output path or URL: NAME.jsonl, .parquet, .txt, .tar or NAME-%06d.tar. "
            "Use - for standard output."
        ),
    ],
    format: Annotated[
        str | None,
        Option(help="Output format: text, jsonl, parquet or webdataset. Default: from DEST."),
    ] = None,
    field: Annotated[
        RepeatedValues, Option(metavar="NAME", help="Field to export. Default: all fields.")
    ] = None,
    where: Annotated[
        str | None,
        Option(metavar="CONDITION", help="Export only the samples that satisfy this condition."),
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Export text and class names instead of ids.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a dataset's samples in write order. The text format has one file per field.

    Example: shardstream export corpus/ pairs.jsonl
    """
    write_tables = WRITERS[resolve_format(dest, format)]
    definition = load_definition(dataset)
    source = definition.open_samples(definition.source_names, where)
    # A progress bar would overwrite samples that are printed to the same terminal.
    prints_to_terminal = dest == STDOUT and sys.stdout.isatty()
    with ExitStack() as stack:
        update_progress = stack.enter_context(show_progress("Exporting", not prints_to_terminal))

        def iterate_tables() -> Iterator[Any]:
            exported_count = 0
            for table in read_tables(source, field or (), decode):
                yield table
                exported_count += len(table)
                update_progress(exported_count / source.sample_count, f"{exported_count:,} samples")

        destination = Destination(overwrite, stack)
        write_tables(iterate_tables(), dest, destination)
        destination.publish()

    files = [redact_secrets(url) for url in destination.staged_files]
    if not files:
        # The samples went to a stream, which a summary could corrupt.
        return
    if as_json:
        print(json.dumps({"samples": source.sample_count, "files": files}, indent=2))
        return
    file_list = ", ".join(files)
    if len(files) > _MAX_LISTED_FILES:
        file_list = f"{len(files):,} files, {files[0]} first"
    print(escape_control_characters(f"{source.sample_count:,} sample(s) in {file_list}"))
