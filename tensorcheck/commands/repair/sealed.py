"""Brings back the bytes that a seal describes, and keeps the seal true to a copy that has been edited."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tensorcheck.checkpoints.names.seals import SEAL, is_seal_name, seal_of_file, seals_above
from tensorcheck.checkpoints.seals import Seal, find_sealed, read_seal, write_seal
from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.file_bytes import contents, cut_out, read_at, write_at
from tensorcheck.commands.repair.places import errors_at
from tensorcheck.commands.repair.source import SourceFiles
from tensorcheck.devices.runtime.buffers import thread_buffer, view
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import ReadError
from tensorcheck.formats.seal import SealedFile, block_bytes_for, encode, hash_block
from tensorcheck.paths import below
from tensorcheck.storage.files import open_file
from tensorcheck.storage.location import Location, locate
from tensorcheck.words import counted, joined, listed

REQUEST_BYTES, JOB_BYTES = 4 << 20, 32 << 20
MAX_REQUESTS = 8  # at once


class Seals:
    """The seals of the copy. One that covers the input from outside it gives the copy a seal of its own."""

    def __init__(self, copy: Copy, source: SourceFiles | None, threads: int) -> None:
        self.copy, self.source, self.threads = copy, source, threads
        self.damaged: dict[str, set[int]] = {}  # the blocks of each file that are still wrong
        self.restored: set[str] = set()  # the files of each seal that SOURCE was needed for, which must stay exact
        self.seals = list(self._own() if copy.tree.is_folder else ())
        if not os.path.exists(copy.path_of(SEAL)) and (inherited := self._inherited()):
            write_seal(inherited)
            self.seals.append(inherited)
        in_turn = sorted(self.seals, key=lambda seal: (len(seal.folder), not seal.is_of_a_folder))
        self.nearest = {seal.path_of(file): seal.path for seal in in_turn for file in seal.files}  # as a scan has it

    def _own(self) -> Iterator[Seal]:
        for name in self.copy.tree.files:
            if is_seal_name(os.path.basename(name)):
                try:
                    yield read_seal(locate(self.copy.path_of(name)))
                except ReadError as error:
                    yield from self._restore_seal(name, str(error))

    def _restore_seal(self, name: str, problem: str) -> Iterator[Seal]:
        """Takes SOURCE's seal for a damaged one, if what is left of that shows that it is not of another save."""
        path, twin = self.copy.path_of(name), self.source and self.source.copy_of(name)
        if twin:
            with suppress(ReadError):
                files = read_seal(twin).files
                text, remains = encode(files), contents(path)
                head, _, body = text.partition(b"\n")
                if head in remains or body in remains:
                    write_seal(Seal(path, files))
                    self.copy.note("restored", path, f"the seal, from {twin.path}", count=len(text))
                    yield read_seal(locate(path))
                    return
        self.copy.leave(path, f"{problem}, so it was not used")

    def _inherited(self) -> Seal | None:
        tree = self.copy.tree
        if not tree.is_folder:
            found = find_sealed(tree.location)
            return found and Seal(seal_of_file(self.copy.path), [found[1]._replace(name=tree.files[0])])
        for place in (place for place in map(tree.location.at, seals_above(tree.path)) if place.exists()):
            seal, top = read_seal(place), tree.location.real()
            ways = {file: (place.parent.real() / file.name).way_from(top) for file in seal.files}
            if files := [file._replace(name=way) for file, way in ways.items() if not way.startswith(f"{os.pardir}/")]:
                return Seal(self.copy.path_of(SEAL), files)
        return None

    def restore(self) -> None:
        """Finds the blocks that are wrong, and takes from SOURCE those that it has right."""
        for seal in self.seals:
            files = {seal.path_of(file): file for file in seal.files if self.nearest[seal.path_of(file)] == seal.path}
            needed = [self._restore(path, file) for path, file in files.items()]
            if self.source and any(needed):
                self.restored.update(files)

    def _restore(self, path: str, sealed: SealedFile) -> bool:
        """Restores one file as far as it can, and says whether it differed from its seal."""
        if os.path.isdir(path):
            self.copy.leave(path, "the seal has a file of this name, and this is a folder")
            return True
        size = os.path.getsize(path) if os.path.exists(path) else None
        wrong = self._wrong_blocks(path, sealed) if size is not None else list(range(sealed.blocks))
        twin = self.source.copy_of(self.copy.name_of(path), sealed.size) if self.source and wrong else None
        if size and size > sealed.size and wrong and not twin and (span := _inserted(path, sealed, wrong[0], size)):
            cut_out(path, [span])
            what = f"{counted(len(span), 'byte')} from byte {span.start:,} on"
            self.copy.note("dropped", path, f"{what}: the seal shows that they were inserted", count=len(span))
            self._restore(path, sealed)
            return True
        if size is None and (twin or not sealed.size):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_at(path, 0, b"")
        healed = self._fetch(twin, path, sealed, wrong) if twin else []
        if healed or (size is None and not wrong):
            count, origin = sum(len(sealed.span(block)) for block in healed), f", from {twin.path}" if twin else ""
            what = "the missing file" if size is None and healed == wrong else _places(sealed, healed)
            self.copy.note("restored", path, what + origin, count=count)
        if left := sorted(set(wrong).difference(healed)):
            self.damaged[path] = set(left)
            why = (
                f"{twin.path} has bytes there that do not match the seal either" if twin else "SOURCE has no such file"
            )
            self.copy.leave(path, f"{_places(sealed, left)}: {why if self.source else 'only --from can restore them'}")
        if size and size > sealed.size and not left:  # or else they may be bytes that have shifted
            os.truncate(path, sealed.size)
            surplus = size - sealed.size
            self.copy.note("dropped", path, f"{counted(surplus, 'byte')} after the sealed ones", count=surplus)
        return bool(wrong) or size != sealed.size

    def _wrong_blocks(self, path: str, sealed: SealedFile) -> list[int]:
        def wrong_among(blocks: range) -> list[int]:
            buffer, wrong = view(thread_buffer(sealed.block_bytes, "block"), sealed.block_bytes), []
            for block in blocks:
                span = sealed.span(block)
                is_there = span.stop <= file.size
                if is_there:
                    file.fill(buffer[: len(span)], span.start)
                if not is_there or not sealed.holds(block, buffer[: len(span)]):
                    wrong.append(block)
            return wrong

        with open_file(path) as file:
            return _in_runs(wrong_among, range(sealed.blocks), JOB_BYTES // sealed.block_bytes, self.threads)

    def _fetch(self, twin: Location, path: str, sealed: SealedFile, blocks: list[int]) -> list[int]:
        """Writes those of the blocks that SOURCE's file has right, and gives their numbers."""

        def heal(run: range) -> list[int]:
            start = sealed.span(run[0]).start
            data, healed = memoryview(file.read(start, sealed.span(run[-1]).stop - start)), []
            for block in run:
                span = sealed.span(block)
                own = data[span.start - start : span.stop - start]
                if sealed.holds(block, own):
                    write_at(path, span.start, own)
                    healed.append(block)
            return healed

        with errors_at(twin.path), twin.open() as file:
            return _in_runs(heal, blocks, REQUEST_BYTES // sealed.block_bytes, min(self.threads, MAX_REQUESTS))

    def renew(self) -> None:
        """Hashes again the blocks that were edited, and no others, so that damage elsewhere still shows."""
        for seal in self.seals:
            files = [self._renewed(seal.path_of(file), file) for file in seal.files]
            files += (self._renewed(path, _unsealed(path, seal)) for path in self._new_files(seal))
            if names := [file.name for file in files if file not in seal.files]:
                write_seal(Seal(seal.path, files))
                self.copy.note("renewed", seal.path, f"the hashes of what was changed in {listed(names)}")

    def _new_files(self, seal: Seal) -> list[str]:
        known = {*map(self.copy.path_of, self.copy.tree.files), *map(seal.path_of, seal.files)}
        inside = (path for path in self.copy.edits if path.startswith(os.path.join(seal.folder, "")))
        return [path for path in inside if path not in known] if seal.is_of_a_folder else []

    def _renewed(self, path: str, sealed: SealedFile) -> SealedFile:
        if path not in self.copy.edits:
            return sealed
        damaged = self.damaged.get(path, set())
        edited = {block for block in damaged if self.copy.is_edited(path, sealed.span(block))}
        resized = sealed if damaged - edited else sealed._replace(size=os.path.getsize(path))
        hashes = [
            hash_block(read_at(path, span)) if self.copy.is_edited(path, span) else sealed.hash_of(block)
            for block, span in enumerate(map(resized.span, range(resized.blocks)))
        ]
        unproven = [
            block for block in sorted(edited) if block < resized.blocks and hashes[block] != sealed.hash_of(block)
        ]
        if unproven and path not in self.copy.rewritten:
            self.copy.warn(path, f"The seal had failed for {_places(sealed, unproven)}, and now has new hashes there")
        return resized._replace(hashes=b"".join(hashes))


def _unsealed(path: str, seal: Seal) -> SealedFile:
    size = os.path.getsize(path)
    return SealedFile(below(path, seal.folder), 0, block_bytes_for(size, size), b"")


def _inserted(path: str, sealed: SealedFile, block: int, size: int) -> range | None:
    """Finds the one range, which begins in the first block that is wrong, without which that block is right."""
    surplus = size - sealed.size

    def shifted(span: range) -> bytearray:
        return read_at(path, range(span.start + surplus, span.stop + surplus))

    if block + 1 < sealed.blocks and not sealed.holds(block + 1, shifted(sealed.span(block + 1))):
        return None
    span = sealed.span(block)
    in_place = read_at(path, span)
    for step in surplus, 1:  # a repeat may be cut at any of as many places as it is long
        trial = shifted(span)
        for at in range(0, len(span), step):
            if sealed.holds(block, trial):
                return range(span.start + at, span.start + at + surplus)
            trial[at : at + step] = in_place[at : at + step]
    return None


def _in_runs(work: Callable[[range], list[int]], blocks: Sequence[int], most: int, threads: int) -> list[int]:
    """Has threads work on runs of at most so many neighbouring blocks, and joins what they give."""
    neighbours, step = joined(range(block, block + 1) for block in blocks), max(most, 1)
    runs = [run[first : first + step] for run in neighbours for first in range(0, len(run), step)]
    return [block for some in in_order(work, runs, threads if len(runs) > 1 else 0) for block in some]


def _places(sealed: SealedFile, blocks: Sequence[int]) -> str:
    return "bytes " + listed([f"{span.start:,} to {span.stop - 1:,}" for span in joined(map(sealed.span, blocks))])
