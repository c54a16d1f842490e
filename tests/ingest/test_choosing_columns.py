"""Columns are chosen only on evidence, and only sides are treated as sides."""

import json
import math
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError, ShardDataset
from shardstream.errors import render_flags
from shardstream.ingest import files
from shardstream.ingest.formats import json_files
from tests.processes import run_command
from tests.support import read_corpus_rows, read_samples, write_corpus

T5_FLAG = "--tokenizer=google-t5/t5-small"


@pytest.mark.parametrize("suffix", ["jsonl", "tsv", "parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        "id *tgt ^src",
        "^Source *Target year",
        "*output ^input",
        "*answer ^question url",
        "id ^de *en",
        "^deu_Latn *eng_Latn",
        "^German *English no",
        "*hypothesis ^premise idx",
    ],
)
def test_known_names_choose_the_sides(tmp_path, read_records, suffix, columns):
    record = {
        name.lstrip("^*"): {"^": "first", "*": "second"}.get(name[0], "7")
        for name in columns.split()
    }
    content = (
        [record] if suffix == "jsonl" else "\t".join(record) + "\n" + "\t".join(record.values())
    )
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "b")
        content = (tmp_path / "b").read_bytes()
    assert read_records(f"a.{suffix}", content) == [("first", "second")]


@pytest.mark.parametrize(
    "columns",
    [
        "a b",
        "id en",
        "de en fr",
        "question answer context",
        "source target input output",
        "text idx body",
    ],
)
def test_ambiguous_columns_raise_and_are_listed(read_records, columns):
    with pytest.raises(InputError, match=f"has the columns {', '.join(columns.split())}.*fields="):
        read_records("a.jsonl", [dict.fromkeys(columns.split(), "x")])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", [{"text": "Good.", "label": 1}], {"src": "Good.", "label": 1}),
        ("a.jsonl", [{"my a": "Ja", "b": "Yes"}], {"src": "Ja", "tgt": "Yes"}),
        (
            "a.tsv",
            "sentence1\tgold_label\tsentence2\nJa\tno\tYes\n",
            {"src": "Ja", "tgt": "Yes", "label": "no"},
        ),
        ("a.csv", "left side,right\nJa,Yes\n", {"src": "Ja", "tgt": "Yes"}),
    ],
)
def test_flags_suggested_by_an_error_work_when_pasted(save_file, tmp_path, name, content, expected):
    arguments = "write", tmp_path / "out", "--input", save_file(name, content), T5_FLAG
    with pytest.raises(InputError) as caught:
        run_command(*arguments)
    message = render_flags(caught.value.message)
    run_command(*arguments, *shlex.split(re.search(r"pass (--field.*?)(\. If|$)", message)[1]))
    assert json.loads(run_command("head", tmp_path / "out", "--json")) == expected


def test_id_is_never_suggested_as_a_side_and_header_is_never_read_as_data(read_records):
    with pytest.raises(InputError, match=r"'src': 'NAME'.*'src': 'NUMBER'"):
        read_records("a.tsv", "id\tleft\tright\n1\ta\tb\n")
    with pytest.raises(InputError, match=r"is the header.*skip_rows=1"):
        read_records("a.csv", "source,target\na,b\n", {"src": 1, "tgt": 2})


def test_alpaca_keeps_its_input_also_where_the_first_record_has_none(read_records):
    records = [
        {"instruction": "Greet.", "output": "Hi"},
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
    ]
    assert read_records("a.jsonl", records) == [("Greet.", "Hi"), ("Add.\n\n1, 2", "3")]
    assert read_records("a.jsonl", records[:1] * 200 + records[1:])[-1] == ("Add.\n\n1, 2", "3")


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {
            "prompt": [{"role": "user", "content": "Hi"}],
            "completion": [{"role": "assistant", "content": "Yo"}],
        },
    ],
)
def test_conversations_need_no_flag(save_file, tmp_path, record):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "b.parquet")
    for name in (
        save_file("a.jsonl", [{"messages": messages}]),
        save_file("b.jsonl", [record]),
        tmp_path / "b.parquet",
    ):
        run_command(
            "write",
            f"{name}.out",
            "--input",
            name,
            "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct",
        )
        assert read_samples(f"{name}.out") == read_samples(tmp_path / "a.jsonl.out")


@pytest.mark.parametrize("as_table", [False, True])
def test_path_selects_one_list_item_or_all_items(as_table):
    records = [{"task": "Add.", "cases": [{"in": "1", "out": "2"}, {"in": "3", "out": "4"}]}]
    data = pa.Table.from_pylist(records) if as_table else records
    assert read_corpus_rows(Corpus.records(data, {"src": "task", "tgt": "cases.2.out"})) == [
        ("Add.", "4")
    ]
    assert read_corpus_rows(Corpus.records(data, {"src": "task", "tgt": "cases.out"})) == [
        ("Add.", "2"),
        ("Add.", "4"),
    ]


@pytest.mark.parametrize("is_large", [False, True])
def test_records_may_be_wrapped_in_one_object(read_records, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(files, "_READ_BYTES", 200)
        monkeypatch.setattr(json_files, "_WRAPPER_MIN_CHARACTERS", 300)
        monkeypatch.setattr(json_files, "MAX_RECORD_BYTES", 1000)
    data = [{"de": f"d{n}", "en": f"e{n}"} for n in range(99)]
    text = json.dumps({"by": [{"name": "x"}], "data": data, "version": 1}, indent=1)
    assert read_records("a.json", text, {"src": "data.de", "tgt": "data.en"}) == [
        tuple(d.values()) for d in data
    ]


def test_a_number_that_is_text_stays_as_it_was_written(read_records):
    assert read_records("a.jsonl", '{"de": 1.10, "en": 1e3}\n{"de": "a", "en": 5}') == [
        ("1.10", "1e3"),
        ("a", "5"),
    ]


def test_a_column_beside_the_sides_is_neither_tokenized_nor_filtered(save_file, tmp_path):
    text = "de\ten\tdoc\tn\tscore\tzip\tfr\n"
    text += "Ja\tYes\ta very long id of a document\t7\t0.5\t007\t12\nNein\tNo\t\t8\t\t1\t13\n"
    flags = [f"--field={name}={name}" for name in ("doc", "n", "score", "zip", "fr")]
    flags += [
        "--field=src=de",
        "--field=tgt=en",
        T5_FLAG,
        "--tokenizer=fr=google-t5/t5-small",
        "--max-ratio=3",
    ]
    run_command("write", tmp_path / "out", "--input", save_file("a.tsv", text), *flags)
    first, second = read_samples(tmp_path / "out")
    assert (
        repr([first[name] for name in ("doc", "n", "score", "zip")])
        == "['a very long id of a document', 7, 0.5, '007']"
    )
    assert (second["doc"], math.isnan(second["score"]), type(second["fr"])) == ("", True, list)


def test_late_float_among_integers_raises_despite_skip_bad(read_records, monkeypatch):
    monkeypatch.setattr(files, "_READ_BYTES", 500)
    text = "de\tn\n" + "a\t1\n" * 500 + "a\t0.5\n"
    fields = {"src": "de", "n": "n"}
    with pytest.raises(InputError, match=r"line 502: .*types=\{'n': 'float'\}"):
        read_records("a.tsv", text, fields, skip_bad=True)
    assert read_records("a.tsv", text, fields, types={"n": "float"})[-1] == ("a", 0.5)


def test_further_parallel_files_are_fields_and_labels(save_file, tmp_path):
    source_file = save_file("a", "1 2\n3\n")
    weight_file = save_file("w", "0.5\n2\n")
    label_file = save_file("y", "yes\nno\n")
    run_command(
        "write",
        tmp_path / "out",
        "--src",
        source_file,
        "--ids",
        f"--field=weight={weight_file}",
        "--label",
        label_file,
    )
    expected = [{"src": [1, 2], "weight": 0.5, "label": 1}, {"src": [3], "weight": 2.0, "label": 0}]
    assert read_samples(tmp_path / "out") == expected
    with pytest.raises(InputError, match=r"has 2 lines but .*w has 1"):
        read_corpus_rows(Corpus.parallel(source_file, fields={"weight": save_file("w", "1\n")}))


@pytest.mark.parametrize(
    ("cells", "options", "labels", "unlabelled"),
    [
        (["b", "-", "a"], {}, [1, 0], 1),
        (["0", "-1", "1", "2"], {}, [0, 1, 2], 1),
        (["1", "-1"], {}, [1, -1], 0),
        (["0", "-1", "-2"], {}, [0, -1, -2], 0),
        (["0", "-1", "0.5"], {}, [0, -1, 0.5], 0),
        (["0", "-1", "1"], {"labels": ["-1", "0", "1"]}, [1, 0, 2], 0),
        (["0", "-1", "1"] * 9, {"labels": ["0", "1"]}, [0, 1] * 9, 9),
    ],
)
def test_unlabelled_rows_are_dropped_and_counted(
    save_file, tmp_path, cells, options, labels, unlabelled
):
    file = save_file("a.tsv", "".join(f"5\t{cell}\n" for cell in cells))
    output_directory = write_corpus(
        tmp_path / "out", Corpus.records(file, {"src": 1}, label=2, ids=True, **options)
    )
    assert [sample["label"] for sample in read_samples(output_directory)] == labels
    assert (
        json.loads(run_command("info", output_directory, "--json"))["filtered"].get("unlabelled", 0)
        == unlabelled
    )


def test_minus_one_with_0_and_1_is_ambiguous(read_records):
    with pytest.raises(
        InputError, match=r"1 of 27 labels are -1.*labels=\['-1', .*labels=\['0', '1'\]"
    ):
        read_records("a.jsonl", [{"text": "a", "y": y} for y in (-1, *(0, 1) * 13)], label="y")


@pytest.mark.parametrize("source_type", ["parquet", "directory", "object"])
def test_the_class_names_of_hugging_faces_datasets_are_kept(tmp_path, source_type):
    import datasets

    data = datasets.Dataset.from_dict({"text": [[5], [6], [7]], "label": [2, -1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["yes", "maybe", "no"]))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    source = {"parquet": tmp_path / "a.parquet", "directory": tmp_path / "saved", "object": data}[
        source_type
    ]
    output_directory = write_corpus(tmp_path / "out", Corpus.records(source, label="label"))
    assert read_samples(output_directory) == [{"src": [5], "label": 2}, {"src": [7], "label": 0}]
    assert ShardDataset(output_directory).labels == ("yes", "maybe", "no")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [5, 1], "attention_mask": [1, 1]}, {"src": [5, 1]}),
        (
            {"input_ids": [0, 5, 1], "attention_mask": [0, 1, 1], "labels": [7, 1, 0, 0]},
            {"src": [5, 1], "tgt": [7, 1]},
        ),
        ({"input_ids": [5, 1], "labels": [7, 1, -100]}, {"src": [5, 1], "tgt": [7, 1]}),
        (
            {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
            {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]},
        ),
        (
            {"input_ids": [5, 2, 2], "attention_mask": [1, 1, 0], "labels": [5, 2, 2]},
            {"input_ids": [5, 2], "loss_mask": [1, 1]},
        ),
    ],
)
def test_tokenized_records_lose_their_padding_and_keep_their_mask(
    save_file, tmp_path, record, expected
):
    run_command("write", tmp_path / "out", "--input", save_file("a.jsonl", [record]), "--pad-id=0")
    assert read_samples(tmp_path / "out") == [expected]


def test_padding_without_mask_raises_unless_the_option_is_set(save_file):
    file = save_file("a", "5 6 1 0 0\n5 0 7 8 1\n")
    with pytest.raises(InputError, match="padding=0 to remove it, or padding='keep'"):
        read_corpus_rows(Corpus.parallel(file, ids=True))
    assert read_corpus_rows(Corpus.parallel(file, ids=True, padding=0)) == [
        ([5, 6, 1],),
        ([5, 0, 7, 8, 1],),
    ]
    assert read_corpus_rows(Corpus.parallel(file, ids=True, padding="keep"))[0] == (
        [5, 6, 1, 0, 0],
    )


@pytest.mark.parametrize(
    ("cell", "message"), [("0,5", "decimal comma"), ("#DIV/0!", "skip_bad=True")]
)
def test_one_invalid_cell_does_not_turn_scores_into_strings(read_records, cell, message):
    with pytest.raises(InputError, match=f"line 3: n is .*{message}"):
        read_records("a.tsv", f"de\tn\na\t0.5\nb\t{cell}\nc\t1.5\n", {"src": "de", "n": "n"})


@pytest.mark.parametrize(
    "columns", ["english somali french", "src lang", "tgt comment", "text target"]
)
def test_no_side_is_guessed_beside_a_known_name(read_records, columns):
    with pytest.raises(InputError, match=r"Choose with fields=\{'src': COLUMN\}"):
        read_records("a.jsonl", [dict.fromkeys(columns.split(), "x")])
    assert read_records("a.csv", "de,domain,en,url\na,b,c,d\n") == [("a", "c")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "input,target\nGood,1\n"), ("a.jsonl", [{"input": "Good", "target": 1}])],
)
def test_numeric_target_raises_unless_named_explicitly(read_records, name, content):
    with pytest.raises(InputError, match=r"fields=\{'src': 'input'\}, label='target'"):
        read_records(name, content)
    assert read_records(name, content, {"src": "input", "tgt": "target"}) == [("Good", "1")]


def test_full_width_row_above_header_is_not_a_title(read_records):
    with pytest.raises(InputError, match=r"no column 'en'.*skip_rows"):
        read_records("a.csv", "Thanks,Merci\nen,fr\nYes,Oui\n", {"src": "en", "tgt": "fr"})
    numbers = {"src": 1, "tgt": 2}
    assert read_records("a.tsv", "English\tEnglish\n", numbers) == [("English", "English")]


def test_token_types_lose_their_padding_with_the_ids(read_records):
    record = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "token_type_ids": [0, 0, 1]}
    fields = {"src": "input_ids", "types": "token_type_ids"}
    assert read_records("a.jsonl", [record], fields) == [([5, 6], [0, 1])]


def test_directory_with_several_splits_raises(save_file, tmp_path):
    for name in ("train.jsonl", "eval.jsonl"):
        save_file(name, [{"src": "a", "tgt": "b"}])
    with pytest.raises(InputError, match="splits eval and train"):
        Corpus.records(tmp_path)


def test_text_that_resembles_markup_is_preserved(save_file):
    assert read_corpus_rows(Corpus.parallel(save_file("a.en", "<url> is nice\n"))) == [
        ("<url> is nice",)
    ]
    segments = save_file("a.sgm", '<doc docid="a"><seg id="1">&notit; &amp; &#65;</seg></doc>')
    assert read_corpus_rows(Corpus.parallel(segments)) == [("&notit; & A",)]


def test_ignore_index_inside_a_side_raises_a_column_error(read_records):
    with pytest.raises(InputError, match=r"-100 is not an id.*omit the column\.$"):
        read_records("a.jsonl", [{"input_ids": [5, 6, 7], "labels": [-100, 1, 2]}])
