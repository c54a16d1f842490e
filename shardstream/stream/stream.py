"""`Stream`: the way to read data that has no index."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, get_args

from shardstream.batch.layout import Layout
from shardstream.encode.config import EncoderConfig, SpecialIds
from shardstream.encode.filters import Filters
from shardstream.errors import OptionError, StateError, check_choice, validate_int
from shardstream.format.schema import MAX_ID
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.files import InputFile
from shardstream.layouts import resolve_layout
from shardstream.loader.dataset import ResumableDataset, copy_dataset, get_cursor, get_epoch_reader
from shardstream.loader.ranks import RankResolver
from shardstream.plan.cursor import Cursor
from shardstream.plan.epoch import MIN_SAMPLE_BYTES
from shardstream.plan.options import BatchingConfig, TooLong
from shardstream.read.dataset import ShardDataset
from shardstream.read.fingerprints import format_batching
from shardstream.read.legacy_orders import STAGE_NAME_RULES
from shardstream.storage.directory import Location
from shardstream.storage.opening import Storage
from shardstream.storage.patterns import expand_pattern
from shardstream.storage.retries import Retries
from shardstream.stream import stages
from shardstream.stream.bucketing import Bucketing
from shardstream.stream.dataset_source import DatasetSource
from shardstream.stream.epoch_reader import StreamEpochReader
from shardstream.stream.files import CorpusFiles, WebDatasetFiles
from shardstream.stream.pipeline import Pipeline
from shardstream.stream.side_totals import add_side_totals
from shardstream.stream.sources import IterableSource, Split, StreamSource
from shardstream.stream.stages import IteratorTransform, Stage

# The items that a user's stage may buffer before its first output.
_MAX_APPLY_BUFFERED_ITEMS = 10**6
_STREAM_WINDOW_BYTES = 8 * 2**20


class Stream(ResumableDataset):
    """A lazy chain of stages over a source, which splits itself across ranks and workers.

    Each stage returns a new stream. On several ranks, read it through `Loader`.

    Args:
        source: An iterable, a function that returns one, a `ShardDataset` or a `Corpus`.
        seed: Together with the epoch, it determines every shuffle.
        split: What to split the source across: "all" ranks and workers, a rank's "workers", or
            "none". By default all. On several ranks, a function or an iterable other than a list,
            tuple or range needs an explicit value.
        rank: The index of this process's partition. By default from torch.distributed or the
            launcher.
        world_size: The number of partitions.
        process_group: Gives `rank` and `world_size`. For a sharded model, pass the data-parallel
            group.
    """

    _epoch_reader: StreamEpochReader

    def __init__(
        self,
        source: Any,
        *,
        seed: int = 0,
        split: Split = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
    ) -> None:
        check_choice("split", split, get_args(Split))
        ranks = RankResolver.from_arguments(rank, world_size, process_group)
        epoch = 0
        layout = None
        if isinstance(source, Stream):
            raise OptionError("This is a Stream already. Chain further stages onto it.")
        if isinstance(source, ShardDataset):
            if split != "auto" or ranks.explicit_rank:
                raise OptionError("A ShardDataset splits itself. Pass rank and world_size to it.")
            reader = get_epoch_reader(source)
            if reader.capabilities.step_multiple > 1 or reader.capabilities.global_batches:
                raise OptionError(
                    "A Stream has no step_multiple or global_batches. Set its steps with endless()."
                )
            epoch = _get_start_epoch(source)
            ranks = reader.ranks
            layout = reader.capabilities.layout
            source = DatasetSource(source)
        elif isinstance(source, Corpus):
            source = CorpusFiles(source, EncoderConfig.create())
        if not isinstance(source, StreamSource):
            source = IterableSource(source)
        pipeline = Pipeline(source, split, validate_int("seed", seed, 0))
        super().__init__(StreamEpochReader(pipeline, layout, ranks), Cursor(epoch))

    @property
    def _pipeline(self) -> Pipeline:
        return self._epoch_reader.pipeline

    @classmethod
    def from_corpus(
        cls,
        corpus: Corpus,
        *,
        tokenizer: Any = None,
        pad_id: SpecialIds = None,
        eos_id: SpecialIds = None,
        filters: Filters | None = None,
        separator: str | None = None,
        chat: Any = False,
        **options: Any,
    ) -> Self:
        """Return a stream of the samples that a `Writer` with the same arguments would store.

        Args:
            corpus: The result of `Corpus.parallel` or `Corpus.records`.
            tokenizer: Encodes the text fields.
            pad_id: The padding id, or a dict of them by field. By default the tokenizer's, or 0.
            eos_id: The id that is appended to text and that truncation keeps, or a dict of them.
            filters: The samples to drop. Dropping duplicates is not supported.
            separator: Tokenize `src`, this text and `tgt` as one text, for a causal model.
            chat: Whether to render conversations with the chat template, or a `Chat` with options.
            **options: The keywords of `Stream`.
        """
        if not isinstance(corpus, Corpus):
            raise OptionError(f"Pass Corpus.parallel(...) or Corpus.records(...), not {corpus!r}.")
        config = EncoderConfig.create(tokenizer, pad_id, eos_id, filters, (), separator, chat)
        return cls(CorpusFiles(corpus, config), **options)

    @classmethod
    def from_webdataset(
        cls,
        shards: Location | Sequence[Location],
        *,
        decode: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        retries: Retries | None = None,
        **options: Any,
    ) -> Self:
        """Return a stream of the samples in WebDataset tar files, each as a dict.

        Args:
            shards: A path or URL, which may contain globs or braces, or a list of them.
            decode: One of webdataset's handlers, such as `torch_audio` or "rgb", or a list of them.
            storage_options: The options of the remote file system.
            retries: The retry policy for remote requests.
            **options: The keywords of `Stream`.
        """
        patterns = [shards] if isinstance(shards, str | os.PathLike) else shards
        storage = Storage(storage_options, retries)
        paths = [
            path for pattern in patterns for path in expand_pattern(os.fspath(pattern), storage)
        ]
        if not paths:
            raise OptionError("from_webdataset needs at least one shard.")
        groups = [[InputFile(path, None, storage)] for path in paths]
        return cls(WebDatasetFiles(groups, decode), **options)

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Replace each item by `function(item)`."""
        run = IteratorTransform(partial(stages.map_items, function))
        return self._add_stage(Stage("map", run))

    def filter(self, predicate: Callable[[Any], object]) -> Self:
        """Keep the items for which `predicate(item)` is true."""
        run = IteratorTransform(partial(stages.filter_items, predicate))
        return self._add_stage(Stage("filter", run, max_buffered_items=0))

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Self:
        """Replace each item by the items of `function(item)`."""
        run = IteratorTransform(partial(stages.flat_map_items, function))
        return self._add_stage(Stage("flat_map", run, max_buffered_items=0))

    def apply(self, function: Callable[[Iterator[Any]], Iterable[Any]]) -> Self:
        """Add a custom stage. `function` takes an iterator over one pass, and yields items."""
        run = IteratorTransform(function)
        return self._add_stage(Stage("apply", run, max_buffered_items=_MAX_APPLY_BUFFERED_ITEMS))

    def shuffle(self, size: int) -> Self:
        """Shuffle through a buffer of `size` items, differently for each epoch and worker."""
        run = partial(stages.shuffle_lane_items, validate_int("size", size, 1))
        return self._add_stage(Stage(f"shuffle({size})", run, shuffles=True))

    def sort(
        self, size: int, key: Callable[[Any], Any] | None = None, *, reverse: bool = False
    ) -> Self:
        """Sort each `size` consecutive items. `key` and `reverse` are as for `sorted`."""
        function = partial(stages.sort_items, validate_int("size", size, 1), key, reverse)
        name = f"sort({size}, reverse)" if reverse else f"sort({size})"
        return self._add_stage(Stage(name, IteratorTransform(function)))

    def batch(self, size: int) -> Self:
        """Group the items into lists of `size`. The last list may be shorter."""
        run = IteratorTransform(partial(stages.batch_items, validate_int("size", size, 1)))
        return self._add_stage(Stage(f"batch({size})", run, makes_batches=True))

    def bucket(
        self,
        max_tokens: int | None = None,
        *,
        batch_size: int | None = None,
        layout: str | Layout = "seq2seq",
        shuffle: bool = True,
        max_length: int | None = None,
        too_long: TooLong = "truncate",
        bucket: bool | None = None,
        pad_id: int | None = None,
        window_bytes: int = _STREAM_WINDOW_BYTES,
    ) -> Self:
        """Make padded batches of dict items, as `ShardDataset` does with the same options.

        For a padding-free layout with several sides and a `max_length`, this call reads the first
        samples of files, a list or a dataset, to derive each side's width.

        Args:
            max_tokens: The maximum number of tokens in a tensor of a batch, padding included.
            batch_size: The maximum number of rows in a batch.
            layout: Defines the tensors of a batch.
            shuffle: Whether to shuffle the samples and the batches of each window.
            max_length: The maximum number of tokens in a row.
            too_long: Whether to "truncate" or "drop" a sample that exceeds `max_length`.
            bucket: Whether to batch samples of similar lengths. By default the layout decides.
            pad_id: The padding id. By default that of the source, or else 0.
            window_bytes: The size of the samples that are sorted together.
        """
        options = BatchingConfig(
            max_tokens=max_tokens,
            batch_size=batch_size,
            shuffle=bool(shuffle),
            max_length=max_length,
            too_long=too_long,
            window_bytes=window_bytes,
            bucket=None if bucket is None else bool(bucket),
        )
        if not options.yields_batches:
            raise OptionError("bucket needs max_tokens or batch_size.")
        if too_long == "split":
            raise OptionError(
                'too_long="split" is for a ShardDataset. Split samples with flat_map.'
            )
        layout = resolve_layout(layout)
        if layout.apply_to_config(options).concatenates:
            raise OptionError(
                'pack="concatenate" is for a ShardDataset. Pass pack=True, and split long samples '
                "with flat_map."
            )
        is_contrastive = layout.apply_to_config(options).is_contrastive
        # Saved states contain the stage's name, so it is computed under fixed rules.
        recorded_options = layout.apply_to_config(replace(options, rules=STAGE_NAME_RULES))
        description = format_batching(layout, recorded_options.to_json())
        if is_contrastive and bucket:
            description += ", bucket=True"
        if pad_id is not None:
            pad_id = validate_int("pad_id", pad_id, 0, MAX_ID)
        max_window_samples = options.window_bytes // MIN_SAMPLE_BYTES + (batch_size or 0)
        stage = Stage(
            f"bucket({max_tokens or batch_size}, {compute_hex_hash(description.encode())[:8]})",
            add_side_totals(Bucketing(layout, options, pad_id), self._pipeline),
            shuffles=options.shuffle,
            makes_batches=True,
            max_buffered_items=2 * max_window_samples,
        )
        return self._add_stage(stage, layout)

    def endless(self, steps: int) -> Self:
        """Restart whenever the items are exhausted. An epoch is the next `steps` of each rank."""
        if self._pipeline.epoch_steps:
            raise OptionError("This stream is endless already.")
        return self._replace_pipeline(
            epoch_steps=validate_int("steps", steps, 1),
            repeated_stage_count=len(self._pipeline.stages),
        )

    def _add_stage(self, stage: Stage, layout: Layout | None = None) -> Self:
        return self._replace_pipeline(layout, stages=(*self._pipeline.stages, stage))

    def _replace_pipeline(self, layout: Layout | None = None, **changes: Any) -> Self:
        pipeline = replace(self._pipeline, **changes)
        layout = layout or self._epoch_reader.capabilities.layout
        epoch_reader = StreamEpochReader(pipeline, layout, self._epoch_reader.ranks)
        return copy_dataset(self, Cursor(_get_start_epoch(self)), epoch_reader)


def _get_start_epoch(dataset: ResumableDataset) -> int:
    """Return the first epoch of a stream that is derived from `dataset`."""
    cursor = get_cursor(dataset)
    start = cursor.get_next_start()
    if start.steps and cursor.restored_epoch is not None:
        raise StateError("A new stream would lose the restored position. Load the state into it.")
    return start.epoch
