"""Servers that are down, slow or strict, through each client."""

import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import pytest

from shardstream import Retries, ShardDataset, StorageError
from tests.hub import REPO, run_hub
from tests.processes import get_preloaded_python
from tests.proxy import RESET, get_endpoint, make_s3_error, run_proxy, with_proxy_endpoint
from tests.servers import HOST, KEY, SECRET, find_free_ports, serve
from tests.support import assert_each_once, make_pairs, read_samples, write_samples

on_moto = pytest.mark.parametrize("server", ["moto"], indirect=True)
PAIRS = make_pairs(20)


@pytest.fixture(params=["http", "hf", "moto", "gcs_emulator", "azurite"])
def remote_dataset(request, tmp_path, start_server):
    """A dataset's URL, its `storage_options` keyword, and the proxy in front of it."""
    if request.param == "hf":
        with run_hub() as (hub, proxy):
            access = {"storage_options": hub.options}
            yield write_samples(f"hf://{REPO}", PAIRS, **access), access, proxy
    elif request.param == "http":
        with serve(write_samples(tmp_path, PAIRS)) as (url, _), run_proxy(url) as proxy:
            yield proxy.url, {}, proxy
    else:
        root, options = start_server(request.param)
        with run_proxy(get_endpoint(options)) as proxy:
            url = write_samples(
                f"{root}/{tmp_path.name}", PAIRS, storage_options=options, mode="overwrite"
            )
            yield url, {"storage_options": with_proxy_endpoint(options, proxy)}, proxy


def start_outage(proxy, clock, seconds, response):
    deadline = clock.now() + seconds
    answer_normally = proxy.answer
    proxy.answer = lambda request: response if clock.now() < deadline else answer_normally(request)


@pytest.mark.parametrize("response", [(503, {}, b""), (429, {}, b""), RESET], ids=str)
def test_outage_of_14_minutes_is_retried_and_logged(remote_dataset, clock, response, caplog):
    url, access, proxy = remote_dataset
    dataset = ShardDataset(url, **access, retries=Retries(pause_seconds=2))
    start_outage(proxy, clock, 14 * 60, response)
    assert_each_once(dataset, 20)
    assert sum(clock) > 13 * 60
    assert 1 <= caplog.text.count("Trying again") <= 15


@pytest.mark.parametrize("fault", ["503", "429", "reset", "incomplete body"])
def test_clients_add_no_retries(remote_dataset, clock, fault):
    url, access, proxy = remote_dataset
    dataset = ShardDataset(url, **access, retries=Retries(attempts=3))
    answer_normally = proxy.answer

    def fail_shard_requests(request):
        if "shard-" not in request.path:
            return answer_normally(request)
        if fault == "reset":
            return RESET
        if fault.isdecimal():
            return int(fault), {}, b""
        status, headers, body = answer_normally(request)
        return status, {**headers, "content-length": len(body)}, [body[:9], RESET]

    proxy.answer = fail_shard_requests
    with pytest.raises(StorageError, match="shard-"):
        list(dataset)
    requests_per_attempt = 1
    if fault == "reset" and url.startswith(("http:", "s3:", "az:")):
        requests_per_attempt = 2  # aiohttp resends once, in case a pooled connection was stale
    if fault == "incomplete body" and url.startswith("az:"):
        requests_per_attempt = 3  # a constant in Azure's client
    paths = [request.path for request in proxy.requests if request.method == "GET"]
    assert sum("shard-" in path for path in paths) == 3 * requests_per_attempt


def test_retries_end_after_15_minutes_by_default(corpus, clock):
    with serve(corpus, status=503) as (url, _):  # noqa: SIM117
        with pytest.raises(StorageError, match=r"manifest.json: 503.* in 15 minutes"):
            ShardDataset(url)
    assert 870 < sum(clock) <= 900


@on_moto
def test_write_survives_an_outage(proxied, clock):
    url, access, proxy = proxied
    start_outage(proxy, clock, 60, make_s3_error(500, "InternalError"))
    assert read_samples(write_samples(url, PAIRS, **access), **access) == PAIRS


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(remote_dataset, clock, as_date):
    url, access, proxy = remote_dataset
    dataset = ShardDataset(url, **access)
    retry_date = formatdate(time.time() + 120, usegmt=True)
    start_outage(proxy, clock, 30, (429, {"Retry-After": retry_date if as_date else "120"}, b""))
    assert_each_once(dataset, 20)
    assert len(clock) == 1
    assert 60 < clock[0] <= 120


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az", "hf"])
def test_closed_port_fails_immediately(scheme, clock):
    address = f"http://{HOST}:{find_free_ports(1)[0]}"
    connection_string = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={address}/dummy"
    url, options = {
        "http": (address, {}),
        "s3": ("s3://bucket/a", {"key": KEY, "secret": SECRET, "endpoint_url": address}),
        "gs": ("gs://bucket/a", {"token": "anon", "project": "dummy", "endpoint_url": address}),
        "az": ("az://bucket/a", {"connection_string": connection_string}),
        "hf": (f"hf://{REPO}", {"token": "dummy", "endpoint": address}),
    }[scheme]
    with pytest.raises(StorageError, match=r"manifest\.json"):
        ShardDataset(url, storage_options=options)
    assert sum(clock) < 2


def test_connection_failure_after_a_response_counts_as_an_outage(corpus, clock):
    with serve(corpus) as (url, _):
        dataset = ShardDataset(url, retries=Retries(outage_seconds=100))
    with pytest.raises(StorageError, match=r"tried .* in 2 minutes"):
        list(dataset)
    assert sum(clock) > 90


@on_moto
def test_expired_credentials_are_read_again(proxied, clock, tmp_path, monkeypatch):
    url, access, proxy = proxied
    write_samples(url, PAIRS, **access)

    def save_credentials(key):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy"
        )

    def reject_expired_key(request):
        if len(clock) == 3:  # the job that renews them is a little late
            save_credentials("dummy-new")
        if "dummy-old" in request.headers["Authorization"]:
            return make_s3_error(400, "ExpiredToken", "The token has expired.")
        return request.send()

    save_credentials("dummy-old")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    dataset = ShardDataset(url, storage_options={"endpoint_url": proxy.url})
    proxy.answer = reject_expired_key
    assert_each_once(dataset, 20)
    assert "dummy-new" in proxy.requests[-1].headers["Authorization"]


def test_slow_body_that_makes_progress_is_fetched_once(remote_dataset):
    url, access, proxy = remote_dataset
    dataset = ShardDataset(url, **access, retries=Retries(timeout_seconds=1))
    answer_normally = proxy.answer

    def iter_slowly(body):
        for index in range(25):
            time.sleep(0.05)
            yield body[index * len(body) // 25 : (index + 1) * len(body) // 25]

    def answer_slowly(request):
        status, headers, body = answer_normally(request)
        headers = {**headers, "content-length": len(body)}
        if "shard-" in request.path:
            return status, headers, iter_slowly(body)
        return status, headers, body

    proxy.answer = answer_slowly
    proxy.requests.clear()
    assert_each_once(dataset, 20)
    assert sum("shard-" in request.path for request in proxy.requests) == 1


def test_stalled_body_is_retried(remote_dataset):
    url, access, proxy = remote_dataset
    dataset = ShardDataset(url, **access, retries=Retries(timeout_seconds=0.5))
    answer_normally = proxy.answer
    has_finished = threading.Event()

    def stall_once(request):
        status, headers, body = answer_normally(request)
        if "shard-" not in request.path:
            return status, headers, body
        proxy.answer = answer_normally
        return status, {**headers, "content-length": len(body)}, iter_start_then_stall(body)

    def iter_start_then_stall(body):
        yield body[:9]
        has_finished.wait(200)

    proxy.answer = stall_once
    assert_each_once(dataset, 20)
    has_finished.set()


PROGRAM_PREAMBLE = """
import signal, sys
from torch.utils.data import DataLoader
from shardstream import Corpus, Loader, Retries, ShardDataset, Stream, Writer
signal.signal(signal.SIGINT, signal.default_int_handler)
url = sys.argv[1]
keywords = {"retries": Retries(timeout_seconds=999)}
open_dataset = lambda: ShardDataset(url, max_tokens=99, **keywords)
"""
PROGRAMS = {
    "loop": "loop = iter(open_dataset()); list(loop)",
    "Loader": "loop = iter(Loader(open_dataset())); list(loop)",
    "workers": "list(Loader(open_dataset(), num_workers=2))",
    "stream": "list(Loader(Stream.from_webdataset(url + '/shard-0.tar', **keywords)))",
    "write": "Writer('out').write_all(Corpus.parallel(url + '/shard-0.txt', **keywords))",
}


@pytest.mark.parametrize(
    ("program", "fault"), [*((program, "stall") for program in PROGRAMS), ("Loader", "503")]
)
def test_ctrl_c_interrupts_a_wait_for_storage(corpus, tmp_path, program, fault):
    is_waiting = threading.Event()
    has_finished = threading.Event()

    def fail_shard_requests(request):
        if "shard-" not in request.path:
            return request.send()
        is_waiting.set()
        if fault == "503" or has_finished.wait(200):
            return 503, {"Retry-After": "600"}, b""
        return RESET

    with serve(corpus) as (url, _), run_proxy(url) as proxy:
        proxy.answer = fail_shard_requests
        # Only a new interpreter finalizes at exit, so one case pays for the imports.
        python = sys.executable if fault == "503" else get_preloaded_python(PROGRAM_PREAMBLE)
        command = [python, "-c", PROGRAM_PREAMBLE + PROGRAMS[program], proxy.url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as child:
            try:
                assert is_waiting.wait(100)
                child.send_signal(signal.SIGINT)
                assert child.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")
            finally:
                child.kill()
                has_finished.set()
