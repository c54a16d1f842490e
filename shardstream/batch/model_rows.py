"""Samples as the rows that a layout gives to a model, for inspection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardstream.batch.window import Window
from shardstream.format.schema import INPUT_IDS

type ModelRows = dict[str, list[int] | None]


def get_model_rows(window: Window, row: int) -> ModelRows:
    """Return a sample's truncated rows by name, and None for each field that is part of one."""
    rows: ModelRows = {}
    joined_fields: list[str] = []
    for name, sequences in window.sequences.items():
        fields = sequences.template.fields
        # A row takes the name of its only field, or of the field that its template is named for.
        if len(fields) == 1:
            key = fields[0]
        elif name in fields:
            key = name
        else:
            key = INPUT_IDS
        rows[key] = sequences.gather_unpadded(np.array([row])).values.tolist()
        joined_fields += fields
    return rows | {name: None for name in joined_fields if name not in rows}


def replace_with_rows(sample: Mapping[str, Any], rows: ModelRows) -> dict[str, Any]:
    """Return `sample` with the values of `rows`, and without the fields that are None."""
    # The keys of `rows` come first, and its values take precedence.
    merged = {**rows, **sample, **rows}
    return {name: value for name, value in merged.items() if value is not None}
