import numpy as np
import pytest

from shardstream.plan.batcher import ONE_BATCH, compute_greedy_slack
from shardstream.plan.rng import RandomPurpose, draw_random_bits, make_permutation
from shardstream.plan.shape import compute_greedy_sizes


@pytest.mark.parametrize("seed", range(200))
def test_histogram_sizes_match_greedy_batching_and_respect_their_bound(seed):
    rng = np.random.default_rng(seed)
    costs = np.exp(rng.normal(3, rng.uniform(0, 1.5), rng.integers(1, 400))).astype(int) + 1
    max_tokens = int(costs.max() * rng.uniform(1, 9))
    remaining = sorted(costs, reverse=True)
    expected = []
    while remaining:
        expected.append(min(len(remaining), max_tokens // remaining[0]))
        remaining = remaining[expected[-1] :]
    capacities = max_tokens // np.arange(costs.max() + 1).clip(1)
    assert compute_greedy_sizes(np.bincount(costs), capacities).tolist() == expected
    slack = compute_greedy_slack(capacities[costs]) / ONE_BATCH
    assert len(expected) <= np.ceil((1 / capacities[costs]).sum() + slack)


def test_permutations_are_uniform():
    bits = draw_random_bits(3 * 6000, 0, 0, RandomPurpose.BLOCKS).reshape(-1, 3)
    orders, counts = np.unique(make_permutation(bits), axis=0, return_counts=True)
    assert len(orders) == 6
    assert abs(counts - 1000).max() < 120
