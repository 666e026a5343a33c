"""Sends a request again after a failure that may pass. s3fs and gcsfs do this for themselves."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from time import sleep
from typing import NamedTuple, TypeVar

import tenacity

from tensorcheck.errors import ReadError
from tensorcheck.storage.remote.throttle import throttle_of

Result = TypeVar("Result")


class Patience(NamedTuple):
    attempts: int
    seconds: float  # from the first attempt to the start of the last


# If 15% of the replies fail, about one request in 170 million fails ten times. The nine waits add up to 22 s.
PATIENT, BRIEF = Patience(10, 120), Patience(2, 2)
BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=5) + tenacity.wait_random(0, 0.1)
TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505}  # those two say that the server never does this
TOO_BUSY = 429, 503
NOTICEABLE_SECONDS = 1

log = logging.getLogger("tensorcheck.remote")
_is_up: dict[str, bool] = {}  # for each server, whether the last request to end was answered


class TransientError(ReadError):
    """The same request may succeed later. `retry_after` is the reply's header of that name."""

    def __init__(self, problem: str, retry_after: str = "", was_connected: bool = True, status: int = 0) -> None:
        super().__init__(problem)
        self.status = status
        self.asked_wait, self.was_connected = _seconds_until(retry_after), was_connected


def retried(server: str, request: Callable[[], Result]) -> Result:
    """Makes a request, and repeats it while it raises TransientError.

    A scan makes many requests, and must not wait out each one on a dead server. So a server that has used up one
    request's attempts, or has never taken a connection, gets only brief patience until it answers.
    """

    def should_stop(state: tenacity.RetryCallState) -> bool:
        patience = PATIENT if _is_up.get(server, _failure(state).was_connected) else BRIEF
        next_start = (state.seconds_since_start or 0) + state.upcoming_sleep
        return state.attempt_number >= patience.attempts or next_start > patience.seconds

    def announce(state: tenacity.RetryCallState) -> None:
        if _failure(state).status in TOO_BUSY:
            throttle_of(server).back_off()
        if state.upcoming_sleep >= NOTICEABLE_SECONDS:
            log.info("%s is busy or failing; waiting to try again", server)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        wait=lambda state: _failure(state).asked_wait + BACKOFF(state),
        stop=should_stop,
        before_sleep=announce,
        sleep=sleep,
        reraise=True,
    )
    try:
        result: Result = retrying(throttle_of(server).run, request)
    except TransientError as error:
        _is_up[server] = False
        asked = f", and asks for a wait of {error.asked_wait:,.0f} s" if error.asked_wait else ""
        raise ReadError(f"{error}{asked}") from None
    _is_up[server] = True
    return result


def _failure(state: tenacity.RetryCallState) -> TransientError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, TransientError)
    return error


def _seconds_until(retry_after: str) -> float:
    """Reads a Retry-After header, which holds seconds or a date. Anything else gives 0."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(mktime_tz(date) - time.time(), 0)
    return 0
