"""`ShardList`: shards that are opened without a manifest, from their footers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardstream.errors import DamagedDataError, DatasetNotFoundError, OptionError, StorageError
from shardstream.format.manifest import ShardEntry
from shardstream.format.schema import Schema
from shardstream.format.shard import TRAILER_BYTES, Footer, parse_footer_size
from shardstream.format.wire import compute_hex_hash, make_corruption_error, wrap_parse_errors
from shardstream.ragged import Array
from shardstream.storage.cache import Cache
from shardstream.storage.directory import Directory
from shardstream.storage.shards import Shards
from shardstream.storage.threads import map_in_threads


class ShardList(Shards):
    """The shards `files` of `directory`, in that order. They must have the same schema."""

    def __init__(self, directory: Directory, files: Sequence[str], cache: Cache | None) -> None:
        super().__init__(directory, cache)
        metadata = map_in_threads(partial(_read_metadata, directory), files, directory.is_local)
        entries, block_tables, schemas = zip(*metadata, strict=True)
        self.shards = entries
        self.files = entries
        self.tokenizers = {}
        self.blocks = np.concatenate(block_tables)
        self._probe_file = files[0]
        self.schema = _merge_schemas(schemas, [directory.describe(file) for file in files])


def _read_metadata(directory: Directory, file: str) -> tuple[ShardEntry, Array, Schema]:
    """Return a shard's manifest entry, block table and schema."""
    location = directory.describe(file)
    file_bytes = directory.get_size(file)
    if file_bytes is None:
        raise DatasetNotFoundError(f"There is no shard at {location}. Check the path.")

    # The footer's size is in the trailer, so reading it takes two requests.
    trailer = b""
    if file_bytes:
        trailer = _read_tail(directory, file, file_bytes, min(TRAILER_BYTES, file_bytes))
    footer_bytes = parse_footer_size(trailer)
    if footer_bytes is None or footer_bytes >= file_bytes:
        raise DamagedDataError(
            f"{location} does not end with a shardstream footer. If it is truncated, restore it "
            "from a copy. If it has a member for each sample, use Stream.from_webdataset."
        )

    data = _read_tail(directory, file, file_bytes, footer_bytes)
    with wrap_parse_errors(location):
        footer = Footer.unpack(data, location)
        entry = ShardEntry(
            file=file,
            bytes=file_bytes,
            hash=compute_hex_hash(data),
            footer_offset=file_bytes - footer_bytes,
            blocks=len(footer.blocks),
            samples=int(footer.blocks["samples"].sum()),
        )
    if footer.blocks["bytes"].sum() != entry.footer_offset:
        raise make_corruption_error(location, "its block sizes do not sum to the footer offset")
    return entry, footer.blocks, footer.schema


def _read_tail(directory: Directory, file: str, file_bytes: int, tail_bytes: int) -> bytes:
    def check_size(data: bytes | None) -> bytes:
        if data is None or len(data) < tail_bytes:
            problem = f"it ends before byte {file_bytes:,}"
            raise make_corruption_error(directory.describe(file), problem)
        if len(data) > tail_bytes:
            raise StorageError(
                f"The server of {directory.name} ignores range requests, which shards without a "
                "manifest require. Pass the dataset's directory, or download the shards."
            )
        return data

    return directory.read_checked(file, file_bytes - tail_bytes, file_bytes, check_size)


def _merge_schemas(schemas: Sequence[Schema], shard_names: Sequence[str]) -> Schema:
    """Return the schema that holds for all shards.

    A writer infers `eos_id` and `is_joined` from the samples so far, so those two can differ
    between the footers of one dataset. Any other difference raises `OptionError`.
    """
    first_schema = schemas[0]
    expected = _clear_inferred_values(first_schema)
    for shard_name, schema in zip(shard_names, schemas, strict=True):
        if _clear_inferred_values(schema) != expected:
            raise OptionError(
                f"{shard_name} holds {schema.to_json()}, but {shard_names[0]} holds "
                f"{first_schema.to_json()}. The shards of one directory must have one schema."
            )

    fields = []
    for index, field in enumerate(first_schema.fields):
        if any(schema.fields[index].eos_id != field.eos_id for schema in schemas):
            field = replace(field, eos_id=None)
        fields.append(field)
    is_joined = first_schema.is_joined
    if any(schema.is_joined is False for schema in schemas):
        is_joined = False
    return replace(first_schema, fields=tuple(fields), is_joined=is_joined)


def _clear_inferred_values(schema: Schema) -> Schema:
    fields = tuple(replace(field, eos_id=None) for field in schema.fields)
    return replace(schema, fields=fields, is_joined=None)
