"""Tells URLs from local paths, and keeps their secrets apart."""

import re
from typing import NamedTuple

_URL = (  # compiled on first use
    r"""(?isx)(?P<scheme>[a-z][a-z0-9+]+)://
    (?:(?P<login>
        hf_\w+ | (?<!hf://)[^/?\#]*  # in hf://gpt2@main, what follows the @ is a revision
        | [^/:?\#\[]*:(?!\d*(?:[/?\#]|\Z))[^@]*  # a password may hold a slash; digits alone are a port
    )@)?
    (?P<place>[^?]*)(?:\?(?P<query>.*))?"""
)


class Access(NamedTuple):
    """The parts of a URL that are not shown."""

    login: str = ""
    query: str = ""


def is_url(path: str) -> bool:
    return "://" in path and bool(re.fullmatch(_URL, path))


def public(path: str) -> str:
    """A path as reports give it: a URL loses its login and its query."""
    return split(path)[0] if is_url(path) else path


def split(url: str) -> tuple[str, Access]:
    """Parts a URL's public form from its secrets."""
    parts = next(re.finditer(_URL, url)).groupdict("")
    scheme, place, query = parts["scheme"].lower(), parts["place"], parts["query"]
    if scheme.startswith("http"):
        place, query = place.partition("#")[0], query.partition("#")[0]
    return f"{scheme}://{place}", Access(parts["login"], query)
