"""Turns records into lines of text. A format is a module with a function `<command>_lines(report, view)`."""

from typing import NamedTuple


class View(NamedTuple):
    """How much of a report is wanted. The formats that programs read have all of it."""

    quiet: bool = False
    in_full: bool = False  # `--all` or `--stats`
    is_summary: bool = False  # it is shown while the report itself goes to a file
