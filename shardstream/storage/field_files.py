"""Reading the files of a field that was added to a dataset."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardstream.format.block import Block, get_first_one_key
from shardstream.format.field_file import LENGTHS_KEY, FieldFooter, decode_chunk
from shardstream.format.manifest import MANIFEST, AddedField
from shardstream.format.schema import Schema
from shardstream.format.wire import make_corruption_error, wrap_parse_errors
from shardstream.ragged import Array, unpack_bit_range
from shardstream.storage.shards import Shards, Span, iter_footer_spans


class _Metadata(NamedTuple):
    blocks: Array
    # A packed mask of the samples in the files that have a value, or None if all have one.
    value_bits: Array | None


class FieldFiles(Shards):
    """The files of the field `entry`, whose blocks are aligned with those of `dataset`.

    They may end before the dataset's last shard, if that was appended later. Nothing is read until
    it is needed, so a field that a run does not use costs it no request. Their first block
    is the dataset's `first_block`.
    """

    _probe_file = MANIFEST

    def __init__(self, dataset: Shards, entry: AddedField, first_block: int = 0) -> None:
        super().__init__(dataset.directory, dataset._cache)
        self.entry = entry
        self.field = entry.field
        self.schema = Schema((entry.field,))
        self.shards = entry.files
        self.files = dataset.files
        self.tokenizers = {}
        self._dataset = dataset
        self._first_block = first_block
        self._reads_ahead = dataset._reads_ahead

    @property
    def blocks(self) -> Array:  # type: ignore[override]
        return self._metadata.blocks

    @cached_property
    def is_complete(self) -> bool:
        """Whether every sample of the dataset has a value."""
        return self.entry.samples == self._dataset.sample_count

    def open_file(self, file_index: int) -> FieldFiles:
        """Return one file, whose blocks can be read even if another file is damaged."""
        file = self.shards[file_index]
        entry = AddedField(self.field, file.samples, (file,))
        return FieldFiles(self._dataset, entry, int(self.first_blocks[file_index]))

    def get_value_mask(self, start: int, stop: int) -> Array:
        """Return which of the dataset's samples from `start` to `stop` have a value."""
        if self.is_complete:
            return np.ones(stop - start, bool)
        mask = np.zeros(stop - start, bool)
        covered_count = max(min(stop, self.sample_count) - start, 0)
        value_bits = self._metadata.value_bits
        if value_bits is None:
            mask[:covered_count] = True
        else:
            mask[:covered_count] = unpack_bit_range(value_bits, start, covered_count)
        return mask

    def iter_shard_lengths(self) -> Iterator[dict[str, Array]]:
        """Yield what each footer of the dataset would have in `lengths` for this field.

        A sample without a value has the length 0.
        """
        name = self.field.name
        keys = {LENGTHS_KEY: name, get_first_one_key(LENGTHS_KEY): get_first_one_key(name)}
        footers = self._iter_field_footers()
        for shard in self._dataset.shards:
            parts = []
            remaining_count = shard.blocks
            # A file never spans two shards.
            for footer in footers:
                parts.append(footer.lengths)
                remaining_count -= len(footer.blocks)
                if remaining_count <= 0:
                    break
            if not parts:
                parts = [dict.fromkeys(keys, np.zeros(shard.samples, np.uint8))]
            yield {
                key: np.concatenate([part[stored_key] for part in parts])
                for stored_key, key in keys.items()
                if all(stored_key in part for part in parts)
            }

    def _list_file_spans(self, shard_index: int, requested_spans: list[Span]) -> list[Span]:
        # Only the footers say where the blocks are, so reading a footer must not ask for them.
        if requested_spans == [Span.from_entry(self.shards[shard_index])]:
            return requested_spans
        return super()._list_file_spans(shard_index, requested_spans)

    def _decode_block(self, frame: bytes, raw_bytes: int, sample_count: int) -> Block:
        return {self.field.name: decode_chunk(self.field, frame, raw_bytes, sample_count)}

    @cached_property
    def _metadata(self) -> _Metadata:
        tables = []
        masks = []
        covered_count = sum(file.samples for file in self.shards)
        has_gaps = self.entry.samples < covered_count
        for file, footer in zip(self.shards, self._iter_field_footers(), strict=True):
            tables.append(footer.blocks)
            if footer.has_value is not None:
                masks.append(footer.has_value)
            elif has_gaps:
                masks.append(np.ones(file.samples, bool))
        blocks = np.concatenate(tables)
        expected_counts = self._dataset.blocks["samples"][self._first_block :][: len(blocks)]
        if not np.array_equal(blocks["samples"], expected_counts):
            problem = f"the blocks of the field {self.field.name!r} are not those of the shards"
            raise make_corruption_error(self.directory.describe(MANIFEST), problem)
        if not has_gaps:
            return _Metadata(blocks, None)
        return _Metadata(blocks, np.packbits(np.concatenate(masks)))

    def _iter_field_footers(self) -> Iterator[FieldFooter]:
        files = iter(self.shards)
        for spans in iter_footer_spans(self.shards):
            contents = self._read_spans(spans)
            for span in spans:
                with wrap_parse_errors(self.directory.describe(span.file)):
                    footer = FieldFooter.unpack(contents[span], next(files).samples)
                yield footer


def open_added_fields(dataset: Shards) -> dict[str, FieldFiles]:
    """Return the added fields of `dataset` by name, without reading any file."""
    return {entry.field.name: FieldFiles(dataset, entry) for entry in dataset.added_fields}
