"""Files at URLs, read through fsspec. This is imported only once a URL is met."""

from importlib.util import find_spec

from tensorcheck.errors import missing_extra
from tensorcheck.storage.base import Storage
from tensorcheck.storage.remote.objects import Unusable
from tensorcheck.storage.urls import Access

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "https": "aiohttp", "http": "aiohttp"}


def storage_for(url: str, access: Access) -> Storage:
    scheme = url.partition(":")[0]
    if scheme not in LIBRARIES:
        return Unusable(f"a URL must start with one of {', '.join(f'{s}://' for s in LIBRARIES)}")
    if not find_spec("fsspec") or not find_spec(LIBRARIES[scheme]):
        raise missing_extra(f"reading {scheme}:// URLs", "remote")
    if scheme.startswith("http"):
        from tensorcheck.storage.remote.web import Web

        return Web(access)
    if any(access):
        return Unusable(f"a login or a query has no place here; {LIBRARIES[scheme]} finds the credentials")
    if scheme == "hf":
        from tensorcheck.storage.remote.hub import Hub

        return Hub(scheme)
    from tensorcheck.storage.remote.buckets import Buckets

    return Buckets(scheme)
