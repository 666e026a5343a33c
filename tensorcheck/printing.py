"""Lets a report print itself, although the records lie below the code that renders them."""

from collections.abc import Callable
from typing import Any, ClassVar


class Printable:
    """The package sets `_render(report, as_html)` when it is imported, so a report that was unpickled prints too."""

    __slots__ = ()
    _render: ClassVar[Callable[[Any, bool], str]]

    def __str__(self) -> str:
        return self._render(False)

    def _repr_pretty_(self, printer: Any, _is_a_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return self._render(True)
