"""Lhotse's synchronised buckets."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from lhotse.cut.text import TextExample
from lhotse.dataset import DynamicBucketingSampler, TokenConstraint
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets

from tools.bench.jobs import Figures
from tools.bench.work import compute_utilization

_STEPS = 100  # it would take many minutes over an epoch, whose uneven end only counts against it


@dataclass(frozen=True)
class _Examples:
    """A rank's shard, created lazily since the sampler reads only its start."""

    lengths: list[int]
    rank: int
    rank_count: int

    def __iter__(self) -> Iterator[TextExample]:
        for index in range(self.rank, len(self.lengths), self.rank_count):
            yield TextExample(str(index), range(self.lengths[index]))


def measure_busy_fraction(lengths: str, ranks: int, buckets: int, **size: int) -> Figures:
    """Each rank has its own shard and sampler, which is the set-up that `sync_buckets` is for."""
    sides = np.load(lengths)
    max_lengths = sides.max(0).tolist()
    limit = TokenConstraint(size.get("max_tokens"), size.get("batch_size"))
    bins = estimate_duration_buckets(
        islice(_Examples(max_lengths, 0, 1), 50_000), buckets, constraint=limit
    )

    def list_batches(rank: int) -> Any:
        sampler = DynamicBucketingSampler(
            _Examples(max_lengths, rank, ranks),
            constraint=limit,
            duration_bins=bins,
            shuffle=True,
            seed=rank,
        )
        return [
            sides[:, [int(example.text) for example in batch]] for batch in islice(sampler, _STEPS)
        ]

    return compute_utilization(list(map(list_batches, range(ranks))))
