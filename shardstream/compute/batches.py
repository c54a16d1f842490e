"""One pass over a dataset's batches, and the rows of a function's results."""

import sys
import time
from collections.abc import Container, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
lazy from rich.console import Console
lazy from rich.progress import track

from shardstream.errors import InputError, OptionError
from shardstream.loader.dataset import copy_dataset
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.plan.cursor import Cursor
from shardstream.ragged import Array
from shardstream.read.dataset import ShardDataset
from shardstream.read.epoch_reader import ShardEpochReader
from shardstream.read.reader import DatasetReader, get_dataset_reader
from shardstream.sources.view import View

_LOG_INTERVAL_SECONDS = 60
# With a budget that no batch reaches, batches of a fixed size are bucketed without shuffling.
_UNLIMITED_TOKENS = 2**30


class BatchPass:
    """Reads each sample of a dataset once, without moving the position of the dataset or a Loader.

    Args:
        source: A `ShardDataset`, or a `Loader` of one, whose device, workers and transform apply.
        caller: The name of the public function, for messages.
    """

    def __init__(self, source: ShardDataset | Loader, caller: str) -> None:
        loader = source if isinstance(source, Loader) else None
        dataset = loader.dataset if loader else source
        if not isinstance(dataset, ShardDataset):
            raise OptionError(
                f"{caller} takes a ShardDataset or a Loader of one, got a {type(dataset).__name__}."
            )
        self.reader = get_dataset_reader(dataset)
        options = self.reader.options
        if not options.yields_batches:
            raise OptionError(f"{caller} needs batches. Give the dataset max_tokens or batch_size.")
        if self.reader.inputs.mix:
            raise OptionError(
                f"A Mix repeats and omits samples, and {caller} takes each once.",
                remedy="Call it for each source.",
            )
        if options.too_long == "split":
            raise OptionError(
                f'{caller} takes one result for each sample, and too_long="split" would give one '
                "for each piece.",
                remedy='Pass too_long="truncate".',
            )
        if options.concatenates:
            raise OptionError(
                f'{caller} takes one result for each sample, and pack="concatenate" would give one '
                "for each piece.",
                remedy="Pass pack=True.",
            )
        self.reader.check_sources()
        self.ranks = dataset._epoch_reader.ranks
        self._dataset = dataset
        self._loader = loader
        self._caller = caller

    def iterate(self, shows_progress: bool, mask: Array | None = None) -> Generator[Batch]:
        """Yield this rank's batches. `mask` selects among the stored samples of one dataset."""
        loader = self._create_loader(self._create_reader(mask))
        with closing(iter(loader)) as batches:  # type: ignore[type-var]
            tracked: Iterator[Any] = batches
            if shows_progress:
                tracked = _report_progress(batches, loader.steps_left(), self._caller)
            for batch in tracked:
                if not isinstance(batch, Batch):
                    raise OptionError(
                        f"The Loader's transform returned a {type(batch).__name__}, which has no "
                        "indices. Let it return a dict."
                    )
                yield batch

    def get_row_limits(self, batch: Batch) -> Container[int]:
        """Return the row counts that a result may have. Call it before `batch` is changed."""
        sample_count = len(batch.indices)
        if self.reader.options.pack and not self.reader.options.padding_free:
            # A packed row may end in a segment of padding, so segment `i` need not be sample `i`.
            return {sample_count}
        # A batch of a fixed shape has more segments, or more rows, than samples.
        for key, value in batch.items():
            if key.endswith("cu_seq_lens_q"):
                return range(sample_count, len(value))
        tensors = [value for value in batch.values() if getattr(value, "ndim", 0) > 1]
        rows_per_sample = self.reader.options.rows_per_sample
        row_counts = {len(tensor) // rows_per_sample for tensor in tensors}
        return {sample_count, *(count for count in row_counts if count > sample_count)}

    def _create_reader(self, mask: Array | None) -> DatasetReader:
        reader = self.reader
        # In write order, the results of a window are adjacent, and so are cheap to merge.
        options = replace(
            reader.inputs.options, shuffle=False, drop_last=False, global_batches=None
        )
        is_bucketed = reader.options.buckets and not reader.options.sizes_by_length
        if is_bucketed and not reader.options.pad_to:
            options = replace(options, max_tokens=_UNLIMITED_TOKENS)
        resolved = reader.resolved
        if mask is not None:
            [[view]] = resolved.members
            assert isinstance(view, View)
            if not mask.all():
                resolved = replace(resolved, members=[[view.select(mask)]])
        return DatasetReader(replace(reader.inputs, options=options), resolved)

    def _create_loader(self, reader: DatasetReader) -> Loader:
        capabilities = replace(
            self._dataset._epoch_reader.capabilities,
            continues_after_break=False,
            step_multiple=1,
            global_batches=None,
        )
        epoch_reader = ShardEpochReader(reader, capabilities, self.ranks)
        dataset = copy_dataset(self._dataset, Cursor(0), epoch_reader)
        dataset._set_reader(reader)
        if not self._loader:
            return Loader(dataset)
        prefetcher = self._loader._prefetcher
        return Loader(
            dataset,
            num_workers=prefetcher.worker_count,
            transform=prefetcher.transform,
            device=prefetcher.device,
            pin_memory=prefetcher.should_pin,
            multiprocessing_context=prefetcher.context,
        )


def take_real_rows(values: Any, batch: Batch, row_limits: Container[int], subject: str) -> Any:
    """Return the rows of `values` that belong to samples. `subject` names them in errors."""
    sample_count = len(batch.indices)
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    if not is_sized or isinstance(values, str | bytes | set | dict):
        raise InputError(
            f"{subject} is {values!r:.60}, and must have one value for each of the batch's "
            f"{sample_count:,} sample(s).",
            remedy="Return a list, an array or a tensor.",
        )
    if len(values) not in row_limits:
        raise InputError(
            f"{subject} has {len(values):,} rows, and the batch has {sample_count:,} sample(s).",
            remedy="Return one row for each of batch.indices.",
        )
    if isinstance(values, torch.Tensor):
        # A copy: CUDA graphs reuse their outputs, and a view would keep a larger tensor alive.
        return values[:sample_count].detach().to("cpu", copy=True)
    return values[:sample_count]


def _report_progress(batches: Iterator[Any], step_count: int, title: str) -> Iterator[Any]:
    if sys.stderr.isatty():
        yield from track(batches, title, step_count, console=Console(stderr=True), transient=True)
        return
    # A job's log gets a line now and then, and none from a short run.
    last_time = time.monotonic()
    for step, batch in enumerate(batches):
        if time.monotonic() - last_time >= _LOG_INTERVAL_SECONDS:
            last_time = time.monotonic()
            print(f"{title}: step {step:,} of {step_count:,}", file=sys.stderr, flush=True)
        yield batch
