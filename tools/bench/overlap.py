"""Overlap removal and near-deduplication against datatrove, with recall on planted copies."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from tools.bench.harness import Bench, make_warm_job, report, report_speed
from tools.bench.real import get_data_directory

_DOCUMENT_COUNT = 40_000
_PLANTED_COUNT = 1000
# datatrove cannot match a text that is shorter than an n-gram, so none is planted.
_MIN_PLANTED_WORDS = 30


def _edit_text(text: str, rng: random.Random) -> str:
    """Return `text` after one edit of a kind that copies on the web have."""
    words = text.split()
    words[rng.randrange(len(words))] = "edited"
    edits = [
        f"Q: {text}",
        f"{text} Read more",
        text.replace("'", "\u2019").replace(",", " ,").lower(),
        " ".join(words),
    ]
    return rng.choice(edits)


def _write_documents(path: Path, originals: Sequence[str], planted: Sequence[str]) -> Path:
    records = [{"id": f"original-{index}", "text": text} for index, text in enumerate(originals)]
    records += [{"id": f"planted-{index}", "text": text} for index, text in enumerate(planted)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def benchmark_overlap(bench: Bench) -> None:
    data_directory = get_data_directory()
    if not data_directory:
        return
    sides = [
        pa.input_stream(data_directory / f"real-text/multi.{side}.zst").read().decode().split("\n")
        for side in ("src", "tgt")
    ]
    texts = [f"{source} {target}" for source, target in zip(*sides, strict=True)]
    originals = texts[:_DOCUMENT_COUNT]
    rng = random.Random(0)

    def sample_long_texts(candidates: Sequence[str]) -> list[str]:
        long_texts = [text for text in candidates if len(text.split()) >= _MIN_PLANTED_WORDS]
        return rng.sample(long_texts, _PLANTED_COUNT)

    test_texts = sample_long_texts(texts[_DOCUMENT_COUNT:])
    test_file = _write_documents(bench.directory / "test.jsonl", test_texts, [])
    cases = [
        ("overlap removal", "remove_overlap", test_texts, {"test_file": test_file}),
        ("near-deduplication", "remove_near_duplicates", sample_long_texts(originals), {}),
    ]
    for label, job_name, copied_texts, arguments in cases:
        planted = [_edit_text(text, rng) for text in copied_texts]
        file = _write_documents(bench.directory / "documents.jsonl", originals, planted)
        arguments |= {"file": file, "out": bench.directory / "out"}
        results = bench.measure_medians(
            {name: make_warm_job(name, job_name, **arguments) for name in ("cleaning", "datatrove")}
        )
        report_speed(label, results["cleaning"], "datatrove", results["datatrove"])
        for key in ("planted_removed", "original_removed"):
            counts = f"{results['cleaning'][key]:,.0f} against {results['datatrove'][key]:,.0f}"
            report(f"{label}: {key.replace('_', ' ')}", counts)
