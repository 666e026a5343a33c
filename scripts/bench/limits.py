"""Headers, indexes and policies of ten times the usual size, and all files past their limits under a cap of 1 GB."""

import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path

from harness import TENSORCHECK, Table, checkpoint, race, run, scan

INDEX = "model.safetensors.index.json"
SHARDS, TENSORS_IN_A_SHARD = 1630, 560  # ten times the shards of DeepSeek-V3, each with about as many tensors
CAPPED = ["sh", "-c", 'ulimit -v 976562 && exec "$@" 2> /dev/null', "sh", *TENSORCHECK, "scan"]


def write(path: Path, parts: Iterable[str]) -> Path:
    """Piece by piece, since this process's memory counts towards its children's."""
    with path.open("w") as file:
        file.writelines(parts)
    return path


def write_header(path: Path, parts: Iterable[str], data: bytes = b"") -> Path:
    length = write(path, chain([" " * 8], parts)).stat().st_size - 8
    with path.open("r+b") as file:
        file.write(length.to_bytes(8, "little"))
        file.seek(8 + length)
        file.write(data)
    return path


def members(pairs: Iterable[tuple[str, object]]) -> Iterator[str]:
    for i, (name, value) in enumerate(pairs):
        yield f'{"," if i else "{"}"{name}":{json.dumps(value, separators=(",", ":"))}'
    yield "}"


def index(places: Iterable[tuple[str, str]]) -> Iterator[str]:
    return chain(['{"weight_map":'], members(places), ["}"])


def entry(start: int, *shape: int) -> object:
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, start + shape[0]]}


def write_bytes(path: Path, parts: Iterable[bytes]) -> Path:
    with path.open("wb") as file:
        file.writelines(parts)
    return path


def write_pickle(path: Path, parts: Iterable[bytes], method: int = zipfile.ZIP_STORED) -> Path:
    """Writes a PyTorch archive whose pickle has these opcodes."""
    with zipfile.ZipFile(path, "w", method) as archive, archive.open("archive/data.pkl", "w") as file:
        file.writelines(chain([b"\x80\x02"], parts, [b"."]))
    return path


def other_formats(folder: Path) -> dict[str, list[Path]]:
    array = b"B\0\1\0\0" + bytes(256)
    doubling = b"2\x86"  # a pair of the same object
    call = b"h\0)R0"  # of the class that is first in the memo
    text = b"X\0\x10\0\0" + b"a" * 4096
    pickles = {
        "opcodes in a pickle": chain([b"]"], repeat(b"]a" * 1000, 2000)),
        "calls in a pickle": chain([b"ca\nb\nq\0"], repeat(call * 1000, 1000)),
        "bytes in a pickle": chain([b"]"], repeat(text + b"a", 20_000)),
        "levels in a pickle": [b"]", b"\x85" * 100_000],
        "shared references in a pickle": [array, doubling * 100],
    }
    cases = {what: [write_pickle(folder / f"{what}.pt", parts)] for what, parts in pickles.items()}
    cases["inflated bytes"] = [write_pickle(folder / "bomb.pt", repeat(b"N0" * 500_000, 2000), zipfile.ZIP_DEFLATED)]
    cases["fields in a protobuf"] = [write_bytes(folder / "fields.onnx", [b"\x08\x09", b"\x12\0" * 2_000_000])]
    nodes = [b"\x08\x09\x3a\x80\x80\x80\x02", b"\x0a\x06\x0a\x01x\x22\x01A" * (1 << 19)]  # a graph of 4 MiB
    return cases | {"nodes in a graph": [write_bytes(folder / "nodes.onnx", nodes)]}


def name(shard: int, i: int) -> str:
    return f"model.layers.{shard}.mlp.experts.{i}.up_proj.weight"


def below(table: Table, folder: Path) -> None:
    (model := folder / "sharded").mkdir()
    files = [f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors" for shard in range(SHARDS)]
    each = range(TENSORS_IN_A_SHARD)
    for shard, file in enumerate(files):
        write_header(model / file, members((name(shard, i), entry(i, 1)) for i in each), b"x" * len(each))
    write(model / INDEX, index((name(shard, i), file) for shard, file in enumerate(files) for i in each))
    policy = write(
        folder / "long.toml", (f'[[tensors]]\nmatch = "*.experts.{i}.*"\nmax-abs = 200\n' for i in range(200))
    )
    one_file = write_header(folder / "x", members((name(0, i), entry(i, 1)) for i in range(10_000)), b"x" * 10_000)
    for work, arguments, count in (
        ("One file", [one_file], 10_000),
        ("The same, with 200 `[[tensors]]` in the policy", [one_file, "--config", policy], 10_000),
        (f"An index of {SHARDS:,} shards", [model], SHARDS * TENSORS_IN_A_SHARD),
    ):
        (result,) = race(partial(scan, *arguments), rounds=1)
        allowance = 300 if count > 10_000 else 200
        table.add(work, f"{count:,} tensors in {result.seconds:.2f} s", result.peak_mb, "MB", allowance)


def past(table: Table, folder: Path) -> None:
    with (vast := folder / INDEX).open("wb") as file:
        file.truncate(10**11)
    names, tiny = partial(map, "{:x}".format, range(1_100_000)), checkpoint(str(folder), "tiny")
    items = chain(['{"a":['], repeat("[]," * 1000, 33_000), ["0]}"])
    cases = {
        "tensors": [write_header(folder / "tensors", members(zip(names(), repeat(entry(0, 0)))))],
        "items in a header": [write_header(folder / "items", items)],
        "axes": [write_header(folder / "axes", members([("a", entry(0, *[1] * 129))]), b"x")],
        "tensors in an index": [write(folder / f"long.{INDEX}", index(zip(names(), repeat("x"))))],
        "bytes in an index": [vast],
        "bytes in a policy": [tiny, "--config", vast],
        "levels in a policy": [tiny, "--config", write(folder / "deep.toml", ["a." * 400_000, "a = 1"])],
    }
    for what, arguments in (cases | other_formats(folder)).items():
        (result,) = race(partial(run, [*CAPPED, *arguments], 2), rounds=3)
        table.add(f"Refusing too many {what}", f"{result.peak_mb:.0f} MB", result.seconds, "s", 1)


if __name__ == "__main__":
    results = Table("Limits")
    with tempfile.TemporaryDirectory() as scratch:
        below(results, Path(scratch))
        past(results, Path(scratch))
    results.exit()
