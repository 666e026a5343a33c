"""Web servers. Each reply is checked before its body is read. Blocking sockets on threads copy a byte only once."""

import hashlib
import http.client
import netrc
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions

from tensorcheck.errors import ForbiddenError, ReadError
from tensorcheck.storage.base import CHANGED, MAX_REQUESTS, Listing
from tensorcheck.storage.remote.objects import HEAD_BYTES, Remote, RemoteFile, Stamp
from tensorcheck.storage.remote.retries import TRANSIENT_STATUSES, TransientError, retried
from tensorcheck.storage.urls import Access

PATIENCE = urllib3.Timeout(connect=20, read=60)
REDIRECTS = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=10, respect_retry_after_header=False)
MAX_DRAINED = 64 << 10  # bytes of a refusal that are read, so that its connection can be used again
EMPTY = Stamp(0, "", "empty")
_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Web(Remote):
    access: Access = field(repr=False)

    def describe(self, url: str) -> Stamp:
        """Asks by a GET, since a signed URL allows no HEAD."""
        return self._get(url, range(1))[0]

    def begin(self, url: str) -> RemoteFile:
        """Takes both the version and the first bytes from one reply."""
        stamp, head = self._get(url, range(HEAD_BYTES))
        return RemoteFile(self, url, stamp, bytes(head), is_verified=True)

    def fetch(self, url: str, stamp: Stamp, start: int, out: memoryview) -> None:
        self._get(url, range(start, start + len(out)), stamp, out)

    def _get(
        self, url: str, span: range, expected: Stamp | None = None, out: memoryview | None = None
    ) -> tuple[Stamp, memoryview]:
        scheme, _, place = url.partition("://")
        server, (login, query), stamps = place.partition("/")[0], self.access, []
        headers = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}

        def once() -> memoryview:
            try:
                reply = _connections(scheme, server).urlopen(
                    "GET",
                    f"{url}?{query}" if query else url,
                    headers=headers | _authorisation(login, server),
                    retries=REDIRECTS,
                    timeout=PATIENCE,
                    preload_content=False,
                )
            except (exceptions.HTTPError, ValueError) as error:
                raise _meaning_of(error) from None
            with _released(reply):
                stamp = _stamp_of(reply, span)
                stamps.append(stamp)
                if expected and stamp != expected:
                    raise ReadError(CHANGED)
                return _filled(reply, out or memoryview(bytearray(min(len(span), stamp.size))))

        data = retried(server, once)
        return stamps[-1], data

    def name_of(self, url: str) -> str:
        return f"{url} {hashlib.sha256(ascii(self.access).encode()).hexdigest()}"

    def is_folder(self, path: str) -> bool:
        return path.endswith("/")

    def listing(self, folder: str) -> Listing:
        raise ReadError("a web server's folders cannot be listed; name a file or an index")


@cache
def _connections(scheme: str, server: str) -> urllib3.PoolManager:
    """Gives a server's pool. All share one TLS context, since loading certificates takes longer than a request."""
    options: dict[str, Any] = {"maxsize": MAX_REQUESTS, "ssl_context": _tls() if scheme == "https" else None}
    proxy = None if proxy_bypass(server) else getproxies().get(scheme)
    if not proxy:
        return urllib3.PoolManager(**options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = unquote(urlsplit(proxy).netloc.rpartition("@")[0])
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login or None), **options)


_tls = cache(ssl.create_default_context)


@cache
def _authorisation(login: str, server: str) -> dict[str, str]:
    """Gives the header for the URL's own login, or else for the server's in .netrc."""
    if login:
        return urllib3.make_headers(basic_auth=unquote(login if ":" in login else f"{login}:"))
    with suppress(OSError, netrc.NetrcParseError):
        if found := netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(f"//{server}").hostname or ""):
            user, _, password = found
            return urllib3.make_headers(basic_auth=f"{user}:{password}")
    return {}


@contextmanager
def _released(reply: Any) -> Iterator[None]:
    """Gives a reply's connection back afterwards. It can be used again only if all of the reply was read."""
    try:
        yield
    finally:
        if not reply.isclosed() and reply.length_remaining is not None and reply.length_remaining <= MAX_DRAINED:
            reply.drain_conn()
        if not reply.isclosed():
            reply.close()
        reply.release_conn()


def _filled(reply: Any, out: memoryview) -> memoryview:
    """Reads from the standard library's reply inside urllib3's, whose own `readinto` makes a copy."""
    try:
        size = reply._fp.readinto(out) if out else 0
        if size < len(out) and reply._fp.length:
            raise http.client.IncompleteRead(b"")
        if size < len(out) or (out and reply._fp.read(1)):
            raise ReadError(f"the server sent {'fewer' if size < len(out) else 'more'} bytes than it was asked for")
    except TimeoutError:
        raise TransientError("the server has stopped answering") from None
    except (OSError, http.client.HTTPException):
        raise TransientError("the server's reply broke off") from None
    return out


def _meaning_of(error: Exception) -> ReadError:
    """Says what went wrong in our own words, since urllib3's messages hold the URL with its secrets."""
    cause = error.reason if isinstance(error, exceptions.MaxRetryError) else error
    match cause:
        case exceptions.SSLError():  # a bad certificate stays bad
            return ReadError(f"no secure connection: {cause}")
        case exceptions.ConnectTimeoutError() | exceptions.ProxyError():
            reason = cause.__cause__.strerror if isinstance(cause.__cause__, OSError) else None
            return TransientError(
                f"cannot connect to the server: {reason or 'it does not answer'}", was_connected=False
            )
        case exceptions.TimeoutError():
            return TransientError("the server has stopped answering")
        case exceptions.ResponseError():
            return ReadError("the server redirects without end")
        case exceptions.ProtocolError(args=[_, ConnectionError()]):
            return TransientError("the server dropped the connection")
        case exceptions.ProtocolError() | exceptions.InvalidHeader():
            return ReadError("the server's reply is not valid HTTP")
    return ReadError("not a valid URL")


def _stamp_of(reply: urllib3.BaseHTTPResponse, span: range) -> Stamp:
    if reply.status in (404, 410):
        raise FileNotFoundError
    sent = _RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
    is_empty = reply.status == 416 or (reply.status == 200 and reply.length_remaining == 0)
    if is_empty and not span.start:
        return EMPTY
    if reply.status == 200:
        raise ReadError("the server ignores range requests; download the file, and scan that")
    if reply.status in TRANSIENT_STATUSES:
        raise TransientError(
            f"the server answered {reply.status} {reply.reason}",
            reply.headers.get("Retry-After", ""),
            status=reply.status,
        )
    if reply.status != 206:
        kind = ForbiddenError if reply.status in (400, 401, 403) else ReadError  # as for a URL signed for another file
        raise kind(f"the server answered {reply.status} {reply.reason}")
    if not sent or sent.group(1, 2) != (str(span.start), str(min(span.stop, int(sent[3])) - 1)):
        raise ReadError("the server sent another range than the one that was asked for")
    if reply.headers.get("Content-Encoding", "identity") != "identity":
        raise ReadError("the server compresses the file, so its ranges are not the file's")
    return Stamp(int(sent[3]), reply.headers.get("ETag", ""), reply.headers.get("Last-Modified", ""))
