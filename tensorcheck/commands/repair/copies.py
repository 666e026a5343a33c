"""The copy that is being mended, with the record of what has been done to it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tensorcheck import system
from tensorcheck.commands.repair.file_bytes import cut_out, write_at
from tensorcheck.commands.repair.places import InputTree, errors_at
from tensorcheck.execution.run import ByteCounter
from tensorcheck.formats.seal import MIN_BLOCK_BYTES
from tensorcheck.paths import below, join
from tensorcheck.records import Finding, NotChecked, Severity
from tensorcheck.records.repairs import Action, RepairChange, Unmended
from tensorcheck.rules.structure import CHECKSUM_MISMATCH
from tensorcheck.storage.copying import Copier
from tensorcheck.storage.files import DANGLING
from tensorcheck.storage.outputs import Draft
from tensorcheck.words import counted, listed

PAGE = MIN_BLOCK_BYTES  # by which edits are noted, so that each block of a seal is known to be edited or not
UNPROVEN = "Other damage there would no longer show. If you can, repair it from an exact copy instead."


class Copy:
    """Edits the copy, and records each change. It takes the draft's paths, and records those that files will have."""

    def __init__(self, tree: InputTree, draft: Draft, copier: Copier, target: str) -> None:
        self.tree, self.draft, self.copier, self.target = tree, draft, copier, target
        self.path = draft.path if tree.is_folder else self.path_of(tree.files[0])
        self.changes: list[RepairChange] = []
        self.unmended: list[Unmended] = []
        self.findings: list[Finding] = []
        self.not_checked: list[NotChecked] = []
        self.edits: defaultdict[str, bytearray] = defaultdict(bytearray)  # a flag for each page of a file
        self.rewritten: set[str] = set()  # files of which no byte is the input's

    def fill(self, meter: ByteCounter) -> None:
        """Copies the input. Each link to a file becomes a file, so that no edit can reach what it leads to."""
        tree = self.tree
        os.mkdir(self.draft.path)
        if tree.location.is_local:
            paths = (system.reachable(tree.path_of(name)) for name in tree.files)
            meter.total += sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        for name in tree.folders:
            os.makedirs(self.path_of(name), exist_ok=True)
            if tree.location.is_local:
                system.set_mode(self.path_of(name), system.status_of(tree.path_of(name)).st_mode & 0o7777 | 0o700)
        for name, target in tree.links.items():
            self._link(name, target)
        for name in tree.files:
            if tree.location.is_local and not os.path.exists(system.reachable(tree.path_of(name))):
                continue  # a seal may bring it back
            with errors_at(tree.path_of(name)), tree.at(name).open() as file:
                self.copier.copy(file, self.path_of(name), meter.advance)

    def _link(self, name: str, target: str) -> None:
        """Links to a folder of the copy, or notes that it cannot, as on Windows without the privilege."""
        link = self.path_of(name)
        try:
            os.symlink(os.path.relpath(self.path_of(target), os.path.dirname(link)), link, target_is_directory=True)
        except OSError as error:
            reason = f"a link to {target}, which the copy leaves out: {system.explain(error)}"
            self.not_checked.append(NotChecked(path=self.tree.path_of(name), reason=reason, blocking=False))

    def gaps(self) -> list[NotChecked]:
        """Lists the input's files that the copy lacks."""
        absent = (name for name in self.tree.files if not os.path.exists(self.path_of(name)))
        reason = f"{DANGLING}, which the copy leaves out"
        return [NotChecked(path=self.tree.path_of(name), reason=reason, blocking=True) for name in absent]

    def path_of(self, name: str) -> str:
        return join(self.draft.path, name)

    def name_of(self, path: str) -> str:
        return below(path, self.draft.path)

    def original(self, path: str) -> str:
        return self.tree.path_of(self.name_of(path))

    def final(self, path: str) -> str:
        if self.tree.is_folder:
            return join(self.target, self.name_of(path))
        return self.target + self.name_of(path).removeprefix(self.name_of(self.path))  # its seal's name has more

    def write(self, path: str, offset: int, data: bytes | bytearray | memoryview) -> None:
        write_at(path, offset, data)
        self._note_edit(path, range(offset, offset + len(data)))

    def resize(self, path: str, size: int) -> None:
        before = os.path.getsize(path)
        os.truncate(path, size)
        self._note_edit(path, range(min(before, size), max(before, size)))

    def drop(self, path: str, spans: Sequence[range], evidence: str) -> None:
        """Cuts ranges out of a file. `evidence` says how they are known not to belong."""
        size, count = os.path.getsize(path), sum(map(len, spans))
        cut_out(path, spans)
        self._note_edit(path, range(spans[0].start, size))
        where = listed([f"{span.start:,}" for span in spans])
        where = "after the last tensor" if spans[0].stop == size else f"from byte {where} on"
        self.note("dropped", path, f"{counted(count, 'byte')} {where}: {evidence}", count=count)

    def rewrite(self, path: str, data: bytes) -> None:
        self.write(path, 0, data)
        self.resize(path, len(data))

    def note_rewritten(self, path: str) -> None:
        self._note_edit(path, range(os.path.getsize(path)))
        self.rewritten.add(path)

    def _note_edit(self, path: str, span: range) -> None:
        flags, pages = self.edits[path], _pages(span)
        flags.extend(bytes(max(pages.stop - len(flags), 0)))
        flags[pages.start : pages.stop] = b"\1" * len(pages)

    def is_edited(self, path: str, span: range) -> bool:
        pages = _pages(span)
        return path in self.edits and 1 in self.edits[path][pages.start : pages.stop]

    def note(self, action: Action, path: str, description: str, **details: Any) -> None:
        self.changes.append(RepairChange(action=action, path=self.final(path), description=description, **details))

    def leave(self, path: str, reason: str, tensor: str | None = None) -> None:
        self.unmended.append(Unmended(path=self.final(path), tensor=tensor, reason=reason))

    def warn(self, path: str, problem: str, advice: str = UNPROVEN, severity: Severity = "warning") -> None:
        """Reports a checksum that the input failed, since a scan of the copy will not show that."""
        self.findings.append(CHECKSUM_MISMATCH.finding(problem, self.final(path), severity=severity, advice=advice))


def _pages(span: range) -> range:
    return range(span.start // PAGE, -(-span.stop // PAGE)) if span else range(0)
