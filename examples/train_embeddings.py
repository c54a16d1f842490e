"""Train an embedding model with sentence-transformers, on in-batch and hard negatives.

MODEL=sentence-transformers/all-MiniLM-L6-v2
shardstream write pairs/ --input triplets.jsonl --tokenizer $MODEL
python examples/train_embeddings.py pairs/ $MODEL
"""

import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from shardstream import BiEncoder, ShardDataset
from shardstream.integrations.sentence_transformers import ShardSentenceTransformerTrainer


def main(data, name, out="embedder", max_tokens=8192, **options):
    if torch.cuda.is_available():
        options.setdefault("torch_compile_mode", "reduce-overhead")
    model = SentenceTransformer(name)
    args = SentenceTransformerTrainingArguments(out, **options)
    limits = {"max_length": min(model.max_seq_length, max_tokens), "max_tokens": max_tokens}
    dataset = ShardDataset(data, layout=BiEncoder(padding_free=True), **limits)
    loss = MultipleNegativesRankingLoss(model)
    trainer = ShardSentenceTransformerTrainer(model, args, dataset, loss=loss)
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:]).save_model()
