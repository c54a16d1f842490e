"""A mixin that adapts any subclass of Hugging Face's `Trainer` to a `ShardDataset`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from transformers import Trainer, default_data_collator

from shardstream.errors import OptionError
from shardstream.format.schema import IGNORE_INDEX
from shardstream.integrations.model.adapters import shift_label_rows
from shardstream.integrations.model.description import get_stream_pipeline
from shardstream.integrations.model.prepare import prepare_model
from shardstream.integrations.packing import PACKED_KEY
from shardstream.integrations.private_names import check_private_names
from shardstream.integrations.trainer_options import check_loader_options, find_changed_options
from shardstream.integrations.training.compilation import (
    has_static_shape,
    run_cuda_graph_step,
    uses_cuda_graphs,
)
from shardstream.integrations.training.evaluation_loop import EvaluationMixin
from shardstream.integrations.training.hooks import convert_calls, record_outputs
from shardstream.integrations.training.padded_view import BOUNDS_KEY, PaddedView
from shardstream.integrations.training.parameters import bind_parameters
from shardstream.integrations.training.resume import ResumeMixin
from shardstream.integrations.training.source_losses import (
    SampleLosses,
    SourceLosses,
    compute_model_losses,
    has_several_sources,
)
from shardstream.layouts.causal import Causal
from shardstream.loader.dataset import get_epoch_reader
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.read.dataset import ShardDataset
from shardstream.stream.stream import Stream

check_private_names(
    "transformers",
    Trainer,
    "_finalize_training",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_initial_global_step",
    "_prepare_inputs",
    "_run_epoch",
    "_track_num_input_tokens",
)

# By library: the trainers that need more than the mixin. `ShardNAME` adapts each, and is in this
# package's module of the library's name.
_ADAPTED_TRAINERS = {
    "trl": ("SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer"),
    "sentence_transformers": ("SentenceTransformerTrainer", "CrossEncoderTrainer"),
}


class ShardTrainerMixin(EvaluationMixin, ResumeMixin):
    """Weights the loss by tokens, and resumes on any number of ranks. List it as the first base.

    It takes the base trainer's arguments. The datasets size and pad the batches, so options such as
    `data_collator` raise `OptionError`. Predictions come in write order, each sample once.
    """

    loss_is_scaled_for_ga = True

    compute_loss: Any
    _trained_sample_count: Any = 0  # since `train` was called, over all ranks
    _unprepared_datasets: tuple[Any, ...] = ()  # for `prepare_model`, at the next step
    _source_losses: SourceLosses | None = None  # if the training dataset is a mix
    _automatic_options: tuple[str, ...] = ()  # training arguments that the base class changes

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Replace the mixin among the bases of `cls` with its adapter for their trainer, if any."""
        super().__init_subclass__(**keywords)
        if ShardTrainerMixin not in cls.__bases__ or cls.__module__.startswith(f"{__package__}."):
            return
        for base in cls.__mro__:
            library = base.__module__.partition(".")[0]
            if base.__name__ in _ADAPTED_TRAINERS.get(library, ()):
                module = import_module(f"{__package__}.{library}")
                bases = list(cls.__bases__)
                bases[bases.index(ShardTrainerMixin)] = getattr(module, f"Shard{base.__name__}")
                cls.__bases__ = tuple(bases)
                return

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        collator = self._bind_parameters(arguments, keywords).get("data_collator")
        if collator not in (None, default_data_collator):
            raise OptionError(
                f"data_collator does not apply to {type(self).__name__}, because the dataset makes "
                "the batches. Choose its layout, or change the inputs in compute_loss."
            )
        super().__init__(*arguments, **keywords)

    def _bind_parameters(self, arguments: Any, keywords: Any) -> dict[str, Any]:
        """Return the arguments of the base trainer's constructor by name."""
        classes = type(self).__mro__
        return bind_parameters(classes[classes.index(ShardTrainerMixin) + 1 :], arguments, keywords)

    def _reject_options(self, args: Any, names: Sequence[str], remedy: str) -> None:
        """Raise if `args` sets any of `names`, which prepare samples as only the dataset may."""
        for name in find_changed_options(args, names):
            raise OptionError(f"{name} does not apply to {type(self).__name__}. {remedy}")

    def _prepare_model(self, model: Any) -> None:
        """Run `prepare_model`. Only at a step is a sharded model wrapped and on its device."""
        for dataset in self._unprepared_datasets:
            prepare_model(model, dataset, self.processing_class)
        self._unprepared_datasets = ()

    def _make_loader(self, dataset: Any) -> Loader:
        is_endless = isinstance(dataset, Stream) and get_stream_pipeline(dataset).epoch_steps
        is_batched = (
            isinstance(dataset, ShardDataset) and get_epoch_reader(dataset).capabilities.layout
        )
        if not (is_endless or is_batched):
            raise OptionError(
                f"{type(self).__name__} takes a ShardDataset with max_tokens or batch_size or, "
                "for training, stream.bucket(...).endless(steps)."
            )
        if self.args.n_gpu > 1:
            raise OptionError(
                f"With n_gpu={self.args.n_gpu} in one process, Trainer uses DataParallel, which "
                "would split packed batches and weight the loss wrongly. Start one process for "
                f"each GPU with `torchrun --nproc-per-node={self.args.n_gpu}`, or select one GPU "
                "with CUDA_VISIBLE_DEVICES=0."
            )
        if self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise OptionError(
                f"{type(self).__name__} cannot weight the loss of a sequence that is split across "
                "ranks. Train without context and sequence parallelism."
            )
        replica_count = self.args.world_size // self.get_tp_size()
        world_size = get_epoch_reader(dataset).ranks.resolve().world_size
        # Otherwise, replicas would read the same samples, or some samples not at all.
        if world_size != replica_count:
            raise OptionError(
                f"The dataset is split {world_size} way(s), but {replica_count} replica(s) of the "
                "model train. Leave out rank and world_size, or give the data-parallel "
                "process_group."
            )
        if self.args.torch_compile and has_static_shape(dataset):
            # By default, a call with a second shape would compile slower code for any shape.
            self.accelerator.state.dynamo_plugin.dynamic = False
        return Loader(
            dataset,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
        )

    def get_train_dataloader(self) -> Loader:
        self._loader = self._make_loader(self.train_dataset)
        check_loader_options(
            self.args, self.train_dataset, is_training=True, exempt=self._automatic_options
        )
        self._configure_accumulation(self.train_dataset)
        # `train` calls this method once, so the count restarts here.
        self._trained_sample_count = 0
        self._source_losses = None
        if isinstance(self.train_dataset, ShardDataset) and self.train_dataset.sources:
            self._source_losses = SourceLosses(self.train_dataset.sources, self.args.device)
        # A validation set that does not fit raises now, and not after the first epoch.
        eval_datasets = [self.eval_dataset]
        if isinstance(self.eval_dataset, dict):
            eval_datasets = list(self.eval_dataset.values())
        eval_datasets = [dataset for dataset in eval_datasets if isinstance(dataset, ShardDataset)]
        for dataset in eval_datasets:
            self._check_evaluation(dataset)
        self._unprepared_datasets = (self.train_dataset, *eval_datasets)
        self._restore_position()
        return self._loader

    def _configure_accumulation(self, dataset: Any) -> None:
        """Set `gradient_accumulation_steps` from the `global_batches` of `dataset`, if any."""
        reader = get_epoch_reader(dataset)
        if not reader.capabilities.global_batches:
            return
        step_count = reader.count_update_steps()
        configured_count = self.args.gradient_accumulation_steps
        if configured_count not in (1, step_count):
            raise OptionError(
                f"global_batches gives each rank {step_count} batch(es) an update, and the "
                f"training arguments have gradient_accumulation_steps={configured_count}. Leave "
                "that out."
            )
        self.args.gradient_accumulation_steps = step_count

    def num_examples(self, dataloader: Loader) -> int:
        return getattr(dataloader.dataset, "num_samples", len(dataloader))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], torch.Tensor]:
        """Return an update's batches, and the mean number of their tokens on a rank."""
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        token_count = sum(map(self._count_loss_terms, batches))
        sample_count = sum(len(batch.indices) for batch in batches if not batch.is_filler)
        counts = torch.tensor([token_count, sample_count], device=device)
        total_tokens, total_samples = self.accelerator.reduce(counts, "sum")
        # The ranks of a tensor-parallel group all count the same samples.
        self._trained_sample_count += total_samples // self.get_tp_size()
        # DDP averages gradients over ranks, so the divisor is a mean too. An update of only fillers
        # has no tokens.
        return batches, total_tokens.clamp(min=1) / self.accelerator.num_processes

    # Trainer derives its throughput from per_device_*_batch_size, and counts packed padding.

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: float) -> Any:
        # Trainer multiplies the count by the fraction of max_steps that this run took.
        step_count = max(self.state.global_step - self._initial_global_step, 1)
        sample_count = int(self._trained_sample_count) * max(self.state.max_steps, 1) / step_count
        return super()._finalize_training(trial, sample_count, start_time)

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if self.args.include_num_input_tokens_seen != "non_padding":
            super()._track_num_input_tokens(inputs)
            return
        count = torch.tensor(count_input_tokens(inputs), device=self.args.device)
        total = int(self.accelerator.reduce(count, "sum"))
        self.state.num_input_tokens_seen += total // self.get_tp_size()

    def log(self, logs: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        # Only Trainer's periodic log has both keys, and all ranks write it.
        if self._source_losses and "loss" in logs and "learning_rate" in logs:
            logs.update(self._source_losses.pop_means(self.accelerator))
        super().log(logs, *arguments, **keywords)

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> None:
        """Return None, so that models take a batch's mean. T5, Marian and mBART ignore a count."""

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        with self._enter_step(model, inputs) as batch:
            # The weight goes around compute_loss, so that subclasses may override that.
            compute_loss = partial(
                self._compute_weighted_loss, self.compute_loss, batch, num_items_in_batch
            )
            with patch.object(self, "compute_loss", compute_loss):
                return super().training_step(model, batch, None)

    def _compute_weighted_loss(
        self,
        compute_loss: Any,
        batch: Batch,
        update_term_count: torch.Tensor,
        model: Any,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Return the loss of `batch` times its share of the update, and record it by source."""
        term_count = self._count_loss_terms(batch)
        sample_losses = None
        if self._source_losses and term_count and has_several_sources(batch):
            with self._record_loss_inputs(model) as recorded:
                loss = compute_loss(model, *arguments, **keywords)
            with torch.no_grad():
                sample_losses = self._compute_sample_losses(batch, recorded)
        else:
            loss = compute_loss(model, *arguments, **keywords)
        if self._source_losses and term_count:
            self._source_losses.add_batch(batch, loss, term_count, sample_losses)
        return loss * (term_count / update_term_count)

    @contextmanager
    def _enter_step(self, model: Any, batch: Batch) -> Iterator[Batch]:
        """Yield the batch that the base class takes for a step of training or of evaluation."""
        self._prepare_model(model)
        with ExitStack() as stack:
            if uses_cuda_graphs(self.args):
                keeps_gradients = not self.accelerator.sync_gradients
                stack.enter_context(run_cuda_graph_step(self.model, keeps_gradients))
            is_padded = not any(key.endswith(BOUNDS_KEY) for key in batch)
            is_static = self.accelerator.state.dynamo_plugin.dynamic is False
            if is_padded and is_static and self._evaluation:
                # Each shape of these batches would compile the model again.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # A copy, because the base class removes keys.
            yield stack.enter_context(self._adapt_batch(model, batch.copy()))

    # A trainer whose base class takes other inputs, or has another loss, overrides these four.

    def _count_loss_terms(self, batch: Batch) -> int:
        """Return the number of terms that the loss of `batch` is a mean over."""
        return batch.num_tokens

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        """Yield the inputs of `compute_loss`, while `model` has the hooks that they need."""
        if "sample_mask" not in batch or "labels" not in batch:
            yield batch
            return
        # A custom loss must not see the unused rows, and a compiled model needs all of them.
        sample_count = len(batch.indices)
        all_labels = batch["labels"].to(self.args.device)
        batch["labels"] = all_labels[:sample_count]

        def restore_labels(arguments: Any, keywords: dict[str, Any]) -> Any:
            if "labels" in keywords:
                labels = torch.cat([keywords["labels"], all_labels[sample_count:]])
                keywords = keywords | {"labels": labels}
            return arguments, keywords

        def remove_unused_rows(output: Any) -> Any:
            if isinstance(output, dict) and "logits" in output:
                output["logits"] = output["logits"][:sample_count]
            return output

        with convert_calls(model, restore_labels, remove_unused_rows):
            yield batch

    def _record_loss_inputs(self, model: Any) -> Any:
        """Return a context that collects, in a list, what `_compute_sample_losses` needs."""
        return record_outputs([model])

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        """Return the loss of each sample of `batch`, or None if that is unknown."""
        output = recorded[0] if len(recorded) == 1 else None
        if not isinstance(output, dict) or output.get("logits") is None or "labels" not in batch:
            return None
        is_causal = isinstance(get_epoch_reader(self._loader.dataset).capabilities.layout, Causal)
        smoothing = self.args.label_smoothing_factor
        return compute_model_losses(batch, output["logits"], is_causal, smoothing)

    def _prepare_inputs(self, inputs: Batch) -> Any:
        model = self.accelerator.unwrap_model(self.model)
        # Label smoothing takes the labels away, and mBART would then shift the source instead.
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if is_seq2seq and "labels" in inputs and "decoder_input_ids" not in inputs:
            inputs = inputs.copy()
            inputs["decoder_input_ids"] = _make_decoder_input_ids(model, inputs)
        return super()._prepare_inputs(inputs)


def count_input_tokens(batch: Batch) -> int:
    """Return the batch's input tokens without padding, or 0 for a filler."""
    if batch.is_filler:
        return 0
    if PACKED_KEY in batch and "labels" in batch:
        # Every sample has a label, so the segments without one are padding.
        segments = batch[PACKED_KEY]
        return int(torch.isin(segments, segments[batch["labels"] != IGNORE_INDEX]).sum())
    token_count = 0
    for name, value in batch.items():
        # KTO's mismatched rows repeat the tokens of the batch.
        if name in (f"decoder_{BOUNDS_KEY}", "decoder_attention_mask", "KL_attention_mask"):
            continue
        if name.endswith(BOUNDS_KEY):
            token_count += int(value[len(batch.indices)])
        elif name.endswith("attention_mask"):
            token_count += int(value.sum())
    return token_count


def _make_decoder_input_ids(model: Any, batch: Batch) -> Any:
    labels = batch["labels"]
    if BOUNDS_KEY not in batch:
        return shift_label_rows(model, labels)
    # The model would shift the last label of each sample into the next sample.
    target = {"input_ids": labels, BOUNDS_KEY: batch[f"decoder_{BOUNDS_KEY}"]}
    view = PaddedView.from_segments(target, len(batch.indices))
    rows = shift_label_rows(model, view.pad_row(labels, IGNORE_INDEX))
    ids = torch.full_like(labels, model.config.pad_token_id)
    ids[0, view.token_indices[view.mask]] = rows[view.mask]
    return ids
