"""webdataset: one tar member for each pair, and a shuffle buffer."""

from pathlib import Path

import numpy as np
import webdataset

from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.tail import bucket_pairs


def write(corpus: str, out: str) -> Figures:
    def write_pairs(pairs: Corpus) -> None:
        with webdataset.ShardWriter(f"{out}/%05d.tar", maxcount=100_000, verbose=0) as writer:
            for key, (src, tgt) in enumerate(pairs.iterate_pairs()):
                writer.write({"__key__": str(key), "mp": [src.tolist(), tgt.tolist()]})

    return measure_write(write_pairs, corpus, out)


def read(path: str, max_tokens: int) -> Figures:
    shards = sorted(map(str, Path(path).glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000).decode()
    pairs = ((np.array(s["mp"][0]), np.array(s["mp"][1])) for s in samples)
    return measure_read(lambda: bucket_pairs(pairs, max_tokens))
