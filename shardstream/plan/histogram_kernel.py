"""Histograms whose passes over all bins are compiled, which pays for the import in large data."""

from collections.abc import Callable
from functools import cache

import numpy as np

from shardstream.format.lengths import Histograms
from shardstream.plan.jit import compile_kernel
from shardstream.ragged import Array


class CompiledHistograms(Histograms):
    """It gives the same results as its base class."""

    def _add_counts(self, bin_slice: slice, totals: Array) -> None:
        kernel = _compile(_add_counts, self.costs.dtype.name, self.counts.dtype.name, 1)
        kernel(self.costs[bin_slice], self.counts[bin_slice], totals)

    def _sum_values(self, bin_slice: slice, block_starts: Array, value_by_cost: Array) -> Array:
        if value_by_cost.dtype != np.int64:
            return super()._sum_values(bin_slice, block_starts, value_by_cost)
        kernel = _compile(_sum_values, self.costs.dtype.name, self.counts.dtype.name, 3)
        costs = self.costs[bin_slice]
        sums = np.empty(len(block_starts), np.int64)
        bounds = np.append(block_starts, len(costs))
        kernel(costs, self.counts[bin_slice], bounds, np.array(value_by_cost), sums)
        return sums


def _add_counts(costs: Array, counts: Array, totals: Array) -> int:
    for index in range(len(costs)):
        totals[costs[index]] += np.int64(counts[index])
    return 0


def _sum_values(costs: Array, counts: Array, bounds: Array, values: Array, sums: Array) -> int:
    max_cost = np.uint64(len(values) - 1)
    for block in range(len(sums)):
        total = 0
        # Unsigned indices need no test for a negative value.
        for index in range(np.uint64(bounds[block]), np.uint64(bounds[block + 1])):
            total += values[min(np.uint64(costs[index]), max_cost)] * np.int64(counts[index])
        sums[block] = total
    return 0


@cache
def _compile(
    function: Callable[..., int], cost_dtype: str, count_dtype: str, int64_array_count: int
) -> Callable[..., int]:
    # The arrays of an index are read-only, and need not be aligned.
    arguments = [
        f"Array({dtype}, 1, 'C', readonly=True, aligned=False)"
        for dtype in (cost_dtype, count_dtype)
    ]
    arguments += ["int64[::1]"] * int64_array_count
    return compile_kernel(function, f"int64({', '.join(arguments)})")
