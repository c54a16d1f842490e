"""`shardstream info`."""

import json
import math
import sys
from typing import Any

from shardstream.cli.arguments import AsJson, Dataset
from shardstream.cli.output import escape_control_characters
from shardstream.cli.summary import print_summary, summarize_manifest
lazy from shardstream.format.lengths import get_stored_length_functions
lazy from shardstream.inspection.length_distribution import summarize_lengths
lazy from shardstream.storage.opening import Storage
lazy from shardstream.storage.shards import Snapshot

_MAX_BINS = 12  # up to the 99th percentile
_BAR_WIDTH = 40  # in characters


def info(dataset: Dataset, as_json: AsJson = False) -> None:
    """Show a dataset's fields, counts, size and lengths. Reads only the manifest and the index.

    Example: shardstream info corpus/ --json
    """
    snapshot = Snapshot(Storage().open_directory(dataset))
    lengths = _summarize_lengths(snapshot)
    if as_json:
        print(json.dumps({**summarize_manifest(snapshot.manifest), "lengths": lengths}, indent=2))
        return
    print_summary(snapshot.manifest, as_json=False)
    for title, stats in lengths.items():
        quantiles = "median {median:,}, 99% up to {p99:,}, longest {most:,}".format(**stats)
        print(f"\n{escape_control_characters(title)}: {quantiles}")
        _print_histogram(stats["bins"])


def _summarize_lengths(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """Return the statistics of each length histogram in the index, by title."""
    summaries = {}
    for length_function in get_stored_length_functions(snapshot.schema):
        terms = length_function.terms
        if not terms:
            continue
        histograms = snapshot.get_stored_histograms(length_function)
        if not histograms:
            continue
        # A term sums the lengths of its fields, and the function is the maximum of its terms.
        term_names = [" + ".join(term.fields) for term in terms]
        if len(term_names) == 1:
            title = f"length of {term_names[0]}"
        else:
            title = f"longest of {', '.join(term_names)}"
        if any(term.added_count for term in terms):
            title += ", with special tokens"
        summary = summarize_lengths(*histograms.count_distinct_costs(), _MAX_BINS)
        summaries[title] = {
            "least": summary.min_length,
            "median": summary.median,
            "p99": summary.p99,
            "most": summary.max_length,
            "bins": summary.bins,
        }
    return summaries


def _print_histogram(bins: list[tuple[int, int, int]]) -> None:
    bar_character = "█" if sys.stdout.encoding.lower().startswith("utf") else "#"
    labels = [f"{low:,}-{high:,}" if high > low else f"{low:,}" for low, high, _ in bins]
    label_width = max(map(len, labels))
    max_count = max(count for _, _, count in bins)
    for label, (_, _, count) in zip(labels, bins, strict=True):
        # Rounding up keeps every non-empty bin visible.
        bar = bar_character * math.ceil(_BAR_WIDTH * count / max_count)
        print(f"  {label:>{label_width}}  {bar:{_BAR_WIDTH}}  {count:,}")
