"""An unknown key, at any depth of any record of any style, is used, is listed, or raises."""

import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError
from shardstream.ingest import files
from tests.support import read_corpus_rows

QUESTION = {"role": "user", "content": "Is it raining?"}
ANSWER = {"role": "assistant", "content": "No."}
CALL = {"name": "get_rain", "arguments": {"city": "Oslo"}}
TOOL = {"name": "get_rain", "parameters": {"type": "object"}}
STYLES = {
    "pair": {"question": "Is it raining?", "answer": "No."},
    "text": {"text": "It is dry."},
    "translation": {"translation": {"de": "Regen", "en": "rain"}},
    "wrapped": {"data": [{"source": "Regen", "target": "rain"}]},
    "triplet": {"anchor": "rain", "positive": "drizzle", "negative": "sun"},
    "encoded": {"input_ids": [5, 6], "labels": [-100, 6]},
    "continuation": {"prompt": "It is", "completion": " dry.", "label": True},
    "alpaca": {"instruction": "Translate.", "input": "Regen", "output": "rain"},
    "openai": {"messages": [QUESTION, ANSWER]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "No."}]
    },
    "turn_pairs": {"conversation": [{"human": "Rain?", "assistant": "No."}]},
    "content_parts": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "No."}]},
        ]
    },
    "tools": {
        "messages": [
            QUESTION,
            {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
            {"role": "tool", "content": "0 mm"},
            ANSWER,
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "function_call": {
        "messages": [QUESTION, {"role": "assistant", "function_call": CALL}],
        "functions": [TOOL],
    },
    "prompt_completion": {"prompt": [QUESTION], "completion": [ANSWER]},
    "preference": {
        "prompt": [QUESTION],
        "chosen": [ANSWER],
        "rejected": {"role": "assistant", "content": "Yes."},
    },
}
KEYS = ("zq", "zq_id", "zq_score", "zq_response")
VALUES = (3, 0.25, False, "short", "Clouds gather over the fjord long before any rain falls.", [1])
RECORD_COUNT = 120


def list_objects(value):
    """Return every dict in `value`, at any depth."""
    if isinstance(value, dict):
        return [value, *list_objects(list(value.values()))]
    if isinstance(value, list):
        return [item for child in value for item in list_objects(child)]
    return []


def save_records(records, format_name, directory):
    file = directory / f"records.{format_name}"
    if format_name == "python":
        return records
    if format_name == "jsonl":
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), file)
    return file


def get_outcome(source, key):
    corpus = Corpus.records(source)
    corpus.set_chat_preference(lambda: True)
    try:
        rows = read_corpus_rows(corpus)
    except InputError as error:
        return "raised" if key in str(error) else f"unrelated error: {error}"
    assert len(rows) == RECORD_COUNT
    if any(name.endswith(key) for name in corpus.get_provenance().get("ignored", ())):
        return "listed"
    return "used" if key in repr(rows) else "lost"


@pytest.mark.parametrize("style", STYLES)
def test_unknown_key_is_used_or_listed_or_raises(style, tmp_path, monkeypatch):
    # Short reads make JSON Lines take the Arrow path after its first records.
    monkeypatch.setattr(files, "_READ_BYTES", 2000)
    rng = random.Random(style)
    outcomes = Counter()
    for format_name in ("jsonl", "parquet", "python") * 8:
        # The round trip makes all objects distinct.
        records = json.loads(json.dumps([STYLES[style]] * RECORD_COUNT))
        row = rng.choice([0, rng.randrange(RECORD_COUNT), RECORD_COUNT - 1])
        key = rng.choice(KEYS)
        rng.choice(list_objects(records[row]))[key] = rng.choice(VALUES)
        outcome = get_outcome(save_records(records, format_name, tmp_path), key)
        assert outcome in ("used", "listed", "raised"), (format_name, row, records[row])
        if key in ("zq_score", "zq_response"):
            assert outcome != "listed", (format_name, row, records[row])
        outcomes[outcome] += 1
    assert outcomes["listed"]
    assert outcomes["raised"]
