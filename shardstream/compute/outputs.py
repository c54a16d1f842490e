"""`collect_outputs`, which returns a function's result for each sample."""

from collections.abc import Callable, Container, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch

from shardstream.compute.batches import BatchPass, take_real_rows
from shardstream.compute.ranks import RankGroup
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.read.dataset import ShardDataset


def collect_outputs(
    dataset: ShardDataset | Loader,
    function: Callable[[Batch], Any],
    *,
    run_fillers: bool = False,
    progress: bool = True,
) -> list[Any]:
    """Run `function` on the batches of all ranks, and return each sample's result in write order.

    Call it on every rank. Each gets the whole list, which has no item for a sample that the dataset
    drops. The position of `dataset` does not move.

    Args:
        dataset: A `ShardDataset` that yields batches, or a `Loader` of one, whose device, workers
            and transform apply.
        function: Maps a batch to one result for each of `batch.indices`: a list, an array or a
            tensor. A dict or a tuple of those gives each sample a dict or a tuple. The unused rows
            of a fixed shape are discarded.
        run_fillers: Call `function` for fillers too, and discard those results. A model that is
            sharded over the ranks needs that.
        progress: Show progress on standard error.
    """
    batch_pass = BatchPass(dataset, "collect_outputs")
    parts = []
    with RankGroup(batch_pass.ranks, spans_replicas=False) as group:
        with closing(batch_pass.iterate(progress and group.is_leader)) as batches:
            for batch in batches:
                if batch.is_filler and not run_fillers:
                    continue
                row_limits = batch_pass.get_row_limits(batch)
                result = function(batch)
                if not (batch.is_filler or group.is_replica):
                    parts.append((batch.indices, _take_columns(result, batch, row_limits)))
        # Whole batches are sent, because pickling one row of a tensor copies all of it.
        parts = [part for rank_parts in group.gather(parts) for part in rank_parts]
    outputs = [output for _, result in parts for output in _split_rows(result)]
    order = np.argsort(np.concatenate([indices for indices, _ in parts]), kind="stable")
    return [outputs[row] for row in order.tolist()]


def _take_columns(result: Any, batch: Batch, row_limits: Container[int]) -> Any:
    """Return `result` with only the rows of samples, and with its tensors on the CPU."""
    if isinstance(result, Mapping) and result:
        return {key: _take_columns(value, batch, row_limits) for key, value in result.items()}
    if isinstance(result, tuple) and result:
        return tuple(_take_columns(value, batch, row_limits) for value in result)
    rows = take_real_rows(result, batch, row_limits, "The function's result")
    if isinstance(rows, np.ndarray):
        return rows.copy()
    if isinstance(rows, torch.Tensor):
        return rows
    return [
        row.detach().to("cpu", copy=True) if isinstance(row, torch.Tensor) else row for row in rows
    ]


def _split_rows(result: Any) -> list[Any]:
    if isinstance(result, dict):
        rows = zip(*map(_split_rows, result.values()), strict=True)
        return [dict(zip(result, row, strict=True)) for row in rows]
    if isinstance(result, tuple):
        return list(zip(*map(_split_rows, result), strict=True))
    if getattr(result, "ndim", 0) == 1:
        return list(result.tolist())
    return list(result)
