"""Saves in which each rank writes its pieces of every tensor, and what those with pickled metadata have in common."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile, Skipped, damage, leads_out
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import dangers
from tensorcheck.formats.pickles.standins import fields
from tensorcheck.formats.pickles.unpickler import unpickle
from tensorcheck.records import Breach, Flaw
from tensorcheck.words import counted, listed, natural

NO_METADATA = Flaw(
    Breach.MISSING_SHARD, "The save has no .metadata, which is written last and without which it cannot be loaded"
)


def read_metadata(file: OpenFile, header: Header, budget: Budget, note: Callable[[dict[Any, Any]], None]) -> bool:
    """Has `note` take in the fields of a save's pickled metadata. Says whether they were sound."""
    pickle = unpickle(FilePart.whole(file), 0, budget)
    header.flaws += dangers.harms(pickle.names)
    try:
        note(fields(pickle.root))
    except (ValueError, LookupError, TypeError, AttributeError):
        flaw = damage("The metadata does not describe tensors and their chunks")
        header.flaws.append(pickle.flaw(file.size) if pickle.error else flaw)
        return False
    return True


def read_ranks(
    folder: Neighbourhood, names: Collection[str], header: Header, read: Callable[[str, OpenFile], None]
) -> set[str]:
    """Calls `read` with each file that the metadata names. Reports and gives those that could not be read.

    The ranks' files that it does not name are listed.
    """
    unread, absent = set(names), []
    for name in sorted(names, key=natural):
        if leads_out(name):
            header.flaws.append(damage(f"The metadata names {name!r}, which is not a file in its folder"))
        elif not folder.has(name):
            absent.append(name)
        else:
            try:
                with folder.open(name) as file:
                    header.companions.append(file.version)
                    read(name, file)
                unread.remove(name)
            except ReadError as error:
                header.skipped.append(Skipped(f"{name}: {error}", has_numbers=True))
    if absent:
        problem = f"{len(absent):,} of the {counted(len(names), 'file')} that it names"
        problem += f" {'is' if len(absent) == 1 else 'are'} missing: {listed(absent)}"
        header.flaws.append(Flaw(Breach.MISSING_SHARD, problem))
    if others := [name for name in folder.names() if name.lower().endswith(".distcp") and name not in names]:
        reason = f"{listed(sorted(others, key=natural))}: of another save, or without a piece that is needed"
        header.skipped.append(Skipped(reason))
    return unread


def found_in(file: str, flaws: Iterable[Flaw]) -> Iterator[Flaw]:
    """Says in which rank's file the flaws lie."""
    return (flaw._replace(problem=f"In {file}: {flaw.problem}") for flaw in flaws)
