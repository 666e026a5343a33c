"""The SHA-256 sums that came with the input. A copy out of the Hugging Face cache loses them, so they are used here."""

import os
import shutil
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorcheck.checkpoints.checksums import Checksum, of_a_download, read_sums
from tensorcheck.checkpoints.names.seals import is_list_of_sums
from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.file_bytes import contents, pieces_of
from tensorcheck.commands.repair.places import errors_at
from tensorcheck.commands.repair.source import SourceFiles
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import ReadError
from tensorcheck.execution.run import Reader
from tensorcheck.formats.sums import with_another_digest
from tensorcheck.paths import below
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Algorithm, Hashing
from tensorcheck.storage.copying import EditedVersion
from tensorcheck.storage.hashing import start_hash
from tensorcheck.storage.location import Location, locate

DIFFERS = "The input was damaged or changed. If that was not meant, repair it --from a copy of the original."


class StatedSum(NamedTuple):
    checksum: Checksum
    listed_in: str | None = None  # a list of sums in the copy


class SumLists:
    """Checks the copy against its sums, restores the files that fail them, and renews the lists after edits."""

    def __init__(self, copy: Copy, source: SourceFiles | None, reader: Reader) -> None:
        self.copy, self.source, self.reader = copy, source, reader
        self.statements: defaultdict[str, list[StatedSum]] = defaultdict(list)
        self.failed: dict[str, list[StatedSum]] = {}  # for each file that was checked, before any edit
        self.restored: set[str] = set()
        for path, statement in (*self._of_downloads(), *self._of_lists()):
            if os.path.isfile(path):
                self.statements[path].append(statement)

    def _of_downloads(self) -> Iterator[tuple[str, StatedSum]]:
        tree = self.copy.tree
        for name in tree.files:
            with suppress(ReadError), tree.at(name).open() as file:
                checksums = of_a_download(tree.location, file.version)
                yield from ((self.copy.path_of(name), StatedSum(checksum)) for checksum in checksums)

    def _of_lists(self) -> Iterator[tuple[str, StatedSum]]:
        """Gives what lists of sums say of each file. Those of a single file lie beside it, and are not copied."""
        tree, names = self.copy.tree, self.copy.tree.files
        with suppress(ReadError):
            names = names if tree.is_folder else tree.location.parent.listing().files
        for name in (name for name in names if is_list_of_sums(os.path.basename(name))):
            beside = [os.path.basename(other) for other in names if os.path.dirname(other) == os.path.dirname(name)]
            for item in read_sums(tree.at(name), beside):
                if not isinstance(item, NotChecked):
                    statement = StatedSum(item[1], self.copy.path_of(name) if tree.is_folder else None)
                    yield self.copy.path_of(below(item[0].path, tree.folder)), statement

    def restore(self, spared: Container[str], sealed: Container[str]) -> None:
        """Replaces each file that fails its sum with SOURCE's, if that has the sum, which cannot locate damage.

        A file that has its seal and not its sum was changed on purpose.
        """
        paths = [path for path in self.statements if path not in spared]
        self.failed = dict(zip(paths, in_order(self._failures, paths, self.reader.threads), strict=True))
        for path in [path for path in paths if self.failed[path]]:
            if path in sealed:
                del self.failed[path]
            elif self.source and (twin := self.source.copy_of(self.copy.name_of(path), os.path.getsize(path))):
                self._take_whole(twin, path)

    def _take_whole(self, twin: Location, path: str) -> None:
        fetched = self.copy.draft.scratch
        with errors_at(twin.path), twin.open() as file:
            self.reader.counter.total += file.size
            self.copy.copier.copy(file, fetched, self.reader.counter.advance)
        if self._failures(path, fetched):
            os.unlink(fetched)
            return
        shutil.copymode(path, fetched)
        os.replace(fetched, path)
        self.copy.note_rewritten(path)
        origin = self.failed.pop(path)[0].checksum.origin
        self.copy.note("restored", path, f"the whole file, checked against {origin}, from {twin.path}", count=file.size)
        self.restored.add(path)

    def confirms_without(self, path: str, span: range) -> str | None:
        """Gives the origin of a sum that the file failed, if it has all its sums once these bytes are left out."""
        failed = self.failed.get(path)
        return failed[0].checksum.origin if failed and not self._failures(path, without=[span]) else None

    def _failures(self, path: str, stand_in: str | None = None, without: Sequence[range] = ()) -> list[StatedSum]:
        statements = self.statements[path]
        algorithms = {statement.checksum.algorithm for statement in statements}
        digests = {algorithm: _digest(stand_in or path, algorithm, without) for algorithm in algorithms}
        return [one for one in statements if digests[one.checksum.algorithm] != one.checksum.digest]

    def renew(self, approximate: Container[str]) -> None:
        """Updates each list that was true of the input. One that was not goes on failing.

        That is only a warning for the files that were given `approximate` values, as the user asked.
        """
        for path, before in self.failed.items():
            for statement in self._failures(path) if path in self.copy.edits else before:
                origin, algorithm, digest = statement.checksum
                if statement in before:
                    problem = f"Neither the input nor the copy has the {algorithm} that {origin} gives"
                    self.copy.warn(path, problem, DIFFERS, "warning" if path in approximate else "error")
                elif statement.listed_in:
                    self._relist(statement.listed_in, path, digest)
                elif of_a_download(locate(path), EditedVersion(path)):
                    self.copy.leave(path, f"{origin} describes the file as it was published, so --verify will fail")

    def _relist(self, sums: str, path: str, old: bytes) -> None:
        name = self.copy.name_of(path)
        if text := with_another_digest(contents(sums), old, _digest(path, "SHA-256")):
            self.copy.write(sums, 0, text)
            self.copy.note("renewed", sums, f"the SHA-256 of {name}")
        else:
            self.copy.leave(sums, f"the old SHA-256 of {name}, which does not appear there exactly once")


def _digest(path: str, algorithm: Algorithm, without: Sequence[range] = ()) -> bytes:
    size = os.path.getsize(path) - sum(map(len, without))
    state = start_hash(Hashing(path, algorithm, size, size))
    for piece in pieces_of(path, without):
        state.update(piece)
    return bytes(state.digest())
