"""Chats, preferences and packing, on real files, compared with TRL and datasets."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import snapshot_download

from shardstream import Corpus, RandomAccessDataset, ShardDataset
from tools.bench import real
from tools.bench.harness import Bench, Job, make_job, report, report_speed, run_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# By name: the file, and the template for shardstream and TRL, if not the model's.
_FILES = {
    "Alpaca": ("alpaca_en_demo.json", None),
    "KTO's chats": ("kto_en_demo.json", None),
    "chats with tools": ("glaive_toolcall_en_demo.json", "qwen2_5"),
    "preferences": ("dpo_en_demo.json", None),
}


def benchmark_tuning(bench: Bench) -> None:
    data = real.get_data_directory()
    if not data:
        return
    out = bench.directory / "out"
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])
    for name, (file, template) in _FILES.items():
        path = data / "llamafactory" / file
        job_options = {"tokenizer": model, "pairs": len(json.loads(path.read_bytes())), "out": out}
        flags = [f"--chat-template={TEMPLATES / template}.jinja"] if template else []
        layout = "preference" if name == "preferences" else "causal"
        trl_options = {
            "file": _convert_for_trl(path, bench.directory),
            "template": template,
            "layout": layout,
        }
        results = bench.measure_medians(
            {
                "TRL": make_job("trl", "read_first_batch", **trl_options, **job_options),
                "shardstream": make_job(
                    "command",
                    "read_first_batch",
                    file=path,
                    flags=flags,
                    layout=layout,
                    **job_options,
                ),
            }
        )
        report_speed(f"file to first batch, {name}", results["shardstream"], "TRL", results["TRL"])
        for width in (512, 2048) if layout == "causal" else ():
            _report_fill(f"packed rows of {width:,}, {name}", out, width)
    _benchmark_chats(bench, data, model)


def include_startup(peer: Job) -> Job:
    """Return the job `peer` of datasets, with the rate that includes its imports."""
    return lambda: {"rate": peer()["startup_rate"]}


def make_command_job(file: Path, tokenizer: str, pairs: int, out: Path) -> Job:
    """Return a job that runs `shardstream write` in a new process."""
    arguments = ["--input", file, "--tokenizer", tokenizer]
    return make_job("command", "write_in_new_process", arguments=arguments, pairs=pairs, out=out)


def _convert_for_trl(path: Path, directory: Path) -> Path:
    """TRL reads neither Alpaca nor ShareGPT's tools, so it gets them converted, and untimed."""
    corpus = Corpus.records(path)
    corpus.set_chat_preference(lambda: True)
    lines = []
    for row in (row for table in corpus for row in table.to_pylist()):
        chats = {key: json.loads(text) for key, text in row.items() if isinstance(text, str)}
        chats = {
            k: chat if isinstance(chat, dict) else {"messages": chat} for k, chat in chats.items()
        }
        record = {key: chat["messages"] for key, chat in chats.items()}
        if "tool" in path.name:
            record["tools"] = json.dumps(chats["messages"].get("tools"))
        lines.append(json.dumps(record) + "\n")
    file = directory / "trl.jsonl"
    file.write_text("".join(lines))
    return file


def _report_fill(label: str, path: Path, width: int) -> None:
    lengths = RandomAccessDataset(path, layout="causal", max_length=width).lengths
    rows = len(ShardDataset(path, layout="packed", max_length=width, batch_size=1))
    trl_rows = run_job("trl", "count_packed_rows", lengths=lengths.tolist(), width=width)["rows"]
    fill, best_fit = (lengths.sum() / (count * width) for count in (rows, trl_rows))
    report(label, f"{fill:.1%} full, against {best_fit:.1%} by TRL's best fit")


def _benchmark_chats(bench: Bench, data: Path, model: str) -> None:
    """GSM8K's problems and Alpaca's, each once, as chats."""
    pairs = [
        tuple(json.loads(line).values()) for f in data.glob("gsm8k/*.jsonl") for line in f.open()
    ]
    alpaca = json.loads((data / "llamafactory/alpaca_en_demo.json").read_bytes())
    pairs += [(record["instruction"] + record["input"], record["output"]) for record in alpaca]
    turns = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in pairs
    )
    file = bench.directory / "chats.jsonl"
    file.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    job_options = {
        "file": file,
        "tokenizer": model,
        "pairs": len(pairs),
        "out": bench.directory / "out",
    }
    training_template = TEMPLATES / "smollm2_training.jinja"
    peer = make_job("datasets", "write_chats", template=training_template, **job_options)
    jobs = {
        "peer": include_startup(peer),
        "Python": make_job("command", "write_chats_in_new_process", **job_options),
        "command": make_command_job(**job_options),
    }
    results = replace(bench, rounds=min(bench.rounds, 2)).measure_medians(jobs)
    for interface in ("command", "Python"):
        label = f"{len(pairs):,} chats with masks, with start-up, {interface}"
        report_speed(label, results[interface], "`datasets.map`", results["peer"])
    for width in (512, 2048):
        _report_fill(f"packed rows of {width:,}, those chats", job_options["out"], width)
