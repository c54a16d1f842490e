"""The log-probabilities of the responses in a `Preference` batch, padded or padding-free.

No function here reads a tensor's values on the host, so all of them compile to one graph.
"""

from collections.abc import Mapping
from typing import Any

import torch

from shardstream.errors import OptionError


def sum_response_log_probs(
    logits: torch.Tensor, batch: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-probability of each pair's chosen response, and that of its rejected one.

    Args:
        logits: A decoder's unshifted output for `batch`, in the shape (rows, width, vocabulary).
        batch: A batch of the `Preference` layout, padded or padding-free.

    Returns:
        Two float32 tensors with one sum for each pair. For a padding-free batch they have the
        length of `sample_mask`, and are 0 where that is false.

    Raises:
        OptionError: `batch` has another layout, or `logits` does not match its `input_ids`.
    """
    return sum_by_response(compute_token_log_probs(logits, batch), batch)


def compute_token_log_probs(logits: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return, in the shape of `input_ids`, each response token's log-probability, and else 0."""
    if "completion_mask" not in batch:
        raise OptionError(f'batch must have layout="preference", got the keys {list(batch)}.')
    ids = batch["input_ids"]
    if logits.shape[:-1] != ids.shape:
        raise OptionError(
            f"logits must have the shape of input_ids, {tuple(ids.shape)}, and a last dimension "
            f"for the vocabulary, got {tuple(logits.shape)}. Pass them unshifted."
        )
    predictors, has_predictor = _locate_predictors(batch)
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    # Selecting before normalizing avoids a second tensor of the size of `logits`.
    normalizers = logits.float().logsumexp(-1)
    is_scored = batch["completion_mask"].bool() & has_predictor
    # The pad id may be outside the output vocabulary.
    target_ids = ids.where(is_scored, 0)
    log_probs = logits[rows, predictors, target_ids].float() - normalizers[rows, predictors]
    return log_probs.where(is_scored, 0)


def sum_by_response(
    values: torch.Tensor, batch: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sums of `values`, which has the shape of `input_ids`, over each response."""
    values = values * batch["completion_mask"].bool()
    if "chosen_ends" not in batch:
        chosen_sums, rejected_sums = values.sum(1).chunk(2)
        return chosen_sums, rejected_sums
    segments = batch["seq_idx"][0].long()
    columns = torch.arange(len(segments), device=segments.device)
    is_rejected = columns >= batch["chosen_ends"][segments]
    sums = values.new_zeros(2 * len(batch["chosen_ends"]))
    sums = sums.index_add(0, 2 * segments + is_rejected, values[0])
    pair_sums = sums.view(-1, 2)[: len(batch["sample_mask"])]
    return pair_sums[:, 0], pair_sums[:, 1]


def _locate_predictors(batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the column whose logits predict each token, and which tokens have such a column."""
    ids = batch["input_ids"]
    columns = torch.arange(ids.shape[1], device=ids.device)
    if "chosen_ends" not in batch:
        predictors = (columns - 1).clamp(min=0)
        return predictors, batch["attention_mask"].bool()[:, predictors] & (columns > 0)
    segments = batch["seq_idx"].long()
    # The last token of the prompt predicts the first token of the rejected response too.
    starts_rejected = columns == batch["chosen_ends"][segments]
    predictors = torch.where(starts_rejected, batch["prompt_ends"][segments], columns) - 1
    return predictors.clamp(min=0), batch["position_ids"] > 0
