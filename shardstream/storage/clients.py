"""fsspec clients, configured with an inactivity timeout and with their built-in retries off."""

from collections.abc import Mapping
from typing import Any

from fsspec.config import conf
from fsspec.core import url_to_fs
lazy from aiohttp import ClientError, ClientTimeout
lazy from gcsfs.core import GCSFileSystem

from shardstream.integrations.adlfs import close_before_event_loop_stops, disable_client_retries
from shardstream.storage.failures import UploadExpiredError
from shardstream.storage.threads import CONCURRENT_REQUESTS


def open_file_system(url: str, options: Mapping[str, Any], timeout: float) -> tuple[Any, str]:
    """Return the file system of `url`, and the path of `url` in it.

    Args:
        url: A URL with a scheme.
        options: The user's storage options, which override the defaults that are set here.
        timeout: The seconds for which a request may make no progress.
    """
    scheme, _, path = url.partition("://")

    def merge_option(name: str, defaults: Mapping[str, Any], *schemes: str) -> dict[str, Any]:
        """Return the dict-valued option `name`, with the user's keys on top of `defaults`."""
        # `options` takes precedence over fsspec's configuration.
        for layer in (options, *(conf.get(alias, {}) for alias in reversed(schemes))):
            if layer.get(name):
                return {name: {**defaults, **layer[name]}}
        return {name: dict(defaults)}

    if scheme in ("s3", "s3a"):
        config = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": CONCURRENT_REQUESTS,
            "retries": {"max_attempts": 0},
        }
        merged = merge_option("config_kwargs", config, "s3", "s3a")
        # With a higher max_concurrency, s3fs requests an object's size before each read.
        fs, path = url_to_fs(url, **{"max_concurrency": 1, **options, **merged})
        # s3fs has a retry loop on top of botocore's. Its count includes the first attempt.
        fs.retries = 1
        return fs, path
    if scheme in ("http", "https"):
        # nginx ignores Range if it compresses the response.
        merged = merge_option("headers", {"Accept-Encoding": "identity"}, "http", "https")
        client_defaults = {"timeout": _make_inactivity_timeout(timeout)}
        merged |= merge_option("client_kwargs", client_defaults, "http", "https")
        return url_to_fs(url, **{"retries": 0, **options, **merged})  # type: ignore[no-any-return]
    if scheme in ("gs", "gcs"):
        session_defaults = {"middlewares": (_bypass_gcsfs_retries,)}
        merged = merge_option("session_kwargs", session_defaults, "gs", "gcs")
        keywords = {"requests_timeout": _make_inactivity_timeout(timeout), **options, **merged}
        # The default class opens a gRPC channel, and a fork after that crashes.
        return GCSFileSystem(**keywords), path.rstrip("/")
    if scheme in ("az", "abfs", "abfss"):
        timeouts = {"connection_timeout": timeout, "read_timeout": timeout}
        fs, path = url_to_fs(url, **{**timeouts, **options})
        close_before_event_loop_stops(fs)
        return disable_client_retries(fs), path
    return url_to_fs(url, **options)  # type: ignore[no-any-return]


def _make_inactivity_timeout(seconds: float) -> Any:
    # By default aiohttp aborts any request after five minutes, even one that makes progress.
    return ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)


async def _bypass_gcsfs_retries(request: Any, send: Any) -> Any:
    """An aiohttp middleware that raises failures as types that gcsfs does not catch.

    gcsfs would retry them for half a minute, and discard the `Retry-After` header.
    """
    try:
        response = await send(request)
        if response.status in (401, 408, 429) or response.status >= 500:
            response.raise_for_status()
        # An incomplete body must fail here too.
        await response.read()
    except ClientError as error:
        raise RuntimeError(str(error)) from error
    if response.status in (404, 410) and "upload_id" in request.url.query:
        raise UploadExpiredError(f"The resumable upload has expired (status {response.status})")
    return response
