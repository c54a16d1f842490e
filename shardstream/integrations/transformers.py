"""Hugging Face's models and trainers, for a `ShardDataset`."""

from transformers import Seq2SeqTrainer

from shardstream.integrations.model.prepare import prepare_model
from shardstream.integrations.trainer import ShardTrainerMixin

__all__ = ["ShardSeq2SeqTrainer", "ShardTrainer", "ShardTrainerMixin", "prepare_model"]


class ShardTrainer(ShardTrainerMixin):
    """A `Trainer` that weights loss by tokens, and resumes exactly on any number of ranks."""


class ShardSeq2SeqTrainer(ShardTrainer, Seq2SeqTrainer):  # type: ignore[misc]
    """`ShardTrainer` with what `Seq2SeqTrainer` adds, such as `predict_with_generate`."""
