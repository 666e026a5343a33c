"""Keeps the secrets of URLs apart from what reports show."""

import os
import re
from typing import NamedTuple

from tensorcheck.paths import is_url

_URL = (  # compiled on first use
    r"""(?isx)(?P<scheme>[a-z][a-z0-9+]+)://
    (?:(?P<login>
        hf_\w+ | (?<!hf://)[^/?\#]*  # in hf://gpt2@main, what follows the @ is a revision
        | [^/:?\#\[]*:(?!\d*(?:[/?\#]|\Z))[^@]*  # a password may hold a slash; digits alone are a port
    )@)?
    (?P<place>[^?]*)(?:\?(?P<query>.*))?"""
)
_HUB_ID = r"(?a)\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?"
_SUFFIX = r"\.[a-z]+$"  # which a file's name has, and neither Qwen2.5-7B nor resnet18.a1_in1k


class Access(NamedTuple):
    """The parts of a URL that are not shown."""

    login: str = ""
    query: str = ""


def hub_hint(path: str) -> str:
    """What to add to the message for a missing local path, if it looks like the id of a model on the Hub."""
    if re.fullmatch(_HUB_ID, path) and not re.search(_SUFFIX, path) and not os.path.lexists(path.partition("/")[0]):
        return f"; for a model on the Hugging Face Hub, write hf://{path}"
    return ""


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
