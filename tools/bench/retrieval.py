"""Lists of positives and negatives, compared with `datasets.map` and with plain reading."""

import json
import random
from itertools import batched, islice
from pathlib import Path

from huggingface_hub import snapshot_download

from tools.bench import real
from tools.bench.harness import Bench, make_job, make_warm_job, report_speed

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_QUERY_COUNT = 1000
_STORED_NEGATIVES = 15
_DRAWN_NEGATIVES = 7
_PASSAGE_SENTENCES = 4


def benchmark_retrieval(bench: Bench) -> None:
    if not real.get_data_directory():
        return
    model = snapshot_download(_MODEL, allow_patterns=["tokenizer*", "config.json", "vocab.txt"])
    file = _write_records(bench.directory)
    path = bench.directory / "lists"
    options = {"file": file, "tokenizer": model, "pairs": _QUERY_COUNT}
    results = bench.measure_medians(
        {
            "shardstream": make_job("retrieval", "write", out=path, **options),
            "peer": make_warm_job(
                "datasets", "write_lists", out=bench.directory / "peer", **options
            ),
            "reading": make_warm_job(
                "retrieval", "read", path=path, negative_count=_DRAWN_NEGATIVES
            ),
        }
    )
    report_speed("writing lists", results["shardstream"], "`datasets.map`", results["peer"])
    rates = results["reading"]
    label = f"tokens read, drawing {_DRAWN_NEGATIVES} of {_STORED_NEGATIVES} negatives"
    report_speed(label, {"rate": rates["lists"]}, "fixed columns", {"rate": rates["columns"]})


def _write_records(directory: Path) -> Path:
    """Return FlagEmbedding's records, whose passages are real sentences that occur only once."""
    rng = random.Random(0)
    file = directory / "lists.jsonl"
    with real.extract_text_files("multi", directory)["tgt"].open() as lines, file.open("w") as out:
        sentences = (line.strip() for line in lines if len(line) > 20)
        passages = map(" ".join, batched(sentences, _PASSAGE_SENTENCES, strict=False))
        for _ in range(_QUERY_COUNT):
            record = {
                "query": next(sentences),
                "pos": [next(passages)],
                "neg": list(islice(passages, _STORED_NEGATIVES)),
                "pos_scores": [rng.random()],
                "neg_scores": [rng.random() for _ in range(_STORED_NEGATIVES)],
            }
            print(json.dumps(record), file=out)
    return file
