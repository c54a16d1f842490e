"""Classifying a client's error. Each library has its own types, and wraps those of others."""

import errno
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from shardstream.errors import ShardstreamError

_PERMANENT_ERRORS = (
    ShardstreamError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    NotADirectoryError,
    IsADirectoryError,
    ImportError,
    NotImplementedError,
    TypeError,
)
# The clients are optional dependencies, so their error types are matched by class name.
_PERMANENT_NAMES = re.compile(
    "NoCredential|Authentication|Certificate|ParamValidation|InvalidUrl|OfflineMode"
)
_UNREACHABLE_NAMES = re.compile("Connector|Connect(ion)?Timeout|ConnectError|EndpointConnection")
_NETWORK_NAMES = re.compile(
    "Connect|Timeout|Payload|IncompleteRead|Protocol|Network|Transport|ResponseParser"
)
_UNREACHABLE_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_INVALID_CREDENTIALS = re.compile("InvalidAccessKeyId|SignatureDoesNotMatch|InvalidToken")
_MAX_CAUSE_DEPTH = 10


class UploadExpiredError(Exception):
    """The server has dropped a resumable upload, which must restart from its first byte."""


class RequestFailure:
    """The classification of one failed request.

    Attributes:
        error: What the client raised.
        status: The HTTP status of the response, or 0 if there was no response.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self._causes = list(_iter_causes(error))
        self.status, headers = _find_response(self._causes)
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._class_names = " ".join(
            base.__name__ for cause in self._causes for base in type(cause).__mro__
        )

    @property
    def is_denied(self) -> bool:
        return self.status in (401, 403) or isinstance(self.error, PermissionError)

    @property
    def is_expired(self) -> bool:
        """Whether the response says that the credentials have expired."""
        # S3 answers a HEAD request that has expired credentials with a 400 and no reason.
        is_rejected = self.is_denied or self.status == 400
        return is_rejected and bool(re.search(r"expired|\(400\)", self._messages.lower()))

    @property
    def may_be_expired(self) -> bool:
        """Whether it is a 401 that gives no reason. The Hub does say when a token has expired."""
        return self.status == 401 and "HfHubHTTPError" not in self._class_names

    @property
    def azure_conflict_code(self) -> str | None:
        """The error code of a 409 from Azure, such as `BlobArchived`. All are permanent."""
        if self.status != 409:
            return None
        return self._headers.get("x-ms-error-code")

    @property
    def may_be_missing(self) -> bool:
        """Whether access is denied although the credentials are valid."""
        if self.status == 401 or self.is_expired or _INVALID_CREDENTIALS.search(self._messages):
            return False
        return self.is_denied

    @property
    def is_unreachable(self) -> bool:
        """Whether no connection could be made, as with a wrong URL."""
        if self.status:
            return False
        return (
            bool(_UNREACHABLE_NAMES.search(self._class_names))
            or any(isinstance(cause, socket.gaierror) for cause in self._causes)
            or any(getattr(cause, "errno", None) in _UNREACHABLE_ERRNOS for cause in self._causes)
        )

    @property
    def is_outage(self) -> bool:
        """Whether it is a transient failure of the network or the server."""
        if self.azure_conflict_code:
            return False
        if isinstance(self.error, UploadExpiredError):
            return True
        if self.status >= 400:
            # S3 answers an idle upload with 400, which the client raises as a timeout.
            is_timeout = isinstance(self.error, TimeoutError)
            # 501 means that the server lacks a feature.
            is_server_error = self.status >= 500 and self.status != 501
            # S3 answers one of two concurrent create-only writes with 409.
            return is_timeout or is_server_error or self.status in (408, 409, 429)
        return self.is_unreachable or bool(_NETWORK_NAMES.search(self._class_names))

    @property
    def is_permanent(self) -> bool:
        """Whether the same request is certain to fail again."""
        return (
            isinstance(self.error, _PERMANENT_ERRORS)
            or bool(_PERMANENT_NAMES.search(self._class_names))
            or (self.status >= 400 and not self.is_outage)
        )

    @property
    def retry_after_seconds(self) -> float:
        """The delay that the server asks for, or 0."""
        # The Hub sends the remaining quota (r) and the seconds until it is reset (t). With quota
        # left, the 429 has another cause, which the reset does not end.
        exhausted_quota = re.search(r"\br=0\s*;\s*t=(\d+)", self._headers.get("ratelimit", ""))
        if self.status == 429 and exhausted_quota:
            return float(exhausted_quota[1])
        # Retry-After is either a number of seconds or a date.
        value = str(self._headers.get("retry-after", 0)).strip()
        with suppress(ValueError, OverflowError):
            if value.isdecimal():
                return float(value)
            return float(parsedate_to_datetime(value).timestamp() - time.time())
        return 0

    @property
    def _messages(self) -> str:
        return " ".join(map(str, self._causes))


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    # The depth is limited because a chain can be cyclic.
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _find_response(causes: Sequence[BaseException]) -> tuple[int, Mapping[str, Any]]:
    """Return the status and headers of the outermost error that has a response, or `(0, {})`."""
    for error in causes:
        response = getattr(error, "response", None)
        # botocore stores the response as a dict.
        if isinstance(response, dict):
            metadata = response.get("ResponseMetadata", {})
            return metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {})
        # gcsfs raises a plain OSError.
        if str(error).startswith("Forbidden"):
            return 403, {}
        # For a truncated body, aiohttp reports a status that the server did not send.
        if type(error).__module__ == "aiohttp.http_exceptions":
            continue
        for owner in (response, error):
            for attribute in ("status", "status_code", "code"):
                status = getattr(owner, attribute, None)
                if isinstance(status, int):
                    return status, getattr(owner, "headers", None) or {}
    return 0, {}
