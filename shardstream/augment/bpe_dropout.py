"""BPE that skips merges at random, as SentencePiece does, vectorized over words."""

from collections.abc import Sequence

import numpy as np

from shardstream.augment.words import PairTable, WordSampler
from shardstream.format.block import Column
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

# Words are merged as the rows of padded tables. This bounds a table's longest word, relative to
# its shortest.
_MAX_LENGTH_RATIO = 1.5
# The high bits of a key that make a uniform float64 in [0, 1).
_MANTISSA_BITS = 53
_MANTISSA_SHIFT = np.uint64(64 - _MANTISSA_BITS)


class BpeDropout(WordSampler):
    """Segments words by BPE, and skips each merge with the probability `dropout`.

    Args:
        merges: In order of priority: the ids of two tokens, and the id of their concatenation.
        dropout: A probability.
    """

    def __init__(self, merges: Sequence[tuple[int, int, int]], dropout: float) -> None:
        super().__init__(_decompose_tokens(merges))
        first_ids, second_ids, self._merged_ids = np.array(merges, np.int32).T.copy()
        self._ranks = PairTable(first_ids, second_ids)  # a merge's rank is its index in `merges`
        self._dropout = dropout

    def _sample(self, words: Column, keys: Array) -> tuple[Array, Column]:
        symbol_counts = self._count_symbols(words)
        merge_counts = symbol_counts - np.diff(words.bounds)
        # A word is unchanged unless one of its merges is skipped. Drawing the step of its first
        # skip in advance avoids merging most words. `survival[n]` is the probability that none of
        # the first n + 1 merges is skipped.
        survival = np.cumprod(np.full(int(merge_counts.max(initial=0)) + 1, 1 - self._dropout))
        uniforms = (keys >> _MANTISSA_SHIFT) * 2.0**-_MANTISSA_BITS
        rows = np.flatnonzero(uniforms >= np.append(1, survival).take(merge_counts, mode="clip"))
        rows = rows[np.argsort(downcast_unsigned(symbol_counts[rows]), kind="stable")]
        first_skips = (-survival).searchsorted(-uniforms[rows])

        # `rows` is sorted by length, so each table is a slice of it.
        lengths = symbol_counts[rows]
        results = [Column(rows[:0], rows[:0])]
        start = 0
        while start < len(rows):
            stop = int(lengths.searchsorted(lengths[start] * _MAX_LENGTH_RATIO, "right"))
            table_rows = rows[start:stop]
            symbols = self._expand_to_symbols(words.take(table_rows), lengths[start:stop])
            results.append(self._merge(symbols, keys[table_rows], first_skips[start:stop]))
            start = stop
        return rows, Column.join(results)

    def _merge(self, symbols: Column, keys: Array, first_skips: Array) -> Column:
        """Apply or skip each word's merge of the lowest rank, until it has no merge left."""
        lengths = np.diff(symbols.bounds)
        no_merge = self._ranks.missing
        blank_id = self._id_count
        # The table is flattened, with one row for each word. Every word ends in a blank cell, which
        # pairs with nothing, and so also has one before it.
        width = int(lengths.max()) + 1
        is_symbol = np.arange(width) < lengths[:, None]
        ids = np.full(is_symbol.size, blank_id, np.int32)
        ids[is_symbol.ravel()] = symbols.values
        # By cell: the rank of the merge with its successor, in a doubly linked list of cells.
        ranks = np.append(self._ranks.find(ids[:-1], ids[1:]), np.int32(no_merge))
        successors = np.arange(1, len(ids) + 1, dtype=np.int32)
        predecessors = successors - 2

        skip_threshold = np.uint64(self._dropout * 2**_MANTISSA_BITS)
        active_rows = np.arange(len(lengths))
        step = 0
        while len(active_rows):
            cells = ranks.reshape(-1, width).take(active_rows, 0).argmin(1) + active_rows * width
            best_ranks = ranks.take(cells)
            unfinished = np.flatnonzero(best_ranks != no_merge)
            if len(unfinished) < len(active_rows):
                active_rows = active_rows.take(unfinished)
                cells = cells.take(unfinished)
                best_ranks = best_ranks.take(unfinished)
                keys = keys.take(unfinished)
                first_skips = first_skips.take(unfinished)

            # Merges before a word's first skip are applied. Later ones are drawn independently.
            random_bits = hash_integers(np.array([step + 1]), keys) >> _MANTISSA_SHIFT
            is_later_skip = (first_skips < step) & (random_bits < skip_threshold)
            is_skipped = (first_skips == step) | is_later_skip
            ranks[cells[is_skipped]] = no_merge
            step += 1

            # The merged token replaces the first of its two cells, and the second is unlinked.
            cells = cells[~is_skipped]
            merged_ids = self._merged_ids.take(best_ranks[~is_skipped])
            previous_cells = predecessors.take(cells)
            removed_cells = successors.take(cells)
            next_cells = successors.take(removed_cells)
            successors[cells] = next_cells
            predecessors[next_cells] = cells
            ids[cells] = merged_ids
            ids[removed_cells] = blank_id
            ranks[removed_cells] = no_merge
            ranks[cells] = self._ranks.find(merged_ids, ids.take(next_cells))
            ranks[previous_cells] = self._ranks.find(ids.take(previous_cells), merged_ids)
        # The remaining cells are the tokens, still in order.
        is_token = ids != blank_id
        return Column(ids[is_token], np.diff(compute_offsets(is_token)[::width]))


def _decompose_tokens(merges: Sequence[tuple[int, int, int]]) -> dict[int, list[int]]:
    """Return, for each id in `merges`, the ids of the unmerged tokens that it consists of."""
    # In reverse, so that of several merges with one result the first takes precedence.
    operands = {merged_id: (first, second) for first, second, merged_id in reversed(merges)}
    symbols: dict[int, list[int]] = {}

    def decompose(token_id: int) -> list[int]:
        if token_id not in symbols:
            if token_id in operands:
                first, second = operands[token_id]
                symbols[token_id] = decompose(first) + decompose(second)
            else:
                symbols[token_id] = [token_id]
        return symbols[token_id]

    for merged_id in operands:
        decompose(merged_id)
    return symbols
