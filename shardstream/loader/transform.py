"""Running a user's transform with reproducible randomness, and keeping a batch's attributes."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from shardstream.format.wire import compute_hash
from shardstream.loader.items import Batch, Sample
from shardstream.loader.protocol import DatasetCapabilities
from shardstream.loader.ranks import Worker
from shardstream.ragged import ceil_div

# Saving and restoring the generators takes longer than reading a sample, so it is done at most
# this often for each chunk.
_MAX_SAVES_PER_CHUNK = 32


@dataclass(frozen=True)
class SeededTransform:
    """A user's function that runs with the global generators seeded for each item.

    Attributes:
        function: Takes an item, and returns its replacement.
        capabilities: Those of the dataset.
        epoch: The epoch that is read.
        rank: The rank that reads it.
    """

    function: Callable[[Any], Any]
    capabilities: DatasetCapabilities
    epoch: int
    rank: int

    def apply(self, items: Iterator[Any], worker: Worker) -> Iterator[Any]:
        """Yield the results for the `items` of `worker`, and restore the global generators."""
        steps = count(worker.id, worker.lane_count)
        group_size = ceil_div(self.capabilities.chunk_size, _MAX_SAVES_PER_CHUNK)
        while True:
            group = list(islice(items, group_size))
            if not group:
                return
            with _restore_generators():
                results = [self._transform_item(item, next(steps)) for item in group]
            yield from results

    def _seed_generators(self, item: Any, step: int) -> None:
        # A plan key identifies an item on any topology. A stream's item has only its step.
        key = None
        if not self.capabilities.resumes_by_replay:
            key = getattr(item, "_plan_key", None)
        if key is None:
            key = (self.rank, step)
        seed = compute_hash(repr((self.capabilities.seed, self.epoch, key)).encode())
        torch.default_generator.manual_seed(seed >> 32)
        np.random.seed(seed % 2**32)
        random.seed(seed)

    def _transform_item(self, item: Any, step: int) -> Any:
        self._seed_generators(item, step)
        if not isinstance(item, Batch | Sample):
            return self.function(item)
        layout = self.capabilities.layout
        # The function may change the batch in place, so these are taken first.
        original_num_tokens = getattr(item, "num_tokens", None)
        original_counts = None
        if layout and isinstance(item, Batch):
            original_counts = layout.recount_tokens(item)

        result = self.function(item)
        if type(result) is dict or (type(result) is type(item) and result is not item):
            # A new dict gets the item's attributes, apart from those that the function has set.
            result_attributes = getattr(result, "__dict__", {})
            result = type(item)(result)
            result.__dict__.update(vars(item), **result_attributes)

        batch = item
        if isinstance(result, Batch):
            batch = result
        if not layout or not isinstance(batch, Batch) or batch.is_filler:
            return result
        # A `num_tokens` that the function has set takes precedence.
        if batch.num_tokens == original_num_tokens:
            _update_token_counts(batch, original_counts, layout.recount_tokens(batch))
        return result


def _update_token_counts(
    batch: Batch, original: tuple[str, Any] | None, current: tuple[str, Any] | None
) -> None:
    """Update `batch.num_tokens` if the result of `Layout.recount_tokens` has changed."""
    if not current:
        return
    key, row_tokens = current
    if original:
        original_key, original_row_tokens = original
        # If the counted tensor was only renamed, its tokens still count.
        if key not in (original_key, "labels"):
            return
        if key == original_key and np.array_equal(original_row_tokens, row_tokens):
            return
    batch.num_tokens = int(row_tokens.sum())
    if hasattr(batch, "row_tokens"):
        batch.row_tokens = row_tokens


@contextmanager
def _restore_generators() -> Iterator[None]:
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state(legacy=False)
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
