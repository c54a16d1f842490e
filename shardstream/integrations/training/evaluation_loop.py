"""Evaluating and predicting with each sample once, in write order."""

import numbers
from collections import defaultdict
from statistics import fmean
from typing import Any

from transformers import Trainer

from shardstream.errors import OptionError
from shardstream.integrations.evaluation import EvaluationGatherer
from shardstream.integrations.model.description import describe_dataset
from shardstream.integrations.trainer_options import check_loader_options
from shardstream.loader.dataset import copy_dataset
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.plan.cursor import Cursor
from shardstream.read.dataset import ShardDataset, copy_with_padding, split_by_source
from shardstream.read.reader import get_dataset_reader
from shardstream.sources.classes import check_labels
from shardstream.stream.stream import Stream


class EvaluationMixin(Trainer):  # type: ignore[misc]
    """The part of `ShardTrainerMixin` that evaluates. It uses that class's loaders and steps."""

    compute_metrics: Any
    _unprepared_datasets: tuple[Any, ...]
    _evaluation: EvaluationGatherer | None = None
    _evaluation_steps: tuple[str, int] = ("", 0)  # the latest metric prefix, and its batches

    def _check_evaluation(self, dataset: ShardDataset) -> None:
        check_loader_options(self.args, dataset, is_training=False)
        if not dataset.labels or self.train_dataset is None:
            return
        train_labels = describe_dataset(self.train_dataset).labels
        if train_labels:
            check_labels(describe_dataset(dataset).labels, train_labels)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        if isinstance(test_dataset, Stream):
            raise OptionError(
                "Evaluation takes each sample once, in write order, which a Stream does not have. "
                "Give a ShardDataset."
            )
        dataset = test_dataset
        if isinstance(dataset, ShardDataset):
            # It may also be the training dataset, whose cursor must be neither used nor advanced.
            dataset = copy_dataset(dataset, Cursor(0))
        loader: Loader = self._make_loader(dataset)
        self._check_evaluation(test_dataset)
        self._unprepared_datasets += (test_dataset,)
        return loader

    def _correct_step_rate(self, metrics: dict[str, Any]) -> None:
        prefix, step_count = self._evaluation_steps
        runtime = metrics.get(f"{prefix}_runtime")
        if runtime:
            metrics[f"{prefix}_steps_per_second"] = round(step_count / runtime, 3)

    def log(self, logs: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        if "train_loss" not in logs:  # an evaluation may have the prefix "train" too
            self._correct_step_rate(logs)
        super().log(logs, *arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().predict(*arguments, **keywords)
        self._correct_step_rate(output.metrics)
        return output

    def evaluation_loop(
        self, dataloader: Loader, *arguments: Any, metric_key_prefix: str = "eval", **keywords: Any
    ) -> Any:
        if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches:
            raise OptionError(
                "Predictions are put back in write order at the end, so leave batch_eval_metrics "
                "and eval_do_concat_batches at their defaults."
            )
        is_loss_only = keywords.get("prediction_loss_only") or self.args.prediction_loss_only
        dataset: Any = dataloader.dataset
        if dataset.sources:
            return self._evaluate_by_source(dataset, arguments, metric_key_prefix, keywords)
        options = get_dataset_reader(dataset).options
        if options.padding_free and options.rows_per_sample == 1 and not is_loss_only:
            # Predictions have a row for each sample, and `generate` takes only such rows.
            dataset = copy_with_padding(dataset)
            dataloader = self._make_loader(dataset)
            options = get_dataset_reader(dataset).options
        # Predictions are matched to sample indices row by row.
        has_one_row = (
            options.shape.has_row_per_sample
            and options.too_long != "split"
            and options.rows_per_sample == 1
        )
        if not (has_one_row or is_loss_only):
            raise OptionError(
                "A packed row, a split sample or a preference gives only a loss. For predictions "
                'and compute_metrics, evaluate with layout="causal", and truncate.'
            )
        evaluation = EvaluationGatherer(self.accelerator)
        self._evaluation = evaluation
        self.gather_function = evaluation.gather
        compute_metrics = self.compute_metrics
        if compute_metrics:

            def compute_metrics_in_order(prediction: Any) -> Any:
                return compute_metrics(evaluation.reorder_prediction(prediction))

            self.compute_metrics = compute_metrics_in_order
        try:
            output = super().evaluation_loop(
                dataloader, *arguments, metric_key_prefix=metric_key_prefix, **keywords
            )
        finally:
            self.compute_metrics = compute_metrics
            self._evaluation = None
        # Trainer's loss is a mean over batches, which differ in size.
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = evaluation.get_mean_loss()
        self._evaluation_steps = (metric_key_prefix, len(dataloader))
        return output._replace(
            predictions=evaluation.reorder_arrays(output.predictions),
            label_ids=evaluation.reorder_arrays(output.label_ids),
            num_samples=len(evaluation.get_write_order()),
        )

    def _split_by_source(self, dataset: ShardDataset) -> dict[str, ShardDataset]:
        return split_by_source(dataset)

    def _evaluate_by_source(
        self, dataset: ShardDataset, arguments: Any, prefix: str, keywords: Any
    ) -> Any:
        """Report each metric as `PREFIX_SOURCE_NAME`, and the sources' mean as `PREFIX_NAME`."""
        datasets = self._split_by_source(dataset)
        loaders = {name: self._make_loader(source) for name, source in datasets.items()}
        outputs = {}
        for name, loader in loaders.items():
            outputs[name] = self.evaluation_loop(
                loader, *arguments, metric_key_prefix=f"{prefix}_{name}", **keywords
            )
        self._evaluation_steps = (prefix, sum(len(loader) for loader in loaders.values()))
        metrics: dict[str, Any] = {}
        values_by_metric = defaultdict(list)
        for name, output in outputs.items():
            metrics |= output.metrics
            for key, value in output.metrics.items():
                if isinstance(value, numbers.Real):
                    values_by_metric[prefix + key.removeprefix(f"{prefix}_{name}")].append(value)
        means = {key: fmean(values) for key, values in values_by_metric.items()}
        return output._replace(
            predictions={name: result.predictions for name, result in outputs.items()},
            label_ids={name: result.label_ids for name, result in outputs.items()},
            metrics=metrics | means,
            num_samples=sum(result.num_samples for result in outputs.values()),
        )

    def prediction_step(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Any:
        with self._enter_step(model, inputs) as batch:
            loss, logits, labels = super().prediction_step(model, batch, *arguments, **keywords)
        if self._evaluation:
            self._evaluation.add_step(inputs, loss, self._count_loss_terms(inputs))
        return loss, logits, labels
