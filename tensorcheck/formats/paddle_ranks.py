"""Paddle's distributed saves. `N.metadata` says which piece of each tensor lies in the pickle `RANK_N.distcp`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.formats import impostors, pieces, plain_pickles
from tensorcheck.formats.base import Claim, Format, Header, Neighbourhood, OpenFile, Skipped, damage, leads_out
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import dangers
from tensorcheck.formats.pickles.standins import Key, fields
from tensorcheck.formats.pickles.unpickler import Budget, unpickle
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.patterns import regex
from tensorcheck.records import Flaw
from tensorcheck.words import counted, listed, natural

SIGNATURE = regex(rb"(?s)\x80.{2,12}paddle\.distributed\.[\w.]{0,60}metadata.{1,4}Metadata")
NO_METADATA = "The save has no .metadata, without which it cannot be loaded"

Shapes = dict[str, tuple[int, ...]]
Places = dict[str, dict[str, tuple[int, ...] | None]]  # by file and name, the offsets, or None for a flattened piece


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    """A folder may hold several saves, of which Paddle loads the last."""
    number = max(int(name.partition(".")[0].rpartition("_")[2]) for name in names)
    if folder.has(entry := f"{number}.metadata"):
        return Claim(FORMAT, entry)
    return Claim(FORMAT, None, flaws=(Flaw("missing-shard", NO_METADATA),))


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if not FORMAT.recognises(start):
        return impostors.header_of(FORMAT.name, start)
    pickle = unpickle(FilePart.whole(file), 0, Budget())
    header = Header(flaws=list(dangers.harms(pickle.names)))
    try:
        shapes, places = _described(fields(pickle.root))
    except (ValueError, LookupError, TypeError, AttributeError):
        flaw = damage("The metadata does not describe tensors and their pieces")
        header.flaws.append(pickle.flaw(file.size) if pickle.error else flaw)
        return header
    found = defaultdict[str, list[pieces.Piece]](list)
    absent = {name for name in places if not folder.has(name)}
    for name in sorted(places.keys() - absent, key=natural):
        _read_rank(folder, name, places[name], header, found)
    joined = [pieces.join(name, shapes[name], own) for name, own in found.items()]
    header.tensors[:0] = joined
    if absent:
        problem = (
            f"It lacks {len(absent):,} of the {counted(len(places), 'file')} that it names: {listed(sorted(absent))}"
        )
        header.flaws.append(Flaw("missing-shard", problem))
    elif (gapped := [t.name for t in joined if not t.is_readable]) and not header.flaws and not header.skipped:
        header.flaws.append(damage(f"The pieces do not cover {listed(gapped)}", gapped[0]))
    if earlier := [name for name in folder.names() if name.endswith(".distcp") and name not in places]:
        header.skipped.append(Skipped(f"{listed(earlier)}: of another save, or without a piece that is needed"))
    return header


FORMAT = Format(
    "the metadata of a distributed save of Paddle's",
    (),
    lambda start: bool(SIGNATURE.match(start)),
    read_file,
    is_pickled=True,
)


def _described(metadata: dict[str, Any]) -> tuple[Shapes, Places]:
    """Older versions give no whole shapes, which the pieces then tell."""
    shapes: Shapes = {}
    for name, entries in metadata["state_dict_metadata"].items():
        own = [fields(entry) for entry in entries]
        ends = [map(sum, zip(sizes(piece["global_offset"]), sizes(piece["local_shape"]), strict=True)) for piece in own]
        shapes[name] = sizes(own[0].get("global_shape") or [max(axis) for axis in zip(*ends, strict=True)])
    places: Places = defaultdict(dict)
    for key, file in metadata["storage_metadata"].items():
        index = fields(key.value if type(key) is Key else None)
        offsets = sizes(index["global_offset"])
        if type(file) is not str or leads_out(file) or len(offsets) != len(shapes[index["tensor_key"]]):
            raise ValueError
        places[file][index["tensor_key"]] = None if index.get("is_flattened") else offsets
    return shapes, places


def _read_rank(
    folder: Neighbourhood,
    name: str,
    places: dict[str, tuple[int, ...] | None],
    header: Header,
    found: dict[str, list[pieces.Piece]],
) -> None:
    try:
        with folder.open(name) as file:
            own = plain_pickles.read_file(file, b"", folder)
            header.companions.append(file.version)
    except ReadError as error:
        header.skipped.append(Skipped(f"{name}: {error}", has_numbers=True))
        return
    header.flaws += (flaw._replace(problem=f"In {name}: {flaw.problem}") for flaw in own.flaws)
    header.skipped += own.skipped
    for tensor in own.tensors:
        offsets = places.get(tensor.name)
        if offsets is None or len(offsets) != len(tensor.shape):
            header.tensors.append(replace(tensor, name=f"{tensor.name}#{name}"))
        else:
            found[tensor.name].append(pieces.Piece(offsets, tensor))
    if (lost := sorted(places.keys() - {tensor.name for tensor in own.tensors})) and not own.flaws:
        header.flaws.append(damage(f"{name} lacks {listed(lost)}, which the metadata places there", lost[0]))
