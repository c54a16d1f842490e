"""Selecting the `Directory` subclass for a URL."""

import os
import re
from collections.abc import Mapping
from typing import Any

from fsspec.core import url_to_fs

from shardstream.storage.directory import HTTP_SCHEMES, Directory, Location
from shardstream.storage.local import LocalDirectory
from shardstream.storage.messages import redact_secrets
from shardstream.storage.remote import RemoteDirectory
from shardstream.storage.retries import Retries, ServerState

# Local datasets should not wait for the imports of these clients.
lazy from shardstream.storage.http import HttpDirectory
lazy from shardstream.storage.hub import HubDirectory, HubLocation


class Storage:
    """Opens directories. Those on the same host share a `ServerState`.

    Args:
        options: The storage options for fsspec.
        retries: The retry policy for remote requests.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, retries: Retries | None = None
    ) -> None:
        self.options = dict(options or {})
        self._retries = retries or Retries()
        self._servers: dict[str, ServerState] = {}

    def open_directory(self, location: Location) -> Directory:
        """Return the directory at the path or URL `location`, without accessing it."""
        url = os.fspath(location)
        if "://" in url and not url.startswith(("file://", "local://")):
            return self.open_remote(url)
        return LocalDirectory(url, url_to_fs(url)[1])

    def open_remote(self, url: str) -> RemoteDirectory:
        """Return the remote directory, file or glob at `url`, without accessing it."""
        directory_type = RemoteDirectory
        if url.startswith(HTTP_SCHEMES):
            directory_type = HttpDirectory
        elif url.startswith("hf://buckets/"):
            directory_type = HubLocation
        elif url.startswith("hf://"):
            directory_type = HubDirectory
        host = re.sub(r"(://[^/]*).*", r"\1", redact_secrets(url))
        server = self._servers.setdefault(host, ServerState(host))
        return directory_type(url, self.options, self._retries, server)
