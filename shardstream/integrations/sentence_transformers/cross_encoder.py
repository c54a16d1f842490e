"""Training a cross-encoder on labelled pairs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from sentence_transformers import CrossEncoderTrainer
from sentence_transformers.cross_encoder import losses

from shardstream.errors import OptionError, format_option
from shardstream.integrations.model.description import describe_dataset
from shardstream.integrations.sentence_transformers.base import SentenceTrainer
from shardstream.integrations.training.hooks import convert_calls, record_outputs
from shardstream.integrations.training.source_losses import SampleLosses, compute_losses_by_source
from shardstream.layouts.pair import Pair
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader

_PAIR_LOSSES = (losses.BinaryCrossEntropyLoss, losses.CrossEntropyLoss, losses.MSELoss)
_PROBE_PAIR = ("Hello World", "42 Words")
_LOSS_REMEDY = "Use BinaryCrossEntropyLoss, CrossEntropyLoss or MSELoss."


class ShardCrossEncoderTrainer(SentenceTrainer, CrossEncoderTrainer):  # type: ignore[misc]
    """`CrossEncoderTrainer` for labelled pairs in the layout `Pair`. It takes the same arguments.

    Its loss is a mean over an update's pairs, and must score each stored pair as it is:
    `BinaryCrossEntropyLoss`, `CrossEntropyLoss`, `MSELoss` or a loss of your own like them.
    """

    _layout_class = Pair

    def _make_loader(self, dataset: Any) -> Loader:
        loader = super()._make_loader(dataset)
        is_custom = not type(self.loss).__module__.startswith(losses.__name__)
        if not (is_custom or isinstance(self.loss, _PAIR_LOSSES)):
            raise OptionError(
                f"{type(self.loss).__name__} combines texts into new pairs, but the dataset holds "
                f"whole pairs. {_LOSS_REMEDY}"
            )
        data = describe_dataset(dataset)
        layout: Any = data.layout
        if not (layout.label and layout.second):
            raise OptionError(
                f"{type(self).__name__} takes pairs of texts with a label. Write the dataset with "
                f"two texts and {format_option('a label', flag='--label')}."
            )
        max_length = self.model.max_seq_length
        if max_length and not 0 < (data.max_length or 0) <= max_length:
            raise OptionError(
                f"The model truncates a pair to max_seq_length={max_length}, but the dataset has "
                f"max_length={data.max_length}. Give it a max_length of at most {max_length}."
            )
        self._check_preprocessing()
        return loader

    def _check_preprocessing(self) -> None:
        """Raise unless the model's inputs at inference are those of the tokenizer alone."""
        model = self.model
        prompt = model.prompts.get(model.default_prompt_name)
        actual = model.preprocess([_PROBE_PAIR], prompt=prompt)["input_ids"][0].tolist()
        expected = model.tokenizer(*_PROBE_PAIR)["input_ids"]
        if actual != expected:
            raise OptionError(
                f"The model preprocesses {_PROBE_PAIR} as {actual}, and its tokenizer as "
                f"{expected}, for example because of a prompt or a chat template. Train it with "
                "the trainer of sentence-transformers."
            )

    def _prepare_model(self, model: Any) -> None:
        # A CrossEncoder passes its features on to this model, which takes them as keywords.
        super()._prepare_model(self.model.transformers_model)

    def collect_features(self, inputs: Batch) -> tuple[list[Any], torch.Tensor]:
        # A loss zips two columns of texts, and preprocesses the pairs. These texts are row indices.
        rows = list(range(len(inputs["label"])))
        return [rows, rows], inputs["label"]

    @contextmanager
    def _adapt_batch(self, model: Any, batch: Batch) -> Iterator[Batch]:
        """Make `preprocess` return the batch. The loss sees neither blank nor unused rows."""
        sample_count = len(batch.indices)
        batch = batch.to(self.args.device)
        features = {key: value for key, value in batch.items() if key != "labels"}
        batch["labels"] = batch["labels"][:sample_count]

        def preprocess(pairs: Any, *_: Any, **__: Any) -> dict[str, Any]:
            if list(map(tuple, pairs)) != [(row, row) for row in range(sample_count)]:
                raise OptionError(
                    f"{type(self.loss).__name__} must preprocess all pairs of a batch at once, "
                    f"unchanged. {_LOSS_REMEDY}"
                )
            # The model adds its outputs to this dict.
            return dict(features)

        def remove_unused_rows(output: dict[str, Any]) -> dict[str, Any]:
            return output | {"scores": output["scores"][:sample_count]}

        loss_model = self._get_loss_model(model)
        with (
            patch.object(loss_model, "preprocess", preprocess, create=True),
            convert_calls(loss_model, lambda *inputs: inputs, remove_unused_rows),
        ):
            yield batch

    def _record_loss_inputs(self, model: Any) -> Any:
        return record_outputs([self._get_loss_model(model)])

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        """Run the loss again for each source, on its rows of the recorded scores."""
        if type(self.loss) not in _PAIR_LOSSES:
            return None

        def compute_mean(rows: torch.Tensor) -> Any:
            with patch.object(self.loss, "model", _RecordedModel(recorded[0]["scores"][rows])):
                return self.loss([rows, rows], batch["labels"][rows])

        return compute_losses_by_source(batch, compute_mean)


class _RecordedModel(torch.nn.Module):
    """Stands in for a `CrossEncoder` whose `scores` are already known."""

    def __init__(self, scores: torch.Tensor) -> None:
        super().__init__()
        self._scores = scores
        self.device = scores.device

    def preprocess(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        return {"scores": self._scores}
