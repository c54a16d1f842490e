"""The writer of webdataset shards: tar files with a few members per sample."""

import io
import re
import sys
import tarfile
from collections.abc import Iterator
from itertools import chain, count, groupby, pairwise
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from shardstream.inspection.export.columns import (
    Tables,
    is_id_array,
    is_list_of_texts,
    iterate_columns,
    validate_file_name,
)
from shardstream.inspection.export.destination import Destination

SHARD_SAMPLES = 100_000
_SHARD_PLACEHOLDER = re.compile(r"%0\d+d|%d")
_BUFFER_BYTES = 2**20

# Member headers differ only in the name, the size (bytes 124 to 134) and the checksum (bytes 148
# to 155). The checksum is the sum of the header's bytes, with its own field counted as spaces.
_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BASE_CHECKSUM = sum(_HEADER[:124] + _HEADER[135:148] + b" " * 8 + _HEADER[156:])


def write_webdataset(tables: Tables, url: str, destination: Destination) -> None:
    """Write `tables` to `url` in `destination`.

    If `url` has a placeholder such as %06d, a new shard starts after every `SHARD_SAMPLES` samples.
    """
    is_sharded = bool(_SHARD_PLACEHOLDER.search(url))
    samples_per_shard = SHARD_SAMPLES if is_sharded else sys.maxsize
    samples = enumerate(chain.from_iterable(map(_encode_samples, tables)))
    shard_urls = (_format_shard_url(url, shard_index) for shard_index in count())
    for _, shard_samples in groupby(samples, lambda item: item[0] // samples_per_shard):
        with destination.open(next(shard_urls)) as file:
            buffer = bytearray()
            for index, members in shard_samples:
                for extension, data in members:
                    buffer += _encode_member(b"%09d.%b" % (index, extension), data)
                if len(buffer) > _BUFFER_BYTES:
                    file.write(buffer)
                    buffer.clear()
            # Two zero blocks end a tar archive.
            file.write(buffer + bytes(2 * tarfile.BLOCKSIZE))
    if is_sharded:
        # A glob would also match the remaining shards of an earlier, longer export.
        for shard_url in shard_urls:
            if not destination.schedule_deletion(shard_url):
                break


def _format_shard_url(url: str, shard_index: int) -> str:
    # `url % shard_index` would fail on percent-encoded characters.
    return _SHARD_PLACEHOLDER.sub(lambda match: match[0] % shard_index, url)


def _encode_samples(table: pa.Table) -> Iterator[list[tuple[bytes, bytes]]]:
    """Yield the members of each sample of `table`, as pairs of extension and content.

    A float array is stored as `FIELD.npy`. All other fields form a MessagePack map in `mp`.
    """
    arrays_by_extension = {}
    packed_columns = {}
    for name, values in iterate_columns(table):
        if not pa.types.is_list(values.type) or is_list_of_texts(values):
            packed_columns[name] = values.to_pylist()
        elif is_id_array(values):
            packed_columns[name] = _split_rows(values, _flatten_to_numpy(values).tolist())
        else:
            extension = f"{validate_file_name(name)}.npy".encode()
            arrays_by_extension[extension] = _split_rows(values, _flatten_to_numpy(values))
    pack = msgpack.Packer().pack
    for row in range(len(table)):
        members = [(b"mp", pack({name: rows[row] for name, rows in packed_columns.items()}))]
        for extension, arrays in arrays_by_extension.items():
            members.append((extension, _encode_npy(arrays[row])))
        yield members


def _flatten_to_numpy(values: pa.Array) -> np.ndarray:
    """Concatenate the rows of `values` into an array of shape (total length, *item shape)."""
    items = values.flatten()
    item_shape = []
    while pa.types.is_fixed_size_list(items.type):
        item_shape.append(items.type.list_size)
        items = items.flatten()
    flat_array: np.ndarray = items.to_numpy()
    return flat_array.reshape(-1, *item_shape)


def _split_rows(values: pa.Array, items: list[int] | np.ndarray) -> list[Any]:
    """Split the concatenated `items` at the row offsets of `values`."""
    return [items[start:stop] for start, stop in pairwise(values.offsets.to_pylist())]


def _encode_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _encode_member(name: bytes, data: bytes) -> bytes:
    """Return a tar member: its header, `data`, and padding to a whole block."""
    # Patching a constant header is ten times as fast as building one with `tarfile`.
    size = b"%011o" % len(data)
    checksum = b"%06o\0 " % (_BASE_CHECKSUM + sum(name) + sum(size))
    header = (name, _HEADER[len(name) : 124], size, _HEADER[135:148], checksum, _HEADER[156:])
    return b"".join((*header, data, bytes(-len(data) % tarfile.BLOCKSIZE)))
