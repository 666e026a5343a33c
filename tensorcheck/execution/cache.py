"""What has been measured already: under another name of the same file, or by an earlier run."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.encodings.weights import matrix_of
from tensorcheck.errors import ReadError
from tensorcheck.execution.tables import Bands, spelled
from tensorcheck.records.tensors import Mismatch, Tensor
from tensorcheck.statistics import SUMMARY_BYTES, Matches, Measurement, Question, StatisticsTable, ValueReader
from tensorcheck.storage.base import FileVersion

if TYPE_CHECKING:
    from tensorcheck.formats.seal import SealedFile

# Raise it when a fix changes what is measured of some file, or the fields of `Summary` change. Entries of version 1 are
# migrated, which then has to stop.
VERSION = 2
MATCHED = b"true"

Label = tuple[str, str]  # a lasting name for a file, and the stamp of one version of it


@dataclass(eq=False, repr=False)
class CacheEntry:
    """What is known of one version of a file. Its table has no tensors, so `keys` name the rows."""

    is_wanted: bool = False  # later, or else nothing is kept
    label: Label | None = None
    keys: list[str] = field(default_factory=list)
    table: StatisticsTable = field(default_factory=lambda: StatisticsTable((), b"", {}))
    bands: str = ""  # for which the table has counted the flushed values
    answers: dict[tuple[Any, ...], Sequence[Any]] = field(default_factory=dict)  # by a key, and a rule's question
    is_cached: bool = False
    has_news: bool = False
    failure: ReadError | None = None
    mismatches: Sequence[Mismatch] = ()

    def covers(self, tensors: Sequence[Tensor], with_rows: set[Tensor]) -> bool:
        rows = self._rows(tensors)
        return rows is not None and all(
            row in self.table.row_norms for row in compress(rows, map(with_rows.__contains__, tensors))
        )

    def learn(self, table: StatisticsTable, bands: Bands, mismatches: Sequence[Mismatch]) -> None:
        self.mismatches = mismatches
        if self.is_wanted:
            self.keys, self.table, self.bands, self.has_news = _keys(table.tensors), table, spelled(bands), True

    def recall(self, tensors: Sequence[Tensor]) -> StatisticsTable:
        if self.failure:
            raise self.failure
        rows, table = self._rows(tensors), self.table
        assert rows is not None
        if isinstance(rows, range):
            return StatisticsTable(tensors, table.summaries, table.row_norms, table.flushed)
        return table.take(rows, tensors)

    def _rows(self, tensors: Sequence[Tensor]) -> Sequence[int] | None:
        """Gives a range if the table has just these tensors, and None if it lacks one."""
        keys = _keys(tensors)
        if keys == self.keys:
            return range(len(keys))
        rows = {key: row for row, key in enumerate(self.keys)}
        return [rows[key] for key in keys] if rows.keys() >= set(keys) else None

    def encode(self) -> tuple[bytes, bytes]:
        """Gives the record, and the numbers in little-endian order.

        Those are each tensor's `Summary` as the kernels store it, then an int64 for each if there are `bands`, and then
        the row norms as float64.
        """
        table = self.table
        record = {
            "version": VERSION,
            "keys": self.keys,
            "bands": self.bands,
            "row_norms": [[row, len(norms)] for row, norms in table.row_norms.items()],
            "answers": list(self.answers.items()),
        }
        row_norms = (array("d", norms).tobytes() for norms in table.row_norms.values())
        numbers = b"".join([table.summaries, array("q", table.flushed).tobytes(), *row_norms])
        return json.dumps(record, separators=(",", ":")).encode(), numbers

    @classmethod
    def decode(cls, text: bytes, numbers: bytes, bands: Bands) -> Self:
        """The reverse of `encode`. An entry of an unknown version comes out empty."""
        record = json.loads(text)
        if record.get("version", 1) == 1:
            from tensorcheck.execution.migration import from_version_1

            record, numbers = from_version_1(record, numbers, bands)
        elif record["version"] != VERSION:
            return cls()
        count, row_norms = len(record["keys"]), dict[int, Sequence[float]]()
        start = count * SUMMARY_BYTES
        stop = start + 8 * count * bool(record["bands"])
        flushed, norms = array("q", numbers[start:stop]), memoryview(numbers)[stop:].cast("d")
        for row, length in record["row_norms"]:
            row_norms[row], norms = norms[:length], norms[length:]
        answers = {tuple(question): answer for question, answer in record["answers"]}
        table = StatisticsTable((), numbers[:start], row_norms, flushed)
        return cls(keys=record["keys"], table=table, bands=record["bands"], answers=answers)


@dataclass(eq=False, repr=False)
class CachedValues:
    """Reads a tensor again only for a question that the entry cannot answer, and keeps the answer."""

    values: ValueReader
    entry: CacheEntry
    cache: "Cache"

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        question = *_keys([tensor]), low, high, either_sign
        if question not in self.entry.answers:
            self.cache.add_answer(self.entry, question, self.values.find(tensor, low, high, either_sign))
        return Matches(*self.entry.answers[question])

    def ask(self, tensor: Tensor, question: Question) -> Sequence[float]:
        key = *_keys([tensor]), question
        if key not in self.entry.answers:
            self.cache.add_answer(self.entry, key, self.values.ask(tensor, question))
        return self.entry.answers[key]

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        return self.values.measure(tensor, spans)


class Cache:
    """Shares entries between the names of one file, and with a folder also between runs."""

    def __init__(self, folder: str | None) -> None:
        self.answers = True  # or else every file is read, and the folder only learns
        self.visits: Counter[Hashable] = Counter()  # still to come, to files that have several names
        self.shared: dict[Hashable, tuple[CacheEntry, list[str]]] = {}  # each with the keys that it will have
        self.unsaved: list[CacheEntry] = []
        self.database = None
        if folder is not None:
            from tensorcheck.execution.database import Database

            self.database = Database(folder)

    def close(self) -> None:
        self._save()
        if self.database:
            self.database.close()

    def expect_again(self, version: FileVersion) -> None:
        self.visits[version.identity] = self.visits.get(version.identity, 1) + 1

    def entry_for(self, file: CheckpointFile, with_rows: set[Tensor], bands: Bands) -> tuple[CacheEntry, bool]:
        """Gives what will be known of the file by the time its turn comes, and says whether it has to be read."""
        identity = file.version.identity
        entry, keys = self.shared.pop(identity, (None, None))
        must_read = False
        # A tensor may go by its file's name, and a link in another folder has other companions.
        if not entry or keys != _keys(file.measured) or file.header.companions or file.weights:
            entry = self._load(file, with_rows, bands)
            must_read = not entry.is_cached or (bool(bands) and entry.bands != spelled(bands))
        visits = self.visits.pop(identity, 0) - 1
        if visits > 0:
            self.visits[identity], entry.is_wanted = visits, True
            self.shared[identity] = entry, _keys(file.measured)
        return entry, must_read

    def keep(self, entry: CacheEntry) -> None:
        """Saves an entry. Call it once the file has been verified."""
        self.unsaved.append(entry)
        self._save()

    def add_answer(self, entry: CacheEntry, question: tuple[Any, ...], answer: Sequence[Any]) -> None:
        """Keeps an answer, which is saved with the next file or at the end."""
        entry.answers[question] = answer
        if not entry.has_news:
            entry.has_news = True
            self.unsaved.append(entry)

    def forget(self, entry: CacheEntry) -> None:
        """Drops the entry of a file that has failed a checksum. Bytes can rot and leave its stamp as it was."""
        if self.database and entry.label:
            self.database.store(entry.label, *CacheEntry().encode())
            entry.label = None

    def has_verified(self, version: FileVersion, sealed: "SealedFile") -> bool:
        """Whether an earlier run found this version of a file to match this entry of a seal."""
        if not (self.database and self.answers and (label := _seal_label(version, sealed))):
            return False
        return self.database.load(label) == [MATCHED, b""]

    def note_verified(self, version: FileVersion, sealed: "SealedFile", has_matched: bool) -> None:
        """Keeps whether a file has matched its seal. A failure replaces an earlier match of the same stamp."""
        if self.database and (label := _seal_label(version, sealed)):
            self.database.store(label, MATCHED if has_matched else b"false", b"")

    def _save(self) -> None:
        """Stores the entries that have news. That of a file that fails a CRC is left out, so that it fails again."""
        while self.unsaved:
            entry = self.unsaved.pop()
            if self.database and entry.label and entry.has_news and not entry.mismatches:
                self.database.store(entry.label, *entry.encode())
            entry.has_news = False

    def _load(self, file: CheckpointFile, with_rows: set[Tensor], bands: Bands) -> CacheEntry:
        if not (self.database and file.measured and (label := _label(file))):
            return CacheEntry()
        stored = self.database.load(label) if self.answers else None
        entry = CacheEntry.decode(stored[0], stored[1], bands) if stored else CacheEntry()
        entry.is_wanted, entry.label = True, label
        entry.is_cached = bool(stored) and entry.covers(file.measured, with_rows)
        return entry


def _keys(tensors: Iterable[Tensor]) -> list[str]:
    """Names the rows. A quantised weight may have the name of its codes, and never has their type."""
    return [f"{tensor.type_name} {tensor.name}" for tensor in tensors]


def _label(file: CheckpointFile) -> Label | None:
    """Gives a file's name, and a stamp of all the files that hold its values and of how those decode."""
    versions = file.all_versions
    labels = list(filter(None, (version.label() for version in versions)))
    if len(labels) < len(versions):
        return None
    (name, stamp), *others = labels
    ways = [(matrix_of(weight).decoder, matrix_of(weight).numbers(weight)) for weight in file.weights]
    digests = [hashlib.sha256(repr(ways).encode()).hexdigest()] if ways else []
    return name, "; ".join([stamp, *(" ".join(label) for label in others), *digests])


def _seal_label(version: FileVersion, sealed: "SealedFile") -> Label | None:
    """Gives the label for a file's match with its seal. A zero byte sets it apart from any path."""
    if not (label := version.label()):
        return None
    name, stamp = label
    return f"{name}\0seal", f"{stamp}; {sealed.size} {hashlib.sha256(sealed.hashes).hexdigest()}"
