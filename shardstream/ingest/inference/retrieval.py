"""Retrieval records, as FlagEmbedding and `mine_hard_negatives` write them.

Their normal form has the query in `src`, one positive or a list in `tgt`, the negatives in fields
of their own, and in `scores` one teacher score for each positive and then for each negative.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError
from shardstream.format.schema import LABEL, NEGATIVE, PROMPT, SCORES, SOURCE, TARGET, is_negative
from shardstream.ingest.arrow_types import is_list_array, is_text_list
from shardstream.ingest.inference.column_names import find_named_pairs
from shardstream.ingest.inference.mapping import (
    PART_PREFIX,
    SCORE,
    ColumnMapping,
    format_fields_option,
)
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.unused_keys import format_ignore_option
from shardstream.ragged import Array, compute_offsets

_POSITIVE_SCORES = "pos_scores"
_NEGATIVE_SCORES = "neg_scores"
_LABELS = "labels"
SCORE_FIELDS = (SCORES, _POSITIVE_SCORES, _NEGATIVE_SCORES)
_QUERY_PROMPT = PART_PREFIX + "query_prompt"

_QUERY_COLUMNS = ("query", "anchor")
# A list in one of these columns holds only positives, whether or not it has scores.
_POSITIVE_COLUMNS = ("pos", "positives", TARGET)
_DOCUMENT_COLUMNS = ("answer", "positive", "passage", "document")
_DOCUMENT_LIST_COLUMNS = ("docs", "documents", "passages")


def match_retrieval_columns(
    names: Sequence[str], get_value: Callable[[str], Any] | None
) -> tuple[dict[str, str], dict[str, str]] | None:
    """Return the fields and the optional columns of a retrieval record, or None for another."""
    columns = {name.casefold(): name for name in names if "." not in name}

    def get_first_value(column: str) -> Any:
        if get_value and column in columns:
            return get_value(columns[column])
        return None

    pairs = find_named_pairs(names) or [
        (columns[query], columns[positive])
        for query, positive in product(
            (*_QUERY_COLUMNS, "question"),
            (*_POSITIVE_COLUMNS, *_DOCUMENT_COLUMNS, *_DOCUMENT_LIST_COLUMNS),
        )
        if query in columns and positive in columns
    ]
    if len(pairs) != 1:
        return None
    sides = dict(zip((SOURCE, TARGET), pairs[0], strict=True))
    query, positive = (column.casefold() for column in pairs[0])
    scores = {name: columns[name] for name in SCORE_FIELDS if get_first_value(name) is not None}
    negatives = {name: name for name in names if is_negative(name)}
    if not negatives and "negatives" in columns:
        negatives = {NEGATIVE: columns["negatives"]}
    first_value = get_first_value(positive)
    is_list = isinstance(first_value, list)
    # Alone and as a single value, `pos` may as well be a position or a part of speech.
    if positive in ("pos", "positives") and (is_list or negatives):
        if list(negatives) == ["neg"]:
            negatives = {NEGATIVE: "neg"}
        optional_columns = {_QUERY_PROMPT: columns[PROMPT]} if PROMPT in columns else {}
        return sides | negatives | scores, optional_columns
    if negatives:
        if scores:
            # Scores follow the numbers, and sorted keys have negative_10 before negative_2.
            negatives = {name: negatives[name] for name in sorted(negatives, key=_get_number)}
        return sides | negatives | scores, {}

    if is_list and first_value and isinstance(first_value[0], str):
        labels = {_LABELS: columns[_LABELS]} if _LABELS in columns else {}
        return (sides | labels | scores, {}) if labels or scores else None
    # Beside other columns, or under other names, a score may as well be a weight or a filter.
    if len(names) == 3 and query in _QUERY_COLUMNS and positive in _DOCUMENT_COLUMNS:
        for name in columns.keys() & {LABEL, SCORE}:
            return sides | {LABEL: columns[name]}, {}
    return None


def _get_number(name: str) -> int:
    return int(re.sub(r"\D", "", name) or 0)


def accepts_positive_list(records: Records, mapping: ColumnMapping) -> bool:
    """Return whether a list of texts in `tgt` is known to hold positives, and not references."""
    if mapping.is_explicit or any(map(is_negative, records.columns)):
        return True
    return mapping.fields[TARGET].casefold() in (*_POSITIVE_COLUMNS, "positive")


def normalize_retrieval_records(records: Records, mapping: ColumnMapping) -> Records:
    """Return retrieval records in the normal form, and any other records unchanged."""
    columns = dict(records.columns)
    if mapping.has_chats or not columns.keys() >= {SOURCE, TARGET}:
        return records
    locations = records.locations
    has_text = columns[SOURCE].type == pa.string()
    negative_names = [name for name in columns if name in mapping.fields and is_negative(name)]
    positive_column = mapping.fields.get(TARGET, "").casefold()
    for name in (TARGET, *negative_names):
        values = columns[name]
        # Lists that are all empty have no item type of their own.
        is_empty = name != TARGET and is_list_array(values) and not len(values.flatten())
        if is_text_list(values) or (has_text and is_empty):
            columns[name] = _validate_texts(mapping.fields[name], values, locations)
        elif not mapping.is_explicit and (negative_names or positive_column == "pos"):
            _check_not_serialized(name, values, mapping, locations)
    if _QUERY_PROMPT in columns:
        # FlagEmbedding and sentence-transformers both put nothing between the two.
        prompts = columns.pop(_QUERY_PROMPT).cast(pa.string())
        columns[SOURCE] = pc.binary_join_element_wise(prompts, columns[SOURCE], "")

    has_lists = any(_is_candidate_list(columns[name]) for name in (TARGET, *negative_names))
    if mapping.is_explicit and not has_lists:
        return records.with_columns(columns)
    counts = {name: _count_texts(columns[name]) for name in (TARGET, *negative_names)}
    if mapping.fields.keys() & {_POSITIVE_SCORES, _NEGATIVE_SCORES}:
        columns[SCORES] = _join_scores(columns, counts, locations)
    elif SCORES in mapping.fields:
        text_counts = np.sum(list(counts.values()), 0)
        scores = _validate_numbers(SCORES, columns[SCORES], text_counts, locations)
        columns[SCORES] = _build_lists(scores, text_counts)
    if has_lists and not negative_names:
        is_ranking = SCORES in mapping.fields and positive_column not in _POSITIVE_COLUMNS
        if is_ranking or _LABELS in mapping.fields:
            _split_ranking(columns, counts[TARGET], locations)
    return records.with_columns(columns)


def _is_candidate_list(values: pa.Array) -> bool:
    """Return whether each row is a list of texts, as strings or as lists of ids."""
    if not is_list_array(values):
        return False
    item_type = values.type.value_type
    is_nested = hasattr(item_type, "value_type")
    return is_text_list(values) or (is_nested and pa.types.is_integer(item_type.value_type))


def _count_texts(values: pa.Array) -> Array:
    if _is_candidate_list(values):
        return np.asarray(pc.list_value_length(values), np.int64)
    return np.ones(len(values), np.int64)


def _build_lists(items: pa.Array | Array, counts: Array) -> pa.Array:
    return pa.ListArray.from_arrays(compute_offsets(counts), items)


def _locate_item(is_invalid: Array, counts: Array, locations: RowLocations) -> str:
    return locations(int(counts.cumsum().searchsorted(is_invalid.argmax(), "right")))


def _validate_texts(column: str, values: pa.Array, locations: RowLocations) -> pa.Array:
    counts = np.asarray(pc.list_value_length(values), np.int64)
    texts = values.flatten()
    if texts.null_count:
        is_null = texts.is_null().to_numpy(zero_copy_only=False)
        raise InputError(
            f"{column} holds a null among its texts. Remove it, and any score for it.",
            location=_locate_item(is_null, counts, locations),
        )
    return _build_lists(texts.cast(pa.string()), counts)


def _check_not_serialized(
    name: str, values: pa.Array, mapping: ColumnMapping, locations: RowLocations
) -> None:
    """Raise if the first text is a printed list, which would be tokenized with its brackets."""
    if values.type == pa.string() and re.fullmatch(r"(?s)\[['\"].*['\"]\]", values[0].as_py()):
        raise ColumnError(
            f"{mapping.fields[name]} holds a list as one text, {values[0].as_py()!r:.60}.",
            location=locations(0),
            remedy="Save the lists as JSON Lines or Parquet. To tokenize the text as it is, pass "
            f"{format_fields_option(mapping.fields)}",
        )


def _validate_numbers(
    name: str, values: pa.Array, text_counts: Array, locations: RowLocations
) -> Array:
    """Return the items of the lists `values`, which must be one finite number for each text."""
    item_type = getattr(values.type, "value_type", pa.string())
    is_number = pa.types.is_integer(item_type) or pa.types.is_floating(item_type)
    if not (is_number or item_type in (pa.null(), pa.bool_())):
        raise ColumnError(
            f"{name} must be a list of numbers, got {values[0].as_py()!r:.60}.",
            location=locations(0),
            remedy=f"Correct it, or pass {format_ignore_option(name)}.",
        )
    counts = np.asarray(pc.list_value_length(values), np.int64)
    for row in np.flatnonzero(counts != text_counts)[:1].tolist():
        raise InputError(
            f"{name} has {counts[row]} values for {text_counts[row]} texts.",
            location=locations(row),
            remedy=f"Give one value for each text, or pass {format_ignore_option(name)}.",
        )
    numbers: Array = values.flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    is_invalid = ~np.isfinite(numbers)
    if is_invalid.any():
        raise InputError(
            f"{name} holds a value that is missing or not finite. Correct the record.",
            location=_locate_item(is_invalid, counts, locations),
        )
    return numbers


def _join_scores(
    columns: dict[str, pa.Array], counts: dict[str, Array], locations: RowLocations
) -> pa.Array:
    """Remove the scores of the positives and of the negatives from `columns`, and join them."""
    if SCORES in columns:
        raise ColumnError(
            f"the record has both {SCORES} and {_POSITIVE_SCORES} or {_NEGATIVE_SCORES}.",
            location=locations(0),
            remedy=f"Choose, as with {format_ignore_option(SCORES)}.",
        )
    text_counts = np.sum(list(counts.values()), 0)
    side_counts = {_POSITIVE_SCORES: counts[TARGET], _NEGATIVE_SCORES: text_counts - counts[TARGET]}
    no_scores = pa.repeat(pa.scalar([], pa.list_(pa.float64())), len(text_counts))
    scores = []
    rows = []
    for name, side_count in side_counts.items():
        scores.append(_validate_numbers(name, columns.pop(name, no_scores), side_count, locations))
        rows.append(np.arange(len(side_count)).repeat(side_count))
    order = np.argsort(np.concatenate(rows), kind="stable")
    return _build_lists(np.concatenate(scores)[order], text_counts)


def _split_ranking(columns: dict[str, pa.Array], counts: Array, locations: RowLocations) -> None:
    """Move the negatives out of the list `tgt`: those with the label 0, or all but the first."""
    rows = np.arange(len(counts)).repeat(counts)
    if _LABELS in columns:
        labels = _validate_numbers(_LABELS, columns.pop(_LABELS), counts, locations)
        is_invalid = (labels != 0) & (labels != 1)
        if is_invalid.any():
            raise ColumnError(
                f"{_LABELS} must be 1 for a positive and 0 for a negative, got "
                f"{labels[is_invalid][0]:g}.",
                location=_locate_item(is_invalid, counts, locations),
                remedy=f"Put graded relevance in a column named {SCORES}.",
            )
        is_positive = labels == 1
    else:
        is_positive = np.diff(rows, prepend=-1) != 0
    texts = columns[TARGET].flatten()
    positive_counts = np.bincount(rows[is_positive], minlength=len(counts))
    columns[TARGET] = _build_lists(texts.filter(is_positive), positive_counts)
    columns[NEGATIVE] = _build_lists(texts.filter(~is_positive), counts - positive_counts)
    if SCORES in columns:
        order = np.lexsort((~is_positive, rows))
        columns[SCORES] = _build_lists(columns.pop(SCORES).flatten().take(order), counts)
