"""Prompts, kept chats and WMT's documents, compared with `datasets.map` and with plain reading."""

import json
from itertools import batched, islice
from pathlib import Path
from xml.sax.saxutils import escape

from huggingface_hub import snapshot_download

from tools.bench import real
from tools.bench.harness import Bench, make_job, report_speed, run_job
from tools.bench.tuning import MODEL, TEMPLATES, include_startup, make_command_job

_SEGMENT_COUNT = 30_000
_DOCUMENT_SEGMENTS = 20


def benchmark_prompts(bench: Bench) -> None:
    data = real.get_data_directory()
    if not data:
        return
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])
    prompts, chats, problem_count = _write_problems(data, bench.directory)
    documents = _write_documents(bench.directory)
    stored = {name: bench.directory / name for name in ("prompts", "chats", "documents")}
    template = TEMPLATES / "smollm2_training.jinja"
    columns = ["--field=src=de", "--field=tgt=en", "--field=document=document"]
    # By output: the input, its record count, shardstream's flags, and the peer's options.
    cases = {
        "prompts": (prompts, problem_count, [], {}),
        "chats": (chats, problem_count, ["--keep-text=messages"], {"template": template}),
        "documents": (documents, _SEGMENT_COUNT, columns, {}),
    }
    for name, (file, count, flags, peer_options) in cases.items():
        options = {"file": file, "tokenizer": model, "pairs": count}
        peer_options |= {"out": bench.directory / "peer"}
        results = bench.measure_medians(
            {
                "shardstream": make_job(
                    "prompts", "write", flags=flags, out=stored[name], **options
                ),
                "peer": make_job("datasets", f"write_kept_{name}", **options, **peer_options),
            }
        )
        report_speed(f"writing {name}", results["shardstream"], "`datasets.map`", results["peer"])

    options = {"file": prompts, "tokenizer": model, "pairs": problem_count}
    options["out"] = bench.directory / "out"
    results = bench.measure_medians(
        {
            "shardstream": make_command_job(**options),
            "peer": include_startup(make_job("datasets", "write_kept_prompts", **options)),
        }
    )
    report_speed(
        "writing prompts, with start-up", results["shardstream"], "`datasets.map`", results["peer"]
    )

    run_job(
        "prompts",
        "write",
        file=chats,
        tokenizer=model,
        pairs=1,
        flags=[],
        out=bench.directory / "ids",
    )
    results = bench.measure_medians(
        {
            "plain": make_job("prompts", "read", path=bench.directory / "ids", layout="causal"),
            "prompts": make_job("prompts", "read", path=stored["prompts"], layout="prompt"),
            "the prompts of chats": make_job(
                "prompts", "read", path=bench.directory / "ids", layout="prompt"
            ),
            "chats that kept their messages": make_job(
                "prompts", "read", path=stored["chats"], layout="causal"
            ),
        }
    )
    plain = results.pop("plain")
    for name, figures in results.items():
        report_speed(f"tokens read from {name}", figures, "plain chats", plain)


def _write_problems(data: Path, directory: Path) -> tuple[Path, Path, int]:
    """Return GSM8K as a file of prompts with reference answers, as one of chats, and its size."""
    prompt_lines = []
    chat_lines = []
    for file in sorted(data.glob("gsm8k/*.jsonl")):
        for line in file.read_text().splitlines():
            problem = json.loads(line)
            question = {"role": "user", "content": problem["question"]}
            answer = {"role": "assistant", "content": problem["answer"]}
            reference = problem["answer"].rpartition("#### ")[2]
            prompt_lines.append(json.dumps({"prompt": [question], "answer": reference}))
            chat_lines.append(json.dumps({"messages": [question, answer]}))
    prompts = directory / "prompts.jsonl"
    prompts.write_text("\n".join(prompt_lines))
    chats = directory / "chats.jsonl"
    chats.write_text("\n".join(chat_lines))
    return prompts, chats, len(chat_lines)


def _write_documents(directory: Path) -> Path:
    """Return real sentence pairs in WMT's XML."""
    files = real.extract_text_files("multi", directory)
    with files["src"].open() as sources, files["tgt"].open() as targets:
        pairs = list(islice(zip(sources, targets, strict=True), _SEGMENT_COUNT))
    parts = ["<dataset>"]
    for number, document in enumerate(batched(pairs, _DOCUMENT_SEGMENTS, strict=True)):
        parts.append(f'<doc id="doc{number}">')
        for side, (tag, language) in enumerate((("src", "de"), ("ref", "en"))):
            parts.append(f'<{tag} lang="{language}">')
            for index, pair in enumerate(document):
                text = "".join(filter(str.isprintable, pair[side]))
                parts.append(f'<seg id="{index}">{escape(text)}</seg>')
            parts.append(f"</{tag}>")
        parts.append("</doc>")
    file = directory / "documents.xml"
    file.write_text("\n".join([*parts, "</dataset>"]))
    return file
