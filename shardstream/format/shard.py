"""A shard: a tar file in which every member is a separate zstd frame."""

import struct
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import msgpack
import numpy as np

from shardstream.errors import InputError
from shardstream.format.block import Block, count_samples, get_lengths, pack_block
from shardstream.format.lengths import Histograms, LengthFunction
from shardstream.format.manifest import (
    BASE_VERSION,
    BLOCK_ROW,
    MAX_SHARD_SAMPLES,
    VERSION,
    check_version,
    pack_table,
    unpack_table,
)
from shardstream.format.schema import Schema
from shardstream.format.wire import (
    MAX_MEMBER_BYTES,
    compress,
    compute_hash,
    decompress,
    pack_array,
    unpack_array,
)
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

SHARD_SUFFIX = ".tar.zst"
# A tar member is one header record and its payload, padded to a whole number of records.
_RECORD_BYTES = tarfile.BLOCKSIZE
# The octal digits of the payload's size.
_HEADER_SIZE_FIELD = slice(124, 135)
_END_OF_TAR = bytes(2 * _RECORD_BYTES)
# A skippable zstd frame: its magic number and size, then the index frame's size and hash, and the
# format's signature.
_TRAILER = struct.Struct("<IIQQ8s")
_SKIPPABLE_FRAME_MAGIC = 0x184D2A50
_SIGNATURE = b"SHRDSTRM"
TRAILER_BYTES = _TRAILER.size
_MAX_FOOTER_NUMBER_BYTES = 2**27


def downcast_lossless(values: Array) -> Array:
    """Return `values` in a narrower dtype if that represents them exactly, or else unchanged."""
    if values.dtype.kind != "f":
        if values.min(initial=0) >= 0 and values.max(initial=0) < 2**32:
            return downcast_unsigned(values)
        return values
    with np.errstate(over="ignore"):
        float32_values = values.astype(np.float32)
    if np.array_equal(float32_values, values, equal_nan=True):
        return float32_values
    return values


def _pack_member(name: str, payload: bytes) -> bytes:
    max_bytes = MAX_MEMBER_BYTES // 2
    if len(payload) > max_bytes:
        raise InputError(f"A sample takes {len(payload):,} bytes, over {max_bytes:,}. Split it.")
    info = tarfile.TarInfo(name)
    info.size = len(payload)
    padding = bytes(-len(payload) % _RECORD_BYTES)
    return b"".join((info.tobuf(tarfile.USTAR_FORMAT), payload, padding))


def read_member_payload(frame: bytes, max_bytes: int = MAX_MEMBER_BYTES) -> memoryview:
    """Return the payload of the tar member in `frame`, which may expand to `max_bytes`."""
    member = decompress(frame, max_bytes)
    payload_bytes = int(member[_HEADER_SIZE_FIELD], 8)
    return memoryview(member)[_RECORD_BYTES : _RECORD_BYTES + payload_bytes]


def _pack_trailer(index_frame: bytes) -> bytes:
    # The size of a skippable frame excludes its 8-byte header.
    content_bytes = TRAILER_BYTES - 8
    frame_hash = compute_hash(index_frame)
    return _TRAILER.pack(
        _SKIPPABLE_FRAME_MAGIC, content_bytes, len(index_frame), frame_hash, _SIGNATURE
    )


def parse_footer_size(trailer: bytes) -> int | None:
    """Return the size in bytes of the footer that ends with `trailer`, or None if it is invalid."""
    if len(trailer) != TRAILER_BYTES or not trailer.endswith(_SIGNATURE):
        return None
    _, _, index_frame_bytes, _, _ = _TRAILER.unpack(trailer)
    return int(index_frame_bytes) + TRAILER_BYTES


@dataclass(frozen=True)
class Footer:
    """What follows a shard's blocks: the `__index__` member, the end of the tar, the trailer.

    Attributes:
        schema: The schema at the time when the shard was finished.
        blocks: The shard's block table.
        lengths: The result of `get_lengths` for all samples of the shard.
        numbers: A copy of each int and float field. Old shards and very large ones have none.
    """

    schema: Schema
    blocks: Array
    lengths: Mapping[str, Array]
    numbers: Mapping[str, Array]

    def pack(self) -> bytes:
        """Serialize the footer, including its trailer."""
        index = {
            "version": VERSION if self.schema.has_lists else BASE_VERSION,
            "schema": self.schema.to_json(),
            "blocks": pack_table(self.blocks),
            "lengths": {name: pack_array(lengths) for name, lengths in self.lengths.items()},
        }
        if self.numbers:
            index["numbers"] = {name: pack_array(values) for name, values in self.numbers.items()}
        frame = compress(_pack_member("__index__", msgpack.packb(index)) + _END_OF_TAR)
        return frame + _pack_trailer(frame)

    @classmethod
    def unpack(cls, data: bytes, location: str) -> Self:
        """Verify and deserialize `data`. `location` names the shard in errors."""
        frame = data[:-TRAILER_BYTES]
        if data[-TRAILER_BYTES:] != _pack_trailer(frame):
            raise ValueError("its footer does not match its trailer")
        index = msgpack.unpackb(read_member_payload(frame))
        check_version(index["version"], location)
        lengths = {name: unpack_array(packed) for name, packed in index["lengths"].items()}
        numbers = {name: unpack_array(packed) for name, packed in index.get("numbers", {}).items()}
        schema = Schema.from_json(index["schema"])
        blocks = unpack_table(index["blocks"])
        if any(len(values) != blocks["samples"].sum() for values in numbers.values()):
            raise ValueError("its footer does not have a number for each sample")
        return cls(schema, blocks, lengths, numbers)

    def compute_histograms(self, length_function: LengthFunction) -> Histograms:
        """Return each block's histogram of `length_function`."""
        sample_count = compute_offsets(self.blocks["samples"])[-1]
        # The count determines an allocation, and no manifest may have validated it.
        if sample_count > MAX_SHARD_SAMPLES:
            raise ValueError("its footer counts too many samples")
        costs = length_function(self.lengths, sample_count)
        return Histograms.from_blocks(costs, self.blocks["samples"])


class ShardBuilder:
    """Collects the compressed blocks of one shard in memory."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.sample_count = 0
        self._frames: list[bytes] = []
        self._table_rows: list[tuple[int, ...]] = []
        # By key of the footer, one array for each block.
        self._lengths: dict[str, list[Array]] = {}
        self._numbers: dict[str, list[Array]] = {}

    def add(self, name: str, block: Block, schema: Schema) -> None:
        """Append the fields of `block` that are in `schema`, as the tar member `name`.mp."""
        member = _pack_member(f"{name}.mp", pack_block(block, schema))
        frame = compress(member)
        sample_count = count_samples(block)
        self._frames.append(frame)
        # The values are in the order of `BLOCK_ROW`.
        row = (self.size_bytes, len(frame), len(member), sample_count, compute_hash(frame))
        self._table_rows.append(row)
        self.size_bytes += len(frame)
        self.sample_count += sample_count
        for key, lengths in get_lengths(block).items():
            self._lengths.setdefault(key, []).append(downcast_unsigned(lengths))
        for field in schema.fields:
            if not field.has_lengths:
                # A view would keep the caller's whole buffer alive until the shard is finished.
                self._numbers.setdefault(field.name, []).append(block[field.name].values.copy())

    def finish(self, schema: Schema) -> tuple[bytes, Footer]:
        """Return the complete file, and its footer, which has `schema`."""
        blocks = np.array(self._table_rows, BLOCK_ROW)
        # A field is a mask only if it is one in every block.
        lengths = {
            key: np.concatenate(parts)
            for key, parts in self._lengths.items()
            if len(parts) == len(blocks)
        }
        numbers = {
            name: downcast_lossless(np.concatenate(parts)) for name, parts in self._numbers.items()
        }
        # Without the copy, a reader takes the numbers from the blocks.
        if sum(values.nbytes for values in numbers.values()) > _MAX_FOOTER_NUMBER_BYTES:
            numbers = {}
        footer = Footer(schema, blocks, lengths, numbers)
        return b"".join([*self._frames, footer.pack()]), footer
