"""`Update`: one rank's batches for an optimizer step, weighted by the tokens of all ranks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from shardstream.errors import OptionError
from shardstream.integrations import RankInfo
from shardstream.integrations.torch import find_process_group, get_collective_device
from shardstream.loader.items import Batch

_NO_PROCESS_GROUP = "It counts the tokens of all ranks, so start torch.distributed first."


class Update(Sequence[Batch]):
    """The batches that this rank takes for one optimizer step. Each has a `loss_weight`.

    Creating one runs an all-reduce, so all ranks must create theirs at the same step.

    Args:
        batches: This rank's batches.
        rank: The rank of this process.
        scale: Multiplies each weight, to cancel a framework's division of the loss.
    """

    def __init__(self, batches: list[Batch], rank: RankInfo, scale: float = 1) -> None:
        for item in batches:
            if not hasattr(item, "num_tokens"):
                raise OptionError(
                    f"An update is made of batches, not of a {type(item).__name__}. Give the data "
                    "max_tokens or batch_size, and let a transform return a dict."
                )
        self._batches = batches
        token_count = _sum_over_ranks(sum(batch.num_tokens for batch in batches), rank)
        self._token_count = token_count
        for batch in batches:
            if token_count is None:
                batch._loss_weight = _NO_PROCESS_GROUP
            else:
                # DDP and FSDP average the ranks' gradients, and `world_size` makes that a sum.
                batch._loss_weight = batch.num_tokens * rank.world_size * scale / (token_count or 1)

    @property
    def num_tokens(self) -> int:
        """The tokens that the loss is a mean of, over all ranks."""
        if self._token_count is None:
            raise OptionError(f"This update has no num_tokens. {_NO_PROCESS_GROUP}")
        return self._token_count

    @property
    def state(self) -> dict[str, Any]:
        """Where to resume after this update. It is the same on every rank."""
        return self._batches[-1].state

    def no_sync(self, model: Any) -> Iterator[Batch]:
        """Yield the batches, and synchronize gradients only for the last.

        Args:
            model: A DDP or FSDP model. Any other model is left unchanged.
        """
        for batch in self._batches[:-1]:
            with _disable_sync(model):
                yield batch
        yield self._batches[-1]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        return self._batches[index]


def _sum_over_ranks(count: int, rank: RankInfo) -> int | None:
    if rank.world_size == 1:
        return count
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = find_process_group(rank.members)
    total = torch.tensor(count, device=get_collective_device(group))
    dist.all_reduce(total, group=group)
    # If the model is split, the group has several ranks with the same data, and each has added it.
    return int(total) * rank.world_size // dist.get_world_size(group)


def _disable_sync(model: Any) -> AbstractContextManager[object]:
    if hasattr(model, "set_requires_gradient_sync"):
        return _disable_fsdp2_sync(model)
    return getattr(model, "no_sync", nullcontext)()


@contextmanager
def _disable_fsdp2_sync(model: Any) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)
