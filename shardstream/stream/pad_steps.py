"""Making a rank's last items fill a number of steps: by splitting them, and then with fillers."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardstream.errors import OptionError
from shardstream.loader.items import Batch
from shardstream.plan.shape import split_batches
from shardstream.stream.stages import Group

# Values of these types apply to a whole batch, so each part of it keeps them.
_SHARED_TYPES = bool | str | None
_SUBCLASSABLE_TYPES = (dict, list, tuple, set, str, bytes, int, float)


class _FillerArray(np.ndarray):
    is_filler = True


def _count_rows(item: Any) -> int:
    """Return the rows into which `item` can be split, which is 1 if its structure is unknown."""
    if type(item) is Group:
        return max(len(item), 1)
    if type(item) is not Batch or not hasattr(item, "row_tokens"):
        return 1
    row_count = len(item.indices)
    # A later stage may have added any value to the batch.
    if all(_is_splittable(value, row_count) for value in item.values()):
        return row_count
    return 1


def _is_splittable(value: Any, row_count: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.shape[:1] == (row_count,)
    if isinstance(value, list):
        return len(value) == row_count
    return isinstance(value, _SHARED_TYPES)


def _slice_rows(item: Any, rows: slice) -> Any:
    if type(item) is Group:
        return Group(item[rows])
    part = item.copy()
    for key, value in item.items():
        if not isinstance(value, _SHARED_TYPES):
            part[key] = value[rows]
    for name in vars(item).keys() & {"indices", "sources", "row_tokens"}:
        setattr(part, name, getattr(item, name)[rows])
    part.num_tokens = int(part.row_tokens.sum())
    return part


def split_items(items: Sequence[Any], max_count: int) -> list[Any]:
    """Return the rows of `items` as up to `max_count` items, by splitting the largest."""
    sizes = np.array([_count_rows(item) for item in items], np.int64)
    extra_count = min(max_count, int(sizes.sum())) - len(items)
    parts = []
    for index, first_row, size in np.transpose(split_batches(sizes, extra_count)).tolist():
        if size == sizes[index]:
            parts.append(items[index])
        else:
            parts.append(_slice_rows(items[index], slice(first_row, first_row + size)))
    return parts


def copy_first_row(item: Any) -> Any:
    """Return a deep copy of the first row of `item`, or of all of it if it cannot be split."""
    if _count_rows(item) > 1:
        item = _slice_rows(item, slice(1))
    # The training loop may modify the original in place.
    return copy.deepcopy(item)


def mark_as_filler(item: Any) -> Any:
    """Return `item` with `is_filler` set. One that takes no attributes gets a subclass."""
    if isinstance(item, Batch):
        item.num_tokens = 0
    with suppress(AttributeError):
        item.is_filler = True
        return item
    if isinstance(item, np.ndarray | np.generic):
        return np.asarray(item).view(_FillerArray)
    item_type = type(item)
    if item_type is bool or not isinstance(item, _SUBCLASSABLE_TYPES):
        raise OptionError(
            f"A rank with too few items repeats one as a filler, and a {item_type.__name__} cannot "
            "be marked as one. Map the stream's items to dicts, lists, tuples or tensors."
        )
    # Pickle cannot find the subclass by name, so unpickling marks the original again.
    members = {"is_filler": True, "__reduce_ex__": lambda *_: (mark_as_filler, (item,))}
    subclass: Any = type(item_type.__name__, (item_type,), members)
    # A named tuple is constructed from an iterable with `_make`.
    return getattr(subclass, "_make", subclass)(item)
