"""Finding the samples that equal an earlier one, by their hashes."""

import json
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardstream.errors import OptionError
from shardstream.format.block import Block, count_samples
from shardstream.format.schema import CHOSEN, INPUT_IDS, LOSS_MASK, PROMPT, REJECTED, Field, Schema
from shardstream.ingest.chat import MESSAGES
from shardstream.ingest.rows import FILE, LINE
from shardstream.ingest.strings import column_to_strings, strings_to_column
from shardstream.ragged import Array

# The keys under which the manifest counts duplicates.
DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near_duplicate"
# The stored fields into which each input field of a conversation is rendered.
_RENDERED_FIELDS = {
    MESSAGES: (INPUT_IDS, LOSS_MASK),
    CHOSEN: (PROMPT, CHOSEN),
    REJECTED: (PROMPT, REJECTED),
}


class DuplicateStatus(IntEnum):
    NEW = 0
    EXACT = 1
    NEAR = 2


class DuplicateKeys(NamedTuple):
    """What duplicates are found by. A sample that a filter drops has only zeros."""

    sample_count: int
    hashes: Array | None  # if exact duplicates are dropped
    signatures: Array | None  # if near-duplicates are dropped


def select_hashed_fields(
    input_fields: tuple[Field, ...],
    duplicates: bool | Sequence[str],
    unstored_names: Collection[str],
) -> list[Field]:
    """Return the fields in which duplicates are equal, for a value of `Filters.duplicates`."""
    input_names = {field.name for field in input_fields}
    if isinstance(duplicates, bool):
        ignored_names = set(unstored_names)
        # Each sample has its own location, so hashing that would find no duplicates.
        if input_names >= {FILE, LINE}:
            ignored_names |= {FILE, LINE}
        return [field for field in input_fields if field.name not in ignored_names]
    for name in duplicates:
        if name not in input_names:
            raise OptionError(
                f"Duplicates cannot be found by {name!r}: the samples hold "
                f"{Schema(input_fields).describe()}. Store it as a field too."
            )
    return [field for field in input_fields if field.name in duplicates]


def select_stored_fields(
    schema: Schema, duplicates: bool | Sequence[str], has_chats: bool
) -> list[Field]:
    """Like `select_hashed_fields`, for comparing samples as `schema` stores them."""
    # An append may list the fields in another order than the dataset does.
    fields = tuple(sorted(schema.fields, key=lambda field: field.name))
    if has_chats and not isinstance(duplicates, bool):
        duplicates = [
            stored_name
            for name in duplicates
            for stored_name in _RENDERED_FIELDS.get(name, (name,))
        ]
    return select_hashed_fields(fields, duplicates, ())


def sort_chat_keys(samples: Block) -> Block:
    """Return `samples` with the keys of all JSON objects in their conversations sorted."""
    sorted_samples = dict(samples)
    for name in samples.keys() & _RENDERED_FIELDS.keys():
        texts = column_to_strings(samples[name]).to_pylist()
        sorted_texts = [json.dumps(json.loads(text), sort_keys=True) for text in texts]
        sorted_samples[name] = strings_to_column(pa.array(sorted_texts, pa.large_string()))
    return sorted_samples


def hash_samples(fields: Sequence[Field], samples: Block) -> Array:
    """Return 64 bits for each sample, which do not depend on the dtype of its ids."""
    hashes = [0] * count_samples(samples)
    for field in fields:
        column = samples[field.name]
        values = column.values
        if field.kind in ("tokens", "int"):
            values = values.astype(np.int64)
        data = values.tobytes()
        byte_bounds = column.bounds * values[:1].nbytes
        rows = (data[start:stop] for start, stop in pairwise(byte_bounds.tolist()))
        # The hash of the earlier fields is the seed for this one.
        hashes = list(map(xxhash.xxh3_64_intdigest, rows, hashes))
        if column.items is not None:
            # Lists with the same concatenation may have different items.
            item_lengths = column.group_values(column.items.values.tolist())
            rows = (str(lengths).encode() for lengths in item_lengths)
            hashes = list(map(xxhash.xxh3_64_intdigest, rows, hashes))
    return np.array(hashes, np.uint64)


class SeenHashes:
    """A set of hashes in 8 bytes each: sorted runs, each several times the next one's size."""

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def add(self, hashes: Array) -> Array:
        """Add `hashes`, and return which are first occurrences.

        0 marks a sample that a filter drops, and always counts as new.
        """
        new_hashes, indices = np.unique(hashes, return_index=True)
        for run in self._runs:
            is_new = run[run.searchsorted(new_hashes).clip(max=len(run) - 1)] != new_hashes
            new_hashes = new_hashes[is_new]
            indices = indices[is_new]
        if len(new_hashes):
            self._runs.append(new_hashes.copy())  # `resize` needs an array that is not a view
        # Merging runs of similar size keeps their number logarithmic in the number of hashes.
        while len(self._runs) > 1 and len(self._runs[-2]) < 4 * len(self._runs[-1]):
            small_run = self._runs.pop()
            large_run = self._runs[-1]
            # Resizing and sorting in place avoids a second copy of the largest run.
            large_run.resize(len(large_run) + len(small_run), refcheck=False)
            large_run[-len(small_run) :] = small_run
            large_run.sort()
        is_first = hashes == 0
        is_first[indices] = True
        return np.asarray(is_first)
