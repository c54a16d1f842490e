"""Synthetic text, whose words repeat about as often as those of a large news corpus."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import compute_offsets

_CHUNK_LINES = 100_000


def write_lines(lines: pa.Array, file: Path) -> None:
    with file.open("ab") as out:
        out.write(strings_to_column(pc.binary_join_element_wise(lines, "", "\n")).values.data)


def write_text(file: Path, lines: int, seed: int, t5_file: str) -> None:
    """Ranks follow Zipf-Mandelbrot with no upper end, so new words never stop coming.

    Frequent words are the whole words of T5's vocabulary. Rarer ones add suffixes from it.
    """
    pieces = [piece for piece, _ in json.loads(Path(t5_file).read_bytes())["model"]["vocab"]]
    stems = pa.array([p[1:] for p in pieces if p.startswith("▁") and p[1:].isalpha()])
    suffixes = pa.array(["", ",", ".", *(p for p in pieces if p.isalpha())])
    rng = np.random.default_rng(seed)
    for start in range(0, lines, _CHUNK_LINES):
        counts = (
            np.exp(rng.normal(2.9, 0.58, min(_CHUNK_LINES, lines - start))).clip(1, 200).astype(int)
        )
        ranks = np.minimum(25 * (rng.random(counts.sum()) ** (-1 / 0.42) - 1), 1e15).astype(int)
        suffix, stem = np.divmod(ranks, len(stems))
        words = pc.binary_join_element_wise(
            stems.take(stem), suffixes.take(suffix % len(suffixes)), ""
        )
        write_lines(
            pc.binary_join(pa.ListArray.from_arrays(compute_offsets(counts), words), " "), file
        )
