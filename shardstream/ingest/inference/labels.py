"""Conversion of a label column to classes, integers or scores."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.schema import LABEL
from shardstream.ingest.arrow_types import is_list_array
from shardstream.ingest.context import ReadContext
from shardstream.ingest.inference.type_inference import INTEGER_PATTERN, NUMBER_PATTERN
from shardstream.ingest.rows import (
    FILE,
    LINE,
    LOCATION_COLUMNS,
    LOCATION_FILE,
    LOCATION_LINE,
    Records,
)
from shardstream.ingest.stats import ColumnError, ReadStats
from shardstream.ingest.strings import is_blank
from shardstream.ragged import Array

MAX_CLASSES = 100_000
UNLABELLED = "unlabelled"
# SNLI and the datasets of Hugging Face mark a missing label with these values.
_UNLABELLED_MARKERS = ("-", "-1")
_LABELS_OPTION = format_option("labels")
_MISSING_SCORE_PATTERN = r"(?i)^(na|#?n/a|nan|null|none)$"
_DECIMAL_COMMA_PATTERN = r"^[+-]?\d+,\d+$"


def convert_labels(runs: Iterable[Records], context: ReadContext) -> Iterator[pa.Table]:
    """Yield `runs` as tables whose label is a number, or an ordered dictionary of classes.

    Unless the user or the file lists the classes, they are the distinct labels in sorted order.
    """
    stats = context.stats
    runs = _validate_runs(runs, stats)
    first_run = next(runs, None)
    if first_run is None:
        return
    runs = chain([first_run], runs)
    classes = context.options.classes or first_run.classes
    if classes:
        yield from _convert_known_classes(runs, classes, stats)
    elif pa.types.is_floating(first_run.columns[LABEL].type):
        yield from (pa.table(records.columns) for records in runs)
    else:
        yield from _infer_and_convert(runs, first_run.locations.name, stats)


def _validate_runs(runs: Iterable[Records], stats: ReadStats) -> Iterator[Records]:
    for records in runs:
        valid_records = stats.convert_valid_rows(len(records), partial(_drop_blank_rows, records))
        if valid_records:
            yield valid_records


def _convert_known_classes(
    runs: Iterable[Records], classes: Sequence[str], stats: ReadStats
) -> Iterator[pa.Table]:
    # A marker that is listed as a class is an ordinary label.
    markers = [marker for marker in _UNLABELLED_MARKERS if marker not in classes]
    for records in runs:
        records = _drop_unlabelled(_resolve_class_names(records, classes), stats, markers)
        table = stats.convert_valid_rows(len(records), partial(_to_class_table, records, classes))
        if table:
            yield table


def _infer_and_convert(
    runs: Iterable[Records], file_name: str, stats: ReadStats
) -> Iterator[pa.Table]:
    # The sorted classes, and whether a float follows the integers, are only known after the last
    # record. Until then, the corpus is spooled to a temporary file.
    inference = _LabelInference(file_name)
    with tempfile.TemporaryFile() as spool:
        table_offsets = []
        # Whether -1 is a marker depends on the other labels, so `inference` decides that.
        labelled_runs = (_drop_unlabelled(records, stats, ["-"]) for records in runs)
        for records in _skip_missing_scores(labelled_runs, stats):
            if not records:
                continue
            inference.update(records)
            table_offsets.append(spool.tell())
            table = pa.table(records.columns)
            with pa.ipc.new_stream(spool, table.schema) as stream:
                stream.write(table)
        for offset in table_offsets:
            spool.seek(offset)
            yield inference.convert_table(pa.ipc.open_stream(spool).read_all(), stats)


def _skip_missing_scores(runs: Iterator[Records], stats: ReadStats) -> Iterator[Records]:
    """Treat `n/a` among numbers, and any word among decimals, as a bad record, and not a class."""
    first_runs = []
    are_numbers = False
    are_decimals = False
    for records in runs:
        first_runs.append(records)
        labels = _to_strings(records.columns[LABEL])
        row = pc.match_substring_regex(labels, _MISSING_SCORE_PATTERN).index(False).as_py()
        if row >= 0:
            are_numbers = pc.match_substring_regex(labels[row], NUMBER_PATTERN).as_py()
            decimal_count = pc.match_substring_regex(labels, r"^[+-]?\d*\.\d+$").true_count
            are_decimals = 2 * decimal_count > len(labels)
            break
    for records in chain(first_runs, runs):
        labels = records.columns[LABEL]
        if (are_numbers or are_decimals) and pa.types.is_string(labels.type):
            if are_decimals:
                # A decimal comma concerns the whole column, so `_LabelInference` raises for it.
                pattern = f"{NUMBER_PATTERN}|{_DECIMAL_COMMA_PATTERN}"
                is_missing = pc.invert(pc.match_substring_regex(labels, pattern))
            else:
                is_missing = pc.match_substring_regex(labels, _MISSING_SCORE_PATTERN)
            for row in np.flatnonzero(is_missing).tolist():
                error = InputError(
                    f"the label is {labels[row].as_py()!r:.60}, and the others are numbers.",
                    location=records.locations.for_field(LABEL)(row),
                    remedy=f"Correct it, or list it as a class with {_LABELS_OPTION}.",
                )
                stats.skip(error)
            if is_missing.true_count:
                records = records.take(np.flatnonzero(pc.invert(is_missing)))
        yield records


def _drop_blank_rows(records: Records, rows: Array | None) -> Records:
    """Drop the empty rows that spreadsheets save, and raise for a row that lacks only its label."""
    if rows is not None:
        records = records.take(rows)
    labels = records.columns[LABEL]
    if pa.types.is_string(labels.type):
        labels = pc.utf8_trim_whitespace(labels)
    records = records.with_columns({**records.columns, LABEL: labels})
    is_label_missing = _is_missing(labels)
    if not is_label_missing.true_count:
        return records
    is_blank_row = is_label_missing
    for field, values in records.columns.items():
        # Type conversion has already filled the integer cells of a blank row with 0.
        if field not in (FILE, LINE, *LOCATION_COLUMNS) and not pa.types.is_integer(values.type):
            is_blank_row = pc.and_(is_blank_row, _is_missing(values))
    row = pc.and_not(is_label_missing, is_blank_row).index(True).as_py()
    if row >= 0:
        raise InputError(
            "the label is missing. Add one, or remove the row.",
            location=records.locations.for_field(LABEL)(row),
        )
    return records.take(np.flatnonzero(pc.invert(is_blank_row)))


def _is_missing(values: pa.Array) -> pa.Array:
    if is_list_array(values):
        return pc.equal(pc.list_value_length(values), 0)
    if pa.types.is_string(values.type):
        return is_blank(values)
    return values.is_null(nan_is_null=True)


def _drop_unlabelled(records: Records, stats: ReadStats, markers: Sequence[str]) -> Records:
    is_marked = pc.is_in(records.columns[LABEL].cast(pa.string()), pa.array(markers, pa.string()))
    if not is_marked.true_count:
        return records
    locations = records.locations
    stats.drop_records(UNLABELLED, locations.name, locations.numbers[np.flatnonzero(is_marked)])
    return records.take(np.flatnonzero(pc.invert(is_marked)))


def _resolve_class_names(records: Records, classes: Sequence[str]) -> Records:
    """Replace integer labels with the file's class names, if `classes` refers to those names."""
    if set(records.classes).isdisjoint(classes):
        return records
    labels = records.columns[LABEL].cast(pa.string())
    class_ids = pa.array([str(index) for index in range(len(records.classes))])
    names = pa.array(records.classes).take(pc.index_in(labels, class_ids))
    # A label with no name, such as -1, keeps its value.
    return records.with_columns({**records.columns, LABEL: pc.coalesce(names, labels)})


def _to_class_table(records: Records, classes: Sequence[str], rows: Array | None) -> pa.Table:
    if rows is not None:
        records = records.take(rows)
    labels = records.columns[LABEL].cast(pa.string())
    row = pc.is_in(labels, pa.array(classes, pa.string())).index(False).as_py()
    if row >= 0:
        raise InputError(
            f"the label {labels[row].as_py()!r:.60} is not one of {list(classes)!r:.300}.",
            location=records.locations.for_field(LABEL)(row),
            remedy=f"Correct it, or add it to {_LABELS_OPTION}.",
        )
    return pa.table({**records.columns, LABEL: _encode_classes(labels, classes)})


def _encode_classes(labels: pa.Array, classes: Sequence[str]) -> pa.Array:
    names = pa.array(classes, pa.string())
    return pa.DictionaryArray.from_arrays(pc.index_in(labels, names), names, ordered=True)


class _LabelInference:
    """Infers whether labels are classes, integers or scores. Update it with all runs first."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._are_numbers: bool | None = None
        self._are_integers = True
        self._first_label = ""
        self._classes: set[str] = set()
        # The frequency of each integer label, after clipping it to [-2, 2].
        self._clipped_counts: Counter[int] = Counter()

    def update(self, records: Records) -> None:
        labels = _to_strings(records.columns[LABEL])
        locate = records.locations.for_field(LABEL)
        row = pc.match_substring_regex(labels, _DECIMAL_COMMA_PATTERN).index(True).as_py()
        if row >= 0:
            raise ColumnError(
                f"the label {labels[row].as_py()!r:.60} has a decimal comma, or is a class.",
                location=locate(row),
                remedy="Write scores with a decimal point, or list the classes with "
                f"{_LABELS_OPTION}.",
            )
        is_number = pc.match_substring_regex(labels, NUMBER_PATTERN)
        if self._are_numbers is None:
            self._are_numbers = is_number[0].as_py()
            self._first_label = labels[0].as_py()
        row = is_number.index(not self._are_numbers).as_py()
        if row >= 0:
            raise ColumnError(
                f"the label is {labels[row].as_py()!r:.60}, and the first was "
                f"{self._first_label!r:.60}, so it is unclear whether labels are numbers or names.",
                location=locate(row),
                remedy="Write every score as a number with a decimal point, skip a header with "
                f"{format_option('skip_rows')}, or list the classes with {_LABELS_OPTION}.",
            )
        self._are_integers &= pc.all(pc.match_substring_regex(labels, INTEGER_PATTERN)).as_py()
        if self._are_integers:
            counts = np.bincount(self._parse_numbers(labels).to_numpy().clip(-2, 2) + 2)
            self._clipped_counts.update(dict(enumerate(counts.tolist(), -2)))
        if not self._are_numbers:
            self._classes.update(labels.unique().to_pylist())
        if len(self._classes) > MAX_CLASSES:
            raise ColumnError(
                f"there are over {MAX_CLASSES:,} distinct labels.",
                location=locate(0),
                remedy=f"Check the column, or list the classes with {_LABELS_OPTION}.",
            )

    def convert_table(self, table: pa.Table, stats: ReadStats) -> pa.Table:
        labels = _to_strings(table[LABEL].combine_chunks())
        label_index = table.column_names.index(LABEL)
        if not self._are_numbers:
            class_ids = _encode_classes(labels, sorted(self._classes))
            return table.set_column(label_index, LABEL, class_ids)
        numbers = self._parse_numbers(labels)
        table = table.set_column(label_index, LABEL, numbers)
        if not self._is_minus_one_unlabelled():
            return table
        unlabelled_count = pc.equal(numbers, -1).true_count
        if not unlabelled_count:
            return table
        if LOCATION_LINE in table.column_names:
            # A table has the records of one file.
            lines = table[LOCATION_LINE].filter(pc.equal(numbers, -1)).to_numpy()
            stats.drop_records(UNLABELLED, table[LOCATION_FILE][0].as_py(), lines)
        else:
            stats.counts[UNLABELLED] += unlabelled_count
        return table.filter(pc.not_equal(numbers, -1))

    def _parse_numbers(self, labels: pa.Array) -> pa.Array:
        # Arrow rejects a leading plus sign.
        return pc.ascii_ltrim(labels, "+").cast("int64" if self._are_integers else "float64")

    def _is_minus_one_unlabelled(self) -> bool:
        """Return whether -1 marks a missing label among classes that count from 0."""
        counts = self._clipped_counts
        # On scales such as {-1, 1} and {-2, ..., 2}, it is an ordinary value.
        if not (self._are_integers and counts[0] and counts[-1]) or counts[-2]:
            return False
        # {-1, 0, 1} may be a sentiment scale, however rare -1 is.
        if not counts[2]:
            class_option = format_option("labels", ["-1", "0", "1"], flag="--labels=-1,0,1")
            number_option = format_option("fields={'label': COLUMN}", flag="--field label=COLUMN")
            missing_option = format_option("labels", ["0", "1"], flag="--labels 0,1")
            raise ColumnError(
                f"In {self._file_name}, {counts[-1]:,} of {counts.total():,} labels are -1.",
                remedy=f"If that is a class, pass {class_option} or, to keep the numbers, "
                f"{number_option}. If it means that there is no label, pass {missing_option}.",
            )
        return True


def _to_strings(labels: pa.Array) -> pa.Array:
    # Booleans become "0" and "1", so that they are stored as integers and not as classes.
    if pa.types.is_boolean(labels.type):
        labels = labels.cast("int8")
    return labels.cast(pa.string())
