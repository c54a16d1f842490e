import os
import uuid
from contextlib import ExitStack
from functools import cache

import pytest

from shardstream.storage.clients import open_file_system
from tests import servers
from tests.proxy import get_endpoint, run_proxy, with_proxy_endpoint

PROGRAMS = {"seaweedfs": "SHARDSTREAM_TEST_SEAWEEDFS", "azurite": "SHARDSTREAM_TEST_AZURITE"}


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """A function that returns a server's URL and options. It starts each one once."""
    with ExitStack() as stack:

        @cache
        def start(name):
            variable = PROGRAMS.get(name)
            if variable and variable not in os.environ:
                pytest.skip(f"{variable} does not name the server's program")
            directory = tmp_path_factory.mktemp(name)
            program = os.environ.get(variable or "")
            return stack.enter_context(getattr(servers, f"run_{name}")(directory, program))

        yield start


@pytest.fixture(params=["moto", "seaweedfs", "gcs_emulator", "azurite"])
def server(request, start_server):
    return start_server(request.param)


@pytest.fixture
def store(server):
    """A fresh URL, its `storage_options` keyword, and a file system for direct access."""
    root_url, options = server
    url = f"{root_url}/{uuid.uuid4().hex}"
    fs, _ = open_file_system(url, options, 30)
    return url, {"storage_options": options}, fs


@pytest.fixture
def proxied(store):
    """The same URL, a `storage_options` keyword that points to a proxy, and that proxy."""
    options = store[1]["storage_options"]
    with run_proxy(get_endpoint(options)) as proxy:
        yield store[0], {"storage_options": with_proxy_endpoint(options, proxy)}, proxy
