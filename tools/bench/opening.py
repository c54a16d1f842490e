"""Opening a billion pairs under each layout and view: seconds and memory."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import zstandard

from shardstream.format.lengths import Histograms, LengthSummary
from shardstream.format.manifest import MANIFEST, FileEntry, Index
from shardstream.format.wire import compute_hex_hash
from shardstream.storage.opening import Storage
from shardstream.storage.shards import Snapshot
from tools.bench.corpus import generate_corpus
from tools.bench.harness import Bench, report, run_job

# The huge dataset lists the shards of a real one this many times.
_COPY_COUNT = 500
# This window is too small to find the copies, so the index has the size of a real one.
_INDEX_COMPRESSION = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=6, window_log=16, write_checksum=1
)


def write_repeated_dataset(source: Path, out: Path, copy_count: int) -> None:
    """Write a readable dataset whose shards are `copy_count` links to each shard of `source`."""
    snapshot = Snapshot(Storage().open_directory(source))
    index = snapshot.index
    out.mkdir()
    shards = []
    for shard in [*snapshot.shards] * copy_count:
        file = f"shard-0001-{len(shards):06d}.tar.zst"
        (out / file).symlink_to(source / shard.file)
        shards.append(msgspec.structs.replace(shard, file=file))
    compressor = zstandard.ZstdCompressor(compression_params=_INDEX_COMPRESSION)
    frames = {}
    for name, frame in index.histograms.items():
        copies = [Histograms.unpack(frame, index.blocks["samples"])] * copy_count
        frames[name] = compressor.compress(zstandard.decompress(Histograms.join(copies).pack()))
    lengths = {name: LengthSummary.join([one] * copy_count) for name, one in index.lengths.items()}
    data = Index(index.schema, np.tile(index.blocks, copy_count), frames, lengths).pack()
    entry = FileEntry(snapshot.manifest.index.file, len(data), compute_hex_hash(data))
    (out / entry.file).write_bytes(data)
    (out / MANIFEST).write_bytes(
        replace(snapshot.manifest, index=entry, shards=tuple(shards)).pack()
    )


def benchmark_opening(bench: Bench) -> None:
    corpus = bench.save("main", generate_corpus(bench.pairs))
    source = bench.directory / "shardstream"
    run_job("opening", "write_scored", corpus=corpus, out=source)
    # To save time, only the slowest of the cases that scan all footers has the full size.
    for group, copy_count in {"full": _COPY_COUNT, "scaled": _COPY_COUNT // 10}.items():
        path = bench.directory / group
        write_repeated_dataset(source, path, copy_count)
        figures = run_job("opening", "open_cases", path=path, other_path=source, group=group)
        import_bytes = figures.pop("imports")
        for name in dict.fromkeys(key.partition("/")[0] for key in figures):
            figure = _format_opening(figures, f"{name}/first")
            if f"{name}/again/seconds" in figures:
                figure += f"; from stored counts {_format_opening(figures, f'{name}/again')}"
            figure += f"; a worker's pickle has {figures[f'{name}/first/pickle'] / 1e6:.1f} MB"
            report(f"open {copy_count * bench.pairs:,} pairs, {name}", figure)
    report("memory of the imports, which the above excludes", f"{import_bytes / 1e6:.0f} MB")


def _format_opening(figures: dict[str, float], prefix: str) -> str:
    return f"{figures[f'{prefix}/seconds']:.1f} s and {figures[f'{prefix}/memory'] / 1e6:.0f} MB"
