"""The Hugging Face Hub. Files are described by their download address, which is not rationed as the API is."""

from typing import Any

import fsspec
from huggingface_hub import get_hf_file_metadata
from huggingface_hub.errors import HfHubHTTPError

from tensorcheck.errors import ReadError
from tensorcheck.storage.remote.buckets import Buckets
from tensorcheck.storage.remote.objects import Stamp


class Hub(Buckets):
    tags_are_hashes = True

    @property
    def system(self) -> Any:
        """It cannot do without its listings."""
        return fsspec.filesystem(self.scheme)

    def describe(self, url: str) -> Stamp:
        try:
            metadata = get_hf_file_metadata(self.system.url(url))
        except HfHubHTTPError as error:
            raise (FileNotFoundError() if error.response.status_code == 404 else error) from None
        if metadata.size is None:
            raise ReadError("the Hub does not say how large it is")
        return Stamp(metadata.size, metadata.etag or "", "")

    def fetch(self, url: str, stamp: Stamp, start: int, stop: int) -> bytes:
        return bytes(self.system.cat_file(url, start=start, end=stop, size=stamp.size, cache_type="none"))
