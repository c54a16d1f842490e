"""The orders of earlier state versions. These must never change.

A state is a count of steps, so it finishes its epoch with the order and the selection of samples
of its own version. Later epochs get the current ones. Only this module compares versions. Others
call `get_reader_for_cursor` or, in a stream, `get_rules`.

To change an order, or which samples a source or a layout selects, keep the old behaviour here:

- If it is a step of opening a dataset, make the step a method of `OrderPolicy`
  (`read/order_policy.py`), and override it in `_Version2Policy`. Version 1 inherits that.
- If it is decided in `plan/`, `batch/`, a layout or a stream, add a flag to `OrderRules`
  (`plan/rules.py`) whose default is the new behaviour, and turn it off in `_VERSION_2_RULES`. Test
  `options.rules.FLAG` or `lane.rules.FLAG` there.

For an old cursor, `get_reader_for_cursor` resolves the same datasets again under the old policy and
rules: views, splits, the layout, costs and the plan. If the version has no state of the changed
case in `tests/golden`, add one that the released code saved.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from shardstream.augment.base import BlockFunction, Fallback
from shardstream.batch.layout import Layout
from shardstream.errors import OptionError
from shardstream.format.lengths import Histograms
from shardstream.format.schema import Field
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.plan.batcher import ONE_BATCH, Batcher
from shardstream.plan.cursor import STATE_VERSION, Cursor
from shardstream.plan.cycles import Cycles
from shardstream.plan.epoch import EpochPlanner, LengthStats
from shardstream.plan.mixed import MixedEpochPlanner, SourceQuotas
from shardstream.plan.rng import Draw, RandomPurpose, draw_random_bits, hash_integers
from shardstream.plan.rules import OrderRules
from shardstream.plan.split import choose_one_per_run, find_lowest_hashes
from shardstream.ragged import Array, ceil_div
from shardstream.read.added_sources import find_saved_inputs
from shardstream.read.context import ContextView
from shardstream.read.costs import SampleCosts
from shardstream.read.fields import StoredTokenizers
from shardstream.read.holdout import Member
from shardstream.read.order_policy import AugmentBinder, OrderPolicy
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs
from shardstream.read.splitting import SplitView
from shardstream.read.views import get_location
from shardstream.sources.mask import BitMask
from shardstream.sources.mix import Mix, SourceSize
from shardstream.sources.source import Split
from shardstream.sources.view import MemberSource

if TYPE_CHECKING:
    from shardstream.encode.config import EncoderConfig

# Version 1 allowed a window as many pools as it has batches, and at least this many.
_MIN_POOL_LIMIT = 64
_VERSION_2_RULES = OrderRules(
    state_version=2,
    applies_loss_mask=False,
    limits_packed_samples=False,
    checks_schemas=False,
    samples_trial_by_cost=False,
    shortens_prompts_by_source=False,
    drops_undesirable=False,
    plans_for_negatives=False,
    restores_dropped_batches=False,
    rotates_endless_partitions=False,
    advances_nested_datasets=False,
    encodes_like_writer=False,
    prefers_earlier_sources=False,
    estimates_batches=False,
)
_VERSION_1_RULES = replace(
    _VERSION_2_RULES, state_version=1, tries_best_fit=False, measures_remote_files=False
)
_RULES_BY_VERSION = {1: _VERSION_1_RULES, 2: _VERSION_2_RULES, STATE_VERSION: OrderRules()}
# A stream's `bucket` stage has one name in all states, so later rules must not enter that name.
STAGE_NAME_RULES = _VERSION_2_RULES


def open_reader(inputs: ReaderInputs) -> DatasetReader:
    """Return a reader of `inputs`, which defers any error that state version 2 did not raise.

    A saved state of that version can then finish its epoch under an unchanged program. The
    reader's `check_sources` raises the error before any new epoch.
    """
    try:
        return DatasetReader(inputs)
    except OptionError as error:
        try:
            reader = DatasetReader(_adapt_inputs(inputs, _VERSION_2_RULES))
        except OptionError:
            # Version 2 rejects the inputs too, so no state of it can exist.
            raise error from None
        reader.resolved = replace(reader.resolved, error_message=str(error))
        return reader


def get_rules(cursor: Cursor) -> OrderRules:
    """Return the rules under which the cursor's epoch began."""
    return _RULES_BY_VERSION[cursor.version]


def get_reader_for_cursor(reader: DatasetReader, cursor: Cursor) -> DatasetReader:
    """Return the reader that gives the cursor's order.

    That is `reader`, or one with the rules and the sources under which the cursor's epoch began.
    """
    saved_inputs = find_saved_inputs(reader, cursor)
    if cursor.version == STATE_VERSION and not saved_inputs:
        return reader
    key: tuple[int, ...] = (cursor.version,)
    if saved_inputs:
        key += (len(saved_inputs.sources), cursor.started_epoch_count)
    if key not in reader.earlier_readers:
        inputs = saved_inputs or reader.inputs
        if cursor.version != STATE_VERSION:
            inputs = _adapt_inputs(inputs, get_rules(cursor))
        reader.earlier_readers[key] = DatasetReader(inputs)
    return reader.earlier_readers[key]


def adapt_layout[L: Layout | None](layout: L, rules: OrderRules) -> L:
    """Return the layout that gives the order of `rules`."""
    if rules.state_version == 1 and isinstance(layout, BiEncoder):
        # Version 1 read only two texts, and did not separate duplicates.
        return replace(layout, negatives=layout.negatives or (), no_duplicates=False)
    return layout


def adapt_encoder_config(config: EncoderConfig, rules: OrderRules) -> EncoderConfig:
    """Return the configuration that gives a stream the ids that it had under `rules`."""
    if rules.state_version > 2:
        return config
    # The prefix started both sides, with the id of a space before a reserved token.
    encoders = {}
    for name, encoder in config.encoders.items():
        prefix = encoder.task or config.source_prefix
        encoders[name] = encoder.with_task(prefix, encoder.tokenizer.encode_with_special_tokens)
    # A test set was read without the input's options.
    return replace(config, encoders=encoders, excluded_texts=None)


def _adapt_inputs(inputs: ReaderInputs, rules: OrderRules) -> ReaderInputs:
    layout = adapt_layout(inputs.layout, rules)
    inputs = replace(inputs, layout=layout, options=replace(inputs.options, rules=rules))
    views = [view for views in inputs.datasets for view in views]
    if rules.state_version == 1:
        return replace(inputs, policy=_Version1Policy(), tokenizers=_Version1Tokenizers(views))
    return replace(inputs, policy=_Version2Policy(), tokenizers=_Version2Tokenizers(views))


class _Version2Policy(OrderPolicy):
    compares_exactly = False  # it used float32 if a shard's values fit that
    checks_class_conditions = False

    def mark_held_out(
        self, split: Split, members: Sequence[Member], masks: Sequence[BitMask]
    ) -> list[BitMask]:
        # Version 2 identified a dataset by its location, and not by its content.
        locations = [get_location(member.view) for member in members]
        selected: dict[tuple[str, str], Array] = {}
        for location, mask in zip(locations, masks, strict=True):
            selected[location] = selected.get(location, False) | mask.to_array()
        held_out = {location: np.zeros_like(mask) for location, mask in selected.items()}
        chosen = _choose_held_out(split, list(selected.values()))
        for is_held_out, indices in zip(held_out.values(), chosen, strict=True):
            is_held_out[indices] = True
        return [
            mask.intersect(BitMask.from_array(held_out[location]))
            for location, mask in zip(locations, masks, strict=True)
        ]

    def find_error(
        self,
        sources: Mapping[str, Sequence[Member]],
        tokenizers: StoredTokenizers,
        layout: Layout | None,
    ) -> str | None:
        return None

    def prepare_augmented_split(self, view: SplitView) -> SplitView:
        return view

    def bind_augment(
        self, bind: AugmentBinder, fallback: Fallback, member: MemberSource, names: Sequence[str]
    ) -> tuple[BlockFunction, Fallback]:
        if isinstance(member, ContextView):
            # No such state exists, but `open_reader` must find the same errors as today's policy.
            return super().bind_augment(bind, fallback, member, names)
        # The stored sample replaced any augmented one that fit no batch.
        return bind(member.schema, names), Fallback(redraw_count=0, allows_stored=True)

    def is_recorded(self, key: str) -> bool:
        return key != "tags"


class _Version1Policy(_Version2Policy):
    """Its windows count unused fields, and it always shuffles a mix."""

    def estimate_block_sizes(self, costs: SampleCosts, histograms: Histograms) -> Array:
        return costs.data.blocks

    def create_mix_planner(
        self, mix: Mix, stats: LengthStats, sizes: Sequence[SourceSize], costs: SampleCosts
    ) -> EpochPlanner:
        cycles = Cycles(stats, costs.data.source_bounds)
        cycles.by_sample = set()
        counts = mix.compute_counts(*mix.compute_shares(sizes, 0))
        return _Version1MixedEpochPlanner(cycles, SourceQuotas(counts, [0] * len(counts)))

    def is_recorded(self, key: str) -> bool:
        return key != "reads" and super().is_recorded(key)


def _choose_held_out(split: Split, masks: Sequence[Array]) -> list[Array]:
    """Return the held-out indices of each dataset, as up to version 2.

    That keyed each dataset by its position in the list, ranked samples among the selected ones for
    a fraction, and drew a count from appended samples too.
    """
    keys = draw_random_bits(len(masks), split.seed, 0, RandomPurpose.SPLIT)
    if isinstance(split.size, Fraction):
        return [
            np.flatnonzero(mask)[choose_one_per_run(0, int(mask.sum()), split.size, key)]
            for mask, key in zip(masks, keys, strict=True)
        ]
    candidates = [
        find_lowest_hashes(BitMask.from_array(mask), len(mask), split.size, key)
        for mask, key in zip(masks, keys, strict=True)
    ]
    hashes = list(map(hash_integers, candidates, keys))
    # The samples with the `split.size` lowest hashes over all datasets are held out.
    max_hash = np.sort(np.concatenate(hashes))[: split.size][-1]
    return [indices[values <= max_hash] for indices, values in zip(candidates, hashes, strict=True)]


class _Version2Tokenizers(StoredTokenizers):
    """A reserved SentencePiece token has the id of a space before it."""

    def _encode_tag(self, tokenizer: Any, text: str) -> list[int]:
        return list(tokenizer.encode_with_special_tokens(text))


class _Version1Tokenizers(_Version2Tokenizers):
    """A tag that is a token of the vocabulary is that one id."""

    def get_tag_ids(self, field: Field, text: str) -> list[int]:
        token_id = self.load_for_field(field).get_token_id(text)
        if token_id is None:
            return super().get_tag_ids(field, text)
        return [token_id]


class _Version1MixedEpochPlanner(MixedEpochPlanner):
    """Packs rows with samples of similar length, and puts repeated samples in separate pools."""

    pooling: Any

    def cut_batches(self, pools: Sequence[Array], draw: Draw) -> tuple[Array, None]:
        sizes = [self.batcher.compute_sorted_sizes(histogram) for histogram in pools]
        return np.concatenate(sizes), None

    def _create_pooling(self, run_lengths: Array, source_sizes: Array) -> Any:
        self.has_fixed_windows = False
        self._source_sizes = source_sizes
        row_count = self.options.fixed_rows or 0
        # A source that repeats within a window must fill two batches with each pass.
        is_repeated = run_lengths.max(1) > source_sizes
        if self.options.buckets and (source_sizes[is_repeated] >= 2 * row_count).all():
            return _PerPassPooling(source_sizes)
        return _ProportionalPooling.from_runs(run_lengths, source_sizes)

    def _count_batches(self) -> int:
        weight = sum(self.cost_model.compute_max_weight(*source[:3]) for source in self.sources)
        run_lengths = np.diff(self.cuts)
        histograms = [source.counts for source in self.sources]
        pooling = _PerPassPooling.from_runs(run_lengths, self._source_sizes, weight // ONE_BATCH)
        self.pooling = pooling
        full_batches, full_weights, partial_counts = pooling.measure_pools(
            run_lengths, histograms, self.batcher, self.roundings > 0
        )
        # The rounding of full pools is known exactly, and that of partial pools is bounded.
        full_excess = full_batches * ONE_BATCH - full_weights
        self.excess = full_excess + partial_counts * (self.batcher.slack + ONE_BATCH)
        return int(weight + sum(self.excess.tolist())) // ONE_BATCH


class _PerPassPooling(NamedTuple):
    """A window's first pool has the first pass over each source, the next the second, and so on.

    So samples that occur once are all bucketed together, however often others are repeated.
    `run_lengths[i, w]` is the number of samples that source `i` gives to window `w`.
    """

    depths: Array  # by source: the number of samples that it gives to a pool

    @classmethod
    def from_runs(cls, run_lengths: Array, source_sizes: Array, batch_count: int) -> Self:
        max_pool_count = max(batch_count // run_lengths.shape[1], _MIN_POOL_LIMIT)
        pass_count = int(ceil_div(run_lengths.max(1), source_sizes).max())
        return cls(source_sizes * ceil_div(pass_count, max_pool_count))

    def assign_pools(self, source: int, window: int, positions: Array, run_length: int) -> Array:
        return np.floor_divide(positions, self.depths[source])  # type: ignore[no-any-return]

    def measure_pools(
        self, run_lengths: Array, histograms: Sequence[Array], batcher: Batcher, is_rounded: Array
    ) -> Array:
        """Return three rows by window: its full pools' batches and weight, and its partial pools.

        A pool of complete passes is the same in every epoch, so its batch count is exact.
        `histograms` are by source. The runs of a source that `is_rounded` may grow or shrink.
        """

        @cache
        def measure_full_pool(source_indices: tuple[int, ...]) -> Array:
            total = np.zeros(len(batcher.weights), np.int64)
            for source in source_indices:
                histogram = histograms[source]
                total[: len(histogram)] += histogram * (self.depths[source] // histogram.sum())
            return np.array([len(batcher.compute_sorted_sizes(total)), total @ batcher.weights, 0])

        full_counts, remainders = np.divmod(run_lengths, self.depths[:, None])
        # Windows have few distinct patterns, so each is measured once. A pattern has, by source,
        # the number of full pools, and in its lowest bit whether a partial pool follows them.
        codes = 2 * full_counts + ((remainders > 0) | is_rounded[:, None])
        patterns, pattern_indices = np.unique(codes, axis=1, return_inverse=True)
        totals_by_pattern = []
        for source_pool_counts, is_partial in zip(*np.divmod(patterns.T, 2), strict=True):
            partial_pools = set(source_pool_counts[is_partial > 0].tolist())
            totals = np.array([0, 0, len(partial_pools)])
            first = 0
            # The pools in [first, stop) have the same sources, and only `first` can be partial.
            for stop in sorted(set(source_pool_counts.tolist())):
                full_count = stop - first
                if full_count and first in partial_pools:
                    full_count -= 1
                if full_count:
                    source_indices = np.flatnonzero(source_pool_counts >= stop).tolist()
                    totals += full_count * measure_full_pool(tuple(source_indices))
                first = stop
            totals_by_pattern.append(totals)
        return np.asarray(np.array(totals_by_pattern)[pattern_indices.ravel()].T)


class _ProportionalPooling(NamedTuple):
    """Each pool has an equal fraction of every source.

    It applies without bucketing, and if a pass over some source cannot fill fixed-size batches.
    """

    pool_counts: Array  # by window

    @classmethod
    def from_runs(cls, run_lengths: Array, source_sizes: Array) -> Self:
        return cls(ceil_div(run_lengths, source_sizes[:, None]).max(0).clip(1))

    def assign_pools(self, source: int, window: int, positions: Array, run_length: int) -> Array:
        return np.asarray(positions * self.pool_counts[window] // run_length)
