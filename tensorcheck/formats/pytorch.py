"""What `torch.save` writes: a zip archive of a pickle and its storages, or in older files one after the other.

A file that is one plain pickle, as Paddle's `.pdparams` and `.pdopt` are, is read as those older files are.
"""

import re

from tensorcheck.dtypes import BF16, U16
from tensorcheck.formats import archives, foreign, limits
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import dangers
from tensorcheck.formats.pickles.contents import describe, has_lost_its_model, is_empty
from tensorcheck.formats.pickles.standins import fields
from tensorcheck.formats.pickles.storages import Saved, read_pickles
from tensorcheck.formats.pickles.unpickler import Pickle, unpickle
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Purpose
from tensorcheck.words import counted, listed

PICKLE, CONSTANTS = "data", "constants"  # each is NAME.pkl, with its storages in NAME/; only TorchScript has constants
MIN_UNKNOWN_BYTES = 4096  # of a member that is listed, since it may hold values
SETTINGS = "version", ".format_version", ".storage_alignment", ".data/serialization_id", "byteorder"
OF_AN_EXPORT = "archive_format", "serialized_exported_program.json"
DIRECTORY_BYTES = 98  # at least, at the end of an archive
PADDLE_SUFFIXES = ".pdparams", ".pdopt", ".pdema", ".distcp"
PADDLE_NAMES = "StructuredToParameterName@@"  # the key of its table of internal names
EMPTY_STATE_DICT = Flaw(Breach.NO_TENSORS, "The file is well formed, but its state dict is empty")


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, pickle = read_part(FilePart.whole(file))
    if not any(flaw.rule == Breach.UNSAFE_PICKLE for flaw in header.flaws) and not _is_script(pickle):
        header.flaws += dangers.refusals(pickle.names, pickle.protocol)
    if (is_empty(pickle.root) and not header.tensors) or has_lost_its_model(pickle.root, header.tensors):
        header.flaws.append(EMPTY_STATE_DICT)
    limits.check_views(header.tensors, file.size)
    return header


def read_pickle(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, pickle = read_part(FilePart.whole(file))
    is_safe = all(flaw.rule != Breach.UNSAFE_PICKLE for flaw in header.flaws)
    if is_safe and any(name.endswith("joblib.numpy_pickle.NumpyArrayWrapper") for name in pickle.names):
        raise foreign.refusal("a joblib file")  # whose arrays lie between the opcodes
    if (file.version.path or "").lower().endswith(PADDLE_SUFFIXES) or PADDLE_NAMES in fields(pickle.root):
        for tensor in header.tensors:
            if tensor.dtype is U16:  # NumPy has no BF16, so Paddle saves it as this
                tensor.dtype = BF16
    if is_empty(pickle.root) and not header.tensors:
        header.flaws.append(EMPTY_STATE_DICT)
    limits.check_views(header.tensors, file.size)
    return header


def is_archive(part: FilePart) -> bool:
    return part.read(0, len(archives.MAGIC)) == archives.MAGIC


def read_part(part: FilePart, root_name: str = "") -> tuple[Header, Pickle]:
    budget = Budget()
    faults, is_zipped = Header(), is_archive(part)
    entries = archives.entries(part, faults, archives.miniz_fault) if is_zipped else None
    if entries is None:
        saved = _salvage(part, budget) if is_zipped else read_pickles(part, budget)
        return describe(saved, part, budget, root_name), saved.pickle
    archive = _TorchArchive(entries)
    if f"{PICKLE}.pkl" not in archive.members:
        if not faults.flaws and not archive.members.keys().isdisjoint(OF_AN_EXPORT):
            raise foreign.refusal("a torch.export archive whose members are in an unusual order")
        if faults.flaws or any(name.startswith(f"{PICKLE}/") for name in archive.members):
            return Header(flaws=faults.flaws or [damage(f"The archive has no {PICKLE}.pkl")]), Pickle()
        raise foreign.refusal(foreign.kind_named(part.version.path or "") or "a zip archive of other files")
    saved = archive.load(PICKLE, budget)
    header = describe(saved, part, budget, root_name)
    if f"{CONSTANTS}.pkl" in archive.members:
        constants = describe(archive.load(CONSTANTS, budget), part, budget, "CONSTANTS")
        for tensor in constants.tensors:
            tensor.purpose = Purpose.CONSTANT
        header.include(constants)
    header.flaws[:0] = faults.flaws
    archive.check_the_rest(header)
    return header, saved.pickle


class _TorchArchive:
    """The members, which lie in one folder of any name. Each leaves `members` once it is accounted for."""

    def __init__(self, entries: list[archives.ZipMember]) -> None:
        pickles = (entry.name for entry in entries if f"/{entry.name}".endswith(f"/{PICKLE}.pkl"))
        top = min(pickles, key=len, default=f"{entries[0].name.partition('/')[0]}/" if entries else "")
        self.members = {entry.name.removeprefix(top.removesuffix(f"{PICKLE}.pkl")): entry for entry in entries}
        if not any(entry.crc for entry in entries):  # `set_crc32_options(False)`
            self.members = {name: entry._replace(crc=None) for name, entry in self.members.items()}
        order = self.members.get("byteorder")
        self.is_big_endian = order is not None and order.start(8) == b"big"

    def load(self, name: str, budget: Budget) -> Saved:
        entry = self.members.pop(f"{name}.pkl")
        contents = entry.contents()
        mismatches = list(entry.check())
        if mismatches or not contents:
            # `torch.load` takes no notice of the CRC, so what the pickle names still matters.
            names = unpickle(contents, 0, budget).names if contents else {}
            flaws = mismatches or [damage(f"{entry.name} cannot be inflated")]
            return Saved(Pickle(names=names, error="it is damaged"), flaws=flaws)
        saved = Saved(unpickle(contents, 0, budget), is_big_endian=self.is_big_endian)
        if saved.pickle.error:
            saved.flaws.append(damage(f"{entry.name} is damaged ({saved.pickle.error})"))
        self.place(name, saved)
        if lost := [f"{name}/{key}" for key in saved.storages if key not in saved.places]:
            saved.flaws.append(damage(f"The archive lacks {listed(sorted(lost))}, or holds another number of bytes"))
        return saved

    def place(self, name: str, saved: Saved) -> None:
        for key, storage in saved.storages.items():
            entry = self.members.pop(f"{name}/{key}", None)
            if entry and entry.size >= storage.size:
                is_plain = entry.crc is None and not entry.is_deflated
                saved.places[key] = entry.stored.extent() if is_plain else Extent(entry.member(), 0)

    def check_the_rest(self, header: Header) -> None:
        if any(flaw.rule in (Breach.CHECKSUM_MISMATCH, Breach.BAD_HEADER) for flaw in header.flaws):
            return  # they may be storages that no tensor claims
        for name, entry in self.members.items():
            header.flaws += entry.check()
            if entry.crc is None and name in SETTINGS and not re.fullmatch(rb"\d+\n?|little|big", entry.start(64)):
                header.flaws.append(damage(f"{entry.name} is damaged"))
            if entry.size >= MIN_UNKNOWN_BYTES and not name.startswith("code/"):
                header.skipped.append(Skipped(f"{name}: {counted(entry.size, 'byte')} that no tensor holds"))


def whole_members(part: FilePart, budget: Budget) -> tuple[Saved, list[archives.ZipMember]]:
    """Finds the whole members of an archive without a directory. Its pickle gives the sizes of the storages."""
    saved, sizes = Saved(Pickle(error="it is lost")), dict[str, int]()

    def size_of(name: str, rest: FilePart) -> int | None:
        nonlocal saved
        if name.partition("/")[2] != f"{PICKLE}.pkl" or not saved.pickle.error:
            return sizes.get(name.partition("/")[2])
        saved = Saved(unpickle(rest, 0, budget))
        sizes.update({f"{PICKLE}/{key}": storage.size for key, storage in saved.storages.items()})
        return saved.pickle.end

    entries = list(archives.salvage(part, size_of))
    if saved.pickle.error or not entries or any(entries[0].check() if entries[0].crc else ()):
        saved.pickle.error = saved.pickle.error or "it is damaged"
    return saved, entries


def _salvage(part: FilePart, budget: Budget) -> Saved:
    saved, entries = whole_members(part, budget)
    if saved.pickle.error:
        saved.flaws.append(archives.cut_short(part))
        return saved
    archive = _TorchArchive(entries)
    archive.place(PICKLE, saved)
    saved.is_big_endian = archive.is_big_endian
    end = entries[-1].stored.offset - part.offset + entries[-1].size
    lost = sum(storage.size for key, storage in saved.storages.items() if key not in saved.places)
    saved.missing_bytes = end + lost + DIRECTORY_BYTES - part.size
    if saved.missing_bytes <= 0:
        saved.missing_bytes = 0
        whole = f"{len(saved.places):,} of its {counted(len(saved.storages), 'storage')} are whole"
        saved.flaws.append(Flaw(Breach.TRUNCATED, f"{archives.cut_short(part).problem}; {whole}"))
    return saved


def _is_script(pickle: Pickle) -> bool:
    """Whether it is TorchScript, for which `torch.jit.load` has an unpickler of its own."""
    return any(name.startswith("__torch__.") for name in pickle.names)
