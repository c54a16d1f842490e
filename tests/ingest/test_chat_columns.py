"""The columns of a conversation are recognized in every format, with no option."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError
from shardstream.ingest.chat import Conversation
from tests.ingest.test_normal_form import COLUMNS, DEFINITION, PLAIN, TOOL, assistant

FORMATS = ["jsonl", "parquet", "csv"]


def save_records(directory, records, suffix):
    path = directory / f"data.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
    elif suffix == "jsonl":
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    else:
        # The csv module writes lists as Python literals, as pandas does.
        with path.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, list(records[-1]))
            writer.writeheader()
            writer.writerows(records)
    return path


def read_rows(corpus):
    rows = [row for table in corpus for row in table.to_pylist()]
    for row in rows:
        for field in row.keys() & {"messages", "chosen", "rejected"}:
            row[field] = Conversation.parse(row[field])
    return rows


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "name", ["response", "output", "repeated answer", "template variables", "kto_tag"]
)
def test_files_have_the_normal_form_of_samples(tmp_path, name, suffix):
    record, expected = COLUMNS[name]
    [row] = read_rows(Corpus.records(save_records(tmp_path, [record], suffix)))
    assert row.pop("messages") == expected
    assert row == ({"label": 0} if name == "kto_tag" else {})


@pytest.mark.parametrize("suffix", FORMATS)
def test_turn_pairs_are_one_conversation(tmp_path, suffix):
    pairs = [{"human": "Sky?", "assistant": "Blue."}, {"human": "Grass?", "assistant": "Green."}]
    path = save_records(tmp_path, [{"id": 1, "conversation": pairs}], suffix)
    assert read_rows(Corpus.records(path)) == [{"messages": Conversation(PLAIN)}]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_serialized_messages_are_not_text(tmp_path, serialize, suffix):
    prompt = serialize(PLAIN[:1])
    answer = serialize(PLAIN[1:2])
    path = save_records(tmp_path, [{"prompt": prompt, "completion": answer}], suffix)
    assert read_rows(Corpus.records(path)) == [{"messages": Conversation(PLAIN[:2])}]
    record = {"prompt": prompt, "chosen": answer, "rejected": serialize([assistant("Red.")])}
    [row] = read_rows(Corpus.records(save_records(tmp_path, [record], suffix)))
    assert row["chosen"] == Conversation(PLAIN[:2], prompt=1)
    assert row["rejected"].messages == [PLAIN[0], assistant("Red.")]


@pytest.mark.parametrize("suffix", FORMATS)
def test_context_columns_may_start_after_the_first_records(tmp_path, suffix):
    settings = {"functions": [DEFINITION], "chat_template_kwargs": {"enable_thinking": False}}
    if suffix == "parquet":  # which cannot store an empty object
        settings["functions"] = json.dumps([DEFINITION])
    records = [{"messages": PLAIN}] * 120 + [{"messages": PLAIN, **settings}]
    rows = read_rows(Corpus.records(save_records(tmp_path, records, suffix)))
    assert rows[0]["messages"] == Conversation(PLAIN)
    assert rows[-1]["messages"] == Conversation(PLAIN, [TOOL], 0, {"enable_thinking": False})


def test_alpaca_records_keep_their_reasoning_and_kto_tag():
    record = {"instruction": "Sky?", "reasoning": "Up.", "output": "Blue.", "kto_tag": True}
    corpus = Corpus.records([record])
    corpus.set_chat_preference(lambda: True)
    expected = Conversation([PLAIN[0], assistant("Blue.", reasoning_content="Up.")])
    assert read_rows(corpus) == [{"messages": expected, "label": 1}]


def test_a_class_label_does_not_shorten_the_mask():
    records = [{"messages": PLAIN, "topic": topic} for topic in range(3)]
    rows = read_rows(Corpus.records(records, label="topic"))
    assert [row["messages"] for row in rows] == [Conversation(PLAIN)] * 3


def test_the_json_feature_of_datasets_is_decoded(tmp_path):
    messages = pa.ListArray.from_arrays([0, 4], pa.array(map(json.dumps, PLAIN), pa.json_()))
    properties = pa.array([json.dumps(DEFINITION["parameters"]["properties"])], pa.json_())
    parameters = pa.StructArray.from_arrays([["object"], properties], ["type", "properties"])
    tool = pa.StructArray.from_arrays([["look"], parameters], ["name", "parameters"])
    table = pa.table({"messages": messages, "tools": pa.ListArray.from_arrays([0, 1], tool)})
    pq.write_table(table, tmp_path / "data.parquet")
    for source in (table, tmp_path / "data.parquet"):
        assert read_rows(Corpus.records(source)) == [{"messages": Conversation(PLAIN, [TOOL])}]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_message_key_raises_with_its_location_unless_it_is_ignored(tmp_path, suffix):
    turns = [{**PLAIN[0], "id": "a"}, assistant("Blue.", reward=0.5)]
    path = save_records(tmp_path, [{"conversations": PLAIN}, {"conversations": turns}], suffix)
    with pytest.raises(InputError, match=r"data\.\w+, \w+ [23]: the key 'conversations\.reward'"):
        read_rows(Corpus.records(path))
    corpus = Corpus.records(path, ignore=["reward"])
    assert read_rows(corpus)[1] == {"messages": Conversation(PLAIN[:2])}
    assert set(corpus.read_stats.ignored_keys) == {"conversations.id", "conversations.reward"}


def test_ignore_discards_optional_keys_of_messages():
    messages = [PLAIN[0], assistant("Blue.", reasoning_content="Up.", loss_weight=0.5)]
    corpus = Corpus.records([{"messages": messages}], ignore=["reasoning_content", "loss_weight"])
    assert read_rows(corpus) == [{"messages": Conversation(PLAIN[:2])}]


@pytest.mark.parametrize("text", ['{"role": "pilot", "text": "a"}', '{"user": "a", "bot": false}'])
def test_json_that_is_no_message_stays_text(text):
    record = {"prompt": text, "chosen": text, "rejected": "No."}
    assert read_rows(Corpus.records([{"prompt": text, "completion": "No."}])) == [
        {"src": text, "tgt": "No."}
    ]
    assert [table.to_pylist() for table in Corpus.records([record])] == [[record]]


def test_missing_values_of_pandas_are_not_text():
    record = {"messages": PLAIN, "reasoning": float("nan"), "tools": float("nan")}
    assert read_rows(Corpus.records([record])) == [{"messages": Conversation(PLAIN)}]


def test_columns_that_repeat_the_messages_need_no_option():
    record = {"prompt": "Sky?", "prompt_id": "a1", "messages": PLAIN, "response": "Green."}
    assert read_rows(Corpus.records([record])) == [{"messages": Conversation(PLAIN)}]
