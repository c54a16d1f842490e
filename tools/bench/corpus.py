"""Synthetic encoded pairs, with the lengths and id frequencies of news and Europarl in 32k BPE."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY_SIZE = 32_000
Side = tuple[Any, Any]  # flat ids, and the bounds of each sample in them


@dataclass(frozen=True)
class Corpus:
    src: Side
    tgt: Side

    def __len__(self) -> int:
        return len(self.src[1]) - 1

    def iterate_pairs(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[Any, Any]]:
        src, src_bounds = self.src
        tgt, tgt_bounds = self.tgt
        stop = len(self) if stop is None else min(stop, len(self))
        src_offsets = src_bounds[start : stop + 1].tolist()
        tgt_offsets = tgt_bounds[start : stop + 1].tolist()
        for i in range(stop - start):
            yield src[src_offsets[i] : src_offsets[i + 1]], tgt[tgt_offsets[i] : tgt_offsets[i + 1]]

    def to_table(self) -> Any:
        import pyarrow as pa

        sides = {"src": self.src, "tgt": self.tgt}
        return pa.table({k: pa.ListArray.from_arrays(b, ids) for k, (ids, b) in sides.items()})

    def save(self, path: Path) -> None:
        np.savez(path, *self.src, *self.tgt)

    @classmethod
    def load(cls, path: Path) -> Corpus:
        src, src_bounds, tgt, tgt_bounds = np.load(path).values()
        return cls((src, src_bounds), (tgt, tgt_bounds))


@cache  # most suites start from the same corpus
def generate_corpus(
    pairs: int, seed: int = 0, scale: float = 1, vocabulary: int = VOCABULARY_SIZE
) -> Corpus:
    """`scale` multiplies every length."""
    rng = np.random.default_rng(seed)
    src = np.exp(rng.normal(3.31, 0.58, pairs))
    tgt = src * np.exp(rng.normal(-0.19, 0.20, pairs))
    zipf = np.cumsum(1 / np.arange(1, vocabulary + 1))
    # Looking ids up in a table of quantiles is much faster than a search for each.
    quantiles = np.searchsorted(zipf / zipf[-1], (np.arange(2**22) + 0.5) / 2**22)
    quantiles = quantiles.astype(np.min_scalar_type(vocabulary))

    def generate_side(lengths: Any) -> Side:
        lengths = np.clip(np.round(lengths * scale), 1, 256 * scale)
        bounds = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return quantiles[rng.integers(0, 2**22, bounds[-1], np.int32)], bounds

    return Corpus(generate_side(src), generate_side(tgt))
