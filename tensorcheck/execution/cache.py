"""What has been measured already: under another name of the same file, or by an earlier run."""

import hashlib
import json
import math
import struct
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.encodings.folding import matrix_of
from tensorcheck.errors import ReadError
from tensorcheck.records import Finding, Measurement, TensorReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import Matches, Question, Values
from tensorcheck.storage.base import FileVersion

if TYPE_CHECKING:
    from tensorcheck.formats.seal import SealedFile

# Raise it when a fix changes what is measured of some file, so that older entries become misses.
MEASUREMENTS_VERSION = 1
MATCHED = b"true"
STATISTICS = "nan", "posinf", "neginf", "zeros", "min", "max", "mean", "std", "l1", "l2"
POSITIONS = "first_nan", "first_posinf", "first_neginf", "leading_zeros", "trailing_zeros"

Place = tuple[str, str, tuple[int, ...], int]  # a tensor's name, dtype, shape and offset
Search = tuple[Place, float, float, bool]  # the arguments of `Values.find`
Measured = Iterator[tuple[Tensor, Measurement]]


@dataclass
class CacheEntry:
    """What is known of one version of a file. Nothing is gathered unless it `is_wanted` later."""

    is_wanted: bool = False
    label: tuple[str, str] | None = None
    measurements: dict[Place, Measurement] = field(default_factory=dict)
    with_rows: set[Place] = field(default_factory=set)  # whose row norms were asked for
    matches: dict[Search, Matches] = field(default_factory=dict)
    answers: dict[tuple[Place, str], Sequence[float]] = field(default_factory=dict)
    is_cached: bool = False
    has_news: bool = False
    failure: ReadError | None = None
    mismatches: Sequence[Finding] = ()  # of checksums

    def covers(self, tensors: Iterable[Tensor]) -> bool:
        return all(_place(t) in (self.with_rows if roles.is_token_table(t) else self.measurements) for t in tensors)

    def learn(self, measurements: Measured) -> Measured:
        return map(self._note, measurements) if self.is_wanted else measurements

    def _note(self, pair: tuple[Tensor, Measurement]) -> tuple[Tensor, Measurement]:
        tensor, measured = pair
        self.measurements[_place(tensor)], self.has_news = measured, True
        if roles.is_token_table(tensor):
            self.with_rows.add(_place(tensor))
        return pair

    def recall(self, tensors: Iterable[Tensor]) -> Measured:
        if self.failure:
            raise self.failure
        yield from ((tensor, self.measurements[_place(tensor)]) for tensor in tensors)

    def encode(self) -> tuple[bytes, bytes]:
        """Gives the record and the row norms, as docs/store.md describes them."""
        tensors = [
            [
                place,
                [getattr(found.statistics, name) for name in STATISTICS],
                [getattr(found, name) for name in POSITIONS],
                [found.longest_zeros.start, found.longest_zeros.stop],
                len(found.row_norms) if place in self.with_rows else None,
            ]
            for place, found in self.measurements.items()
        ]
        matches = [[place, bands, found] for (place, *bands), found in self.matches.items()]
        members = {"version": MEASUREMENTS_VERSION, "tensors": tensors, "matches": matches}
        members["flat"] = [found.flat for found in self.measurements.values()]
        members["answers"] = [[place, question, answer] for (place, question), answer in self.answers.items()]
        record = json.dumps(members, separators=(",", ":"))
        rows = (found.row_norms for found in self.measurements.values() if found.row_norms)
        return record.encode(), b"".join(struct.pack(f"<{len(norms)}d", *norms) for norms in rows)

    @classmethod
    def decode(cls, record: bytes, row_norms: bytes) -> Self:
        """An entry of another version comes out empty. Release 0.1.0 wrote version 1, and did not say so."""
        entry, members, norms = cls(), json.loads(record), memoryview(row_norms).cast("d")
        if members.get("version", 1) != MEASUREMENTS_VERSION:
            return entry
        for (name, dtype, lengths, offset), statistics, positions, longest, rows in members["tensors"]:
            shape, figures = tuple(lengths), dict(zip(STATISTICS, statistics, strict=True))
            report = TensorReport(name=name, dtype=dtype, shape=shape, count=math.prod(shape), **figures)
            own, norms = (norms[:rows], norms[rows:]) if rows else ((), norms)
            entry.measurements[name, dtype, shape, offset] = Measurement(report, *positions, range(*longest), own)  # type: ignore[call-arg]
            if rows is not None:
                entry.with_rows.add((name, dtype, shape, offset))
        for (name, dtype, lengths, offset), (low, high, either_sign), found in members["matches"]:
            entry.matches[(name, dtype, tuple(lengths), offset), low, high, either_sign] = Matches(*found)
        for measured, flat in zip(entry.measurements.values(), members.get("flat", ()), strict=False):
            measured.flat = flat
        for (name, dtype, lengths, offset), question, answer in members.get("answers", ()):
            entry.answers[(name, dtype, tuple(lengths), offset), question] = answer
        return entry


@dataclass
class CachedValues:
    """Reads a tensor again only for a question that the entry cannot answer, and keeps the answer."""

    values: Values
    entry: CacheEntry

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        question = _place(tensor), low, high, either_sign
        if question not in self.entry.matches:
            self.entry.matches[question], self.entry.has_news = self.values.find(tensor, low, high, either_sign), True
        return self.entry.matches[question]

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        return self.values.measure(tensor, spans)

    def ask(self, tensor: Tensor, question: Question) -> Sequence[float]:
        if (key := (_place(tensor), question)) not in self.entry.answers:
            self.entry.answers[key], self.entry.has_news = self.values.ask(tensor, question), True
        return self.entry.answers[key]


class Cache:
    """Shares entries between the names of one file, and with a folder also between runs."""

    def __init__(self, folder: str | None, answers: bool = True) -> None:
        """Unless it `answers`, every file is read, and the folder only learns."""
        self.answers = answers
        self.visits: Counter[Hashable] = Counter()  # still to come, to files that have several names
        self.shared: dict[Hashable, tuple[CacheEntry, list[Place]]] = {}
        self.database = None
        if folder is not None:
            from tensorcheck.execution.database import Database

            self.database = Database(folder)

    def close(self) -> None:
        if self.database:
            self.database.close()

    def entry_for(self, file: CheckpointFile) -> tuple[CacheEntry, bool]:
        """Gives what will be known of the file by the time its turn comes, and says whether it has to be read."""
        identity = file.version.identity
        entry, places = self.shared.pop(identity, (None, None))
        must_read = False
        # A tensor may go by its file's name, and a link in another folder has other companions.
        if not entry or places != list(map(_place, file.measured)) or file.header.companions or file.weights:
            entry = self._load(file)
            must_read = not entry.is_cached
        if (visits := self.visits.pop(identity, 0) - 1) > 0:
            self.visits[identity], entry.is_wanted = visits, True
            self.shared[identity] = entry, list(map(_place, file.measured))
        return entry, must_read

    def keep(self, entry: CacheEntry) -> None:
        """Call it once the file has been verified. One that fails a checksum is not kept, so that it fails again."""
        if self.database and entry.label and entry.has_news and not entry.mismatches:
            self.database.store(entry.label, *entry.encode())
            entry.has_news = False

    def forget(self, entry: CacheEntry) -> None:
        """For a file that has failed a checksum. Bytes can rot and leave its stamp as it was."""
        if self.database and entry.label:
            self.database.store(entry.label, *CacheEntry().encode())
            entry.label = None

    def has_verified(self, version: FileVersion, sealed: "SealedFile") -> bool:
        """Whether an earlier run found this version of a file to match this entry of a seal."""
        if not (self.database and self.answers and (label := _seal_label(version, sealed))):
            return False
        return self.database.load(label) == [MATCHED, b""]

    def note_verified(self, version: FileVersion, sealed: "SealedFile", has_matched: bool) -> None:
        """A failure is kept too, since bytes can rot and leave the stamp as it was."""
        if self.database and (label := _seal_label(version, sealed)):
            self.database.store(label, MATCHED if has_matched else b"false", b"")

    def _load(self, file: CheckpointFile) -> CacheEntry:
        if not (self.database and file.measured and (label := _label(file))):
            return CacheEntry()
        stored = self.database.load(label) if self.answers else None
        entry = CacheEntry.decode(*stored) if stored else CacheEntry()
        entry.is_wanted, entry.label, entry.is_cached = True, label, entry.covers(file.measured)
        return entry


def _label(file: CheckpointFile) -> tuple[str, str] | None:
    """A change of any file that holds its values alters the stamp, as does a config that changes how they decode."""
    versions = [*file.versions, *file.sibling_versions]
    if len(labels := [label for version in versions if (label := version.label())]) < len(versions):
        return None
    (name, stamp), *others = labels
    ways = [(matrix_of(weight).decoder, matrix_of(weight).numbers(weight)) for weight in file.weights]
    digests = [hashlib.sha256(repr(ways).encode()).hexdigest()] if ways else []
    return name, "; ".join([stamp, *(" ".join(label) for label in others), *digests])


def _seal_label(version: FileVersion, sealed: "SealedFile") -> tuple[str, str] | None:
    """No path has a zero byte, so this names no file's measurements."""
    if not (label := version.label()):
        return None
    name, stamp = label
    return f"{name}\0seal", f"{stamp}; {sealed.size} {hashlib.sha256(sealed.hashes).hexdigest()}"


def _place(tensor: Tensor) -> Place:
    return tensor.name, tensor.type_name, tensor.shape, tensor.extents[0].offset
