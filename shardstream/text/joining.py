"""Tokenizes a prompt and its response as one text, and splits the ids into the two fields."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.block import Column
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array, compute_offsets, concatenate_ranges
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.tokenization import FieldEncoder

_MAX_CHECKED_PROMPTS = 256
_WHITESPACE_BYTES = list(b" \t\n\r")


def _concatenate_texts(texts: pa.Array, suffixes: pa.Array | str) -> pa.Array:
    if isinstance(suffixes, str):
        suffixes = pa.scalar(suffixes, pa.large_string())
    # The last argument is the separator.
    return pc.binary_join_element_wise(texts, suffixes, pa.scalar("", pa.large_string()))


def _count_equal_ids(
    left: Column, left_starts: Array, right: Column, right_starts: Array, max_counts: Array
) -> Array:
    """Return how many consecutive ids of each row are equal from the starts, up to `max_counts`."""
    left_ids = left.values[concatenate_ranges(left_starts, max_counts)]
    right_ids = right.values[concatenate_ranges(right_starts, max_counts)]
    mismatches = np.flatnonzero(left_ids != right_ids)
    offsets = compute_offsets(max_counts)
    # The first mismatch at or after each row's start. It may be in a later row, or the sentinel.
    first_mismatches = np.append(mismatches, offsets[-1])[mismatches.searchsorted(offsets[:-1])]
    counts: Array = np.minimum(first_mismatches - offsets[:-1], max_counts)
    return counts


def _take_prefixes(ids: Column, prefix_lengths: Array) -> Column:
    return Column(ids.values[concatenate_ranges(ids.bounds[:-1], prefix_lengths)], prefix_lengths)


def _drop_prefixes(ids: Column, prefix_lengths: Array) -> Column:
    starts = ids.bounds[:-1] + prefix_lengths
    lengths = np.diff(ids.bounds) - prefix_lengths
    return Column(ids.values[concatenate_ranges(starts, lengths)], lengths)


def encode_joined(
    encoder: FieldEncoder, prompts: pa.Array, separator: str, responses: pa.Array
) -> tuple[Column, Column]:
    """Tokenize `prompt + separator + response`, and return the prompt's and the response's ids.

    A token that spans the boundary belongs to the response.
    """
    prompts = _concatenate_texts(prompts, separator)
    joined_ids = encoder.encode(_concatenate_texts(prompts, responses))
    prompt_ids = encoder.encode(prompts)
    joined_lengths = np.diff(joined_ids.bounds)
    prompt_lengths = np.diff(prompt_ids.bounds)
    boundaries = _count_equal_ids(
        joined_ids,
        joined_ids.bounds[:-1],
        prompt_ids,
        prompt_ids.bounds[:-1],
        np.minimum(joined_lengths, prompt_lengths),
    )
    rows = np.flatnonzero(boundaries < prompt_lengths)
    if len(rows):
        # Joining changed the last ids of these prompts. If the joined ids still end with those of
        # the response alone, the changed ids belong to the prompt.
        response_ids = encoder.encode(responses.take(rows), is_start=False)
        response_lengths = np.diff(response_ids.bounds)
        max_counts = np.minimum(response_lengths, (joined_lengths - boundaries)[rows])
        tail_starts = joined_ids.bounds[rows + 1] - max_counts
        equal_counts = _count_equal_ids(
            joined_ids, tail_starts, response_ids, response_ids.bounds[:-1], max_counts
        )
        is_intact = equal_counts == response_lengths
        response_starts = joined_lengths[rows] - response_lengths
        boundaries[rows] = np.where(is_intact, response_starts, boundaries[rows])
    return _take_prefixes(joined_ids, boundaries), _drop_prefixes(joined_ids, boundaries)


def breaks_when_joined(
    encoder: FieldEncoder, prompts: pa.Array, responses: pa.Array, is_kept: Array
) -> bool:
    """Return whether concatenating the ids of prompts and responses would give a wrong text.

    It would if nothing separates the two, or if a prompt that ends in whitespace gets other ids
    when joined to its response. Only the rows that `is_kept` selects are checked.
    """
    prompt_bytes = strings_to_column(prompts)
    response_bytes = strings_to_column(responses)
    if not (len(prompt_bytes.values) and len(response_bytes.values)):
        return False
    last_bytes = prompt_bytes.values.take(prompt_bytes.bounds[1:] - 1, mode="clip")
    first_bytes = response_bytes.values.take(response_bytes.bounds[:-1], mode="clip")
    ends_in_whitespace = np.isin(last_bytes, _WHITESPACE_BYTES)
    is_separated = ends_in_whitespace | np.isin(first_bytes, _WHITESPACE_BYTES)
    has_both_sides = (np.diff(prompt_bytes.bounds) > 0) & (np.diff(response_bytes.bounds) > 0)
    if (is_kept & has_both_sides & ~is_separated).any() and _merges_adjacent_words(encoder):
        return True
    rows = np.flatnonzero(ends_in_whitespace & is_kept)[:_MAX_CHECKED_PROMPTS]
    if not len(rows):
        return False
    prompts = prompts.take(rows)
    prompt_ids, _ = encode_joined(encoder, prompts, "", responses.take(rows))
    return not np.array_equal(prompt_ids.values, encoder.encode(prompts).values)


def _merges_adjacent_words(encoder: FieldEncoder) -> bool:
    """Return whether the tokenizer is a causal model's, and puts no space before a text."""
    tokenizer = encoder.tokenizer
    if not isinstance(tokenizer, JsonTokenizer) or tokenizer.get_affixes()[1]:
        return False
    ids = tokenizer.encode(pa.array(["a", "b"], pa.large_string())).values.tolist()
    return tokenizer.decode(ids) == "ab"


def split_preference(
    chosen: Column, rejected: Column, max_prompt_lengths: Array | None = None
) -> tuple[Column, Column, Column]:
    """Return the common prefix of `chosen` and `rejected`, and the remainder of each.

    The prefix of each row is at most as long as `max_prompt_lengths` says.
    """
    max_counts = np.minimum(np.diff(chosen.bounds), np.diff(rejected.bounds))
    if max_prompt_lengths is not None:
        max_counts = np.minimum(max_counts, max_prompt_lengths)
    prompt_lengths = _count_equal_ids(
        chosen, chosen.bounds[:-1], rejected, rejected.bounds[:-1], max_counts
    )
    return (
        _take_prefixes(chosen, prompt_lengths),
        _drop_prefixes(chosen, prompt_lengths),
        _drop_prefixes(rejected, prompt_lengths),
    )


def encode_preference(
    encoder: FieldEncoder, prompts: pa.Array | None, separator: str, sides: Sequence[pa.Array]
) -> tuple[Column, Column, Column]:
    """Return the ids of the prompt, and of the chosen and the rejected response in `sides`.

    The prompt's ids followed by a response's are the ids of their joined text. Without `prompts`,
    the prompt is the common prefix of the two sides.
    """
    if prompts is None:
        chosen, rejected = map(encoder.encode, sides)
        min_lengths = np.minimum(np.diff(chosen.bounds), np.diff(rejected.bounds))
        # Leave each response at least one id.
        return split_preference(chosen, rejected, (min_lengths - 1).clip(0))
    # Takes rows in the order prompt 0, response 0, prompt 1, ... from all prompts, all responses.
    interleaving = np.arange(2 * len(prompts)).reshape(2, -1).T.ravel()
    joined_sides = []
    prompt_lengths = []
    for responses in sides:
        prompt_ids, response_ids = encode_joined(encoder, prompts, separator, responses)
        interleaved = Column.join([prompt_ids, response_ids]).take(interleaving)
        joined_sides.append(Column(interleaved.values, np.diff(interleaved.bounds[::2])))
        prompt_lengths.append(np.diff(prompt_ids.bounds))
    chosen, rejected = joined_sides
    return split_preference(chosen, rejected, np.minimum(*prompt_lengths))
