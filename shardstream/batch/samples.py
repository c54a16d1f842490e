"""Conversion of columns to single samples."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, repeat, starmap
from typing import Any

import numpy as np

from shardstream.batch.window import Window
from shardstream.format.block import Block, count_samples
from shardstream.format.schema import Field, Schema
from shardstream.ragged import Array, downcast_unsigned, split_by_total

_INT64 = np.dtype(np.int64)
# A sample's arrays are views of a chunk of about this many ids, which bounds the memory that one
# retained sample keeps alive.
_CHUNK_ID_COUNT = 2**14
# Added to each sample's size, so that a chunk of empty samples is bounded too.
_SAMPLE_OVERHEAD = 8


class SampleReader:
    """Reads the rows of a block as dicts of int64 ids, float arrays, strings and numbers.

    Args:
        fields: The fields to read.
        block: The samples.
        copies: Keep the ids in their stored dtype, and allocate new arrays for each sample.
            Otherwise the block is converted once, and the samples hold views of it.
    """

    def __init__(self, fields: Sequence[Field], block: Block, copies: bool = False) -> None:
        self.size_bytes = 0
        self._fields = []
        self._item_readers: dict[str, SampleReader] = {}
        for field in fields:
            column = block[field.name]
            values = column.values
            dtype = _INT64 if field.kind == "tokens" else values.dtype
            # The row bounds of a sequence, or the values of a number. Indexing a memoryview gives
            # Python numbers, and is several times as fast as indexing an array.
            if field.has_lengths:
                view = downcast_unsigned(column.bounds).data
            else:
                view = values.astype(field.kind).data
            read_mode: str
            if column.items is not None:
                read_mode = "list"
                self._item_readers[field.name] = SampleReader(
                    [field], {field.name: column.flatten()}, copies
                )
                view = downcast_unsigned(column.items.bounds).data
            elif field.kind not in ("tokens", "array"):
                read_mode = field.kind
            elif copies:
                read_mode = "copy"
            else:
                read_mode = "view"
                values = values.astype(dtype, copy=False)
            # A plain tuple, which `fill_sample` unpacks faster than it would read attributes.
            self._fields.append((field.name, read_mode, values, view, dtype))
            self.size_bytes += values.nbytes + view.nbytes

    def fill_sample[D: dict[str, Any]](self, sample: D, row: int) -> D:
        """Store the fields of the block's row `row` in `sample`, and return `sample`."""
        for name, read_mode, values, view, dtype in self._fields:
            if read_mode == "view":
                sample[name] = values[view[row] : view[row + 1]]
            elif read_mode == "copy":
                sample[name] = values[view[row] : view[row + 1]].astype(dtype)
            elif read_mode == "string":
                sample[name] = str(values[view[row] : view[row + 1]].data, "utf-8")
            elif read_mode == "list":
                fill_item = self._item_readers[name].fill_sample
                items = range(view[row], view[row + 1])
                sample[name] = [fill_item(dict[str, Any](), item)[name] for item in items]
            else:
                sample[name] = view[row]
        return sample


def add_special_tokens(schema: Schema, block: Block) -> Block:
    """Return `block` with the prefix and the suffix of each field of `schema` in every row."""
    return {
        field.name: block[field.name].wrap_rows(field.prefix, field.suffix)
        for field in schema.fields
    }


def iter_window_samples[D: dict[str, Any]](
    window: Window, rows: Array, sample_type: type[D]
) -> Iterator[D]:
    """Yield the samples at the indices `rows`, truncated and with their special tokens."""
    sizes = np.full(len(rows), _SAMPLE_OVERHEAD)
    for column in window.columns.values():
        if column.lengths is not None:
            sizes = sizes + column.lengths[rows]
    for sequences in window.sequences.values():
        sizes = sizes + sequences.lengths[rows]

    def load_chunk(start: int, stop: int) -> Block:
        chunk_rows = rows[start:stop]
        chunk = {
            name: sequences.gather_unpadded(chunk_rows)
            for name, sequences in window.sequences.items()
        }
        return chunk | {name: column.take(chunk_rows) for name, column in window.columns.items()}

    return _iter_in_chunks(window.collator.schemas[0], sizes, load_chunk, sample_type)


def iter_block_samples[D: dict[str, Any]](
    schema: Schema, block: Block, sample_type: type[D]
) -> Iterator[D]:
    """Yield each sample of `block` as a `sample_type`, with its special tokens."""
    sizes = np.full(count_samples(block), _SAMPLE_OVERHEAD)
    for column in block.values():
        sizes = sizes + np.diff(column.bounds)

    def load_chunk(start: int, stop: int) -> Block:
        chunk = {name: column.slice(start, stop) for name, column in block.items()}
        return add_special_tokens(schema, chunk)

    return _iter_in_chunks(schema, sizes, load_chunk, sample_type)


def _iter_in_chunks[D: dict[str, Any]](
    schema: Schema, sizes: Array, load_chunk: Callable[[int, int], Block], sample_type: type[D]
) -> Iterator[D]:
    for start, stop in pairwise(split_by_total(sizes, _CHUNK_ID_COUNT).tolist()):
        fill_sample = SampleReader(schema.fields, load_chunk(start, stop)).fill_sample
        # `map` runs this per-sample loop in C, which is faster than a `for` statement.
        empty_samples = starmap(sample_type, repeat(()))
        yield from map(fill_sample, empty_samples, range(stop - start))
