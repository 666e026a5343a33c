"""The Hugging Face Hub. Files are described by their download address, which is not rationed as the API is."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import fsspec
from huggingface_hub import get_hf_file_metadata
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from tensorcheck.errors import ReadError
from tensorcheck.storage.remote.buckets import Buckets
from tensorcheck.storage.remote.objects import Stamp, problem_of, put
from tensorcheck.storage.remote.retries import TRANSIENT_STATUSES, Result, TransientError, retried

LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
REFUSALS = {  # a gated repository's error is a kind of the next one
    GatedRepoError: f"the repository is gated; ask for access on its page, and {LOG_IN}",
    RepositoryNotFoundError: f"no such repository on the Hub; if it is private, {LOG_IN}",
    RevisionNotFoundError: "the repository has no such branch, tag or commit",
}
# By their names, since huggingface_hub uses requests, httpx or httpx2, depending on its version.
CONNECTION_ERRORS = {"ConnectError", "ConnectTimeout", "MaxRetryError", "OfflineModeIsEnabled"}
TRANSFER_ERRORS = {"NetworkError", "TimeoutException", "ProtocolError", "ReadTimeoutError"}


class Hub(Buckets):
    tags_are_hashes = True
    options: ClassVar = {"expand_info": False}  # or older versions fetch the last commit of every path

    @property
    def system(self) -> Any:
        """The Hub's file system, which keeps its cache of listings because it cannot work without one."""
        return fsspec.filesystem(self.scheme)

    def ask(self, request: Callable[[], Result]) -> Result:
        """Makes a request with retries, which the library lacks for a HEAD and for finding a repository."""
        return retried("the Hub", partial(_translated, request))

    def describe(self, url: str) -> Stamp:
        metadata = self.ask(lambda: get_hf_file_metadata(self.system.url(url)))
        if metadata.size is None:
            raise ReadError("the Hub does not say how large it is")
        return Stamp(metadata.size, metadata.etag or "", "")

    def fetch(self, url: str, stamp: Stamp, start: int, out: memoryview) -> None:
        download = partial(self.system.cat_file, url, start=start, end=start + len(out))
        put(self.ask(partial(download, size=stamp.size, cache_type="none")), out)


def _translated(request: Callable[[], Result]) -> Result:
    try:
        return request()
    except Exception as error:
        raise _meaning_of(error) from None


def _meaning_of(error: Exception) -> Exception:
    for kind, problem in REFUSALS.items():
        if isinstance(error, kind) or isinstance(error.__cause__, kind):  # the file system wraps these as "not found"
            return ReadError(problem)
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        if status in TRANSIENT_STATUSES:
            return TransientError(f"the Hub answered {status}", _asked_wait(error.response.headers), status=status)
        return FileNotFoundError() if status == 404 else error
    wrapped = error.args[:1]  # requests has urllib3's error there
    kinds = {kind.__name__ for each in (error, *wrapped) for kind in type(each).__mro__}
    if kinds & CONNECTION_ERRORS:
        return TransientError(f"cannot reach the Hub: {problem_of(error)}", was_connected=False)
    if kinds & TRANSFER_ERRORS:
        return TransientError("the Hub's reply broke off or never came")
    return error


def _asked_wait(headers: Mapping[str, str]) -> str:
    """Gives the wait that the Hub asks for. It says `RateLimit: "api";r=0;t=55` if nothing is left for 55 s."""
    spent = re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", ""))
    return spent[1] if spent else headers.get("Retry-After", "")
