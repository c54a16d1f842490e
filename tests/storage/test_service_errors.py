"""Errors that are specific to one service or its client."""

import json
import sys

import pytest

from shardstream import ShardDataset, StorageError, Writer
from shardstream.storage.opening import Storage
from tests.processes import run_process
from tests.proxy import run_proxy
from tests.support import write_samples

on_azurite = pytest.mark.parametrize("server", ["azurite"], indirect=True)


def make_azure_conflict(code):
    body = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>"
    return 409, {"x-ms-error-code": code, "Content-Type": "application/xml"}, body.encode()


@on_azurite
@pytest.mark.parametrize("code", ["PublicAccessNotPermitted", "BlobArchived", "ContainerDisabled"])
def test_azure_conflict_fails_immediately_with_its_code(proxied, clock, code):
    url, access, proxy = proxied
    directory = Storage(access["storage_options"]).open_directory(url)
    proxy.answer = lambda request: make_azure_conflict(code)
    operations = [
        lambda: ShardDataset(url, **access),
        directory.list_file_sizes,
        lambda: directory.create("a", b"1"),
        lambda: directory.replace("a", b"1"),
        lambda: directory.delete("a"),
    ]
    for operation in operations:
        with pytest.raises(StorageError, match=code):
            operation()
    assert not clock


@pytest.mark.parametrize("server", ["gcs_emulator", "azurite"], indirect=True)
def test_401_on_a_write_to_a_readable_store_fails_immediately(proxied, clock):
    url, access, proxy = proxied
    write_samples(url, [{"src": [1]}], **access)
    proxy.answer = lambda request: request.send() if request.method == "GET" else (401, {}, b"")
    with pytest.raises(StorageError):
        Writer(url, mode="append", **access)
    assert sum(clock) < 1


@pytest.mark.parametrize("cancel_status", [410, 404, 499])
def test_a_gcs_upload_restarts_after_410(clock, cancel_status):
    data = bytes(50 * 2**20)  # the smallest size for which gcsfs makes a resumable upload
    upload_ids = []
    stored_sizes = []

    def handle_request(request):
        if "upload_id" not in request.path:
            upload_ids.append(len(upload_ids))
            return 200, {"Location": f"{proxy.url}/upload?upload_id={upload_ids[-1]}"}, b""
        if request.method == "DELETE":
            return cancel_status, {}, b""
        if "upload_id=0" in request.path:
            return 410, {}, b""
        stored_sizes.append(len(request.body))
        return 200, {}, json.dumps({"size": len(request.body)}).encode()

    with run_proxy("") as proxy:
        proxy.answer = handle_request
        options = {"token": "anon", "project": "dummy", "endpoint_url": proxy.url}
        assert Storage(options).open_directory("gs://bucket/data").create("shard", data)
    assert upload_ids == [0, 1]
    assert stored_sizes == [len(data)]


OPEN_AZURE = """
import tempfile
directory = tempfile.TemporaryDirectory()  # creates a finalizer before fsspec is imported
from shardstream.storage.clients import open_file_system
connection = "AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint=http://127.0.0.1:1/dummy"
open_file_system("az://bucket/data", {"connection_string": connection}, 5)
"""


def test_a_program_that_used_azure_exits_with_no_traceback():
    assert "Traceback" not in run_process(sys.executable, "-c", OPEN_AZURE).stderr
