"""The compiled loops that fill padding-free batches. They check no bounds: use `plan/fill.py`.

All arithmetic is on integers, so that every machine makes the same choices.
"""

import numpy as np

from shardstream.plan.jit import compile_kernel
from shardstream.ragged import Array

# A whole row of any side, in the fixed-point units of a score.
_FULL_ROW = 2**36
# Mean lengths are in fixed point, since a mean can be as low as one token.
_ONE_TOKEN = 256
# With several sides, samples are chosen to balance them in the last fifth of a batch.
_RESERVE_DIVISOR = 5
# Until a side has room for only `_CLOSING_SAMPLES` of mean length, an eighth of the lookahead is
# compared.
_BALANCING_DIVISOR = 8
_CLOSING_SAMPLES = 3
# A batch that stays open is expected to close with this fraction of a mean sample as padding.
_ONE_SIDE_PADDING_DIVISOR = 32
_PADDING_DIVISOR = 16
# `_swap_duplicates` tries this many partners for a sample, and on average this many for each
# sample of the window.
_MAX_PARTNERS = 2**13
_MEAN_PARTNERS = 2**8


def _fill_batches(
    lengths: Array,
    text_ids: Array,
    order: Array,
    budgets: Array,
    max_sample_count: int,
    lookahead: int,
    sizes: Array,
) -> int:
    """Permute a queue of samples into consecutive batches, and return the number of batches.

    A batch starts with the longest of the next `lookahead` samples, which would be the hardest to
    fit later. It takes samples in queue order until a side is nearly full. From there it chooses
    samples that keep the sides equally full, and closes with the one that leaves the least padding.

    Args:
        lengths: By sample and side. It is permuted in place, as are `text_ids` and `order`.
        text_ids: By sample and text, or -1. Only the last batch may have an id twice.
        order: Any value for each sample.
        budgets: By side. Only a batch of one sample exceeds them.
        max_sample_count: The maximum size of a batch.
        lookahead: The number of queued samples from which one is chosen.
        sizes: Receives the size of each batch.
    """
    sample_count, side_count = lengths.shape
    text_count = text_ids.shape[1]
    scales = _FULL_ROW // budgets
    remaining_tokens = np.zeros(side_count, np.int64)
    max_text_id = -1
    for sample in range(sample_count):
        for side in range(side_count):
            remaining_tokens[side] += lengths[sample, side]
        for text in range(text_count):
            max_text_id = max(max_text_id, text_ids[sample, text])
    # By text id, the latest batch that has it.
    text_batches = np.full(max_text_id + 1, -1)
    gaps = np.empty(side_count, np.int64)
    means = np.empty(side_count, np.int64)
    spare_tokens = np.empty(side_count, np.int64)
    reserves = np.empty(side_count, np.int64)

    head = 0
    batch = 0
    while head < sample_count:
        remaining_count = sample_count - head
        is_last = remaining_count <= max_sample_count
        max_mean = 1
        for side in range(side_count):
            is_last &= remaining_tokens[side] <= budgets[side]
            means[side] = remaining_tokens[side] * _ONE_TOKEN // remaining_count
            max_mean = max(max_mean, means[side] * scales[side] // _ONE_TOKEN)
        if is_last:
            sizes[batch] = remaining_count
            return batch + 1
        for side in range(side_count):
            gaps[side] = budgets[side]
            # A side with fewer remaining tokens for its budget cannot be filled in every batch.
            expected_tokens = means[side] * (_FULL_ROW // _ONE_TOKEN) // max_mean
            expected_tokens = min(expected_tokens, budgets[side])
            spare_tokens[side] = budgets[side] - expected_tokens
            reserves[side] = means[side] // _ONE_TOKEN
            if side_count > 1:
                reserves[side] = max(reserves[side], expected_tokens // _RESERVE_DIVISOR)
        # The padding that a batch can expect to close with, if it does not close now.
        closing_score = max_mean // _ONE_SIDE_PADDING_DIVISOR
        if side_count > 1:
            closing_score = max_mean * side_count // _PADDING_DIVISOR

        chosen = head
        max_load = -1
        for sample in range(head, min(head + lookahead, sample_count)):
            load = 0
            for side in range(side_count):
                load = max(load, lengths[sample, side] * scales[side])
            if load > max_load:
                max_load = load
                chosen = sample

        first = head
        while chosen >= 0:
            for side in range(side_count):
                length = lengths[chosen, side]
                lengths[chosen, side] = lengths[head, side]
                lengths[head, side] = length
                gaps[side] -= length
                remaining_tokens[side] -= length
            for text in range(text_count):
                text_id = text_ids[chosen, text]
                text_ids[chosen, text] = text_ids[head, text]
                text_ids[head, text] = text_id
                if text_id >= 0:
                    text_batches[text_id] = batch
            value = order[chosen]
            order[chosen] = order[head]
            order[head] = value
            head += 1
            if head - first == max_sample_count:
                break

            chosen = -1
            min_score = 0
            comparisons_left = lookahead // _BALANCING_DIVISOR
            for side in range(side_count):
                if gaps[side] * _ONE_TOKEN < _CLOSING_SAMPLES * means[side]:
                    comparisons_left = lookahead
            for sample in range(head, min(head + lookahead, sample_count)):
                fits = True
                leaves_reserve = True
                for side in range(side_count):
                    gap = gaps[side] - lengths[sample, side]
                    fits &= gap >= 0
                    leaves_reserve &= gap >= reserves[side]
                for text in range(text_count):
                    text_id = text_ids[sample, text]
                    if text_id >= 0 and text_batches[text_id] == batch:
                        fits = False
                if not fits:
                    continue
                if leaves_reserve and chosen < 0:
                    chosen = sample
                    break
                closes_batch = False
                padding = 0
                total_gap = 0
                min_gap = _FULL_ROW
                for side in range(side_count):
                    gap = gaps[side] - lengths[sample, side]
                    # Few samples are shorter than half the mean.
                    closes_batch |= 2 * gap * _ONE_TOKEN < means[side]
                    scaled_gap = (gap - spare_tokens[side]) * scales[side]
                    padding += max(scaled_gap, 0)
                    total_gap += scaled_gap
                    min_gap = min(min_gap, scaled_gap)
                # An open batch loses what some sides will still lack when the first is full.
                score = padding
                if not closes_batch:
                    score = total_gap - side_count * min_gap + closing_score
                if chosen < 0 or score < min_score:
                    chosen = sample
                    min_score = score
                comparisons_left -= 1
                if not (comparisons_left and score):
                    break
        sizes[batch] = head - first
        batch += 1
    return batch


def _swap_duplicates(
    lengths: Array,
    text_ids: Array,
    order: Array,
    budgets: Array,
    bounds: Array,
    batch_groups: Array,
    pools: Array,
) -> int:
    """Swap each sample whose group already has one of its texts with one of another group.

    A swap must keep both batches within `budgets`, and add no duplicate. Returns the swap count.

    Args:
        lengths: By sample and side.
        text_ids: By sample and text, or -1.
        order: A permutation of the samples. It is the only argument that changes.
        budgets: By side.
        bounds: Batch `b` is the samples `order[bounds[b]:bounds[b + 1]]`.
        batch_groups: By batch, a non-negative group. The batches of a group are consecutive.
        pools: By sample. Only samples of one pool are swapped.
    """
    sample_count = len(order)
    side_count = len(budgets)
    text_count = text_ids.shape[1]
    batch_count = len(bounds) - 1
    batches = np.empty(sample_count, np.int64)
    sample_groups = np.empty(sample_count, np.int64)
    gaps = np.empty((batch_count, side_count), np.int64)
    for batch in range(batch_count):
        for side in range(side_count):
            gaps[batch, side] = budgets[side]
        for index in range(bounds[batch], bounds[batch + 1]):
            batches[index] = batch
            sample_groups[order[index]] = batch_groups[batch]
            for side in range(side_count):
                gaps[batch, side] -= lengths[order[index], side]

    # The copies of each text form a linked list. A copy is `sample * text_count + text`.
    first_copies = np.full(text_ids.max() + 1, -1)
    next_copies = np.full(sample_count * text_count, -1)
    for copy in range(sample_count * text_count):
        text_id = text_ids[copy // text_count, copy % text_count]
        if text_id >= 0:
            next_copies[copy] = first_copies[text_id]
            first_copies[text_id] = copy

    def adds_duplicate(sample: int, replaced: int) -> bool:
        for text_id in text_ids[sample]:
            if text_id < 0:
                continue
            copy = first_copies[text_id]
            while copy >= 0:
                owner = copy // text_count
                if owner != replaced and sample_groups[owner] == sample_groups[replaced]:
                    return True
                copy = next_copies[copy]
        return False

    # By text id, the latest group in which it has been seen.
    text_groups = np.full(len(first_copies), -1)
    attempts_left = _MEAN_PARTNERS * sample_count + _MAX_PARTNERS**2 // 16
    partner_index = 0
    swap_count = 0
    for index in range(sample_count):
        batch = batches[index]
        group = batch_groups[batch]
        sample = order[index]
        is_duplicate = False
        for text in range(text_count):
            text_id = text_ids[sample, text]
            if text_id >= 0 and text_groups[text_id] == group:
                is_duplicate = True
        attempt_count = 0
        if is_duplicate:
            attempt_count = min(sample_count, _MAX_PARTNERS, attempts_left)
        for _ in range(attempt_count):
            attempts_left -= 1
            # The search continues where the previous one stopped.
            partner_index = (partner_index + 1) % sample_count
            other = batches[partner_index]
            partner = order[partner_index]
            fits = batch_groups[other] != group and pools[partner] == pools[sample]
            for side in range(side_count):
                growth = lengths[partner, side] - lengths[sample, side]
                fits &= -gaps[other, side] <= growth <= gaps[batch, side]
            if not fits:
                continue
            attempts_left -= bounds[other + 1] - bounds[other]
            if adds_duplicate(sample, partner) or adds_duplicate(partner, sample):
                continue
            for side in range(side_count):
                growth = lengths[partner, side] - lengths[sample, side]
                gaps[batch, side] -= growth
                gaps[other, side] += growth
            order[index] = partner
            order[partner_index] = sample
            sample_groups[sample] = batch_groups[other]
            sample_groups[partner] = group
            swap_count += 1
            break
        for text in range(text_count):
            text_id = text_ids[order[index], text]
            if text_id >= 0:
                text_groups[text_id] = group
    return swap_count


_ARRAYS = "int32[:, ::1], int32[:, ::1], int64[::1], int64[::1]"
fill_batches = compile_kernel(_fill_batches, f"int64({_ARRAYS}, int64, int64, int64[::1])")
swap_duplicates = compile_kernel(
    _swap_duplicates, f"int64({_ARRAYS}, int64[::1], int64[::1], int64[::1])"
)
