"""A hand-written loader: memory-mapped ids and a global sort, with no compression or resuming."""

from pathlib import Path

import numpy as np

from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.tail import make_batches

_SIDES = ("src", "tgt")
_MARGIN = 2**16


def write(corpus: str, out: str, copies: int = 1) -> Figures:
    def save(pairs: Corpus) -> None:
        for side, (ids, bounds) in zip(_SIDES, (pairs.src, pairs.tgt), strict=True):
            np.save(Path(out, side), np.append(np.tile(ids, copies), np.zeros(_MARGIN, ids.dtype)))
            np.save(Path(out, f"{side}-lengths"), np.tile(np.diff(bounds).astype("u2"), copies))

    return measure_write(save, corpus, out)


def read(path: str, max_tokens: int) -> Figures:
    def load(name: str) -> list[np.ndarray]:
        return [np.asarray(np.load(f"{path}/{side}{name}.npy", mmap_mode="r")) for side in _SIDES]

    return measure_read(lambda: make_batches(load(""), load("-lengths"), max_tokens))
