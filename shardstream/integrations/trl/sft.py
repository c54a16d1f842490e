"""Supervised fine-tuning."""

from typing import Any

from torch.nn import functional
from trl import SFTTrainer

from shardstream.integrations.training.source_losses import SampleLosses, sum_token_losses
from shardstream.integrations.trl.base import TrlTrainer
from shardstream.layouts.causal import Causal
from shardstream.loader.items import Batch
from shardstream.loader.loader import Loader


class ShardSFTTrainer(TrlTrainer, SFTTrainer):  # type: ignore[misc]
    """`SFTTrainer` for the layout `Causal`: padded, packed or padding-free."""

    _layout_class = Causal
    _unsupported_options = (
        *TrlTrainer._unsupported_options,
        *("packing", "packing_strategy", "eval_packing"),
        *("assistant_only_loss", "completion_only_loss"),
        *("chat_template_path", "dataset_text_field", "dataset_kwargs"),
    )

    def get_train_dataloader(self) -> Loader:
        self._check_eos_token()
        return super().get_train_dataloader()

    def _compute_sample_losses(self, batch: Batch, recorded: list[Any]) -> SampleLosses | None:
        if len(recorded) != 1 or "log_probs" not in recorded[0]:
            # Label smoothing and `compute_loss_func` take the logits of a first call.
            return super()._compute_sample_losses(batch, recorded[:1])
        output = recorded[0]
        losses = -output.log_probs
        if self.args.loss_type == "dft":
            losses = losses * output.log_probs.exp()
        # The last token of a row predicts nothing.
        mask = functional.pad(output.label_mask, (0, 1))
        return sum_token_losses(batch, functional.pad(losses, (0, 1)), mask)
