"""Determining the rank and the worker of this process."""

import os
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardstream.errors import OptionError, validate_int
from shardstream.integrations import RankInfo, list_frameworks
from shardstream.loader.worker_start import ParentValue


class Worker(NamedTuple):
    """One of a rank's worker processes or, if `count` is 0, the rank's main process.

    Attributes:
        id: The index of the worker within its rank.
        count: The number of workers on each rank.
    """

    id: int = 0
    count: int = 0  # type: ignore[assignment]

    @property
    def lane_count(self) -> int:
        """The lanes of each rank. Without workers, the main process reads one."""
        return max(self.count, 1)


class ShardingOverride(NamedTuple):
    """The settings that a stream imposes on any dataset that its source iterates.

    Attributes:
        rank: The dataset yields this rank's data as one lane. With None, it shards as usual.
        epoch: The epoch to read unless the user has set one. With None, the dataset's epoch.
        version: The state version of the stream.
    """

    rank: RankInfo | None
    epoch: int | None
    version: int


SHARDING_OVERRIDE: ContextVar[ShardingOverride | None] = ContextVar(
    "sharding_override", default=None
)


def get_rank_override() -> RankInfo | None:
    """Return the rank that an enclosing stream assigns to the datasets in its source."""
    override = SHARDING_OVERRIDE.get()
    if override is None:
        return None
    return override.rank


def get_current_worker() -> Worker:
    """Return the DataLoader worker that this process is, unless a stream overrides sharding."""
    if get_rank_override():
        return Worker()
    worker_info = get_worker_info()
    if worker_info is None:
        return Worker()
    return Worker(worker_info.id, worker_info.num_workers)


@dataclass(frozen=True)
class RankResolver:
    """Takes the rank from arguments, a framework, torch.distributed or the environment, in turn.

    Attributes:
        explicit_rank: The rank from the dataset's arguments, if there is one.
    """

    explicit_rank: RankInfo | None

    @classmethod
    def from_arguments(cls, rank: int | None, world_size: int | None, process_group: Any) -> Self:
        """Validate a dataset's `rank`, `world_size` and `process_group` arguments."""
        if process_group is not None:
            if rank is not None or world_size is not None:
                raise OptionError("Pass either process_group, or rank and world_size.")
            if dist.get_rank(process_group) < 0:
                raise OptionError("This process is not in process_group. Pass one that it is in.")
            # The group itself cannot be pickled for workers.
            members = tuple(dist.get_process_group_ranks(process_group))
            return cls(RankInfo(dist.get_rank(process_group), len(members), members))
        if world_size is None and rank is not None:
            raise OptionError(f"rank={rank} needs world_size, the number of ranks.")
        if rank is None and world_size not in (None, 1):
            raise OptionError(f"world_size={world_size} needs this process's rank.")
        if world_size is None:
            return cls(None)
        return cls(_validate_rank("rank", rank or 0, "world_size", world_size))

    def resolve(self) -> RankInfo:
        """Return the current rank. It is not cached: frameworks start torch.distributed late."""
        override = get_rank_override()
        explicit = self.explicit_rank
        if override and explicit and explicit.world_size not in (1, override.world_size):
            raise OptionError(
                f"This data is split {explicit.world_size} ways, and the Stream around it would "
                'split it again. Pass split="workers" to that Stream.'
            )
        return explicit or override or _LAUNCHED_RANK.get()


def _find_launched_rank() -> RankInfo:
    if dist.is_available() and dist.is_initialized():
        # If several ranks share one model, only the framework knows which of them share data.
        for framework in list_frameworks():
            data_parallel_rank = framework.get_data_parallel_rank()
            if data_parallel_rank:
                return data_parallel_rank
        return RankInfo(dist.get_rank(), dist.get_world_size())
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE") or "1"
    if world_size == "1":
        return RankInfo(0, 1)
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise OptionError(
            f"The environment has WORLD_SIZE={world_size!r} and RANK={rank!r}, so this process's "
            "rank is unknown. Start torch.distributed first, or pass rank and world_size."
        )
    return _validate_rank("RANK", int(rank), "WORLD_SIZE", int(world_size))


_LAUNCHED_RANK = ParentValue("rank", _find_launched_rank)


def _validate_rank(rank_name: str, rank: int, size_name: str, world_size: int) -> RankInfo:
    rank_info = RankInfo(validate_int(rank_name, rank, 0), validate_int(size_name, world_size, 1))
    if rank >= world_size:
        raise OptionError(f"{rank_name}={rank} must be less than {size_name}={world_size}.")
    return rank_info
