"""Every code block of the manual runs, page by page, beside files that a user would have."""

import json
import re
import shlex
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
import webdataset
from huggingface_hub import hf_hub_download

import shardstream
from tests.processes import (
    FRAMEWORK_MODULES,
    ROOT,
    get_preloaded_python,
    run_code,
    start_fork_server,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = Path(sys.executable).parent
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
# These install, are this very test run, or need a cluster. Other tests cover what they do.
SKIPPED_COMMANDS = ("make ", "pip install", "--scheduler")


def write_files(directory):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), rng.integers(2, 9))) for _ in range(900)]
    ids = [[rng.integers(0, 800, rng.integers(1, 20)) for _ in range(2)] for _ in range(600)]
    pairs = [[" ".join(words[i] for i in side) for side in pair] for pair in ids]
    turns = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs
    ]
    short_pairs = [(a[:30].strip(), b[:30].strip()) for a, b in pairs[:70]]
    files = {
        "pairs.jsonl": [json.dumps({"translation": {"de": a, "en": b}}) for a, b in pairs],
        "gsm8k.jsonl": [json.dumps({"question": a, "answer": b}) for a, b in pairs],
        "chats.jsonl": [json.dumps({"messages": messages}) for messages in turns],
        "alpaca.jsonl": [json.dumps({"instruction": a, "output": b}) for a, b in short_pairs],
        "preferences.jsonl": [
            json.dumps({"prompt": a, "chosen": b, "rejected": b[::-1]}) for a, b in short_pairs
        ],
        "kto.jsonl": [
            json.dumps({"prompt": a, "completion": b, "label": a < b}) for a, b in short_pairs
        ],
        "triplets.jsonl": [
            json.dumps({"anchor": a, "positive": b, "negative": b[::-1]}) for a, b in short_pairs
        ],
        "mined.jsonl": [
            json.dumps(
                {"query": a, "pos": [b], "neg": [text for text, _ in short_pairs[n - 8 : n]]}
                | {"pos_scores": [9.0], "neg_scores": [0.5] * 8}
            )
            for n, (a, b) in enumerate(short_pairs[8:], 8)
        ],
        "nli.tsv": ["sentence1\tsentence2\tgold_label", *(f"{a}\t{b}\t{a[0]}" for a, b in pairs)],
        "data-bin/dict.txt": [f"{word} 1" for word in dict.fromkeys(words)],
    }
    (directory / "data-bin").mkdir()
    for side, name in enumerate(("de", "en")):
        files[f"train.{name}"] = files[f"train.bpe.{name}"] = [pair[side] for pair in pairs]
        files[f"valid.{name}"] = files[f"train.{name}"][:50]
        files[f"train.{name}.ids"] = [" ".join(map(str, pair[side])) for pair in ids]
        sizes, stem = np.array([len(pair[side]) for pair in ids]), f"data-bin/train.de-en.{name}"
        header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(ids))
        byte_offsets = 2 * (sizes.cumsum() - sizes)
        (directory / f"{stem}.idx").write_bytes(
            header + sizes.astype("i4").tobytes() + byte_offsets.tobytes()
        )
        np.concatenate([pair[side] for pair in ids]).astype("u2").tofile(directory / f"{stem}.bin")
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n")
    with webdataset.ShardWriter(
        str(directory / "shard-%03d.tar"), maxcount=300, verbose=0
    ) as shards:
        for key, (a, b) in enumerate(pairs):
            shards.write({"__key__": str(key), "json": {"de": a, "en": b}})
    shutil.copy(hf_hub_download("google-t5/t5-small", "tokenizer.json"), directory)


def save_tiny_readme_model(directory):
    """Save a tiny model and tokenizer under the name that the README loads."""
    name = "google-t5/t5-small"
    lines = (directory / "valid.de").read_text().splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).train_new_from_iterator(lines, 900)
    tokenizer.save_pretrained(directory / name)
    config = transformers.T5Config.from_pretrained(name, vocab_size=len(tokenizer), d_model=8)
    config.update({"d_ff": 8, "num_heads": 1, "d_kv": 8, "num_layers": 1, "num_decoder_layers": 1})
    transformers.T5ForConditionalGeneration(config).save_pretrained(directory / name)


@pytest.fixture(scope="session")
def preloaded_scripts(tmp_path_factory):
    """A directory for PATH, whose commands run the installed scripts in a preloaded process."""
    directory = tmp_path_factory.mktemp("scripts")
    python = start_fork_server(FRAMEWORK_MODULES)
    for name in ("shardstream", "torchrun"):
        command = shlex.join([str(python), str(SCRIPTS / name)])
        (directory / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / name).chmod(0o755)
    return directory


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search("```(python|console)", p.read_text())],
    ids=lambda p: p.name,
)
def test_a_pages_code_runs(tmp_path, preloaded_scripts, page):
    write_files(tmp_path)
    if page.name == "README.md":
        save_tiny_readme_model(tmp_path)
        for language in ("de", "en"):
            lines = (tmp_path / f"train.{language}").read_text().splitlines(keepends=True)
            (tmp_path / f"train.{language}").write_text("".join(lines[:100]))
    program = ["import subprocess"]
    for language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "console", "mermaid")
        if script := re.match(r"# (train\.py)\n", code):  # the page's commands start it
            (tmp_path / script[1]).write_text(code)
            continue
        commands = [line[2:] for line in code.splitlines() if line.startswith("$ ")]
        commands = [line for line in commands if not any(part in line for part in SKIPPED_COMMANDS)]
        program += [f"subprocess.run({line!r}, shell=True, check=True)" for line in commands]
        program += [code] * (language == "python")
    path = f"{SCRIPTS}:/usr/bin:/bin"
    if page.name != "README.md":  # whose commands start as a user's do
        path = f"{preloaded_scripts}:{path}"
    env = {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}  # torchrun's rendezvous uses loopback
    env["PYTHON_EXEC"] = str(get_preloaded_python(page.read_text()))  # what torchrun starts
    run_code("\n".join(program), cwd=tmp_path, env=env)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    for file, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in (re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles)


def test_the_architecture_page_names_only_modules_and_classes_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    for path in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / "shardstream" / path).exists() or (ROOT / path).exists(), path
    source = "".join(file.read_text() for file in (ROOT / "shardstream").rglob("*.py"))
    for name in re.findall(r"`([A-Z][a-z]\w+)", text):
        assert f"class {name}" in source, name


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(shardstream.__all__) <= set(listed)
    assert all(getattr(shardstream, name).__doc__ for name in shardstream.__all__)
