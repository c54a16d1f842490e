"""T5's span corruption."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from shardstream.augment.base import Augment, BlockFunction, SampleSeeds
from shardstream.errors import OptionError, validate_int
from shardstream.format.block import Block, Column
from shardstream.format.lengths import LengthTerm
from shardstream.format.schema import MAX_ID, SOURCE, TARGET, Field, Schema
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned


@dataclass(frozen=True)
class SpanCorruption(Augment):
    """Replaces random spans of a text by sentinels in `src`, and puts the spans in `tgt`.

    Args:
        field: The token field of the text. By default the only token field, or else `src`.
        noise_density: The fraction of the tokens that are in spans.
        mean_span_length: The mean number of tokens in a span.
        sentinels: The ids of the sentinels, in order. By default those from `<extra_id_0>` on.
    """

    field: str | None = None
    _: KW_ONLY
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    sentinels: Sequence[int] | None = None
    keeps_text_readable = False

    def __post_init__(self) -> None:
        if not (0 < self.noise_density < 1 and self.mean_span_length >= 1):
            raise OptionError(f"{self} needs a density between 0 and 1, and spans of 1 or more.")

    def get_copied_fields(self, schema: Schema) -> Mapping[str, str]:
        names = [field.name for field in schema.token_fields]
        default_fields = schema.without_extra_fields().token_fields
        name = self.field or (default_fields[0].name if len(default_fields) == 1 else SOURCE)
        if name not in names:
            raise OptionError(f"SpanCorruption needs the text {name!r}, of {schema.describe()}.")
        return {SOURCE: name, TARGET: name}

    def get_truncated_input(self, schema: Schema, max_length: int | None) -> LengthTerm | None:
        [text] = (field for field in schema.fields if field.name == SOURCE)
        return LengthTerm((SOURCE,), text.added_count, max_length)

    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        [text] = (field for field in schema.fields if field.name == SOURCE)
        sentinel_ids = self.sentinels
        if sentinel_ids is None and text.tokenizer:
            sentinel_ids = _find_sentinel_ids(load_tokenizer(text))
        if sentinel_ids is None or not len(sentinel_ids):
            raise OptionError(
                "The tokenizer has no <extra_id_0>. Pass SpanCorruption(sentinels=[...]), with "
                "an unused id for each span that a sample may have."
            )
        sentinel_ids = [validate_int("A sentinel", i, 0, MAX_ID) for i in sentinel_ids]
        max_text_length = MAX_ID
        if max_length:
            max_text_length = max(max_length - text.added_count, 1)
        # A field with a suffix is stored without EOS.
        stored_eos_id = None if text.suffix else text.eos_id
        return partial(
            self._apply, downcast_unsigned(np.array(sentinel_ids)), max_text_length, stored_eos_id
        )

    def _apply(
        self,
        sentinels: Array,
        max_text_length: int,
        eos_id: int | None,
        block: Block,
        seeds: SampleSeeds,
    ) -> Block:
        text = block[SOURCE]
        starts = text.bounds[:-1]
        stops = text.bounds[1:]
        stored_lengths = stops - starts
        # Encoded input includes its EOS, which is not corrupted, and ends both sides.
        has_eos = (stored_lengths > 0) & (np.append(text.values, 0)[stops - 1] == eos_id)
        # A text is truncated first, or else the target would hold spans that the source has lost.
        lengths = np.minimum(stored_lengths, max_text_length) - has_eos
        noise_counts, span_counts = self._count_noise(lengths, len(sentinels))
        clean_counts = lengths - noise_counts

        # By span: its length, and that of the run of clean tokens before it. The two partitions
        # use disjoint ranges of the sample's random bits.
        token_bits = seeds.compute_token_bits(SOURCE, text)
        noise_lengths = _partition(noise_counts, span_counts, token_bits, starts)
        clean_lengths = _partition(clean_counts, span_counts, token_bits, starts + noise_counts)

        # Both sides consist of segments of `values`: two for each span, and then EOS.
        values = np.concatenate([text.values, sentinels])
        # Truncated tokens and EOS lie between the texts in `values`, and shift the later ones.
        skipped_counts = compute_offsets(stored_lengths - lengths)[:-1].repeat(span_counts)
        clean_starts = compute_offsets(noise_lengths + clean_lengths)[:-1] + skipped_counts
        noise_starts = clean_starts + clean_lengths
        sentinel_starts = len(text.values) + concatenate_ranges(
            np.zeros_like(span_counts), span_counts
        )
        ones = np.ones_like(sentinel_starts)
        eos_segments = 2 * compute_offsets(span_counts)[1:]

        def gather_side(
            pair_starts: list[Array], pair_lengths: list[Array], token_counts: Array
        ) -> Column:
            segment_starts = np.stack(pair_starts, 1).ravel()
            segment_starts = np.insert(segment_starts, eos_segments, stops - has_eos)
            segment_lengths = np.insert(np.stack(pair_lengths, 1).ravel(), eos_segments, has_eos)
            ids = values[concatenate_ranges(segment_starts, segment_lengths)]
            return Column(ids, token_counts + span_counts + has_eos)

        source = gather_side([clean_starts, sentinel_starts], [clean_lengths, ones], clean_counts)
        target = gather_side([sentinel_starts, noise_starts], [ones, noise_lengths], noise_counts)
        return {**block, SOURCE: source, TARGET: target}

    def _count_noise(self, lengths: Array, max_span_count: int) -> tuple[Array, Array]:
        """Return, for texts of `lengths`, the number of tokens in spans and the number of spans."""
        # Where the length allows it, there is at least one noise token and one clean token.
        noise_counts = np.round(lengths * self.noise_density).clip(1, (lengths - 1).clip(1))
        noise_counts = np.minimum(noise_counts.astype(int), lengths)
        span_counts = np.round(noise_counts / self.mean_span_length).astype(int)
        span_counts = span_counts.clip(1, max_span_count)
        # Each span needs a token, and a clean token before it.
        span_counts = np.minimum(span_counts, (lengths - noise_counts).clip(1))
        return noise_counts, np.minimum(span_counts, noise_counts)


def _find_sentinel_ids(tokenizer: Any) -> list[int]:
    ids: list[int] = []
    while True:
        token_id = tokenizer.get_token_id(f"<extra_id_{len(ids)}>")
        if token_id is None:
            return ids
        ids.append(token_id)


def _partition(totals: Array, part_counts: Array, random_bits: Array, bit_starts: Array) -> Array:
    """Divide each `totals[r]` into `part_counts[r]` random parts, and return all their lengths.

    Row `r` uses the `totals[r] - 1` items of `random_bits` from `bit_starts[r]` on.
    """
    # A gap lies between two tokens. A partition is a choice of `part_count - 1` gaps.
    gap_counts = (totals - 1).clip(0)
    gap_indices = concatenate_ranges(np.zeros_like(gap_counts), gap_counts).astype(np.uint64)
    # One sort shuffles the gaps of every row. From the high bits to the low ones, a key holds the
    # row, random bits, and the gap's index.
    gap_bits = int(gap_counts.max()).bit_length()
    row_bits = len(gap_counts).bit_length()
    row_keys = np.arange(len(gap_counts), dtype=np.uint64) << np.uint64(64 - row_bits)
    keys = random_bits[concatenate_ranges(bit_starts, gap_counts)] >> np.uint64(row_bits + gap_bits)
    keys <<= np.uint64(gap_bits)
    keys |= gap_indices | row_keys.repeat(gap_counts)
    keys.sort()

    split_counts = (part_counts - 1).clip(0)
    chosen_keys = keys[concatenate_ranges(compute_offsets(gap_counts)[:-1], split_counts)]
    chosen_gaps = (chosen_keys & np.uint64(2**gap_bits - 1)).astype(np.int64)
    row_bounds = compute_offsets(totals)
    inner_bounds = chosen_gaps + 1 + row_bounds[:-1].repeat(split_counts)
    return np.diff(np.sort(np.concatenate([[0], inner_bounds, row_bounds[1:][part_counts > 0]])))
