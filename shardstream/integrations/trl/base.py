"""What all of TRL's trainers need: a placeholder dataset, exact metrics and compilation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from accelerate.utils import DynamoBackend
from datasets import Dataset
from transformers import PreTrainedModel

from shardstream.errors import OptionError, format_option
from shardstream.integrations.model.adapters import restore_router_adapter
from shardstream.integrations.model.description import describe_dataset
from shardstream.integrations.trainer import ShardTrainerMixin, count_input_tokens
from shardstream.integrations.training.compilation import has_static_shape
from shardstream.loader.dataset import ResumableDataset, get_epoch_reader
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader


class TrlTrainer(ShardTrainerMixin):
    """TRL takes only a `datasets.Dataset`, so it is given a placeholder that is never read."""

    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int
    _layout_class: ClassVar[type]
    _unsupported_options: ClassVar[tuple[str, ...]] = (
        "max_length",
        "truncation_mode",
        "padding_free",
        "shuffle_dataset",
        "dataset_num_proc",
    )
    # The metrics that are not means, with the function that merges two of their values.
    _metric_reducers: ClassVar[dict[str, Callable[[float, float], float]]] = {}
    # Whether the scalars that TRL gathers from the ranks are means over their rows, and not sums.
    _gathers_means: ClassVar[bool] = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        parameters = self._bind_parameters(arguments, keywords)
        dataset = parameters.get("train_dataset")
        self._check_dataset(dataset)
        remedy = "Give such options to `shardstream write`, to the ShardDataset or to its layout."
        self._reject_options(parameters.get("args"), self._unsupported_options, remedy)
        # By default TRL chooses a multiple for the device, so only a number is the user's.
        if isinstance(getattr(parameters.get("args"), "pad_to_multiple_of", None), int):
            raise OptionError(
                f"pad_to_multiple_of does not apply to {type(self).__name__}. Give it to the "
                "layout."
            )
        for name in ("data_collator", "formatting_func"):
            if parameters.get(name):
                raise OptionError(f"{name} does not apply to {type(self).__name__}. {remedy}")
        self._has_static_shape = has_static_shape(dataset)
        self._compiled_forwards: dict[torch.nn.Module, Any] = {}
        # By mode and metric: the number of terms in its mean since it was last logged.
        self._term_counts: dict[tuple[str, str], int] = {}
        parameters["train_dataset"] = Dataset.from_dict({"input_ids": [[0]]})
        super().__init__(**parameters)
        self.train_dataset = dataset
        # TRL has replaced `forward` by one that computes the load-balancing loss itself.
        restore_router_adapter(self.model)

    def _check_dataset(self, dataset: Any) -> None:
        """Raise unless the base class's loss can take the batches of `dataset`."""
        layout = None
        if isinstance(dataset, ResumableDataset):
            layout = get_epoch_reader(dataset).capabilities.layout
        if not isinstance(layout, self._layout_class):
            name = self._layout_class.__name__
            raise OptionError(f"{type(self).__name__} takes datasets in the layout {name}.")

    def _make_loader(self, dataset: Any) -> Loader:
        loader = super()._make_loader(dataset)
        self._check_dataset(dataset)
        return loader

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _check_eos_token(self) -> None:
        """Raise unless the samples end in the `eos_token` that TRL would end each text in."""
        token = self.args.eos_token
        if not token:
            return
        tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
        token_id = tokenizer.convert_tokens_to_ids(token)
        fields = describe_dataset(self.train_dataset).fields
        end_ids = {end_id for field in fields for end_id in field.suffix}
        if end_ids and token_id not in end_ids:
            raise OptionError(
                f"eos_token={token!r} has id {token_id}, but the dataset's samples end in "
                f"{sorted(end_ids)}.",
                remedy=f"Write the dataset with {format_option('eos_id', token_id)}.",
            )

    # TRL's head selects the labelled tokens, whose number varies. With the whole model compiled,
    # each batch would compile it again. So only the backbone is compiled, and only during a step of
    # training, which leaves out `generate`.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.torch_compile and self._has_static_shape:
            self.accelerator.state.dynamo_plugin.backend = DynamoBackend.NO

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        with ExitStack() as stack:
            if self.args.torch_compile and self._has_static_shape and not self._evaluation:
                for backbone in self._get_backbones():
                    forward = self._compile_forward(backbone)
                    stack.enter_context(patch.object(backbone, "forward", forward))
            yield batch

    def _compile_forward(self, backbone: torch.nn.Module) -> Any:
        if backbone not in self._compiled_forwards:
            self._compiled_forwards[backbone] = torch.compile(
                backbone.forward,
                backend=self.args.torch_compile_backend,
                mode=self.args.torch_compile_mode,
                dynamic=False,
            )
        return self._compiled_forwards[backbone]

    def _get_models(self) -> list[Any]:
        """Return the trained model and, if there is one, the reference model."""
        models = (self.model, getattr(self, "ref_model", None))
        return [model for model in models if model is not None]

    def _get_backbones(self) -> list[Any]:
        """Return each of `_get_models` without its wrappers and its head."""
        backbones = []
        for model in self._get_models():
            modules = (module for module in model.modules() if isinstance(module, PreTrainedModel))
            backbones.append(next(modules).base_model)
        return backbones

    def _count_metric_terms(self, batch: Batch) -> dict[str, int]:
        """Return how many terms of the batch each metric is a mean over. "" is the default."""
        return {"": self._count_loss_terms(batch)}

    def compute_loss(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Any:
        mode = "train" if self.model.training else "eval"
        counts = self._count_metric_terms(inputs) | {"num_tokens": count_input_tokens(inputs)}
        local_counts = torch.tensor([list(counts.values())], device=self.args.device)
        rank_counts = dict(zip(counts, self.accelerator.gather(local_counts).T.cpu(), strict=True))
        token_count = self._total_train_tokens
        batch_metrics: dict[str, list[float]] = defaultdict(list)
        with (
            patch.dict(self._metrics, {mode: batch_metrics}),
            _gather_real_rows(
                self.accelerator, rank_counts[""], inputs.is_filler, self._gathers_means
            ),
        ):
            result = super().compute_loss(model, inputs, *arguments, **keywords)
        totals = {name: int(values.sum()) for name, values in rank_counts.items()}
        if mode == "train":
            # This replaces TRL's count, which includes the padding of packed rows.
            self._total_train_tokens = token_count + totals["num_tokens"] // self.get_tp_size()
        self._merge_metrics(mode, batch_metrics, totals)
        return result

    def _merge_metrics(
        self, mode: str, batch_metrics: dict[str, list[float]], counts: dict[str, int]
    ) -> None:
        """Keep one weighted mean of each metric. TRL would log the plain mean of the batches."""
        metrics = self._metrics[mode]
        for name, values in batch_metrics.items():
            count = counts.get(name, counts[""])
            if not count:
                continue
            value = values[-1]
            # TRL removes the metrics that it has logged.
            if metrics.get(name):
                previous_value = metrics[name][0]
                previous_count = self._term_counts.get((mode, name), 0)
                if name in self._metric_reducers:
                    value = self._metric_reducers[name](previous_value, value)
                else:
                    total = previous_value * previous_count + value * count
                    value = total / (previous_count + count)
                count += previous_count
            metrics[name] = [value]
            self._term_counts[mode, name] = count
        metrics["num_tokens"] = [self._total_train_tokens]

    def evaluation_loop(
        self, dataloader: Loader, *arguments: Any, metric_key_prefix: str = "eval", **keywords: Any
    ) -> Any:
        output = super().evaluation_loop(
            dataloader, *arguments, metric_key_prefix=metric_key_prefix, **keywords
        )
        # TRL would pool its metrics over the sources of a mix, and over calls of `predict`.
        for name, values in self._metrics["eval"].items():
            output.metrics[f"{metric_key_prefix}_{name}"] = values[0]
        self._metrics["eval"].clear()
        return output


def _gather_real_rows(
    accelerator: Any, term_counts: torch.Tensor, is_filler: bool, gathers_means: bool
) -> Any:
    """Return a context in which TRL's gathers skip fillers, and ranks may differ in their rows.

    Args:
        accelerator: The trainer's.
        term_counts: By rank, the number of terms in the loss of its batch. A filler has none.
        is_filler: Whether this rank's batch is one.
        gathers_means: Repeat the scalar of each rank for each of its terms, to weight their mean.
    """
    gather = accelerator.gather
    if not term_counts.any():
        # TRL cannot reduce an empty tensor. The metrics of such a step have no weight.
        term_counts = torch.ones_like(term_counts)
        is_filler = False
    if not gathers_means:
        term_counts = term_counts.clamp(max=1)
    ranks = torch.repeat_interleave(term_counts).to(accelerator.device)

    def gather_rows(tensor: torch.Tensor) -> Any:
        # A scalar is one value for each rank.
        if not tensor.ndim:
            return gather(tensor[None])[ranks]
        is_real = torch.full((len(tensor),), int(not is_filler), device=tensor.device)
        is_real = gather(accelerator.pad_across_processes(is_real)) > 0
        return gather(accelerator.pad_across_processes(tensor))[is_real]

    return patch.object(accelerator, "gather", gather_rows)
