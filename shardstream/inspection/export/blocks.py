"""A stage that decodes blocks in a standard webdataset pipeline."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgpack

from shardstream.batch.samples import iter_block_samples
from shardstream.format.block import decode_block
from shardstream.format.schema import Schema
from shardstream.format.wire import wrap_parse_errors
from shardstream.sources.concat import ConcatSource
from shardstream.storage.directory import Location

Samples = Iterable[Mapping[str, Any]]


def unpack_blocks(
    source: Location, storage_options: Mapping[str, Any] | None = None
) -> Callable[[Samples], Iterator[dict[str, Any]]]:
    """Return a stage for `WebDataset.compose`, which turns each block into its samples.

    Added fields are not in the shards, so the samples lack them.

    Args:
        source: The dataset, or any one of its shards. The schema is read from it.
        storage_options: Options for the fsspec file system of `source`.
    """
    schema = ConcatSource.open(source, storage_options).members[0].stored.schema
    # Unlike a closure, a partial can be pickled for DataLoader workers.
    return partial(_unpack_records, schema)


def _unpack_records(schema: Schema, records: Samples) -> Iterator[dict[str, Any]]:
    for record in records:
        key = record["__key__"]
        with wrap_parse_errors(f"Block {key} of {record.get('__url__')}"):
            payload = record["mp"]
            # An earlier `decode()` stage has already unpacked the MessagePack bytes.
            if isinstance(payload, bytes):
                payload = msgpack.unpackb(payload)
            block = decode_block(payload, schema)
        for row, sample in enumerate(iter_block_samples(schema, block, dict)):
            yield dict(sample, __key__=f"{key}-{row}")
