"""Gathering negatives from ranks whose padding-free batches have different sample counts.

A loss expects equally many rows from every rank, and finds its own at `rank * row_count`. Here it
gets the rank 0, and its own rows before the real rows of the other ranks. The order of negatives
does not affect a loss.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from sentence_transformers.util import all_gather, all_gather_with_grad


def find_gathering_modules(loss: Any) -> list[ModuleType]:
    """Return the modules of the classes of `loss` that import the functions to replace."""
    modules = [sys.modules[loss_class.__module__] for loss_class in type(loss).__mro__]
    return [
        module for module in modules if {"all_gather_with_grad", "get_rank"} <= vars(module).keys()
    ]


@contextmanager
def gather_real_rows(
    losses: Sequence[Any], row_count: int, max_row_count: int, device: torch.device
) -> Iterator[None]:
    """Make `losses` gather the first `row_count` rows of each rank. All ranks must call this."""
    if not losses:
        yield
        return
    row_counts = all_gather(torch.tensor([row_count], device=device))
    row_counts[dist.get_rank()] = 0
    is_remote = torch.arange(max_row_count, device=device) < row_counts[:, None]
    remote_indices = is_remote.flatten().nonzero()[:, 0]

    def gather_rows(rows: torch.Tensor) -> torch.Tensor:
        blank_rows = rows.new_zeros(max_row_count - len(rows), *rows.shape[1:])
        all_rows = all_gather_with_grad(torch.cat([rows, blank_rows]))
        return torch.cat([rows, all_rows[remote_indices]])

    with ExitStack() as stack:
        for module in {module for loss in losses for module in find_gathering_modules(loss)}:
            stack.enter_context(patch.object(module, "all_gather_with_grad", gather_rows))
            stack.enter_context(patch.object(module, "get_rank", lambda: 0))
        yield
