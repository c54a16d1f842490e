"""The base classes of the trainers whose loss takes one score for each padded row."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from shardstream.integrations.model.prepare import prepare_model
from shardstream.integrations.training.compilation import has_static_shape
from shardstream.integrations.training.hooks import record_outputs
from shardstream.integrations.training.padded_view import (
    BOUNDS_KEY,
    PaddedView,
    run_backbone_padding_free,
)
from shardstream.integrations.training.source_losses import SampleLosses, compute_losses_by_source
from shardstream.integrations.trl.base import TrlTrainer
from shardstream.layouts.preference import Preference
from shardstream.loader.items import Batch

# The keys of a padding-free batch that a decoder takes.
_DECODER_KEYS = (
    *("input_ids", "position_ids", "seq_idx", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("prompt_ends", "chosen_ends"),
)


class RowTrainer(TrlTrainer):
    """Gives TRL padded rows. For a padding-free batch, only the heads of the models see them."""

    def _make_padded_rows(self, batch: Batch) -> tuple[Batch, dict[str, PaddedView]]:
        """Change `batch` into TRL's inputs. Also return the view behind each key of padded ids."""
        raise NotImplementedError

    def _prepare_model(self, model: Any) -> None:
        for reference in self._get_models()[1:]:
            for dataset in filter(has_static_shape, self._unprepared_datasets):
                prepare_model(reference, dataset, self.processing_class)
        super()._prepare_model(model)

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        with super()._adapt_batch(model, batch), ExitStack() as stack:
            rows, views = self._make_padded_rows(batch)
            if views:
                rows = rows.to(self.args.device)
                views_by_ids = [
                    (rows[key], view.move_to(self.args.device)) for key, view in views.items()
                ]
                for backbone in self._get_backbones():
                    stack.enter_context(run_backbone_padding_free(backbone, views_by_ids))
            yield rows

    def _record_loss_inputs(self, model: Any) -> Any:
        return record_outputs(self._get_models())

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        """Run TRL's loss again for each source, on its rows of the recorded outputs."""
        if self._has_custom_loss():
            return None
        batch = batch.to(self.args.device)
        sample_count = len(batch.indices)

        def compute_mean(samples: torch.Tensor) -> Any:
            rows = _select_samples(batch, samples, sample_count)
            rows.indices = batch.indices[samples.numpy()]
            rows.num_tokens = len(samples)
            outputs = (_select_samples(output, samples, sample_count) for output in recorded)

            def replay_model(**_: Any) -> Any:
                return next(outputs)

            with self._enter_replay(), patch.object(self, "ref_model", replay_model, create=True):
                return type(self).compute_loss(self, replay_model, rows)

        return compute_losses_by_source(batch, compute_mean)

    def _has_custom_loss(self) -> bool:
        """Return whether a user's class overrides the loss, which may then have side effects."""
        return any(
            vars(base).keys() & {"compute_loss", "_compute_loss"}
            for base in type(self).__mro__
            if base.__module__.partition(".")[0] not in ("shardstream", "transformers", "trl")
        )

    @contextmanager
    def _enter_replay(self) -> Iterator[None]:
        """Make `compute_loss` leave the metrics unchanged, and run without the other ranks."""
        with (
            patch.multiple(
                self,
                _metrics=defaultdict(dict),
                _term_counts={},
                _total_train_tokens=0,
            ),
            patch.multiple(
                self.accelerator,
                gather=lambda tensor: tensor,
                pad_across_processes=lambda tensor: tensor,
            ),
        ):
            yield


class PreferenceTrainer(RowTrainer):
    """A `RowTrainer` for the layout `Preference`."""

    _layout_class = Preference

    def _make_padded_rows(self, batch: Batch) -> tuple[Batch, dict[str, PaddedView]]:
        if BOUNDS_KEY not in batch:
            return batch, {}
        pair_count = len(batch.indices)
        view = PaddedView.from_preferences(pop_decoder_inputs(batch), pair_count)
        completion_mask = batch.pop("completion_mask")
        del batch["sample_mask"]
        # What remains are the kept values.
        batch.update({name: values[:pair_count] for name, values in batch.items()})
        batch["input_ids"] = view.pad_row(view.inputs["input_ids"], 0)
        batch["attention_mask"] = view.mask.long()
        batch["completion_mask"] = view.pad_row(completion_mask, 0)
        return batch, {"input_ids": view}


def pop_decoder_inputs(batch: Batch) -> dict[str, Any]:
    """Remove the model's keyword arguments from a padding-free `batch`, and return them."""
    return {key: batch.pop(key) for key in _DECODER_KEYS if key in batch}


def _select_samples(values: Any, samples: torch.Tensor, sample_count: int) -> Any:
    """Return a copy of a batch or of a model's output, with only the rows of `samples`."""
    selected = copy.copy(values)
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.ndim:
            # A pair has a row in each half of a tensor.
            selected[name] = torch.unflatten(value, 0, (-1, sample_count))[:, samples].flatten(0, 1)
    return selected
