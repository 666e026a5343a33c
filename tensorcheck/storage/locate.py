"""Chooses the storage for a path. The libraries for URLs are imported only once one is met."""

from importlib.util import find_spec

from tensorcheck.errors import missing_extra
from tensorcheck.storage.base import Storage
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.urls import Access, is_url, split
from tensorcheck.words import absolute

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "https": "aiohttp", "http": "aiohttp"}
RETRIED = "hf", "https", "http"  # by tenacity


def locate(path: str) -> tuple[Storage, str]:
    """Gives the storage to which a path leads, and the path's public form. The storage keeps its secrets."""
    if not is_url(path):
        absolute(path)  # which refuses a relative path that no longer has a meaning
        return LOCAL, path
    url, access = split(path)
    return _remote(url, access), url


def _remote(url: str, access: Access) -> Storage:
    from tensorcheck.storage.remote.objects import Unusable

    scheme = url.partition(":")[0]
    if scheme not in LIBRARIES:
        return Unusable(f"a URL must start with one of {', '.join(f'{s}://' for s in LIBRARIES)}")
    if not find_spec("fsspec") or not find_spec(LIBRARIES[scheme]) or (scheme in RETRIED and not find_spec("tenacity")):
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
