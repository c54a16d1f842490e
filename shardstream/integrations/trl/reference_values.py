"""Reading, checking and filling the stored reference log-probabilities of a preference dataset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardstream.compute.fields import compute_fields
from shardstream.compute.outputs import collect_outputs
from shardstream.compute.store import ResultStore
from shardstream.errors import InputError, OptionError, StorageError
from shardstream.integrations.model.description import get_stream_pipeline
from shardstream.loader.dataset import copy_dataset, get_epoch_reader
from shardstream.loader.items import Batch
from shardstream.plan.cursor import Cursor
from shardstream.ragged import Array
from shardstream.read.dataset import ShardDataset
from shardstream.read.epoch_reader import ShardEpochReader
from shardstream.read.reader import DatasetReader, get_dataset_reader
from shardstream.sources.view import View
from shardstream.storage.shards import Snapshot
from shardstream.stream.dataset_source import DatasetSource
from shardstream.stream.stream import Stream

# TRL's names. An array of values has one column for each.
REFERENCE_NAMES = ("ref_chosen_logps", "ref_rejected_logps")
KEEP_REMEDY = f"To use stored values unchecked, pass Preference(keep={list(REFERENCE_NAMES)})."
# Truncation changes the longest pairs first. The others are evenly spaced over the dataset.
_LONGEST_PAIR_COUNT = 4
_SPACED_PAIR_COUNT = 12


def find_stored_names(dataset: Any, names: Sequence[str]) -> list[str]:
    """Return those of the fields `names` that any stored dataset behind `dataset` has."""
    if isinstance(dataset, Stream):
        source = get_stream_pipeline(dataset).source
        if not isinstance(source, DatasetSource):
            return []
        dataset = source._dataset
    sources = get_dataset_reader(dataset).resolved.members
    schemas = [member.schema for members in sources for member in members]
    return [name for name in names if any(schema.get(name) for schema in schemas)]


def format_omission(names: Sequence[str]) -> str:
    """Return the code that reads a dataset without the fields `names`, for messages."""
    return f"Source(url, fields={dict.fromkeys(names)})"


@dataclass(frozen=True)
class ReferenceScorer:
    """The reference model, as a function of batches.

    Attributes:
        score_batch: Returns the log-probabilities and the token counts of a batch's responses.
            Both have a row for each pair, and a column for each of `REFERENCE_NAMES`.
        token_tolerance: The difference that rounding may cause for a single token.
    """

    score_batch: Callable[[Batch], tuple[torch.Tensor, torch.Tensor]]
    token_tolerance: float


def load_reference_values(
    dataset: ShardDataset, scorer: ReferenceScorer, fills: bool
) -> list[Array]:
    """Return each source's values by `batch.indices`. Call it on every rank.

    A layout that read the fields would change the order and the state of a dataset that has them
    in its shards. This leaves `dataset` unchanged, at the cost of 8 bytes of memory for each pair.

    Args:
        dataset: The pairs, with the options that they are trained under.
        scorer: The reference that the values must agree with.
        fills: Compute and store the missing values. Otherwise they raise.
    """
    parts_by_source: list[list[Array]] = [[] for _ in get_dataset_reader(dataset).resolved.members]
    for member in _iterate_members(dataset):
        parts_by_source[member.source_index].append(member.load(scorer, fills))
    return [np.concatenate(parts) for parts in parts_by_source]


def _iterate_members(dataset: ShardDataset) -> Iterator[_Member]:
    reader = get_dataset_reader(dataset)
    costs = reader.costs.read_sample_costs()
    start = 0
    for source_index, views in enumerate(reader.resolved.members):
        for view in views:
            assert isinstance(view, View)
            indices = np.flatnonzero(view.get_selection())
            member_costs = costs[start : start + len(indices)]
            start += len(indices)
            is_kept = reader.stats.are_kept(member_costs)
            yield _Member(dataset, source_index, view, indices[is_kept], member_costs[is_kept])


@dataclass(frozen=True, eq=False)
class _Member:
    """One stored dataset of `dataset`.

    Attributes:
        indices: The stored samples that `dataset` yields. Only those need a value.
        costs: The length of each of those before truncation.
    """

    dataset: ShardDataset
    source_index: int
    view: View
    indices: Array
    costs: Array

    def load(self, scorer: ReferenceScorer, fills: bool) -> Array:
        """Return a row of values for each stored sample, with 0 for those not in `indices`."""
        table = np.zeros((self.view.stored.sample_count, len(REFERENCE_NAMES)), np.float32)
        if not len(self.indices):
            return table
        store = self._open_store() if fills else None
        if store:
            # The dataset's snapshot may predate the fields, or their removal.
            values = self._read_values(View.from_shards(store.open_latest()))
        else:
            values = self._read_values(self.view)
        is_missing = np.isnan(values).any(1)
        if is_missing.any() and not store:
            raise self._make_missing_error(int(is_missing.sum()), fills)
        if store and is_missing.any():
            # The check comes first, so that new values are never stored beside stale ones.
            self._check_values(self._merge_saved_values(store, values), scorer)
            self._fill_values(scorer)
            values = self._read_values(View.from_shards(store.open_latest()))
        else:
            self._check_values(values, scorer)
        table[self.indices] = values
        return table

    def _open_store(self) -> ResultStore | None:
        """Return where missing values go, or None if they cannot be added."""
        stored = self.view.stored
        if not isinstance(stored, Snapshot):
            return None
        if stored.directory.is_http or stored.directory.url.startswith("hf://"):
            return None
        for name in REFERENCE_NAMES:
            if stored.schema.get(name) or self.view.stored_names.get(name, name) != name:
                return None
        return ResultStore(stored, None)

    def _read_values(self, view: View) -> Array:
        """Return the values of `indices` in `view`, with NaN where there is none."""
        values = np.full((len(self.indices), len(REFERENCE_NAMES)), np.nan, np.float32)
        for column, name in enumerate(REFERENCE_NAMES):
            field = view.schema.get(name)
            if not field:
                continue
            if field.kind not in ("float", "int"):
                raise InputError(
                    f"the field {name!r} must hold numbers, got {field.kind}.",
                    location=view.directory.name,
                )
            mask = _make_mask(view, self.indices)
            files = view.added_fields.get(view.stored_names[name])
            if files:
                mask &= files.get_value_mask(0, len(mask))
            shards = view.select(mask).read_scalars([name])
            stored_values = np.concatenate([columns[name] for columns in shards])
            is_invalid = mask & ~np.isfinite(stored_values)
            if is_invalid.any():
                index = int(is_invalid.argmax())
                raise InputError(
                    f"sample {index:,} has {name}={stored_values[index]}, which must be finite.",
                    location=view.directory.name,
                    remedy="Replace the value, or select other samples.",
                )
            has_value = mask[self.indices]
            values[has_value, column] = stored_values[self.indices[has_value]]
        return values

    def _merge_saved_values(self, store: ResultStore, values: Array) -> Array:
        """Return `values` with the results of an interrupted run, which filling would commit."""
        saved = np.full((self.view.stored.sample_count, len(REFERENCE_NAMES)), np.nan, np.float32)
        for column, name in enumerate(REFERENCE_NAMES):
            for indices, results in store.iter_saved_results(name):
                is_in_snapshot = indices < len(saved)
                saved[indices[is_in_snapshot], column] = results.values[is_in_snapshot]
        return np.where(np.isnan(values), saved[self.indices], values)

    def _check_values(self, values: Array, scorer: ReferenceScorer) -> None:
        """Raise if a sample of `values` differs from the reference. NaN is not compared."""
        rows = np.flatnonzero(~np.isnan(values).all(1))
        if not len(rows):
            return
        longest_rows = rows[np.argsort(self.costs[rows], kind="stable")[-_LONGEST_PAIR_COUNT:]]
        spaced_rows = rows[np.linspace(0, len(rows) - 1, _SPACED_PAIR_COUNT).astype(np.int64)]
        rows = np.union1d(longest_rows, spaced_rows)
        pairs = self._select_pairs(self.indices[rows])
        outputs = collect_outputs(pairs, scorer.score_batch, run_fillers=True, progress=False)
        expected = np.array([log_probs.tolist() for log_probs, _ in outputs])
        token_counts = np.array([counts.tolist() for _, counts in outputs])
        # Rounding errors add up like a random walk, and are larger for unlikely tokens.
        tolerances = scorer.token_tolerance * np.sqrt(token_counts + np.abs(expected))
        is_close = np.abs(values[rows] - expected) <= tolerances
        is_stale = ~is_close & ~np.isnan(values[rows])
        if not is_stale.any():
            return
        row, column = np.argwhere(is_stale)[0]
        remedy = (
            f"To compute them again, call drop_fields(url, {list(REFERENCE_NAMES)}) and set "
            "precompute_ref_log_probs=True."
        )
        if not self._open_store():
            remedy = f"To run a reference model, read {format_omission(REFERENCE_NAMES)}."
        raise InputError(
            f"sample {self.indices[rows[row]]:,} has {REFERENCE_NAMES[column]}="
            f"{values[rows[row], column]:.4f}, but the reference model gives "
            f"{expected[row, column]:.4f}. The stored values are for another model, precision, "
            "max_length, max_prompt_length or ld_alpha.",
            location=self.view.directory.name,
            remedy=f"{remedy} If they are for another model, pass it as ref_model. {KEEP_REMEDY}",
        )

    def _fill_values(self, scorer: ReferenceScorer) -> None:
        def compute_values(batch: Batch) -> dict[str, torch.Tensor]:
            log_probs, _ = scorer.score_batch(batch)
            # NaN in a stored field would raise in every later run.
            if not (batch.is_filler or log_probs.isfinite().all()):
                raise InputError(
                    "the reference model gives a log-probability that is not finite for one of "
                    f"the samples {batch.indices.tolist()}.",
                    location=self.view.directory.name,
                    remedy="Check its weights and its dtype.",
                )
            return dict(zip(REFERENCE_NAMES, log_probs.T, strict=True))

        try:
            compute_fields(
                self._select_pairs(self.indices),
                compute_values,
                names=REFERENCE_NAMES,
                run_fillers=True,
            )
        except StorageError as error:
            error.add_note(
                f"precompute_ref_log_probs=True adds fields to {self.view.directory.name}. If that "
                "is read-only, train on a copy, or leave out the option."
            )
            raise

    def _select_pairs(self, indices: Array) -> ShardDataset:
        """Return a dataset of the stored samples `indices`, which makes the same rows of them."""
        reader = get_dataset_reader(self.dataset)
        options = replace(
            reader.inputs.options,
            shuffle=False,
            drop_last=False,
            global_batches=None,
            one_source_per_batch=False,
        )
        inputs = replace(reader.inputs, mix=None, augments=[None], options=options)
        view = self.view.select(_make_mask(self.view, indices))
        # Training raises `error_message`, unless it finishes the epoch of an earlier state.
        resolved = replace(reader.resolved, members=[[view]], error_message=None)
        pair_reader = DatasetReader(inputs, resolved)
        parent = get_epoch_reader(self.dataset)
        epoch_reader = ShardEpochReader(pair_reader, parent.capabilities, parent.ranks)
        pairs = copy_dataset(self.dataset, Cursor(0), epoch_reader)
        pairs._set_reader(pair_reader)
        return pairs

    def _make_missing_error(self, missing_count: int, fills: bool) -> OptionError:
        remedy = "To add them, set precompute_ref_log_probs=True."
        if fills:
            remedy = (
                "precompute_ref_log_probs=True cannot add them to a dataset on the Hub or on a web "
                "server, to a list of shards, or to fields that are renamed or in the shards. Copy "
                "the dataset to a disk or an object store, or leave out the option."
            )
        return OptionError(
            f"{missing_count:,} of {len(self.indices):,} pairs lack the fields "
            f"{list(REFERENCE_NAMES)}.",
            location=self.view.directory.name,
            remedy=f"{remedy} To run a reference model, read each dataset that has the fields as "
            f"{format_omission(REFERENCE_NAMES)}.",
        )


def _make_mask(view: View, indices: Array) -> Array:
    mask = np.zeros(view.stored.sample_count, bool)
    mask[indices] = True
    return mask
