"""The quantiles and bins of sample lengths, as `info` and `report` show them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.ragged import Array


class LengthDistribution(NamedTuple):
    """A bin is its first length, its last length and its sample count."""

    sample_count: int
    min_length: int
    median: int
    p99: int
    max_length: int
    bins: list[tuple[int, int, int]]


def summarize_lengths(lengths: Array, counts: Array, max_bins: int) -> LengthDistribution:
    """Summarize `counts[i]` samples of each ascending `lengths[i]`.

    Up to the 99th percentile there are at most `max_bins` bins, of equal width. One more takes the
    outliers, which would otherwise compress all other samples into the first bin.
    """
    cumulative_counts = counts.cumsum()
    sample_count = int(cumulative_counts[-1])
    quantile_counts = np.maximum(np.array([0, 0.5, 0.99, 1]) * sample_count, 1)
    quantiles = lengths[cumulative_counts.searchsorted(quantile_counts)]
    min_length, median, p99, max_length = quantiles.tolist()
    bin_width = (p99 - min_length) // max_bins + 1
    starts = range(min_length, min(p99 + bin_width, max_length) + 1, bin_width)
    bins = [
        (start, stop - 1, int(counts[(lengths >= start) & (lengths < stop)].sum()))
        for start, stop in pairwise([*starts, max_length + 1])
    ]
    return LengthDistribution(sample_count, min_length, median, p99, max_length, bins)
