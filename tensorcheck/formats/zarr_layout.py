"""The description of a Zarr array, in either version, parsed as strictly as tensorstore and zarr-python parse it."""

import re
from collections.abc import Callable
from operator import lt
from typing import Any, Literal, NamedTuple

from msgspec import Struct, convert

from tensorcheck.errors import OtherFormatError
from tensorcheck.formats.pickles.views import sizes

NOT_NUMBERS = "string", "bytes", "fixed_length_utf32", "null_terminated_bytes", "numpy.datetime64", "numpy.timedelta64"
KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
SPELLED_FLOAT = re.compile(r"NaN|-?Infinity|0x[0-9a-fA-F]+")
SHARDING = "sharding_indexed"
NUMBER = "(0|[1-9][0-9]{0,18})"  # as a key spells it

Separator = Literal[".", "/"]


class NoNumbersError(OtherFormatError):
    """An array holds text or dates."""


class Shards(NamedTuple):
    """How chunks are gathered into shards, each of which has an index."""

    shape: tuple[int, ...]
    is_index_first: bool
    has_index_crc: bool


class ChunkKeys(NamedTuple):
    """The keys of an array's chunks, or of its shards if it has those."""

    shape: tuple[int, ...]  # of the array
    steps: tuple[int, ...]  # the shape of what one key holds
    prefix: str
    separator: str

    @property
    def counts(self) -> list[int]:
        return [-(-length // max(step, 1)) for length, step in zip(self.shape, self.steps, strict=True)]

    def key_at(self, index: tuple[int | str, ...]) -> str:
        return self.separator.join(filter(None, (self.prefix, *map(str, index)))) or "0"

    def matcher(self) -> Callable[[str], bool]:
        """Gives a test of whether a key is one of them."""
        counts = self.counts
        match = re.compile(re.escape(self.key_at(("N",) * len(counts))).replace("N", NUMBER)).fullmatch
        return lambda key: (found := match(key)) is not None and all(map(lt, map(int, found.groups()), counts))


class Layout(NamedTuple):
    """How an array is stored."""

    dtype: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    keys: ChunkKeys
    is_row_major: bool  # and little-endian, once the codecs have been undone
    codecs: tuple[str, ...]  # that were applied to a chunk's bytes, in their order
    of_a_chunk: dict[str, Any]  # describes, for tensorstore, an array that is one such chunk
    shards: Shards | None = None


class _Closed(Struct, forbid_unknown_fields=True):
    """A part of a description in which a loader refuses any other key."""


class _Extension(_Closed):
    name: str
    configuration: dict[str, Any] = {}
    must_understand: bool = True


class _RegularGrid(_Closed):
    chunk_shape: list[int]


class _KeyEncoding(_Closed):
    separator: Separator | None = None


class _BytesCodec(_Closed):
    endian: Literal["little", "big"] | None = None


class _ZstdCodec(_Closed):
    id: str = "zstd"
    level: int = 0
    checksum: bool = False


class _ShardingCodec(_Closed):
    chunk_shape: list[int]
    codecs: list[dict[str, Any]]
    index_codecs: list[_Extension]
    index_location: Literal["start", "end"] = "end"


class _Version2(Struct):
    zarr_format: Literal[2]
    shape: list[int]
    chunks: list[int]
    dtype: str | list[Any]
    compressor: dict[str, Any] | None
    filters: list[Any] | None
    order: Literal["C", "F"]
    fill_value: Any
    dimension_separator: Separator = "."


class _Node(Struct, kw_only=True):
    """What version 3 says of both groups and arrays."""

    zarr_format: Literal[3]
    node_type: Literal["group", "array"]
    attributes: dict[str, Any] | None = None
    consolidated_metadata: dict[str, Any] | None = None


class _Version3(_Node):
    shape: list[int]
    data_type: str | _Extension
    chunk_grid: _Extension
    chunk_key_encoding: _Extension
    codecs: list[dict[str, Any]]
    fill_value: Any
    storage_transformers: list[Any] | None = None
    dimension_names: list[str | None] | None = None


def of_version_2(stated: dict[str, Any]) -> Layout:
    """Parses `.zarray`. Raises one of `keyed.MALFORMED` at damage, and OtherFormatError for what is not read."""
    array = convert(stated, _Version2)
    if not isinstance(array.dtype, str):
        raise OtherFormatError("its values are records, which are not read")
    dtype, compressor = _dtype_name(array.dtype), array.compressor
    _check_fill(array.fill_value)
    if array.filters:
        raise OtherFormatError("it has filters, which are not undone")
    if compressor and compressor["id"] == "zstd":
        convert(compressor, _ZstdCodec)
        compressor = {"id": "zstd"}  # without the key that numcodecs adds, and that tensorstore does not know
    of_a_chunk = {key: stated[key] for key in ("zarr_format", "dtype", "chunks", "order")}
    of_a_chunk |= {"shape": array.chunks, "compressor": compressor, "filters": None, "fill_value": None}
    return Layout(
        dtype,
        sizes(array.shape),
        sizes(array.chunks),
        keys=_keys_of_version_2(array),
        is_row_major=array.order == "C" and not array.dtype.startswith(">"),
        codecs=(str(compressor["id"]),) if compressor else (),
        of_a_chunk=of_a_chunk,
    )


def _keys_of_version_2(array: _Version2) -> ChunkKeys:
    return ChunkKeys(sizes(array.shape), sizes(array.chunks), "", array.dimension_separator)


def _dtype_name(code: str) -> str:
    """Gives NumPy's name for a code such as `<f4`. tensorstore writes those of ml_dtypes by their names."""
    if code[0] not in "<>|":
        return code
    if code[1] in "SUOMm":
        raise NoNumbersError("it holds no numbers")
    kind, width = code[1], int(code[2:])
    if code[0] == "|" and width > 1 and kind in KINDS:
        raise ValueError("it has no byte order")
    return "bool" if (kind, width) == ("b", 1) else f"{KINDS.get(kind, kind)}{8 * width}"


def of_version_3(stated: dict[str, Any]) -> Layout | None:
    """Parses `zarr.json` likewise, and gives None for a group."""
    for key in stated.keys() - set(_Version3.__struct_fields__):
        if stated[key]["must_understand"] is not False:
            raise ValueError(f"it has the unknown key {key}")
    if convert(stated, _Node).node_type == "group":
        return None
    array = convert(stated, _Version3)
    dtype = array.data_type if isinstance(array.data_type, str) else array.data_type.name
    if dtype in NOT_NUMBERS:
        raise NoNumbersError("it holds no numbers")
    if not isinstance(array.data_type, str):
        raise OtherFormatError(f"its values are {dtype:.100}, which is not read")
    _check_fill(array.fill_value)
    keys = _keys_of_version_3(array)
    chunk_shape, chain, shards = keys.steps, array.codecs, None
    if [codec["name"] for codec in chain] == [SHARDING]:
        sharding = convert(convert(chain[0], _Extension).configuration, _ShardingCodec)
        shards = _shards(chunk_shape, sharding)
        chunk_shape, chain = sizes(sharding.chunk_shape), sharding.codecs
    is_row_major, codecs = _codecs(convert(chain, list[_Extension]))
    of_a_chunk = {key: stated[key] for key in ("zarr_format", "node_type", "data_type", "fill_value")}
    of_a_chunk |= {"shape": chunk_shape, "codecs": chain, "chunk_key_encoding": {"name": "v2"}}
    of_a_chunk["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunk_shape}}
    return Layout(dtype, keys.shape, chunk_shape, keys, is_row_major, codecs, of_a_chunk, shards)


def _keys_of_version_3(array: _Version3) -> ChunkKeys:
    if array.chunk_grid.name != "regular" or array.storage_transformers:
        raise OtherFormatError("its chunks are not laid out on a regular grid")
    prefix, usual_separator = {"default": ("c", "/"), "v2": ("", ".")}[array.chunk_key_encoding.name]
    separator = convert(array.chunk_key_encoding.configuration, _KeyEncoding).separator or usual_separator
    steps = sizes(convert(array.chunk_grid.configuration, _RegularGrid).chunk_shape)
    return ChunkKeys(sizes(array.shape), steps, prefix, separator)


def chunk_keys(stated: dict[str, Any]) -> ChunkKeys | None:
    """Gives those of an array of either version, whatever its values and codecs are, and None for a group."""
    if "node_type" not in stated:
        return _keys_of_version_2(convert(stated, _Version2))
    return None if stated["node_type"] == "group" else _keys_of_version_3(convert(stated, _Version3))


def _shards(shape: tuple[int, ...], sharding: _ShardingCodec) -> Shards:
    is_row_major, codecs = _codecs(sharding.index_codecs)
    if not is_row_major or codecs not in ((), ("crc32c",)):
        raise OtherFormatError("the index of its shards has a form that is not read")
    if any(not step or not length or length % step for length, step in zip(shape, sharding.chunk_shape, strict=True)):
        raise ValueError("its shards are not made up of whole chunks")
    return Shards(shape, is_index_first=sharding.index_location == "start", has_index_crc=bool(codecs))


def _codecs(chain: list[_Extension]) -> tuple[bool, tuple[str, ...]]:
    """Says whether a chain lays the values out as we read them, and names the codecs that then take the bytes."""
    names = tuple(codec.name for codec in chain)
    if SHARDING in names:
        raise OtherFormatError("it has shards within other codecs, whose chunks cannot be counted")
    if "bytes" not in names:
        raise OtherFormatError(f"its codecs are {', '.join(names):.100}, which are not undone")
    for codec in chain:
        if codec.name == "zstd":
            convert(codec.configuration, _ZstdCodec)
    place = names.index("bytes")
    return convert(chain[place].configuration, _BytesCodec).endian != "big" and not place, names[place + 1 :]


def _check_fill(value: Any) -> None:
    """Raises unless it is a number or null. We never use it, but a loader parses it."""
    for part in value if isinstance(value, list) else [value]:  # a complex number has two
        if not isinstance(part, int | float | None) and not SPELLED_FLOAT.fullmatch(part):
            raise ValueError("its fill value is no number")
