"""`RandomAccessDataset`: a map-style dataset, which returns samples by index."""

import operator
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from shardstream.batch.from_samples import BlockBuilder, Samples
from shardstream.batch.layout import Layout
from shardstream.batch.samples import SampleReader, add_special_tokens
from shardstream.batch.window import Window
from shardstream.errors import InputError, OptionError, validate_int
from shardstream.format.schema import Schema
from shardstream.layouts import resolve_layout
from shardstream.loader.items import Batch, Sample, make_batches
from shardstream.loader.worker_start import WorkerArgument
from shardstream.plan.batcher import check_widths
from shardstream.plan.options import BatchingConfig, TooLong
from shardstream.ragged import Array, downcast_unsigned
from shardstream.read.decode import DecodeFunction
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs
from shardstream.sources.mix import Mix
from shardstream.sources.source import Source
from shardstream.storage.cache import Cache
from shardstream.storage.directory import Location
from shardstream.storage.locations import Locations
from shardstream.storage.retries import Retries

# This bounds the memory that one `__getitems__` call uses beyond `memory_bytes`.
_MAX_BLOCKS_PER_READ = 64


class RandomAccessDataset(WorkerArgument, Dataset[Sample]):
    """A map-style dataset, for validation sets and corpora that fit in memory once decoded.

    It has `ShardDataset`'s `num_samples`, `num_dropped`, `num_truncated`, `labels` and `decode`.

    Args:
        source: A dataset's directory or URL, a `Source`, a list of those, or a glob or brace
            pattern.
        layout: What `collate` makes, and what `lengths` and `max_length` measure.
        max_length: The maximum number of tokens in a row of `collate`, special tokens included.
        too_long: What happens to longer samples: "truncate" or "drop".
        memory_bytes: The size limit of each process's cache of decoded blocks.
        storage_options: Passed to the fsspec file system.
        cache: A `Cache` for remote data, or the directory for one.
        retries: The retry policy of remote requests.
    """

    def __init__(
        self,
        source: Locations | Source | Sequence[Location | Source],
        *,
        layout: str | Layout | None = None,
        max_length: int | None = None,
        too_long: TooLong = "truncate",
        memory_bytes: int = 2**30,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
        retries: Retries | None = None,
    ) -> None:
        if isinstance(source, Mix):
            raise OptionError("A Mix changes by epoch. Pass its sources as a list.")
        self._max_cache_bytes = validate_int("memory_bytes", memory_bytes, 0)
        options = BatchingConfig(max_length=max_length, too_long=too_long)
        if layout is not None:
            layout = resolve_layout(layout)
        if getattr(layout, "padding_free", False):
            raise OptionError(
                "padding_free=True needs batches that fit a token budget, and a sampler chooses "
                "those of a RandomAccessDataset. Use a ShardDataset, or omit padding_free."
            )
        inputs = ReaderInputs.open(
            source, layout, options, storage_options=storage_options, cache=cache, retries=retries
        )
        reader = DatasetReader(inputs)
        self._reader = reader
        reader.check_sources()
        reader.counts.log_warnings()
        # A sample that fits no shape raises now, and not when it is first collated.
        check_widths(np.arange(len(reader.stats.counts)), reader.stats.counts, reader.options)
        self.num_samples = reader.stats.sample_count
        self.num_dropped = reader.counts.dropped_count
        self.num_truncated = reader.counts.truncated_count
        self.labels = reader.labels
        self.decode = DecodeFunction(reader.data)
        if reader.resolved.layout is not layout:
            # Splitting and context replace the layout with one that reads their fields.
            layout = reader.collator.layout
        self.collate = CollateFunction(
            layout or resolve_layout("seq2seq"),
            options,
            reader.collator.schemas,
            checks_label=reader.resolved.undesirable.has_only_kto_labels,
        )
        """A `collate_fn` that makes a `Batch` in the layout, by default seq2seq."""
        self._block_starts: list[int] = reader.data.first_samples.tolist()
        # A position counts the samples of `reader.data`, dropped ones included.
        self._kept_positions: Array | None = None
        if self.num_dropped:
            is_kept = reader.stats.are_kept(reader.costs.read_sample_costs())
            self._kept_positions = np.flatnonzero(is_kept)
        # By position: the index in write order, if a `Source` or splitting makes the two differ.
        self._stored_indices: Array | None = None
        if not all(member.has_stored_indices for member in reader.data.members):
            all_blocks = np.arange(len(self._block_starts))
            self._stored_indices = downcast_unsigned(reader.data.get_indices(all_blocks))
        # An LRU cache by block index.
        self._decoded: OrderedDict[int, SampleReader] = OrderedDict()
        self._used_bytes = 0

    @cached_property
    def lengths(self) -> Array:
        """Each sample's longest row, as `collate` makes it. It reads only the shards' footers."""
        costs = self._reader.costs.read_sample_costs()
        if self._kept_positions is not None:
            costs = costs[self._kept_positions]
        return costs.astype(np.int64).clip(max=self._reader.options.max_length or 2**62)

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Return the samples at `indices`. Uncached blocks are fetched together, once each."""
        samples: list[Sample] = []
        pending_by_block: dict[int, list[Sample]] = {}
        # These are locals because the loop runs once for each sample.
        block_starts = self._block_starts
        sample_count = self.num_samples
        decoded = self._decoded
        for index in map(operator.index, indices):
            if not -sample_count <= index < sample_count:
                raise IndexError(f"There is no sample {index:,} among {sample_count:,}.")
            if self._kept_positions is None:
                position = index % sample_count
            else:
                position = int(self._kept_positions[index])
            block_index = bisect_right(block_starts, position) - 1
            sample = Sample()
            sample.index = position
            samples.append(sample)
            block = decoded.get(block_index)
            if block:
                decoded.move_to_end(block_index)
                block.fill_sample(sample, position - block_starts[block_index])
            else:
                pending_by_block.setdefault(block_index, []).append(sample)

        for block_indices in batched(sorted(pending_by_block), _MAX_BLOCKS_PER_READ, strict=False):
            for block_index, block in self._load_blocks(block_indices).items():
                for sample in pending_by_block[block_index]:
                    block.fill_sample(sample, sample.index - block_starts[block_index])
        if self._stored_indices is not None:
            for sample in samples:
                sample.index = int(self._stored_indices[sample.index])
        return samples

    def _load_blocks(self, block_indices: Sequence[int]) -> dict[int, SampleReader]:
        """Read and cache blocks. The result has all of them, even any that are evicted at once."""
        index_array = np.array(block_indices)
        variants = self._reader.costs.get_block_variants(index_array)
        blocks = self._reader.data.read_blocks(index_array)
        loaded = {}
        for block_index, variant, block in zip(block_indices, variants, blocks, strict=True):
            schema = self._reader.collator.schemas[variant]
            # Samples are copies, so changing one does not corrupt the cache.
            loaded[block_index] = SampleReader(
                schema.fields, add_special_tokens(schema, block), True
            )
        self._decoded.update(loaded)
        self._used_bytes += sum(block.size_bytes for block in loaded.values())
        while self._used_bytes > self._max_cache_bytes and self._decoded:
            _, evicted = self._decoded.popitem(last=False)
            self._used_bytes -= evicted.size_bytes
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        # Each worker starts with an empty cache.
        return {**self.__dict__, "_decoded": OrderedDict(), "_used_bytes": 0}


class CollateFunction(WorkerArgument):
    """A `collate_fn` that makes a `Batch` of samples.

    Args:
        layout: How fields become tensors.
        options: The length limit, and what happens to samples above it.
        schemas: The schemas of the dataset that the samples come from.
        checks_label: Whether a sample with KTO's `label=false` raises `InputError`.
    """

    def __init__(
        self, layout: Layout, options: BatchingConfig, schemas: Sequence[Schema], checks_label: bool
    ) -> None:
        self._layout = layout
        self._options = options
        self._schemas = schemas
        # One batch cannot show whether its labels are KTO's or classes, but the dataset can.
        self._checks_label = checks_label
        # By field names, since a transform may add or remove fields.
        self._builders: dict[tuple[str, ...], BlockBuilder] = {}

    def __call__(self, samples: Samples) -> Batch:
        """Return one batch of the samples, in their order."""
        if not len(samples):
            raise InputError("A batch needs at least one sample.")
        field_names = tuple(samples[0])
        if field_names not in self._builders:
            self._builders[field_names] = BlockBuilder(
                self._layout,
                self._options,
                self._schemas,
                samples,
                drops_undesirable=self._checks_label,
            )
        builder = self._builders[field_names]
        block, variants, costs = builder.build_block(samples)
        collator = builder.collator
        is_kept = collator.options.are_kept(costs, collator.min_cost)
        if not is_kept.all():
            raise InputError(
                f"Sample {is_kept.argmin()} of this batch is too long, has nothing to learn, or "
                "has KTO's label=false. The dataset drops such samples, so collate its samples, "
                "and do not lengthen them."
            )
        if collator.options.pad_to:
            check_widths(costs, np.ones(len(costs), int), collator.options)
        window = Window(collator, [block], variants)
        sample_count = len(samples)
        # A plain dict has no index.
        indices = np.array([getattr(sample, "index", -1) for sample in samples])
        [(batch, _)] = make_batches(
            window, np.arange(sample_count), np.array([sample_count]), indices
        )
        return batch
