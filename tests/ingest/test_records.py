import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from shardstream import Corpus, InputError, ShardDataset, ShardstreamError
from shardstream.ingest import files
from shardstream.ingest.lines import MAX_RECORD_BYTES
from tests.support import read_corpus_rows, read_samples, write_corpus

NAMES = {"src": "de", "tgt": "en"}
NUMBERS = {"src": 1, "tgt": 2}
PAIRS = [("null", "NaN"), ("NA", "007"), ("a\rb\u2028c\0", 'say "hi'), ("2020-01-01", " é ")]
NESTED = [{"id": i, "translation": {"de": de, "en": en}} for i, (de, en) in enumerate(PAIRS)]
PATHS = {"src": "translation.de", "tgt": "translation.en"}


@pytest.fixture
def read_file(tmp_path):
    def read_file(name, text, fields=None, **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_corpus_rows(Corpus.records(tmp_path / name, fields, **options))

    return read_file


@pytest.fixture(params=[3, 2**21], ids=["tiny reads", "one read"])
def any_read_size(request, monkeypatch):
    monkeypatch.setattr(files, "_READ_BYTES", request.param)


def format_csv(pairs, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(pairs)
    return text.getvalue()


@pytest.mark.usefixtures("any_read_size")
def test_cells_stay_text(read_file):
    lines = "".join(f"{de}\t{en}\r\n" for de, en in PAIRS)
    assert read_file("a.tsv", lines, NUMBERS) == PAIRS
    assert read_file("a.txt", f"\ufeff\nde \ten\n{lines}\n", NAMES) == PAIRS
    pairs = [*PAIRS, ("two\nlines", "a,b")]
    assert read_file("a.csv", format_csv([("de", "en"), *pairs]), NAMES) == pairs


@pytest.mark.usefixtures("any_read_size")
@pytest.mark.parametrize("cell", ['say "hi"', "two\nlines", "a\tb"])
def test_a_spreadsheets_tsv_is_never_misread(read_file, cell):
    pairs = [("a", "b"), ("c", cell), ("e", "f")]
    text = format_csv(pairs, delimiter="\t")
    with pytest.raises(InputError, match=r"line [23]: .*quoted=True"):
        read_file("a.tsv", text, NUMBERS)
    assert read_file("a.tsv", text, NUMBERS, quoted=True) == pairs


def test_bare_quotes_in_tsv_are_text(read_file):
    assert read_file("a.tsv", '"a\tb\n"c"\td"\n', NUMBERS) == [('"a', "b"), ('"c"', 'd"')]
    assert read_file("a.tsv", '"a"\tb\n', NUMBERS, quoted=False) == [('"a"', "b")]


def test_a_typed_space_after_each_comma_is_not_text(read_file):
    assert read_file("a.csv", "de, en\n a,  b\n", NAMES) == [(" a", " b")]


def test_a_missing_column_gets_a_message_with_the_flags_that_may_help(read_file):
    with pytest.raises(InputError, match=r"columns are: de\|en.*with delimiter.*skip_rows"):
        read_file("a.csv", "de|en\na|b\n", NAMES)
    assert read_file("a.csv", "Title\nde;en\na,b;c\n", NAMES, delimiter=";", skip_rows=1) == [
        ("a,b", "c")
    ]


@pytest.mark.parametrize(
    ("name", "text", "fields", "message"),
    [
        ("a.tsv", "a\tb c\n", None, "'a', 'b c'.*'src': 'a', 'tgt': 'b c'.*'src': 1, 'tgt': 2"),
        ("a.tsv", "de\ten\na\tb\n\nc\n", NAMES, "line 4: the row has 1 column"),
        ("a.csv", 'de,en\n"a\nb",c\nd,e,f\n', NAMES, "line 4: the row has 3 column"),
        ("a.csv", 'de,en\na,b\n"c,d\ne,f\n', NAMES, "line 3: the quotes"),
        ("a.csv", "de,en,en\n", NAMES, "several columns named 'en'"),
        ("a.csv", "de,en\n", {"src": "de", "tgt": 2}, "all by number"),
        ("a.csv", "a,b\n", {"src": 3}, "no column '3'"),
        ("a.csv", "de,en\n", NAMES, "is empty"),
        ("a.jsonl", '{"a": "x", "b": "y", "c": "z"}', None, "columns a, b, c.*fields="),
        ("a.jsonl", json.dumps(NESTED[0]), NAMES, "are: id, translation.de, translation.en"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n\n{"de": "a"}\n', NAMES, "line 3: .* no column 'en'"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n{"de": "a\n{}\n', NAMES, "line 2: this is not JSON"),
        ("a.json", '[{"de": "a", "en": "b"},\n', NAMES, "this is not JSON"),
        ("a.json", '[{"de": "a", "en": "b"}\n{"de": "a", "en": "b"}]', NAMES, "a comma"),
        ("a.jsonl", '{"de": [1], "en": [2]}\n{"de": [1, -2], "en": [2]}', NAMES, "line 2: -2 is"),
        ("a.jsonl", '{"de": [1], "en": [2]}\n{"de": [1.5], "en": [2]}', NAMES, "line 2: 1.5 is"),
        ("a.jsonl", '{"de": [1], "en": [2]}\n{"de": "a", "en": [2]}', NAMES, "line 2: src is"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n{"de": "\\ud800", "en": ""}', NAMES, "line 2: src is"),
        ("a.parquet", "de,en\n", NAMES, "Cannot read"),
        ("a.tmx", "<tmx>\n<body>", None, "line 2: this is not XML"),
        ("a.dat", "", None, "Pass format with"),
    ],
)
def test_bad_record_error_has_location_and_cause(read_file, name, text, fields, message):
    with pytest.raises(ShardstreamError, match=message):
        read_file(name, text, fields)


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("a.csv", 'de,en\n"', "x" * 99 + "\n"),
        ("a.json", '[\n{"de": "', "x"),
        ("a.tmx", "\n<tu>", "x"),
    ],
)
def test_oversized_record_raises(read_file, name, start, filling):
    with pytest.raises(InputError, match="line 2: the record is longer than the limit"):
        read_file(name, start + filling * (2 * MAX_RECORD_BYTES // len(filling)), NAMES)


@pytest.mark.usefixtures("any_read_size")
@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(map(json.dumps, NESTED)),
        "\ufeff" + json.dumps(NESTED, ensure_ascii=False),
        json.dumps(NESTED, indent=2) + "\n",
        "\n\n".join(json.dumps(record, indent=2) for record in NESTED),
    ],
    ids=range(4),
)
def test_json_is_lines_or_an_array_whatever_its_name(read_file, text):
    assert read_file("a.json", text, PATHS) == read_file("a.jsonl", text, PATHS) == PAIRS


def test_json_with_two_columns_needs_no_fields_and_numbers_are_text(read_file):
    assert read_file("a.json", '{"t": {"de": 7, "en": "a"}}\n{"t": null}') == [("7", "a"), ("", "")]
    assert read_file("a.json", '{"target": "b", "source": "a"}') == [("a", "b")]
    assert read_file("a.jsonl", '["a", "b"]\n["c", "d"]') == [("a", "b"), ("c", "d")]


def test_columns_of_first_file_apply_to_later_files(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"de": "a", "en": "b"}')
    (tmp_path / "2.jsonl").write_text('{"en": "d", "de": "c"}')
    assert read_corpus_rows(Corpus.records(tmp_path / "*.jsonl")) == [("a", "b"), ("c", "d")]


def save_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", pa.parquet.write_table),
        ("a.arrow", pa.feather.write_feather),
        ("a.arrow", save_stream),
    ],
)
def test_parquet_and_arrow_columns_are_selected(tmp_path, name, save):
    file = tmp_path / name
    save(pa.Table.from_pylist(NESTED), file)
    assert read_corpus_rows(Corpus.records(file, PATHS)) == PAIRS
    assert read_corpus_rows(Corpus.records(file, {"src": 2, "tgt": 3})) == PAIRS
    save(pa.table({"a": [[1, 2], None], "b": [[3], [4]], "c": [0.5, 1]}), file)
    assert read_corpus_rows(Corpus.records(file, {"src": "a", "tgt": "b"}, label="c")) == [
        ([1, 2], [3], 0.5),
        ([], [4], 1.0),
    ]


def test_tmx_gives_text_without_markup(read_file):
    units = """<tu><tuv xml:lang="de"><seg>a <bpt>&lt;b&gt;</bpt><hi>&amp;</hi></seg></tuv>
    <tuv xml:lang="EN"><prop>no</prop><seg>é</seg></tuv></tu>
    <tu><tuv lang="de"><seg>c</seg></tuv></tu>"""
    text = f'<tmx><header srclang="en"/><body>{units}</body></tmx>'
    assert read_file("a.tmx", text) == [("é", "a &"), ("", "c")]
    assert read_file("a.tmx", text.encode("utf-16"), NAMES) == [("a &", "é"), ("c", "")]


@pytest.mark.usefixtures("any_read_size")
@pytest.mark.parametrize(
    ("cells", "options", "labels", "classes"),
    [
        (["no", "yes ", "null"], {}, [0, 2, 1], ("no", "null", "yes")),
        (["no", "yes"], {"labels": ["yes", "maybe", "no"]}, [2, 0], ("yes", "maybe", "no")),
        (["1", "-1", "+3"], {}, [1, -1, 3], ()),
        (["1", "2", "2.5"], {}, [1.0, 2.0, 2.5], ()),
    ],
)
def test_labels_are_classes_integers_or_scores(tmp_path, cells, options, labels, classes):
    file = tmp_path / "a.tsv"
    file.write_text("".join(f"1\t2\t{c}\n\t\t\n" for c in cells))
    output_directory = write_corpus(
        tmp_path / "out", Corpus.records(file, NUMBERS, label=3, ids=True, **options)
    )
    assert str([sample["label"] for sample in read_samples(output_directory)]) == str(labels)
    assert ShardDataset(output_directory).labels == classes


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("", {}, "missing"),
        ("2,5", {}, "decimal"),
        ("NA", {}, "the others are numbers"),
        ("high", {}, "unclear"),
        ("2", {"labels": ["1"]}, "not one"),
    ],
)
def test_invalid_label_error_has_its_line(read_file, cell, options, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_file("a.tsv", f"a\tb\t1\na\tb\t{cell}\n", NUMBERS, label=3, **options)


def test_python_datasets_and_iterators_are_read(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(NESTED).select([3, 0])
    for source in (dataset, dataset.to_iterable_dataset(), iter(dataset), dataset.to_list()):
        assert read_corpus_rows(Corpus.records(source, PATHS)) == [PAIRS[3], PAIRS[0]]
    encoded = [{"src": [1, 2], "tgt": [3]}, {"src": [4], "tgt": [5]}]
    for name, source in {"a": datasets.Dataset.from_list(encoded), "b": iter(encoded)}.items():
        assert read_samples(write_corpus(tmp_path / name, source)) == encoded
    with pytest.raises(InputError, match="one split"):
        write_corpus(tmp_path / "c", datasets.DatasetDict(train=dataset))


def test_a_generator_may_reuse_its_record():
    def generate_records():
        record = {"t": {"de": "", "en": [0]}}
        for i in range(3):
            record["t"]["de"] = str(i)
            record["t"]["en"][0] = i
            yield record

    assert read_corpus_rows(Corpus.records(generate_records())) == [
        ("0", [0]),
        ("1", [1]),
        ("2", [2]),
    ]


@pytest.mark.usefixtures("any_read_size")
def test_an_empty_first_record_is_a_record(read_file):
    assert read_file("a.tsv", "\t\n\na\tb\n", NUMBERS) == [("", ""), ("a", "b")]
    assert read_corpus_rows(Corpus.records([{"t": None}, {"t": {"de": "a", "en": "b"}}])) == [
        ("", ""),
        ("a", "b"),
    ]


def test_nan_label_and_undecodable_bytes_raise():
    with pytest.raises(InputError, match="row 2: the label is missing"):
        read_corpus_rows(
            Corpus.records(
                pa.table({"a": ["x"] * 2, "y": [1, float("nan")]}), {"src": "a"}, label="y"
            )
        )
    with pytest.raises(InputError, match=r"row 1: .* not text"):
        read_corpus_rows(Corpus.records(pa.table({"a": [b"\xe9"]}), {"src": "a"}))


def test_tmx_encoding_unknown_to_expat_requires_the_option(read_file):
    units = '<tuv lang="de-DE"><seg>a</seg></tuv><tuv lang="ja-JP"><seg>字</seg></tuv>'
    text = '<?xml version="1.0" encoding="Shift_JIS"?>'
    text += f'<tmx><header srclang="ja"/><tu>{units}</tu></tmx>'
    with pytest.raises(InputError, match="its encoding"):
        read_file("a.tmx", text.encode("sjis"))
    assert read_file("a.tmx", text.encode("sjis"), encoding="sjis") == [("字", "a")]


def read_rows_or_error(file, **options):
    try:
        return read_corpus_rows(Corpus.records(file, **options))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(60))
def test_arrow_and_python_parse_csv_and_json_lines_alike(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    cells = ["a", "007", "", " é ", '"x,y"', '"say ""hi"""', 'a"b', "\ufeffb", "null", '""']
    rare_cells = ['"two\nlines"', '"a"b', "x\ry", "a,b", '"open']
    texts = ['"a"', '"\\n\\u00e9\\ud83d\\ude00"', '""', '"2020-01-01"', '"007"']
    rare_texts = ["null", "1.5", "true", "[1]", '"\\ud83d"', '"a", "de": "b"', '"a"}, "t": {"x": 1']

    def choose_value(common_values, rare_values):
        return rng.choice(rare_values if rng.random() < 0.01 else common_values)

    record = '{{"t": {{"de": {}}}, "ids": {}, "y": {}}}{}'
    files = {
        "a.csv": [
            "a,b",
            *(
                f"{choose_value(cells, rare_cells)},{choose_value(cells, rare_cells)}"
                for _ in range(60)
            ),
        ],
        "a.jsonl": [
            record.format(
                choose_value(texts, rare_texts),
                choose_value(["[]", "[5, 6]"], ["[1.5]", "[-1]", "[null]", "null"]),
                choose_value(["1", "2"], ['"2"', "2.0"]),
                choose_value(["", "\r"], ["\n", " 7", "x"]),
            )
            for _ in range(60)
        ],
    }
    choices = {
        "a.csv": {"fields": {"src": "a", "tgt": "b"}},
        "a.jsonl": {"fields": {"src": "t.de", "tgt": "ids"}, "label": "y"},
    }
    monkeypatch.setattr("shardstream.ingest.files._READ_BYTES", 150)
    for name, lines in files.items():
        (tmp_path / name).write_bytes("\n".join([*lines, ""]).encode())
    fast_path_results = {
        name: read_rows_or_error(tmp_path / name, **choices[name]) for name in files
    }
    monkeypatch.setattr("shardstream.ingest.formats.delimited._parse_with_arrow", lambda *_: None)
    monkeypatch.setattr("shardstream.ingest.formats.json_files._parse_with_arrow", lambda *_: None)
    assert fast_path_results == {
        name: read_rows_or_error(tmp_path / name, **choices[name]) for name in files
    }


def test_late_float_and_truncated_record_errors_have_their_line(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstream.ingest.files._READ_BYTES", 60)
    for last, message in (("2.5}", "line 21: n is 2.5"), ("2", "record that starts on line 21")):
        lines = ['{"n": 1}'] * 20 + ['{"n": ' + last] + ['{"n": 1}'] * 20
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        assert message in read_rows_or_error(tmp_path / "a.jsonl", fields={"n": "n"})


@pytest.mark.parametrize("first", ["records", "parallel"])
def test_an_append_keeps_each_name_on_its_side(tmp_path, first):
    def append(record, **fields):
        (tmp_path / "in.jsonl").write_text(json.dumps({"translation": record}))
        columns = {field: f"translation.{name}" for field, name in fields.items()}
        write_corpus(
            tmp_path / "out", Corpus.records(tmp_path / "in.jsonl", columns), mode="append"
        )

    if first == "records":
        append({"de": [1], "en": [2]})
    else:
        files = [tmp_path / "train.de", tmp_path / "train.en"]
        for file, text in zip(files, "12", strict=True):
            file.write_text(text)
        write_corpus(tmp_path / "out", Corpus.parallel(*files, ids=True))
    append({"en": [2], "de": [1]})
    append({"en": [2], "fr": [1]})
    append({"de": [2], "en": [1]}, src="en", tgt="de")
    assert read_samples(tmp_path / "out") == [{"src": [1], "tgt": [2]}] * 4
    with pytest.raises(InputError, match=r"both directions.*fields="):
        append({"de": [1], "en": [2]})
