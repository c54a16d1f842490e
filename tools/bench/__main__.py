"""Benchmark shardstream against peer libraries, and print a Markdown table. Linux only."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from shardstream.storage import counts
from tools.bench import (
    added_fields,
    augment,
    cleaning,
    cluster,
    commands,
    concatenation,
    documents,
    encoded,
    features,
    large,
    opening,
    overlap,
    padding_free,
    prompts,
    quality,
    ranks,
    remote,
    retrieval,
    text,
    tuning,
)
from tools.bench.harness import Bench

SUITES = {
    "main": encoded.benchmark_main_case,
    "shapes": encoded.benchmark_other_shapes,
    "large": large.benchmark_large_dataset,
    "opening": opening.benchmark_opening,
    "tables": encoded.benchmark_table_writing,
    "quality": quality.benchmark_batch_quality,
    "layouts": features.benchmark_layouts,
    "padding-free": padding_free.benchmark_padding_free,
    "concatenation": concatenation.benchmark_concatenation,
    "random": features.benchmark_random_access,
    "sources": features.benchmark_sources,
    "augment": augment.benchmark_augment,
    "documents": documents.benchmark_documents,
    "streams": features.benchmark_streams,
    "formats": commands.benchmark_input_formats,
    "export": commands.benchmark_export,
    "busy": ranks.benchmark_busy_fraction,
    "ddp": ranks.benchmark_two_ranks,
    "remote": remote.benchmark_remote,
    "traffic": remote.benchmark_traffic,
    "text": text.benchmark_tokenizing,
    "tuning": tuning.benchmark_tuning,
    "prompts": prompts.benchmark_prompts,
    "retrieval": retrieval.benchmark_retrieval,
    "scaling": text.benchmark_scaling,
    "ids": text.benchmark_id_lines,
    "cleaning": cleaning.benchmark_cleaning,
    "overlap": overlap.benchmark_overlap,
    "fields": added_fields.benchmark_added_fields,
    "cluster": cluster.benchmark_cluster,
}
# The suites that `make bench` runs. The others run when they are named.
_DEFAULT_SUITES = (
    "main",
    "shapes",
    "sources",
    "text",
    "tuning",
    "opening",
    "quality",
    "padding-free",
    "concatenation",
    "busy",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=SUITES, help=f"default: {' '.join(_DEFAULT_SUITES)}"
    )
    parser.add_argument("--pairs", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="SVG file for the main suite's chart")
    arguments = parser.parse_args()
    print("| What | Measured |\n|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as counts_directory:
        # The stored counts of an earlier run would spare this one its scans.
        os.environ[counts.DIRECTORY_VARIABLE] = counts_directory
        for suite in arguments.suite or _DEFAULT_SUITES:
            _run_suite(suite, arguments)


def _run_suite(name: str, arguments: argparse.Namespace) -> None:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        SUITES[name](Bench(Path(directory), arguments.pairs, arguments.rounds, arguments.chart))
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
