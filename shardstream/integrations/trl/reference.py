"""The part of the DPO trainer that replaces the reference model with stored log-probabilities."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate.utils import is_peft_model
from trl import DPOConfig
from trl.models import prepare_deepspeed
from trl.trainer.utils import get_config_model_id

from shardstream.errors import OptionError
from shardstream.integrations.model.prepare import prepare_model
from shardstream.integrations.trl.reference_values import (
    KEEP_REMEDY,
    REFERENCE_NAMES,
    ReferenceScorer,
    find_stored_names,
    format_omission,
    load_reference_values,
)
from shardstream.integrations.trl.rows import PreferenceTrainer
from shardstream.loader.dataset import get_epoch_reader
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.ragged import Array
from shardstream.read.dataset import ShardDataset
from shardstream.read.reader import DatasetReader, get_dataset_reader

# How much a token's log-probability may differ between two runs of one model.
_FLOAT32_TOLERANCE = 2e-4
_REDUCED_PRECISION_TOLERANCE = 0.15
_OMIT_REMEDY = (
    "To run a reference model, leave out precompute_ref_log_probs, and read a dataset that has the "
    f"fields as {format_omission(REFERENCE_NAMES)}."
)


class StoredReferenceTrainer(PreferenceTrainer):
    """Gives TRL the stored `REFERENCE_NAMES` of each dataset that has them.

    It loads no reference model if the training set has them. A subclass calls
    `_load_initial_values` at the end of its constructor.
    """

    ref_model: Any
    _precompute_engine: Any
    _initial_ref_model: Any = None  # during construction, which it may not outlast
    _active_values: list[Array] | None = None  # by source, of the dataset that is being read

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        parameters = self._bind_parameters(arguments, keywords)
        dataset = parameters.get("train_dataset")
        self._check_dataset(dataset)
        args = parameters.get("args") or _make_default_config(parameters["model"])
        parameters["args"] = args
        self._fills_values = args.precompute_ref_log_probs
        # The copies of a dataset share its reader.
        self._values_by_reader: WeakKeyDictionary[DatasetReader, list[Array]] = WeakKeyDictionary()
        uses_stored_values = self._uses_stored_values(dataset, args)
        # With this option, TRL loads no reference model. The user may reuse `args`.
        with patch.object(args, "precompute_ref_log_probs", uses_stored_values):
            super().__init__(**parameters)
        # `_adapt_batch` sets this for each batch that has the values.
        self.precompute_ref_logps = False

    def _precompute_ref_logps(self, dataset: Any, *_: Any, **__: Any) -> Any:
        # Under FSDP, TRL loads a reference model for this call, and then discards it.
        self._initial_ref_model = self.ref_model
        return dataset

    def _load_initial_values(self) -> None:
        """Check or fill all datasets, before training or a checkpoint changes the policy."""
        eval_datasets = [self.eval_dataset]
        if isinstance(self.eval_dataset, dict):
            eval_datasets = list(self.eval_dataset.values())
        eval_datasets = [dataset for dataset in eval_datasets if isinstance(dataset, ShardDataset)]
        for dataset in eval_datasets:
            self._check_dataset(dataset)
        for dataset in (self.train_dataset, *eval_datasets):
            self._load_values(dataset)
        self._initial_ref_model = None

    def _uses_stored_values(self, dataset: Any, args: Any) -> bool:
        """Return whether `dataset` has or gets the values. Raise if they cannot be right."""
        kept_names = _list_kept_names(dataset)
        if not (kept_names or self._fills_values or find_stored_names(dataset, REFERENCE_NAMES)):
            return False
        if args.sync_ref_model:
            raise OptionError(
                "sync_ref_model=True changes the reference model during training, so the stored "
                f"{list(REFERENCE_NAMES)} would become stale.",
                remedy=_OMIT_REMEDY,
            )
        if len(kept_names) == 1:
            raise OptionError(f"keep has only {kept_names}.", remedy=KEEP_REMEDY)
        if kept_names:
            return True
        if not isinstance(dataset, ShardDataset):
            raise OptionError(
                f"The fields {list(REFERENCE_NAMES)} cannot be checked or filled in a Stream.",
                remedy=f"Give a ShardDataset. {_OMIT_REMEDY} {KEEP_REMEDY}",
            )
        if get_dataset_reader(dataset).augmenter:
            raise OptionError(
                f"augment changes the pairs, so stored {list(REFERENCE_NAMES)} would be stale.",
                remedy=f"{_OMIT_REMEDY} {KEEP_REMEDY}",
            )
        return True

    def _load_values(self, dataset: Any) -> list[Array] | None:
        """Return each source's values, or None if the batches or a reference model give them."""
        # The sources of a mix have the mix's values, whatever their own schemas say.
        if isinstance(dataset, ShardDataset):
            values = self._values_by_reader.get(get_dataset_reader(dataset))
            if values:
                return values
        has_live_reference = self.ref_model is not None or is_peft_model(self.model)
        if not self._uses_stored_values(dataset, self.args):
            if not has_live_reference:
                raise OptionError(
                    f"{type(self).__name__} loaded no reference model, because its training set "
                    f"has the fields {list(REFERENCE_NAMES)}, but another dataset lacks them.",
                    remedy="Pass that dataset to the constructor with "
                    "precompute_ref_log_probs=True, or pass ref_model.",
                )
            return None
        if _list_kept_names(dataset):
            return None
        reader = get_dataset_reader(dataset)
        ref_model = self.ref_model
        if ref_model is None:
            ref_model = self._initial_ref_model
        is_policy_usable = not (self.is_in_train or self.state.global_step or self.is_fsdp_enabled)
        if not (has_live_reference or is_policy_usable) and ref_model is None:
            raise OptionError(
                f"The fields {list(REFERENCE_NAMES)} of {reader.data.name} cannot be checked or "
                "filled, because the initial policy is no longer available as the reference.",
                remedy=f"Pass the dataset to the constructor, or pass ref_model. {KEEP_REMEDY}",
            )
        with patch.object(self, "ref_model", ref_model):
            self._values_by_reader[reader] = self._read_or_fill_values(dataset)
        return self._values_by_reader[reader]

    def _read_or_fill_values(self, dataset: ShardDataset) -> list[Array]:
        model = self._get_reference()
        prepare_model(model, dataset, self.processing_class)
        tolerance = _FLOAT32_TOLERANCE
        if self._has_reduced_precision(model):
            tolerance = _REDUCED_PRECISION_TOLERANCE
        scorer = ReferenceScorer(partial(self._score_batch, model), tolerance)
        was_training = model.training
        model.eval()
        try:
            # Graphs that were compiled for these batches would not be used again.
            with torch.compiler.set_stance("force_eager"):
                return load_reference_values(dataset, scorer, self._fills_values)
        finally:
            model.train(was_training)

    def _get_reference(self) -> Any:
        """Return the model that TRL's own `_precompute_ref_logps` would run."""
        if self.ref_model is not None:
            return self.ref_model
        if not self.is_deepspeed_enabled:
            return self.model
        if self._precompute_engine is None:
            self._precompute_engine = prepare_deepspeed(self.model, self.accelerator)
        return self._precompute_engine

    def _has_reduced_precision(self, model: Any) -> bool:
        return (
            self.accelerator.mixed_precision != "no"
            or torch.backends.cuda.matmul.fp32_precision == "tf32"
            or any(parameter.element_size() < 4 for parameter in model.parameters())
        )

    def _score_batch(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        with super()._adapt_batch(model, batch.copy()) as rows:
            log_probs = self.compute_ref_log_probs(model, self._prepare_inputs(rows))
        token_counts = rows["completion_mask"][:, 1:].sum(1).chunk(2)
        return torch.stack(log_probs, 1).float(), torch.stack(token_counts, 1)

    def get_train_dataloader(self) -> Loader:
        loader = super().get_train_dataloader()
        self._active_values = self._load_values(self.train_dataset)
        return loader

    def evaluation_loop(self, dataloader: Loader, *arguments: Any, **keywords: Any) -> Any:
        with patch.object(self, "_active_values", self._load_values(dataloader.dataset)):
            return super().evaluation_loop(dataloader, *arguments, **keywords)

    def _split_by_source(self, dataset: ShardDataset) -> dict[str, ShardDataset]:
        datasets = super()._split_by_source(dataset)
        if self._active_values:
            for name, source in datasets.items():
                values = self._active_values[dataset.sources.index(name)]
                self._values_by_reader[get_dataset_reader(source)] = [values]
        return datasets

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        with super()._adapt_batch(model, batch) as rows:
            if self._active_values:
                values = _gather_values(self._active_values, batch)
                rows.update(zip(REFERENCE_NAMES, torch.from_numpy(values).T, strict=True))
            with patch.object(self, "precompute_ref_logps", REFERENCE_NAMES[0] in rows):
                yield rows


def _make_default_config(model: Any) -> Any:
    """Return the arguments that `DPOTrainer` would use for `args=None`."""
    name = model if isinstance(model, str) else get_config_model_id(model.config)
    return DPOConfig(f"{name.split('/')[-1]}-DPO")


def _list_kept_names(dataset: Any) -> list[str]:
    layout: Any = get_epoch_reader(dataset).capabilities.layout
    return [name for name in REFERENCE_NAMES if name in layout.keep]


def _gather_values(values_by_source: list[Array], batch: Batch) -> Array:
    if len(values_by_source) == 1:
        return np.asarray(values_by_source[0][batch.indices])
    samples = zip(batch.sources.tolist(), batch.indices.tolist(), strict=True)
    return np.stack([values_by_source[source][index] for source, index in samples])
