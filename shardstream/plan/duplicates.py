"""Moving samples between batches so that no text occurs twice in one.

A loss with in-batch negatives treats a second copy of a text as a negative, and sorting by length
makes the copies adjacent. A conflict is a sample with a text that its batch already has.
"""

from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np

from shardstream.plan.rng import hash_integers
from shardstream.plan.shape import GROUP_BATCHES
from shardstream.ragged import Array, compute_offsets, concatenate_ranges

_MAX_GROUP_BATCHES = 16
# The samples of one batch that are tried as a swap partner.
_MAX_PARTNERS = 12
# The batches that are searched for a partner. Near ones, which have similar lengths, come first.
_DISTANCES = [*range(1, 9), *(int(1.5**exponent) for exponent in range(6, 18))]
_BATCH_OFFSETS = [sign * distance for distance in _DISTANCES for sign in (1, -1)]


def separate_duplicates(
    texts: Array, widths: Array, sizes: Array, max_widths: Array, sources: Array
) -> Array:
    """Return a permutation of the samples of consecutive batches that separates equal texts.

    Args:
        texts: `texts[f, i]` is a hash of text `f` of sample `i`.
        widths: The width of each sample.
        sizes: The sample count of each batch.
        max_widths: The largest width that each batch can hold.
        sources: Batches swap samples only if they have equal values here.
    """
    order = np.arange(len(widths))
    batches = np.arange(len(sizes)).repeat(sizes)
    conflicts = _find_conflicts(texts, batches)
    if not len(conflicts):
        return order
    _, text_ids, copy_counts = np.unique(texts, return_inverse=True, return_counts=True)
    text_ids = text_ids.reshape(texts.shape)
    # By sample: its text with the largest number of copies.
    top_texts = text_ids[copy_counts[text_ids].argmax(0), order]
    # A group has more batches than a typical conflicting text has copies.
    median_copies = np.median(copy_counts[top_texts[conflicts]])
    group_size = int(np.clip(median_copies + 1, GROUP_BATCHES, _MAX_GROUP_BATCHES))
    batch_widths = np.maximum.reduceat(widths, compute_offsets(sizes)[:-1])
    groups = _group_batches(batch_widths, max_widths, sources, group_size)[batches]
    # First pass, vectorized: in a group with a conflict, the samples are sorted by text and
    # assigned to the batches round-robin, in proportion to their sizes.
    indices = np.flatnonzero(np.isin(groups, groups[conflicts]))
    row_fractions = (concatenate_ranges(np.zeros_like(sizes), sizes) + 0.5) / sizes[batches]
    slots = indices[np.lexsort((row_fractions[indices], groups[indices]))]
    order[slots] = indices[np.lexsort((top_texts[indices], groups[indices]))]
    # A text with more copies than there are batches cannot be separated, so each copy gets a
    # unique negative id, which the second pass ignores.
    unique_ids = -1 - np.arange(text_ids.size).reshape(text_ids.shape)
    text_ids = np.where(copy_counts[text_ids] <= len(sizes), text_ids, unique_ids)
    _swap_conflicts(order, text_ids, widths, batches, max_widths, sources)
    return order


def _find_conflicts(texts: Array, batches: Array) -> Array:
    """Return the samples that share a text with an earlier sample of their batch."""
    # A key has a hash of the batch and the text in its high bits, and the sample in its low bits.
    index_mask = np.uint64((1 << len(batches).bit_length()) - 1)
    shifted_texts = texts.astype(np.uint64) * (index_mask + np.uint64(1))
    hashes = hash_integers(batches, np.uint64(0)) + shifted_texts
    keys = np.sort((hashes & ~index_mask) | np.arange(len(batches), dtype=np.uint64), axis=None)
    # Equal keys are one sample that has a text twice, which no swap can change.
    changed_bits = keys[1:] ^ keys[:-1]
    is_conflict = (changed_bits > 0) & (changed_bits <= index_mask)
    return np.unique(keys[1:][is_conflict] & index_mask).astype(np.int64)


def _group_batches(widths: Array, max_widths: Array, sources: Array, max_size: int) -> Array:
    """Return each batch's group: at most `max_size` batches, in which any sample fits any batch."""
    groups = []
    group = -1
    group_size = max_size  # so that the first batch starts a group
    group_width = 0
    group_max_width = 0
    group_source = None
    batches = zip(widths.tolist(), max_widths.tolist(), sources.tolist(), strict=True)
    for width, max_width, source in batches:
        group_size += 1
        group_width = max(group_width, width)
        group_max_width = min(group_max_width, max_width)
        if group_size > max_size or group_width > group_max_width or source != group_source:
            group += 1
            group_size = 1
            group_width = width
            group_max_width = max_width
            group_source = source
        groups.append(group)
    return np.array(groups)


def _swap_conflicts(
    order: Array, text_ids: Array, widths: Array, batches: Array, max_widths: Array, sources: Array
) -> None:
    """In `order`, swap each remaining conflict into another batch, if that adds no conflict."""
    bounds = list(pairwise(compute_offsets(np.bincount(batches)).tolist()))

    # The cached counters are mutated below, to follow the swaps.
    @cache
    def get_text_counts(batch: int) -> Counter[int]:
        return Counter(text_ids[:, order[slice(*bounds[batch])]].ravel().tolist())

    def has_any_text(batch: int, texts: list[int]) -> bool:
        return any(map(get_text_counts(batch).get, texts))

    def find_partner(index: int, batch: int, texts: list[int]) -> int | None:
        for offset in _BATCH_OFFSETS:
            other = batch + offset
            if not 0 <= other < len(bounds) or sources[other] != sources[batch]:
                continue
            if widths[order[index]] > max_widths[other] or has_any_text(other, texts):
                continue
            start, stop = bounds[other]
            candidates = start + np.flatnonzero(widths[order[start:stop]] <= max_widths[batch])
            # The rotation makes different samples try different candidates.
            for partner in np.roll(candidates, index)[:_MAX_PARTNERS].tolist():
                if not has_any_text(batch, text_ids[:, order[partner]].tolist()):
                    return int(partner)
        return None

    for index in _find_conflicts(text_ids[:, order], batches).tolist():
        batch = int(batches[index])
        texts = text_ids[:, order[index]].tolist()
        get_text_counts(batch).subtract(texts)
        partner = None
        # An earlier swap may have resolved this conflict.
        if has_any_text(batch, texts):
            partner = find_partner(index, batch, texts)
        if partner is not None:
            partner_counts = get_text_counts(int(batches[partner]))
            partner_counts.update(texts)
            texts = text_ids[:, order[partner]].tolist()
            partner_counts.subtract(texts)
            order[[index, partner]] = order[[partner, index]]
        get_text_counts(batch).update(texts)
