"""The formats of record files.

To add a format, write a module in this package with a function that takes an `InputFile` and a
`ReadContext` and yields `Records`, and add an entry to `_FORMATS`. It passes its rows to
`RecordConverter`, `select_columns` or `read_batches`, which choose the columns and account for the
unused ones. Types, chats and labels are handled after it, for all formats.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial

from shardstream.errors import InputError, check_choice, format_option
from shardstream.ingest.context import ReadContext, ReadOptions
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.arrow import read_arrow
from shardstream.ingest.formats.delimited import read_csv, read_tsv
from shardstream.ingest.formats.dialects import create_line_rule
from shardstream.ingest.formats.json_files import read_json
from shardstream.ingest.formats.parquet import read_parquet, read_row_group_sizes
from shardstream.ingest.formats.spreadsheets import read_spreadsheet
from shardstream.ingest.formats.tmx import read_tmx
from shardstream.ingest.formats.webdataset import read_webdataset
from shardstream.ingest.formats.wmt import read_wmt
from shardstream.ingest.line_ranges import JsonRule, LineRule
from shardstream.ingest.rows import Records
from shardstream.ingest.sniffing import make_unsupported_format_error
from shardstream.ragged import Array


@dataclass(frozen=True)
class RecordFormat:
    """How to recognize, read and split the files of one format.

    Args:
        name: The value of the `format` option.
        read: Yields the records of one file.
        suffixes: The suffixes that select this format, also among the files of a directory.
        explicit_suffixes: Further suffixes, which select it only for files that the user names.
        get_line_rule: Returns between which lines workers may split a file, if it has lines.
        get_row_group_sizes: Returns the bytes of each row group, if workers may split it by those.
    """

    name: str
    read: Callable[[InputFile, ReadContext], Iterator[Records]]
    _: KW_ONLY
    suffixes: tuple[str, ...] = ()
    explicit_suffixes: tuple[str, ...] = ()
    get_line_rule: Callable[[ReadOptions], LineRule] | None = None
    get_row_group_sizes: Callable[[InputFile], Array] | None = None


_FORMATS = (
    RecordFormat(
        "tsv",
        read_tsv,
        suffixes=(".tsv",),
        explicit_suffixes=(".txt", ".tab"),
        get_line_rule=partial(create_line_rule, is_tsv=True),
    ),
    RecordFormat(
        "csv", read_csv, suffixes=(".csv",), get_line_rule=partial(create_line_rule, is_tsv=False)
    ),
    RecordFormat(
        "json", read_json, suffixes=(".json", ".ndjson"), get_line_rule=lambda _: JsonRule()
    ),
    RecordFormat("jsonl", read_json, suffixes=(".jsonl",), get_line_rule=lambda _: JsonRule()),
    RecordFormat(
        "parquet",
        read_parquet,
        suffixes=(".parquet", ".pq"),
        get_row_group_sizes=read_row_group_sizes,
    ),
    RecordFormat("arrow", read_arrow, suffixes=(".arrow", ".feather")),
    RecordFormat(
        "xlsx", read_spreadsheet, explicit_suffixes=(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
    ),
    RecordFormat("tmx", read_tmx, explicit_suffixes=(".tmx",)),
    RecordFormat("xml", read_wmt, explicit_suffixes=(".xml",)),
    RecordFormat("webdataset", read_webdataset, explicit_suffixes=(".tar", ".webdataset")),
)
_FORMATS_BY_NAME = {entry.name: entry for entry in _FORMATS}
_FORMATS_BY_SUFFIX = {
    suffix: entry for entry in _FORMATS for suffix in (*entry.suffixes, *entry.explicit_suffixes)
}
DIRECTORY_SUFFIXES = frozenset(suffix for entry in _FORMATS for suffix in entry.suffixes)
_UNSUPPORTED_FORMATS = {
    ".xlf": "XLIFF",
    ".xliff": "XLIFF",
    ".sdlxliff": "XLIFF",
    ".po": "a gettext catalogue (PO)",
}


def get_format(file: InputFile, format_name: str | None) -> RecordFormat:
    """Return the format named `format_name` or, if that is None, the one of the file's suffix."""
    if format_name is not None:
        check_choice("format", format_name, _FORMATS_BY_NAME)
        return _FORMATS_BY_NAME[format_name]
    if file.suffix in _FORMATS_BY_SUFFIX:
        return _FORMATS_BY_SUFFIX[file.suffix]
    if file.suffix in _UNSUPPORTED_FORMATS:
        raise make_unsupported_format_error(file.name, _UNSUPPORTED_FORMATS[file.suffix])
    if file.suffix in (".sgm", ".sgml"):
        source_option = format_option("src of Corpus.parallel", flag="--src")
        raise InputError(
            f"{file.name} holds one side.",
            remedy=f"Pass it as {source_option}, and the other as {format_option('tgt')}.",
        )
    raise InputError(
        f"The name of {file.name} does not show its format.",
        remedy=f"Pass {format_option('format')} with one of {', '.join(_FORMATS_BY_NAME)}.",
    )


def is_record_file(file: InputFile) -> bool:
    """Return whether `file` must be read as records. TSV and unknown formats default to lines."""
    # An XML file is either a WMT dataset or the segments of one side.
    if file.suffix == ".xml":
        with file.open() as stream:
            return b"<dataset" in stream.read(4096)
    return file.suffix in _FORMATS_BY_SUFFIX and _FORMATS_BY_SUFFIX[file.suffix].name != "tsv"
