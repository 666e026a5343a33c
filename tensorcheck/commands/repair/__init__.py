"""Writes a mended copy of a checkpoint. It is copied out of sight, mended there, put in its place, and scanned."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain

from tensorcheck.checkpoints.names.seals import seal_of_file
from tensorcheck.commands.repair import differences, finiteness, losses, lossless, surplus
from tensorcheck.commands.repair.archives import Crcs
from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.diagnosis import Diagnosis, scan
from tensorcheck.commands.repair.library import try_opening
from tensorcheck.commands.repair.places import InputTree, check_nothing_is_lost, check_target, is_in_an_archive
from tensorcheck.commands.repair.repairer import Repairer
from tensorcheck.commands.repair.sealed import Seals
from tensorcheck.commands.repair.source import SourceFiles
from tensorcheck.commands.repair.sums import SumLists
from tensorcheck.errors import ReadError
from tensorcheck.execution.run import Reader
from tensorcheck.formats.registry import is_checkpoint_name
from tensorcheck.records import Finding, ScanReport
from tensorcheck.records.repairs import RepairReport, Unmended
from tensorcheck.rules.finiteness import INF, NAN
from tensorcheck.rules.garbage import FILLED_HOLE, OUTLIER
from tensorcheck.rules.holes import ZERO_HOLE
from tensorcheck.rules.magnitudes import HUGE_VALUE, SATURATED
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.rules.repairs import UNPROVEN_REPAIR
from tensorcheck.rules.structure import BAD_HEADER, CHECKSUM_MISMATCH, TRAILING_BYTES, TRUNCATED
from tensorcheck.storage.copying import Copier
from tensorcheck.storage.outputs import draft_for


@dataclass(frozen=True)
class RepairOptions:
    source: str | None
    fills: bool
    force: bool
    policy: Policy


def repair(tree: InputTree, target: str, options: RepairOptions, reader: Reader) -> RepairReport:
    check_target(tree, options.source, target, options.force)
    source = None if options.source is None else SourceFiles(options.source, tree)
    with draft_for(target) as draft, closing(Copier()) as copier:
        copy = Copy(tree, draft, copier, target)
        copy.fill(reader.counter)
        approximate = _mend(copy, source, options, reader)
        gaps = copy.gaps()
        copier.wait()
        check_target(tree, options.source, target, options.force)  # which may have appeared meanwhile
        check_nothing_is_lost(target, lambda name: os.path.lexists(copy.path_of(name)))
        _put(copy)
    scanned = scan(target, reader, options.policy)
    opened = dict(try_opening(scanned))
    for finding in scanned.findings:
        if finding.severity == "error" and finding.tensor and finding.path and is_in_an_archive(finding.path):
            copy.unmended.append(Unmended(path=finding.path, tensor=finding.tensor, reason="it lies in an archive"))
    own, suppressed = options.policy.judge(
        [*copy.findings, *_still_garbled(scanned, copy, approximate), *filter(None, opened.values())]
    )
    return RepairReport(
        written=target,
        changes=tuple(copy.changes),
        unmended=tuple(dict.fromkeys(copy.unmended)),
        opened=tuple(path for path, refusal in opened.items() if not refusal),
        scan=scanned,
        findings=(*scanned.findings, *own),
        not_checked=(*scanned.not_checked, *gaps, *copy.not_checked),
        strict=scanned.strict,
        suppressed=add_up((*scanned.suppressed, *suppressed)),
        npu=scanned.npu,
    )


def _mend(copy: Copy, source: SourceFiles | None, options: RepairOptions, reader: Reader) -> dict[str, set[str]]:
    """Mends the copy: with exact bytes first, then values from another save, and zeros last. Checksums follow.

    Gives the files whose new values are approximate, each with its tensors that held stray bytes.
    """
    seals = Seals(copy, source, reader.threads)
    seals.restore()
    if not os.path.exists(copy.path):
        raise ReadError("the file is gone, and only --from with a copy of it can bring it back").at(copy.tree.path)
    sums = SumLists(copy, source, reader)
    sums.restore(seals.restored | seals.damaged.keys(), seals.nearest)
    exact = seals.restored | sums.restored  # these files take no other values from SOURCE
    spared = exact | seals.damaged.keys()  # and these keep their headers
    weights = (copy.path_of(name) for name in copy.tree.files if is_checkpoint_name(name) or not copy.tree.is_folder)
    wants_values = options.fills or (source is not None and not exact.issuperset(weights))
    repairer = Repairer(copy, source, reader, Crcs(copy))
    found = Diagnosis(copy, reader, options.policy, header_only=not wants_values)
    shifted = surplus.mend(repairer, sums, found.faults(TRAILING_BYTES, BAD_HEADER, TRUNCATED, but=spared))
    spared |= shifted
    found.refresh()
    lost = list(losses.make_room(repairer, list(found.faults(TRUNCATED, BAD_HEADER, but=spared))))
    found.refresh()
    if source:
        losses.restore_storages(repairer, found.faults(CHECKSUM_MISMATCH, but=spared))
        for loss in chain(lost, losses.holes(repairer, found.faults(ZERO_HOLE, FILLED_HOLE, NAN, but=spared))):
            losses.take(repairer, found.owners[loss.path][1], loss)
        found.refresh()
    if wants_values:
        finiteness.mend(repairer, found.faults(NAN, INF, but=shifted), exact, options.fills, options.force)
    vouched_for = spared | seals.nearest.keys() | {path for path, failures in sums.failed.items() if not failures}
    same = differences.mend(repairer, found, vouched_for) if source and wants_values else set()
    lossless.mend(copy, repairer.crcs, found, spared)
    zeroed = {change.path for change in copy.changes if change.action == "zeroed"}
    approximate = {p for p, spans in repairer.replaced.items() if spans and (p not in same or copy.final(p) in zeroed)}
    repairer.crcs.renew()
    sums.renew(approximate)
    seals.renew()
    return {copy.final(path): repairer.garbled[path] for path in approximate}


def _still_garbled(scanned: ScanReport, copy: Copy, approximate: Mapping[str, set[str]]) -> Iterator[Finding]:
    """Finds the mended tensors that held stray bytes, which make a few values NaN and many more wrong."""
    mended = {(change.path, change.tensor) for change in copy.changes if change.path in approximate}
    rules = {rule.name for rule in (OUTLIER, HUGE_VALUE, SATURATED)}
    wild = {(f.path, f.tensor) for f in scanned.findings if f.rule in rules and f.severity == "warning"}
    garbled = {(path, name) for path, names in approximate.items() for name in names}
    for path, name in sorted((mended & wild) | garbled):
        problem = "The values that were replaced seem to be stray bytes, so others around them are wrong too"
        yield UNPROVEN_REPAIR.finding(problem, path, name)


def _put(copy: Copy) -> None:
    """Moves the copy to its place. A file's seal goes first, so the copy is never seen with none or the old one."""
    if not copy.tree.is_folder:
        seal = seal_of_file(copy.path)
        if os.path.exists(seal):
            copy.draft.put(seal, copy.final(seal))
        else:
            with suppress(FileNotFoundError):
                os.unlink(copy.final(seal))
                copy.note("dropped", seal, "the seal of the file that --force replaces")
    copy.draft.put(copy.path, copy.target)
