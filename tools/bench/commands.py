"""The throughput of each input and export format."""

import json
from functools import partial
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import webdataset

from tools.bench.corpus import generate_corpus
from tools.bench.encoded import SLOW_PEER_PAIRS
from tools.bench.harness import Bench, make_job, make_warm_job, report_speed, run_warm_job
from tools.bench.text import TOKENIZERS_VERSIONS, download_tokenizer, write_text_files


def _write_formats(directory: Path, pairs: list[tuple[str, str]]) -> None:
    table = pa.table(dict(zip(("src", "tgt"), zip(*pairs, strict=True), strict=True)))
    pa.csv.write_csv(table, directory / "a.csv")
    pq.write_table(table, directory / "a.parquet", row_group_size=30_000)
    with pa.ipc.new_stream(directory / "a.arrow", table.schema) as stream:
        stream.write_table(table, 10_000)
    (directory / "a.tsv").write_text(
        "".join(f"{source}\t{target}\n" for source, target in [("src", "tgt"), *pairs])
    )
    lines = (
        json.dumps({"src": source, "tgt": target}, ensure_ascii=False) + "\n"
        for source, target in pairs
    )
    (directory / "a.jsonl").write_text("".join(lines))
    unit = '<tu><tuv xml:lang="de"><seg>{}</seg></tuv><tuv xml:lang="en"><seg>{}</seg></tuv></tu>\n'
    units = "".join(unit.format(*map(escape, pair)) for pair in pairs)
    (directory / "a.tmx").write_text(f'<tmx><header srclang="de"/><body>{units}</body></tmx>')
    with webdataset.TarWriter(str(directory / "a.tar")) as shard:
        for key, (source, target) in enumerate(pairs[: len(pairs) // 10]):
            shard.write({"__key__": str(key), "src.txt": source, "tgt.txt": target})


def benchmark_input_formats(bench: Bench) -> None:
    """Use the fastest tokenizer, so that parsing dominates the time."""
    files = write_text_files(bench, bench.pairs // 10)
    out = bench.directory / "out"
    sides = (Path(str(files[side])).read_text().splitlines() for side in ("src", "tgt"))
    pairs = list(zip(*sides, strict=True))
    _write_formats(bench.directory, pairs)
    options = {
        "tokenizer": download_tokenizer("WordPiece"),
        "tokenizers": TOKENIZERS_VERSIONS[1],
        "out": out,
    }
    write = partial(make_job, "command", "write_records", **options)
    # The peer keeps its process, with its imports and its tokenizer, which only favors it.
    write_peer = partial(make_warm_job, "datasets", "write_records", **options)
    for suffix in ("tsv", "csv", "jsonl", "parquet", "arrow", "tar", "tmx"):
        count = len(pairs) // (10 if suffix == "tar" else 1)
        peer_suffix = "jsonl" if suffix == "tmx" else suffix  # datasets reads no TMX
        results = bench.measure_medians(
            {
                "shardstream": write(file=bench.directory / f"a.{suffix}", pairs=count),
                "peer": write_peer(file=bench.directory / f"a.{peer_suffix}", pairs=count),
            }
        )
        report_speed(
            f"`write`, {suffix}",
            results["shardstream"],
            f"datasets on {peer_suffix}",
            results["peer"],
        )


def benchmark_export(bench: Bench) -> None:
    get_path = bench.directory.joinpath
    pairs = bench.pairs // 10
    corpus = bench.save("main", generate_corpus(pairs))
    small_corpus = bench.save("small", generate_corpus(min(pairs, SLOW_PEER_PAIRS)))
    for library in ("shardstream", "datasets"):
        run_warm_job(library, "write", corpus=corpus, out=get_path(library))
    export = partial(make_warm_job, name="export", pairs=pairs, out=get_path("out"))
    for dest in ("a.jsonl", "a.parquet", "a.tar"):
        if dest == "a.tar":
            peer = "webdataset"
            peer_job = make_warm_job(peer, "write", corpus=small_corpus, out=get_path("out"))
        else:
            peer = "datasets"
            peer_job = export(peer, path=get_path("datasets"), dest=dest)
        own_job = export("command", path=get_path("shardstream"), dest=dest)
        results = bench.measure_warm_medians({"shardstream": own_job, "peer": peer_job})
        report_speed(f"`export` to {dest[1:]}", results["shardstream"], peer, results["peer"])
