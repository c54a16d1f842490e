"""A Transformer's multiplications for a batch, counted independently of the layouts' estimates."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# A batch, as the lengths of its samples: one row of them for causal models, and two for seq2seq.
Lengths = Any


def _count_seq2seq_work(source: Any, target: Any) -> Any:
    """Transformer-base, with 32k ids."""
    d = 512
    layers = 6
    attention = 2 * d * (source**2 + target**2 + source * target)
    return layers * (14 * d * d * (source + target) + attention) + d * 32_000 * target


def _count_causal_work(length: Any) -> Any:
    d = 2048
    return length * (12 * d * d + d * length)


def compute_utilization(
    by_rank: Sequence[Iterable[Lengths]], packed: bool = False
) -> dict[str, float]:
    """Return the fractions of rank time that are not idle, and neither idle nor padding."""
    work = []
    for step in zip(*by_rank, strict=False):  # a peer's step count may differ by rank
        for lengths in (np.asarray(batch, np.float64) for batch in step):
            count_work = _count_seq2seq_work if len(lengths) == 2 else _count_causal_work
            useful = count_work(*lengths).sum()
            work.append(
                (useful if packed else lengths.shape[1] * count_work(*lengths.max(1)), useful)
            )
    padded, useful = np.reshape(work, (-1, len(by_rank), 2)).T
    slowest = padded.max(0).sum()
    return {"busy": padded.mean(0).sum() / slowest, "useful": useful.mean(0).sum() / slowest}
