"""Columns with unknown names are judged by all of their values, and ordinary files need no flag."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError, Stream, Writer
from shardstream.ingest import files, line_ranges, splits
from tests.processes import run_command
from tests.support import read_corpus_rows, read_samples
from tests.write.test_chat_rendering import load_tokenizer

QUESTION = {"role": "user", "content": "Is it not late?"}
ANSWER = {"role": "assistant", "content": "It is noon."}
PAIR = {"question": QUESTION["content"], "answer": ANSWER["content"]}
SHAREGPT = [
    {"from": "human", "value": QUESTION["content"], "weight": None},
    {"from": "gpt", "value": ANSWER["content"], "weight": None},
]


@pytest.fixture(autouse=True)
def use_short_runs(monkeypatch):
    monkeypatch.setattr(files, "_READ_BYTES", 500)
    monkeypatch.setattr(splits, "MIN_SPLIT_BYTES", 2000)
    monkeypatch.setattr(line_ranges, "CHUNK_BYTES", 500)


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def save_column(request, tmp_path, save_file):
    """Return a function that stores `PAIR` with each of `values` in the column `zq`."""

    def save_column(values):
        records = [PAIR | {"zq": value} for value in values]
        file = tmp_path / f"a.{request.param}"
        if request.param == "jsonl":
            return save_file(file.name, records)
        table = pa.Table.from_pylist(records)
        if request.param == "csv":
            pyarrow.csv.write_csv(table, file)
        else:
            pq.write_table(table.set_column(2, "zq", table["zq"].dictionary_encode()), file)
        return file

    return save_column


@pytest.fixture
def tokenizer_directory(tmp_path):
    load_tokenizer().save_pretrained(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


def read_corpus(source, **options):
    """Return the rows and the ignored keys, as a tokenizer with a chat template gives them."""
    corpus = Corpus.records(source, **options)
    corpus.set_chat_preference(lambda: True)
    return read_corpus_rows(corpus), corpus.get_provenance().get("ignored", [])


@pytest.mark.parametrize(
    "values",
    [[0], [1, -1], ["Yes", "no"], ["wrong"], ["partial", "good"], ["non-toxic", "toxic"]],
    ids=str,
)
def test_flag_in_any_spelling_raises_at_its_first_record(save_column, values):
    file = save_column([None] * 40 + values * 20)
    number = 42 if file.suffix == ".csv" else 41
    with pytest.raises(InputError, match=rf"\w+ {number}: the key 'zq'.*ignore=\['zq'\]"):
        read_corpus(file)
    assert read_corpus(file, ignore="zq")[1] == ["zq"]


@pytest.mark.parametrize("values", [[0, 1, 7], ["no", "sv"], ["north", "south"]], ids=str)
def test_count_or_attribute_is_listed_even_if_it_starts_like_a_flag(save_column, values):
    rows, ignored_keys = read_corpus(save_column(values[:1] * 60 + values))
    assert len(rows) == 60 + len(values)
    assert ignored_keys == ["zq"]


def test_flag_of_a_message_raises_with_its_line(save_file):
    records = [{"messages": [QUESTION, ANSWER]}, {"messages": [QUESTION, ANSWER | {"learn": 0}]}]
    with pytest.raises(InputError, match=r"line 2: the key 'messages\.learn'"):
        read_corpus(save_file("a.jsonl", records))


def test_flag_raises_in_a_stream(save_file):
    file = save_file("a.jsonl", [{"src": [5], "tgt": [6], "is_good": 0}])
    with pytest.raises(InputError, match="'is_good'"):
        list(Stream.from_corpus(Corpus.records(file)))


@pytest.mark.parametrize("names", [["A", "B", "C"], ["opa", "opb"], ["ending0", "ending1"]])
def test_choices_raise(names):
    record = PAIR | dict(zip(names, ("Oslo", "Rome", "Lima"), strict=False))
    with pytest.raises(InputError, match=re.escape(f"ignore={names}")):
        read_corpus([record])


@pytest.mark.parametrize(
    "record",
    [
        PAIR | {"wrong_answer": "no"},
        PAIR | {"hint": "noon"},
        {"problem": "Add 2 and 40.", "solution": "It is 42.", "answer": "2"},
        {"messages": [QUESTION, ANSWER, QUESTION, ANSWER], "response": "late"},
        {"messages": [QUESTION, ANSWER], "response": QUESTION["content"]},
    ],
)
def test_text_that_occurs_in_used_text_by_chance_raises(record):
    *used_keys, name = record
    used_record = {key: record[key] for key in used_keys}
    with pytest.raises(InputError, match=f"record 111: the key '{name}'"):
        read_corpus([used_record] * 110 + [record])


@pytest.mark.parametrize(
    "record",
    [
        {"id": "12", "url": "https://x.org/Noon", "title": "Noon", "text": "It is noon."},
        {"text": "It is noon.", "dump": "CC-MAIN-2013-20", "language_score": 0.93, "id": "<u:1>"},
        {"text": "It is noon.", "meta": {"pile_set_name": "Pile-CC", "shelf": "top"}},
    ],
)
def test_document_with_metadata_needs_no_option(save_file, record):
    rows, ignored_keys = read_corpus(save_file("a.jsonl", [record]))
    assert rows == [("It is noon.",)]
    assert ignored_keys == sorted(record.keys() - {"text"})


def test_text_beside_a_possible_target_raises():
    with pytest.raises(InputError, match="has the columns text, gloss"):
        read_corpus([{"text": "Mittag", "gloss": "noon"}])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER], "parallel_tool_calls": False},
        {"conversations": SHAREGPT, "skip_prompt_formatting": False, "custom_instruction": True},
        {
            "id": "t0.1",
            "system_prompt": "",
            "question": PAIR["question"],
            "response": "It is noon.",
        },
        {
            "instruction": PAIR["question"],
            "context": "",
            "response": "It is noon.",
            "category": "qa",
        },
    ],
)
def test_chat_with_settings_or_empty_context_needs_no_option(save_file, record):
    [(chat,)], _ = read_corpus(save_file("a.jsonl", [record]))
    assert json.loads(chat) == [QUESTION, ANSWER]


def test_context_and_system_prompt_reach_the_conversation():
    [(chat,)], _ = read_corpus([{"instruction": "When?", "context": "At 12.", "response": "Noon."}])
    assert json.loads(chat)[0]["content"] == "When?\n\nAt 12."
    [(chat,)], _ = read_corpus([PAIR | {"system_prompt": "Be brief."}])
    assert json.loads(chat) == [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER]


@pytest.mark.parametrize("name", ["is_toxic_prompt", "bad_instruction", "truncated_response"])
def test_boolean_that_judges_a_sample_raises(name):
    with pytest.raises(InputError, match=name):
        read_corpus([PAIR | {name: True}])


def test_error_has_the_flags_for_all_keys_of_the_record(save_file, tmp_path, tokenizer_directory):
    record = {
        "prompt": QUESTION["content"],
        "chosen": [QUESTION, ANSWER],
        "rejected": [QUESTION, ANSWER | {"content": "Yes."}],
        "messages": [QUESTION, ANSWER],
        "score_chosen": 8.0,
        "score_rejected": 3.5,
    }
    file = save_file("a.jsonl", [record])
    arguments = "write", tmp_path / "out", "--input", file, "--tokenizer", tokenizer_directory
    with pytest.raises(InputError) as caught:
        run_command(*arguments)
    flags = re.search(r"pass (--ignore .*)\.$", str(caught.value))[1]
    assert flags == "--ignore score_chosen --ignore score_rejected"
    run_command(*arguments, *shlex.split(flags))
    assert len(read_samples(tmp_path / "out")) == 1


def write_splits(directory, corpus, **options):
    with ThreadPoolExecutor(2) as pool, Writer(directory, executor=pool, **options) as writer:
        writer.write_all(corpus)
    return writer.manifest


def test_profiles_of_splits_are_merged(save_file, tmp_path):
    records = [{"src": [5], "tgt": [6], "zq": index % 2} for index in range(400)]
    with pytest.raises(InputError, match="line 1: the key 'zq'"):
        write_splits(tmp_path / "flags", Corpus.records(save_file("a.jsonl", records)))
    records[200]["zq"] = 9
    manifest = write_splits(tmp_path / "counts", Corpus.records(save_file("a.jsonl", records)))
    assert len(manifest.shards) > 1


def test_dotted_id_raises_in_any_row(save_file, tmp_path):
    ids = ["2.25"] * 400 + ["1.1"] + ["2.25"] * 400 + ["1.10"]
    file = save_file("a.tsv", "de\tnr\n" + "".join(f"5 6 7\t{text}\n" for text in ids))
    corpus = Corpus.records(file, {"src": "de", "section": "nr"}, ids=True)
    with pytest.raises(InputError, match=r"line 803: section holds '1\.10'"):
        read_corpus_rows(corpus)
    with pytest.raises(InputError, match=r"line 803: section holds '1\.10'"):
        write_splits(tmp_path / "out", corpus)


def test_anthropic_record_equals_its_openai_form():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    use = {"type": "tool_use", "id": "t1", "name": "get_time", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "is_error": False}
    result["content"] = [{"type": "text", "text": "12:00"}]
    anthropic_record = {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "get_time", "input_schema": schema}],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
            {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
            ANSWER,
        ],
    }
    function = {"name": "get_time", "arguments": '{"city": "Oslo"}'}
    openai_record = {
        "tools": [{"type": "function", "function": {"name": "get_time", "parameters": schema}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"type": "function", "id": "t1", "function": function}],
            },
            {"role": "tool", "content": "12:00", "tool_call_id": "t1"},
            {"role": "user", "content": "So?"},
            ANSWER,
        ],
    }
    rows, ignored_keys = read_corpus([anthropic_record])
    assert rows == read_corpus([openai_record])[0]
    assert ignored_keys == ["messages.content.is_error"]


def test_inferred_chats_are_written_as_splits(save_file, tmp_path):
    file = save_file("a.jsonl", [{"messages": [QUESTION, ANSWER]}] * 50)
    manifest = write_splits(
        tmp_path / "out", Corpus.records(file), tokenizer=load_tokenizer(), chat=True
    )
    assert manifest.samples == 50
    assert len(manifest.shards) > 1


def test_writer_lists_the_keys_of_messages_and_raises_for_a_flag(tmp_path):
    with Writer(tmp_path / "a", tokenizer=load_tokenizer(), chat=True) as writer:
        writer.write({"messages": [QUESTION | {"id": "m1"}, ANSWER]})
    assert re.search(r"^ignored +messages\.id$", run_command("info", tmp_path / "a"), re.MULTILINE)
    writer = Writer(tmp_path / "b", tokenizer=load_tokenizer(), chat=True)
    writer.write({"messages": [QUESTION, ANSWER | {"learn": 0}]})
    with pytest.raises(InputError, match=r"Sample 0: the key 'messages\.learn'.*Remove it"):
        writer.close()


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"instruction": "When?", "reasoning": "Look.", "output": "Noon."}, "reasoning"),
        ({"messages": [QUESTION, ANSWER | {"thinking": "Look."}]}, "messages.thinking"),
    ],
)
def test_error_for_omitted_reasoning_names_its_key(
    save_file, tmp_path, tokenizer_directory, record, name
):
    file = save_file("a.jsonl", [record])
    arguments = "write", tmp_path / "out", "--input", file, "--tokenizer", tokenizer_directory
    with pytest.raises(InputError, match=rf"line 1: .* pass --ignore {name}\.$"):
        run_command(*arguments)
    run_command(*arguments, "--ignore", name)
    assert len(read_samples(tmp_path / "out")) == 1
