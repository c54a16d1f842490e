"""`Template`, which defines a row from a sample's fields, and its rows over a window."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from shardstream.batch.buffer import ValueBuffer
from shardstream.errors import OptionError, check_choice
from shardstream.format.block import Column
from shardstream.format.lengths import Lengths, LengthTerm
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, Field, Schema
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned

Part = str | tuple[int, ...]  # the name of a field, or constant ids


def get_sequence_field(schema: Schema, name: str, kinds: tuple[str, ...] = ("tokens",)) -> Field:
    """Return the field `name` of `schema`, or raise if it is absent or not of one of `kinds`."""
    field = schema.get(name)
    if field and field.is_list and field.kind in kinds:
        raise OptionError(
            f"{name!r} is a list of texts, from which only the positive and the negatives of "
            '`BiEncoder` are drawn. Pass layout="bi_encoder" and a batch size to a ShardDataset, '
            f'or omit the field with Source(url, fields={{"{name}": None}}).'
        )
    if not field or field.kind not in kinds:
        raise OptionError(
            f"Batches need the token field {name!r}, and the dataset holds {schema.describe()}. "
            "Choose a layout that fits, or name the fields in it, as in layout=Seq2Seq(source, "
            "target). If they are strings, write the dataset with a tokenizer."
        )
    return field


@dataclass(frozen=True)
class Template:
    """A row, defined as the concatenation of its parts.

    Args:
        parts: Each is the name of a field, for its stored values, or a tuple of constant ids.
        truncate: The one or two fields that `max_length` shortens. Of two, the longer is truncated
            first. By default all fields.
        keep_eos: If the stored ids end in EOS, truncation moves that EOS to the new end.
        cuts_suffix: Truncation also removes the ids of the last part, so that a truncated row does
            not end in EOS.
        padding_side: "right" or "left". It overrides the layout's.
        max_length: A limit for this row alone, in addition to the dataset's.
        is_mask: The row only marks the tokens of another row, so it adds nothing to token counts.
        aligned_with: For a mask, the field that it marks. When truncation moves the EOS of that
            field, the last value of the mask moves with it.
        length_key: The key of the stored lengths that replaces the length of the only field,
            because `Layout.shorten_fields` shortens the field to that.
        is_optional: An empty row is a text that its sample lacks, and so repeats no other.
    """

    parts: tuple[Part, ...]
    _: KW_ONLY
    truncate: tuple[str, ...] | None = None
    keep_eos: bool = True
    cuts_suffix: bool = False
    padding_side: str | None = None
    max_length: int | None = None
    is_mask: bool = False
    aligned_with: str | None = None
    length_key: str | None = None
    is_optional: bool = False

    def __post_init__(self) -> None:
        # Users may pass lists, and the template must be hashable.
        parts = tuple(part if isinstance(part, str) else tuple(part) for part in self.parts)
        object.__setattr__(self, "parts", parts)
        check_choice("padding_side", self.padding_side or "right", ("right", "left"))
        names = self.fields
        truncatable_names = self.truncatable_fields
        has_duplicates = len(set(names)) < len(names)
        if has_duplicates or not truncatable_names or not set(truncatable_names) <= set(names):
            raise OptionError(f"{self} needs distinct fields, and must truncate some of those.")
        if len(truncatable_names) > 2:
            raise OptionError(f"{self} must name the one or two fields to truncate.")

    @classmethod
    def of(cls, schema: Schema, name: str, padding_side: str | None = None) -> Self:
        """Return the template of one field with its special tokens.

        Args:
            schema: The schema that `Layout.templates` received.
            name: A field of ids or of float arrays.
            padding_side: "right" or "left". It overrides the layout's.
        """
        field = get_sequence_field(schema, name, ("tokens", "array"))
        parts = (field.prefix, name, field.suffix)
        aligned_with = INPUT_IDS if name == LOSS_MASK else None
        return cls(parts, padding_side=padding_side, aligned_with=aligned_with)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if isinstance(part, str))

    @property
    def truncatable_fields(self) -> tuple[str, ...]:
        if self.truncate is None:
            return self.fields
        return tuple(self.truncate)

    @property
    def term(self) -> LengthTerm:
        """The length of the row, as a function of the lengths of its fields."""
        constant_count = sum(len(part) for part in self.parts if not isinstance(part, str))
        keys = (self.length_key,) if self.length_key else self.fields
        return LengthTerm(keys, constant_count, self.max_length)

    def can_fit(self, lengths: Lengths, max_length: int, min_token_count: int = 1) -> Array:
        """Return which samples fit `max_length` if truncation must leave `min_token_count` ids."""
        total_lengths = self.term._replace(max_length=None)(lengths)
        fixed_lengths = total_lengths - LengthTerm(self.truncatable_fields, 0)(lengths)
        fits_truncated = fixed_lengths + min_token_count <= max_length
        return np.asarray((total_lengths <= max_length) | fits_truncated)


def combine_limits(first: int | None, second: int | None) -> int:
    """Return the lower of two length limits, where None means no limit."""
    return min(first or NO_LIMIT, second or NO_LIMIT)


def count_common_prefix(first: Iterable[object], second: Iterable[object]) -> int:
    """Return the number of leading items in which `first` and `second` are equal."""
    count = 0
    for first_item, second_item in zip(first, second, strict=False):
        if first_item != second_item:
            break
        count += 1
    return count


def truncate_lengths(lengths: list[Array], capacities: Array) -> list[Array]:
    """Return the `lengths` of one or two fields, reduced to sum to at most `capacities`.

    As in Hugging Face's "longest_first", the longer field is truncated first, and gets the extra
    token of an odd capacity.
    """
    if len(lengths) == 1:
        return [np.minimum(lengths[0], capacities)]
    first, second = lengths
    shorter = np.minimum(np.minimum(first, second), capacities // 2)
    longer = np.minimum(np.maximum(first, second), capacities - shorter)
    is_first_longer = first > second
    return [np.where(is_first_longer, longer, shorter), np.where(is_first_longer, shorter, longer)]


@dataclass(frozen=True)
class Segments:
    """The ranges of `Sequences.values` that make up some samples, by part and then by sample."""

    part_indices: Sequence[int]  # in the template, without the parts that are always empty
    starts: Array
    lengths: Array

    @cached_property
    def total_lengths(self) -> Array:
        """The length of each sample."""
        if len(self.lengths) == 1:
            return np.asarray(self.lengths[0])
        return np.asarray(self.lengths.sum(0))

    def select_parts(self, first_part: int, stop_part: int) -> Segments:
        """Return the segments of the template's `parts[first_part:stop_part]`."""
        first = bisect_left(self.part_indices, first_part)
        parts = slice(first, bisect_left(self.part_indices, stop_part))
        return Segments(self.part_indices[parts], self.starts[parts], self.lengths[parts])

    def sum_lengths(self, first_part: int, stop_part: int) -> Array:
        """Return, by sample, the length of the template's `parts[first_part:stop_part]`."""
        return self.select_parts(first_part, stop_part).total_lengths

    def slice_tokens(self, offsets: Array, token_counts: Array) -> Segments:
        """Return the segments of `token_counts[i]` tokens of sample `i`, from `offsets[i]` on."""
        starts = np.empty_like(self.starts)
        lengths = np.empty_like(self.lengths)
        for part, part_lengths in enumerate(self.lengths):
            skipped_counts = np.minimum(offsets, part_lengths)
            starts[part] = self.starts[part] + skipped_counts
            lengths[part] = np.minimum(part_lengths - skipped_counts, token_counts)
            offsets = offsets - skipped_counts
            token_counts = token_counts - lengths[part]
        return Segments(self.part_indices, starts, lengths)


class Sequences:
    """One template over a window: every sample's row, ready to be gathered.

    Each part of a sample is a segment of `values`, which `get_segments` locates.

    Args:
        templates: One for each schema. They differ only in their constant ids.
        schemas: The schemas of the window's sources.
        columns: By field, its column in each block.
        buffer: Holds the values of those columns. It is modified.
        variants: By sample, its index into `templates` and `schemas`. None if there is one schema.
        options: Provides `max_length`.

    Attributes:
        lengths: The length of each row as a model receives it: truncated, with special tokens.
        values: The values of the fields, followed by the constant ids of each part.
    """

    def __init__(
        self,
        templates: Sequence[Template],
        schemas: Sequence[Schema],
        columns: Mapping[str, Sequence[Column]],
        buffer: ValueBuffer,
        variants: Array | None,
        options: BatchingConfig,
    ) -> None:
        self.template = templates[0]
        self._variants = variants
        names = self.template.fields
        self.field = next(field for field in schemas[0].fields if field.name == names[0])

        # By field and then by sample: the segment of `values`. Samples are looked up in random
        # order, and small dtypes keep these tables in the CPU cache.
        self._starts: dict[str, Array] = {}
        self._lengths: dict[str, Array] = {}
        arrays = []
        value_count = len(buffer.values)
        for name in names:
            block_lengths = [np.asarray(column.lengths) for column in columns[name]]
            lengths = downcast_unsigned(np.concatenate(block_lengths))
            self._lengths[name] = lengths
            self._starts[name] = _compute_starts(
                lengths, columns[name], buffer.offsets[name], np.min_scalar_type(value_count)
            )

        # By index of a constant part: the start and the length of its ids for each variant.
        self._constants: dict[int, tuple[Array, Array]] = {}
        parts_by_index = zip(*(template.parts for template in templates), strict=True)
        for part_index, variant_parts in enumerate(parts_by_index):
            if not isinstance(variant_parts[0], str) and any(variant_parts):
                part_lengths = np.array([len(part) for part in variant_parts], np.int32)
                self._constants[part_index] = (
                    compute_offsets(part_lengths)[:-1] + value_count,
                    part_lengths,
                )
                arrays.append(downcast_unsigned(np.array(list(chain(*variant_parts)), np.uint64)))
                value_count += int(part_lengths.sum())
        # With one more item, the start of an empty last segment is a valid index too.
        arrays.append(np.zeros((1, *self.field.shape), np.uint8))
        buffer.append(arrays)
        self.values = buffer.values

        constant_counts = np.array([template.term.added_count for template in templates], np.int32)
        self.lengths: Array = np.full(len(lengths), self._expand_variants(constant_counts))
        for lengths in self._lengths.values():
            np.add(self.lengths, lengths, out=self.lengths, dtype=np.int32)
        self._suffix_lengths: Array | None = None  # by sample, if truncation shortens the suffix
        max_length = combine_limits(options.max_length, self.template.max_length)
        if self.lengths.max() > max_length:
            self._truncate(max_length, schemas, columns)

    def get_segments(self, rows: Array) -> Segments:
        """Return the segments of the samples at the indices `rows`."""
        parts = self.template.parts
        part_indices = [
            index
            for index, part in enumerate(parts)
            if isinstance(part, str) or index in self._constants
        ]
        starts = np.empty((len(part_indices), len(rows)), np.int64)
        lengths = np.empty_like(starts)
        for table_row, index in enumerate(part_indices):
            part = parts[index]
            if isinstance(part, str):
                starts[table_row] = self._starts[part].take(rows)
                lengths[table_row] = self._lengths[part].take(rows)
            else:
                variant_starts, variant_lengths = self._constants[index]
                starts[table_row] = self._expand_variants(variant_starts, rows)
                lengths[table_row] = self._expand_variants(variant_lengths, rows)
        if self._suffix_lengths is not None:
            lengths[-1] = self._suffix_lengths.take(rows)
        return Segments(part_indices, starts, lengths)

    def compute_hashes(self, rows: Array) -> Array:
        """Return a hash for each of the samples at `rows`, which is equal for equal ids."""
        [name] = self.template.fields
        starts = self._starts[name][:-1].astype(np.int64)
        lengths = self._lengths[name].astype(np.int64)
        # A collision only moves a sample to another batch, so a weak hash suffices: the length,
        # the sum of the ids, and four of them.
        prefix_sums = compute_offsets(self.values)
        id_sums = prefix_sums[starts + lengths] - prefix_sums[starts]
        hashes = hash_integers(id_sums, lengths.view(np.uint64))
        for quarter in range(4):
            # An empty sample starts at another sample's id, which must not affect its hash.
            ids = self.values.take(starts + lengths * quarter // 4) * (lengths > 0)
            hashes = hash_integers(ids, hashes)
        if self.template.is_optional:
            absent_rows = np.flatnonzero(self.lengths == 0)
            hashes[absent_rows] = hash_integers(absent_rows, hashes[absent_rows])
        return hashes.take(rows)

    def gather_unpadded(self, rows: Array) -> Column:
        """Return the rows of the samples at the indices `rows`, in the stored dtype."""
        segments = self.get_segments(rows)
        # Transposed, so that the parts of each sample are consecutive.
        indices = concatenate_ranges(segments.starts.T.ravel(), segments.lengths.T.ravel())
        return Column(self.values[indices], self.lengths[rows])

    def _expand_variants(self, by_variant: Array, rows: Array | slice = slice(None)) -> Array:
        """Return the value of each sample's variant, or one scalar if there is one variant."""
        return by_variant[0 if self._variants is None else self._variants[rows]]

    def _truncate(
        self, max_length: int, schemas: Sequence[Schema], columns: Mapping[str, Sequence[Column]]
    ) -> None:
        rows = np.flatnonzero(self.lengths > max_length)
        names = self.template.truncatable_fields
        old_lengths = [self._lengths[name][rows].astype(np.int32) for name in names]
        excess_counts = self.lengths[rows] - max_length
        last_part = len(self.template.parts) - 1
        if self.template.cuts_suffix and last_part in self._constants:
            # The suffix is shortened before any field is.
            _, variant_lengths = self._constants[last_part]
            suffix_lengths = np.full(len(self.lengths), self._expand_variants(variant_lengths))
            removed_counts = np.minimum(suffix_lengths[rows], excess_counts)
            suffix_lengths[rows] -= removed_counts
            excess_counts -= removed_counts
            self._suffix_lengths = downcast_unsigned(suffix_lengths)
        self.lengths[rows] = max_length
        capacities = (sum(old_lengths) - excess_counts).clip(0)
        new_lengths = truncate_lengths(old_lengths, capacities)
        for name, old, new in zip(names, old_lengths, new_lengths, strict=True):
            self._lengths[name][rows] = new
            if self.template.keep_eos:
                self._move_eos(name, rows, old, schemas, columns)

    def _move_eos(
        self,
        name: str,
        rows: Array,
        old_lengths: Array,
        schemas: Sequence[Schema],
        columns: Mapping[str, Sequence[Column]],
    ) -> None:
        """Where a truncated sample's stored ids end in EOS, copy its last value to its new end."""
        ids_name = self.template.aligned_with or name
        if ids_name not in columns:
            ids_name = name
        ids_fields = [
            field for schema in schemas for field in schema.fields if field.name == ids_name
        ]
        # A field with a suffix is stored without EOS. -1 matches no id.
        eos_ids = np.array(
            [-1 if field.eos_id is None or field.suffix else field.eos_id for field in ids_fields]
        )
        if eos_ids.max() < 0:
            return

        starts = self._starts[name][rows].astype(np.int64)
        last_values = self.values[starts + old_lengths - 1]
        last_ids = last_values
        # This row is a mask, so the field that it marks shows which samples end in EOS.
        if ids_name != name:
            ids = Column.join(columns[ids_name])
            last_ids = np.append(ids.values, 0)[ids.bounds[rows + 1] - 1]
        new_lengths = self._lengths[name][rows].astype(np.int64)
        has_eos = (last_ids == self._expand_variants(eos_ids, rows)) & (new_lengths > 0)
        new_ends = starts + new_lengths - 1
        self.values[new_ends[has_eos]] = last_values[has_eos]


def _compute_starts(
    lengths: Array, columns: Sequence[Column], offsets: Sequence[int], dtype: np.dtype[Any]
) -> Array:
    """Return the start of each row of `columns`, which lie at `offsets`, and then the last end."""
    steps = np.empty(len(lengths) + 1, dtype)
    steps[0] = 0
    steps[1:] = lengths
    row = 0
    stop = 0
    for column, offset in zip(columns, offsets, strict=True):
        # Other fields may lie between two columns.
        if offset > stop:
            steps[row] += offset - stop
        row += len(column)
        stop = offset + len(column.values)
    return steps.cumsum(dtype=dtype, out=steps)
