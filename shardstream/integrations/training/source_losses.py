"""The training loss of each source of a `Mix`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from shardstream.format.schema import IGNORE_INDEX
from shardstream.loader.items import Batch

_logger = logging.getLogger("shardstream")

# The samples' losses must add up to the batch's within this fraction. It allows for bfloat16.
_TOLERANCE = 0.01
_CHUNK_ELEMENTS = 2**25  # of the logits, which are converted to float32 a chunk at a time


class SampleLosses(NamedTuple):
    """For each sample of a batch: the sum of its loss terms, and their number."""

    sums: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def from_rows(cls, losses: torch.Tensor) -> SampleLosses:
        """Return the result for a loss with one term for each sample."""
        return cls(losses, torch.ones_like(losses))


class SourceLosses:
    """Accumulates the loss of each of the sources `names` between two logs, on `device`."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        # By source: the sum of the loss terms, and their number.
        self._totals = torch.zeros(2, len(names), device=device)
        # Over all batches: the magnitude of the loss, and of its part that no source accounts for.
        self._magnitudes = torch.zeros(2, device=device)

    def add_batch(
        self, batch: Batch, loss: torch.Tensor, term_count: int, samples: SampleLosses | None
    ) -> None:
        """Add `loss`, a mean over `term_count` terms. Several sources need `samples`."""
        total = loss.detach().float().reshape(()).to(self._totals.device) * term_count
        self._magnitudes[0] += total.abs()
        if not has_several_sources(batch):
            self._totals[0, batch.sources[0]] += total
            self._totals[1, batch.sources[0]] += term_count
        elif samples is None:
            self._magnitudes[1] += torch.inf
        else:
            values = torch.stack([samples.sums.float(), samples.counts.float()]).to(total.device)
            self._totals.index_add_(1, torch.from_numpy(batch.sources).to(total.device), values)
            self._magnitudes[1] += (values[0].sum() - total).abs()

    def pop_means(self, accelerator: Any) -> dict[str, float]:
        """Return `loss/NAME` for each source that any rank has trained on, and start again."""
        sums, counts = accelerator.reduce(self._totals, "sum").tolist()
        magnitude, unexplained = accelerator.reduce(self._magnitudes, "sum").tolist()
        self._totals.zero_()
        self._magnitudes.zero_()
        if unexplained > _TOLERANCE * magnitude:
            _logger.info(
                "This loss cannot be divided among the samples of a batch, so it is not logged by "
                "source. Give one_source_per_batch=True to the Mix."
            )
            return {}
        return {
            f"loss/{name}": total / count
            for name, total, count in zip(self._names, sums, counts, strict=True)
            if count
        }


def has_several_sources(batch: Batch) -> bool:
    """Return whether the samples of `batch`, which is from a mix, differ in their source."""
    return bool((batch.sources != batch.sources[0]).any())


def compute_losses_by_source(
    batch: Batch, compute_mean: Callable[[torch.Tensor], torch.Tensor]
) -> SampleLosses:
    """Give each sample its source's mean loss. `compute_mean` takes the indices of its samples."""
    sources, inverse = np.unique(batch.sources, return_inverse=True)
    means = []
    for source in sources:
        rows = torch.from_numpy(np.flatnonzero(batch.sources == source))
        means.append(compute_mean(rows).reshape(()))
    return SampleLosses.from_rows(torch.stack(means)[torch.from_numpy(inverse)])


def compute_model_losses(
    batch: Batch, logits: torch.Tensor, is_causal: bool, smoothing: float
) -> SampleLosses | None:
    """Return the stock loss of a transformers model by sample, or None if it has an unknown one.

    Args:
        batch: The model's inputs, with `labels`.
        logits: The model's output.
        is_causal: Whether the logits of a token predict the next label.
        smoothing: The label smoothing factor.
    """
    labels = batch["labels"].to(logits.device)
    sample_count = len(batch.indices)
    if labels.ndim == 1 and logits.shape == (len(labels), 1):  # regression
        errors = logits[:, 0].float() - labels
        return SampleLosses.from_rows(errors[:sample_count].square())
    if labels.is_floating_point() or logits.shape[:-1] != labels.shape:
        return None
    targets = labels
    if is_causal:
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    chunk_size = max(_CHUNK_ELEMENTS // logits.shape[-1], 1)
    chunks = zip(
        torch.split(logits.flatten(0, -2), chunk_size),
        torch.split(targets.flatten(), chunk_size),
        strict=True,
    )
    cross_entropy = partial(functional.cross_entropy, reduction="none", label_smoothing=smoothing)
    losses = torch.cat([cross_entropy(rows.float(), classes) for rows, classes in chunks])
    if labels.ndim == 1:
        return SampleLosses.from_rows(losses[:sample_count])
    return sum_token_losses(batch, losses.view_as(targets), targets != IGNORE_INDEX)


def sum_token_losses(batch: Batch, losses: torch.Tensor, mask: torch.Tensor) -> SampleLosses:
    """Sum by sample the `losses` that `mask` selects. Both have the shape of `labels`."""
    sample_count = len(batch.indices)
    values = torch.stack([losses.float().where(mask, 0), mask.float()])
    bounds = batch.get("decoder_cu_seq_lens_q", batch.get("cu_seq_lens_q"))
    if bounds is None:
        return SampleLosses(*values.sum(2)[:, :sample_count])
    bounds = bounds.to(losses.device)
    positions = torch.arange(mask.numel(), dtype=bounds.dtype, device=losses.device)
    segments = torch.bucketize(positions, bounds[1:], right=True)
    totals = values.new_zeros(2, len(bounds) - 1).index_add_(1, segments, values.flatten(1))
    if len(mask) > 1:
        # Each packed row may end in a segment of padding, which has no label. Only concatenation
        # gives samples without labels too, and those precede all padding.
        has_no_label = totals[1] == 0
        unlabelled_sample_count = sample_count - (~has_no_label).sum()
        is_padding = has_no_label & (has_no_label.cumsum(0) > unlabelled_sample_count)
        totals = totals[:, is_padding.argsort(stable=True)]
    return SampleLosses(*totals[:, :sample_count])
