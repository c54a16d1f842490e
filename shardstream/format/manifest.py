"""The two files that describe a dataset: `manifest.json`, and the index that it lists."""

import dataclasses
import json
import re
from collections.abc import Buffer, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import msgpack
import msgspec
import numpy as np

from shardstream.errors import OptionError, VersionError
from shardstream.format.lengths import LengthSummary
from shardstream.format.schema import MAX_LENGTH, Field, Schema
from shardstream.format.wire import (
    MAX_MEMBER_BYTES,
    compress,
    decompress,
    pack_array,
    unpack_array,
    wrap_parse_errors,
)
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

MANIFEST = "manifest.json"
FORMAT = "shardstream"
VERSION = 3
# Only added fields and lists of texts need version 3. Earlier releases can open all other files.
BASE_VERSION = 2
FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
MAX_SHARD_SAMPLES = 2**25


def check_version(version: int, location: str) -> None:
    """Raise `VersionError` if `version`, of the file at `location`, is newer than `VERSION`."""
    if version > VERSION:
        raise VersionError(
            f"{location} has format version {version}, and this shardstream reads "
            f"up to version {VERSION}. Upgrade shardstream to open it."
        )


def _check_count(name: str, value: object, max_value: int) -> None:
    if type(value) is not int or not 1 <= value <= max_value:
        raise ValueError(f"{name} must be an integer in [1, {max_value:,}], got {value!r:.40}")


class FileEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file that is read whole. `hash` covers all of it."""

    file: str
    bytes: int
    hash: str

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{16}", self.hash):
            raise ValueError(f"{self.hash!r:.40} is not a hash")
        _check_count("bytes", self.bytes, 2**40)


class ShardEntry(FileEntry, frozen=True):
    """A shard. `hash` covers its footer, from `footer_offset` on. Each block has a hash too."""

    footer_offset: int
    blocks: int
    samples: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("footer_offset", self.footer_offset, self.bytes)
        _check_count("the footer's size", self.bytes - self.footer_offset, MAX_MEMBER_BYTES)
        _check_count("samples", self.samples, MAX_SHARD_SAMPLES)
        _check_count("blocks", self.blocks, min(self.samples, self.footer_offset))


class TokenizerEntry(FileEntry, frozen=True):
    """A stored tokenizer. `kind` is its file format, and `name` is for display."""

    kind: str
    name: str


class AddedField(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A field that is stored beside the shards.

    Attributes:
        field: Its name, kind and special ids.
        samples: The number of samples that have a value.
        files: Its files, which cover the blocks of the dataset's first shards, in order.
    """

    field: Field
    samples: int
    files: tuple[ShardEntry, ...]

    def __post_init__(self) -> None:
        if self.field.is_list:
            raise OptionError(
                f"The added field {self.field.name!r} cannot be a list of texts. Add one field "
                "for each text, such as negative_1 and negative_2, or write a new dataset."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {**msgspec.structs.asdict(self), "field": self.field.to_json()}


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. Decoding checks each value against its annotation."""

    generation: int
    schema: Schema
    tokens: Mapping[str, int]  # stored ids, by field
    unknown: Mapping[str, int]  # how many of those are the unknown id
    filtered: Mapping[str, int]  # dropped input records, by reason
    provenance: tuple[Mapping[str, Any], ...]  # one item for each write
    tokenizers: Mapping[str, TokenizerEntry]
    index: FileEntry
    shards: tuple[ShardEntry, ...]
    first_generation: int = 0  # files of earlier generations are foreign; 0 in version 1
    writer: str | None = None  # a random token that distinguishes identical concurrent appends
    added_fields: tuple[AddedField, ...] = ()
    # By field: the files of its dropped or replaced values, which open readers may still need.
    retained_files: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def files(self) -> tuple[FileEntry, ...]:
        # Equal values share a file.
        field_files = dict.fromkeys(file for entry in self.added_fields for file in entry.files)
        return (self.index, *self.tokenizers.values(), *self.shards, *field_files)

    def pack(self) -> bytes:
        """Serialize the manifest as JSON. Commit records refer to the hash of these bytes."""
        # An earlier release would ignore added fields, and its append would lose them.
        version = VERSION if self.added_fields or self.schema.has_lists else BASE_VERSION
        header = {"format": FORMAT, "version": version, "samples": self.samples}
        data = {**header, **vars(self), "schema": self.schema.to_json()}
        data["added_fields"] = [entry.to_json() for entry in self.added_fields] or None
        data["retained_files"] = self.retained_files or None
        data = {key: value for key, value in data.items() if value is not None}
        return json.dumps(data, indent=1, default=msgspec.structs.asdict).encode() + b"\n"

    @classmethod
    def unpack(cls, text: bytes, location: str) -> Self:
        """Decode `text`, the content of the file at `location`.

        Unknown keys are ignored, except in fields and file entries.
        """
        with wrap_parse_errors(location):
            # msgspec's parser rejects NaN and lone surrogates, which provenance may contain.
            data = json.loads(text)
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            # A newer version may have another structure, so it is checked before the rest.
            check_version(data["version"], location)
            data["schema"] = Schema.from_json(data["schema"])
            for entry in data.get("added_fields", ()):
                entry["field"] = Field.from_json(entry["field"])
            manifest = msgspec.convert(data, cls)
            manifest._check_consistency(data["samples"])
            return manifest

    def _check_consistency(self, sample_count: int) -> None:
        if sample_count != self.samples or not self.samples:
            raise ValueError(f"its shards do not add up to {sample_count} samples")
        for entry in self.files:
            # A name with a separator could point outside the directory.
            if not FILE_NAME.fullmatch(entry.file):
                raise ValueError(f"{entry.file!r} is not the name of a file inside the dataset")
        _check_count("generation", self.generation, 2**40)
        for field in self.schema.token_fields:
            if field.name not in self.tokens:
                raise ValueError(f"it lacks the token count of {field.name!r}")
        fields = [*self.schema.fields, *(entry.field for entry in self.added_fields)]
        if len({field.name for field in fields}) < len(fields):
            raise ValueError("two of its fields have the same name")
        for field in fields:
            if field.tokenizer not in (None, *self.tokenizers):
                raise ValueError(f"it lacks the tokenizer of {field.name!r}")
        for added_field in self.added_fields:
            self._check_alignment(added_field)

    def _check_alignment(self, entry: AddedField) -> None:
        file_ends = set(accumulate(file.samples for file in entry.files))
        covered_count = max(file_ends, default=0)
        _check_count(f"samples of {entry.field.name!r}", entry.samples, covered_count)
        shard_ends = set(accumulate(shard.samples for shard in self.shards))
        covered_ends = {end for end in shard_ends if end <= covered_count}
        if covered_count not in shard_ends or not covered_ends <= file_ends:
            raise ValueError(f"the files of {entry.field.name!r} do not end where its shards do")


MAX_BLOCK_SAMPLES = 2**20
# One row of a block table. `offset`, `bytes` and `hash` describe the block's zstd frame, and
# `raw_bytes` is its decompressed size.
BLOCK_ROW = np.dtype(
    [("offset", "i8"), ("bytes", "i8"), ("raw_bytes", "i8"), ("samples", "i8"), ("hash", "u8")]
)
_COLUMNS = BLOCK_ROW.names or ()
_MAX_BY_COLUMN = {
    "bytes": MAX_MEMBER_BYTES,
    "raw_bytes": MAX_MEMBER_BYTES,
    "samples": MAX_BLOCK_SAMPLES,
}


def pack_table(blocks: Array) -> dict[str, Any]:
    """Return the block table `blocks` as a msgpack map, with one array for each column."""
    return {name: pack_array(downcast_unsigned(blocks[name])) for name in _COLUMNS}


def unpack_table(packed: Mapping[str, Any]) -> Array:
    """Return the block table in `packed`. Raise `ValueError` if a value is out of range."""
    blocks = np.empty(len(unpack_array(packed["hash"])), BLOCK_ROW)
    for name in _COLUMNS:
        blocks[name] = unpack_array(packed[name])
    for name, max_value in _MAX_BY_COLUMN.items():
        if not 1 <= blocks[name].min() <= blocks[name].max() <= max_value:
            raise ValueError(f"a block's {name} is outside [1, {max_value:,}]")
    return blocks


class _PackedIndex(msgspec.Struct):
    """The keys of an index. Decoding does not copy a `memoryview`."""

    schema: dict[str, Any]
    blocks: bytes
    histograms: dict[str, memoryview]
    lengths: dict[str, tuple[int, int, tuple[str, bytes]]] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Index:
    """The block table of all shards, and the histograms of the stored length functions."""

    schema: Schema
    blocks: Array
    histograms: Mapping[str, Buffer]  # by function name; packed, since a reader needs only one
    # By token field. An index that an earlier release wrote or appended to has none.
    lengths: Mapping[str, LengthSummary] = dataclasses.field(default_factory=dict)

    def pack(self) -> bytes:
        """Serialize the index as a msgpack map."""
        packed: dict[str, Any] = {
            "schema": self.schema.to_json(),
            "blocks": compress(msgpack.packb(pack_table(self.blocks))),
            "histograms": {name: memoryview(frame) for name, frame in self.histograms.items()},
        }
        if self.lengths:
            packed["lengths"] = {
                name: [min_length, max_length, pack_array(totals)]
                for name, (min_length, max_length, totals) in self.lengths.items()
            }
        return bytes(msgpack.packb(packed))

    @classmethod
    def unpack(cls, data: Buffer, block_count: int) -> Self:
        """Deserialize `data`. `block_count`, from the manifest, limits the decompressed size."""
        packed = msgspec.msgpack.decode(data, type=_PackedIndex)
        table = decompress(packed.blocks, BLOCK_ROW.itemsize * block_count + 2**16)
        blocks = unpack_table(msgpack.unpackb(table))
        # Unlike a memoryview, an array can be pickled.
        frames = {name: np.frombuffer(frame, np.uint8) for name, frame in packed.histograms.items()}
        lengths = {}
        for name, (min_length, max_length, packed_totals) in packed.lengths.items():
            totals = unpack_array(list(packed_totals))
            is_valid = (
                0 <= min_length <= max_length <= MAX_LENGTH
                and totals.dtype.kind == "u"
                and len(totals) == len(blocks)
                and (min_length * blocks["samples"] <= totals).all()
                and (totals <= max_length * blocks["samples"]).all()
            )
            if not is_valid:
                raise ValueError(f"its lengths of {name!r} are inconsistent")
            lengths[name] = LengthSummary(min_length, max_length, totals)
        return cls(Schema.from_json(packed.schema), blocks, frames, lengths)

    def matches(self, manifest: Manifest) -> bool:
        """Return whether the schema is that of `manifest`, and the blocks tile its shards."""
        shards = manifest.shards
        block_counts = [shard.blocks for shard in shards]
        if self.schema != manifest.schema or len(self.blocks) != sum(block_counts):
            return False
        first_blocks = compute_offsets(block_counts)
        # Byte offsets in the concatenation of all shards' blocks.
        block_offsets = compute_offsets(self.blocks["bytes"])
        shard_offsets = block_offsets[first_blocks]
        expected_offsets = block_offsets[:-1] - np.repeat(shard_offsets[:-1], block_counts)
        sample_counts = np.add.reduceat(self.blocks["samples"], first_blocks[:-1])
        return (
            np.array_equal(self.blocks["offset"], expected_offsets)
            and np.diff(shard_offsets).tolist() == [shard.footer_offset for shard in shards]
            and sample_counts.tolist() == [shard.samples for shard in shards]
        )
