"""S3 and Google Cloud Storage. Credentials, endpoints and retries are their libraries' own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import fsspec

from tensorcheck.errors import AbsentError, ReadError
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Listing
from tensorcheck.storage.remote.objects import Remote, Stamp, explained, put
from tensorcheck.storage.remote.throttle import throttle_of

TAGS = {"s3": "ETag", "gs": "generation"}
Result = TypeVar("Result")


@dataclass(frozen=True)
class Buckets(Remote):
    scheme: str
    options: ClassVar[dict[str, bool]] = {}  # for a listing, and for the question whether a path is a folder

    @property
    def system(self) -> Any:
        """The store's file system, of which fsspec keeps one for all calls."""
        return fsspec.filesystem(self.scheme, use_listings_cache=False)

    def ask(self, request: Callable[[], Result]) -> Result:
        """Makes a request, which s3fs and gcsfs retry for themselves."""
        return throttle_of(self.scheme).run(request)

    def describe(self, url: str) -> Stamp:
        info = self.ask(lambda: self.system.info(url, refresh=True))
        if info["type"] != "file":
            raise ReadError("a folder in place of a file")
        return Stamp(int(info["size"]), str(info.get(TAGS[self.scheme]) or ""), str(info.get("LastModified") or ""))

    def fetch(self, url: str, stamp: Stamp, start: int, out: memoryview) -> None:
        put(self.ask(lambda: self.system.cat_file(url, start=start, end=start + len(out))), out)

    def listing(self, folder: str) -> Listing:
        with explained():
            entries = self.ask(lambda: self.system.ls(folder, detail=True, refresh=True, **self.options))
        found, itself = Listing((self, self.real(folder)), {}, [], []), self.real(folder).partition("://")[2]
        for entry in entries:
            name, is_file = entry["name"].rpartition("/")[2], entry["type"] == "file"
            if entry["name"] == itself or (is_file and not name):  # an empty object that marks the folder
                continue
            if is_file:
                found.files.append(name)
            elif name:
                found.folders[name] = None
            else:
                reason = "its keys have two slashes in a row; name them one by one"
                found.gaps.append(NotChecked(path=self.real(folder) + "//", reason=reason, blocking=True))
        return found

    def is_folder(self, path: str) -> bool:
        try:
            with explained():
                info = self.ask(lambda: self.system.info(path, **self.options))
            if info["type"] == "directory":
                return True
            return not info["size"] and any(self.listing(path)[1:])  # an empty object may stand beside a folder
        except ReadError as error:
            if not isinstance(error, AbsentError):
                raise error.at(path) from None
            return False
