"""Views of one dataset: some of its samples and fields, perhaps renamed, with nothing copied."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from shardstream.format.block import (
    Block,
    Column,
    get_first_one_key,
    get_item_count_key,
    get_total_length_key,
)
from shardstream.format.lengths import Histograms, LengthFunction, LengthSummary
from shardstream.format.schema import Schema
from shardstream.format.shard import Footer, downcast_lossless
from shardstream.format.wire import compute_hex_hash
from shardstream.ragged import Array
from shardstream.sources.added import AddedLengths, LengthReader, check_values, read_added_blocks
from shardstream.sources.mask import BitMask
from shardstream.storage.block_source import BlockSource
from shardstream.storage.directory import Directory
from shardstream.storage.field_files import FieldFiles, open_added_fields
from shardstream.storage.shards import Shards


@dataclass(frozen=True, eq=False, kw_only=True)
class MemberSource(BlockSource):
    """One dataset under a mapping of its fields, as a member of a `ConcatSource`.

    Its blocks correspond one to one to those of `stored`, though some may have no samples.

    Attributes:
        stored: The dataset's shards.
        added_fields: By stored name, the fields that are stored beside the shards.
        stored_names: By field name, the name of the stored field that it is read from.
        class_ids: By renumbered field, an array that maps each stored class id to the new id.
        is_renamed: Whether `rename` has been applied, which a state records.
        projection: The fields that `read_blocks` must return, or None for all.
    """

    stored: Shards
    schema: Schema
    blocks: Array
    stored_names: Mapping[str, str]
    added_fields: Mapping[str, FieldFiles] = dataclasses.field(default_factory=dict)
    class_ids: Mapping[str, Array]
    is_renamed: bool = False
    projection: Collection[str] | None = None

    @property
    def directory(self) -> Directory:
        return self.stored.directory

    @property
    def draws_texts(self) -> bool:
        """Whether its blocks hold lists of texts, from which each epoch draws."""
        return False

    @property
    def loaded_fields(self) -> list[str]:
        if self.projection is None:
            return sorted(self.stored_names)
        return sorted(self.projection)

    @property
    def loaded_added_fields(self) -> dict[str, FieldFiles]:
        """The added fields that `read_blocks` loads, by stored name."""
        names = {self.stored_names[name] for name in self.loaded_fields}
        return {name: files for name, files in self.added_fields.items() if name in names}

    @property
    @abstractmethod
    def has_stored_indices(self) -> bool:
        """Whether its samples are exactly the stored ones, so that sample `i` has index `i`."""

    @abstractmethod
    def get_indices(self, block_index: int) -> Array:
        """Return the index in write order of each sample of the block `block_index`."""

    def check_loaded_values(self, block_count: int) -> None:
        """Raise if a sample of the first `block_count` blocks lacks a field that is loaded."""
        return

    def get_request_sizes(self, block_indices: Array) -> list[int]:
        sizes = self.stored.get_request_sizes(block_indices)
        for files in self.loaded_added_fields.values():
            sizes += files.get_request_sizes(block_indices[block_indices < len(files.blocks)])
        return sizes

    def rename(self, schema: Schema, old_names: Mapping[str, str]) -> Self:
        """Return a source with `schema`, whose field `name` is this one's `old_names[name]`."""
        return replace(self._map_fields(schema, old_names), is_renamed=True)

    def with_schema(self, schema: Schema) -> Self:
        """Return a source with `schema`, which may omit fields or change their metadata."""
        return self._map_fields(schema, {field.name: field.name for field in schema.fields})

    def project(self, names: Collection[str]) -> Self:
        """Return a source that needs to load only the fields `names`."""
        return replace(self, projection=names)

    def _map_fields(self, schema: Schema, old_names: Mapping[str, str]) -> Self:
        stored_names = {}
        class_ids = {}
        for field in schema.fields:
            old_name = old_names[field.name]
            stored_names[field.name] = self.stored_names[old_name]
            if old_name in self.class_ids:
                class_ids[field.name] = self.class_ids[old_name]
        return replace(self, schema=schema, stored_names=stored_names, class_ids=class_ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class View(MemberSource):
    """A selection of a dataset's stored samples.

    Attributes:
        selection_bits: A packed mask over the stored samples, or None if all are selected.
    """

    selection_bits: Array | None = None

    @classmethod
    def from_shards(cls, stored: Shards) -> Self:
        """Return a view of all samples and fields of `stored`."""
        added_fields = open_added_fields(stored)
        schema = stored.schema
        if added_fields:
            fields = [replace(files.field, is_added=True) for files in added_fields.values()]
            schema = replace(schema, fields=(*schema.fields, *fields))
        names = {field.name: field.name for field in schema.fields}
        return cls(
            stored=stored,
            added_fields=added_fields,
            schema=schema,
            blocks=stored.blocks,
            stored_names=names,
            class_ids={},
        )

    @property
    def has_stored_indices(self) -> bool:
        return self.selection_bits is None

    @property
    def selection(self) -> BitMask:
        """The mask of the selected samples, over all stored samples."""
        return BitMask(self.stored.sample_count, self.selection_bits)

    @property
    def is_block_divided(self) -> Array:
        """The mask of the blocks of which some samples are selected, but not all."""
        sample_counts = self.blocks["samples"]
        return np.asarray((sample_counts > 0) & (sample_counts < self.stored.blocks["samples"]))

    def select(self, mask: Array | BitMask) -> Self:
        """Return a view of those of its samples that `mask`, over all stored samples, marks."""
        if not isinstance(mask, BitMask):
            mask = BitMask.from_array(mask)
        mask = mask.intersect(self.selection)
        sample_counts = mask.count_ranges(self.stored.first_samples)
        hashes = mask.hash_ranges(self.stored.first_samples, sample_counts)
        blocks = self.stored.blocks.copy()
        # The size of the selected samples is estimated in proportion to their count.
        blocks["raw_bytes"] = blocks["raw_bytes"] * sample_counts // blocks["samples"]
        # A state identifies its data by the block hashes, so they must reflect the selection.
        blocks["hash"] ^= hashes
        blocks["samples"] = sample_counts
        return replace(self, blocks=blocks, selection_bits=mask.get_bits())

    def describe_contents(self) -> tuple[object, ...]:
        """Return values that are equal only for views with the same samples and fields."""
        return (
            compute_hex_hash(self.blocks["hash"].tobytes()),
            self.schema,
            dict(self.stored_names),
            {name: ids.tolist() for name, ids in self.class_ids.items()},
            {
                name: [file.hash for file in self.added_fields[name].shards]
                for name in self.stored_names.values()
                if name in self.added_fields
            },
        )

    def get_length_summary(self, name: str) -> LengthSummary | None:
        """Return the summary of the field `name` for all stored samples, if the index has one."""
        stored_name = self.stored_names.get(name)
        if stored_name is None:
            return None
        return self.stored.get_length_summary(stored_name)

    def with_classes(self, name: str, classes: tuple[str, ...], new_ids: Array) -> Self:
        """Return a view whose field `name` has `classes`, and `new_ids[i]` for the id `i`."""
        fields = []
        for field in self.schema.fields:
            if field.name == name:
                field = replace(field, labels=classes)
            fields.append(field)
        view = self.with_schema(replace(self.schema, fields=tuple(fields)))
        # `class_ids` maps from the stored ids, so a second renumbering is composed with the first.
        if name in self.class_ids:
            new_ids = new_ids[self.class_ids[name]]
        return replace(view, class_ids={**view.class_ids, name: new_ids})

    def get_selection(self, first_block: int = 0, stop_block: int = -1) -> Array:
        """Return the mask of selected samples, in the blocks from `first_block` to `stop_block`."""
        start, stop = self.stored.first_samples[[first_block, stop_block]].tolist()
        return self.selection.get_range(start, stop)

    def get_indices(self, block_index: int) -> Array:
        start, stop = self.stored.first_samples[block_index : block_index + 2]
        if self.selection_bits is None:
            return np.arange(start, stop)
        indices: Array = np.flatnonzero(self.get_selection(block_index, block_index + 1)) + start
        return indices

    def check_added_values(self, files: FieldFiles, stop_block: int = -1) -> None:
        """Raise unless each selected sample before `stop_block` has a value in `files`."""
        if not files.is_complete:
            check_values(files, 0, self.get_selection(0, stop_block))

    def check_loaded_values(self, block_count: int) -> None:
        for files in self.loaded_added_fields.values():
            self.check_added_values(files, block_count)

    def _read_stored_blocks(self, block_indices: Array, names: Collection[str]) -> Iterator[Block]:
        """Yield the stored fields `names`, and perhaps others, of all samples of the blocks."""
        readers = []
        if not self.added_fields.keys() >= set(names):
            readers.append(self.stored.read_blocks(block_indices))
        for name in self.added_fields.keys() & names:
            files = self.added_fields[name]
            if not files.is_complete:
                for index in block_indices.tolist():
                    start = int(self.stored.first_samples[index])
                    check_values(files, start, self.get_selection(index, index + 1))
            readers.append(read_added_blocks(files, self.stored, block_indices))
        for block, *added_blocks in zip(*readers, strict=True):
            for added_block in added_blocks:
                block |= added_block
            yield block

    def read_blocks(self, block_indices: Array) -> Iterator[Block]:
        loaded_fields = self.loaded_fields
        names = [name for name in self.stored_names if name in loaded_fields]
        stored_names = {self.stored_names[name] for name in names}
        stored_blocks = self._read_stored_blocks(block_indices, stored_names)
        for block_index, stored_block in zip(block_indices.tolist(), stored_blocks, strict=True):
            block = {name: stored_block[self.stored_names[name]] for name in names}
            if self.selection_bits is not None:
                mask = self.get_selection(block_index, block_index + 1)
                if not mask.all():
                    block = {name: column.filter(mask) for name, column in block.items()}
            for name in self.class_ids.keys() & block.keys():
                block[name] = Column(self.class_ids[name][block[name].values])
            yield block

    def get_stored_histograms(self, length_function: LengthFunction) -> Histograms | None:
        stored_function = self._convert_to_stored(length_function)
        if not stored_function:
            return None
        return self.stored.get_stored_histograms(stored_function)

    def sum_stored_costs(self, length_function: LengthFunction) -> Array | None:
        stored_function = self._convert_to_stored(length_function)
        if not stored_function:
            return None
        return self.stored.sum_stored_costs(stored_function)

    def _convert_to_stored(self, length_function: LengthFunction) -> LengthFunction | None:
        """Return the function of the stored fields, or None if the index cannot apply."""
        if self.selection_bits is not None:
            return None
        terms = []
        for term in length_function.terms:
            # The index has no histograms of other lengths than those of whole fields.
            if not self.stored_names.keys() >= set(term.fields):
                return None
            stored_names = tuple(self.stored_names[name] for name in term.fields)
            terms.append(term._replace(fields=stored_names))
        return replace(length_function, terms=tuple(terms))

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        # The extra entries of a mask or a list in the footer are renamed with their field.
        stored_keys = dict(self.stored_names)
        for name, stored_name in self.stored_names.items():
            for get_key in (get_first_one_key, get_item_count_key, get_total_length_key):
                stored_keys[get_key(name)] = get_key(stored_name)
        added_keys = self._create_length_readers()
        footers = enumerate(self._read_stored_footers())
        for shard_index, ((shard_name, footer), (first, stop)) in footers:
            rows: slice | Array = slice(None)
            if self.selection_bits is not None:
                rows = self.get_selection(first, stop)
            lengths: Mapping[str, Array] = {
                key: footer.lengths[stored_key][rows]
                for key, stored_key in stored_keys.items()
                if stored_key in footer.lengths
            }
            if added_keys:
                lengths = AddedLengths(lengths, added_keys, shard_index, rows)
            yield shard_name, Footer(self.schema, self.blocks[first:stop], lengths, {})

    def _create_length_readers(self) -> dict[str, tuple[LengthReader, str]]:
        """Return the reader and the stored key for each key of an added field's lengths."""
        added_keys = {}
        for name, stored_name in self.stored_names.items():
            files = self.added_fields.get(stored_name)
            if files and files.field.has_lengths:
                reader = LengthReader(files, partial(self.check_added_values, files))
                added_keys[name] = (reader, stored_name)
                added_keys[get_first_one_key(name)] = (reader, get_first_one_key(stored_name))
        return added_keys

    def read_scalars(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yield the number and string fields `names` of all stored samples, shard by shard.

        Numbers come from the footers where those have them, and all else from the blocks.
        """
        stored_names = {self.stored_names[name] for name in names}
        for name in stored_names & self.added_fields.keys():
            self.check_added_values(self.added_fields[name])
        for (_, footer), (first, stop) in self._read_stored_footers():
            stored_columns = dict(footer.numbers)
            missing_names = stored_names - stored_columns.keys()
            if missing_names:
                stored_columns |= self._read_stored_columns(missing_names, np.arange(first, stop))
            columns = {name: stored_columns[self.stored_names[name]] for name in names}
            for name in self.class_ids.keys() & columns.keys():
                columns[name] = self.class_ids[name][columns[name]]
            yield columns

    def _read_stored_columns(
        self, names: Collection[str], block_indices: Array
    ) -> dict[str, Array]:
        parts: dict[str, list[Column]] = {name: [] for name in names}
        for block in self._read_stored_blocks(block_indices, names):
            for name in names:
                parts[name].append(block[name])
        columns = {}
        for name in names:
            column = Column.join(parts[name])
            if column.lengths is None:
                columns[name] = downcast_lossless(column.values)
            else:
                columns[name] = np.array(column.to_strings(), object)
        return columns

    def _read_stored_footers(self) -> Iterator[tuple[tuple[str, Footer], tuple[int, int]]]:
        """Yield each stored shard's name and footer, with its range of block indices."""
        block_ranges = pairwise(self.stored.first_blocks.tolist())
        return zip(self.stored.read_footers(), block_ranges, strict=True)
