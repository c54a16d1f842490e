"""`Retries`: the retry policy for remote requests."""

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Literal

from shardstream.errors import DamagedDataError, OptionError, validate_int
from shardstream.storage.failures import RequestFailure
from shardstream.storage.threads import check_stop, run_detached, sleep

Permission = Literal["read", "list", "write"]
_DEFAULT_OUTAGE_SECONDS = 15 * 60
# The default limits for errors that are not known to be transient, such as a refused connection
# to a server that has never answered.
_MAX_UNCLASSIFIED_SECONDS = 4
_MAX_UNCLASSIFIED_ATTEMPTS = 5
_MAX_CORRUPT_ATTEMPTS = 8
_LOG_AFTER_SECONDS = 2
_LOG_INTERVAL_SECONDS = 60
# Independent of the user's seeded generator, and different in each forked worker.
_jitter_rng = random.SystemRandom()
_logger = logging.getLogger("shardstream")


@dataclass
class ServerState:
    """The history of requests to one host, which distinguishes an outage from a wrong URL."""

    name: str
    has_answered: bool = False
    granted_permissions: set[Permission] = field(default_factory=set)
    last_log_time: float = -math.inf


@dataclass(frozen=True)
class Retries:
    """How remote requests are retried after a 5xx, a 429, a reset, a stall or corrupt data.

    Args:
        attempts: The maximum number of attempts for one request.
        timeout_seconds: How long the first attempt may make no progress. It doubles for the
            second attempt, and again for the third.
        pause_seconds: The pause after the first attempt. It doubles after each further one, up to
            50 times this value.
        outage_seconds: How long to keep retrying. By default 15 minutes, unless `attempts` is set.
    """

    attempts: int | None = None
    timeout_seconds: float = 5.0
    pause_seconds: float = 0.1
    outage_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.attempts is not None:
            validate_int("attempts", self.attempts, 1)
        # The comparison is negated so that a NaN timeout is rejected too.
        if not (self.timeout_seconds > 0 and min(self.pause_seconds, self._max_seconds) >= 0):
            raise OptionError(
                "timeout_seconds must be positive, and pause_seconds and outage_seconds must not "
                f"be negative, got {self}."
            )

    @property
    def _max_seconds(self) -> float:
        if self.outage_seconds is not None:
            return self.outage_seconds
        return math.inf if self.attempts else _DEFAULT_OUTAGE_SECONDS

    def run[T](
        self,
        request: Callable[[float], T],
        server: ServerState,
        renew_credentials: Callable[[], None],
        permission: Permission = "read",
    ) -> T:
        """Call `request` until it returns, or re-raise its last error.

        Args:
            request: Makes one attempt, with the timeout in seconds as its argument.
            server: The state of the host, which is updated.
            renew_credentials: Makes the next attempt read the credentials again.
            permission: The permission that `request` requires.
        """
        first_failure_time = math.inf
        failure_count = 0
        # The failures that are not part of an outage, and the duration of their attempts.
        unclassified_count = 0
        unclassified_seconds = 0.0
        while True:
            start_time = monotonic()
            timeout = self.timeout_seconds * 2 ** min(failure_count, 2)
            try:
                # A blocking client call cannot be interrupted, so it runs in another thread.
                result = run_detached(partial(request, timeout))
            except Exception as error:
                failure = RequestFailure(error)
                failure_count += 1
                first_failure_time = min(first_failure_time, monotonic())
                elapsed_seconds = monotonic() - first_failure_time
                pause = self._compute_backoff(failure_count)

                if isinstance(error, DamagedDataError):
                    # The server did answer, so it needs no time to recover.
                    pause = 0
                    unclassified_count += 1
                    should_retry = unclassified_count < (self.attempts or _MAX_CORRUPT_ATTEMPTS)
                elif failure.is_denied or failure.is_expired:
                    should_retry = _should_renew(failure, failure_count, server, permission)
                    if should_retry:
                        renew_credentials()
                elif failure.is_permanent:
                    # These two errors are regular responses, so the address is right.
                    server.has_answered |= isinstance(error, FileNotFoundError | FileExistsError)
                    raise
                elif failure.is_outage and (server.has_answered or not failure.is_unreachable):
                    should_retry = True
                else:
                    unclassified_count += 1
                    unclassified_seconds += monotonic() - start_time
                    should_retry = self.attempts is not None or (
                        unclassified_count < _MAX_UNCLASSIFIED_ATTEMPTS
                        and unclassified_seconds < _MAX_UNCLASSIFIED_SECONDS
                    )

                remaining_seconds = self._max_seconds - elapsed_seconds
                if not should_retry or failure_count == self.attempts or remaining_seconds <= 0:
                    if elapsed_seconds > _LOG_INTERVAL_SECONDS:
                        minutes = elapsed_seconds / 60
                        error.add_note(
                            f"It was tried {failure_count:,} times in {minutes:.0f} minutes"
                        )
                    raise
                pause = min(max(pause, failure.retry_after_seconds), remaining_seconds)
                check_stop()
                if elapsed_seconds + pause > _LOG_AFTER_SECONDS:
                    _log_retry(failure, server, remaining_seconds)
            else:
                server.has_answered = True
                server.granted_permissions.add(permission)
                return result
            sleep(pause)

    def _compute_backoff(self, failure_count: int) -> float:
        factor = min(2 ** min(failure_count - 1, 6), 50)
        # Jitter keeps the ranks and workers from retrying at the same moment.
        return self.pause_seconds * factor * _jitter_rng.uniform(0.5, 1)


def _should_renew(
    failure: RequestFailure, failure_count: int, server: ServerState, permission: Permission
) -> bool:
    """Return whether a denied request may succeed once the credentials are read again."""
    # Anyone can read a public dataset, which says nothing about a 401 on a write.
    was_granted = permission in server.granted_permissions
    is_expired = failure.is_expired or (failure.may_be_expired and was_granted)
    # Credentials that worked may have been replaced since, so any denial gets one retry.
    return server.has_answered and (is_expired or failure_count == 1)


def _log_retry(failure: RequestFailure, server: ServerState, remaining_seconds: float) -> None:
    if monotonic() - server.last_log_time < _LOG_INTERVAL_SECONDS:
        return
    server.last_log_time = monotonic()
    # The error's message may quote a signed URL.
    reason = f"status {failure.status}" if failure.status else type(failure.error).__name__
    limit = ""
    if remaining_seconds < math.inf:
        limit = f" for up to {remaining_seconds:,.0f} s more"
    _logger.warning("Requests to %s fail (%s). Trying again%s.", server.name, reason, limit)
