"""A list of augmentations, which are applied in order."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardstream.augment.base import Augment, BlockFunction, Fallback, SampleSeeds
from shardstream.errors import OptionError
from shardstream.format.block import Block
from shardstream.format.lengths import LengthTerm
from shardstream.format.schema import Field, Schema
from shardstream.plan.rng import hash_integers


class AugmentChain(Augment):
    """Passes the result of each of `steps` to the next one."""

    def __init__(self, steps: Sequence[Augment]) -> None:
        for index, step in enumerate(steps):
            blockers = [earlier for earlier in steps[:index] if not earlier.keeps_text_readable]
            if step.reads_text and blockers:
                raise OptionError(
                    f"{type(step).__name__} needs the ids that the tokenizer gives a text, and "
                    f"{type(blockers[0]).__name__} changes those. Put {type(step).__name__} first "
                    "in the list."
                )
        self.steps = tuple(steps)
        self.reads_all_fields = any(step.reads_all_fields for step in steps)
        self.supports_pieces = all(step.supports_pieces for step in steps)
        if any(step.growth for step in steps):
            self.growth = math.prod(max(step.growth, 1.0) for step in steps)

    @property
    def fallback(self) -> Fallback:
        fallbacks = [step.fallback for step in self.steps]
        return Fallback(
            redraw_count=min(fallback.redraw_count for fallback in fallbacks),
            allows_stored=all(fallback.allows_stored for fallback in fallbacks),
            avoids_truncation=all(fallback.avoids_truncation for fallback in fallbacks),
        )

    def get_copied_fields(self, schema: Schema) -> Mapping[str, str]:
        copied_fields: dict[str, str] = {}
        for step in self.steps:
            copied_fields |= step.get_copied_fields(schema) or {}
        return copied_fields

    def get_truncated_input(self, schema: Schema, max_length: int | None) -> LengthTerm | None:
        terms = (step.get_truncated_input(schema, max_length) for step in self.steps)
        return next(filter(None, terms), None)

    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        functions = [
            step.bind(schema, used_names, load_tokenizer, cache, max_length) for step in self.steps
        ]
        return partial(_apply_in_order, functions)


def _apply_in_order(functions: Sequence[BlockFunction], block: Block, seeds: SampleSeeds) -> Block:
    for index, function in enumerate(functions):
        # With equal seeds, two steps would make the same random choices. The index is offset
        # because a redraw hashes small integers into the same keys.
        keys = hash_integers(np.array([2**32 + index]), seeds.keys)
        # A step may return only the fields that the layout reads.
        block = block | function(block, seeds._replace(keys=keys))
    return block
