"""The batch shape in which samples lie end to end, and continue from one row to the next.

A window's samples are concatenated, and the result is cut into rows. The batch count therefore
depends only on the window's token count, and the plan counts rows where other shapes count samples.
The part of a sample that lies in one row is a piece. Pieces are placed like packed samples.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardstream.errors import OptionError
from shardstream.plan.packed import PackedShape
from shardstream.plan.rng import Draw, make_permutation
from shardstream.plan.shape import split_batches
from shardstream.ragged import Array, ceil_div, compute_offsets, concatenate_ranges

# Nothing predicts the first token of a piece, so a very short batch could have no label, and a
# loss of NaN. Tokens are never divided into more batches than give each this many on average.
_MIN_BATCH_TOKENS = 8
_MIN_ROW_LENGTH = 2 * _MIN_BATCH_TOKENS


class Pieces(NamedTuple):
    """Piece `i` is `lengths[i]` tokens of the sample `samples[i]`, from its token `offsets[i]`."""

    samples: Array
    offsets: Array
    lengths: Array
    row_bounds: Array  # row `r` holds the pieces `row_bounds[r]:row_bounds[r + 1]`


class RowCuts(NamedTuple):
    """Row `r` is `lengths[r]` of a window's concatenated tokens, from `starts[r]` on.

    A row that is too short to be a batch counts as a part of the row before it, whose length then
    exceeds `width`.
    """

    starts: Array
    lengths: Array
    batch_sizes: Array  # in rows
    width: int

    def cut_samples(self, sample_lengths: Array) -> Pieces:
        """Return the pieces of all rows, given the lengths of the concatenated samples."""
        sample_bounds = compute_offsets(sample_lengths)
        if sample_bounds[-1] != self.lengths.sum():
            raise IndexError(
                f"The plan has {self.lengths.sum():,} tokens, and the samples "
                f"{sample_bounds[-1]:,}."
            )
        overflow_starts = self.starts[self.lengths > self.width] + self.width
        bounds = np.unique(np.concatenate([sample_bounds, self.starts, overflow_starts]))
        first_pieces = bounds.searchsorted(self.starts)
        piece_counts = bounds.searchsorted(self.starts + self.lengths) - first_pieces
        pieces = concatenate_ranges(first_pieces, piece_counts)
        starts = bounds[pieces]
        samples = sample_bounds.searchsorted(starts, "right") - 1
        offsets = starts - sample_bounds[samples]
        return Pieces(samples, offsets, bounds[pieces + 1] - starts, compute_offsets(piece_counts))


def count_pool_tokens(pools: Sequence[Array]) -> Array:
    """Return the number of tokens in each of the histograms `pools`."""
    return np.array([counts @ np.arange(len(counts)) for counts in pools])


class ConcatenatedShape(PackedShape):
    """Every batch has `height` rows of `width` tokens. Only a window's last rows have padding."""

    @property
    def width(self) -> int:
        return self.options.row_length or 0

    def validate_options(self) -> None:
        options = self.options
        if self.width < _MIN_ROW_LENGTH:
            raise OptionError(
                f'pack="concatenate" needs a max_length of {_MIN_ROW_LENGTH} or more, got '
                f"{self.width}."
            )
        if options.bucket:
            raise OptionError('pack="concatenate" sorts no samples by length. Omit bucket=True.')
        self._validate_size()

    def compute_capacities(self, counts: Array) -> Array:
        return np.asarray(self.height * self.width // np.arange(len(counts)).clip(1))

    def count_batches(self, pools: Sequence[Array], capacities: Array) -> int:
        token_counts = self._merge_pools(count_pool_tokens(pools))
        return int(ceil_div(token_counts, self.height * self.width).sum())

    def count_max_batches(self, pools: Sequence[Array]) -> int:
        """Return the largest `batch_count` that `cut_rows` takes for the histograms `pools`."""
        token_counts = self._merge_pools(count_pool_tokens(pools))
        return int((token_counts // _MIN_BATCH_TOKENS).clip(1).sum())

    def cut_batches(
        self, pools: Sequence[Array], capacities: Array, draw: Draw
    ) -> tuple[Array, None]:
        return self.cut_rows(count_pool_tokens(pools), 0, draw).batch_sizes, None

    def cut_rows(self, pool_tokens: Array, batch_count: int, draw: Draw) -> RowCuts:
        """Return the rows of pools with `pool_tokens`, and the fewest batches that hold them.

        There are at least `batch_count` rows, so that splitting can give that many batches.
        """
        parts = [self._cut_tokens(int(count)) for count in self._merge_pools(pool_tokens)]
        lengths, batch_sizes = map(np.concatenate, zip(*parts, strict=True))
        if len(lengths) < batch_count:
            _, _, lengths = split_batches(lengths, batch_count - len(lengths))
            batch_sizes = np.ones_like(lengths)
        starts = compute_offsets(lengths)[:-1]
        if self.options.shuffle:
            # Unshuffled, a long sample would fill whole batches. Rows stay within their pool,
            # which keeps the copies of a sample apart, and short rows stay last in their batch.
            full_rows = np.flatnonzero(lengths == self.width)
            shuffled_starts = starts[full_rows[make_permutation(draw(len(full_rows)))]]
            pools = pool_tokens.cumsum().searchsorted(shuffled_starts, "right")
            starts[full_rows] = shuffled_starts[np.argsort(pools, kind="stable")]
        return RowCuts(starts, lengths, batch_sizes, self.width)

    def _merge_pools(self, pool_tokens: Array) -> Array:
        """Return the token counts of the groups of pools that may share a batch."""
        if self.options.one_source_per_batch:
            return pool_tokens
        return np.asarray(pool_tokens.sum(keepdims=True))

    def _cut_tokens(self, token_count: int) -> tuple[Array, Array]:
        """Return the row lengths and the batch sizes for `token_count` consecutive tokens."""
        lengths = _cut_total(token_count, self.width)
        batch_sizes = _cut_total(len(lengths), self.height)
        missing_count = _MIN_BATCH_TOKENS - lengths[-1]
        if missing_count <= 0 or len(lengths) == 1:
            return lengths, batch_sizes
        if batch_sizes[-1] == 1:
            # The row is a whole batch, so it takes tokens from the previous batch.
            lengths[-2] -= missing_count
            lengths[-1] += missing_count
            return lengths, batch_sizes
        lengths[-2] += lengths[-1]
        batch_sizes[-1] -= 1
        return lengths[:-1], batch_sizes


def _cut_total(total: int, size: int) -> Array:
    """Return sizes that sum to `total`, of which all but the last are `size`."""
    return np.diff(np.arange(0, total, size), append=total)
