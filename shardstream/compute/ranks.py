"""The few exchanges between the processes that compute results together."""

from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from shardstream.errors import OptionError
from shardstream.integrations.torch import find_process_group
from shardstream.loader.ranks import RankResolver

# Ranks wait while the slowest finishes and while the leader commits. A rank that dies closes its
# connections, so the others do not wait for this.
_TIMEOUT = timedelta(days=7)


class RankGroup:
    """The processes that read a dataset together. All must make the same calls.

    Args:
        ranks: Determines the dataset's rank.
        spans_replicas: With a dataset that has a `process_group`, whether the processes outside it
            take part too. Under model parallelism, they read the same samples.

    Attributes:
        is_leader: Whether this is the one process that reports progress and commits.
        is_replica: Whether an earlier process reads the same samples as this one.
    """

    def __init__(self, ranks: RankResolver, spans_replicas: bool) -> None:
        rank = ranks.resolve()
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if rank.world_size > 1 and not has_peers:
            raise OptionError(
                f"The dataset is split between {rank.world_size} ranks, which must exchange their "
                "results.",
                remedy="Call torch.distributed.init_process_group first, or pass world_size=1.",
            )
        self._group: Any = None
        self._owns_group = False
        reads_alone = ranks.explicit_rank and rank.world_size == 1 and not rank.members
        if has_peers and rank.members and not spans_replicas:
            self._group = find_process_group(rank.members)
        if has_peers and self._group is None and not reads_alone:
            # The default group may need a GPU, and its timeout is a few minutes.
            self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            self._owns_group = True
        process_index = 0 if self._group is None else dist.get_rank(self._group)
        data_ranks = self.gather(rank.rank)
        self.is_leader = process_index == 0
        self.is_replica = data_ranks.index(rank.rank) < process_index

    def gather[T](self, value: T) -> list[T]:
        """Wait for all processes, and return the `value` of each."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, group=self._group)
        return values

    def run_on_leader[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the leader. Return its result, or raise its error, everywhere."""
        if self._group is None:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an error, the closed connections make the other processes raise, and not wait.
        if self._owns_group:
            dist.destroy_process_group(self._group)
        self._group = None
