"""A view in which each sample has one positive and a fixed number of negatives, for `BiEncoder`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from shardstream.batch.segments import copy_segments
from shardstream.errors import OptionError
from shardstream.format.block import (
    Block,
    Column,
    count_samples,
    get_item_count_key,
    get_mean_length_key,
    get_total_length_key,
)
from shardstream.format.lengths import Lengths
from shardstream.format.schema import NEGATIVE, Field, Schema
from shardstream.format.shard import Footer
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, concatenate_ranges
from shardstream.sources.view import MemberSource, View
from shardstream.storage.field_files import FieldFiles

# An augmentation has the same seeds, so each choice here hashes them with a constant of its own.
_POSITIVE_SALT = np.array([0x706F73])
_NEGATIVE_SALT = np.array([0x6E6567])
# A sort key has a sample's row above this many random bits.
_RANDOM_BITS = np.uint64(40)
_log = logging.getLogger("shardstream")


class _Candidates(NamedTuple):
    """The fields of one dataset that hold positives and negatives, and their numbers of texts."""

    view: View
    positive: Field
    negatives: tuple[Field, ...]
    scores: Field | None
    # By selected sample.
    positive_counts: Array
    negative_counts: Array
    score_counts: Array

    @classmethod
    def read(cls, view: View, layout: BiEncoder) -> Self:
        """Count the texts in the footers of `view`. The fields of `layout` must be resolved."""
        positive, *negatives = layout.get_candidate_fields(view.schema)
        scores = view.schema.get(layout.label)
        if scores and scores.kind != "array":
            scores = None
        shard_counts = []
        for _, footer in view.read_footers():
            counts = np.zeros((3, footer.blocks["samples"].sum()), np.int32)
            counts[0] = _count_texts([positive], footer.lengths)
            counts[1] = _count_texts(negatives, footer.lengths)
            if scores:
                counts[2] = footer.lengths[scores.name]
            shard_counts.append(counts)
        return cls(view, positive, tuple(negatives), scores, *np.concatenate(shard_counts, 1))

    @property
    def max_negative_count(self) -> int:
        return int(self.negative_counts.max(initial=0))

    def check_drawable(self) -> None:
        """Raise unless any negative can take any position, and each text has a score."""
        name = self.view.directory.name
        if len({replace(field, name="", is_list=False) for field in self.negatives}) > 1:
            raise OptionError(
                f"The negatives {[field.name for field in self.negatives]} of {name} differ in "
                "their tokenizers or special tokens, so none can be drawn in place of another. "
                "Give them the same prefix and tag, or omit negative_count."
            )
        text_counts = self.positive_counts + self.negative_counts
        if self.scores and (self.scores.shape or (self.score_counts != text_counts).any()):
            row = (self.score_counts != text_counts).argmax()
            raise OptionError(
                f"label={self.scores.name!r} must have one number for each positive and then for "
                f"each negative, and a sample of {name} has {self.score_counts[row]} for "
                f"{text_counts[row]} texts. Name all negatives, or pass label=None."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class CandidateView(MemberSource):
    """Its schema has one positive and `negative_names`, as plain token fields.

    If `draws_texts`, those fields of a block hold all candidates until `draw_texts` has chosen, and
    their lengths are those of the longest candidate, which no draw exceeds.

    Attributes:
        inner: The view that has the candidates.
        negatives: Its fields of negatives.
        scores: Its field with a score for each candidate, if the layout reads that.
        negative_names: The negatives of the layout. All but the first `negative_count` are empty,
            and have no special tokens.
        dropped_count: The samples that are omitted because a list is empty.
        repeating_count: The samples that have fewer negatives than `negative_count`.
    """

    inner: View
    positive: Field
    negatives: tuple[Field, ...]
    scores: Field | None
    negative_names: tuple[str, ...]
    negative_count: int
    dropped_count: int
    repeating_count: int

    @classmethod
    def from_candidates(
        cls, candidates: _Candidates, negative_names: tuple[str, ...], negative_count: int
    ) -> Self:
        """Return the view that gives each sample `negative_count` of the `negative_names`."""
        view, positive, negatives, scores, *_ = candidates
        is_usable = candidates.positive_counts > 0
        if negative_count:
            is_usable &= candidates.negative_counts > 0
        if len(is_usable) and not is_usable.any():
            raise OptionError(
                f"No sample of {view.directory.name} has both a positive and a negative."
            )
        if not is_usable.all():
            mask = view.get_selection().copy()
            mask[mask] = is_usable
            view = view.select(mask)

        removed_names = {*negative_names, *(field.name for field in negatives)}
        stored_names = {
            name: stored_name
            for name, stored_name in view.stored_names.items()
            if name not in removed_names
        }
        fields = {field.name: field for field in view.schema.fields if field.name in stored_names}
        fields[positive.name] = replace(positive, is_list=False)
        if scores:
            # Sources may have stored their scores with different precision.
            fields[scores.name] = replace(scores, dtype="float32")
        for index, name in enumerate(negative_names):
            if index < negative_count:
                field = negatives[index % len(negatives)]
            else:
                field = replace(positive, prefix=(), suffix=(), tag=())
            fields[name] = replace(field, name=name, is_list=False, is_added=False)
            stored_names[name] = view.stored_names[field.name]
        result = cls(
            stored=view.stored,
            added_fields=view.added_fields,
            schema=Schema(tuple(fields.values()), view.schema.pair_template, view.schema.is_joined),
            blocks=view.blocks,
            stored_names=stored_names,
            class_ids=view.class_ids,
            is_renamed=view.is_renamed,
            inner=view,
            positive=positive,
            negatives=negatives,
            scores=scores,
            negative_names=negative_names,
            negative_count=negative_count,
            dropped_count=int(np.count_nonzero(~is_usable)),
            repeating_count=int((candidates.negative_counts[is_usable] < negative_count).sum()),
        )
        if result.draws_texts:
            candidates.check_drawable()
        return result

    @property
    def draws_texts(self) -> bool:
        has_lists = any(field.is_list for field in (self.positive, *self.negatives))
        return has_lists or self.negative_count != len(self.negatives)

    @property
    def has_stored_indices(self) -> bool:
        return self.inner.has_stored_indices

    @property
    def loaded_added_fields(self) -> dict[str, FieldFiles]:
        return self._project_inner().loaded_added_fields

    def check_loaded_values(self, block_count: int) -> None:
        self._project_inner().check_loaded_values(block_count)

    def get_indices(self, block_index: int) -> Array:
        return self.inner.get_indices(block_index)

    def log_warnings(self) -> None:
        """Log how many samples have too few texts."""
        if self.dropped_count:
            _log.warning(
                "%s: %s samples have no negative or no positive, and are dropped. With "
                "negative_count=0, a sample needs no negative.",
                self.directory.name,
                f"{self.dropped_count:,}",
            )
        if self.repeating_count:
            _log.warning(
                "%s: %s samples have fewer than negative_count=%s negatives, and repeat them.",
                self.directory.name,
                f"{self.repeating_count:,}",
                self.negative_count,
            )

    def _project_inner(self) -> View:
        names = [name for name in self.loaded_fields if name not in self.negative_names]
        if self.negative_count:
            names += [field.name for field in self.negatives]
        return self.inner.project(names)

    @property
    def _present_names(self) -> tuple[str, ...]:
        return self.negative_names[: self.negative_count]

    def read_blocks(self, block_indices: Array) -> Iterator[Block]:
        for block in self._project_inner().read_blocks(block_indices):
            if self.negative_count:
                negatives = [block.pop(field.name) for field in self.negatives]
                if self.draws_texts:
                    negatives = [_merge_lists(negatives)] * self.negative_count
                block.update(zip(self._present_names, negatives, strict=True))
            empty = Column(np.zeros(0, np.uint8), np.zeros(count_samples(block), np.uint8))
            yield block | dict.fromkeys(self.negative_names[self.negative_count :], empty)

    def read_footers(self) -> Iterator[tuple[str, Footer]]:
        for shard_name, footer in self.inner.read_footers():
            lengths = {
                name: footer.lengths[name]
                for name in self.loaded_fields
                if name not in self.negative_names and name in footer.lengths
            }
            lengths |= dict.fromkeys(
                self.negative_names, np.zeros(footer.blocks["samples"].sum(), np.uint8)
            )
            if not self.draws_texts:
                for name, field in zip(self._present_names, self.negatives, strict=True):
                    lengths[name] = footer.lengths[field.name]
            else:
                lengths |= _describe_draws([self.positive.name], [self.positive], footer.lengths)
                lengths |= _describe_draws(self._present_names, self.negatives, footer.lengths)
            yield shard_name, Footer(self.schema, footer.blocks, lengths, {})

    def draw_texts(
        self, blocks: Sequence[Block], rows: Array, seeds: Array, limits_draws: bool = False
    ) -> Block:
        """Return the samples at `rows` of the concatenated `blocks`, with their texts chosen.

        The choices for the sample `rows[i]` depend only on the uint64 `seeds[i]`. With
        `limits_draws`, no text is longer than the rounded mean of its candidates.
        """
        candidate_names = {self.positive.name, *self._present_names}
        samples = {
            name: Column.join([block[name] for block in blocks]).take(rows)
            for name in blocks[0]
            if name not in candidate_names
        }
        positives = Column.join([block[self.positive.name] for block in blocks])
        positive_counts = positives.item_counts[rows]
        random_bits = hash_integers(_POSITIVE_SALT, seeds)
        # By sample and text: the index of the choice in the sample's candidates.
        choices = (random_bits % positive_counts.astype(np.uint64)).astype(np.int64)[:, None]
        if limits_draws:
            choices = _replace_long_choices(positives, rows, choices)
        [samples[self.positive.name]] = _take_items(positives, rows, choices)
        if self.negative_count:
            negatives = Column.join([block[self.negative_names[0]] for block in blocks])
            negative_choices = _draw_indices(
                negatives.item_counts[rows],
                self.negative_count,
                hash_integers(_NEGATIVE_SALT, seeds),
            )
            if limits_draws:
                negative_choices = _replace_long_choices(negatives, rows, negative_choices)
            texts = _take_items(negatives, rows, negative_choices)
            samples.update(zip(self._present_names, texts, strict=True))
            choices = np.hstack([choices, negative_choices + positive_counts[:, None]])
        if self.scores:
            scores = samples[self.scores.name]
            values = scores.values[(scores.bounds[:-1, None] + choices).ravel()]
            lengths = np.full(len(rows), choices.shape[1])
            samples[self.scores.name] = Column(values.astype(np.float32), lengths)
        return samples


def _count_texts(fields: Sequence[Field], lengths: Lengths) -> Array:
    """Return each sample's number of texts in `fields`, or one number for all samples."""
    counts = [
        lengths[get_item_count_key(field.name)].astype(np.int64) if field.is_list else 1
        for field in fields
    ]
    return np.asarray(sum(counts))


def _describe_draws(
    names: Sequence[str], fields: Sequence[Field], lengths: Lengths
) -> dict[str, Array]:
    """Return the maximum and the mean length of the texts `names`, if drawn from `fields`."""
    if not names:
        return {}
    max_lengths = np.max([lengths[field.name] for field in fields], 0)
    total_keys = [get_total_length_key(f.name) if f.is_list else f.name for f in fields]
    totals = np.sum([lengths[key] for key in total_keys], 0, np.int64)
    mean_lengths = np.rint(totals / _count_texts(fields, lengths).clip(1)).astype(np.int32)
    return dict.fromkeys(names, max_lengths) | {
        get_mean_length_key(name): mean_lengths for name in names
    }


def _merge_lists(columns: Sequence[Column]) -> Column:
    """Return the column in which each row is the list of that row's texts in all `columns`."""
    if len(columns) == 1:
        return columns[0]
    texts = Column.join([column.flatten() for column in columns])
    rows = np.concatenate([np.arange(len(column)).repeat(column.item_counts) for column in columns])
    counts = np.bincount(rows, minlength=len(columns[0]))
    return _copy_rows(texts, np.argsort(rows, kind="stable")).group_rows(counts)


def _copy_rows(column: Column, rows: Array) -> Column:
    """Like `Column.take`, which is several times slower because it indexes every id."""
    starts = column.bounds[rows]
    lengths = column.bounds[rows + 1] - starts
    return Column(copy_segments(column.values, starts, lengths), lengths)


def _take_items(column: Column, rows: Array, choices: Array) -> list[Column]:
    """Return a column for each `j`, whose row `i` is item `choices[i, j]` of the row `rows[i]`."""
    first_items = compute_offsets(column.item_counts)[rows]
    texts = column.flatten()
    return [_copy_rows(texts, first_items + indices) for indices in choices.T]


def _replace_long_choices(column: Column, rows: Array, choices: Array) -> Array:
    """Return `choices`, with a row's shortest item for each that exceeds the row's rounded mean."""
    counts = column.item_counts[rows]
    first_items = compute_offsets(column.item_counts)[rows]
    lengths = np.diff(column.flatten().bounds)[concatenate_ranges(first_items, counts)]
    starts = compute_offsets(counts)[:-1]
    mean_lengths = np.rint(np.add.reduceat(lengths, starts) / counts)
    shortest = np.lexsort((lengths, np.arange(len(rows)).repeat(counts)))[starts] - starts
    is_long = lengths[starts[:, None] + choices] > mean_lengths[:, None]
    return np.where(is_long, shortest[:, None], choices)


def _draw_indices(counts: Array, draw_count: int, seeds: Array) -> Array:
    """Return, by row, `draw_count` indices below `counts`: a random permutation, cycled or cut."""
    indices = concatenate_ranges(np.zeros_like(counts), counts)
    keys = hash_integers(indices, seeds.repeat(counts)) >> (np.uint64(64) - _RANDOM_BITS)
    keys |= np.arange(len(counts), dtype=np.uint64).repeat(counts) << _RANDOM_BITS
    permutations = indices[np.argsort(keys, kind="stable")]
    positions = compute_offsets(counts)[:-1, None] + np.arange(draw_count) % counts[:, None]
    return np.asarray(permutations[positions])


def select_candidates(
    sources: Sequence[Sequence[View]], layout: BiEncoder, one_source_per_batch: bool
) -> tuple[Sequence[Sequence[MemberSource]], BiEncoder]:
    """Return `sources` with the same texts in every member, and the layout that reads them.

    Both are unchanged if the members already have the same texts, and none is to be drawn.
    """
    layouts = {
        view.schema: layout.resolve_text_fields(view.schema) for views in sources for view in views
    }
    first_layout = next(iter(layouts.values()))
    has_lists = any(
        field.is_list
        for schema, resolved in layouts.items()
        for field in schema.fields
        if field.name in (resolved.second, *(resolved.negatives or ()))
    )
    has_same_negatives = len({resolved.negatives for resolved in layouts.values()}) == 1
    has_same_sides = len({(resolved.first, resolved.second) for resolved in layouts.values()}) == 1
    is_plain = has_same_negatives and not has_lists and layout.negative_count is None
    # For different sides, `Collator` raises an error that names both layouts.
    if is_plain or not has_same_sides:
        return sources, layout

    candidates = [
        [_Candidates.read(view, layouts[view.schema]) for view in views] for views in sources
    ]
    counts = _choose_negative_counts(candidates, layout.negative_count, one_source_per_batch)
    max_count = max(counts)
    names = tuple(f"{NEGATIVE}_{number}" for number in range(1, max_count + 1))
    if layout.negative_count is None:
        names = max((tuple(resolved.negatives or ()) for resolved in layouts.values()), key=len)
        names = names[:max_count]
    views = [
        [CandidateView.from_candidates(member, names, count) for member in members]
        for members, count in zip(candidates, counts, strict=True)
    ]
    return views, replace(
        first_layout, negatives=names, negative_count=None, _optional_names=names[min(counts) :]
    )


def _choose_negative_counts(
    sources: Sequence[Sequence[_Candidates]], requested: int | None, one_source_per_batch: bool
) -> list[int]:
    """Return the number of negatives in each source's batches."""
    source_counts = []
    # By count: the name of a dataset that has it, among those that may share a batch.
    names_by_count: dict[int, str] = {}
    for members in sources:
        if one_source_per_batch:
            names_by_count.clear()
        available_count = max(member.max_negative_count for member in members)
        for member in members:
            has_samples = len(member.negative_counts) > 0
            if not member.negatives or (has_samples and not member.max_negative_count):
                count = 0
            elif requested is None:
                count = len(member.negatives)
            elif one_source_per_batch:
                count = min(requested, available_count)
            else:
                count = requested
            names_by_count[count] = member.view.directory.name
        if len(names_by_count) > 1:
            (count, name), (other_count, other_name), *_ = names_by_count.items()
            raise OptionError(
                f"The sources cannot be read together: {name} gives {count} negative(s) for each "
                f"sample, and {other_name} gives {other_count}. Make them separate sources of a "
                "Mix with one_source_per_batch=True, or give them the same fields, with "
                "Source(url, fields=...)."
            )
        source_counts.append(count)
    if requested and not any(source_counts):
        view = sources[0][0].view
        raise OptionError(
            f"negative_count={requested} needs negatives, and no sample of {view.directory.name} "
            f"has one. It holds {view.schema.describe()}."
        )
    return source_counts
