"""A Loader's workers: what each one produces, and the two ways to start them."""

import copyreg
import io
import multiprocessing
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from shardstream.errors import ShardstreamError
from shardstream.integrations import RankInfo
from shardstream.integrations.multiprocessing import follow_parent
from shardstream.integrations.torch import ExceptionWrapper, run_workers, seed_as_worker
from shardstream.loader.dataset import ResumableDataset, get_epoch_reader, iter_lane
from shardstream.loader.items import reduce_tensor
from shardstream.loader.ranks import Worker, get_current_worker
from shardstream.loader.transform import SeededTransform
from shardstream.loader.worker_start import ResultPickler, WorkerArgument
from shardstream.plan.cursor import Cursor
from shardstream.storage.threads import StopRequested, stop_when

# The pickled chunks of all workers in round-robin order, and a function that interrupts them.
type RunningWorkers = tuple[Iterator[bytes], Callable[[], None]]

_EXIT_TIMEOUT_SECONDS = 3.0


@dataclass
class ChunkProducer(WorkerArgument, IterableDataset[bytes]):
    """Reads a lane in chunks: a transfer between threads or processes costs more than a batch.

    Attributes:
        dataset: The dataset to read.
        start: The cursor to read from.
        rank: The rank whose lanes are read.
        transform: Applied to each item, in worker processes only.
        stop_flag: One boolean. It is a tensor so that workers of any start method can share it.
    """

    dataset: ResumableDataset
    start: Cursor
    rank: RankInfo
    transform: SeededTransform | None
    stop_flag: torch.Tensor

    def _is_starting_worker(self) -> bool:
        return True

    def stop(self) -> None:
        """End the current chunk at its next item, so that a slow transform does not delay exit."""
        self.stop_flag.numpy()[0] = True

    def iter_chunks(self, worker: Worker) -> Generator[list[Any]]:
        """Yield the lane of `worker` as lists of items."""
        # A memoryview is read for each item, and is much faster to index than a tensor.
        stop_flag = self.stop_flag.numpy().data
        max_chunk_size = get_epoch_reader(self.dataset).capabilities.chunk_size
        lane = iter_lane(self.dataset, self.start, self.rank, worker)
        items: Iterator[Any] = takewhile(lambda _: not stop_flag[0], lane)
        if self.transform and worker.count:
            items = self.transform.apply(items, worker)
        # Chunks start small, so that the first step does not wait for a full one.
        chunk_size = 1
        try:
            while True:
                chunk = list(islice(items, chunk_size))
                if not chunk:
                    return
                yield chunk
                chunk_size = min(2 * chunk_size, max_chunk_size)
        finally:
            # A subclass's `__iter__` may return any iterator.
            if hasattr(lane, "close"):
                lane.close()

    def iter_pickled_chunks(self, worker: Worker) -> Iterator[bytes]:
        """Yield the chunks of `worker` as bytes. torch would use a descriptor for each tensor."""
        chunks = self.iter_chunks(worker)
        stop_flag = self.stop_flag.numpy().data
        while True:
            try:
                # This also interrupts a read that is retrying through a storage outage.
                with stop_when(lambda: bool(stop_flag[0])):
                    chunk = next(chunks)
            except StopIteration, StopRequested:
                return
            buffer = io.BytesIO()
            pickler = ResultPickler(buffer, pickle.HIGHEST_PROTOCOL)
            pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce_tensor}
            pickler.dump(chunk)
            yield buffer.getvalue()

    def __iter__(self) -> Iterator[bytes]:
        return self.iter_pickled_chunks(get_current_worker())


def start_workers(
    producer: ChunkProducer, worker_count: int, context: str | BaseContext | None
) -> AbstractContextManager[RunningWorkers]:
    """Run `producer` in `worker_count` processes of the multiprocessing `context`, for a block."""
    capabilities = get_epoch_reader(producer.dataset).capabilities
    seed_values = [capabilities.seed, producer.start.epoch]
    # A replay must draw the same random numbers as the original run, so its seed omits the step.
    if not capabilities.resumes_by_replay:
        seed_values.append(producer.start.steps)
    seed = hash((*seed_values, producer.rank.rank))
    if capabilities.hides_workers:
        return _start_plain_workers(producer, worker_count, context, seed)
    return _start_data_loader_workers(producer, worker_count, context, seed)


@contextmanager
def _start_data_loader_workers(
    producer: ChunkProducer, worker_count: int, context: str | BaseContext | None, seed: int
) -> Iterator[RunningWorkers]:
    data_loader = DataLoader(
        producer,
        batch_size=None,
        num_workers=worker_count,
        multiprocessing_context=context,
        # Without one it draws from the global generator, and a resumed run would differ.
        generator=torch.Generator().manual_seed(seed),
    )
    with run_workers(data_loader) as chunks:
        yield chunks, producer.stop


@contextmanager
def _start_plain_workers(
    producer: ChunkProducer, worker_count: int, context: Any, seed: int
) -> Iterator[RunningWorkers]:
    """Start processes in which `get_worker_info()` is None, so that no source shards itself."""
    if isinstance(context, str | None):
        context = multiprocessing.get_context(context)
    workers: list[tuple[Any, Connection]] = []

    def terminate_workers() -> None:
        for process, _ in workers:
            process.terminate()

    try:
        for worker_id in range(worker_count):
            receiver, sender = context.Pipe(duplex=False)
            arguments = (producer, Worker(worker_id, worker_count), seed, sender)
            process = context.Process(target=_run_plain_worker, args=arguments, daemon=True)
            # The receiver sees the worker's death only if this process has closed the sender.
            with sender:
                process.start()
            workers.append((process, receiver))
        yield _receive_round_robin(workers), terminate_workers
    finally:
        terminate_workers()
        for process, _ in workers:
            process.join(_EXIT_TIMEOUT_SECONDS)
            process.kill()
            process.join()


def _receive_round_robin(workers: list[tuple[Any, Connection]]) -> Iterator[bytes]:
    unfinished = deque(workers)
    while unfinished:
        process, receiver = unfinished.popleft()
        try:
            message = receiver.recv()
        except EOFError, OSError:
            raise ShardstreamError(
                f"The worker with pid {process.pid} died. Use fewer workers if memory is short."
            ) from None
        if isinstance(message, ExceptionWrapper):
            message.reraise()
        # None is the end of a worker's lane.
        if message is not None:
            unfinished.append((process, receiver))
            yield message


def _run_plain_worker(
    producer: ChunkProducer, worker: Worker, seed: int, sender: Connection
) -> None:
    follow_parent()
    # A forked worker inherits the training program's handler, which may not exit.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    seed_as_worker(seed, worker.id)
    try:
        for chunk in producer.iter_pickled_chunks(worker):
            sender.send(chunk)
        sender.send(None)
    except Exception:
        # The main process may have closed the pipe already.
        with suppress(OSError):
            sender.send(ExceptionWrapper(where=f"in worker {worker.id}"))
