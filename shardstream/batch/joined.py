"""Two templates that begin alike, as one row in which their common parts occur once."""

import numpy as np

from shardstream.batch.template import Segments, Sequences
from shardstream.ragged import Array


class JoinedSequences:
    """Each sample's row of `first`, and then its row of `second` without the common parts.

    The parts are numbered as in a template that lists them in that order.

    Args:
        first: The rows that are included in full.
        second: The rows whose leading parts equal those of `first`.
        common_part_count: The number of those parts.

    Attributes:
        lengths: The length of each joined row.
        values: The values of `first`, followed by those of `second`.
    """

    def __init__(self, first: Sequences, second: Sequences, common_part_count: int) -> None:
        self.field = first.field
        self._first = first
        self._second = second
        self._common_part_count = common_part_count
        self.values: Array = np.concatenate([first.values, second.values])
        all_rows = np.arange(len(first.lengths))
        common_lengths = second.get_segments(all_rows).sum_lengths(0, common_part_count)
        self.lengths: Array = first.lengths + second.lengths - common_lengths

    def get_segments(self, rows: Array) -> Segments:
        """Return the segments of the samples at the indices `rows`."""
        first = self._first.get_segments(rows)
        second = self._second.get_segments(rows)
        second_indices = np.array(second.part_indices) - self._common_part_count
        is_included = second_indices >= 0
        second_indices += len(self._first.template.parts)
        second_starts = second.starts[is_included] + len(self._first.values)
        return Segments(
            [*first.part_indices, *second_indices[is_included].tolist()],
            np.concatenate([first.starts, second_starts]),
            np.concatenate([first.lengths, second.lengths[is_included]]),
        )


# The rows from which one tensor of a batch is gathered.
type Side = Sequences | JoinedSequences
