"""Tables that could be read in two ways: they give the right samples, or a specific error."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Corpus, InputError
from shardstream.ingest import files
from tests.support import read_corpus_rows

NUMBERS = {"src": 1, "tgt": 2}


@pytest.mark.parametrize(("delimiter", "punctuation"), [",;", ";,"])
@pytest.mark.parametrize("bad_row", ["c{p} d{d}e{d}f", "c{p} d"])
def test_ragged_row_does_not_select_another_delimiter(
    read_records, delimiter, punctuation, bad_row
):
    rows = ["a{p} b{d}x", "g{p} h{d}y", bad_row, "i{p} j{d}z"]
    text = "\n".join(rows).format(d=delimiter, p=punctuation)
    with pytest.raises(InputError, match=r"two delimiters.*delimiter="):
        read_records("a.csv", text, NUMBERS)
    with pytest.raises(InputError, match="line 3: the row has"):
        read_records("a.csv", text, NUMBERS, delimiter=delimiter)


@pytest.mark.parametrize("missing_count", [1, 8])
def test_missing_score_is_a_bad_record(save_file, monkeypatch, missing_count):
    monkeypatch.setattr(files, "_READ_BYTES", 32)
    scores = ["N/A"] * missing_count + ["0.5"] * 9 + ["nan"]
    file = save_file("a.tsv", "text\tscore\n" + "".join(f"word\t{score}\n" for score in scores))
    with pytest.raises(InputError, match=r"line 2: the label is 'N/A'.*skip_bad"):
        read_corpus_rows(Corpus.records(file, label="score"))
    corpus = Corpus.records(file, label="score", skip_bad=True)
    assert read_corpus_rows(corpus) == [("word", 0.5)] * 9
    assert corpus.read_stats.counts == {"bad": missing_count + 1}
    assert corpus.read_stats.bad_locations[0] == "a.tsv, line 2"


def test_missing_score_marker_among_names_is_a_class(read_records):
    rows = read_records("a.csv", "text,topic\na,none\nb,sport\n", label="topic")
    assert rows == [("a", "none"), ("b", "sport")]


@pytest.mark.parametrize("header", ["de,en", '\ufeff"de","en"'])
def test_repeated_header_is_dropped_and_counted(save_file, header):
    corpus = Corpus.records(save_file("a.csv", f"{header}\nEins,One\n{header}\nde,de\n{header}\n"))
    assert read_corpus_rows(corpus) == [("Eins", "One"), ("de", "de")]
    assert corpus.read_stats.counts == {"repeating the header": 2}


def test_header_repeated_in_another_order_raises(read_records):
    with pytest.raises(InputError, match=r"line 3: the header .* in another order"):
        read_records("a.tsv", "de\ten\nEins\tOne\nen\tde\nTwo\tZwei\n", skip_bad=True)


def test_decimals_that_may_be_ids_need_a_type(read_records):
    fields = {"src": "text", "section": "section"}
    text = "text,section\na,2.9\nb,2.10\n"
    with pytest.raises(InputError, match=r"'2\.10'.*types=\{'section': 'string'\}"):
        read_records("a.csv", text, fields)
    rows = read_records("a.csv", text, fields, types={"section": "string"})
    assert rows == [("a", "2.9"), ("b", "2.10")]
    assert read_records("a.csv", "text,section\na,2.90\nb,2.15\n", fields) == [
        ("a", 2.9),
        ("b", 2.15),
    ]


def test_lists_in_the_cells_of_input_ids_are_ids(read_records):
    text = 'input_ids,labels\n"[ 4  5\n 60]","[-100, 5, 60]"\n[7 8],"[-100,8]"\n'
    assert read_records("a.csv", text) == [([4, 5, 60], [0, 1, 1]), ([7, 8], [0, 1])]
    with pytest.raises(InputError, match=r"line 5: '\[1 2 \.\.\. 9\]' is not a list of ids"):
        read_records("a.csv", text + "[1 2 ... 9],[1]\n")


def test_attention_mask_in_a_table_removes_padding(read_records):
    text = "input_ids,attention_mask,labels\n[4 5 0],[1 1 0],[6]\n[7 8 9],[1 1 1],[3 2]\n"
    expected = [([4, 5], [6]), ([7, 8, 9], [3, 2])]
    assert read_records("a.csv", text) == expected
    unbracketed = text.replace("[", "").replace("]", "")
    assert read_records("a.csv", unbracketed, ids=True) == expected
    with pytest.raises(InputError, match="input_ids may hold ids"):
        read_records("a.csv", unbracketed)


def test_lists_in_other_cells_are_ids_or_text_as_the_options_say(read_records):
    text = "source\ttarget\n[3, 1]\t[1, 3]\n[2]\t[]\n"
    with pytest.raises(InputError, match=r"may hold ids.*ids=True.*fields="):
        read_records("a.tsv", text)
    assert read_records("a.tsv", text, ids=True) == [([3, 1], [1, 3]), ([2], [])]
    assert read_records("a.tsv", text, {"src": "source", "tgt": "target"})[1] == ("[2]", "[]")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_list_of_answers_names_the_column_of_its_first_item(save_file, tmp_path, suffix):
    records = [{"question": "Largest ocean?", "answer": ["Pacific", "The Pacific"]}]
    save_file("a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    file = tmp_path / f"a.{suffix}"
    with pytest.raises(InputError, match=r"fields=\{'src': 'question', 'tgt': 'answer\.1'\}"):
        read_corpus_rows(Corpus.records(file))
    corpus = Corpus.records(file, {"src": "question", "tgt": "answer.1"})
    assert read_corpus_rows(corpus) == [("Largest ocean?", "Pacific")]


def test_word_among_decimal_scores_is_a_bad_record(read_records):
    text = "text,score\na,#DIV/0!\nb,0.5\nc,1.5\n"
    with pytest.raises(InputError, match=r"line 2: the label is '#DIV/0!'"):
        read_records("a.csv", text, label="score")
    assert read_records("a.csv", text, label="score", skip_bad=True) == [("b", 0.5), ("c", 1.5)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("de,en,Remarks\nEins,One,checked\n", ("Eins", "One")),
        ("source,text,date\nnews,Eins,2024-03-13\n", ("Eins",)),
        ("Key,Texts,\nid,de,en\n1,Eins,One\n", ("Eins", "One")),
    ],
)
def test_metadata_columns_and_a_row_of_group_titles_need_no_option(read_records, text, expected):
    assert read_records("a.csv", text) == [expected]


def test_title_above_a_header_of_text_and_label_is_skipped(read_records):
    assert read_records("a.csv", "Reviews\ntext,label\nGood,1\n", label="label") == [("Good", 1)]
