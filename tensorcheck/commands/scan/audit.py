"""Holds the files of a scan to their seals and checksums, and takes the hashes for a new seal."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.checksums import of_a_download
from tensorcheck.checkpoints.group import Role
from tensorcheck.checkpoints.ledger import Entry, Ledger
from tensorcheck.checkpoints.names.seals import is_document
from tensorcheck.checkpoints.select import SKIPPED, Selection, path_matcher
from tensorcheck.commands.scan.claims import CACHED, HEADER_ONLY, SELECTED, Claim
from tensorcheck.errors import ReadError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.hashing import complete
from tensorcheck.execution.plan import Hashings
from tensorcheck.execution.run import Reader
from tensorcheck.records import Finding, NotChecked
from tensorcheck.rules import checksums
from tensorcheck.storage.base import CHANGED, FileVersion
from tensorcheck.storage.hashing import start_hash
from tensorcheck.words import counted, relative

UNCOVERED = "--verify finds no checksum, CRC or seal that covers it"
REMEMBERED_BYTES = 1 << 20  # from which on a file's sums are kept for its other names


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[NotChecked] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of the files that were held in full to each origin

    @property
    def compared(self) -> list[str]:
        return [f"{origin}: {counted(count, 'file')}" for origin, count in self.counts.items()]

    def skip(self, path: str | None, reason: str, blocking: bool = False) -> None:
        self.gaps.append(NotChecked(path=path, reason=reason, blocking=blocking))


class Auditor:
    """For each file, give the reader its `hashings` of the `claims`. Once a checkpoint has been read, call `audit`."""

    def __init__(
        self, reader: Reader, cache: Cache, ledger: Ledger, selection: Selection, header_only: bool, verify: bool
    ) -> None:
        self.reader, self.cache, self.ledger, self.verify = reader, cache, ledger, verify
        self.leaves_out = path_matcher(selection.skip_files)
        is_selective = (selection.include or selection.exclude) and not verify
        self.excuse = HEADER_ONLY if header_only else SELECTED if is_selective else None
        self.sums: dict[tuple[Hashable, str], dict[int, bytes]] = {}  # by a file's identity, and the algorithm
        self.drafted: dict[Entry, FileVersion] = {}

    def claims(self, checkpoint: Checkpoint, file: CheckpointFile, is_cached: bool) -> list[Claim]:
        assert checkpoint.group
        storage, is_whole = checkpoint.group.storage, len(file.selected) == len(file.header.tensors)
        excuse = None if self.excuse == SELECTED and is_whole else self.excuse
        claims = []
        for version in (version for version in file.versions if not self.leaves_out(version.path)):
            entry = self.ledger.take(storage, version.path)
            if entry or self.verify:
                claims.append(self._claim(entry or Entry(storage, version.path), version, file, excuse, is_cached))
        return claims

    def hashings(self, claims: Sequence[Claim]) -> Hashings:
        """Tensors that are spread over files are not read file by file, so the sums of those files are taken later."""
        is_alone = len(claims) == 1 and claims[0].file and not claims[0].file.header.companions
        wanted = ((claim, [h for h in claim.hashings if is_alone or not h.is_sequential]) for claim in claims)
        return {claim.version: hashings for claim, hashings in wanted if hashings}

    def drop(self, claims: Iterable[Claim]) -> None:
        """For a file that could not be read."""
        for hashing in (hashing for claim in claims for hashing in claim.hashings):
            self.reader.hashes.pop(hashing, None)

    def audit(self, checkpoint: Checkpoint, claims: Sequence[Claim]) -> Outcome:
        """Judges the checkpoint's files, and those beside them that belong to no other."""
        claims = _once_each(claims)
        outcome, beside = Outcome(), self.ledger.take_beside(checkpoint)
        self._judge([*claims, *self._opened(beside, outcome)], outcome, checkpoint)
        for claim in (claim for claim in claims if self.verify and claim.is_uncovered):
            outcome.skip(claim.entry.path, UNCOVERED, checkpoint.role is not Role.DATA)
        return outcome

    def audit_the_rest(self, inside: str | None) -> Iterator[tuple[str, Outcome]]:
        """Judges the files that no checkpoint has taken. It gives an outcome for each of their folders."""
        wanted, elsewhere = self.ledger.take_the_rest() if inside is None else (self.ledger.take_inside(inside), [])
        by_folder = defaultdict(list)
        for entry in wanted:
            by_folder[os.path.dirname(entry.path) or os.curdir].append(entry)
        for path, entries in by_folder.items():
            outcome = Outcome()
            self._judge(list(self._opened(entries, outcome)), outcome, Checkpoint(path))
            yield path, outcome
        for seal, count in Counter(entry.seal for entry in elsewhere if entry.sealed).items():
            (outcome := Outcome()).skip(seal, f"{count:,} of the files that it lists, since they were not named")
            yield seal or "", outcome

    def _claim(
        self, entry: Entry, version: FileVersion, file: CheckpointFile | None, excuse: str | None, may_be_cached: bool
    ) -> Claim:
        """The cache answers only for a file that has matched this very seal, and has not changed since."""
        if may_be_cached and entry.sealed and excuse != HEADER_ONLY and self.cache.has_verified(version, entry.sealed):
            excuse = CACHED
        sums = [*entry.checksums, *of_a_download(entry.storage, version)] if self.verify else []
        return Claim(entry, version, list(dict.fromkeys(sums)), file, excuse)

    def _opened(self, entries: Iterable[Entry], outcome: Outcome) -> Iterator[Claim]:
        for entry in entries:
            if self.leaves_out(entry.path):
                outcome.skip(entry.path, SKIPPED)
            elif not (entry.sealed or entry.draft or self.verify):
                _judge_the_cover(entry, outcome)
            else:
                try:
                    with entry.storage.open(entry.path) as file:
                        version = file.version
                except ReadError as error:
                    _judge_the_failure(entry, error, outcome)
                else:
                    is_due = self.excuse == SELECTED and is_document(entry.path)  # the rules read it in any case
                    yield self._claim(entry, version, None, None if is_due else self.excuse, may_be_cached=True)

    def _judge(self, claims: Sequence[Claim], outcome: Outcome, checkpoint: Checkpoint) -> None:
        hashes = self.reader.hashes
        for claim in claims:
            for hashing in filter(lambda hashing: hashing.is_sequential, claim.hashings):
                hashes[hashing] |= self.sums.get((claim.version.identity, hashing.algorithm), {})
        failures = complete(self.reader, {c.version: {h: c.wanted(h) for h in c.hashings} for c in claims})
        for claim in claims:
            _judge_the_cover(claim.entry, outcome)
            if error := failures.get(claim.version):
                outcome.skip(claim.entry.path, str(error), blocking=True)
                continue
            self._compare_with_the_seal(claim, outcome, checkpoint.path)
            self._compare_with_the_sums(claim, outcome)
            self._fill_in_the_draft(claim)
        self.drop(claims)

    def _compare_with_the_seal(self, claim: Claim, outcome: Outcome, owner: str | None) -> None:
        if not (hashing := claim.as_sealed) or not (sealed := claim.entry.sealed):
            return
        path, size, hashes = claim.entry.path, claim.version.size, self.reader.hashes.get(hashing, {})
        changed = [sealed.span(number) for number in sorted(hashes) if hashes[number] != sealed.hash_of(number)]
        if changed or size != sealed.size:
            places = claim.places(claim.file.header.tensors if claim.file else ())
            outcome.findings += [checksums.resized(path, size, sealed.size, places)] if size != sealed.size else []
            outcome.findings += checksums.changed_blocks(path, changed, places)
        is_hashed_in_full, has_matched = len(hashes) == len(hashing.blocks), not changed and size == sealed.size
        if is_hashed_in_full or not has_matched:
            self.cache.note_verified(claim.version, sealed, has_matched)
        if is_hashed_in_full:
            outcome.counts["the seal"] += 1
        else:
            outcome.skip(owner, claim.excuse or CHANGED, blocking=not claim.excuse)

    def _compare_with_the_sums(self, claim: Claim, outcome: Outcome) -> None:
        for checksum in claim.checksums:
            hashing = claim.as_summed(checksum)
            found = self.reader.hashes[hashing][0] if hashing.size else start_hash(hashing).digest()
            if hashing.size >= REMEMBERED_BYTES:
                self.sums[claim.version.identity, hashing.algorithm] = {0: found}
            origin, algorithm, stated = checksum
            outcome.counts[origin] += 1
            if found != stated:
                outcome.findings.append(checksums.wrong_sum(claim.entry.path, origin, algorithm, found, stated))

    def _fill_in_the_draft(self, claim: Claim) -> None:
        if (hashing := claim.as_drafted) and (draft := claim.entry.draft):
            hashes = b"".join(self.reader.hashes[hashing][number] for number in hashing.blocks)
            claim.entry.draft = draft._replace(size=hashing.size, hashes=hashes)
            self.drafted[claim.entry] = claim.version


def _once_each(claims: Sequence[Claim]) -> list[Claim]:
    """A file of pieces is claimed for itself, and by way of the file that has been given the whole tensors."""
    kept: dict[FileVersion, Claim] = {}
    for claim in claims:
        if claim.version not in kept or (claim.file and claim.file.header.tensors):
            kept[claim.version] = claim
    return list(kept.values())


def _judge_the_cover(entry: Entry, outcome: Outcome) -> None:
    if entry.gap:
        outcome.gaps.append(entry.gap)
    elif entry.seal and not (entry.sealed or entry.draft):
        outcome.findings.append(checksums.added(entry.path, relative(entry.seal)))


def _judge_the_failure(entry: Entry, error: ReadError, outcome: Outcome) -> None:
    """A list of sums often covers more than was downloaded, so only a seal's file can be missed."""
    if entry.draft or entry.storage.exists(entry.path):
        outcome.skip(entry.path, str(error), blocking=True)
    elif entry.sealed:
        outcome.findings.append(checksums.gone(entry.path, entry.sealed.size))
    else:
        for origin in dict.fromkeys(checksum.origin for checksum in entry.checksums):
            outcome.skip(entry.path, f"listed in {origin}, and not here")
