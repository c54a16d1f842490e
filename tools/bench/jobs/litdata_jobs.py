"""LitData: `optimize` with zstd, and a shuffled `StreamingDataset`."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import torch
from litdata.streaming import downloader

from tools.bench.corpus import Corpus
from tools.bench.jobs import Figures, measure_read, measure_write
from tools.bench.jobs.blocks import BLOCK_PAIRS, bucket_blocks, get_block
from tools.bench.tail import bucket_pairs

_TASK_PAIRS = 100_000
_load = cache(Corpus.load)


def _iterate_pairs(corpus: str, start: int) -> Iterator[tuple[Any, Any]]:
    yield from _load(Path(corpus)).iterate_pairs(start, start + _TASK_PAIRS)


def _optimize(function: Any, inputs: list[Any], out: str) -> None:
    litdata.optimize(
        function,
        inputs,
        out,
        chunk_bytes="64MB",
        compression="zstd",
        compression_level="chunk",  # its fastest to read: chunks are unpacked to disk once
        num_workers=1,
        start_method="fork",
    )


def write(corpus: str, out: str) -> Figures:
    def optimize(pairs: Corpus) -> None:
        _optimize(partial(_iterate_pairs, corpus), list(range(0, len(pairs), _TASK_PAIRS)), out)

    return measure_write(optimize, corpus, out)


def _iterate_blocks(corpus: str, start: int) -> Iterator[tuple[Any, ...]]:
    yield get_block(_load(Path(corpus)), start)


def write_blocks(corpus: str, out: str) -> Figures:
    def optimize(pairs: Corpus) -> None:
        _optimize(partial(_iterate_blocks, corpus), list(range(0, len(pairs), BLOCK_PAIRS)), out)

    return measure_write(optimize, corpus, out)


def read_blocks(
    path: str, max_tokens: int, endpoint: str | None = None, out: str | None = None
) -> Figures:
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for that
    options = {
        "cache_dir": out,
        "storage_options": {"endpoint_url": endpoint} if endpoint else {},
    }

    return measure_read(
        lambda: bucket_blocks(litdata.StreamingDataset(path, shuffle=True, **options), max_tokens)
    )


def _iterate_tokens(corpus: str, _: int) -> Iterator[Any]:
    ids = _load(Path(corpus)).src[0]
    yield from (ids[start : start + 2**20] for start in range(0, len(ids), 2**20))


def write_tokens(corpus: str, out: str) -> Figures:
    options = {"chunk_bytes": "64MB", "item_loader": litdata.TokensLoader(), "num_workers": 1}
    write = partial(
        litdata.optimize, partial(_iterate_tokens, corpus), [0], out, start_method="fork"
    )
    return measure_write(lambda _: write(**options), corpus, out)


def read_tokens(path: str, width: int, rows: int) -> Figures:
    """Rows of one width, cut with no regard to documents, and so with no positions."""

    def iterate_batches() -> Iterator[Any]:
        loader = litdata.TokensLoader(width)
        items = chain(litdata.StreamingDataset(path, item_loader=loader, shuffle=True))
        while batch := list(islice(items, rows)):
            ids = torch.from_numpy(np.stack(batch).astype(np.int64))
            yield {"input_ids": ids, "labels": ids.clone()}

    return measure_read(iterate_batches)


def read(path: str, max_tokens: int) -> Figures:
    return measure_read(
        lambda: bucket_pairs(litdata.StreamingDataset(path, shuffle=True), max_tokens)
    )
