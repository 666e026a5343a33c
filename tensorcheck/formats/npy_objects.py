"""NumPy's arrays of objects, which are pickles. A dict or a list of arrays is saved as one."""

from tensorcheck.formats import limits
from tensorcheck.formats.archives import Entry
from tensorcheck.formats.base import Header, Skipped
from tensorcheck.formats.parts import Part
from tensorcheck.formats.pickles.contents import describe
from tensorcheck.formats.pickles.storages import Saved
from tensorcheck.formats.pickles.unpickler import Budget, unpickle


class Objects:
    """Adds the arrays in one file's pickles to its header."""

    def __init__(self, header: Header) -> None:
        self.header, self.budget = header, Budget()

    def add(self, name: str, prefix: str, holder: Part | Entry, offset: int) -> int:
        """Reads the pickle at `offset`, and gives its end. The names of its arrays begin with `prefix`.

        A pickle past a limit is listed and not refused, since a million strings beside a model may be mere data.
        """
        self.header.has_objects = True
        try:
            if not (part := holder if isinstance(holder, Part) else self._contents(holder)):
                return holder.size  # it cannot be inflated, which its CRC shows
            pickle = unpickle(part, offset, self.budget)
            found = describe(Saved(pickle), part, self.budget, prefix)
        except limits.LimitError as error:
            rest = " and any array after it" if isinstance(holder, Part) else ""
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

    def _contents(self, entry: Entry) -> Part | None:
        self.budget.spend(0, entry.size if entry.is_deflated else 0)  # since it stays in memory
        return entry.contents()
