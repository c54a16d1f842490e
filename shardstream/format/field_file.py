"""A field file: the values of one added field in consecutive blocks, and then a footer."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import msgpack
import numpy as np

from shardstream.errors import InputError
from shardstream.format.block import Column, decode_block, get_lengths
from shardstream.format.manifest import BLOCK_ROW, pack_table, unpack_table
from shardstream.format.schema import Field, Schema
from shardstream.format.shard import downcast_lossless
from shardstream.format.wire import (
    MAX_MEMBER_BYTES,
    compress,
    compute_hash,
    decompress,
    pack_array,
    unpack_array,
)
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

# A file does not store its field's name. This stands for it in the keys of `FieldFooter.lengths`.
LENGTHS_KEY = "field"
# A chunk of numbers has no header: its size per sample determines its dtype.
_NUMBER_DTYPES = {
    "float": {4: "<f4", 8: "<f8"},
    "int": {1: "u1", 2: "<u2", 4: "<u4", 8: "<i8"},
}
# So many float64 values nearly always show that float32 cannot represent them.
_PROBE_COUNT = 256


def pack_column(field: Field, column: Column) -> bytes:
    """Serialize `column` as the msgpack map that a block has for `field`."""
    values = column.values
    if field.kind == "tokens":
        values = downcast_unsigned(values)
    packed = {"values": pack_array(values)}
    if column.lengths is not None:
        packed["lengths"] = pack_array(downcast_unsigned(column.lengths))
    return bytes(msgpack.packb(packed))


def unpack_column(field: Field, data: bytes, sample_count: int) -> Column:
    """Deserialize `data`, the result of `pack_column`, which must hold `sample_count` samples."""
    column = decode_block({field.name: msgpack.unpackb(data)}, Schema((field,)))[field.name]
    if len(column) != sample_count:
        raise ValueError(f"a chunk does not hold {sample_count:,} samples")
    return column


def decode_chunk(field: Field, chunk: bytes, raw_bytes: int, sample_count: int) -> Column:
    """Return the values of one block, in the dtypes that a shard has for the kind of `field`."""
    if field.has_lengths:
        return unpack_column(field, decompress(chunk, raw_bytes), sample_count)
    dtype = _NUMBER_DTYPES[field.kind][len(chunk) // sample_count]
    values = np.frombuffer(chunk, dtype, sample_count)
    return Column(values.astype(np.float64 if field.kind == "float" else np.int64))


def make_empty_rows(field: Field, sample_count: int) -> Column:
    """Return the placeholders of samples without a value, in a dtype that widens no other."""
    if not field.has_lengths:
        return Column(np.zeros(sample_count, np.uint8))
    values = np.zeros((0, *field.shape), field.dtype or np.uint8)
    return Column(values, np.zeros(sample_count, np.uint8))


@dataclass(frozen=True)
class FieldFooter:
    """What follows the chunks of a field file.

    Attributes:
        blocks: The block table of the chunks.
        lengths: The result of `get_lengths` for all samples, with `LENGTHS_KEY` as the name.
        has_value: The mask of the samples that have a value.
    """

    blocks: Array
    lengths: Mapping[str, Array]
    has_value: Array | None  # None if all have one

    def pack(self) -> bytes:
        """Serialize the footer as one frame."""
        footer = {
            "blocks": pack_table(self.blocks),
            "lengths": {key: pack_array(lengths) for key, lengths in self.lengths.items()},
        }
        if self.has_value is None:
            return compress(msgpack.packb(footer))
        return compress(msgpack.packb({**footer, "has_value": np.packbits(self.has_value).data}))

    @classmethod
    def unpack(cls, frame: bytes, sample_count: int) -> Self:
        """Deserialize `frame`, which must describe `sample_count` samples."""
        footer = msgpack.unpackb(decompress(frame, MAX_MEMBER_BYTES))
        blocks = unpack_table(footer["blocks"])
        lengths = {key: unpack_array(packed) for key, packed in footer["lengths"].items()}
        counts = {int(blocks["samples"].sum()), *map(len, lengths.values())}
        has_value = None
        if "has_value" in footer:
            bits = np.unpackbits(np.frombuffer(footer["has_value"], np.uint8))
            has_value = bits[:sample_count].view(bool)
            counts.add(len(has_value))
        if counts != {sample_count}:
            raise ValueError(f"its footer does not describe {sample_count:,} samples")
        return cls(blocks, lengths, has_value)


class FieldFileBuilder:
    """Collects the chunks of one file of `field` in memory."""

    def __init__(self, field: Field) -> None:
        self.size_bytes = 0
        self.sample_count = 0
        self.block_count = 0
        self._field = field
        self._parts: list[bytes | memoryview] = []
        self._tables: list[Array] = []
        # The index in the file of each sample that has no value.
        self._missing_rows: list[Array] = []
        self._lengths: dict[str, list[Array]] = {}

    def add(self, column: Column, sample_counts: Array, has_value: Array | None) -> None:
        """Append blocks of `sample_counts` samples. Only numbers may be more than one block.

        Args:
            column: The values. A sample without one has 0, or an empty row.
            sample_counts: The number of samples in each block.
            has_value: The mask of the samples that have a value, or None if all have one.
        """
        table = np.empty(len(sample_counts), BLOCK_ROW)
        table["samples"] = sample_counts
        data: bytes | memoryview
        if self._field.has_lengths:
            payload = self._pack_sequences(column)
            data = compress(payload)
            table["bytes"] = len(data)
            table["raw_bytes"] = len(payload)
        else:
            # Scores hardly compress, so numbers are stored as they are.
            values = _narrow_numbers(self._field, column.values)
            data = np.ascontiguousarray(values).view(np.uint8).data
            table["bytes"] = sample_counts * values.itemsize
            table["raw_bytes"] = table["bytes"]
        offsets = compute_offsets(table["bytes"])
        table["offset"] = self.size_bytes + offsets[:-1]
        hashes = [compute_hash(data[start:stop]) for start, stop in pairwise(offsets.tolist())]
        table["hash"] = np.array(hashes, np.uint64)

        self._parts.append(data)
        self._tables.append(table)
        if has_value is not None and not has_value.all():
            self._missing_rows.append(self.sample_count + np.flatnonzero(~has_value))
        self.size_bytes += len(data)
        self.sample_count += len(column)
        self.block_count += len(sample_counts)

    def finish(self) -> bytes:
        """Return the complete file. Its footer starts at `size_bytes`."""
        # A field is a mask only if it is one in every block.
        lengths = {
            key: np.concatenate(parts)
            for key, parts in self._lengths.items()
            if len(parts) == len(self._tables)
        }
        has_value = None
        if self._missing_rows:
            has_value = np.ones(self.sample_count, bool)
            has_value[np.concatenate(self._missing_rows)] = False
        footer = FieldFooter(np.concatenate(self._tables), lengths, has_value)
        return b"".join([*self._parts, footer.pack()])

    def _pack_sequences(self, column: Column) -> bytes:
        payload = pack_column(self._field, column)
        max_bytes = MAX_MEMBER_BYTES // 2
        if len(payload) > max_bytes:
            raise InputError(
                f"Field {self._field.name!r} takes {len(payload):,} bytes in a block of "
                f"{len(column):,} samples, and the limit is {max_bytes:,}.",
                remedy="Store smaller values, or write the dataset with a lower block_samples.",
            )
        for key, lengths in get_lengths({LENGTHS_KEY: column}).items():
            self._lengths.setdefault(key, []).append(downcast_unsigned(lengths))
        return payload


def _narrow_numbers(field: Field, values: Array) -> Array:
    """Return `values` in the smallest of `_NUMBER_DTYPES` that represents them exactly."""
    if field.kind == "int":
        values = downcast_lossless(values.astype(np.int64, copy=False))
    elif np.can_cast(values.dtype, np.float32):
        values = values.astype(np.float32, copy=False)
    else:
        values = values.astype(np.float64, copy=False)
        if downcast_lossless(values[:_PROBE_COUNT]).dtype == np.float32:
            values = downcast_lossless(values)
    return values.astype(_NUMBER_DTYPES[field.kind][values.itemsize], copy=False)
