"""How a view reads the fields that were added to its dataset."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import numpy as np

from shardstream.errors import InputError
from shardstream.format.block import Block
from shardstream.format.field_file import make_empty_rows
from shardstream.ragged import Array
from shardstream.storage.field_files import FieldFiles
from shardstream.storage.shards import Shards


def check_values(files: FieldFiles, start: int, is_selected: Array) -> None:
    """Raise unless the samples that `is_selected` marks, from index `start` on, have a value."""
    is_missing = is_selected & ~files.get_value_mask(start, start + len(is_selected))
    if not is_missing.any():
        return
    name = files.field.name
    raise InputError(
        f"Sample {start + int(is_missing.argmax()):,} of {files.directory.name} has no value in "
        f"the added field {name!r}: it was appended later, or left out when the field was "
        "computed.",
        remedy="Fill the field with compute_fields, or pass the missing values to add_fields. Or "
        f'select other samples, or omit the field with Source(url, fields={{"{name}": None}}).',
    )


def read_added_blocks(files: FieldFiles, dataset: Shards, block_indices: Array) -> Iterator[Block]:
    """Yield the blocks `block_indices` of `files`, with placeholders for those past their end."""
    is_covered = block_indices < files.first_blocks[-1]
    blocks = files.read_blocks(block_indices[is_covered])
    for block_index, has_chunk in zip(block_indices.tolist(), is_covered.tolist(), strict=True):
        if has_chunk:
            yield next(blocks)
        else:
            sample_count = int(dataset.blocks["samples"][block_index])
            yield {files.field.name: make_empty_rows(files.field, sample_count)}


class LengthReader:
    """Reads the lengths of `files` shard by shard. It calls `check` before the first request."""

    def __init__(self, files: FieldFiles, check: Callable[[], None]) -> None:
        self._files = files
        self._check = check
        self._shards: Iterator[dict[str, Array]] | None = None
        self._shard_index = -1
        self._lengths: dict[str, Array] = {}

    def read_shard(self, shard_index: int) -> Mapping[str, Array]:
        """Return the lengths of a shard's samples. Calls in write order read each footer once."""
        if self._shards is None or shard_index < self._shard_index:
            self._check()
            self._shards = self._files.iter_shard_lengths()
            self._shard_index = -1
        if shard_index > self._shard_index:
            skip_count = shard_index - self._shard_index - 1
            self._lengths = next(islice(self._shards, skip_count, None))
            self._shard_index = shard_index
        return self._lengths


class AddedLengths(Mapping[str, Array]):
    """The lengths in a view's footer, which reads those of an added field only when they are used.

    Args:
        lengths: The lengths of the fields in the shard.
        added_keys: For each other key, its reader and its stored key.
        shard_index: The index of the shard.
        rows: The view's samples in the shard.
    """

    def __init__(
        self,
        lengths: Mapping[str, Array],
        added_keys: Mapping[str, tuple[LengthReader, str]],
        shard_index: int,
        rows: slice | Array,
    ) -> None:
        self._lengths = lengths
        self._added_keys = added_keys
        self._shard_index = shard_index
        self._rows = rows

    def __getitem__(self, key: str) -> Array:
        if key not in self._added_keys:
            return self._lengths[key]
        reader, stored_key = self._added_keys[key]
        return np.asarray(reader.read_shard(self._shard_index)[stored_key][self._rows])

    def __iter__(self) -> Iterator[str]:
        yield from self._lengths
        # Only a mask has the key for its first 1.
        yield from (key for key in self._added_keys if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
