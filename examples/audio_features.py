"""Float frames with a label, and your own `collate_fn`: `python examples/audio_features.py`."""

import tempfile

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from shardstream import ShardDataset, Writer

BANDS = 16
CLASSES = 4


def write_clips(directory):
    """Noise of any length, with one band louder for each class."""
    rng = np.random.default_rng(0)
    with Writer(directory) as writer:
        for label in rng.integers(CLASSES, size=2000):
            frames = rng.standard_normal((rng.integers(20, 200), BANDS), np.float32)
            frames[:, label] += 1
            writer.write({"frames": frames, "label": label})


def collate(samples):
    """`layout=Fields("frames")` would pad too, and would bucket by length."""
    frames = [torch.from_numpy(sample["frames"]) for sample in samples]
    lengths = torch.tensor([len(clip) for clip in frames])
    return (
        pad_sequence(frames, batch_first=True),
        lengths,
        torch.tensor([sample["label"] for sample in samples]),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_clips(directory)
        dataset = ShardDataset(directory)
        model = torch.nn.Linear(BANDS, CLASSES)
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for epoch in range(3):
            dataset.set_epoch(epoch)
            for frames, lengths, labels in DataLoader(dataset, batch_size=32, collate_fn=collate):
                logits = model(frames.sum(1) / lengths[:, None])
                loss = torch.nn.functional.cross_entropy(logits, labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            print(f"epoch {epoch} loss {loss:.3f}")
