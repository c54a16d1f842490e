"""A block: a few thousand samples, stored field by field."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import msgpack
import numpy as np

from shardstream.format.schema import Schema
from shardstream.format.wire import pack_array, unpack_array
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned


@dataclass(frozen=True)
class Column:
    """One field of many samples, with one row for each sample.

    Attributes:
        values: The concatenated values of all rows. Strings are UTF-8 bytes.
        lengths: The length of each row, or None if the field is a scalar.
        items: If each row is a list, whose items it concatenates: the lengths of each row's items.
    """

    values: Array
    lengths: Array | None = None
    items: Column | None = None

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    @cached_property
    def bounds(self) -> Array:
        """The offset of each row in `values`, and then the length of `values`."""
        if self.lengths is None:
            return np.arange(len(self) + 1)
        return compute_offsets(self.lengths)

    @cached_property
    def item_counts(self) -> Array:
        """The number of items in each row. A row that is no list has one."""
        if self.items is None:
            return np.ones(len(self), np.int64)
        return np.diff(self.items.bounds)

    @cached_property
    def max_item_lengths(self) -> Array:
        """The length of each row's longest item, or 0 if it has none."""
        return self.reduce_items(np.maximum, np.diff(self.flatten().bounds), 0)

    def flatten(self) -> Column:
        """Return a view with one row for each item."""
        if self.items is None:
            return self
        return Column(self.values, self.items.values)

    def group_rows(self, counts: Array) -> Column:
        """Return a view in which row `i` is the list of the next `counts[i]` rows."""
        lengths = np.diff(self.bounds[compute_offsets(counts)])
        return Column(self.values, lengths, Column(np.diff(self.bounds), counts))

    def map_items(self, function: Callable[[Column], Column]) -> Column:
        """Apply `function`, which keeps the number of rows, to the flattened column."""
        if self.items is None:
            return function(self)
        texts = self.flatten()
        # `function` need not accept a column without rows.
        return (function(texts) if len(texts) else texts).group_rows(self.item_counts)

    def reduce_items(self, operation: np.ufunc, item_values: Array, default: Any) -> Array:
        """Return `operation` over each row's `item_values`, or `default` for an empty list."""
        if self.items is None:
            return item_values
        has_items = self.item_counts > 0
        results = np.full(len(self), default, item_values.dtype)
        results[has_items] = operation.reduceat(item_values, self.items.bounds[:-1][has_items])
        return results

    def group_values(self, item_values: list[Any]) -> list[Any]:
        """Return one value for each item as one for each row, which is a list if the row is."""
        if self.items is None:
            return item_values
        return [item_values[start:stop] for start, stop in pairwise(self.items.bounds.tolist())]

    def slice(self, start: int, stop: int) -> Column:
        """Return a view of the rows from `start` to `stop`."""
        if self.lengths is None:
            return Column(self.values[start:stop])
        values = self.values[self.bounds[start] : self.bounds[stop]]
        items = None if self.items is None else self.items.slice(start, stop)
        return Column(values, self.lengths[start:stop], items)

    def take(self, rows: Array) -> Column:
        """Return a copy of the rows with the indices `rows`, in that order."""
        if self.lengths is None:
            return Column(self.values[rows])
        lengths = self.lengths[rows]
        items = None if self.items is None else self.items.take(rows)
        return Column(self.values[concatenate_ranges(self.bounds[rows], lengths)], lengths, items)

    def filter(self, mask: Array) -> Column:
        """Return the rows where `mask` is true. It copies whole runs, so is faster than `take`."""
        if self.lengths is None:
            return Column(self.values[mask])
        items = None if self.items is None else self.items.filter(mask)
        return Column(self.values[mask.repeat(self.lengths)], self.lengths[mask], items)

    def wrap_rows(self, prefix: Sequence[int], suffix: Sequence[int]) -> Column:
        """Return a column with the ids `prefix` before each row or item, and `suffix` after it."""
        if not (prefix or suffix):
            return self
        if self.items is not None:
            return self.map_items(lambda texts: texts.wrap_rows(prefix, suffix))
        added_ids = downcast_unsigned(np.array([*prefix, *suffix], np.uint64))
        # Shape (rows, added ids): a row's start for each prefix id, and its end for each suffix id.
        positions = np.repeat([self.bounds[:-1], self.bounds[1:]], [len(prefix), len(suffix)], 0).T
        dtype = np.promote_types(self.values.dtype, added_ids.dtype)
        values = self.values.astype(dtype, copy=False)
        values = np.insert(values, positions.ravel(), np.tile(added_ids, len(self)))
        return Column(values, np.diff(self.bounds) + len(added_ids))

    def to_strings(self) -> list[Any]:
        """Decode each row, or each item of a list, as UTF-8."""
        data = self.values.tobytes()
        bounds = self.flatten().bounds.tolist()
        return self.group_values([data[start:stop].decode() for start, stop in pairwise(bounds)])

    def replace(self, rows: Array, replacements: Column) -> Column:
        """Return a copy in which row `rows[i]` is row `i` of `replacements`."""
        if self.lengths is not None and self.items is None and 100 * len(rows) < len(self):
            return self._splice(rows, replacements)
        # Indices into the concatenation of both columns.
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(rows))
        return Column.join([self, replacements]).take(order)

    def _splice(self, rows: Array, replacements: Column) -> Column:
        """Replace a few distinct `rows`, by copying the runs of values between them."""
        bounds = self.bounds
        parts = []
        start = 0
        for index in np.argsort(rows).tolist():
            parts.append(self.values[start : bounds[rows[index]]])
            parts.append(
                replacements.values[replacements.bounds[index] : replacements.bounds[index + 1]]
            )
            start = bounds[rows[index] + 1]
        lengths = np.diff(bounds)
        lengths[rows] = np.diff(replacements.bounds)
        return Column(np.concatenate([*parts, self.values[start:]]), lengths)

    @classmethod
    def join(cls, columns: Sequence[Column]) -> Self:
        """Return the concatenation of `columns`, as a copy."""
        values = np.concatenate([column.values for column in columns])
        lengths = [column.lengths for column in columns if column.lengths is not None]
        if not lengths:
            return cls(values)
        items = [column.items for column in columns if column.items is not None]
        return cls(values, np.concatenate(lengths), Column.join(items) if items else None)


# By field name. All columns have the same number of rows.
Block = dict[str, Column]


def count_samples(block: Block) -> int:
    """Return the number of samples in `block`, which is 0 if it has no fields."""
    return len(next(iter(block.values()), ()))


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return the concatenation of `blocks`, as a copy."""
    return {name: Column.join([block[name] for block in blocks]) for name in blocks[0]}


def take_samples(block: Block, rows: Array) -> Block:
    """Return the samples of `block` with the indices `rows`, which must be strictly increasing."""
    if len(rows) == count_samples(block):
        return block
    mask = np.zeros(count_samples(block), bool)
    mask[rows] = True
    return {name: column.filter(mask) for name, column in block.items()}


def get_lengths(block: Block, include_masks: bool = True) -> dict[str, Array]:
    """Return the row lengths of each field of `block` that is no scalar.

    With `include_masks`, a field with only 0s and 1s also has the entry `get_first_one_key(name)`.
    The length of a list is that of its longest item. Further entries have its item count and its
    total length.
    """
    lengths = {}
    for name, column in block.items():
        if column.lengths is None:
            continue
        if column.items is not None:
            lengths[name] = column.max_item_lengths
            lengths[get_item_count_key(name)] = column.item_counts
            lengths[get_total_length_key(name)] = column.lengths
            continue
        lengths[name] = column.lengths
        if include_masks and _is_mask(column.values):
            # A 1 that belongs to a later row is clipped to this row's length.
            lengths[get_first_one_key(name)] = np.minimum(_find_first_ones(column), column.lengths)
    return lengths


def _find_first_ones(mask: Column) -> Array:
    """Return, by row, the distance from its start to the next 1 after that, in any row."""
    # The appended values serve the rows after the last 1, including empty ones.
    is_one = np.concatenate([mask.values != 0, [False, True]])
    starts = mask.bounds[:-1]
    # A mask has far fewer runs of ones than ones, so listing only their starts is faster.
    run_starts = np.flatnonzero(is_one[1:] > is_one[:-1]) + 1
    distances = run_starts[run_starts.searchsorted(starts, "right")] - starts
    return np.where(is_one[starts + 1], 1, distances)


def get_first_one_key(name: str) -> str:
    """Return the key for the position of the first 1 after position 0 in the mask field `name`.

    The value for a row with no such 1 is its length.
    """
    return f"{name}/first one"


def get_item_count_key(name: str) -> str:
    """Return the key for the number of items in the list field `name`."""
    return f"{name}/items"


def get_total_length_key(name: str) -> str:
    """Return the key for the summed length of the items in the list field `name`."""
    return f"{name}/total"


def get_mean_length_key(name: str) -> str:
    """Return the key for the expected length of a text that is drawn from a list. Never stored."""
    return f"{name}/mean"


def _is_mask(values: Array) -> bool:
    if values.dtype.kind == "f":
        return False
    # The first values rule out nearly all other fields, without a full pass.
    return bool(values[:64].max(initial=0) <= 1 and values.max(initial=0) <= 1)


def pack_block(block: Block, schema: Schema) -> bytes:
    """Serialize the fields of `block` that are in `schema`."""
    packed = {}
    for field in schema.fields:
        column = block[field.name]
        values = column.values
        if field.kind == "tokens":
            values = downcast_unsigned(values)
        packed[field.name] = {"values": pack_array(values)}
        lengths = column.flatten().lengths
        if lengths is not None:
            packed[field.name]["lengths"] = pack_array(downcast_unsigned(lengths))
        if field.is_list:
            packed[field.name]["counts"] = pack_array(downcast_unsigned(column.item_counts))
    return bytes(msgpack.packb(packed))


def unpack_block(data: bytes | memoryview, schema: Schema, sample_count: int) -> Block:
    """Deserialize `data`, which must have the fields of `schema` and `sample_count` samples."""
    block = decode_block(msgpack.unpackb(data), schema)
    if count_samples(block) != sample_count:
        raise ValueError(f"a block does not hold {sample_count:,} samples")
    return block


def decode_block(packed: Mapping[str, Any], schema: Schema) -> Block:
    """Return the fields of `schema` from the msgpack map `packed`, or raise if inconsistent."""
    block: Block = {}
    for field in schema.fields:
        packed_column = packed[field.name]
        values = unpack_array(packed_column["values"]).reshape(-1, *field.shape)
        lengths = None
        if field.has_lengths:
            lengths = unpack_array(packed_column["lengths"])
        has_invalid_ids = field.kind == "tokens" and values.dtype.kind != "u"
        if has_invalid_ids or (lengths is not None and lengths.dtype.kind != "u"):
            raise ValueError(f"field {field.name!r} of a block has the wrong dtype")

        column = Column(values, lengths)
        if field.is_list:
            counts = unpack_array(packed_column["counts"])
            if counts.dtype.kind != "u" or counts.sum() != len(column):
                raise ValueError(f"the lists of field {field.name!r} do not add up to its texts")
            column = column.group_rows(counts)
        block[field.name] = column
        # The first field determines the count.
        sample_count = count_samples(block)
        if len(column) != sample_count or (lengths is not None and lengths.sum() != len(values)):
            raise ValueError(
                f"field {field.name!r} of a block does not hold {sample_count:,} samples"
            )
    return block
