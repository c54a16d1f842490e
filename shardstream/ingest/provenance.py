"""The record of a corpus's inputs that a write stores in the manifest. Its keys are stored data."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from shardstream.format.schema import PROMPT, SOURCE, TARGET
from shardstream.ingest.inference.mapping import ALPACA_INPUT, PART_PREFIX, ColumnMapping
from shardstream.ingest.stats import ReadStats


def build_provenance(
    input_names: Iterable[str], mapping: ColumnMapping | None, stats: ReadStats
) -> dict[str, Any]:
    """Return the provenance of a corpus.

    Args:
        input_names: The paths or URLs of the inputs. Only their base names are stored.
        mapping: The columns that were read, or None for parallel files.
        stats: Those of a complete pass, with the skipped records and the ignored keys.
    """
    provenance: dict[str, Any] = {"inputs": [os.path.basename(name) for name in input_names]}
    if mapping is not None:
        provenance["columns"] = describe_columns(mapping)
    if stats.other_columns:
        provenance["other_columns"] = stats.other_columns
    if stats.ignored_keys:
        provenance["ignored"] = sorted(stats.ignored_keys)
    if stats.bad_locations:
        provenance["bad"] = stats.bad_locations
    return provenance


def describe_columns(mapping: ColumnMapping) -> dict[str, str]:
    """Return the column of each field or part of `mapping`, as the provenance stores it."""
    columns = {
        field.lstrip(PART_PREFIX): column for field, column in mapping.stored_columns.items()
    }
    input_column = mapping.optional_columns.get(ALPACA_INPUT)
    if input_column:
        columns[SOURCE if SOURCE in columns else PROMPT] += f"+{input_column}"
    return columns


def get_side_names(provenance: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the columns, or the first files, that became `src` and `tgt` in `provenance`."""
    columns = provenance.get("columns")
    if columns:
        if SOURCE in columns and TARGET in columns:
            return columns[SOURCE], columns[TARGET]
        return None
    file_names = provenance.get("inputs")
    if not file_names:
        return None
    # All source files precede all target files.
    return file_names[0], file_names[len(file_names) // 2]
