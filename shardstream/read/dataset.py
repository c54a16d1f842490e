"""`ShardDataset`, which iterates over a stored dataset."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardstream.batch.layout import Layout
from shardstream.errors import OptionError, validate_int
from shardstream.integrations import RankInfo
from shardstream.layouts import resolve_layout
from shardstream.layouts.seq2seq import Seq2Seq
from shardstream.loader.dataset import ResumableDataset, copy_dataset
from shardstream.loader.protocol import DatasetCapabilities
from shardstream.loader.ranks import RankResolver
from shardstream.plan.cursor import Cursor
from shardstream.plan.options import WINDOW_BYTES, BatchingConfig, TooLong
from shardstream.plan.schedule import count_steps
from shardstream.read.decode import DecodeFunction
from shardstream.read.epoch_reader import ShardEpochReader, choose_chunk_size
from shardstream.read.legacy_orders import open_reader
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs
from shardstream.sources.mix import Mix
from shardstream.sources.source import Source
from shardstream.storage.cache import Cache
from shardstream.storage.directory import Location
from shardstream.storage.locations import Locations
from shardstream.storage.retries import Retries


class ShardDataset(ResumableDataset):
    """Streams a dataset as padded batches or, with no batch limit, as samples.

    It splits itself across ranks and workers. In an epoch every sample comes exactly once, and
    every rank takes `len(dataset)` steps.

    Attributes:
        num_dropped: The number of stored samples that are dropped: too long, with nothing to
            learn, or with KTO's `label=false`.
        labels: The class names of the field `label`, by class id. Empty if it has none.
        sources: The source names of a `Mix`, which `batch.sources` and `sample.source` index.
        decode: A function from a row or a batch of ids, and optionally their field, to text.

    Args:
        source: A dataset's directory or URL; a list, glob or brace pattern of those or of shards;
            a `Source`; or a `Mix`.
        max_tokens: The maximum of rows x padded width in any tensor of a batch.
        batch_size: The maximum number of rows in a batch. Without `max_tokens`, it is the size of
            all but the final steps.
        shuffle: False makes every epoch the same.
        seed: Together with the epoch, it determines the order.
        layout: How fields become tensors: a `Layout`, or one of "seq2seq", "pair", "bi_encoder",
            "causal", "packed", "concatenated", "preference", "prompt" and "fields".
        max_length: The maximum number of tokens in a row, special tokens included.
        too_long: What happens to longer samples: "truncate", "drop" or, if causal, "split".
        drop_last: Drop a few random samples, so that every batch is full. With `max_tokens`, the
            layout must be padding-free.
        step_multiple: Make the number of steps a multiple of this, for gradient accumulation.
        global_batches: Micro-batches per optimizer step, summed over ranks. Updates are then the
            same on any number of ranks and workers, and the ranks of a step get similar work.
        balance: Give the ranks of each step similar work, without `global_batches`.
        bucket: True batches samples of similar length, the default of all layouts but
            "bi_encoder". False makes uniformly random batches, which need more padding.
        augment: Changes each sample before bucketing: a function of a sample and a NumPy generator,
            `SubwordSampling`, `SpanCorruption`, `TextAugmentation`, or a list of those, which apply
            in order. For a `Mix`, also a dict of those by source.
        window_bytes: The size of a window, which is the shuffle buffer and the bucketing pool.
        rank: This process's data-parallel rank. By default from torch.distributed or the launcher.
        world_size: The number of data-parallel ranks.
        process_group: The group that gives `rank` and `world_size`. Under model parallelism, pass
            the data-parallel group.
        storage_options: Passed to the fsspec file system.
        cache: A `Cache` for remote data, or the directory for one.
        retries: The retry policy of remote requests.
    """

    _epoch_reader: ShardEpochReader

    def __init__(
        self,
        source: Locations | Source | Sequence[Location | Source] | Mix,
        *,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        layout: str | Layout = "seq2seq",
        max_length: int | None = None,
        too_long: TooLong = "truncate",
        drop_last: bool = False,
        step_multiple: int = 1,
        global_batches: int | None = None,
        balance: bool = False,
        bucket: bool | None = None,
        augment: Any = None,
        window_bytes: int = WINDOW_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
        retries: Retries | None = None,
    ) -> None:
        layout = resolve_layout(layout)
        if bucket is not None:
            bucket = bool(bucket)
        options = BatchingConfig(
            max_tokens=max_tokens,
            batch_size=batch_size,
            shuffle=bool(shuffle),
            seed=seed,
            max_length=max_length,
            too_long=too_long,
            drop_last=bool(drop_last),
            window_bytes=window_bytes,
            bucket=bucket,
            balance=bool(balance),
            global_batches=global_batches,
        )
        if not (options.yields_batches or isinstance(layout, Seq2Seq)):
            raise OptionError("A layout makes batches, so it needs max_tokens or batch_size.")
        step_multiple = validate_int("step_multiple", step_multiple, 1)
        ranks = RankResolver.from_arguments(rank, world_size, process_group)
        batch_layout = layout if options.yields_batches else None
        inputs = ReaderInputs.open(
            source,
            batch_layout,
            options,
            augment=augment,
            storage_options=storage_options,
            cache=cache,
            retries=retries,
        )
        reader = open_reader(inputs)
        reader.counts.log_warnings()
        capabilities = DatasetCapabilities(
            seed=options.seed,
            layout=reader.collator.layout,
            chunk_size=choose_chunk_size(options),
            continues_after_break=options.shuffle,
            step_multiple=step_multiple,
            global_batches=options.global_batches,
            varies_by_epoch=options.shuffle or bool(reader.augmenter),
        )
        super().__init__(ShardEpochReader(reader, capabilities, ranks), Cursor(0))
        self._set_reader(reader)
        # This raises if an epoch has no steps. The launcher's rank may not be known yet.
        count_steps(
            reader.planners.get_planner(Cursor(0)),
            self._epoch_reader.get_topology(ranks.explicit_rank or RankInfo(0, 1), 1),
        )

    def _set_reader(self, reader: DatasetReader) -> None:
        # `split_by_source` replaces the reader, so all attributes derived from it are set here.
        self._reader = reader
        self.sources = reader.source_names
        self.decode = DecodeFunction(reader.data)
        self.num_dropped = reader.counts.dropped_count
        self.labels = reader.labels

    @property
    def num_samples(self) -> int:
        """The number of samples in the current epoch, over all ranks."""
        return self._reader.planners.get_planner(Cursor(self.epoch)).sample_count

    @property
    def num_truncated(self) -> int:
        """The number of stored samples that are truncated to `max_length` in the current epoch.

        With `augment`, counting them may read and augment the entire dataset once for each epoch.
        """
        sample_count, _ = self._reader.counts.count_truncation(self.epoch)
        return sample_count

    @property
    def num_truncated_tokens(self) -> int:
        """The number of tokens that truncation removes from the longest rows of those samples."""
        _, token_count = self._reader.counts.count_truncation(self.epoch)
        return token_count

    def batch_at(self, step: int, *, num_workers: int | None = None) -> Any:
        """Return this rank's batch at a step of the current epoch, counted from 0.

        It reads one window, and does not advance the dataset's cursor.

        Args:
            step: The step within the epoch.
            num_workers: The order depends on it, unless there is `global_batches`. By default it
                is that of the restored state, or of the dataset's latest `Loader`.
        """
        rank = self._epoch_reader.ranks.resolve()
        cursor = self._cursor.get_history()
        # Without workers, the main process reads one lane.
        if num_workers is not None:
            lane_count = max(validate_int("num_workers", num_workers, 0), 1)
        elif cursor.segments:
            lane_count = cursor.segments[-1].lanes
        else:
            lane_count = self._loader_lane_count
        cursor = cursor.with_topology(self._epoch_reader.get_topology(rank, lane_count))
        step = operator.index(step)
        step_count = cursor.steps + self._epoch_reader.count_steps(cursor)
        if not 0 <= step < step_count:
            raise IndexError(f"There is no step {step:,} among the {step_count:,} of this epoch.")
        cursor = cursor.seek(step)
        # A step before the restored position may have run on fewer ranks.
        rank_count = cursor.segments[-1].ranks
        if rank.rank >= rank_count:
            raise IndexError(
                f"Step {step:,} ran on {rank_count} rank(s), and this is rank {rank.rank}."
            )
        self._epoch_reader.check_start(cursor)
        return self._epoch_reader.read_item(cursor, rank)


def copy_with_padding[D: ShardDataset](dataset: D) -> D:
    """Return the samples of a padding-free `dataset` in padded batches, under the same limits."""
    inputs: Any = dataset._reader.inputs
    resolved: Any = dataset._reader.resolved
    reader = DatasetReader(
        replace(inputs, layout=replace(inputs.layout, padding_free=False)),
        replace(resolved, layout=replace(resolved.layout, padding_free=False)),
    )
    capabilities = replace(dataset._epoch_reader.capabilities, layout=reader.collator.layout)
    epoch_reader = ShardEpochReader(reader, capabilities, dataset._epoch_reader.ranks)
    padded = copy_dataset(dataset, Cursor(0), epoch_reader)
    padded._set_reader(reader)
    return padded


def split_by_source[D: ShardDataset](dataset: D) -> dict[str, D]:
    """Return a dataset for each nonempty source of a mix, which yields each of its samples once."""
    capabilities = dataset._epoch_reader.capabilities
    ranks = dataset._epoch_reader.ranks
    datasets = {}
    for index, name in enumerate(dataset.sources):
        reader = dataset._reader.extract_source(index)
        if reader:
            epoch_reader = ShardEpochReader(reader, capabilities, ranks)
            datasets[name] = copy_dataset(dataset, Cursor(0), epoch_reader)
            datasets[name]._set_reader(reader)
    return datasets
