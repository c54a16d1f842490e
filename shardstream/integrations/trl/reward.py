"""Training a reward model."""

from itertools import filterfalse
from typing import Any, ClassVar

from trl import RewardTrainer

from shardstream.errors import OptionError
from shardstream.integrations.model.prepare import prepare_model
from shardstream.integrations.training.compilation import has_static_shape
from shardstream.integrations.training.padded_view import PaddedView
from shardstream.integrations.trl.base import TrlTrainer
from shardstream.integrations.trl.rows import PreferenceTrainer
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader
from shardstream.read.dataset import ShardDataset
from shardstream.read.reader import get_dataset_reader

_MARGIN = "margin"


class ShardRewardTrainer(PreferenceTrainer, RewardTrainer):  # type: ignore[misc]
    """`RewardTrainer` for the layout `Preference`. Its loss is that of an update as one batch.

    It takes the same arguments. With `Preference(keep=["margin"])`, the loss has TRL's margin.
    """

    _unsupported_options = (*TrlTrainer._unsupported_options, "chat_template_path")
    _metric_reducers: ClassVar[dict[str, Any]] = {"min_reward": min, "max_reward": max}
    _gathers_means = True

    def _check_dataset(self, dataset: Any) -> None:
        super()._check_dataset(dataset)
        if not isinstance(dataset, ShardDataset):
            return
        reader = get_dataset_reader(dataset)
        has_margin = any(member.schema.get(_MARGIN) for member in reader.data.members)
        layout: Any = reader.collator.layout
        if has_margin and _MARGIN not in layout.keep:
            raise OptionError(
                f"The dataset has the field {_MARGIN!r}, which the loss would ignore. To use it, "
                f'pass layout=Preference(keep=["{_MARGIN}"]). To leave it out, read '
                f'Source(url, fields={{"{_MARGIN}": None}}).'
            )

    def _prepare_model(self, model: Any) -> None:
        # The head scores padded rows, so only the backbone must take padding-free batches.
        for dataset in filter(has_static_shape, self._unprepared_datasets):
            prepare_model(self._get_backbones()[0], dataset, self.processing_class)
        self._unprepared_datasets = tuple(filterfalse(has_static_shape, self._unprepared_datasets))
        super()._prepare_model(model)

    def get_train_dataloader(self) -> Loader:
        self._check_eos_token()
        return super().get_train_dataloader()

    def _make_padded_rows(self, batch: Batch) -> tuple[Batch, dict[str, PaddedView]]:
        batch, views = super()._make_padded_rows(batch)
        del batch["completion_mask"]
        # A decoder scores the last token that is not its own pad id, which the data's may not be.
        pad_id = self._get_backbones()[0].config.get_text_config().pad_token_id
        batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, pad_id)
        return batch, views
