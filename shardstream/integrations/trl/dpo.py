"""Direct preference optimization."""

from collections.abc import Iterable
from typing import Any

import torch
from trl import DPOTrainer

from shardstream.errors import OptionError
from shardstream.integrations.trl.base import TrlTrainer
from shardstream.integrations.trl.reference import StoredReferenceTrainer
from shardstream.loader.dataset import copy_dataset
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.plan.cursor import Cursor


class ShardDPOTrainer(StoredReferenceTrainer, DPOTrainer):  # type: ignore[misc]
    """`DPOTrainer` for the layout "preference". Its loss is that of an update as one batch.

    If the training set has the fields `ref_chosen_logps` and `ref_rejected_logps`, it loads no
    reference model. `precompute_ref_log_probs=True` adds them to the datasets. The constructor
    compares some pairs with the reference, and raises `InputError` if their values are stale,
    unless the layout's `keep` names the fields.
    """

    loss_weights: list[float]
    _unsupported_options = (*TrlTrainer._unsupported_options, "precompute_ref_batch_size")
    _mean_chosen_length = 1.0  # over the current update or evaluation, if a loss is "sft"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for loss_type in ("aot", "aot_unpaired"):
            if loss_type in self.loss_types:
                raise OptionError(
                    f"loss_type={loss_type!r} sorts the pairs of each batch, so it would depend on "
                    "how the dataset groups them by length, and on how an update is split into "
                    "batches. Choose another loss_type, or use TRL's DPOTrainer."
                )
        if "sft" in self.loss_types and self.use_weighting:
            raise OptionError(
                'With use_weighting=True, the loss "sft" is a product of two batch means, so it '
                "would depend on how an update is split into batches. Leave out one of the two."
            )
        self._load_initial_values()

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> Any:
        batches, pair_count = super().get_batch_samples(*arguments, **keywords)
        if "sft" in self.loss_types:
            self._measure_chosen_length(batches)
        return batches, pair_count

    def evaluation_loop(self, dataloader: Loader, *arguments: Any, **keywords: Any) -> Any:
        if "sft" in self.loss_types and not dataloader.dataset.sources:
            # This needs an extra pass, over a copy. A mix is measured for each of its sources.
            loader = self._make_loader(copy_dataset(dataloader.dataset, Cursor(0)))
            self._measure_chosen_length(loader)
        return super().evaluation_loop(dataloader, *arguments, **keywords)

    def _measure_chosen_length(self, batches: Iterable[Batch]) -> None:
        counts = torch.zeros(2, dtype=torch.int64)
        for batch in batches:
            rows, _ = self._make_padded_rows(batch.copy())
            # In this layout, `num_tokens` is the number of pairs.
            counts += torch.tensor([_count_completion_tokens(rows)[0], batch.num_tokens])
        token_count, pair_count = self.accelerator.reduce(counts.to(self.args.device), "sum")
        self._mean_chosen_length = max(int(token_count), 1) / max(int(pair_count), 1)

    def compute_loss(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Any:
        # Batches are weighted by their pairs, but "sft" is a mean over the chosen tokens.
        weights = self.loss_weights
        if "sft" in self.loss_types and inputs.num_tokens:
            chosen_length = _count_completion_tokens(inputs)[0] / inputs.num_tokens
            factors = {"sft": chosen_length / self._mean_chosen_length}
            self.loss_weights = [
                weight * factors.get(name, 1)
                for name, weight in zip(self.loss_types, weights, strict=True)
            ]
        try:
            return super().compute_loss(model, inputs, *arguments, **keywords)
        finally:
            self.loss_weights = weights

    def _count_metric_terms(self, batch: Batch) -> dict[str, int]:
        chosen_count, rejected_count = _count_completion_tokens(batch)
        return {
            "": batch.num_tokens,
            "entropy": chosen_count + rejected_count,
            "logits/chosen": chosen_count,
            "logits/rejected": rejected_count,
            "mean_token_accuracy": chosen_count,
        }


def _count_completion_tokens(batch: Batch) -> tuple[int, int]:
    """Return the predicted tokens of the chosen responses, and of the rejected ones."""
    if batch.is_filler:
        return 0, 0
    chosen, rejected = batch["completion_mask"][:, 1:].chunk(2)
    return int(chosen.sum()), int(rejected.sum())
