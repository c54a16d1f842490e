"""Swapping samples between steps so that no text occurs twice in one, on any of its ranks.

A loss that gathers negatives from all ranks compares every row of a step with every other. All
ranks hold the same window, so each derives the same swaps with no communication.
"""

from typing import NamedTuple

import numpy as np

from shardstream.plan.batcher import StepBatches
from shardstream.plan.fill import FillSamples, swap_between_steps
from shardstream.plan.padding_free import Budgets
from shardstream.plan.rng import Draw
from shardstream.ragged import Array, ceil_div, compute_offsets, concatenate_ranges

# The search ends after this many rounds that find no fewer copies to move.
_MAX_STALLED_ROUNDS = 24
_PAIRS_PER_ROUND = 2**13
# The partners that one sample tries in a round.
_MAX_PARTNERS = 32


class Separation(NamedTuple):
    order: Array  # of the window's arranged samples
    repeat_count: int  # the copies that still share a step with the same text


def separate_steps(hashes: Array, sources: Array, batches: StepBatches, draw: Draw) -> Separation:
    """Return an order in which each text's copies are spread evenly over the steps.

    `hashes[f, i]` is a hash of text `f` of sample `i`. A sample is swapped only with one of the
    same value in `sources`. Samples outside `batches` do not move. `draw` picks the swaps to try.
    """
    order = np.arange(len(sources))
    indices = concatenate_ranges(batches.starts, batches.sizes)
    _, steps, step_batch_counts = np.unique(batches.steps, return_inverse=True, return_counts=True)
    steps = steps.repeat(batches.sizes)
    sources = sources[indices].astype(np.int64)
    texts = _assign_text_ids(hashes[:, indices])
    swaps = _spread_copies(texts, steps, len(step_batch_counts), sources, draw)
    step_texts = _assign_text_ids(texts[:, swaps] * len(step_batch_counts) + steps)
    repeat_count = step_texts.size - len(np.unique(step_texts))
    if repeat_count:
        # Copies that must share a step can still be in different batches.
        batch_ids = np.arange(len(batches.sizes)).repeat(batches.sizes)
        pools = sources * len(step_batch_counts) + steps
        batch_count = int(step_batch_counts.max())
        swaps = swaps[_spread_copies(step_texts, batch_ids, batch_count, pools, draw)]
    order[indices] = indices[swaps]
    return Separation(order, repeat_count)


def separate_filled_steps(
    hashes: Array, sources: Array, batches: StepBatches, lengths: Array, budgets: Budgets
) -> Separation:
    """Like `separate_steps`, but swaps keep the `lengths`, by sample and side, within `budgets`."""
    by_step = np.lexsort((sources[batches.starts], batches.steps))
    sizes = batches.sizes[by_step]
    indices = concatenate_ranges(batches.starts[by_step], sizes)
    step_values, steps = np.unique(batches.steps[by_step], return_inverse=True)
    texts = _assign_text_ids(hashes[:, indices])
    samples = FillSamples(lengths[indices], sources[indices].astype(np.int64), text_hashes=texts)
    swaps = swap_between_steps(samples, sizes, steps, budgets)
    step_texts = texts[:, swaps] * len(step_values) + steps.repeat(sizes)
    order = np.arange(len(sources))
    order[indices] = indices[swaps]
    return Separation(order, step_texts.size - len(np.unique(step_texts)))


def _assign_text_ids(hashes: Array) -> Array:
    """Return dense ids. A text that one sample has twice counts once: no swap changes that."""
    texts = np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
    for field in range(1, len(texts)):
        is_copy = (texts[:field] == texts[field]).any(0)
        texts[field, is_copy] = texts.max() + 1 + np.arange(np.count_nonzero(is_copy))
    return texts


class _Occupancy:
    """The number of copies of each repeated text in each group, as `groups` is now."""

    def __init__(self, texts: Array, groups: Array, group_count: int) -> None:
        totals = np.bincount(texts.ravel())
        self._texts = texts
        self._groups = groups
        self._stride = len(totals)
        # A text's limit is its mean count in a group, rounded up.
        self._limits = np.asarray(ceil_div(totals, group_count))[texts]
        fields, self._samples = np.nonzero(totals[texts] > 1)
        self._repeated_texts = texts[fields, self._samples]
        self.recount()

    def recount(self) -> None:
        self._keys = np.sort(self._groups[self._samples] * self._stride + self._repeated_texts)

    def count_excess(self, samples: Array, groups: Array) -> Array:
        """Return, for each text of those samples, its copies in `groups` beyond the limit."""
        keys = groups * self._stride + self._texts[:, samples]
        counts = self._keys.searchsorted(keys, "right") - self._keys.searchsorted(keys)
        return np.asarray(counts - self._limits[:, samples])

    def score_move(self, samples: Array, destinations: Array) -> Array:
        """Return the change in excess copies if each sample alone moved to its destination."""
        added = self.count_excess(samples, destinations) >= 0
        removed = self.count_excess(samples, self._groups[samples]) > 0
        return np.asarray(added.sum(0) - removed.sum(0))


def _spread_copies(
    texts: Array, groups: Array, group_count: int, pools: Array, draw: Draw
) -> Array:
    """Return the sample for each index, so that no group has too many copies of a text.

    Index `i` lies in `groups[i]`. Swaps stay within a pool, which has `group_count` groups.
    """
    groups = groups.copy()
    indices = np.arange(len(groups))  # by sample, as `groups` is from here on
    occupancy = _Occupancy(texts, groups, group_count)
    _, pools, pool_sizes = np.unique(pools, return_inverse=True, return_counts=True)
    by_pool = np.argsort(pools, kind="stable")
    pool_starts = compute_offsets(pool_sizes)
    candidates = np.arange(len(groups))
    min_candidate_count = len(groups) + 1
    stalled_rounds = 0
    while stalled_rounds < _MAX_STALLED_ROUNDS:
        candidates = candidates[(occupancy.count_excess(candidates, groups[candidates]) > 0).any(0)]
        if not len(candidates):
            break
        stalled_rounds += 1
        if len(candidates) < min_candidate_count:
            min_candidate_count = len(candidates)
            stalled_rounds = 0
        # If all copies in a group moved at once, they would overshoot.
        movers = candidates[draw(len(candidates)) % 2 == 0]
        if not len(movers):
            continue
        partner_count = int(np.clip(_PAIRS_PER_ROUND // len(movers), 1, _MAX_PARTNERS))
        movers = movers.repeat(partner_count)
        bits = (draw(len(movers)) >> 1).astype(np.int64)
        partners = by_pool[pool_starts[pools[movers]] + bits % pool_sizes[pools[movers]]]
        pairs = _choose_swaps(occupancy, groups, movers, partners)
        groups[pairs] = groups[pairs[:, ::-1]]
        indices[pairs] = indices[pairs[:, ::-1]]
        occupancy.recount()
        # Only a sample that has moved can have made a new excess.
        candidates = np.union1d(candidates, pairs)
    return np.argsort(indices)


def _choose_swaps(occupancy: _Occupancy, groups: Array, movers: Array, partners: Array) -> Array:
    """Return disjoint pairs whose swap helps the mover, and adds no excess in total."""
    mover_scores = occupancy.score_move(movers, groups[partners])
    scores = mover_scores + occupancy.score_move(partners, groups[movers])
    accepted = np.flatnonzero((mover_scores < 0) & (scores <= 0))
    accepted = accepted[np.argsort(scores[accepted], kind="stable")]
    accepted = accepted[np.unique(movers[accepted], return_index=True)[1]]
    pairs = np.stack([movers[accepted], partners[accepted]], 1)
    is_first_use = np.zeros(pairs.size, bool)
    is_first_use[np.unique(pairs, return_index=True)[1]] = True
    return np.asarray(pairs[is_first_use.reshape(-1, 2).all(1)])
