"""Pieces of samples, which are gathered like whole samples."""

from shardstream.batch.template import Segments, Sequences
from shardstream.ragged import Array


class PieceSequences(Sequences):
    """Row `i` is `lengths[i]` tokens of the row `rows[i]` of `whole`, from its token `offsets[i]`.

    It shares the values of `whole`.
    """

    def __init__(self, whole: Sequences, rows: Array, offsets: Array, lengths: Array) -> None:
        self.template = whole.template
        self.field = whole.field
        self.values = whole.values
        self.lengths = lengths
        self._whole = whole
        self._rows = rows
        self._offsets = offsets

    def get_segments(self, rows: Array) -> Segments:
        segments = self._whole.get_segments(self._rows.take(rows))
        return segments.slice_tokens(self._offsets.take(rows), self.lengths.take(rows))
