"""A pair classifier: `python examples/classify_pairs.py TRAIN VALID [MODEL]`.

Write both datasets with the model's tokenizer and --label, and VALID with --labels TRAIN.
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification

from shardstream import Loader, Pair, RandomAccessDataset, ShardDataset
from shardstream.integrations.transformers import prepare_model


def main(train_path, valid_path, name="google-bert/bert-base-uncased"):
    train = ShardDataset(
        train_path, layout=Pair(padding_free=True), max_tokens=4096, max_length=128
    )
    valid = RandomAccessDataset(valid_path, layout="pair", max_length=128)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(train.labels))
    prepare_model(model, train)
    prepare_model(model, valid)  # raises if its class ids differ
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    forward = model
    if torch.cuda.is_available():
        forward = torch.compile(model.cuda(), dynamic=False, mode="reduce-overhead")
    loader = Loader(train, device=model.device)
    for epoch in range(3):
        model.train()
        for update in loader.updates():
            for batch in update:
                (forward(**batch).loss * batch.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            batches = DataLoader(valid, batch_size=64, collate_fn=valid.collate)
            correct_count = 0
            for batch in batches:
                inputs = {key: value.to(model.device) for key, value in batch.items()}
                correct_count += (model(**inputs).logits.argmax(1) == inputs["labels"]).sum()
        print(f"epoch {epoch} accuracy {correct_count / len(valid):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
