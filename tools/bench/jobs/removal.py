"""What the jobs that remove documents share. Ids start with "original" or "planted"."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from tools.bench.jobs import Figures

NGRAM_WORDS = 13
SHINGLE_WORDS = 3


def measure_removal(
    run: Callable[[], object], file: str, read_kept_ids: Callable[[], Iterable[str]]
) -> Figures:
    """Return the documents of `file` per CPU second of `run`, and how many it removed."""
    start = time.process_time()
    run()
    seconds = time.process_time() - start
    ids = [json.loads(line)["id"] for line in Path(file).read_bytes().splitlines()]
    counts = Counter(removed.partition("-")[0] for removed in set(ids).difference(read_kept_ids()))
    return {
        "rate": len(ids) / seconds,
        "planted_removed": counts["planted"],
        "original_removed": counts["original"],
    }
