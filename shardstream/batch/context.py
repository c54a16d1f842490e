"""Joining sentences with their context, in fields that an unchanged layout can batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardstream.batch.segments import copy_segments
from shardstream.batch.template import Part
from shardstream.format.block import Block, Column, get_first_one_key
from shardstream.format.lengths import Lengths, LengthTerm
from shardstream.format.schema import LOSS_MASK
from shardstream.ragged import Array, compute_offsets, downcast_unsigned


@dataclass(frozen=True)
class ContextFormat:
    """How a sample is built from its sentence and from those before it.

    The methods take a table of sentences. Sample `i` is the sentence `rows[i]`, and its context is
    the `counts[i]` sentences before that one.

    Attributes:
        outputs: The parts of each output field. A field's name stands for its context and its ids.
        separators: By input field, the ids that follow each sentence of context.
        limits: The rows of a batch that have a `max_length`, as terms of the input fields.
        learned_output: The output that `loss_mask` marks, if any. Its last field is learned,
            without its context.
        stored_mask: The input field that marks the ids to learn. Without one, all of them are
            learned, and so are the constant ids that follow.
    """

    outputs: Mapping[str, tuple[Part, ...]]
    separators: Mapping[str, tuple[int, ...]]
    limits: tuple[LengthTerm, ...]
    learned_output: str | None
    stored_mask: str | None

    @property
    def input_names(self) -> list[str]:
        return list(filter(None, [*self.separators, self.stored_mask]))

    def fit_counts(self, lengths: Lengths, rows: Array, max_counts: Array) -> Array:
        """Return the most sentences of context, up to `max_counts`, that fit all limits."""
        counts = max_counts.astype(np.int64)
        for limit in self.limits:
            separator_length = sum(len(self.separators[name]) for name in limit.fields)
            sentence_lengths = LengthTerm(limit.fields, 0)(lengths)
            offsets = compute_offsets(sentence_lengths + separator_length)
            capacity = (limit.max_length or 0) - limit.added_count
            first_rows = offsets.searchsorted(offsets[rows] + sentence_lengths[rows] - capacity)
            counts = np.minimum(counts, (rows - first_rows).clip(0))
        return counts

    def compute_lengths(self, lengths: Lengths, rows: Array, counts: Array) -> dict[str, Array]:
        """Return `get_lengths` of the result of `join_sentences`, if there is no stored mask."""
        joined_lengths = {}
        for name, separator in self.separators.items():
            offsets = compute_offsets(lengths[name].astype(np.int64) + len(separator))
            joined_lengths[name] = offsets[rows + 1] - offsets[rows - counts] - len(separator)
        results = {}
        for name, parts in self.outputs.items():
            fields = tuple(part for part in parts if isinstance(part, str))
            constant_count = sum(len(part) for part in parts if not isinstance(part, str))
            results[name] = LengthTerm(fields, constant_count)(joined_lengths)
        if self.learned_output:
            name, suffix_length = self._find_learned_field()
            total_lengths = results[self.learned_output]
            first_learned = total_lengths - lengths[name][rows].astype(np.int64) - suffix_length
            results[LOSS_MASK] = total_lengths
            results[get_first_one_key(LOSS_MASK)] = np.minimum(first_learned.clip(1), total_lengths)
        return results

    def join_sentences(self, sentences: Block, rows: Array, counts: Array) -> Block:
        """Return the output fields of the samples, and their `loss_mask`."""
        segments_by_field = {}
        for name, separator in self.separators.items():
            column = sentences[name]
            # With a separator after every sentence, a sample and its context are one range.
            sentence_segments = _Segments(column.values, column.bounds[:-1], np.diff(column.bounds))
            text = _concatenate_segments([sentence_segments, _repeat_ids(separator, len(column))])
            starts = text.bounds[rows - counts]
            lengths = text.bounds[rows + 1] - len(separator) - starts
            segments_by_field[name] = _Segments(text.values, starts, lengths)

        block = {}
        for name, parts in self.outputs.items():
            segments = []
            for part in parts:
                if isinstance(part, str):
                    segments.append(segments_by_field[part])
                else:
                    segments.append(_repeat_ids(part, len(rows)))
            block[name] = _concatenate_segments(segments)
        if self.learned_output:
            total_lengths = np.diff(block[self.learned_output].bounds)
            block[LOSS_MASK] = self._build_mask(sentences, rows, total_lengths)
        return block

    def _find_learned_field(self) -> tuple[str, int]:
        """Return the last field of the learned output, and the number of ids after it."""
        parts = self.outputs[self.learned_output or ""]
        name = [part for part in parts if isinstance(part, str)][-1]
        return name, sum(map(len, parts[parts.index(name) + 1 :]))

    def _build_mask(self, sentences: Block, rows: Array, total_lengths: Array) -> Column:
        name, suffix_length = self._find_learned_field()
        learned_lengths = np.diff(sentences[name].bounds)[rows] + suffix_length
        zeros = _repeat_value(0, total_lengths - learned_lengths)
        if not self.stored_mask:
            return _concatenate_segments([zeros, _repeat_value(1, learned_lengths)])
        mask = sentences[self.stored_mask]
        stored = _Segments(mask.values, mask.bounds[rows], np.diff(mask.bounds)[rows])
        return _concatenate_segments([zeros, stored, _repeat_ids((0,) * suffix_length, len(rows))])


@dataclass(frozen=True)
class _Segments:
    """One range of `values` for each row."""

    values: Array
    starts: Array
    lengths: Array


def _repeat_ids(ids: Sequence[int], row_count: int) -> _Segments:
    values = downcast_unsigned(np.array(ids, np.uint64))
    return _Segments(values, np.zeros(row_count, np.int64), np.full(row_count, len(ids)))


def _repeat_value(value: int, lengths: Array) -> _Segments:
    return _Segments(np.full(lengths.max(), value, np.uint8), np.zeros_like(lengths), lengths)


def _concatenate_segments(parts: Sequence[_Segments]) -> Column:
    """Return the column in which each row is that row's segment of all `parts`, end to end."""
    # An augmentation may return signed ids, which uint64 would promote to floats.
    dtype = np.dtype(f"u{max(part.values.itemsize for part in parts)}")
    source = np.concatenate([part.values for part in parts], dtype=dtype, casting="unsafe")
    part_offsets = compute_offsets([len(part.values) for part in parts])
    starts = np.array([part.starts for part in parts]) + part_offsets[:-1, None]
    lengths = np.array([part.lengths for part in parts])
    # Transposed, so that the parts of each row are consecutive.
    values = copy_segments(source, starts.T.ravel(), lengths.T.ravel())
    return Column(values, downcast_unsigned(lengths.sum(0)))
