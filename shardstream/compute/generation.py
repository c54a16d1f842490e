"""Removal of the prompts that the `generate` of a decoder-only model repeats in its result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardstream.encode.field_values import Values, normalize_values
from shardstream.format.schema import INPUT_IDS
from shardstream.layouts.prompt import Prompt
from shardstream.ragged import Array


def copy_prompts(layout: object, batch: Mapping[str, Any]) -> Array | None:
    """Return the `input_ids` of `batch` if `layout` is a `Prompt`, and otherwise None."""
    if not (isinstance(layout, Prompt) and INPUT_IDS in batch):
        return None
    # A copy, because the user's function may change the batch.
    return np.array(normalize_values(INPUT_IDS, batch[INPUT_IDS]))


def remove_prompts(values: Values, prompts: Array) -> Values:
    """Return what follows `prompts` in each row of `values`, or `values` unless all rows have it.

    A chat's prompt contains EOS, at which a stored row would otherwise end.
    """
    width = prompts.shape[1]
    for row, prompt in zip(values, prompts, strict=False):
        is_longer = isinstance(row, list | np.ndarray) and np.ndim(row) == 1 and len(row) > width
        if not (is_longer and np.array_equal(row[:width], prompt)):
            return values
    if isinstance(values, np.ndarray):
        return values[:, width:]
    return [row[width:] for row in values]
