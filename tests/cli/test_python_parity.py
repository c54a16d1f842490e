"""The `write` command and `Writer` store the same bytes for the same options."""

import json

import pytest

from shardstream import Chat, Corpus, Filters, Tokenization, Writer
from tests.processes import run_command
from tests.support import read_file_bytes

T5 = "google-t5/t5-small"
GPT2 = "openai-community/gpt2"
PAIR = {"src": "de", "tgt": "en"}
PAIR_FLAGS = ["--field=src=de", "--field=tgt=en"]
SENTENCES = [
    ("Guten Morgen", "Good morning"),
    ("Guten Morgen", "Good morning"),
    ("Berlin ist", "berlin ist"),
    ("Ja", "Yes, that is what I have always been telling you"),
    ("Leer", " "),
    ("Das Haus ist klein", "The house is small"),
    ("Der Hund schläft <x>", "The dog sleeps <x>"),
    ("Die Katze", "The cat"),
    ("Ein Test", "A test"),
]

CASES = {
    "defaults": ([*PAIR_FLAGS, f"--tokenizer={T5}"], {"fields": PAIR}, {"tokenizer": T5}),
    "tokenization": (
        [*PAIR_FLAGS, f"--tokenizer={T5}", "--prefix=translate: ", "--add-token=<x>", "--pad-id=7"],
        {"fields": PAIR},
        {"tokenizer": Tokenization(T5, prefix="translate: ", added_tokens=["<x>"]), "pad_id": 7},
    ),
    "filters": (
        [
            *PAIR_FLAGS,
            f"--tokenizer={T5}",
            "--dedup-on=src",
            "--drop-copies",
            "--max-ratio=3",
            "--max-length=30",
            "--where=score < 8",
            "--keep-text=tgt",
            "--shuffle",
            "--seed=3",
        ],
        {"fields": PAIR},
        {
            "tokenizer": T5,
            "filters": Filters(
                duplicates=["src"], copies=True, max_ratio=3, max_length=30, where="score < 8"
            ),
            "keep_text": ["tgt"],
            "shuffle": True,
            "seed": 3,
        },
    ),
    "separator": (
        [*PAIR_FLAGS, f"--tokenizer={GPT2}", r"--separator=\n", "--keep-empty", "--label=score"],
        {"fields": PAIR, "label": "score"},
        {"tokenizer": GPT2, "separator": "\n", "filters": Filters(empty=False)},
    ),
    "preference": (
        ["--field=prompt=de", "--field=chosen=en", "--field=rejected=no", f"--tokenizer={GPT2}"],
        {"fields": {"prompt": "de", "chosen": "en", "rejected": "no"}},
        {"tokenizer": GPT2},
    ),
    "ids": (
        ["--field=src=ids", "--field=tgt=ids", "--ids", "--eos-id=tgt=2", "--keep-line-numbers"],
        {"fields": {"src": "ids", "tgt": "ids"}, "ids": True, "line_numbers": True},
        {"eos_id": {"tgt": 2}},
    ),
    "chat": (
        [
            "--user={de}",
            "--assistant={no}",
            "--learn=all",
            "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct",
        ],
        {"user": "{de}", "assistant": "{no}"},
        {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat": Chat(learn="all")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_command_and_writer_store_the_same_bytes(tmp_path, case):
    flags, corpus_options, writer_options = CASES[case]
    input_file = tmp_path / "corpus.jsonl"
    records = [
        {"de": german, "en": english, "no": "No.", "score": index, "ids": f"{index + 5} 4 2"}
        for index, (german, english) in enumerate(SENTENCES)
    ]
    input_file.write_text("\n".join(map(json.dumps, records)))

    run_command("write", tmp_path / "command", "--input", input_file, "--processes=1", *flags)
    with Writer(tmp_path / "python", **writer_options) as writer:
        writer.write_all(Corpus.records(input_file, **corpus_options))

    assert writer.manifest.samples >= 4
    assert read_file_bytes(tmp_path / "command") == read_file_bytes(tmp_path / "python")
