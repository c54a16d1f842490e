"""Filling padding-free batches with random samples, within a batch count that is known in advance.

The planner counts a window's batches with its reference fill, which depends only on which lengths
the window has. Each epoch tries random fills, with more effort each time. If none needs as few
batches, it takes the reference fill, so the count always suffices.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.plan.kernel_loading import load_kernels
from shardstream.plan.padding_free import Budgets
from shardstream.plan.rng import hash_integers, make_permutation
from shardstream.plan.shape import compute_greedy_sizes
from shardstream.ragged import Array, ceil_div, compute_offsets, sort_indices

_KERNEL_MODULE = "shardstream.plan.fill_kernel"
# The lookahead of each random fill. The reference fill has the first.
_LOOKAHEADS = (128, 512, 512, 2048, 2048, 2048)
# If a window has more batches than its tokens need, they are filled to the mean and this much.
_EVEN_FILL_PERMILLE = 1020


class Fill(NamedTuple):
    """Batch `b` takes the next `sizes[b]` of the samples at the indices `order`."""

    order: Array
    sizes: Array


@dataclass(frozen=True)
class FillSamples:
    """The samples of a window.

    Attributes:
        lengths: By sample and side. None exceeds its side's budget.
        pools: By sample. Batches take the samples pool by pool.
        separates_pools: Whether a batch must not have samples of two pools.
        text_hashes: By text and sample, if no batch should have a text twice.
    """

    lengths: Array
    pools: Array | None = None
    separates_pools: bool = False
    text_hashes: Array | None = None

    @property
    def groups(self) -> Array | None:
        """By sample, a value that all samples of a batch must share."""
        if self.separates_pools:
            return self.pools
        return None


def count_reference_batches(samples: FillSamples, budgets: Budgets) -> int:
    """Return a `max_batches` with which `fill_batches` succeeds for `samples`, in any order."""
    return len(fill_reference(samples, budgets).sizes)


def fill_reference(samples: FillSamples, budgets: Budgets, ties: Array | None = None) -> Fill:
    """Return the fill that the planner counts. The order `ties` decides between equal lengths."""
    lengths = samples.lengths
    if ties is None:
        ties = np.arange(len(lengths))
    if not budgets.is_measured:
        return _fill_by_cost(samples, budgets, ties)
    # Sorting removes the order in which the samples are listed, and a constant key shuffles them.
    order = sort_indices(ties, list(lengths.T)).take(_draw_permutation(len(ties), 0))
    order = _sort_by_pool(order, samples.groups)
    return _fill_in_order(samples, order, budgets, _LOOKAHEADS[0], None)


def _fill_by_cost(samples: FillSamples, budgets: Budgets, ties: Array) -> Fill:
    """Return slices of each sorted pool, as `PaddingFreeShape.count_batches` counts them."""
    costs = samples.lengths.max(1).clip(1).astype(np.int64)
    order = _sort_by_pool(ties[np.argsort(-costs[ties], kind="stable")], samples.pools)
    capacities = budgets.compute_capacities(np.arange(costs.max() + 1).clip(1))
    sizes = [
        compute_greedy_sizes(np.bincount(costs[order[start:stop]]), capacities)
        for start, stop in pairwise(_find_pool_bounds(order, samples.pools))
    ]
    return Fill(order, np.concatenate(sizes))


def fill_batches(samples: FillSamples, budgets: Budgets, key: int, max_batches: int) -> Fill:
    """Return random batches, drawn by `key`.

    There are at most `max_batches`, if that is at least the number that the planner counts.
    """
    text_ids = _number_duplicates(samples.text_hashes, max_batches)
    for fill in _iterate_fills(samples, budgets, key, max_batches, text_ids):
        if len(fill.sizes) <= max_batches:
            break
    if text_ids is not None:
        _swap_duplicates(samples, fill, budgets, text_ids)
    return fill


def _iterate_fills(
    samples: FillSamples,
    budgets: Budgets,
    key: int,
    max_batches: int,
    text_ids: Array | None,
) -> Iterator[Fill]:
    """Yield fills by decreasing preference. The last is the reference fill."""
    sample_count = len(samples.lengths)
    attempts = [(budgets, lookahead, text_ids) for lookahead in _LOOKAHEADS]
    reduced_budgets = _reduce_budgets(samples.lengths, budgets, max_batches)
    if reduced_budgets:
        attempts.insert(0, (reduced_budgets, _LOOKAHEADS[0], text_ids))
    if text_ids is not None:
        # Frequent texts can block the queue. Swaps then separate them after the fill.
        attempts += [(budgets, lookahead, None) for lookahead in _LOOKAHEADS[1:3]]
    keys = hash_integers(np.arange(len(attempts)), np.uint64(key)).tolist()
    for (attempt_budgets, lookahead, attempt_ids), attempt_key in zip(attempts, keys, strict=True):
        order = _sort_by_pool(_draw_permutation(sample_count, attempt_key), samples.pools)
        yield _fill_in_order(samples, order, attempt_budgets, lookahead, attempt_ids)
    yield fill_reference(samples, budgets, _draw_permutation(sample_count, key))


def _reduce_budgets(lengths: Array, budgets: Budgets, batch_count: int) -> Budgets | None:
    """Return budgets that spread `lengths` evenly over `batch_count` batches, if they are lower."""
    token_counts = budgets.token_counts
    totals = [int(side.sum(dtype=np.int64)) for side in lengths.T]
    permille = max(
        ceil_div(total * _EVEN_FILL_PERMILLE, token_count * batch_count)
        for total, token_count in zip(totals, token_counts.values(), strict=True)
    )
    if permille >= 1000:
        return None
    reduced = {side: max(count * permille // 1000, 1) for side, count in token_counts.items()}
    return replace(budgets, token_counts=reduced)


def _fill_in_order(
    samples: FillSamples, order: Array, budgets: Budgets, lookahead: int, text_ids: Array | None
) -> Fill:
    """Fill batches from the queue `order`, which is sorted by group and is permuted in place."""
    lengths = samples.lengths.take(order, 0).astype(np.int32, order="C", copy=False)
    queued_ids = np.zeros((len(order), 0), np.int32)
    if text_ids is not None:
        queued_ids = text_ids.take(order, 0)
    token_counts = _get_token_counts(budgets, lengths)
    sizes = np.empty(len(order), np.int64)
    batch_count = 0
    for start, stop in pairwise(_find_pool_bounds(order, samples.groups)):
        batch_count += load_kernels(_KERNEL_MODULE).fill_batches(
            lengths[start:stop],
            queued_ids[start:stop],
            order[start:stop],
            token_counts,
            budgets.max_sample_count,
            lookahead,
            sizes[batch_count:],
        )
    return Fill(order, sizes[:batch_count].copy())


def _swap_duplicates(samples: FillSamples, fill: Fill, budgets: Budgets, text_ids: Array) -> None:
    """In `fill.order`, swap the duplicates that filling left into other batches of their group."""
    lengths = np.ascontiguousarray(samples.lengths, np.int32)
    token_counts = _get_token_counts(budgets, lengths)
    bounds = compute_offsets(fill.sizes)
    for start, stop in pairwise(_find_pool_bounds(fill.order, samples.groups)):
        group_bounds = bounds[bounds.searchsorted(start) : bounds.searchsorted(stop) + 1] - start
        order = fill.order[start:stop]
        # The kernel's tables then have the size of the group.
        group_order = np.arange(len(order))
        load_kernels(_KERNEL_MODULE).swap_duplicates(
            lengths[order],
            text_ids[order],
            group_order,
            token_counts,
            group_bounds,
            np.arange(len(group_bounds) - 1),
            np.zeros(len(order), np.int64),
        )
        order[:] = order[group_order]


def swap_between_steps(samples: FillSamples, sizes: Array, steps: Array, budgets: Budgets) -> Array:
    """Return an order of `samples` in which no text occurs twice in a step, if swaps find one.

    Batch `b` has the next `sizes[b]` samples. The batches are sorted by `steps`, which count from
    0, and then by pool. A sample is swapped only within its pool. The hashes must be small int64.
    """
    assert samples.pools is not None
    assert samples.text_hashes is not None
    order = np.arange(len(samples.lengths))
    step_count = int(steps[-1]) + 1
    text_ids = _number_duplicates(samples.text_hashes, step_count)
    if text_ids is not None:
        lengths = np.ascontiguousarray(samples.lengths, np.int32)
        load_kernels(_KERNEL_MODULE).swap_duplicates(
            lengths,
            text_ids,
            order,
            _get_token_counts(budgets, lengths),
            compute_offsets(sizes),
            steps.astype(np.int64),
            samples.pools.astype(np.int64),
        )
    # Copies that must share a step can still be in different batches.
    sample_steps = np.empty_like(order)
    sample_steps[order] = steps.repeat(sizes)
    text_ids = _number_duplicates(samples.text_hashes * step_count + sample_steps, len(sizes))
    if text_ids is not None:
        step_pools = sample_steps * (samples.pools.max() + 1) + samples.pools
        step_samples = FillSamples(samples.lengths, step_pools, separates_pools=True)
        _swap_duplicates(step_samples, Fill(order, sizes), budgets, text_ids)
    return order


def _number_duplicates(text_hashes: Array | None, batch_count: int) -> Array | None:
    """Return, by sample and text, an id for each repeated text and else -1. None if all are -1."""
    if text_hashes is None:
        return None
    hashes, copy_counts = np.unique(text_hashes, return_counts=True)
    # A text with more copies than there are batches cannot be separated.
    repeated = hashes[(copy_counts > 1) & (copy_counts <= batch_count)]
    if not len(repeated):
        return None
    indices = repeated.searchsorted(text_hashes.T)
    is_repeated = repeated.take(indices, mode="clip") == text_hashes.T
    return np.ascontiguousarray(np.where(is_repeated, indices, -1), np.int32)


def _get_token_counts(budgets: Budgets, lengths: Array) -> Array:
    token_counts = np.array(list(budgets.token_counts.values()), np.int64)
    if lengths.shape[1:] != token_counts.shape:
        raise IndexError(f"lengths needs {len(token_counts)} sides, got shape {lengths.shape}.")
    return token_counts


def _draw_permutation(count: int, key: int) -> Array:
    return make_permutation(hash_integers(np.arange(count), np.uint64(key)))


def _sort_by_pool(order: Array, pools: Array | None) -> Array:
    if pools is None or not pools.any():
        return order
    return order.take(np.argsort(pools.take(order), kind="stable"))


def _find_pool_bounds(order: Array, pools: Array | None) -> list[int]:
    """Return the bounds of the non-empty pools in `order`, which is sorted by pool."""
    if pools is None:
        return [0, len(order)]
    bounds: list[int] = np.unique(compute_offsets(np.bincount(pools))).tolist()
    return bounds
