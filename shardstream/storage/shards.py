"""Reading the shards of one directory: in merged ranges, through a cache, with hashes verified."""

from collections import defaultdict
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from shardstream.errors import DamagedDataError, StorageError
from shardstream.format.block import Block, unpack_block
from shardstream.format.lengths import (
    Histograms,
    LengthFunction,
    LengthSummary,
    get_stored_length_functions,
)
from shardstream.format.manifest import (
    MANIFEST,
    AddedField,
    FileEntry,
    Index,
    ShardEntry,
    TokenizerEntry,
)
from shardstream.format.pages import release_pages
from shardstream.format.shard import Footer, read_member_payload
from shardstream.format.wire import compute_hash, make_corruption_error, wrap_parse_errors
from shardstream.ragged import Array, compute_offsets, split_by_total
from shardstream.storage.block_source import BlockSource
from shardstream.storage.cache import Cache
from shardstream.storage.directory import Directory
from shardstream.storage.manifest_chain import ManifestRef, require_latest_manifest
from shardstream.storage.spool import spool_array
from shardstream.storage.threads import CONCURRENT_REQUESTS, map_in_threads

# Larger runs are split, so that they download in parallel and a retry repeats little.
_MAX_MERGED_BYTES = 2**22
_READ_AHEAD_BYTES = 2**22
# How much `read_blocks` holds in compressed form at a time.
_LOCAL_GROUP_BLOCKS = 8
_REMOTE_GROUP_BYTES = 2**26
# Downloads of whole shards share this many lock files.
_SHARD_LOCK_COUNT = 64
_SHARD_LOCK_TIMEOUT_SECONDS = 600


class Span(NamedTuple):
    """A byte range of a file, and the hash that its content must have."""

    file: str
    start: int
    stop: int
    hash: int

    @classmethod
    def from_entry(cls, entry: FileEntry) -> Span:
        """Return what the hash of `entry` covers: a shard's footer, or all of another file."""
        start = entry.footer_offset if isinstance(entry, ShardEntry) else 0
        return cls(entry.file, start, entry.bytes, int(entry.hash, 16))


def iter_footer_spans(shards: Sequence[ShardEntry]) -> Iterator[list[Span]]:
    """Yield the footer spans of `shards`, in groups that can be fetched concurrently."""
    for start in range(0, len(shards), CONCURRENT_REQUESTS):
        yield [Span.from_entry(shard) for shard in shards[start : start + CONCURRENT_REQUESTS]]


def read_cached(cache: Cache | None, spans: Iterable[Span]) -> dict[Span, bytes]:
    """Return the content of those `spans` that are in `cache`."""
    contents = {}
    if cache:
        for span in spans:
            data = cache.get(span.hash, span.stop - span.start)
            if data is not None:
                contents[span] = data
    return contents


def merge_spans(spans: Iterable[Span]) -> list[list[Span]]:
    """Group `spans` into runs of adjacent spans, each of which takes one request."""
    runs: list[list[Span]] = []
    for span in sorted(spans):
        if runs and _can_extend(runs[-1], span):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _can_extend(run: list[Span], span: Span) -> bool:
    is_adjacent = run[-1].file == span.file and run[-1].stop == span.start
    return is_adjacent and span.stop - run[0].start <= _MAX_MERGED_BYTES


def fetch_spans(directory: Directory, spans: Iterable[Span]) -> dict[Span, bytes]:
    """Return the verified content of `spans`, from concurrent range requests to `directory`."""
    runs = map_in_threads(partial(_fetch_run, directory), merge_spans(spans), directory.is_local)
    return {span: data for run in runs for span, data in run.items()}


def fetch_file(directory: Directory, spans: Sequence[Span]) -> dict[Span, bytes]:
    """Like `fetch_spans`, but with no range request. `spans` are of one file, in order."""

    def verify(data: bytes | None) -> dict[Span, bytes]:
        return _split_and_verify(directory, spans, data and data[spans[0].start :])

    return directory.read_checked(spans[0].file, None, spans[-1].stop, verify)


def _fetch_run(directory: Directory, run: list[Span]) -> dict[Span, bytes]:
    verify = partial(_split_and_verify, directory, run)
    return directory.read_checked(run[0].file, run[0].start, run[-1].stop, verify)


def _split_and_verify(
    directory: Directory, run: Sequence[Span], data: bytes | None
) -> dict[Span, bytes]:
    location = directory.describe(run[0].file)
    offset = run[0].start
    if data is None:
        raise DamagedDataError(
            f"{location} is missing. Restore it from a copy, or open the dataset again if it was "
            "overwritten."
        )
    if len(data) < run[-1].stop - offset:
        raise make_corruption_error(location, f"it ends before byte {run[-1].stop:,}")
    contents = {span: data[span.start - offset : span.stop - offset] for span in run}
    for span, content in contents.items():
        if compute_hash(content) != span.hash:
            problem = f"bytes {span.start:,} to {span.stop:,} do not match their hash"
            raise make_corruption_error(location, problem)
    return contents


class Shards(BlockSource):
    """The stored blocks of `directory`, which are read through `cache` if there is one.

    A subclass sets the attributes below, and `schema` and `blocks`.

    Attributes:
        shards: The entries of the shards, in write order.
        files: The entries of all files, including the shards.
        tokenizers: The entries of the stored tokenizers, by key.
        added_fields: The entries of the fields that are stored beside the shards.
    """

    shards: Sequence[ShardEntry]
    files: Sequence[FileEntry]
    tokenizers: Mapping[str, TokenizerEntry]
    added_fields: Sequence[AddedField] = ()
    # A file that exists and is preferably small, with which range support is tested.
    _probe_file: str

    def __init__(self, directory: Directory, cache: Cache | None) -> None:
        self.directory = directory
        self._cache = cache
        self._reads_ahead = False

    def enable_read_ahead(self) -> None:
        """Fetch each block with its neighbours into the cache, which must fit the whole dataset."""
        self._reads_ahead = True

    @cached_property
    def first_blocks(self) -> Array:
        """The index of each shard's first block, and then the block count."""
        return compute_offsets([shard.blocks for shard in self.shards])

    @cached_property
    def first_samples(self) -> Array:
        """The index of each block's first sample, and then the sample count."""
        return compute_offsets(self.blocks["samples"])

    @property
    def sample_count(self) -> int:
        return int(self.first_samples[-1])

    def get_length_summary(self, name: str) -> LengthSummary | None:
        """Return the summary of the lengths of the field `name`, if an index has one."""
        return None

    def read_file(self, entry: FileEntry) -> bytes:
        """Return the verified content of `entry`, which is an index or a tokenizer."""
        span = Span.from_entry(entry)
        contents = read_cached(self._cache, [span])
        if not contents:
            # A range saves S3 a request for the size, but a web server may ignore it.
            fetch = fetch_file if self.directory.is_http else fetch_spans
            contents = self._add_to_cache(fetch(self.directory, [span]))
        return contents[span]

    def read_blocks(self, block_indices: Array) -> Iterator[Block]:
        if self.directory.is_local:
            # A disk needs no concurrent requests, and a few frames at a time stay in the CPU cache.
            bounds = [*range(0, len(block_indices), _LOCAL_GROUP_BLOCKS), len(block_indices)]
        else:
            frame_sizes = self.blocks["bytes"][block_indices]
            bounds = split_by_total(frame_sizes, _REMOTE_GROUP_BYTES).tolist()
        for start, stop in pairwise(bounds):
            yield from self._read_blocks(block_indices[start:stop])

    def _read_blocks(self, block_indices: Array) -> Iterator[Block]:
        spans, footer_spans = self._get_spans(block_indices)
        frames = {}
        if self._reads_ahead:
            frames = self._read_with_neighbours(block_indices, spans, footer_spans)
        frames |= self._read_spans([span for span in spans + footer_spans if span not in frames])
        table_rows = self.blocks[block_indices].tolist()
        for span, (_, _, raw_bytes, sample_count, _) in zip(spans, table_rows, strict=True):
            with wrap_parse_errors(self.directory.describe(span.file)):
                block = self._decode_block(frames.pop(span), raw_bytes, sample_count)
            yield block

    def _decode_block(self, frame: bytes, raw_bytes: int, sample_count: int) -> Block:
        return unpack_block(read_member_payload(frame, raw_bytes), self.schema, sample_count)

    def _read_with_neighbours(
        self, block_indices: Array, spans: list[Span], footer_spans: list[Span]
    ) -> dict[Span, bytes]:
        """Return the blocks' frames. A cache miss fetches the whole aligned range around it."""
        frames = read_cached(self._cache, spans + footer_spans)
        requested_spans = {*spans, *footer_spans}
        missing_ranges = defaultdict(set)
        for shard_index, span in zip(self._get_shard_indices(block_indices), spans, strict=True):
            if span not in frames:
                missing_ranges[shard_index].add(span.start // _READ_AHEAD_BYTES)
        runs = []
        for shard_index, range_indices in missing_ranges.items():
            first_block, stop_block = self.first_blocks[shard_index : shard_index + 2]
            # A block belongs to the range in which it starts.
            block_ranges = self.blocks["offset"][first_block:stop_block] // _READ_AHEAD_BYTES
            for range_index in range_indices:
                run_blocks = first_block + np.flatnonzero(block_ranges == range_index)
                runs.append(list(chain(*self._get_spans(run_blocks))))

        def fetch_range(run: list[Span]) -> dict[Span, bytes]:
            # Neighbours are dropped here, so that memory holds only the ranges in flight.
            contents = self._add_to_cache(_fetch_run(self.directory, run))
            return {span: data for span, data in contents.items() if span in requested_spans}

        for contents in map_in_threads(fetch_range, runs, self.directory.is_local):
            frames |= contents
        return frames

    def get_request_sizes(self, block_indices: Array) -> list[int]:
        spans, footer_spans = self._get_spans(block_indices)
        return [run[-1].stop - run[0].start for run in merge_spans(spans + footer_spans)]

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        for spans in iter_footer_spans(self.shards):
            contents = self._read_spans(spans)
            for span in spans:
                location = self.directory.describe(span.file)
                with wrap_parse_errors(location):
                    footer = Footer.unpack(contents.pop(span), location)
                yield location, footer

    def _get_shard_indices(self, block_indices: Array) -> list[int]:
        indices: list[int] = (self.first_blocks.searchsorted(block_indices, "right") - 1).tolist()
        return indices

    def _get_spans(self, block_indices: Array) -> tuple[list[Span], list[Span]]:
        """Return the spans of the blocks, and of the footers that directly follow any of them."""
        shard_indices = self._get_shard_indices(block_indices)
        table_rows = self.blocks[block_indices].tolist()
        spans = []
        footer_spans = []
        for shard_index, row in zip(shard_indices, table_rows, strict=True):
            shard = self.shards[shard_index]
            offset, frame_bytes, _, _, block_hash = row
            spans.append(Span(shard.file, offset, offset + frame_bytes, block_hash))
            # A footer is verified with the last block, so that an epoch detects any corrupt byte.
            if offset + frame_bytes == shard.footer_offset:
                footer_spans.append(Span.from_entry(shard))
        return spans, footer_spans

    def _read_spans(self, spans: Sequence[Span]) -> dict[Span, bytes]:
        contents = read_cached(self._cache, spans)
        missing_spans = [span for span in spans if span not in contents]
        # `_supports_ranges` costs a request, which a fully cached read must not make.
        if not missing_spans or self._supports_ranges:
            return contents | self._add_to_cache(fetch_spans(self.directory, missing_spans))
        for shard_index, shard in enumerate(self.shards):
            shard_spans = [span for span in missing_spans if span.file == shard.file]
            if shard_spans:
                contents |= self._read_without_ranges(shard_index, shard_spans)
        return contents

    def _add_to_cache(self, contents: dict[Span, bytes]) -> dict[Span, bytes]:
        if self._cache and contents:
            self._cache.put((span.hash, data) for span, data in contents.items())
        return contents

    @cached_property
    def _supports_ranges(self) -> bool:
        if not self.directory.is_http:
            return True
        # A server that ignores Range answers a request for one byte with the whole file.
        data = self.directory.read_checked(self._probe_file, 0, 1, lambda data: data)
        return len(data or b"") <= 1

    def _read_without_ranges(self, shard_index: int, spans: list[Span]) -> dict[Span, bytes]:
        """Download the shard `shard_index` into the cache, and return the content of `spans`."""
        dataset_bytes = sum(entry.bytes for entry in self.files)
        if not self._cache or self._cache.get_capacity_bytes() < dataset_bytes:
            raise StorageError(
                f"The server of {self.directory.name} ignores range requests. Read through a cache "
                f"that holds the whole dataset: cache=Cache(directory, max_bytes={dataset_bytes}) "
                "or more."
            )
        # The lock only avoids duplicate downloads, so the read proceeds if it times out.
        lock_name = f"shard-{shard_index % _SHARD_LOCK_COUNT}"
        with self._cache.lock(lock_name, _SHARD_LOCK_TIMEOUT_SECONDS):
            # Another process may have downloaded the shard while this one waited.
            contents = read_cached(self._cache, spans)
            if len(contents) < len(spans):
                contents = fetch_file(self.directory, self._list_file_spans(shard_index, spans))
                self._add_to_cache(contents)
        return {span: contents[span] for span in spans}

    def _list_file_spans(self, shard_index: int, requested_spans: list[Span]) -> list[Span]:
        """Return the spans to cache from a download of the whole shard, with `requested_spans`."""
        first_block, stop_block = self.first_blocks[shard_index : shard_index + 2]
        block_spans, footer_spans = self._get_spans(np.arange(first_block, stop_block))
        return block_spans + footer_spans


class Snapshot(Shards):
    """A dataset at one committed manifest. Later appends are not visible.

    Args:
        directory: The dataset's directory.
        cache: The cache to read through, if any.
        manifest_ref: The manifest to open. By default, the latest.
    """

    _probe_file = MANIFEST

    def __init__(
        self,
        directory: Directory,
        cache: Cache | None = None,
        manifest_ref: ManifestRef | None = None,
    ) -> None:
        super().__init__(directory, cache)
        current_ref = manifest_ref or require_latest_manifest(directory)
        while True:
            self.manifest = current_ref.parse_manifest(directory)
            try:
                self.index = self._read_index()
                break
            except DamagedDataError:
                if manifest_ref:
                    raise
                # A write may have committed, and deleted the index, since the manifest was read.
                latest_ref = require_latest_manifest(directory)
                if latest_ref.hash == current_ref.hash:
                    raise
                current_ref = latest_ref
        self.schema = self.manifest.schema
        self.shards = self.manifest.shards
        self.files = self.manifest.files
        self.tokenizers = self.manifest.tokenizers
        self.added_fields = self.manifest.added_fields
        self.blocks = self.index.blocks

    def _read_index(self) -> Index:
        entry = self.manifest.index
        block_count = sum(shard.blocks for shard in self.manifest.shards)
        with wrap_parse_errors(self.directory.describe(entry.file)):
            data = spool_array(np.frombuffer(self.read_file(entry), np.uint8))
            index = Index.unpack(data.data, block_count)
        if not index.matches(self.manifest):
            location = self.directory.describe(MANIFEST)
            raise make_corruption_error(location, f"it does not match {entry.file}")
        return index

    def get_length_summary(self, name: str) -> LengthSummary | None:
        return self.index.lengths.get(name)

    def get_stored_histograms(self, length_function: LengthFunction) -> Histograms | None:
        match = self._find_histogram_frame(length_function)
        if not match:
            return None
        frame, offset = match
        with wrap_parse_errors(self.directory.describe(self.manifest.index.file)):
            histograms = Histograms.unpack(frame, self.blocks["samples"])
        release_pages(np.asarray(frame))
        return histograms.shift_costs(offset)

    def sum_stored_costs(self, length_function: LengthFunction) -> Array | None:
        term, *other_terms = length_function.terms
        has_totals = not other_terms and self.index.lengths.keys() >= set(term.fields)
        if not (has_totals and self._find_histogram_frame(length_function)):
            return super().sum_stored_costs(length_function)
        # The totals give the same result, without decompressing the histograms.
        totals = (self.index.lengths[name].block_totals.astype(np.int64) for name in term.fields)
        return np.asarray(sum(totals, term.added_count * self.blocks["samples"]))

    def _find_histogram_frame(self, length_function: LengthFunction) -> tuple[Buffer, int] | None:
        """Return the packed histograms that give `length_function`, and the offset to add."""
        for stored_function in get_stored_length_functions(self.schema):
            offset = length_function.get_offset_from(stored_function)
            frame = self.index.histograms.get(stored_function.name)
            if frame is not None and offset is not None:
                return frame, offset
        return None
