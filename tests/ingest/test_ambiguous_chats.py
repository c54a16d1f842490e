"""Text that may be a chat, a label that may be a class, and the `ignore` option of a stream."""

import json

import pytest

from shardstream import Corpus, InputError, ShardDataset, Stream, Writer
from shardstream.ingest.chat import Conversation
from tests.ingest.test_chat_columns import FORMATS, read_rows, save_records
from tests.ingest.test_normal_form import PLAIN, normalize


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("columns", [("question", "answer"), ("prompt", "completion")])
def test_later_serialized_messages_raise_with_remedies_that_work(tmp_path, columns, suffix):
    prompt, completion = columns
    records = [{prompt: "Sky?", completion: "Blue."}] * 150
    records.append({prompt: json.dumps(PLAIN[:3]), completion: "Green."})
    path = save_records(tmp_path, records, suffix)
    chat = {"prompt": prompt, "completion": completion}
    with pytest.raises(InputError, match=f"15[12]: {prompt} holds messages") as error:
        read_rows(Corpus.records(path))
    assert f"chat={chat!r}" in str(error.value)
    rows = read_rows(Corpus.records(path, chat=chat))
    assert rows[-1] == {"messages": Conversation(PLAIN, prompt=3)}
    rows = read_rows(Corpus.records(path, {"src": prompt, "tgt": completion}))
    assert rows[-1]["src"] == json.dumps(PLAIN[:3])


def test_json_with_a_role_and_no_content_is_text():
    answer = json.dumps([{"name": "Ada", "role": "engineer"}])
    rows = read_rows(Corpus.records([{"question": "Who?", "answer": answer}]))
    assert rows == [{"src": "Who?", "tgt": answer}]


@pytest.mark.parametrize("label", [2, -1])
def test_a_class_under_the_name_label_never_shortens_the_mask(label):
    assert normalize({"messages": PLAIN[:2], "label": label}) == Conversation(PLAIN[:2])
    assert normalize({"messages": PLAIN, "topic": label}) == Conversation(PLAIN)
    with pytest.raises(InputError, match=f"label is {label}, so it is not KTO's"):
        normalize({"messages": PLAIN, "label": label})


def test_writer_raises_for_a_class_beside_several_answers(tmp_path):
    writer = Writer(tmp_path, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", chat=True)
    with pytest.raises(InputError, match="Sample 0: label is 4"), writer:
        writer.write({"messages": PLAIN, "label": 4})


def test_stream_reports_only_an_ignore_that_matches_in_no_file(tmp_path, caplog):
    record = {"src": [5], "tgt": [6]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (tmp_path / "b.jsonl").write_text(json.dumps(record | {"score": 0.5}))
    corpus = Corpus.records(tmp_path, ignore=["score", "weihgt"])
    assert len(list(Stream.from_corpus(corpus))) == 2
    assert caplog.messages == ["ignore names ['weihgt'], but no record has such a key."]


@pytest.mark.parametrize(("name", "value"), [("label", False), ("response", "Seven, I think.")])
def test_selecting_the_chat_column_drops_no_label_or_response(name, value):
    messages = [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": "Nine."}]
    records = [{"messages": messages, name: value, "review": True}]
    with pytest.raises(InputError, match=f"the key '{name}' is not used"):
        list(Corpus.records(records, chat="messages"))
    [table] = Corpus.records(records, chat="messages", ignore=[name])
    assert table.column_names == ["messages"]


def test_a_selected_label_keeps_the_undesirable_answer_out_of_training(tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": text}]}
        | {"label": text == "Seven."}
        for text in ("Seven.", "Nine.")
    ]
    with Writer(tmp_path, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", chat=True) as writer:
        writer.write_all(Corpus.records(records, chat="messages", label="label"))
    [batch] = ShardDataset(tmp_path, layout="causal", batch_size=2)
    assert batch.indices.tolist() == [0]
