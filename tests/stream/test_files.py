import gzip
import io
import json
import pickle
import tarfile
from collections import Counter

import msgpack
import numpy as np
import pytest
import webdataset
import zstandard

from shardstream import Corpus, InputError, Loader, OptionError, ShardDataset, Stream
from shardstream.ingest.files import InputFile
from tests.processes import run_cli, run_code
from tests.servers import serve
from tests.support import read_samples, write_corpus

T5 = "google-t5/t5-small"


def make_tar(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            info.mtime = 1.5
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def write_numbered_shards(directory, sizes):
    for shard, size in enumerate(sizes):
        members = [(f"{shard}-{n}.cls", b"%d" % (1000 * shard + n)) for n in range(size)]
        (directory / f"{shard:03d}.tar").write_bytes(make_tar(members))
    return [1000 * shard + n for shard, size in enumerate(sizes) for n in range(size)]


def record_file_reads(monkeypatch):
    """Return a list to which each input file is appended when it is read."""
    reads = []
    read_chunks = InputFile.read_chunks

    def record_read(file):
        reads.append(file)
        return read_chunks(file)

    monkeypatch.setattr(InputFile, "read_chunks", record_read)
    return reads


def encode_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(("name", "count"), [("mpdata", 100), ("testgz", 1000), ("compressed", 3)])
def test_real_shards_match_the_webdataset_library(real_data, name, count):
    path = str(real_data / f"wds-webdataset/{name}.tar")
    reference = webdataset.WebDataset(path, shardshuffle=False).decode()
    expected = [{k: v for k, v in s.items() if k != "__local_path__"} for s in reference]
    assert (list(Stream.from_webdataset(path)), len(expected)) == (expected, count)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.zst"])
def test_members_are_grouped_and_decoded_and_nothing_is_unpickled(tmp_path, format, suffix):
    key = "v1.0/" + "é" * 45 + "/" + "k" * 60
    objects = encode_npy(np.array([{}], object))
    members = {
        "src.txt": ("ü\n".encode(), "ü\n"),
        "JSON": (b'{"a": [1]}', {"a": [1]}),
        "cls": (b"7", 7),
        "mp": (msgpack.packb({"b": 2}), {"b": 2}),
        "txt.gz": (gzip.compress(b"x"), "x"),
        "pkl": (pickle.dumps(1), pickle.dumps(1)),
        "objects.npy": (objects, objects),
        "jpg": (bytes(3_000_000), bytes(3_000_000)),
    }
    files = [(f"{key}.{name}", data) for name, (data, _) in members.items()]
    files[1:1] = [("v1.0/._x.txt", b"?"), ("__meta__/a.txt", b"?"), ("README", b"?")]
    data = make_tar(files, format) + make_tar([("2.npy", encode_npy(np.eye(2)))], format)
    compress = {".tar": bytes, ".tar.gz": gzip.compress, ".tar.zst": zstandard.compress}[suffix]
    path = tmp_path / f"a{suffix}"
    path.write_bytes(compress(data))
    first, second = Stream.from_webdataset(path)
    values = {name.lower(): value for name, (_, value) in members.items()}
    assert first == {"__key__": key, "__url__": str(path), **values}
    assert second["npy"].tolist() == [[1, 0], [0, 1]]


def test_truncated_or_corrupt_shard_raises(tmp_path):
    data = make_tar([(f"{n}.txt", b"x" * 600) for n in range(3)])
    end = 3 * 5 * 512
    truncated = [data[:size] for size in (*range(0, end + 1, 256), end + 511)]
    for corrupt_data in (*truncated, data[:2570] + b"!" + data[2571:]):
        (tmp_path / "a.tar").write_bytes(corrupt_data)
        with pytest.raises(InputError, match=r"a\.tar is cut short or broken"):
            list(Stream.from_webdataset(tmp_path / "a.tar"))
    for name, compressed in (
        ("b.tar.gz", gzip.compress(data)),
        ("b.tar.zst", zstandard.compress(data)),
    ):
        (tmp_path / name).write_bytes(compressed[:-3])
        with pytest.raises(InputError, match=name):
            list(Stream.from_webdataset(tmp_path / name))
    (tmp_path / "a.tar").write_bytes(make_tar([("5.json", b"{")]))
    with pytest.raises(InputError, match=r"a\.tar, sample 5: 5\.json is not what its name says"):
        list(Stream.from_webdataset(tmp_path / "a.tar"))


@pytest.mark.parametrize(("sizes", "open_count"), [([40] * 6, 6), ([300, 0, 5, 40], 12), ([41], 3)])
def test_lanes_take_entire_files_if_balanced(tmp_path, monkeypatch, sizes, open_count):
    expected = write_numbered_shards(tmp_path, sizes)
    reads = record_file_reads(monkeypatch)
    streams = (Stream.from_webdataset(tmp_path / "*.tar", rank=r, world_size=3) for r in range(3))
    actual = [[sample["cls"] for sample in stream.shuffle(5)] for stream in streams]
    assert (sorted(n for rank_samples in actual for n in rank_samples), len(reads)) == (
        expected,
        open_count,
    )
    assert max(map(len, actual)) - min(map(len, actual)) <= 2


def test_remote_shards_are_interleaved_when_shuffled(tmp_path):
    expected = write_numbered_shards(tmp_path, [200] * 5)
    with serve(tmp_path) as (url, _):
        stream = Stream.from_webdataset(f"{url}/{{000..004}}.tar").map(lambda s: s["cls"])
        assert list(stream) == expected
        shuffled = list(Loader(stream.shuffle(50), num_workers=2))
        assert len({n // 1000 for n in list(stream.shuffle(50))[:100]}) == 5
    assert sorted(shuffled) == expected


def test_write_converts_webdataset_shards(tmp_path):
    texts = [("Ein Haus", "A house"), ("Ein Baum", "A tree"), ("Nein", "No")]
    for shard, numbers in enumerate(([0, 1], [2])):
        members = [
            member
            for n in numbers
            for member in (
                (f"{n}.json", json.dumps({"de": texts[n][0]}).encode()),
                (f"{n}.en.txt", texts[n][1].encode() + b"\r\n"),
                (f"{n}.cls", b"%d" % n),
                (f"{n}.npy", encode_npy(np.ones((n + 1, 2), "f4"))),
            )
        ]
        (tmp_path / f"{shard}.tar").write_bytes(make_tar(members))
    flags = ["--field=src=json.de", "--field=tgt=en.txt", "--field=frames=npy", "--label=cls"]
    run_cli("write", tmp_path / "a", "--input", tmp_path / "{0..1}.tar", "--tokenizer", T5, *flags)
    rows = [
        {"src": a, "tgt": b, "frames": np.ones((n + 1, 2), "f4"), "label": n}
        for n, (a, b) in enumerate(texts)
    ]
    assert read_samples(tmp_path / "a") == read_samples(
        write_corpus(tmp_path / "b", rows, tokenizer=T5)
    )


def to_lists(samples):
    return [{name: value.tolist() for name, value in sample.items()} for sample in samples]


@pytest.mark.usefixtures("preloaded_spawn")
def test_a_corpus_streams_as_it_would_be_written(real_data, tmp_path, tmp_path_factory):
    files = sorted((real_data / "ntrex").glob("*.txt"))
    originals = [file for file in files if "newstest" in file.name][:4]
    input_directory = tmp_path_factory.mktemp("input")
    files = [input_directory / file.name for file in originals]
    for file, original in zip(files, originals, strict=True):
        file.write_bytes(b"".join(original.read_bytes().splitlines(keepends=True)[:300]))
    corpus = Corpus.parallel(files[:2], files[2:])
    expected = read_samples(write_corpus(tmp_path, corpus, tokenizer=T5))
    assert to_lists(Stream.from_corpus(corpus, tokenizer=T5)) == expected
    stream = Stream.from_corpus(corpus, tokenizer=T5).shuffle(99)
    spawned = Loader(stream, num_workers=1, multiprocessing_context="spawn")
    rank_streams = (
        Stream.from_corpus(corpus, tokenizer=T5, rank=r, world_size=3) for r in range(3)
    )
    for actual in (spawned, (sample for rank_stream in rank_streams for sample in rank_stream)):
        assert Counter(map(str, to_lists(actual))) == Counter(map(str, expected))
    options = {"max_tokens": 2000, "layout": "pair", "max_length": 99, "shuffle": False}
    stream = Stream.from_corpus(corpus, tokenizer=T5).bucket(**options)
    assert [b["input_ids"].tolist() for b in stream] == [
        b["input_ids"].tolist() for b in ShardDataset(tmp_path, **options)
    ]


def test_classes_and_columns_are_the_same_in_every_lane(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"de": "x", "en": "y", "c": "no"}\n')
    (tmp_path / "2.jsonl").write_text('{"en": "y", "de": "x", "c": "ye"}\n')
    for labels in (None, ["no", "ye"]):
        corpus = Corpus.records(tmp_path / "*.jsonl", label="c", labels=labels)
        actual = [dict(s) for rank in (1, 0) for s in Stream(corpus, rank=rank, world_size=2)]
        assert actual == [{"src": "x", "tgt": "y", "label": n} for n in (1, 0)]


def test_standard_input_streams_once(tmp_path):
    program = """if True:
        from shardstream import Corpus, Stream
        stream = Stream(Corpus.records("-", {"src": 1, "tgt": 2}, format="tsv", ids=True))
        print([batch["labels"].tolist() for batch in stream.bucket(9, shuffle=False)])
        list(stream)
    """
    result = run_code(program, stdin="5 6\t7\n8\t9 9\n", check=False)
    assert result.stdout == "[[[9, 9], [7, -100]]]\n"
    assert "standard input can be read only once" in result.stderr
    with pytest.raises(OptionError, match="from_corpus"):
        Stream("train.tsv")


def test_from_webdataset_rejects_shardstream_shards(corpus):
    with pytest.raises(InputError, match="Give it to ShardDataset"):
        list(Stream.from_webdataset(corpus / "*.zst"))


def test_overlapping_patterns_raise(tmp_path):
    write_numbered_shards(tmp_path, [2, 2])
    with pytest.raises(OptionError, match=r"001\.tar is named twice"):
        Stream.from_webdataset([tmp_path / "*.tar", tmp_path / "00{1..1}.tar"])
    (tmp_path / "a.jsonl").write_text('{"src": "x", "tgt": "y"}')
    with pytest.raises(OptionError, match=r"a\.jsonl is named twice"):
        Stream(Corpus.records([tmp_path / "a.*", tmp_path / "*.jsonl"]))


@pytest.mark.parametrize("location", ["remote", "archive"])
def test_endless_stream_keeps_the_proportions_of_unequal_files(tmp_path, location):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for name, count in enumerate((1000, 10)):
            file = tmp_path / f"{name}.jsonl"
            file.write_text(f'{{"n": {name}.0}}\n' * count)
            archive.add(file, file.name)
    with serve(tmp_path) as (url, _):
        files = f"{url}/{{0,1}}.jsonl" if location == "remote" else f"{tmp_path}/all.tar::*.jsonl"
        stream = Stream(Corpus.records(files, {"n": "n"})).endless(1010)
        assert Counter(s["n"] for s in Loader(stream, num_workers=2)) == {0: 1000, 1: 10}


def test_remote_files_of_one_size_are_each_read_by_one_lane(tmp_path, monkeypatch):
    expected = write_numbered_shards(tmp_path, [40] * 4)
    reads = record_file_reads(monkeypatch)
    with serve(tmp_path) as (url, _):
        shards = f"{url}/{{000..003}}.tar"
        streams = (Stream.from_webdataset(shards, rank=r, world_size=2) for r in range(2))
        assert (sorted(s["cls"] for rank_samples in streams for s in rank_samples), len(reads)) == (
            expected,
            4,
        )


def test_version_1_state_resumes_without_remote_file_sizes(tmp_path):
    write_numbered_shards(tmp_path, [9, 3])
    state = {
        "version": 1,
        "epoch": 0,
        "progress": [[1, 2, 1, 3]],
        "stream": "2 files 870c6062daa32bf2, seed 0",
    }
    with serve(tmp_path) as (url, _):
        loader = Loader(Stream.from_webdataset(f"{url}/{{000..001}}.tar"), num_workers=2)
        loader.load_state_dict(state)
        assert [sample["cls"] for sample in loader] == [1001, 2, 1002, 3, 7, 4, 8, 5, 6]
