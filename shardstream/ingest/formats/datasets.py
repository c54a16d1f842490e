"""shardstream datasets, as the input of another write."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardstream.format.block import Block, Column, concatenate_blocks
from shardstream.format.schema import Field
from shardstream.ingest.strings import column_to_strings
from shardstream.ragged import split_by_total
from shardstream.sources.concat import ConcatSource
from shardstream.storage.block_source import BlockSource

_RUN_BYTES = 2**22


def read_stored_runs(source: ConcatSource) -> Iterator[tuple[BlockSource, Block]]:
    """Yield all samples of `source` in write order, several blocks at a time, with their member."""
    for member in source.members:
        # A selection may leave blocks, and whole members, without samples.
        block_indices = np.flatnonzero(member.blocks["samples"])
        if not len(block_indices):
            continue
        # The size of a small selection may be rounded to 0.
        block_bytes = np.maximum(member.blocks["raw_bytes"][block_indices], 1)
        for start, stop in pairwise(split_by_total(block_bytes, _RUN_BYTES)):
            yield member, concatenate_blocks(list(member.read_blocks(block_indices[start:stop])))


def to_arrow_array(field: Field, column: Column) -> pa.Array:
    """Return the stored `column` as an Arrow array with the type and shape of `field`."""
    if column.items is not None:
        texts = to_arrow_array(field, column.flatten())
        if field.kind == "tokens":
            # The dtype of stored ids varies between blocks.
            texts = texts.cast(pa.list_(pa.int64()))
        return pa.ListArray.from_arrays(column.items.bounds, texts)
    if field.kind == "string":
        return column_to_strings(column).cast(pa.string())
    values = pa.array(column.values.ravel())
    # Nest the fixed dimensions, from the innermost one outward.
    for size in reversed(field.shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    if field.has_lengths:
        return pa.ListArray.from_arrays(column.bounds, values)
    return values


def read_stored_tables(
    source: ConcatSource, stored_names: Mapping[str, str], adds_special_tokens: bool
) -> Iterator[pa.Table]:
    """Yield the samples of `source` as tables.

    Args:
        source: The datasets, which have the same fields.
        stored_names: The stored field of each output column.
        adds_special_tokens: Whether to add each field's prefix and suffix, which are not stored.
    """
    fields = {field.name: field for field in source.members[0].schema.fields}
    for _, block in read_stored_runs(source):
        columns = {}
        for name, stored_name in stored_names.items():
            field = fields[stored_name]
            column = block[stored_name]
            if adds_special_tokens:
                column = column.wrap_rows(field.prefix, field.suffix)
            values = to_arrow_array(field, column)
            if field.labels:
                classes = pa.array(field.labels)
                values = pa.DictionaryArray.from_arrays(values, classes, ordered=True)
            columns[name] = values
        yield pa.table(columns)
