"""NumPy's arrays of objects, which are pickles. A dict or a list of arrays is saved as one.

Most files have none, so what reads a pickle is imported only when one is met.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from tensorcheck.errors import LimitError
from tensorcheck.formats.base import Header, Skipped
from tensorcheck.formats.parts import FilePart

if TYPE_CHECKING:
    from tensorcheck.formats.archives import Entry
    from tensorcheck.formats.pickles.unpickler import Budget


class Objects:
    """Adds the arrays in one file's pickles to its header."""

    def __init__(self, header: Header) -> None:
        self.header = header

    @cached_property
    def budget(self) -> "Budget":
        from tensorcheck.formats.pickles.unpickler import Budget

        return Budget()

    def add(self, name: str, prefix: str, holder: "FilePart | Entry", offset: int) -> int:
        """Reads the pickle at `offset`, and gives its end. The names of its arrays begin with `prefix`.

        A pickle past a limit is listed and not refused, since a million strings beside a model may be mere data.
        """
        from tensorcheck.formats.pickles.contents import describe
        from tensorcheck.formats.pickles.storages import Saved
        from tensorcheck.formats.pickles.unpickler import unpickle

        self.header.has_objects = True
        try:
            if not (part := holder if isinstance(holder, FilePart) else self._contents(holder)):
                return holder.size  # it cannot be inflated, which its CRC shows
            pickle = unpickle(part, offset, self.budget)
            found = describe(Saved(pickle), part, self.budget, prefix)
        except LimitError as error:
            rest = " and any array after it" if isinstance(holder, FilePart) else ""
            self.header.skipped.append(Skipped(f"{name}{rest}: {error}", has_numbers=True))
            return holder.size
        self.header.tensors += found.tensors
        self.header.flaws += found.flaws
        self.header.skipped += found.skipped
        self.header.names_tensors |= not prefix and bool(found.tensors) and found.names_tensors
        if pickle.error:
            self.header.flaws.append(pickle.flaw(part.size)._replace(tensor=name))
            return part.size
        if not found.tensors and not found.skipped:
            self.header.skipped.append(Skipped(f"{name}: its values are objects, and none is an array of numbers"))
        return pickle.end

    def _contents(self, entry: "Entry") -> FilePart | None:
        self.budget.spend(0, entry.size if entry.is_deflated else 0)  # since it stays in memory
        return entry.contents()
