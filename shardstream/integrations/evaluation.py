"""Gathering an evaluation from ranks whose batches have different numbers of rows."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from shardstream.loader.items import Batch
from shardstream.ragged import Array


class EvaluationGatherer:
    """Gathers the results of one evaluation through `accelerator`, without fillers or padding.

    At each step, call `add_step`, and then `gather` for each of that step's results.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._indices: list[Array] = []
        # The summed loss of all tokens, and their count.
        self._loss_and_tokens = torch.zeros(2, dtype=torch.float64)

    def add_step(self, batch: Batch, loss: torch.Tensor | None, term_count: int) -> None:
        """Record the sample indices of all ranks' batches, and `loss` over `term_count` terms."""
        accelerator = self._accelerator
        # Index -1 marks the rows of a filler, and the rows that pad a rank's batch.
        indices = torch.from_numpy(batch.indices).to(accelerator.device)
        if batch.is_filler:
            indices = torch.full_like(indices, -1)
        indices = accelerator.pad_across_processes(indices, pad_index=-1)
        self._padded_row_count = len(indices)
        all_indices = accelerator.gather(indices)
        self._is_real = all_indices >= 0
        self._indices.append(all_indices[self._is_real].cpu().numpy())
        if loss is not None:
            loss_sum = loss.float() * term_count
            local_totals = torch.stack([loss_sum, indices.new_tensor(term_count)])
            self._loss_and_tokens += accelerator.reduce(local_totals, "sum").cpu()

    def gather(self, results: Any) -> Any:
        """Return the real rows of all ranks, for each tensor in the nested `results`."""

        def gather_rows(tensor: torch.Tensor) -> Any:
            # A collective needs equal shapes, so a smaller batch repeats its rows.
            rows = torch.arange(self._padded_row_count, device=tensor.device) % len(tensor)
            return self._accelerator.gather(tensor[rows])[self._is_real]

        return recursively_apply(gather_rows, results)

    def get_mean_loss(self) -> float:
        """Return the mean loss of a token."""
        return float(self._loss_and_tokens[0] / self._loss_and_tokens[1])

    def get_write_order(self) -> Array:
        """Return each sample's gathered row, in write order. Model-parallel copies count once."""
        return np.unique(np.concatenate(self._indices), return_index=True)[1]

    def reorder_arrays(self, results: Any) -> Any:
        """Return the nested `results` with the rows of each NumPy array in write order."""
        order = self.get_write_order()
        return recursively_apply(
            lambda array: array[order],
            results,
            test_type=lambda value: isinstance(value, np.ndarray),
        )

    def reorder_prediction(self, prediction: Any) -> Any:
        """Return the `EvalPrediction` `prediction` in write order."""
        names = ("predictions", "label_ids", "inputs", "losses")
        arrays = {name: self.reorder_arrays(getattr(prediction, name)) for name in names}
        return type(prediction)(**arrays)
