"""KTO: preference optimization on single answers with a label."""

from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence
from trl import KTOTrainer

from shardstream.errors import InputError, OptionError
from shardstream.format.schema import IGNORE_INDEX, LABEL
from shardstream.integrations.model.description import describe_dataset
from shardstream.integrations.training.padded_view import BOUNDS_KEY, PaddedView
from shardstream.integrations.training.source_losses import SampleLosses
from shardstream.integrations.trl.base import TrlTrainer
from shardstream.integrations.trl.reference_values import find_stored_names, format_omission
from shardstream.integrations.trl.rows import RowTrainer, pop_decoder_inputs
from shardstream.layouts.causal import Causal
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.plan.options import NO_LIMIT


class ShardKTOTrainer(RowTrainer, KTOTrainer):  # type: ignore[misc]
    """`KTOTrainer` for the layout `Causal(keep=["label"])`. It takes the same arguments.

    Its loss is a mean over the rows of an update. As in TRL, the KL term pairs each prompt with
    the completion of the previous row of its batch, and is a mean over the rows of all ranks. The
    batches must therefore be random draws: padding-free, or with `bucket=False`.
    """

    _layout_class = Causal
    _unsupported_options = (
        *TrlTrainer._unsupported_options,
        "precompute_ref_log_probs",
        "precompute_ref_batch_size",
    )
    _max_length = NO_LIMIT  # of the dataset that is being read
    _row_count: int  # of this rank in the latest step, or 0 for a filler
    _kl_log_probs: list[torch.Tensor]  # of the policy and the reference, in the latest step

    def _check_dataset(self, dataset: Any) -> None:
        super()._check_dataset(dataset)
        layout: Any = describe_dataset(dataset).layout
        if LABEL not in layout.keep or layout.pack:
            raise OptionError(
                f"{type(self).__name__} needs the label of each sample. Pass "
                f'layout=Causal(keep=["{LABEL}"], padding_free=True), without pack.'
            )
        stored_names = find_stored_names(dataset, ("ref_logps", "ref_KL_logps"))
        if stored_names:
            raise OptionError(
                f"{type(self).__name__} cannot use the stored fields {stored_names}: its KL term "
                "pairs the samples of each batch, so it needs a reference model.",
                remedy=f"Read {format_omission(stored_names)}.",
            )
        classes = list(getattr(dataset, "labels", ()))
        if [name.lower() for name in classes] not in ([], ["false", "true"]):
            raise OptionError(
                f"KTO's label must be true or false, but the dataset's classes are {classes}. "
                "Write it with a boolean label."
            )

    def _make_loader(self, dataset: Any) -> Loader:
        loader = super()._make_loader(dataset)
        if not self.calculate_KL:
            return loader
        batch_shape: Any = describe_dataset(dataset).batch_shape
        options = batch_shape.options
        if batch_shape.has_row_per_sample and options.buckets:
            raise OptionError(
                "KTO estimates its KL term by exchanging the completions of a batch, and this "
                "dataset batches samples of similar length, which would bias it. Give "
                "padding_free=True to the layout, or bucket=False to the dataset."
            )
        is_too_small = options.max_tokens and options.max_tokens < 2 * (options.max_length or 0)
        if options.batch_size == 1 or is_too_small:
            raise OptionError(
                "KTO estimates its KL term by exchanging the completions of a batch, so a batch "
                "must hold two samples. Give the dataset a batch_size of at least 2, or max_tokens "
                "of at least twice its max_length."
            )
        return loader

    def evaluation_loop(self, dataloader: Loader, *arguments: Any, **keywords: Any) -> Any:
        max_length = describe_dataset(dataloader).max_length or NO_LIMIT
        with patch.object(self, "_max_length", max_length):
            return super().evaluation_loop(dataloader, *arguments, **keywords)

    def get_train_dataloader(self) -> Loader:
        loader = super().get_train_dataloader()
        self._max_length = describe_dataset(loader).max_length or NO_LIMIT
        return loader

    def _count_loss_terms(self, batch: Batch) -> int:
        if batch.is_filler:
            return 0
        return len(batch.indices)

    def _make_padded_rows(self, batch: Batch) -> tuple[Batch, dict[str, PaddedView]]:
        sample_count = len(batch.indices)
        row_capacity = len(batch[LABEL])
        views = {}
        if BOUNDS_KEY in batch:
            view = PaddedView.from_segments(pop_decoder_inputs(batch), sample_count)
            views["input_ids"] = view
            batch["input_ids"] = view.pad_row(view.inputs["input_ids"], 0)
            batch["attention_mask"] = view.mask.long()
            batch["labels"] = view.pad_row(batch["labels"], IGNORE_INDEX)
        samples = [_get_sample(batch, row) for row in range(sample_count)]
        labels = _validate_labels(batch[LABEL][:sample_count], batch)
        batch.clear()
        batch.update(_pad_samples(samples, ""), label=labels)
        if self.calculate_KL:
            mismatched = _rotate_completions(samples, self._max_length)
            batch.update(_pad_samples(mismatched, "KL_"))
            if views:
                # A mismatched row is the prompt of one sample and the completion of another.
                max_length = min(2 * view.inputs["max_length_q"], self._max_length)
                inputs = _concatenate_samples(mismatched, view, row_capacity, max_length)
                views["KL_input_ids"] = PaddedView.from_segments(inputs, sample_count)
        self._kl_log_probs = []
        return batch, views

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> Any:
        """Return the mean over all ranks' mismatched rows. TRL would give each rank one weight."""
        log_probs = super()._compute_kl_logps(model, batch)
        if log_probs is None:
            return None
        self._kl_log_probs.append(self._average_rows(log_probs))
        return self._kl_log_probs[-1]

    def compute_loss(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Any:
        self._row_count = self._count_loss_terms(inputs)
        return super().compute_loss(model, inputs, *arguments, **keywords)

    def _average_rows(self, values: torch.Tensor) -> torch.Tensor:
        row_count = self._row_count
        totals = torch.stack([values.mean() * row_count, values.new_tensor(row_count)])
        # A single row keeps its own completion. It counts only if no rank has exchanged any.
        local_totals = torch.stack([totals * (row_count > 1), totals])
        exchanged, all_rows = self.accelerator.reduce(local_totals, "sum")
        total, count = torch.where(exchanged[1] > 0, exchanged, all_rows)
        mean: torch.Tensor = total / count.clamp(min=1)
        return mean[None]

    def _count_metric_terms(self, batch: Batch) -> dict[str, int]:
        token_counts = batch["completion_mask"][:, 1:].sum(1).cpu()
        is_desirable = batch[LABEL].cpu()
        counts = {"": len(token_counts), "entropy": int(token_counts.sum())}
        for name, rows in (("chosen", is_desirable), ("rejected", ~is_desirable)):
            counts[f"logits/{name}"] = int(token_counts[rows].sum())
            counts[f"logps/{name}"] = int(rows.sum())
            counts[f"rewards/{name}"] = int(rows.sum())
        if batch.is_filler:
            return dict.fromkeys(counts, 0)
        return counts

    def _merge_metrics(
        self, mode: str, batch_metrics: dict[str, list[float]], counts: dict[str, int]
    ) -> None:
        super()._merge_metrics(mode, batch_metrics, counts)
        metrics = self._metrics[mode]
        if metrics.get("rewards/chosen") and metrics.get("rewards/rejected"):
            margin = metrics["rewards/chosen"][0] - metrics["rewards/rejected"][0]
            metrics["rewards/margins"] = [margin]

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        if not self.calculate_KL:
            return super()._compute_sample_losses(batch, recorded)
        # Every source has the KL term of the whole step. Each model ran the mismatched rows first.
        kl_log_probs = cycle(self._kl_log_probs)
        with patch.object(self, "_compute_kl_logps", lambda *_: next(kl_log_probs)):
            return super()._compute_sample_losses(batch, recorded[1::2])


def _validate_labels(labels: torch.Tensor, batch: Batch) -> torch.Tensor:
    for index, label in zip(batch.indices, labels.tolist(), strict=True):
        if label not in (0, 1):
            raise InputError(f"KTO's label must be 0 or 1, but sample {index} has {label}.")
    return labels.bool()


def _get_sample(batch: Batch, row: int) -> torch.Tensor:
    """Return a row without its padding: for each token, its id and whether it is learned."""
    tokens = torch.stack([batch["input_ids"][row], batch["labels"][row] != IGNORE_INDEX], 1)
    tokens = tokens[batch["attention_mask"][row].bool()]
    tokens[0, 1] = 0  # nothing predicts the first token
    return tokens


def _pad_samples(samples: list[torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    rows = pad_sequence(samples, batch_first=True)
    masks = [torch.ones(len(sample), dtype=torch.int64) for sample in samples]
    return {
        f"{prefix}input_ids": rows[..., 0].contiguous(),
        f"{prefix}attention_mask": pad_sequence(masks, batch_first=True),
        f"{prefix}completion_mask": rows[..., 1].contiguous(),
    }


def _rotate_completions(samples: list[torch.Tensor], max_length: int) -> list[torch.Tensor]:
    """Return each prompt with the previous completion, which starts at its first learned token."""
    prompt_lengths = [int(sample[:, 1].argmax()) for sample in samples]
    mismatched = []
    for row, sample in enumerate(samples):
        completion = samples[row - 1][prompt_lengths[row - 1] :]
        mismatched.append(torch.cat([sample[: prompt_lengths[row]], completion])[:max_length])
    return mismatched


def _concatenate_samples(
    samples: list[torch.Tensor], view: PaddedView, row_capacity: int, max_length: int
) -> dict[str, Any]:
    """Return padding-free inputs with the width of `view`, in the same shape for every batch."""
    ids = torch.zeros_like(view.inputs["input_ids"])
    width = ids.shape[1]
    max_length = min(max_length, width)
    sample_ids = torch.cat(samples)[:, 0]
    ids[0, : len(sample_ids)] = sample_ids
    lengths = torch.zeros(row_capacity, dtype=torch.int64)
    lengths[: len(samples)] = torch.tensor([len(sample) for sample in samples])
    # No segment may exceed `max_length`, so the padding has several.
    padding_ends = torch.arange(max_length, width + max_length, max_length) + len(sample_ids)
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0), padding_ends.clamp(max=width)])
    segments = torch.repeat_interleave(bounds.diff())
    return view.inputs | {
        "input_ids": ids,
        "position_ids": (torch.arange(width) - bounds[segments])[None],
        "seq_idx": segments.int()[None],
        "cu_seq_lens_q": bounds.int(),
        "cu_seq_lens_k": bounds.int(),
        "max_length_q": max_length,
        "max_length_k": max_length,
    }
