"""Verification of every file of a dataset."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shardstream.errors import DamagedDataError, StorageError
from shardstream.format.manifest import FileEntry
from shardstream.storage.field_files import FieldFiles, open_added_fields
from shardstream.storage.shards import Shards, Snapshot

_BLOCKS_PER_READ = 256


def check_files(snapshot: Snapshot) -> Iterator[tuple[FileEntry, str | None]]:
    """Yield each file of `snapshot`, with its error message or None. A damaged index raises."""
    manifest = snapshot.manifest
    # Loading the index verifies it. Without it, no block can be located.
    index = snapshot.index
    yield manifest.index, None
    checks: dict[FileEntry, Callable[[], object]]
    checks = {entry: partial(snapshot.read_file, entry) for entry in manifest.tokenizers.values()}
    blocks_by_shard = np.split(np.arange(len(index.blocks)), snapshot.first_blocks[1:-1])
    for shard, blocks in zip(manifest.shards, blocks_by_shard, strict=True):
        checks[shard] = partial(_check_blocks, snapshot, blocks)
    for field_files in open_added_fields(snapshot).values():
        for file_index, file in enumerate(field_files.shards):
            checks[file] = partial(_check_field_file, field_files, file_index)
    for entry, check in checks.items():
        try:
            check()
            yield entry, None
        except (DamagedDataError, StorageError) as error:
            yield entry, str(error)


def _check_field_file(field_files: FieldFiles, file_index: int) -> None:
    # Alone, so that a damaged footer is not reported for the field's other files.
    file = field_files.open_file(file_index)
    _check_blocks(file, np.arange(len(file.blocks)))


def _check_blocks(shards: Shards, blocks: np.ndarray) -> None:
    # Reading a block verifies its checksum and decodes it. Reading in chunks bounds the memory.
    for start in range(0, len(blocks), _BLOCKS_PER_READ):
        for _ in shards.read_blocks(blocks[start : start + _BLOCKS_PER_READ]):
            pass
