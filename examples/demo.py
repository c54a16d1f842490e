"""Write a small corpus, and train a tiny Transformer on it: digits to English words.

The corpus is generated here, so nothing is downloaded. It takes under a minute on a CPU.
Its batches are padded, because `nn.Transformer` has no attention for padding-free ones.
"""

import argparse
import random
import tempfile
import time

import torch
from torch import nn

from shardstream import ShardDataset, Writer

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = ["<pad>", "</s>", *"0123456789", *NAMES]
PAD = 0
EOS = 1
MAX_DIGITS = 12


def encode(words):
    return [*map(WORDS.index, words), EOS]


def write_corpus(path, pairs=40_000):
    rng = random.Random(0)
    with Writer(path, pad_id=PAD, eos_id=EOS) as writer:
        for _ in range(pairs):
            digits = rng.choices(range(10), k=rng.randint(1, MAX_DIGITS))
            writer.write({"src": encode(map(str, digits)), "tgt": encode(NAMES[d] for d in digits)})


class Translator(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.token_embedding = nn.Embedding(len(WORDS), width)
        self.position_embedding = nn.Embedding(MAX_DIGITS + 1, width)
        self.transformer = nn.Transformer(width, 4, 1, 1, 2 * width, dropout=0, batch_first=True)
        self.transformer.encoder.use_nested_tensor = False
        self.output_projection = nn.Linear(width, len(WORDS))

    def embed(self, ids):
        return self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]]

    def forward(self, input_ids, attention_mask, labels):
        """Return the loss, and the most probable token id at each position."""
        decoder_input_ids = nn.functional.pad(labels[:, :-1], (1, 0), value=EOS).clamp(min=PAD)
        hidden = self.transformer(
            self.embed(input_ids),
            self.embed(decoder_input_ids),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(decoder_input_ids.shape[1]),
            src_key_padding_mask=attention_mask == 0,
            memory_key_padding_mask=attention_mask == 0,
        )
        logits = self.output_projection(hidden)
        return nn.functional.cross_entropy(logits.transpose(1, 2), labels), logits.argmax(-1)


def train(model, dataset, epochs, timeout_seconds):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    deadline = time.monotonic() + timeout_seconds
    step = 0
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        for batch in dataset:
            if batch.is_filler:  # a filler batch only repeats a sample
                continue
            loss, _ = model(**batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 50 == 0:
                print(f"epoch {epoch}  step {step:4}  loss {loss.item():.3f}", flush=True)
            step += 1
            if time.monotonic() > deadline:
                return


@torch.no_grad()
def translate(model, digits):
    source = torch.tensor([encode(digits)])
    words = []
    while len(words) < MAX_DIGITS:
        _, predictions = model(source, torch.ones_like(source), torch.tensor([[*words, EOS]]))
        if predictions[0, -1] == EOS:
            break
        words.append(int(predictions[0, -1]))
    return " ".join(WORDS[word] for word in words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    torch.manual_seed(0)
    model = Translator()
    with tempfile.TemporaryDirectory() as directory:
        write_corpus(directory)
        dataset = ShardDataset(directory, max_tokens=1024)
        print(f"{dataset.num_samples:,} pairs, {len(dataset)} batches an epoch")
        train(model, dataset, epochs, timeout_seconds=45)
    print("31415926 ->", translate(model.eval(), "31415926"))


if __name__ == "__main__":
    main()
