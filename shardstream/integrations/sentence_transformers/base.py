"""What the trainers of sentence-transformers have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from shardstream.errors import OptionError, format_option
from shardstream.integrations.trainer import ShardTrainerMixin
from shardstream.loader.dataset import get_epoch_reader
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader


class SentenceTrainer(ShardTrainerMixin):
    """Keeps the datasets from the library's constructor, and rejects options without effect."""

    _layout_class: ClassVar[type]
    # The default sampler, and those whose behaviour the layout already provides.
    _supported_samplers: ClassVar[tuple[str | None, ...]] = (None, "batch_sampler")

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        parameters = self._bind_parameters(arguments, keywords)
        # The base class would read the datasets as tables for the model card, so set them later.
        train_dataset = parameters.pop("train_dataset", None)
        eval_dataset = parameters.pop("eval_dataset", None)
        self._check_parameters(parameters)
        args = parameters.get("args")
        eval_strategy = getattr(args, "eval_strategy", None)
        if args and eval_dataset is not None:
            # The base class rejects an evaluation strategy without an evaluation dataset.
            args.eval_strategy = "no"
        super().__init__(**parameters)
        if args:
            args.eval_strategy = eval_strategy
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        if self.args.world_size > 1:
            # On several ranks, the library's training arguments enable this themselves.
            self._automatic_options = ("dataloader_drop_last",)

    def _check_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Raise for a constructor parameter or a training argument that would have no effect."""
        args = parameters.get("args")
        option = format_option("Tokenization(prefix=...)", flag="--prefix")
        remedy = f"Give a prompt as {option} or a Source's tag, and a max_length to the dataset."
        self._reject_options(args, ("prompts", "router_mapping", "max_length"), remedy)
        remedy = "Give weights or one_source_per_batch to a Mix."
        self._reject_options(args, ("multi_dataset_batch_sampler",), remedy)
        if getattr(args, "batch_sampler", None) not in self._supported_samplers:
            raise OptionError(
                f"batch_sampler does not apply to {type(self).__name__}: the dataset makes the "
                "batches."
            )
        if parameters.get("data_collator") or isinstance(parameters.get("loss"), dict):
            raise OptionError(f"{type(self).__name__} takes one loss, and no data_collator.")

    def preprocess_dataset(self, dataset: Any = None, dataset_name: str | None = None) -> Any:
        return dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None and self.eval_dataset is None and self.evaluator:
            # Only the evaluator runs, and it has its own data.
            return DataLoader([])  # type: ignore[arg-type]
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        return super(ShardTrainerMixin, self).evaluation_loop(dataloader, *arguments, **keywords)

    def _make_loader(self, dataset: Any) -> Loader:
        loader = super()._make_loader(dataset)
        if not isinstance(get_epoch_reader(dataset).capabilities.layout, self._layout_class):
            name = self._layout_class.__name__
            raise OptionError(f"{type(self).__name__} takes datasets in the layout {name}.")
        return loader

    def _prepare_inputs(self, inputs: Batch) -> Any:
        batch = super()._prepare_inputs(inputs)
        if "labels" in batch:
            # The library reads the labels from this key.
            batch["label"] = batch.pop("labels")
        return batch

    def _get_loss_model(self, model: Any) -> Any:
        """Return the module that the loss calls in a step on `model`. It may be a wrapper."""
        if model is self.model_wrapped:
            return model
        return self.loss.model
