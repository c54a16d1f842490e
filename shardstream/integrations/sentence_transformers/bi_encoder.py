"""Training an embedding model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from sentence_transformers import SentenceTransformerTrainer
from sentence_transformers.base.losses.merged_forward import column_merging_disabled
from sentence_transformers.sentence_transformer import losses
from torch.overrides import TorchFunctionMode

from shardstream.errors import OptionError
from shardstream.integrations.sentence_transformers.base import SentenceTrainer
from shardstream.integrations.sentence_transformers.gathering import (
    find_gathering_modules,
    gather_real_rows,
)
from shardstream.integrations.training.compilation import has_static_shape
from shardstream.integrations.training.hooks import convert_calls
from shardstream.integrations.training.padded_view import BOUNDS_KEY, PaddedView, find_view
from shardstream.integrations.training.source_losses import SampleLosses, compute_losses_by_source
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.read.dataset import ShardDataset
from shardstream.read.reader import get_dataset_reader

_SIDE_KEYS = (
    *("input_ids", "position_ids"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
# In these losses, the term of a row does not depend on the other rows.
_ROW_LOSSES = (
    losses.ContrastiveLoss,
    losses.CosineSimilarityLoss,
    losses.DistillKLDivLoss,
    losses.MarginMSELoss,
    losses.TripletLoss,
)
_PADDED_REMEDY = "Use padded batches for this loss: leave out padding_free."


class ShardSentenceTransformerTrainer(SentenceTrainer, SentenceTransformerTrainer):  # type: ignore[misc]
    """`SentenceTransformerTrainer` for the layout `BiEncoder`. It takes the same arguments.

    Its loss is a mean over an update's rows. The unused rows of a padding-free batch never reach
    the loss.
    """

    _layout_class = BiEncoder
    _supported_samplers = (
        *SentenceTrainer._supported_samplers,
        *("no_duplicates", "no_duplicates_hashed"),
    )

    def _make_loader(self, dataset: Any) -> Loader:
        loader = super()._make_loader(dataset)
        rank_count = self.args.world_size
        gathers_negatives = bool(self._list_gathering_losses())
        if gathers_negatives and not _has_equal_batches(dataset, rank_count):
            raise OptionError(
                "A loss that gathers across devices needs a full batch on every rank. Give the "
                "dataset batch_size and drop_last=True, or a padding-free layout and "
                "drop_last=True, and no global_batches that the ranks do not divide."
            )
        if gathers_negatives and _has_varying_texts(dataset):
            raise OptionError(
                "A loss that gathers across devices needs as many negatives on every rank, and the "
                "sources of the Mix have different numbers. Give them the same number, or set "
                "gather_across_devices=False."
            )
        if has_static_shape(dataset):
            self._check_padding_free_loss()
        return loader

    def _list_gathering_losses(self) -> list[Any]:
        """Return the loss and its inner losses, if they take negatives from other ranks."""
        if self.args.world_size == 1:
            return []
        modules = self.loss.modules()
        return [loss for loss in modules if getattr(loss, "gather_across_devices", False)]

    def _check_padding_free_loss(self) -> None:
        for loss in self._list_gathering_losses():
            if not find_gathering_modules(loss):
                raise OptionError(
                    f"{type(loss).__name__} does not gather with all_gather_with_grad and get_rank "
                    "of sentence_transformers.util, so it cannot skip the unused rows of other "
                    f"ranks. {_PADDED_REMEDY}"
                )
        for loss in self.loss.modules():
            if getattr(loss, "uses_gradient_cache", False):
                raise OptionError(
                    f"{type(loss).__name__} splits a batch into mini-batches, which have no fixed "
                    f"shape. {_PADDED_REMEDY}"
                )
            if isinstance(loss, losses.AdaptiveLayerLoss):
                raise OptionError(
                    f"{type(loss).__name__} keeps the states of each layer in the padded rows of "
                    f"a batch. {_PADDED_REMEDY}"
                )

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        """Give the loss padded rows of the real samples. A guide model or a decoder takes those."""
        if "sample_mask" not in batch:
            yield batch
            return
        sample_count = len(batch.indices)
        max_sample_count = len(batch["sample_mask"])
        views = _replace_with_padded_rows(batch, self.model.tokenizer.pad_token_id or 0)
        batch = batch.to(self.args.device)
        views_by_ids = [(batch[key], view.move_to(self.args.device)) for key, view in views.items()]

        def convert_inputs(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            features, *other_arguments = arguments
            view = find_view(views_by_ids, features["input_ids"])
            if view is None:
                raise OptionError(
                    f"{type(self.loss).__name__} changes the input_ids of a batch before it embeds "
                    f"them. {_PADDED_REMEDY}"
                )
            # The model adds its outputs to this dict.
            return (dict(view.inputs), *other_arguments), keywords

        def convert_output(features: dict[str, Any]) -> dict[str, Any]:
            return {"sentence_embedding": features["sentence_embedding"][:sample_count]}

        with (
            column_merging_disabled(),
            gather_real_rows(
                self._list_gathering_losses(),
                0 if batch.is_filler else sample_count,
                max_sample_count,
                self.args.device,
            ),
            convert_calls(self._get_loss_model(model), convert_inputs, convert_output),
        ):
            yield batch

    @contextmanager
    def _record_loss_inputs(self, model: Any) -> Iterator[list[Any]]:
        """Collect, for each call of a known loss, a function from the batch to its row terms."""
        recorded: list[Any] = []
        with ExitStack() as stack:
            for loss in self.loss.modules():
                if isinstance(loss, losses.MultipleNegativesRankingLoss):
                    record = _record_ranking_loss
                elif isinstance(loss, _ROW_LOSSES):
                    record = _record_row_loss
                else:
                    continue
                wrapper = partial(record, recorded, loss.compute_loss_from_embeddings)
                stack.enter_context(patch.object(loss, "compute_loss_from_embeddings", wrapper))
            yield recorded

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        if not recorded:
            return None
        # MatryoshkaLoss calls its loss once for each dimension.
        return SampleLosses.from_rows(
            torch.stack([get_terms(batch) for get_terms in recorded]).sum(0)
        )


def _replace_with_padded_rows(batch: Batch, pad_id: int) -> dict[str, PaddedView]:
    """Make `batch` a padded batch of its real samples. Return the view behind each key of ids."""
    sample_count = len(batch.indices)
    sample_mask = batch.pop("sample_mask")
    if "labels" in batch:
        batch["labels"] = batch["labels"][:sample_count]
    prefixes = [key.removesuffix(BOUNDS_KEY) for key in batch if key.endswith(BOUNDS_KEY)]
    views = {}
    for prefix in prefixes:
        inputs = {key: batch.pop(prefix + key) for key in _SIDE_KEYS}
        view = PaddedView.from_segments(inputs | {"sample_mask": sample_mask}, sample_count)
        batch[f"{prefix}input_ids"] = view.pad_row(inputs["input_ids"], pad_id)
        batch[f"{prefix}attention_mask"] = view.mask.long()
        views[f"{prefix}input_ids"] = view
    return views


def _record_row_loss(
    recorded: list[Any], compute_loss: Callable[..., Any], embeddings: Any, labels: Any
) -> Any:
    def compute_mean(rows: torch.Tensor) -> Any:
        row_labels = None if labels is None else labels[rows]
        return compute_loss([column[rows] for column in embeddings], row_labels)

    recorded.append(lambda batch: compute_losses_by_source(batch, compute_mean).sums)
    return compute_loss(embeddings, labels)


def _record_ranking_loss(
    recorded: list[Any], compute_loss: Callable[..., Any], embeddings: Any, labels: Any
) -> Any:
    # A row's term depends on all the other rows, so it cannot be computed for one source alone.
    with _MeanRecorder() as recorder:
        loss = compute_loss(embeddings, labels)
    log_probs = recorder.latest_input
    if log_probs is not None and log_probs.shape == embeddings[0].shape[:1]:
        recorded.append(lambda batch: -log_probs)
    return loss


class _MeanRecorder(TorchFunctionMode):
    """Keeps the input of the latest `Tensor.mean`, with which a loss reduces its rows."""

    latest_input: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.mean:
            self.latest_input = args[0].detach()
        return func(*args, **(kwargs or {}))


def _has_varying_texts(dataset: ShardDataset) -> bool:
    layout = get_dataset_reader(dataset).collator.layout
    return isinstance(layout, BiEncoder) and layout.has_varying_texts


def _has_equal_batches(dataset: Any, rank_count: int) -> bool:
    """Return whether all of `rank_count` ranks get a full batch at every step."""
    if not isinstance(dataset, ShardDataset):
        return False
    options = get_dataset_reader(dataset).options
    return options.drop_last and (options.global_batches or 0) % rank_count == 0
