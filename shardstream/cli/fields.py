"""`shardstream add-fields` and `shardstream drop-fields`."""

import re
from typing import Annotated

from typer import Argument, Option

from shardstream.cli.arguments import AsJson, Dataset, RepeatedValues
from shardstream.cli.corpus_options import (
    Delimiter,
    Format,
    Quoted,
    Sheet,
    SkipRows,
    TextEncoding,
    parse_assignments,
    show_corpus_progress,
)
from shardstream.cli.summary import print_summary
lazy from shardstream.ingest.value_files import open_value_files
lazy from shardstream.storage.opening import Storage
lazy from shardstream.storage.shards import Snapshot
lazy from shardstream.write import added_fields


def add_fields(
    dataset: Dataset,
    files: Annotated[
        list[str],
        Argument(
            help="One record for each sample, in write order: TSV, CSV, JSON, Parquet and more. "
            "Several files are concatenated."
        ),
    ],
    field: Annotated[
        list[str],
        Option(
            metavar="NAME[=COLUMN]",
            help="Field to add, and its column if that has another name: a name, a dotted path "
            "or a 1-based index.",
        ),
    ],
    like: Annotated[
        RepeatedValues,
        Option(
            metavar="NAME=FIELD",
            help="Store NAME as ids, with the tokenizer and the special tokens of FIELD.",
        ),
    ] = None,
    types: Annotated[
        RepeatedValues,
        Option("--type", metavar="NAME=TYPE", help="Type of a field: int, float or string."),
    ] = None,
    lines: Annotated[
        bool, Option("--lines", help="Each line is the whole value of the only field.")
    ] = False,
    format: Format = None,
    delimiter: Delimiter = None,
    quoted: Quoted = None,
    skip_rows: SkipRows = 0,
    sheet: Sheet = None,
    encoding: TextEncoding = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace added fields that exist.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add fields to a dataset, without rewriting its shards.

    Example: shardstream add-fields corpus/ scores.jsonl --field score
    """
    columns = parse_assignments([item if "=" in item else f"{item}={item}" for item in field])
    like_names = parse_assignments(like, "--like", "FIELD")
    # Text such as "12" must not be read as a number before it is tokenized.
    corpus = open_value_files(
        files,
        columns,
        text_names=like_names,
        types=parse_assignments(types, "--type", "TYPE"),
        has_lines=lines,
        format_name=format,
        encoding=encoding,
        delimiter=re.sub(r"^(\\t|tab)$", "\t", delimiter or "") or None,
        quoted=quoted,
        skip_rows=skip_rows,
        sheet=sheet,
    )
    directory = Storage().open_directory(dataset)
    with show_corpus_progress(corpus):
        tables = ({name: table[name] for name in columns} for table in corpus)
        manifest = added_fields.add_field_tables(directory, tables, like_names, overwrite)
    print_summary(manifest, as_json)


def drop_fields(
    dataset: Dataset,
    names: Annotated[list[str], Argument(help="Added fields to remove.")],
    purge: Annotated[
        bool, Option("--purge", help="Delete their files now, although open readers may need them.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove fields that add-fields or compute_fields has added.

    Example: shardstream drop-fields corpus/ score
    """
    added_fields.drop_fields(dataset, names, purge=purge)
    print_summary(Snapshot(Storage().open_directory(dataset)).manifest, as_json)
