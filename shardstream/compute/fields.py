"""`compute_fields`, which stores a function's result for each sample as added fields."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import numpy as np

from shardstream.compute.batches import BatchPass, take_real_rows
from shardstream.compute.generation import copy_prompts, remove_prompts
from shardstream.compute.ranks import RankGroup
from shardstream.compute.results import FieldConverter, ResultBuffer
from shardstream.compute.store import FieldStatus, ResultStore
from shardstream.encode.field_values import Values, infer_added_field, normalize_values
from shardstream.errors import InputError, OptionError, StorageError
from shardstream.format.schema import Field
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.ragged import Array
from shardstream.read.candidates import CandidateView
from shardstream.read.context import ContextView
from shardstream.read.dataset import ShardDataset
from shardstream.sources.view import View
from shardstream.storage.directory import Location
from shardstream.storage.shards import Snapshot
from shardstream.write.added_fields import check_like_names
from shardstream.write.field_commit import check_field_name


def compute_fields(
    dataset: ShardDataset | Loader,
    function: Callable[[Batch], Mapping[str, Any]],
    *,
    names: str | Iterable[str] | None = None,
    like: Mapping[str, str | None] | None = None,
    run_fillers: bool = False,
    checkpoint_directory: Location | None = None,
    progress: bool = True,
) -> int:
    """Run `function` on the batches of all ranks, and add its results to the dataset in one commit.

    Call it on every rank. It computes only the samples that `dataset` reads and that lack a field.
    If it is killed, call it again, on any number of ranks: each repeats at most a window. To
    compute a field with another function, first remove it with `drop_fields`. Open the dataset
    again to read the new fields.

    Args:
        dataset: A `ShardDataset` that yields batches of one stored dataset or of a `Source` of one;
            or a `Loader` of that, whose device, workers and transform apply.
        function: Maps a batch to a dict of fields, each with one value for each of `batch.indices`.
            The unused rows of a fixed shape are discarded.
        names: The keys of that dict. Without them, the first batch shows them, so it runs even if
            its samples have the fields.
        like: Maps a name to the token field whose special tokens it gets, or to None to store rows
            of integers unchanged. By default such rows are generated text like the layout's target,
            except under `Pair` and `BiEncoder`: they lose their padding and end at their first EOS.
            Under `Prompt`, rows that start with the batch's `input_ids` lose those too.
        run_fillers: Call `function` for fillers too, and discard those results. A model that is
            sharded over the ranks needs that.
        checkpoint_directory: Where all ranks save results until the commit. By default it is the
            dataset's directory, which cannot be on the Hub. `drop_fields` discards results only
            there, so delete this directory before you change `function`.
        progress: Show progress on standard error.

    Returns:
        The number of samples that got a value.
    """
    batch_pass = BatchPass(dataset, "compute_fields")
    view, *other_views = batch_pass.reader.resolved.members[0]
    if isinstance(view, ContextView):
        raise OptionError(
            "compute_fields cannot read a Source with a context.",
            remedy="Omit the context, or pass the results of collect_outputs to add_fields.",
        )
    if isinstance(view, CandidateView):
        raise OptionError(
            "compute_fields cannot read a BiEncoder with lists of texts or with negative_count, "
            "because a batch has only the texts that were drawn, in a random order.",
            remedy="Omit negative_count and the lists, as in BiEncoder(second=None, negatives=[]). "
            "To score each text of a list, export the texts and pass their scores to add_fields.",
        )
    if other_views or not (isinstance(view, View) and isinstance(view.stored, Snapshot)):
        raise OptionError(
            f"compute_fields adds fields to one dataset, and got {batch_pass.reader.data.name}.",
            remedy="Name the dataset's directory, and call it once for each dataset.",
        )
    if not isinstance(like, Mapping | None):
        raise OptionError(
            f'like must map names to token fields, as in {{"hypothesis": "tgt"}}, got {like!r:.60}.'
        )
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
    store = ResultStore(view.stored, checkpoint_directory)
    # The samples that the options drop are in no batch.
    is_required = view.get_selection().copy()
    if batch_pass.reader.stats.sample_count < is_required.sum():
        costs = batch_pass.reader.costs.read_sample_costs()
        is_required[np.flatnonzero(is_required)] = batch_pass.reader.stats.are_kept(costs)

    with RankGroup(batch_pass.ranks, spans_replicas=True) as group:
        status = group.run_on_leader(store.read_status)
        run = _Run(batch_pass, function, like or {}, run_fillers, group, store, status, is_required)
        try:
            names = run.compute(names, progress and group.is_leader)
        except BaseException:
            # The failure that ended the run is the one to report.
            with suppress(StorageError):
                run.buffer.save()
            raise
        run.buffer.save()
        group.gather(None)
        return group.run_on_leader(partial(store.commit, names, is_required))


class _Run:
    """One rank's part of a call of `compute_fields`."""

    def __init__(
        self,
        batch_pass: BatchPass,
        function: Callable[[Batch], Mapping[str, Any]],
        like: Mapping[str, str | None],
        run_fillers: bool,
        group: RankGroup,
        store: ResultStore,
        status: Mapping[str, FieldStatus],
        is_required: Array,
    ) -> None:
        self.buffer = ResultBuffer(store, batch_pass.reader)
        self._pass = batch_pass
        self._function = function
        self._like = like
        self._run_fillers = run_fillers
        self._group = group
        self._status = status
        self._is_required = is_required
        self._converters: dict[str, FieldConverter] = {}
        # By field: the mask of the stored samples that are required, and have no value yet.
        self._missing: dict[str, Array] = {}

    def compute(self, names: Sequence[str] | None, shows_progress: bool) -> Sequence[str]:
        """Buffer or save a value for each missing one, and return the names of the fields."""
        if names is None:
            selection = self._guess_missing_samples()
        else:
            self._set_names(names)
            selection = self._find_missing_samples()
            if not selection.any():
                return names
        with ExitStack() as stack:
            batches = stack.enter_context(closing(self._pass.iterate(shows_progress, selection)))
            first_indices = self._run_first_step(next(batches), names)
            if not np.array_equal(selection, self._find_missing_samples()):
                # The guess was wrong, so the other steps are planned again.
                batches.close()
                selection = self._find_missing_samples()
                selection[first_indices] = False
                if not selection.any():
                    return list(self._missing)
                batches = stack.enter_context(
                    closing(self._pass.iterate(shows_progress, selection))
                )
            for batch in batches:
                self._buffer_results(batch, self._call_function(batch))
        return list(self._missing)

    def _run_first_step(self, batch: Batch, names: Sequence[str] | None) -> Array:
        """Agree on the fields with the other ranks. Return the indices of all ranks' samples."""
        results = self._call_function(batch)
        fields = [
            infer_added_field(name, values, int(batch.indices[0]))
            for name, values in results.items()
        ]
        indices = batch.indices if results else batch.indices[:0]
        steps = self._group.gather((fields, indices))
        inferred: dict[str, Field] = {}
        for field in (field for rank_fields, _ in steps for field in rank_fields):
            # Some ranks' scores may all be whole numbers.
            if field.name not in inferred or field.kind == "float":
                inferred[field.name] = field
        if names is None:
            self._set_names(list(inferred))
        for name in inferred.keys() & self._missing.keys():
            status = self._status.get(name)
            existing = status.field if status else None
            self._converters[name] = FieldConverter(
                self._pass.reader, inferred[name], self._like, existing
            )
        self._buffer_results(batch, results)
        return np.concatenate([rank_indices for _, rank_indices in steps])

    def _call_function(self, batch: Batch) -> dict[str, Values]:
        """Return the function's values for the samples of `batch`. A filler has none."""
        if batch.is_filler:
            if self._run_fillers:
                self._function(batch)
            return {}
        row_limits = self._pass.get_row_limits(batch)
        prompts = copy_prompts(self._pass.reader.collator.layout, batch)
        results = self._function(batch)
        if not (isinstance(results, Mapping) and results):
            raise InputError(
                f"The function returned {results!r:.60}, and must return a dict of fields, such "
                'as {"score": scores}.'
            )
        values_by_name = {
            name: normalize_values(
                name, take_real_rows(values, batch, row_limits, f"The result {name!r}")
            )
            for name, values in results.items()
        }
        for name, values in values_by_name.items():
            is_stored_unchanged = name in self._like and self._like[name] is None
            if prompts is not None and not is_stored_unchanged:
                values_by_name[name] = remove_prompts(values, prompts)
        return values_by_name

    def _buffer_results(self, batch: Batch, results: Mapping[str, Values]) -> None:
        if not results or self._group.is_replica:
            return
        if results.keys() != self._missing.keys():
            raise InputError(
                f"The function returned the fields {list(results)}, and must return "
                f"{list(self._missing)} for every batch."
            )
        for name, values in results.items():
            converter = self._converters[name]
            column = converter.convert(values, batch.indices)
            rows = np.flatnonzero(self._missing[name][batch.indices])
            self.buffer.add(converter.field, batch.indices[rows], column.take(rows))
        self.buffer.finish_batch(batch.indices)

    def _set_names(self, names: Sequence[str]) -> None:
        if not names:
            raise OptionError("names must list at least one field.")
        dataset = self._pass.reader.data.members[0].stored
        assert isinstance(dataset, Snapshot)
        for name in names:
            check_field_name(dataset.manifest, name, dataset.directory)
        check_like_names(self._like, names)
        self._missing = {name: self._get_missing_mask(name) for name in names}

    def _get_missing_mask(self, name: str) -> Array:
        status = self._status.get(name)
        if not status:
            return self._is_required
        if status.done_bits is None:
            return np.zeros_like(self._is_required)
        is_done = np.unpackbits(status.done_bits, count=len(self._is_required)).view(bool)
        return np.asarray(self._is_required & ~is_done)

    def _find_missing_samples(self) -> Array:
        return np.asarray(np.logical_or.reduce(list(self._missing.values())))

    def _guess_missing_samples(self) -> Array:
        """Return samples that are likely to lack the fields, whose names are not yet known."""
        # Most likely the function returns a new field, or one that some samples lack.
        selection = self._is_required
        for name in sorted(self._status):
            narrowed = selection & self._get_missing_mask(name)
            if narrowed.any():
                selection = narrowed
        return selection
