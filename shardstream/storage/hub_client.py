"""Timeouts and retries of huggingface_hub, whose API has no parameters for most of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

lazy import httpx2
lazy from huggingface_hub import constants, get_session

# httpcore2 raises OverflowError if it opens a connection with a timeout above about 24 days.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
_timeout_seconds: ContextVar[float | None] = ContextVar("hub_timeout_seconds", default=None)


class HubRequestError(Exception):
    """A failure that huggingface_hub does not catch, and so does not retry."""

    def __init__(self, message: str, response: httpx2.Response | None = None) -> None:
        super().__init__(message)
        self.response = response


def clamp_hub_timeouts() -> None:
    """Limit the timeouts from the environment. They override the arguments of a download."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


@contextmanager
def limit_hub_requests(timeout_seconds: float) -> Iterator[None]:
    """Give each request of huggingface_hub in this context a timeout and a single attempt.

    The shared client is kept, since the user may have configured it. Requests from other
    contexts are not affected.
    """
    client: Any = get_session()
    # The wrapper is installed once, and does nothing outside this context.
    if getattr(client.send, "func", None) is not _send_once:
        client.send = partial(_send_once, client.send)
    token = _timeout_seconds.set(min(timeout_seconds, _MAX_TIMEOUT_SECONDS))
    try:
        yield
    finally:
        _timeout_seconds.reset(token)


def _send_once(send: Any, request: httpx2.Request, **options: Any) -> Any:
    timeout_seconds = _timeout_seconds.get()
    if timeout_seconds is None:
        return send(request, **options)
    request.extensions["timeout"] = httpx2.Timeout(timeout_seconds).as_dict()
    try:
        response = send(request, **options)
    except httpx2.TransportError as error:
        raise HubRequestError(str(error) or type(error).__name__) from error
    status = response.status_code
    if status in (408, 429) or status >= 500:
        response.close()
        raise HubRequestError(f"{status} {response.reason_phrase}", response)
    return response
