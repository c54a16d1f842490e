"""Small files that decompress to far more data, read under a memory limit."""

import gzip
import io
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.processes import run_process, start_fork_server
from tests.support import make_pairs, write_samples

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
# The program imports these before it sets its limit.
PRELOADED_MODULES = (
    "numpy",
    "torch",
    "pyarrow.parquet",
    "shardstream.ingest.corpus",
    "shardstream.read.dataset",
    "shardstream.stream.stream",
    "shardstream.write.writer",
)
MEMORY_LIMIT_PROGRAM = """
import re, resource, sys
import pyarrow.parquet
from shardstream import *
used = int(re.findall(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + {megabytes} * 10**6,) * 2)
path = sys.argv[1]
try:
    print({expression})
except ShardstreamError as error:
    print(error)
"""


def run_with_memory_limit(expression, path, megabytes=500):
    program = MEMORY_LIMIT_PROGRAM.format_map(locals())
    env = {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # Arrow's own reserves a gigabyte at once
    python = start_fork_server(PRELOADED_MODULES, **env)
    return run_process(python, "-c", program, path, env=env).stdout


@pytest.mark.parametrize("encoding", ["dictionary", "after a null", "prefixes", "arrow"])
def test_one_long_string_in_every_row_is_read_a_few_rows_at_a_time(tmp_path, encoding):
    indices = pa.array([None if encoding == "after a null" else 0] + [1] * 2000, pa.int32())
    table = pa.table({"a": pa.DictionaryArray.from_arrays(indices, ["x", "y" * 500_000])})
    file = tmp_path / ("a.arrow" if encoding == "arrow" else "a.parquet")
    if encoding == "arrow":
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write(table)
    else:
        prefixes = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
        pq.write_table(
            table, file, store_schema=False, **prefixes if encoding == "prefixes" else {}
        )
    assert file.stat().st_size < 2 * 10**6
    assert (
        run_with_memory_limit("sum(map(len, Corpus.records(path, {'src': 'a'})))", file) == "2001\n"
    )


def write_tar(file, members):
    with tarfile.open(file, "w") as tar:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file


def test_a_member_that_inflates_past_the_limit_is_rejected(tmp_path):
    packed = gzip.compress(b"[" + b"[]," * 10**6) + gzip.compress(b"[]," * 10**6) * 200
    file = write_tar(tmp_path / "a.tar", [(f"{n}.json.gz", packed) for n in range(2)])
    for reader in ("Corpus.records(path)", "Stream.from_webdataset(path)"):
        assert "more than the limit of 16,777,216 bytes" in run_with_memory_limit(
            f"list({reader})", file
        )


def test_many_members_that_each_inflate_within_the_limit_are_read_in_turn(tmp_path):
    packed = gzip.compress(b'{"a": "' + b"x" * 10**7 + b'"}')
    file = write_tar(tmp_path / "a.tar", [(f"{n}.json.gz", packed) for n in range(70)])
    assert (
        run_with_memory_limit("sum(map(len, Corpus.records(path, {'src': 'json.gz.a'})))", file)
        == "70\n"
    )


@pytest.mark.parametrize(
    "member_type", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.REGTYPE]
)
def test_a_huge_header_or_json_member_is_rejected(tmp_path, member_type):
    header = tarfile.TarInfo("0.json")
    header.type, header.size = member_type, 900 * 2**20
    (file := tmp_path / "a.tgz").write_bytes(
        gzip.compress(header.tobuf(tarfile.USTAR_FORMAT)) + gzip.compress(bytes(2**20)) * 901
    )
    readers = ["Corpus.records(path, format='webdataset')"]
    for reader in readers + ["Corpus.parallel(path)"] * (member_type != tarfile.REGTYPE):
        assert "943,718,400 bytes, and the limit is" in run_with_memory_limit(
            f"list({reader})", file
        )


def test_one_very_long_sample_needs_little_memory_to_open(tmp_path):
    write_samples(tmp_path, [*make_pairs(50), {"src": np.ones(16_000_000, np.uint8), "tgt": [1]}])
    expression = """[
        len(ShardDataset(path)),
        len(ShardDataset(path, batch_size=17)),
        ShardDataset(path, max_tokens=512, max_length=64).num_truncated,
        ShardDataset(Mix({"a": path}), max_tokens=512, max_length=64, too_long="drop").num_dropped,
        len(RandomAccessDataset(path, max_length=64, too_long="drop")),
    ]"""
    assert run_with_memory_limit(expression, tmp_path, 60) == "[51, 3, 1, 1, 50]\n"
    assert "takes 16,000,000 tokens" in run_with_memory_limit(
        "ShardDataset(path, max_tokens=512)", tmp_path, 60
    )
    info = "__import__('shardstream.cli.info').cli.info.info(path)"
    assert "longest 16,000,000" in run_with_memory_limit(info, tmp_path, 60)
    rows = "sum(len(b.indices) for b in ShardDataset(path, max_tokens=512, max_length=64))"
    assert run_with_memory_limit(rows, tmp_path) == "51\n"
