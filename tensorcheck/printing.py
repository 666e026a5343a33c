"""Lets a report render itself, although the records lie below the code that does so."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

Form = Literal["text", "notebook", "json", "brief"]


class Printable:
    """The package sets `_render(report, form)` when it is imported, so a report that was unpickled prints too."""

    __slots__ = ()
    _render: ClassVar[Callable[[Any, Form], str]]

    def __init_subclass__(cls) -> None:
        """Keeps `dataclass` from writing a `repr` that lists every tensor."""
        cls.__repr__ = Printable.__repr__  # type: ignore[method-assign]

    def to_json(self) -> str:
        """Gives what the command writes with `--format json`."""
        return self._render("json")

    def __str__(self) -> str:
        return self._render("text")

    def __repr__(self) -> str:
        return self._render("brief")

    def _repr_pretty_(self, printer: Any, _is_a_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return self._render("notebook")
