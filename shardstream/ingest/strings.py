"""Conversion between Arrow string arrays and columns of UTF-8 bytes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.block import Column


def strings_to_column(texts: pa.Array) -> Column:
    """Return a view of the UTF-8 bytes of `texts`, with one row for each string."""
    texts = texts.cast(pa.large_string())
    _, bounds_buffer, data_buffer = texts.buffers()
    # A sliced array shares the buffers of its parent, and starts at `texts.offset` in them.
    bounds = np.frombuffer(bounds_buffer, np.int64, len(texts) + 1, texts.offset * 8)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return Column(data[bounds[0] : bounds[-1]], np.diff(bounds))


def column_to_strings(column: Column) -> pa.Array:
    """Return a string array that shares the UTF-8 bytes of `column`."""
    bounds_buffer = pa.py_buffer(column.bounds)
    data_buffer = pa.py_buffer(column.values)
    return pa.LargeStringArray.from_buffers(len(column), bounds_buffer, data_buffer)


def is_blank(texts: pa.Array) -> pa.Array:
    """Return for each of `texts` whether it is empty or only whitespace."""
    return pc.or_(pc.utf8_is_space(texts), pc.equal(pc.binary_length(texts), 0))
