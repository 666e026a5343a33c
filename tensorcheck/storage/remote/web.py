"""Web servers. fsspec takes any reply for the range that it asked for, so each is checked before its body is read."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec

from tensorcheck.errors import ForbiddenError, ReadError
from tensorcheck.storage.base import CHANGED, Listing
from tensorcheck.storage.remote.objects import Remote, Stamp, problem_of
from tensorcheck.storage.remote.retries import TRANSIENT_STATUSES, TransientError, retried
from tensorcheck.storage.urls import Access

PATIENCE = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)
SESSION = {"trust_env": True, "timeout": PATIENCE, "requote_redirect_url": False}
UNQUOTED = "%/:@!$&'()*+,;=?[]"  # a signature covers the URL as it was given
_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+)", re.IGNORECASE)


class _Empty(Exception):
    """No range of an empty file can be sent."""


@dataclass(frozen=True)
class Web(Remote):
    access: Access = field(repr=False)

    def describe(self, url: str) -> Stamp:
        """By a GET, since a signed URL allows no HEAD."""
        stamps: list[Stamp] = []
        try:
            self._get(url, 0, 1, stamps.append)
        except _Empty:
            return Stamp(0, "", "empty")
        return stamps[-1]

    def fetch(self, url: str, stamp: Stamp, start: int, stop: int) -> bytes:
        def compare(sent: Stamp) -> None:
            if sent != stamp:
                raise ReadError(CHANGED)

        return self._get(url, start, stop, compare)

    def _get(self, url: str, start: int, stop: int, note: Callable[[Stamp], None]) -> bytes:
        server = url.partition("://")[2].partition("/")[0]
        return retried(server, lambda: self._get_once(url, start, stop, note))

    def _get_once(self, url: str, start: int, stop: int, note: Callable[[Stamp], None]) -> bytes:
        async def check(reply: Any) -> None:
            try:
                note(_stamp_of(reply, start, stop))
            except Exception:
                reply.close()
                raise

        login, query = self.access
        scheme, _, place = url.partition("://")
        before, after = f"{quote(login, '%:')}@" if login else "", f"?{query}" if query else ""
        whole = f"{scheme}://{before}{place}{after}"
        system = fsspec.filesystem("http", encoded=True, client_kwargs=SESSION)
        options = {"headers": {"Accept-Encoding": "identity"}, "raise_for_status": check}
        try:
            return bytes(system.cat_file(quote(whole, UNQUOTED), start=start, end=stop, **options))
        except aiohttp.ClientPayloadError:
            raise TransientError("the server's reply broke off") from None
        except aiohttp.ClientSSLError:  # a bad certificate stays bad
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise TransientError(problem_of(error), was_connected=False) from None
        except TimeoutError:
            raise TransientError("the server has stopped answering") from None
        except aiohttp.ClientConnectionError:
            raise TransientError("the server dropped the connection") from None
        except aiohttp.TooManyRedirects:
            raise ReadError("the server redirects without end") from None
        except aiohttp.ClientResponseError:
            raise ReadError("the server's reply is not valid HTTP") from None
        except (aiohttp.InvalidURL, ValueError):  # their message is the URL, secrets and all
            raise ReadError("not a valid URL") from None

    def name_of(self, url: str) -> str:
        return f"{url} {hashlib.sha256(ascii(self.access).encode()).hexdigest()}"

    def is_folder(self, path: str) -> bool:
        return path.endswith("/")

    def listing(self, folder: str) -> Listing:
        raise ReadError("a web server's folders cannot be listed; name a file or an index")


def _stamp_of(reply: Any, start: int, stop: int) -> Stamp:
    if reply.status in (404, 410):
        raise FileNotFoundError
    sent = _RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
    is_empty = reply.status == 416 or (reply.status == 200 and reply.content_length == 0)
    if is_empty and stop == 1:
        raise _Empty
    if reply.status == 200:
        raise ReadError("the server ignores range requests; download the file, and scan that")
    if reply.status in TRANSIENT_STATUSES:
        raise TransientError(f"the server answered {reply.status} {reply.reason}", reply.headers.get("Retry-After", ""))
    if reply.status != 206:
        kind = ForbiddenError if reply.status in (400, 401, 403) else ReadError  # as for a URL signed for another file
        raise kind(f"the server answered {reply.status} {reply.reason}")
    if not sent or sent.group(1, 2) != (str(start), str(stop - 1)):
        raise ReadError("the server sent another range than the one that was asked for")
    if reply.headers.get("Content-Encoding", "identity") != "identity":
        raise ReadError("the server compresses the file, so its ranges are not the file's")
    return Stamp(int(sent[3]), reply.headers.get("ETag", ""), reply.headers.get("Last-Modified", ""))
