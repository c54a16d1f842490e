"""Preparing a rank's items ahead of its loop, in a thread or in workers, and in step order."""

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from multiprocessing.context import BaseContext
from typing import Any

import torch

from shardstream.integrations import RankInfo
from shardstream.loader.dataset import ResumableDataset, get_epoch_reader
from shardstream.loader.items import move_to_device, pin_memory, supports_async_copy
from shardstream.loader.protocol import Items
from shardstream.loader.ranks import Worker
from shardstream.loader.threads import prefetch_in_thread
from shardstream.loader.transform import SeededTransform
from shardstream.loader.workers import ChunkProducer, start_workers
from shardstream.plan.cursor import Cursor

# A stream may yield None as an item.
_MISSING = object()


@dataclass(frozen=True)
class Prefetcher:
    """The options of a `Loader` that determine how its items are prepared.

    Attributes:
        worker_count: The processes that read. With 0, a thread reads.
        transform: Applied to each item.
        should_pin: Pin each item, if there is an accelerator.
        device: Where `move_item` moves an item.
        context: The multiprocessing context of the workers, or its name.
    """

    worker_count: int
    transform: Callable[[Any], Any] | None
    should_pin: bool
    device: torch.device | None
    context: str | BaseContext | None

    def read(self, dataset: ResumableDataset, rank: RankInfo, start: Cursor) -> Items:
        """Yield the items of `dataset` for `rank` from `start` on, in step order.

        Closing the generator ends every thread and process that it started.
        """
        capabilities = get_epoch_reader(dataset).capabilities
        pin_item = self._make_pin_function()
        transform = None
        if self.transform:
            transform = SeededTransform(self.transform, capabilities, start.epoch, rank.rank)
        stop_flag = torch.zeros(1, dtype=torch.bool)
        producer = ChunkProducer(dataset, start, rank, transform, stop_flag)

        cleanup = ExitStack()
        chunks: Iterator[Any]
        if self.worker_count:
            stop_flag.share_memory_()  # type: ignore[no-untyped-call]
            workers = start_workers(producer, self.worker_count, self.context)
            chunks, interrupt = cleanup.enter_context(workers)
        else:
            chunks = cleanup.enter_context(closing(producer.iter_chunks(Worker())))
            interrupt = producer.stop

        if self.worker_count or transform is None:
            may_block = capabilities.may_block or self.worker_count > 0
            rounds = self._interleave_chunks(chunks, cleanup, pin_item)
            with closing(prefetch_in_thread(rounds, interrupt, may_block)) as prefetched:
                yield from chain.from_iterable(prefetched)
            return

        # The transform reseeds the global generators, which the training loop also draws from.
        # So without workers it runs in the consumer's thread, and pinning follows it there.
        rounds = self._interleave_chunks(chunks, cleanup, None)
        # A stream's stages may draw from those generators too, so they get no thread either.
        if not capabilities.resumes_by_replay:
            rounds = prefetch_in_thread(rounds, interrupt, capabilities.may_block)
        with closing(rounds):
            items = transform.apply(chain.from_iterable(rounds), Worker())
            if pin_item:
                items = map(pin_item, items)
            yield from items

    def move_item(self, item: Any) -> Any:
        """Return `item` with its tensors on `device`."""
        assert self.device
        moved = move_to_device(item, self.device, supports_async_copy(self.device))
        if isinstance(item, torch.Tensor):
            # `Tensor.to` drops attributes, such as `is_filler`.
            vars(moved).update(vars(item))
        return moved

    def _interleave_chunks(
        self, chunks: Iterator[Any], cleanup: ExitStack, pin_item: Callable[[Any], Any] | None
    ) -> Generator[list[Any]]:
        """Take one chunk from each worker at a time, and yield their items in step order."""
        # The thread that waits for the workers also ends them. Otherwise it could wait for a
        # worker that another thread has ended.
        with cleanup:
            while True:
                round_chunks = list(islice(chunks, max(self.worker_count, 1)))
                if not round_chunks:
                    return
                if self.worker_count:
                    round_chunks = [pickle.loads(chunk) for chunk in round_chunks]
                interleaved = chain.from_iterable(zip_longest(*round_chunks, fillvalue=_MISSING))
                items = [item for item in interleaved if item is not _MISSING]
                if pin_item:
                    items = [pin_item(item) for item in items]
                yield items

    def _make_pin_function(self) -> Callable[[Any], Any] | None:
        if not self.should_pin:
            return None
        if not supports_async_copy(torch.accelerator.current_accelerator(check_available=True)):
            return None
        if self.device and self.device.index is not None:
            return partial(_pin_on_device, self.device.index)
        return partial(_pin_on_device, torch.accelerator.current_device_index())


def _pin_on_device(device_index: int, item: Any) -> Any:
    # A new thread starts on device 0, where pinning would open a context for every rank.
    with torch.accelerator.device_index(device_index):
        return pin_memory(item)
