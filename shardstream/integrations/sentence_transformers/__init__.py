"""The trainers of sentence-transformers, for a `ShardDataset`."""

from shardstream.integrations.sentence_transformers.bi_encoder import (
    ShardSentenceTransformerTrainer,
)
from shardstream.integrations.sentence_transformers.cross_encoder import ShardCrossEncoderTrainer

__all__ = ["ShardCrossEncoderTrainer", "ShardSentenceTransformerTrainer"]
