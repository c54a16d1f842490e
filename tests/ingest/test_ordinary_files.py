"""Files as spreadsheets, shells and other toolkits leave them."""

import datetime
import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from shardstream import Corpus, InputError, OptionError, Stream
from shardstream.ingest.formats import tmx
from tests.processes import run_command
from tests.support import read_corpus_rows, read_samples, write_corpus

NAMES = {"src": "de", "tgt": "en"}
NUMBERS = {"src": 1, "tgt": 2}
PAIRS = [("Ja, gern.", "Yes, gladly."), ("Es regnet.", "It rains.")]
BODY = "Ja, gern.;Yes, gladly.\nEs regnet.;It rains.\n"


@pytest.mark.parametrize("fields", [NAMES, None])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"de;en\n{BODY}"),
        ("a.csv", f"de;en\n{BODY}".replace(";", "\t")),
        ("a.csv", f"\ufeffsep=|\r\nde;en\n{BODY}".replace(";", "|")),
        ("a.csv", f"My pairs;\n;\nDE;En\n{BODY}"),
        ("a.csv", f"de;en\n{BODY}".replace("\n", "\r")),
        ("a.tsv", '"' + f"de;en\n{BODY}".replace(";", '"\t"').replace("\n", '"\n"')[:-1]),
        ("a.txt", f"de;en\n{BODY}".replace(";", " ||| ")),
    ],
    ids=range(7),
)
def test_header_determines_the_dialect(read_records, name, text, fields):
    assert read_records(name, text, fields) == PAIRS


def test_delimiter_without_header_is_inferred_only_if_unambiguous(read_records):
    assert read_records("a.csv", BODY, NUMBERS) == PAIRS
    assert read_records("a.txt", BODY.replace(";", " ||| "), NUMBERS) == PAIRS
    assert read_records("a.tsv", '"a"\t"b ""c"""\n"d"\t""\n', NUMBERS) == [
        ("a", 'b "c"'),
        ("d", ""),
    ]
    with pytest.raises(InputError, match="delimiter=',' or delimiter=';'"):
        read_records("a.csv", "Ja, gern;Yes\nNein;No, no\n", NUMBERS)


def test_a_quoted_cell_whose_lines_look_like_rows_is_not_misread(read_records):
    text = 'a\t"b\nc\td"\ne\tf\n'
    with pytest.raises(InputError, match=r"line 1: .*quoted=True"):
        read_records("a.tsv", text, NUMBERS)
    assert read_records("a.tsv", text, NUMBERS, quoted=True) == [("a", "b\nc\td"), ("e", "f")]


def test_a_workbook_gives_its_cells_as_typed_from_the_sheet_that_has_the_columns(tmp_path):
    workbook = openpyxl.Workbook()
    file = tmp_path / "a.xlsx"
    workbook.active.append(["Notes on the data"])
    cells = [
        ["Title"],
        [],
        ["id", "DE", "en"],
        [1, 2020, 1.5],
        [2, datetime.date(2020, 1, 2), "007"],
    ]
    sheet = workbook.create_sheet("Data")
    for row in cells:
        sheet.append(row)
    workbook.save(file)
    assert read_corpus_rows(Corpus.records(file)) == [("2020", "1.5"), ("2020-01-02", "007")]
    workbook.copy_worksheet(workbook["Data"])
    workbook.save(file)
    with pytest.raises(InputError, match=r"Data, Data Copy. Choose with sheet="):
        read_corpus_rows(Corpus.records(file, NAMES))
    assert len(read_corpus_rows(Corpus.records(file, NAMES, sheet="Data"))) == 2


def make_tar(*members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_tar(("a", b"text")), "is a tar archive"),
        (gzip.compress(b"text"), "compressed by gzip"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n", "Git LFS"),
        ("One\nTwo\n".encode("utf-16-le"), "UTF-16. Pass encoding='utf-16-le'"),
        (b"text\n" + bytes(999), "full of NUL"),
        ('<?xml version="1.0"?>\n<tmx>', "is markup"),
        ("<!DOCTYPE html>\n<html>Sign in</html>", "is markup"),
        ('# A comment\nmsgid "a"\nmsgstr "b"\n', r"\(PO\).* Convert it to TMX"),
    ],
    ids=range(8),
)
def test_binary_and_markup_files_are_rejected_as_parallel_text(save_file, content, message):
    with pytest.raises(InputError, match=message):
        read_corpus_rows(Corpus.parallel(save_file("train.de", content)))


@pytest.mark.parametrize(
    ("name", "description"), [("a.xlf", "XLIFF"), ("a.xml", "XLIFF"), ("a.po", "PO")]
)
def test_unsupported_format_is_named_in_the_error(read_records, name, description):
    with pytest.raises(InputError, match=f"{description}.*Convert it to TMX"):
        read_records(name, '<xliff xmlns="urn:x"/>')


def test_tar_is_also_a_language_and_lines_may_end_in_returns(save_file):
    assert read_corpus_rows(
        Corpus.parallel(save_file("a.tar", "<b>x</b>\ny\n"), save_file("a.en", "1\r2\r"))
    ) == [
        ("<b>x</b>", "1"),
        ("y", "2"),
    ]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("spec", ["a.tar", "a.tar::x.de", "a.tar::*.de", "a.zip::x.de"])
def test_a_member_that_an_archive_holds_twice_is_an_error(save_file, tmp_path, spec):
    save_file("a.tar", make_tar(("x.de", b"old"), ("x.de", b"new")))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("x.de", "old")
        archive.writestr("x.de", "new")
    with pytest.raises(InputError, match=r"holds x.de twice"):
        read_corpus_rows(Corpus.parallel(f"{tmp_path}/{spec}"))


def test_a_shard_whose_samples_are_scattered_is_an_error(save_file):
    file = save_file(
        "a.tar", make_tar(*((f"{n}.{side}.txt", b"x") for side in "ab" for n in range(2)))
    )
    with pytest.raises(InputError, match="Sort the files"):
        list(Stream.from_webdataset(file))


def test_webdataset_handlers_decode_and_nothing_is_unpickled_by_default(save_file):
    file = save_file(
        "a.tar",
        make_tar(("0.wav.gz", gzip.compress(b"abc")), ("0.pyd", b"K\x07."), ("0.cls", b"3")),
    )
    [sample] = Stream.from_webdataset(file, decode=webdataset.handle_extension("wav", len))
    assert (sample["wav.gz"], sample["pyd"], sample["cls"]) == (3, b"K\x07.", 3)
    with pytest.raises(OptionError, match="handlers"):
        Stream.from_webdataset(file, decode="nonsense")


def test_wmts_sgml_gives_its_segments_if_both_sides_have_the_same(save_file):
    def save_side(name, *texts, order=(1, 2)):
        segments = "".join(
            f'<seg id="{n}">{text}</seg>\n' for n, text in zip(order, texts, strict=True)
        )
        return save_file(
            name, f'<srcset>\n<doc sysid="x" docid="d">\n<p>\n{segments}</p></doc></srcset>'
        )

    src = save_side("a.sgm", "R&D &copy=1 < 2", "a &amp; b")
    assert read_corpus_rows(Corpus.parallel(src, save_side("b.sgm", " x ", "y"))) == [
        ("R&D &copy=1 < 2", "x"),
        ("a & b", "y"),
    ]
    with pytest.raises(InputError, match=r"has segment 1 of d, but .* segment 2 of d"):
        read_corpus_rows(Corpus.parallel(src, save_side("b.sgm", "y", "x", order=(2, 1))))


def test_wmt_xml_yields_pairs_and_raises_for_several_references(read_records):
    def make_xml(*translators):
        refs = "".join(
            f'<ref lang="en" translator="{t}"><p><seg id="1">{t}</seg></p></ref>'
            for t in translators
        )
        source = '<src lang="de"><p><seg id="1">Ja</seg></p></src>'
        return f'<dataset><doc id="d">{source}{refs}</doc></dataset>'

    assert read_records("a.xml", make_xml("A")) == [("Ja", "A")]
    assert read_records("a.xml", make_xml("A", "B"), {"src": "de", "tgt": "en.B"}) == [("Ja", "B")]
    with pytest.raises(InputError, match=r"columns de, en\.A, en\.B"):
        read_records("a.xml", make_xml("A", "B"))


def make_tmx(*units, start=""):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{lang}"><seg>{text}</seg></tuv>' for lang, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'{start}<tmx><header srclang="en"/><body>{body}</body></tmx>'


def test_tmx_language_matches_regional_variants_in_any_unit(read_records, monkeypatch):
    monkeypatch.setattr(tmx, "RUN_ROWS", 1)
    monkeypatch.setattr("shardstream.ingest.files._READ_BYTES", 50)
    units = [{"en": "a", "fr": "x"}, {"en-GB": "b", "de_DE": "B"}, {"en-US": "c", "de": "C"}]
    assert read_records("a.tmx", make_tmx(*units), {"src": "en", "tgt": "de"}) == [
        ("a", ""),
        ("b", "B"),
        ("c", "C"),
    ]
    assert read_records("a.tmx", make_tmx(*units[1:])) == [("b", "B"), ("c", "C")]
    for text, fields, message in [
        (make_tmx(*units), {"src": "en", "tgt": "it"}, "no column 'it'"),
        (make_tmx(*units), None, "has the columns"),
        (make_tmx({"en": "a", "pt-BR": "b", "pt-PT": "c"}), None, "pt-br and pt-pt"),
        (
            make_tmx({"en": "a&nbsp;", "de": "b"}, start='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
            None,
            "&nbsp;",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            read_records("a.tmx", text, fields)


@pytest.mark.parametrize("layout", ["legacy", "megatron", "megatron legacy"])
def test_legacy_and_megatron_indices_are_read(save_file, tmp_path, layout):
    ids = np.array([5, 6, 2, 7, 2], "i4")
    documents = np.array([0, 1, 2]).tobytes()
    is_megatron = "megatron" in layout
    if "legacy" in layout:
        index = (
            b"TNTIDX\0\0" + struct.pack("<5Q", 1, 4, 4, 2, 2) + struct.pack("<Q", 3) * is_megatron
        )
        index += np.array([0, 1, 2, 0, 3, 5, 3, 2]).tobytes() + documents * is_megatron
    else:
        index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q", 1, 4, 2, 3, 3, 2, 0, 12) + documents
    save_file("a.idx", index)
    output_directory = write_corpus(
        tmp_path / "out", Corpus.parallel(save_file("a.bin", (ids + (not is_megatron)).tobytes()))
    )
    assert read_samples(output_directory) == [{"src": [5, 6, 2]}, {"src": [7, 2]}]
    assert f"pad id {int(not is_megatron)}" in run_command("info", output_directory)


def test_list_view_and_run_end_columns_are_decoded(tmp_path):
    ids = pa.ListViewArray.from_arrays([2, 0], [1, 2], [5, 6, 7])
    table = pa.table({"src": ids, "note": pa.RunEndEncodedArray.from_arrays([2], ["x"])})
    expected = [{"src": [7], "note": "x"}, {"src": [5, 6], "note": "x"}]
    assert read_samples(write_corpus(tmp_path / "a", table)) == expected
    assert read_corpus_rows(Corpus.records(table, {"src": "src", "tgt": "note"})) == [
        ([7], "x"),
        ([5, 6], "x"),
    ]


def test_row_groups_with_different_dictionaries_are_read(tmp_path):
    data_type = pa.dictionary(pa.int8(), pa.string())
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"text": data_type})) as writer:
        for group in range(3):
            writer.write_table(
                pa.table({"text": pa.array([f"{group} {n}" for n in range(100)], data_type)})
            )
    assert len(set(read_corpus_rows(Corpus.records(tmp_path / "a.parquet")))) == 300


def test_directory_yields_data_files_without_caches_or_other_splits(save_file, tmp_path):
    import datasets

    for name in ("a/2.jsonl", "a/1/x.jsonl", "a/.hidden.jsonl"):
        save_file(name, [{"de": name, "en": "x"}])
    save_file("a/README.md", "About")
    assert read_corpus_rows(Corpus.records(tmp_path / "a")) == [
        ("a/1/x.jsonl", "x"),
        ("a/2.jsonl", "x"),
    ]
    data = datasets.Dataset.from_list([{"de": "a", "en": "b"}])
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "b")
    datasets.load_from_disk(tmp_path / "b/train").map(lambda _: {"de": "changed"})
    assert read_corpus_rows(Corpus.records(tmp_path / "b/train")) == [("a", "b")]
    save_file("c/train.jsonl", "")
    save_file("c/test.jsonl", "")
    for spec, message in {
        "b": "several splits",
        "b/train/*.arrow": "a cache",
        "c": "test and train",
    }.items():
        with pytest.raises(InputError, match=message):
            Corpus.records(tmp_path / spec)


def test_remote_directory_yields_its_data_files(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/in/1.jsonl", b'{"de": "a", "en": "b"}')
    assert read_corpus_rows(Corpus.records(f"memory://{tmp_path}/in")) == [("a", "b")]


@pytest.mark.parametrize("output_index", [0, 4, 7])
def test_several_files_may_follow_one_flag(save_file, tmp_path, output_index):
    a, b, c, d = (save_file(name, str(n)) for n, name in enumerate("abcd"))
    flags = ["--src", a, b, "--ids", "--tgt", c, d]
    flags.insert(output_index, tmp_path / "out")
    run_command("write", *flags)
    assert read_samples(tmp_path / "out") == [{"src": [0], "tgt": [2]}, {"src": [1], "tgt": [3]}]
