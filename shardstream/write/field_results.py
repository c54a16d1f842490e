"""The files in which `compute_fields` saves its results until it commits them.

A file holds one field's values for some samples, sorted by index: a header, and then frames of
about a megabyte. So any number of files can be merged with one frame of each in memory.
"""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgpack
import numpy as np

from shardstream.errors import DamagedDataError
from shardstream.format.block import Column
from shardstream.format.field_file import pack_column, unpack_column
from shardstream.format.manifest import ShardEntry
from shardstream.format.schema import Field
from shardstream.format.wire import (
    MAX_MEMBER_BYTES,
    compress,
    compute_hex_hash,
    decompress,
    pack_array,
    unpack_array,
    wrap_parse_errors,
)
from shardstream.ragged import Array, compute_offsets, downcast_unsigned, split_by_total
from shardstream.storage.directory import Directory
from shardstream.storage.shards import Span, fetch_spans
from shardstream.storage.threads import map_in_threads

_FRAME_BYTES = 2**20
_FILE_NAME = re.compile(
    r"computed-(?P<name_hash>[0-9a-f]{16})-(?P<shard_count>\d+)-(?P<shards_hash>[0-9a-f]{16})"
    r"-(?P<header_bytes>\d+)-(?P<file_bytes>\d+)-(?P<header_hash>[0-9a-f]{16})\.bin"
)


class ResultFile(NamedTuple):
    """A file of results.

    Attributes:
        field: The field that the values have.
        first_index: The lowest index of its samples.
        header: The span of the header, which has the indices.
        frames: The span of each frame.
    """

    field: Field
    first_index: int
    header: Span
    frames: list[Span]


def save_results(
    directory: Directory, shards: Sequence[ShardEntry], field: Field, indices: Array, column: Column
) -> None:
    """Store `column`, the values of the samples `indices` of the dataset that has `shards`."""
    order = np.argsort(indices, kind="stable")
    indices = indices[order]
    row_bytes = 8 + np.diff(column.bounds)[order] * column.values[:1].nbytes
    bounds = split_by_total(row_bytes, _FRAME_BYTES)
    frames = [
        compress(pack_column(field, column.take(order[start:stop])))
        for start, stop in pairwise(bounds.tolist())
    ]
    metadata = {
        "field": field.to_json(),
        "index_steps": pack_array(downcast_unsigned(np.diff(indices, prepend=0))),
        "bounds": bounds.tolist(),
        "frames": [(len(frame), compute_hex_hash(frame)) for frame in frames],
    }
    header = compress(msgpack.packb(metadata))
    data = b"".join([header, *frames])
    # The name shows whether the file is complete and belongs to the dataset, without a request.
    file = (
        f"computed-{_hash_name(field.name)}-{len(shards)}-{_hash_shards(shards)}"
        f"-{len(header)}-{len(data)}-{compute_hex_hash(header)}.bin"
    )
    if not directory.create(file, data) and directory.get_size(file) != len(data):
        # On a mount without hard links, a killed process may have left a part of the same file.
        directory.delete(file)
        directory.create(file, data)


def list_result_files(files: Iterable[str], name: str) -> list[str]:
    """Return those of `files` that hold results for the field `name`."""
    prefix = f"computed-{_hash_name(name)}-"
    return [file for file in files if file.startswith(prefix) and _FILE_NAME.fullmatch(file)]


def is_stale_result(file: str, shards: Sequence[ShardEntry]) -> bool:
    """Return whether `file` holds results for other samples than those of `shards`."""
    match = _FILE_NAME.fullmatch(file)
    if not match:
        return False
    return match["shards_hash"] != _hash_shards(shards[: int(match["shard_count"])])


def delete_results(directory: Directory, names: Iterable[str]) -> None:
    """Delete the results for the fields `names`."""
    files = directory.list_file_sizes()
    result_files = [file for name in names for file in list_result_files(files, name)]
    map_in_threads(directory.delete, result_files, directory.is_local)


def read_results(
    directory: Directory, shards: Sequence[ShardEntry]
) -> tuple[dict[str, list[ResultFile]], dict[str, Array]]:
    """Return the complete result files for `shards`, and the mask of their samples, by field."""
    headers = []
    for file, file_bytes in sorted(directory.list_file_sizes().items()):
        match = _FILE_NAME.fullmatch(file)
        if match and int(match["file_bytes"]) == file_bytes and not is_stale_result(file, shards):
            headers.append(Span(file, 0, int(match["header_bytes"]), int(match["header_hash"], 16)))

    files_by_name: dict[str, list[ResultFile]] = {}
    masks: dict[str, Array] = {}

    def read_header(header: Span) -> None:
        result_file, indices, _ = _read_header(directory, header)
        name = result_file.field.name
        files_by_name.setdefault(name, []).append(result_file)
        if name not in masks:
            masks.setdefault(name, np.zeros(sum(shard.samples for shard in shards), bool))
        masks[name][indices] = True

    map_in_threads(read_header, headers, directory.is_local)
    for files in files_by_name.values():
        files.sort(key=lambda file: (file.first_index, file.header))
    return files_by_name, masks


def merge_results(
    directory: Directory, files: Sequence[ResultFile]
) -> Iterator[tuple[Array, Column]]:
    """Yield the indices and the values of `files` in write order, and each sample only once."""
    # A file is opened when the merge reaches its first index. Until then, its frame is None.
    frames = [_iter_frames(directory, file) for file in files]
    heap: list[tuple[int, int, tuple[Array, Column] | None]]
    heap = [(file.first_index, file_index, None) for file_index, file in enumerate(files)]
    heapq.heapify(heap)
    while heap:
        # Every sample before `stop` is in one of the frames that this round takes.
        stop = np.iinfo(np.int64).max
        taken = []
        while heap and heap[0][0] < stop:
            _, file_index, frame = heapq.heappop(heap)
            indices, column = frame or next(frames[file_index])
            stop = min(stop, int(indices[-1]) + 1)
            taken.append((file_index, indices, column))

        index_parts = []
        columns = []
        for file_index, indices, column in taken:
            count = int(indices.searchsorted(stop))
            index_parts.append(indices[:count])
            columns.append(column.slice(0, count))
            rest: tuple[Array, Column] | None = (indices[count:], column.slice(count, len(indices)))
            if count == len(indices):
                rest = next(frames[file_index], None)
            if rest:
                heapq.heappush(heap, (int(rest[0][0]), file_index, rest))
        merged_indices, rows = np.unique(np.concatenate(index_parts), return_index=True)
        yield merged_indices, Column.join(columns).take(rows)


def _iter_frames(directory: Directory, file: ResultFile) -> Iterator[tuple[Array, Column]]:
    _, indices, bounds = _read_header(directory, file.header)
    for span, (start, stop) in zip(file.frames, pairwise(bounds), strict=True):
        with wrap_parse_errors(directory.describe(span.file)):
            column = unpack_column(file.field, _read_frame(directory, span), stop - start)
        yield indices[start:stop], column


def _read_header(directory: Directory, header: Span) -> tuple[ResultFile, Array, list[int]]:
    """Return a file's description, its samples' indices, and the first row of each frame."""
    with wrap_parse_errors(directory.describe(header.file)):
        metadata = msgpack.unpackb(_read_frame(directory, header))
        indices = unpack_array(metadata["index_steps"]).cumsum(dtype=np.int64)
        offsets = header.stop + compute_offsets([size for size, _ in metadata["frames"]])
        ranges = pairwise(offsets.tolist())
        frames = [
            Span(header.file, start, stop, int(frame_hash, 16))
            for (start, stop), (_, frame_hash) in zip(ranges, metadata["frames"], strict=True)
        ]
        file = ResultFile(Field.from_json(metadata["field"]), int(indices[0]), header, frames)
        return file, indices, metadata["bounds"]


def _read_frame(directory: Directory, span: Span) -> bytes:
    try:
        [frame] = fetch_spans(directory, [span]).values()
    except DamagedDataError as error:
        raise DamagedDataError(
            f"{directory.describe(span.file)}, which holds results of compute_fields, is missing "
            "or damaged.",
            remedy="Delete it if it exists, and call compute_fields again.",
        ) from error
    return decompress(frame, MAX_MEMBER_BYTES)


def _hash_name(name: str) -> str:
    return compute_hex_hash(name.encode(errors="surrogatepass"))


def _hash_shards(shards: Sequence[ShardEntry]) -> str:
    return compute_hex_hash("".join(shard.hash for shard in shards).encode())
