"""A user's function of one sample, as an augmentation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardstream.augment.base import Augment, BlockFunction, Fallback, SampleSeeds
from shardstream.augment.chain import AugmentChain
from shardstream.batch.samples import SampleReader
from shardstream.errors import InputError, OptionError
from shardstream.format.block import Block
from shardstream.format.schema import Field, Schema
from shardstream.format.values import build_field_column


class _Sample(dict[str, Any]):
    index: int
    source: int


@dataclass(frozen=True)
class SampleFunction(Augment):
    """Calls `function` with each sample, and with a generator that is seeded for that sample."""

    function: Callable[[Any, np.random.Generator], Mapping[str, Any]]
    growth: float
    allows_stored: bool = False  # see `Fallback`
    reads_all_fields = True
    supports_pieces = True

    @property
    def fallback(self) -> Fallback:
        return Fallback(allows_stored=self.allows_stored)

    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        used_fields = [field for field in schema.fields if field.name in used_names]
        return partial(self._apply, schema, used_fields)

    def _apply(
        self, schema: Schema, used_fields: Sequence[Field], block: Block, seeds: SampleSeeds
    ) -> Block:
        # The function may modify its sample's arrays, so they are copies.
        reader = SampleReader(schema.fields, block, copies=True)
        field_names = block.keys()
        indices = seeds.indices.tolist()

        results = []
        for row, (index, rng) in enumerate(zip(indices, seeds.iter_generators(), strict=True)):
            sample = reader.fill_sample(_Sample(), row)
            sample.index = index
            sample.source = seeds.source
            result = self.function(sample, rng)
            if not (isinstance(result, Mapping) and result.keys() <= field_names):
                raise InputError(
                    f"augment returned {result!r:.100} for sample {index:,}, but must return a "
                    f"dict of {schema.describe()}. To fill a new field, first make it a copy of "
                    'another, as with Source(url, fields={"src": "text", "tgt": "text"}).'
                )
            results.append(result)
        try:
            return {field.name: build_field_column(field, results, 0) for field in used_fields}
        except InputError:
            # That error has the row in the block. Find the sample, to report its index instead.
            for result, index in zip(results, indices, strict=True):
                for field in used_fields:
                    _check_result(field, result, index)
            raise


def _check_result(field: Field, result: Mapping[str, Any], index: int) -> None:
    try:
        build_field_column(field, [result], index)
    except InputError as error:
        raise error.with_location("After augment").with_remedy("") from None


def resolve_augments(augment: Any, sources: Sequence[str]) -> list[Augment | None]:
    """Return the augmentation of each source of a mix, or of the only source.

    Args:
        augment: The dataset's option: an augmentation or a list, or those by source name.
        sources: The names of the sources of a mix. It is empty if the dataset is not a mix.
    """
    if not isinstance(augment, Mapping):
        return [_to_augment(augment)] * max(len(sources), 1)
    augments: list[Augment | None] = [None] * len(sources)
    # The name of an inner mix applies to all its sources. Their longer names override it.
    for name in sorted(augment, key=lambda name: len(str(name))):
        indices = [i for i, source in enumerate(sources) if f"{source}/".startswith(f"{name}/")]
        if not indices:
            raise OptionError(
                f"augment names {name!r}, and the sources of the Mix are {list(sources)!r:.200}."
            )
        for index in indices:
            augments[index] = _to_augment(augment[name])
    return augments or [None]


def _chain_augments(items: Sequence[Any]) -> Augment | None:
    steps: list[Augment] = []
    for step in map(_to_augment, items):
        if isinstance(step, AugmentChain):
            steps += step.steps
        elif step:
            steps.append(step)
    if len(steps) > 1:
        return AugmentChain(steps)
    # A list of one gives the same samples as its item, and so accepts the same states.
    return next(iter(steps), None)


def _to_augment(augment: Any) -> Augment | None:
    if isinstance(augment, Augment | None):
        return augment
    if isinstance(augment, list | tuple):
        return _chain_augments(augment)
    if not callable(augment) or isinstance(augment, type):
        raise OptionError(
            "augment is a function of a sample and a generator, SubwordSampling(), "
            f"SpanCorruption(), TextAugmentation(function) or a list, not {augment!r:.60}."
        )
    # Users set these options as attributes of their function.
    growth = float(getattr(augment, "growth", 0))
    return SampleFunction(augment, growth, bool(getattr(augment, "allow_unaugmented", False)))
