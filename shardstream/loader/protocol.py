"""`EpochReader`: everything that the iterator and `Loader` require of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from shardstream.batch.layout import Layout
from shardstream.integrations import RankInfo
from shardstream.loader.ranks import RankResolver, Worker
from shardstream.plan.cursor import Cursor, StateCodec, Topology

type Items = Generator[Any]


@dataclass(frozen=True, kw_only=True)
class DatasetCapabilities:
    """The properties of a dataset that determine how it is iterated.

    Attributes:
        seed: Seeds the workers and `Loader`'s transform.
        layout: The layout of the batches, or None if the items are not known to be batches.
        chunk_size: The number of items that amortizes one transfer between threads or processes.
        continues_after_break: The next iteration continues one that the consumer left early.
            True for shuffled and endless data.
        step_multiple: The dataset's option of that name.
        global_batches: The dataset's option of that name.
        resumes_by_replay: A step is reached by reading all earlier items again, not by seeking.
        hides_workers: The source would shard itself again if torch reported a worker to it.
        may_block: A read may block indefinitely, as on a pipe.
        varies_by_epoch: The items or their order depend on the epoch.
    """

    seed: int
    layout: Layout | None
    chunk_size: int
    continues_after_break: bool
    step_multiple: int = 1
    global_batches: int | None = None
    resumes_by_replay: bool = False
    hides_workers: bool = False
    may_block: bool = False
    varies_by_epoch: bool = True


class EpochReader(ABC):
    """Reads a dataset from any cursor. It holds no position, so any number of loops can share it.

    `ShardDataset` and `Stream` each have one. An implementation provides three methods:
    `read_lane` starts an iterator at a cursor, `count_steps` says where that ends, and `describe`
    identifies the order in a saved state. The other methods have defaults.

    Args:
        capabilities: How the dataset must be iterated.
        ranks: Determines the rank of this process.
    """

    def __init__(self, capabilities: DatasetCapabilities, ranks: RankResolver) -> None:
        self.capabilities = capabilities
        self.ranks = ranks

    @abstractmethod
    def read_lane(
        self, start: Cursor, rank: RankInfo, worker: Worker, skip_count: int = 0
    ) -> Items:
        """Yield the items of `worker` on `rank` from `start` on, without the first `skip_count`."""

    @abstractmethod
    def count_steps(self, cursor: Cursor) -> int | None:
        """Return the steps from `cursor` to the end of its epoch, or None if that is unknown."""

    @abstractmethod
    def describe(self, cursor: Cursor) -> dict[str, Any]:
        """Return the JSON values that determine the order of `cursor`'s epoch."""

    def describe_for_ranks(self) -> dict[str, Any]:
        """Return JSON values that must be equal on all ranks, and that no state stores."""
        return {}

    def read_rank(
        self,
        start: Cursor,
        rank: RankInfo,
        worker_count: int,
        read_lanes: Callable[[Cursor], Items],
    ) -> Items:
        """Yield all of `rank`'s items from `start` on, for a `Loader` with `worker_count` workers.

        `read_lanes` runs `read_lane` from a cursor in each worker, and interleaves the results.
        """
        return read_lanes(start)

    def get_topology(self, rank: RankInfo, lane_count: int) -> Topology:
        """Return the topology of `rank.world_size` ranks with `lane_count` lanes each."""
        return Topology(rank.world_size, lane_count, self.capabilities.step_multiple)

    def check_start(self, start: Cursor) -> None:
        """Raise if no iteration may begin at `start`."""
        return

    def check_direct_iteration(self, start: Cursor, rank: RankInfo, worker: Worker) -> None:
        """Raise if `worker` on `rank` cannot read from `start` without a `Loader`."""
        return

    def prepare_loader(self) -> None:
        """Start whatever a new `Loader` needs before its first iteration."""
        return

    def dump_state(self, cursor: Cursor) -> dict[str, Any]:
        """Return `cursor` as the JSON value that users save."""
        return StateCodec(self.describe).dump(cursor)

    def load_state(self, state: Mapping[str, Any], strict: bool = True) -> Cursor:
        """Return the cursor of `state`. `strict` is as for `load_state_dict`."""
        return StateCodec(self.describe).load(state, strict)

    def count_rank_steps(self, cursor: Cursor, lane_count: int = 1) -> int:
        """Return the steps that this rank takes from `cursor` on, with `lane_count` lanes.

        Raises:
            TypeError: The number is unknown, which is how `len` reports that.
        """
        topology = self.get_topology(self.ranks.resolve(), lane_count)
        step_count = self.count_steps(cursor.with_topology(topology))
        if step_count is None:
            raise TypeError("A Stream has no len() unless it is endless(steps).")
        return step_count

    def count_update_steps(self) -> int:
        """Return the steps that each rank takes for one update."""
        return self.get_topology(self.ranks.resolve(), 1).step_multiple
