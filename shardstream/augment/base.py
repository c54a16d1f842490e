"""The interface of augmentations, and the seeds of their random choices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardstream.format.block import Block, Column
from shardstream.format.lengths import LengthTerm
from shardstream.format.schema import Field, Schema
from shardstream.format.wire import compute_hash
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, concatenate_ranges


class SampleSeeds(NamedTuple):
    """What determines the random choices for the samples of one block."""

    keys: Array  # by sample: a uint64 seed
    indices: Array  # by sample: its index in the dataset
    source: int  # the index of the block's source in a mix
    redraw_count: int = 0  # the number of earlier results for these samples that fit no batch

    def compute_token_bits(self, name: str, column: Column) -> Array:
        """Return 64 random bits for each token of `column`, which is the field `name`."""
        lengths = np.diff(column.bounds)
        # The name is part of the key, so that two fields of a sample get independent bits.
        field_keys = hash_integers(np.array([compute_hash(name.encode())], np.uint64), self.keys)
        token_indices = concatenate_ranges(np.zeros_like(lengths), lengths)
        return hash_integers(token_indices, field_keys.repeat(lengths))

    def iter_generators(self) -> Iterator[np.random.Generator]:
        """Yield a generator that is seeded for each sample, and valid until the next is yielded."""
        # Setting one generator's state is several times faster than creating a generator.
        bit_generator = np.random.PCG64(0)
        rng = np.random.Generator(bit_generator)
        state: Any = bit_generator.state
        # That state has 128 bits: the sample's key, and a hash of the key.
        key_hashes = hash_integers(np.ones(1), self.keys)
        for high_bits, low_bits in zip(self.keys.tolist(), key_hashes.tolist(), strict=True):
            state["state"]["state"] = high_bits << 64 | low_bits
            bit_generator.state = state
            yield rng


BlockFunction = Callable[[Block, SampleSeeds], Block]


class Fallback(NamedTuple):
    """What happens to an augmented sample that no batch can hold, or that has nothing to learn."""

    redraw_count: int = 16  # how often it is augmented again, with other random choices
    allows_stored: bool = False  # the stored sample then replaces it; otherwise reading raises
    avoids_truncation: bool = False  # this also applies if only the augmented sample is truncated


class Augment(ABC):
    """An augmentation receives ids as they are stored. Special tokens and tags are added later."""

    reads_all_fields = False  # whether it also needs the fields that the layout does not use
    supports_pieces = False  # whether it can change the pieces of `too_long="split"`
    reads_text = False  # whether it needs ids that are the tokenizer's encoding of a text
    keeps_text_readable = True  # whether its results can be such ids
    growth = 0.0  # the minimum factor by which the plan lets the number of batches grow

    def get_copied_fields(self, schema: Schema) -> Mapping[str, str] | None:
        """Return the `Source.fields` that add its output fields to `schema`, if it needs any."""
        return None

    @property
    def fallback(self) -> Fallback:
        # A stored sample can be wrong data: for a denoising task, its input equals its label.
        return Fallback()

    def get_truncated_input(self, schema: Schema, max_length: int | None) -> LengthTerm | None:
        """Return the stored row that it truncates before augmenting, with that row's limit."""
        return None

    @abstractmethod
    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        """Return the function that augments the blocks of one dataset.

        Args:
            schema: The dataset's schema.
            used_names: The fields that reach the model.
            load_tokenizer: Returns the stored tokenizer of a field.
            cache: Holds values that the other datasets of the same source can reuse.
            max_length: The length to which the layout truncates the model's input.
        """
