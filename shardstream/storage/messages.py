"""Error messages for storage failures, with credentials redacted."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardstream.errors import ShardstreamError, StorageError

_PACKAGE_BY_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp"),
}
_SECRET_OPTION = re.compile("secret|token|password|key|credential|connection|auth", re.IGNORECASE)
# A shorter value, such as the token "anon", is no secret, and would match ordinary words.
_MIN_SECRET_LENGTH = 5


def redact_secrets(text: str) -> str:
    """Remove the user, the password and the query string from every URL in `text`."""
    text = re.sub(r"://([^/\s]*|[^/\s:]+:\S*)@", "://", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def _iter_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _iter_secrets(value)
        elif isinstance(value, str) and _is_secret(name, value):
            yield value


def _is_secret(name: str, value: str) -> bool:
    return len(value) >= _MIN_SECRET_LENGTH and bool(_SECRET_OPTION.search(name))


def _describe_error(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    """Return why a request for `url` failed, without the secrets in `url` and `options`."""
    package = _PACKAGE_BY_SCHEME.get(url.partition("://")[0])
    # fsspec wraps the error. Any other ImportError is about a package that is installed.
    is_missing = any(isinstance(cause, ModuleNotFoundError) for cause in (error, error.__cause__))
    if package and is_missing:
        return f"a package is missing. Install it with: pip install {package}"
    if isinstance(error, FileNotFoundError):
        return "No such file"

    reason = redact_secrets(getattr(error, "strerror", None) or str(error))
    query = url.partition("?")[2]
    if query and "://" in url:
        reason = reason.replace(query, "***")
    for secret in _iter_secrets(options):
        reason = reason.replace(secret, "***")
    notes = getattr(error, "__notes__", ())
    return ". ".join([reason.rstrip(".") or type(error).__name__, *notes])


@contextmanager
def wrap_storage_errors(
    action: str,
    url: str,
    options: Mapping[str, Any],
    error_type: type[ShardstreamError] = StorageError,
    remedy: str = "",
) -> Iterator[None]:
    """Report any error other than a `ShardstreamError` as "Cannot `action`", with its reason.

    Args:
        action: What was attempted, such as "read data/manifest.json".
        url: The location that is accessed. Its credentials are redacted from the reason.
        options: The storage options. Their secret values are redacted too.
        error_type: The type to raise.
        remedy: The `remedy` of the raised error.
    """
    try:
        yield
    except ShardstreamError:
        raise
    # Each backend, codec and parser raises its own types.
    except Exception as error:
        reason = _describe_error(error, url, options)
        # The original error is not chained, because it may quote a signed URL.
        raise error_type(f"Cannot {action}: {reason}.", remedy=remedy) from None
