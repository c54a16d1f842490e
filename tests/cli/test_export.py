import json
import shutil
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset

from shardstream import Corpus, unpack_blocks
from shardstream.errors import ShardstreamError
from tests.processes import ROOT, run_cli, run_cli_process, run_command
from tests.support import read_samples, write_corpus, write_samples

GOLDEN = ROOT / "tests/golden/v1"


def run_export(*arguments):
    run_command("export", *arguments)


@pytest.mark.parametrize("name", ["encoded", "text", "labelled"])
@pytest.mark.parametrize(
    "dest", ["a.jsonl", "a.jsonl.zst", "a.parquet", "a%20data.tar", "a-%03d.tar.gz"]
)
def test_a_round_trip_gives_the_same_samples(tmp_path, monkeypatch, name, dest):
    monkeypatch.setattr("shardstream.inspection.export.webdataset.SHARD_SAMPLES", 13)
    samples = read_samples(GOLDEN / name)
    run_export(GOLDEN / name, tmp_path / dest)
    assert len(list(tmp_path.iterdir())) == (-(-len(samples) // 13) if "%0" in dest else 1)
    fields = {field: field for field in samples[0]}
    if ".tar" in dest:
        fields = {field: "frames.npy" if field == "frames" else f"mp.{field}" for field in fields}
    label = fields.pop("label") if name == "labelled" else None  # else it is -1, 0 or 1
    corpus = Corpus.records(tmp_path / "a*", fields, label=label)
    assert read_samples(write_corpus(tmp_path / "again", corpus)) == samples


def test_parallel_text_makes_the_round_trip_through_the_command(corpus, pairs, tmp_path):
    actual = json.loads(run_cli("export", corpus, "a.txt", "--json", cwd=tmp_path).stdout)
    assert actual == {"samples": 503, "files": ["a.src.txt", "a.tgt.txt"]}
    run_cli("write", "again", "--src", "a.src.txt", "--tgt", "a.tgt.txt", "--ids", cwd=tmp_path)
    assert read_samples(tmp_path / "again") == pairs


def test_decoding_gives_text_and_class_names(tmp_path):
    run_export(GOLDEN / "labelled", tmp_path / "a", "--format=text", "--decode")
    assert (tmp_path / "a.tgt").read_text() == "a house\na tree\ntree\n"
    assert (tmp_path / "a.label").read_text() == "yes\n" * 3
    lines = run_cli("export", GOLDEN / "text", "-", "--decode", "--field=src").stdout.splitlines()
    assert lines[0] == '{"src": "ein Haus"}'


def test_other_tools_read_what_is_exported(corpus, pairs, tmp_path):
    run_export(corpus / "*.tar.zst", tmp_path / "a.tar")
    run_export(corpus, tmp_path / "a.parquet")
    pipeline = webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).decode()
    assert (
        [sample["mp"] for sample in pipeline]
        == pq.read_table(tmp_path / "a.parquet").to_pylist()
        == pairs
    )
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert archive.getnames()[-1] == "000000502.mp"


def test_files_are_replaced_only_with_overwrite_and_only_on_success(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "a.note.txt").write_text("old")
    write_samples(tmp_path / "data", [{"src": [5], "note": "two\nlines"}])
    for flags, message in (([], "--overwrite"), (["--overwrite"], "sample 0 has a line break")):
        with pytest.raises(ShardstreamError, match=message):
            run_export(tmp_path / "data", out / "a.txt", *flags)
        assert {file.name: file.read_text() for file in out.iterdir()} == {"a.note.txt": "old"}
    run_export(GOLDEN / "encoded", out / "a.txt", "--field=note", "--overwrite")
    assert (out / "a.note.txt").read_text().startswith("\né\néé\n")


def test_a_url_is_a_destination(corpus, pairs, tmp_path):
    url = f"memory://{tmp_path.name}/a.jsonl"
    run_export(corpus, url)
    assert read_samples(write_corpus(tmp_path, Corpus.records(url))) == pairs


@pytest.mark.skipif(not shutil.which("zstd"), reason="the zstd program is missing")
@pytest.mark.parametrize("name", ["encoded", "labelled"])
def test_unpack_blocks_works_in_a_standard_webdataset_pipeline(name):
    shards = sorted((GOLDEN / name).glob("*.tar.zst"))
    blocks = webdataset.WebDataset(
        [f"pipe:zstd -dc {shard}" for shard in shards], shardshuffle=False
    )
    for pipeline, source in ((blocks, GOLDEN / name), (blocks.decode(), shards[0])):
        actual = [
            {
                name: value.tolist() if hasattr(value, "tolist") else value
                for name, value in sample.items()
                if name != "__key__"
            }
            for sample in pipeline.compose(unpack_blocks(source))
        ]
        assert actual == read_samples(GOLDEN / name)


def test_overwrite_deletes_the_extra_shards_of_an_earlier_export(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("shardstream.inspection.export.webdataset.SHARD_SAMPLES", 200)
    run_export(corpus, tmp_path / "%d.tar")
    run_export(GOLDEN / "text", tmp_path / "%d.tar", "--overwrite")
    assert [file.name for file in tmp_path.iterdir()] == ["0.tar"]


def test_a_link_and_a_device_are_written_through(tmp_path):
    link = tmp_path / "a.jsonl"
    link.symlink_to("b")
    run_export(GOLDEN / "text", link)
    assert link.is_symlink()
    result = run_cli_process("export", GOLDEN / "text", "/dev/stdout", "--format=jsonl")
    assert result.stdout == link.read_text()


def test_write_reimports_an_export_with_string_and_array_fields(tmp_path):
    samples = [
        {"frames": np.ones((2, 2), "f4"), "tgt": [5, index], "note": "é"} for index in range(3)
    ]
    write_samples(tmp_path / "a", samples)
    run_export(tmp_path / "a", tmp_path / "a.parquet")
    run_cli(
        "write",
        "b",
        "--input=a.parquet",
        *(f"--field={name}={name}" for name in samples[0]),
        cwd=tmp_path,
    )
    assert read_samples(tmp_path / "b") == read_samples(tmp_path / "a")
    run_export(tmp_path / "a", tmp_path / "a.tar", "--field=frames", "--field=tgt")
    assert next(iter(Corpus.records(tmp_path / "a.tar")))["tgt"][0].as_py() == [5, 0]
