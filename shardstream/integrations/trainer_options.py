"""Checks for training arguments that have no effect, because the dataset makes the batches."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from shardstream.errors import OptionError
from shardstream.loader.dataset import get_epoch_reader
from shardstream.read.dataset import ShardDataset
from shardstream.read.reader import get_dataset_reader

# By training argument: what to do instead.
_TRAINING_REMEDIES = {
    "per_device_train_batch_size": "Give batch_size or max_tokens to the dataset.",
    "auto_find_batch_size": "Give batch_size or max_tokens to the dataset.",
    "dataloader_drop_last": "Give drop_last=True to the dataset.",
    "data_seed": "Give seed to the dataset.",
    "train_sampling_strategy": "Give shuffle or bucket to the dataset.",
}
_EVALUATION_REMEDIES = {
    "per_device_eval_batch_size": "Give batch_size or max_tokens to the dataset.",
}
_WORKER_REMEDIES = {
    "dataloader_persistent_workers": "Leave it out: workers last for one epoch.",
    "dataloader_prefetch_factor": "Leave it out: the loader sets its own prefetching.",
    "dataloader_in_order": "Leave it out: a checkpoint counts batches in order.",
}


def find_changed_options(args: Any, names: Iterable[str]) -> list[str]:
    """Return those of `names` whose value in the dataclass `args` differs from its default."""
    if args is None:
        return []
    changed_names = []
    for field in fields(args):
        if field.name not in names:
            continue
        default = field.default
        if callable(field.default_factory):
            default = field.default_factory()
        value = getattr(args, field.name)
        # Libraries normalize one empty value to another, as None to {}. The integer 0 is a setting.
        is_empty = value in (None, False, {}) and type(value) is not int and not default
        if value != default and not is_empty:
            changed_names.append(field.name)
    return changed_names


def check_loader_options(
    args: Any, dataset: Any, is_training: bool, exempt: Iterable[str] = ()
) -> None:
    """Raise for a batching option that is set in `args`, and that `dataset` does not match.

    `is_training` selects the training or the evaluation options. Those in `exempt` are skipped.
    """
    remedies = _WORKER_REMEDIES | (_TRAINING_REMEDIES if is_training else _EVALUATION_REMEDIES)
    dataset_values: dict[str, Any] = {"data_seed": get_epoch_reader(dataset).capabilities.seed}
    if isinstance(dataset, ShardDataset):
        options = get_dataset_reader(dataset).options
        dataset_values["dataloader_drop_last"] = options.drop_last
        dataset_values["per_device_train_batch_size"] = options.batch_size
        dataset_values["per_device_eval_batch_size"] = options.batch_size
    for name in find_changed_options(args, remedies.keys() - exempt):
        value = getattr(args, name)
        if name not in dataset_values or dataset_values[name] != value:
            raise OptionError(
                f"{name}={value!r} does not apply, because the dataset makes the batches. "
                f"{remedies[name]}"
            )
