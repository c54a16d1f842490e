"""`Corpus`: users' files, of any format, as a stream of Arrow tables."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.schema import (
    INPUT_IDS,
    LABEL,
    LOSS_MASK,
    PREFERENCE_FIELDS,
    SOURCE,
    TARGET,
    find_sides,
    is_preference,
)
from shardstream.ingest.chat import ASSISTANT, SYSTEM, USER
from shardstream.ingest.chat.conversation import KEPT_CHAT_FIELDS
from shardstream.ingest.column_checks import check_profiles
from shardstream.ingest.context import Padding, ReadContext
from shardstream.ingest.discovery import (
    Files,
    find_common_directory,
    find_datasets,
    find_parallel_files,
    find_record_files,
    group_parallel_files,
)
from shardstream.ingest.files import STDIN
from shardstream.ingest.formats import fairseq
from shardstream.ingest.formats.registry import get_format
from shardstream.ingest.inference.columns import ColumnInference
from shardstream.ingest.inference.mapping import ColumnMapping
from shardstream.ingest.options import (
    ChatColumns,
    add_table_options,
    build_field_types,
    build_mapping,
    build_read_options,
)
from shardstream.ingest.provenance import build_provenance, get_side_names
from shardstream.ingest.readers import (
    FileGroup,
    ParallelReader,
    RecordReader,
    StoredDatasetReader,
    TableReader,
)
from shardstream.ingest.rows import FILE, LINE, Records
from shardstream.ingest.splits import (
    InputSplit,
    TaskRunner,
    create_splits,
    pin_file_groups,
    read_first_rows,
)
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.unused_keys import check_ignore_matched
from shardstream.sources.concat import ConcatSource
from shardstream.storage.opening import Storage
from shardstream.storage.retries import Retries


class Corpus:
    """An iterable of Arrow tables with one column for each field.

    Create one with `parallel` or `records`. A file is a path, a glob, a URL, a named pipe, `-` for
    standard input, or `ARCHIVE::MEMBER`. Its suffix determines its compression.

    Attributes:
        input_files: All files, ordered by field.
        on_progress: Called after each table, with the number of records so far.
        required_id_fields: The fields in which text is an error, because they have no tokenizer.
        read_stats: The records that the last pass read and dropped.
        text_options: The keywords of `records` that read the texts of other files like these.
    """

    def __init__(self, reader: TableReader, file_groups: Sequence[FileGroup]) -> None:
        self._reader = reader
        self._file_groups = file_groups
        self.input_files = [file for files in zip(*file_groups, strict=True) for file in files]
        self.on_progress: Callable[[int], object] | None = None
        self.required_id_fields: Sequence[str] = ()
        self.text_options: dict[str, Any] = {}
        self.read_stats = self.create_stats()
        # The completed fraction of the splits, or None if this process reads the files.
        self._split_progress: float | None = None
        if sum(file.path == STDIN for file in self.input_files) > 1:
            raise OptionError("Standard input can be only one of the files. Use named pipes.")

    @classmethod
    def parallel(
        cls,
        src: Files,
        tgt: Files | None = None,
        *,
        fields: Mapping[str, Files] | None = None,
        label: Files | None = None,
        labels: Iterable[str] | None = None,
        types: Mapping[str, str] | None = None,
        ids: bool = False,
        padding: Padding = None,
        encoding: str = "utf-8",
        skip_bad: bool | float = False,
        line_numbers: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        retries: Retries | None = None,
    ) -> Self:
        """Read files with one sample per line, WMT's `.sgm`, or fairseq's and Megatron's `.bin`.

        The options that are not listed here are those of `records`.

        Args:
            src: The source files.
            tgt: The target files, aligned with `src` line by line.
            fields: The aligned files of each additional field, such as a weight.
            label: The aligned files of classes or scores, which become the field `label`.
        """
        if {SOURCE, TARGET} & {*(fields or ())}:
            raise OptionError(
                f"Pass the files of {SOURCE} and {TARGET} as the sides, not as fields."
            )
        files_by_field = {SOURCE: src}
        if tgt is not None:
            files_by_field[TARGET] = tgt
        files_by_field.update(fields or {})
        columns = {name: name for name in files_by_field}
        mapping = build_mapping(columns, label and LABEL)
        field_types = build_field_types(types, columns)
        options = build_read_options(
            mapping,
            encoding=encoding,
            ids=ids,
            labels=labels,
            padding=padding,
            skip_bad=skip_bad,
            line_numbers=line_numbers,
        )
        context = ReadContext(options, ColumnInference(mapping), field_types)
        if label:
            files_by_field[LABEL] = label
        storage = Storage(storage_options, retries)
        file_groups = group_parallel_files(
            {name: find_parallel_files(files, storage) for name, files in files_by_field.items()}
        )
        corpus = cls(ParallelReader(context, find_common_directory(file_groups)), file_groups)
        corpus.text_options = {"storage_options": storage_options, "retries": retries}
        if encoding != "utf-8":
            corpus.text_options["encoding"] = encoding
        return corpus

    @classmethod
    def records(
        cls,
        source: Any,
        fields: Mapping[str, str | int] | None = None,
        *,
        label: str | int | None = None,
        labels: Iterable[str] | None = None,
        chat: ChatColumns = None,
        system: str | None = None,
        user: str | None = None,
        assistant: str | None = None,
        ignore: str | Iterable[str] = (),
        types: Mapping[str, str] | None = None,
        ids: bool = False,
        padding: Padding = None,
        format: str | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        skip_rows: int = 0,
        sheet: str | None = None,
        encoding: str | None = None,
        skip_bad: bool | float = False,
        line_numbers: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        retries: Retries | None = None,
    ) -> Self:
        """Read records with columns: files, directories, a Hugging Face dataset, a table, or dicts.

        Args:
            source: Record files, directories of them, shardstream datasets, or data in Python.
            fields: Each field's column: a name, a dotted path, or a 1-based number.
            label: A column with a class or a score, which becomes the field `label`.
            labels: The classes, in the order of their ids. By default, the sorted distinct labels.
            chat: A column of conversations, which becomes the field `messages`, or a column for
                each part: prompt, completion, chosen, rejected, system, history, reasoning, tools,
                functions or chat_template_kwargs.
            system: A template for each conversation's system message. `{name}` refers to a column.
            user: A template for the user's message.
            assistant: A template for the assistant's message.
            ignore: The keys to omit, dotted if nested. Without this, an unused key that is not
                plain metadata raises, unless `fields` or `chat` names the columns.
            types: "int", "float" or "string", for fields other than `src` and `tgt`.
            ids: Whether `src` and `tgt` contain integers that are separated by spaces.
            padding: An id to remove from the end of encoded sides, or "keep" to remove nothing.
            format: The files' format. By default, their suffixes determine it.
            delimiter: The text between the cells of TSV or CSV.
            quoted: Whether quotes wrap cells. By default they do in CSV, and are text in TSV.
            skip_rows: The number of lines to skip at the start of each TSV, CSV or spreadsheet.
            sheet: The name of the sheet to read from a workbook.
            encoding: The encoding of text files. The default is UTF-8.
            skip_bad: The maximum fraction of unreadable records to skip. True means 0.01.
            line_numbers: Whether to add the fields `file` and `line`.
            storage_options: The options of the fsspec file system.
            retries: The retry policy for remote requests.
        """
        turns = {SYSTEM: system, USER: user, ASSISTANT: assistant}
        mapping = build_mapping(fields, label, chat, turns, ignore)
        field_types = build_field_types(types, fields)
        options = build_read_options(
            mapping,
            encoding=encoding,
            ids=ids,
            labels=labels,
            padding=padding,
            skip_bad=skip_bad,
            line_numbers=line_numbers,
        )
        options = add_table_options(
            options, delimiter=delimiter, quoted=quoted, skip_rows=skip_rows, sheet=sheet
        )
        context = ReadContext(options, ColumnInference(mapping), field_types)
        if not _is_files(source):
            return cls(RecordReader(context, "", None, source), [])
        storage = Storage(storage_options, retries)
        datasets = find_datasets(source, storage)
        if datasets:
            data = ConcatSource.open(datasets, storage_options, retries)
            return cls(StoredDatasetReader.create(data, context, format), [])
        file_groups = [(file,) for file in find_record_files(source, storage, format)]
        for (file,) in file_groups:
            get_format(file, format)  # raises for an unknown format
        reader = RecordReader(context, find_common_directory(file_groups), format, None)
        corpus = cls(reader, file_groups)
        corpus.text_options = _select_text_columns(mapping, chat) | {
            "format": format,
            "delimiter": delimiter,
            "quoted": quoted,
            "skip_rows": skip_rows,
            "sheet": sheet,
            "encoding": encoding,
            "storage_options": storage_options,
            "retries": retries,
        }
        return corpus

    def __iter__(self) -> Iterator[pa.Table]:
        self._split_progress = None
        self.read_stats = self.create_stats()
        record_count = 0
        for table in self.read_tables(self.read_stats):
            self._check_id_fields(table)
            check_profiles(self.read_stats, is_complete=False)
            yield table
            record_count += len(table)
            if self.on_progress:
                self.on_progress(record_count)
        self.read_stats.check_bad_fraction()
        if not record_count and not self.read_stats.counts:
            names = " and ".join(file.name for file in self.input_files[:4]) or "the given data"
            raise InputError(f"The corpus in {names} is empty. Nothing was written.")
        check_profiles(self.read_stats, is_complete=True)
        check_ignore_matched(self.read_stats)

    def create_stats(self) -> ReadStats:
        """Return empty statistics with this corpus's limit on bad records."""
        return self._reader.context.create_stats()

    def read_tables(self, stats: ReadStats) -> Iterator[pa.Table]:
        """Yield the tables and update `stats`, without the validation and progress of iterating."""
        return self._reader(self._file_groups, stats)

    def reread_records(self, stats: ReadStats) -> Iterator[Records]:
        """Yield the records with their locations, or nothing if the input can be read only once."""
        if self._has_pipes or self.is_single_pass:
            return
        context = replace(self._reader.context, stats=stats)
        yield from self._reader.read_records(self._file_groups, context)

    def split(self) -> list[Corpus]:
        """Return a corpus for each group of files, or only this one if they are not independent."""
        if len(self._file_groups) < 2 or self._reader.infers_labels or self._has_pipes:
            return [self]
        if not self._mapping.fields or {*self._mapping.fields} - {SOURCE, TARGET}:
            # The first file determines the columns and types for all files.
            next(self.read_tables(self.create_stats()), None)
        return [Corpus(self._reader, [group]) for group in self._file_groups]

    def infer_field_names(self) -> list[str] | None:
        """Return the non-label fields, or None if inference fails or would consume a pipe."""
        if self._mapping.fields or self._has_pipes:
            return list(self._mapping.fields) or None
        # Infer in a fork: which column is the source may still depend on a dataset to append to.
        context = self._reader.context.fork(self._mapping)
        # A filter may use a key that seems unused here.
        context.stats.ignores_all_keys = True
        with suppress(InputError):
            for records in self._reader.read_records(self._file_groups, context):
                if context.mapping.has_chats or context.mapping.is_continued:
                    self._reader = replace(self._reader, context=context)
                return [name for name in records.columns if name not in (LABEL, FILE, LINE)]
        return None

    def ignore_unused_keys(self) -> None:
        """Accept every unused key, for a corpus that is not learned, such as a test set."""
        context = self._reader.context
        options = replace(context.options, ignores_all_keys=True)
        self._reader = replace(self._reader, context=replace(context, options=options))

    def track_locations(self) -> None:
        """Add the `LOCATION_COLUMNS` to each table, and list dropped records in `read_stats`."""
        context = self._reader.context
        options = replace(context.options, tracks_locations=True)
        self._reader = replace(self._reader, context=replace(context, options=options))

    def set_chat_preference(self, prefers_chats: Callable[[], bool]) -> None:
        """Read instructions, such as Alpaca's, as conversations if `prefers_chats()` is true."""
        self._reader.context.columns.prefers_chats = prefers_chats

    @property
    def _has_pipes(self) -> bool:
        return any(file.is_pipe for file in self.input_files)

    @property
    def has_chats(self) -> bool:
        return self._mapping.has_chats or bool(self._mapping.templates)

    @property
    def is_continued(self) -> bool:
        return self._mapping.is_continued

    @property
    def keeps_padding(self) -> bool:
        return self._reader.context.options.padding == "keep"

    @property
    def is_single_pass(self) -> bool:
        """Whether the data is an iterator, which a second pass would find empty."""
        return isinstance(getattr(self._reader, "data", None), Iterator)

    @property
    def stored_input(self) -> tuple[ConcatSource, dict[str, str]] | None:
        """If the input is shardstream datasets: those, and the stored name of each field."""
        if not isinstance(self._reader, StoredDatasetReader):
            return None
        return self._reader.data, dict(self._mapping.fields)

    @property
    def has_kept_chats(self) -> bool:
        """Whether the input is shardstream datasets that store the conversations of their ids."""
        return bool(self._find_kept_chats())

    def select_kept_chats(self) -> Corpus:
        """Return a copy that reads the kept conversations instead of the ids made from them."""
        chat_columns = self._find_kept_chats()
        encoded_names = {INPUT_IDS, LOSS_MASK}
        if is_preference(chat_columns):
            encoded_names = set(PREFERENCE_FIELDS)
        other_columns = {
            name: column
            for name, column in self._mapping.fields.items()
            if column not in encoded_names and column not in chat_columns.values()
        }
        mapping = replace(self._mapping, fields=chat_columns | other_columns, has_chats=True)
        corpus = copy.copy(self)
        corpus._reader = replace(self._reader, context=self._reader.context.fork(mapping))
        corpus.on_progress = partial(self._forward_progress, corpus)
        return corpus

    def get_stored_provenance(self) -> list[Mapping[str, Any]]:
        """Return the record of each write to the shardstream datasets that are the input."""
        if not isinstance(self._reader, StoredDatasetReader):
            return []
        # A list of shards has no manifest.
        manifests = [
            getattr(member.stored, "manifest", None) for member in self._reader.data.members
        ]
        return [record for manifest in manifests if manifest for record in manifest.provenance]

    def _find_kept_chats(self) -> dict[str, str]:
        if not isinstance(self._reader, StoredDatasetReader):
            return {}
        schema = self._reader.data.members[0].schema
        return {name: column for name, column in KEPT_CHAT_FIELDS.items() if schema.get(column)}

    def prepare_for_write(
        self,
        text_fields: Collection[str],
        filter_types: Mapping[str, str],
        column_overrides: Mapping[str, str],
    ) -> tuple[Corpus, list[str]]:
        """Return a copy for a writer, and the columns that the copy reads only for a filter.

        Args:
            text_fields: The fields that will be tokenized.
            filter_types: The type of each name in the filter's condition.
            column_overrides: The replacement columns of some fields.
        """
        mapping = replace(self._mapping, fields={**self._mapping.fields, **column_overrides})
        filter_columns = {name: name for name in self._find_filter_columns(mapping, filter_types)}
        context = self._reader.context.fork(replace(mapping, filter_columns=filter_columns))
        context.types.text_fields.update(text_fields)
        context.types.scalar_types.update({name: filter_types[name] for name in filter_columns})
        reader = replace(self._reader, context=context)
        if isinstance(reader, StoredDatasetReader):
            reader = replace(reader, adds_special_tokens=False)
        prepared = copy.copy(self)
        prepared._reader = reader
        prepared.on_progress = partial(self._forward_progress, prepared)
        return prepared, list(filter_columns)

    def _find_filter_columns(self, mapping: ColumnMapping, names: Iterable[str]) -> list[str]:
        """Return the `names` of a condition that must be read in addition to the fields."""
        if isinstance(self._reader, ParallelReader):
            return []
        field_names = set(mapping.stored_columns)
        if self._reader.context.options.line_numbers:
            field_names |= {FILE, LINE}
        if not mapping.fields:
            field_names |= {SOURCE, TARGET}
        columns = [name for name in names if name not in field_names]
        if isinstance(self._reader, StoredDatasetReader):
            schema = self._reader.data.members[0].schema
            return [name for name in columns if schema.get(name)]
        return columns

    def _forward_progress(self, prepared: Corpus, record_count: int) -> None:
        # The user observes this corpus, while the writer reads the prepared copy.
        self._split_progress = prepared._split_progress
        self.read_stats = prepared.read_stats
        if self.on_progress:
            self.on_progress(record_count)

    def plan_splits(
        self, max_bytes: int, run_tasks: TaskRunner, is_remote: bool
    ) -> tuple[pa.Table, list[InputSplit]] | None:
        """Return the first rows and the splits, or None unless workers can read several splits.

        Args:
            max_bytes: The upper limit on the target size of a split.
            run_tasks: Runs tasks on the workers.
            is_remote: The workers are on other machines. One of them then reads the first rows,
                which verifies that they can access the files.
        """
        if self._reader.infers_labels or not self._file_groups:
            return None
        file_groups = pin_file_groups(self._file_groups)
        if not file_groups:
            return None
        task = partial(read_first_rows, self._reader, file_groups, self.create_stats())
        first_rows, context = next(run_tasks([task])) if is_remote else task()
        if first_rows is None:
            return None
        self._check_id_fields(first_rows)
        # A remote worker has inferred the columns and types in its own copy of the context.
        self._reader = replace(self._reader, context=context)
        splits = create_splits(self._reader, file_groups, max_bytes, run_tasks)
        if len(splits) < 2:
            return None
        return first_rows, splits

    def track_splits(
        self, splits: Sequence[InputSplit], results: Iterable[tuple[InputSplit, ReadStats]]
    ) -> int:
        """Report progress as the `results` of `splits` arrive, and return their record count."""
        total_bytes = sum(split.size_bytes for split in splits)
        completed_bytes = 0
        self.read_stats = self.create_stats()
        for split, stats in results:
            self.read_stats.merge(stats)
            check_profiles(self.read_stats, is_complete=False)
            completed_bytes += split.size_bytes
            self._split_progress = completed_bytes / total_bytes
            if self.on_progress:
                self.on_progress(self.read_stats.good_count)
        self.read_stats.check_bad_fraction()
        check_profiles(self.read_stats, is_complete=True)
        check_ignore_matched(self.read_stats)
        return self.read_stats.good_count

    def _check_id_fields(self, table: pa.Table) -> None:
        for field in table.schema:
            if field.name in self.required_id_fields and pa.types.is_string(field.type):
                tokenizer_option = format_option("tokenizer=NAME", flag="--tokenizer NAME")
                raise OptionError(
                    f"{field.name} holds text.",
                    remedy=f"Pass {tokenizer_option}, or {format_option('ids', True)} if the text "
                    "is integers.",
                )

    @property
    def _mapping(self) -> ColumnMapping:
        return self._reader.context.mapping

    @property
    def special_ids(self) -> dict[str, int]:
        """The pad and EOS ids, if the format defines them."""
        if isinstance(self._reader, ParallelReader):
            for file in self.input_files:
                if file.suffix in fairseq.SUFFIXES:
                    return fairseq.read_special_ids(file)
        return {}

    def get_provenance(self) -> dict[str, Any]:
        """Return the inputs' base names, the columns that were read, and what was omitted."""
        names = [file.name for file in self.input_files]
        if isinstance(self._reader, ParallelReader):
            side_file_count = len(find_sides(self._mapping.fields)) * len(self._file_groups)
            return build_provenance(names[:side_file_count], None, self.read_stats)
        if isinstance(self._reader, StoredDatasetReader):
            names = [member.directory.name.rstrip("/") for member in self._reader.data.members]
        return build_provenance(names, self._mapping, self.read_stats)

    def set_earlier_corpora(self, provenances: Iterable[Mapping[str, Any]]) -> None:
        """Make inference keep the source and the target of the corpora with these `provenances`."""
        side_names = [get_side_names(provenance) for provenance in provenances]
        self._reader.context.columns.earlier_sides = [names for names in side_names if names]

    def get_progress(self) -> float | None:
        """Return the fraction that has been read, or None if the total size is unknown."""
        if self._split_progress is not None:
            return self._split_progress
        sizes = [file.size_bytes for file in self.input_files]
        total_bytes: int = sum(size or 0 for size in sizes)
        if None in sizes or not total_bytes:
            return None
        position_bytes = sum(file.get_position_bytes() for file in self.input_files)
        return position_bytes / total_bytes


def _select_text_columns(mapping: ColumnMapping, chat: ChatColumns) -> dict[str, Any]:
    """Return the keywords of `Corpus.records` that read the texts of `mapping`, and no metadata."""
    if mapping.templates and mapping.has_chats and not chat:
        # The columns are read without the templates, whose words all records share.
        columns = [column for name, column in mapping.fields.items() if mapping.is_side(name)]
        return {"fields": {f"text_{index}": column for index, column in enumerate(columns)}}
    if chat:
        return {"chat": chat}
    return {"fields": {name: mapping.fields[name] for name in find_sides(mapping.fields)}}


def _is_files(source: Any) -> bool:
    if isinstance(source, list | tuple) and source:
        source = source[0]
    return isinstance(source, str | os.PathLike)
