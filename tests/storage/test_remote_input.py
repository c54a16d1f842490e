"""Reading corpora and third-party shards from URLs."""

import gzip
import os
import random
import re
import struct
import threading
import time
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.http import HTTPFileSystem

from shardstream import Corpus, InputError, ShardDataset, Stream
from shardstream.storage.opening import Storage
from tests import servers
from tests.processes import run_cli, run_process
from tests.proxy import RESET, run_proxy
from tests.support import assert_each_once, read_corpus_rows, write_samples

on_moto = pytest.mark.parametrize("server", ["moto"], indirect=True)
LINES = [random.Random(seed).randbytes(40).hex() for seed in range(5000)]
TEXT = "\n".join(LINES).encode()
ROWS = [(line,) for line in LINES]


def truncate_responses(proxy, extra_headers):
    """Reset five responses after 50 kB, and return the list of their requests' ranges."""
    truncated_ranges = []

    def iter_start_then_reset(body):
        for chunk in (body[:50_000], RESET):
            # A reset also discards what the client has not yet read.
            time.sleep(0.05)
            yield chunk

    def truncate_response(request):
        status, headers, body = request.send()
        headers |= extra_headers
        if len(body) <= 50_000 or request.method == "HEAD" or len(truncated_ranges) == 5:
            return status, headers, body
        truncated_ranges.append(request.headers.get("Range"))
        return status, headers, iter_start_then_reset(body)

    proxy.answer = truncate_response
    return truncated_ranges


@pytest.mark.parametrize("name", ["a.txt", "a.gz"])
@pytest.mark.parametrize(("ranges", "etag"), [(True, True), (True, False), (False, True)])
def test_download_resumes_after_resets(tmp_path, clock, name, ranges, etag):
    (tmp_path / name).write_bytes(gzip.compress(TEXT, 0) if name == "a.gz" else TEXT)
    with servers.serve(tmp_path, ranges) as (url, requests), run_proxy(url) as proxy:
        truncated_ranges = truncate_responses(proxy, {"ETag": '"1"'} if etag else {})
        assert read_corpus_rows(Corpus.parallel(f"{proxy.url}/{name}")) == ROWS
    assert len(truncated_ranges) == 5
    # With no ETag, the start is read again and compared.
    assert bool(re.match(r"bytes=[1-9]", requests[-1][1] or "")) == etag


@pytest.mark.parametrize("etag", [True, False])
def test_download_raises_if_the_file_changes(tmp_path, clock, etag):
    (tmp_path / "a.txt").write_bytes(TEXT)
    with servers.serve(tmp_path) as (url, _), run_proxy(url) as proxy:

        def iter_start_then_change(body):
            yield body[:50_000]
            has_read.wait(60)
            (tmp_path / "a.txt").write_bytes(TEXT[::-1])
            proxy.answer = lambda request: send_with_etag(request, '"2"')
            yield RESET

        def send_with_etag(request, tag):
            status, headers, body = request.send()
            if etag:
                headers["ETag"] = tag
            return status, headers, body

        def send_first_version(request):
            status, headers, body = send_with_etag(request, '"1"')
            return status, headers, iter_start_then_change(body)

        has_read = threading.Event()
        proxy.answer = send_first_version
        with Storage().open_remote(f"{proxy.url}/a.txt").open() as file:
            assert file.read(9) == TEXT[:9]
            has_read.set()
            with pytest.raises(InputError, match="changed while it was being read"):
                file.read()


def test_a_download_has_no_limit_on_its_total_time():
    fs, _ = Storage().open_remote(f"http://{servers.HOST}/a").locate("", 5)
    assert isinstance(fs, HTTPFileSystem)
    assert fs.client_kwargs["timeout"].total is None
    assert fs.client_kwargs["timeout"].sock_read == 5


@pytest.mark.parametrize("status", [403, 404, 503])
def test_error_reports_the_response_status(tmp_path, clock, status):
    with servers.serve(tmp_path, status=status) as (url, _):
        for reader in (Corpus.parallel(f"{url}/a.txt"), Stream.from_webdataset(f"{url}/a.tar")):
            with pytest.raises(
                InputError, match="No such file" if status == 404 else f": {status}"
            ):
                list(reader)
    assert (sum(clock) > 1700) == (status == 503)


def test_object_read_survives_failures_and_detects_a_change(proxied, store, clock):
    url, access, proxy = proxied
    store[2].pipe_file(f"{url}/a.txt", TEXT)
    faults = cycle([RESET, (503, {}, b""), None])
    proxy.answer = lambda request: next(faults) or request.send()
    assert read_corpus_rows(Corpus.parallel(f"{url}/a.txt", **access)) == ROWS
    assert clock
    with Storage(access["storage_options"]).open_remote(f"{url}/a.txt").open() as file:
        assert file.read(9) == TEXT[:9]
        store[2].pipe_file(f"{url}/a.txt", TEXT[::-1])
        with pytest.raises(InputError, match="changed while it was being read"):
            file.read()


def test_parquet_is_read_from_an_object_store(store):
    url, access, fs = store
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"a": LINES}), sink, row_group_size=999)
    fs.pipe_file(f"{url}/a.parquet", sink.getvalue().to_pybytes())
    assert read_corpus_rows(Corpus.records(f"{url}/*.parquet", {"src": "a"}, **access)) == ROWS


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx", "?key=a.bin", ".bin?key=a.bin"])
def test_fairseq_files_are_read_over_http(tmp_path, suffix):
    sizes = np.arange(1, 900)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(sizes))
    (tmp_path / "a.de.idx").write_bytes(header + sizes.astype("i4").tobytes() + bytes(8 * 899))
    np.repeat(sizes, sizes).astype("u2").tofile(tmp_path / "a.de.bin")
    with servers.serve(tmp_path) as (url, _):
        assert read_corpus_rows(Corpus.parallel(f"{url}/a.de{suffix}")) == [
            ([size] * size,) for size in sizes.tolist()
        ]


def test_a_glob_keeps_the_host_and_the_login(tmp_path):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / f"in/{name}.txt").write_text(name)
    authorizer = DummyAuthorizer()
    authorizer.add_user("me", "dummy", str(tmp_path))
    server = FTPServer(
        (servers.HOST, 0), type("Handler", (FTPHandler,), {"authorizer": authorizer})
    )
    should_stop = threading.Event()
    root = f"ftp://me:dummy@{servers.HOST}:{server.address[1]}/in"

    def run_server():
        while not should_stop.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    threading.Thread(target=run_server).start()
    try:
        # Checked first, since a URL with no host would lead elsewhere.
        assert sorted(Storage().open_remote(f"{root}/*.txt").glob()) == [
            f"{root}/a.txt",
            f"{root}/b.txt",
        ]
        assert read_corpus_rows(Corpus.parallel(f"{root}/*.txt")) == [("a",), ("b",)]
    finally:
        should_stop.set()


def test_nginx_with_gzip_serves_a_dataset_and_a_corpus(tmp_path, pairs):
    program = os.environ.get("SHARDSTREAM_TEST_NGINX")
    if not program:
        pytest.skip("SHARDSTREAM_TEST_NGINX does not name the server's program")
    root = write_samples(tmp_path / "root", pairs[:500])
    write_samples(root, pairs[500:], mode="append")
    (root / "a.txt").write_bytes(TEXT)
    with servers.run_nginx(tmp_path, program, root) as url:
        assert_each_once(ShardDataset(url, max_tokens=200), 503)
        assert_each_once(ShardDataset(f"{url}/shard-0001-000000.tar.zst"), 500)
        assert "none damaged" in run_cli("verify", url).stdout
        assert read_corpus_rows(Corpus.parallel(f"{url}/a.txt")) == ROWS


def test_a_file_from_zstd_long_is_read(tmp_path):
    run_process("zstd", "--long=31", "-o", tmp_path / "a.zst", stdin=TEXT.decode())
    assert read_corpus_rows(Corpus.parallel(tmp_path / "a.zst")) == ROWS
