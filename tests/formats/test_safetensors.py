"""Headers, with the safetensors library as the oracle."""

import io
import json
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck.formats import quick_json
from tensorcheck.formats.registry import read_header
from tests.files import NUMPY, data_of, frame, pack, weights

ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
TEXT = json.dumps({"a": ENTRY}).encode()
GOOD = pack({"a": weights((4, 4)), "b": weights(8, "BF16"), "c": weights(3, "U8")})


@pytest.fixture(autouse=True, scope="module", params=["carefully", "quickly"])
def _both_ways(request):
    with pytest.MonkeyPatch.context() as patch:
        for name in "LARGE_HEADER_BYTES", "MANY_HEADERS":
            patch.setattr(f"tensorcheck.formats.safetensors.{name}", 0 if request.param == "quickly" else 1 << 60)
        yield


def layout_of(content):
    file = SimpleNamespace(read=lambda offset, size: content[offset : offset + size], size=len(content), version=None)
    return read_header(file, "model.safetensors", None)[1]


def unreadable(layout):
    return {tensor.name for tensor in layout.tensors if not tensor.is_readable}


def library_opens(content):
    try:
        return dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        return None


needs_every_dtype = pytest.mark.skipif(
    tuple(map(int, safetensors.__version__.split(".")[:2])) < (0, 8), reason="this library is too old to be the oracle"
)


def assert_agrees_with_the_library(content):
    layout, opened = layout_of(content), library_opens(content)
    if opened is None:
        assert {flaw.rule for flaw in layout.flaws} - {"no-tensors"}
        return
    assert all(flaw.rule == "no-tensors" or "more than one entry" in flaw.problem for flaw in layout.flaws)
    assert not unreadable(layout)
    ours = {t.name: (t.dtype.name, list(t.shape), content[t.extents[0].offset :][: t.size]) for t in layout.tensors}
    assert ours == {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in opened.items()}


def one(size=8, **changes):
    return frame({"a": ENTRY | changes}, bytes(size))


def edited(old, new):
    return frame(TEXT.replace(old, new), bytes(8))


def nested(depth):
    return edited(b'"shape"', b'"x": ' + b"[" * depth + b"]" * depth + b', "shape"')


ACCEPTED = {
    "unaligned": frame(TEXT, bytes(8), misalign=3),
    "keys out of order": frame({"b": ENTRY | {"data_offsets": [8, 16]}, "a": ENTRY}, bytes(16)),
    "whitespace around": frame(b" \r\n\t" + TEXT + b"\n", bytes(8)),
    "null metadata": frame({"__metadata__": None, "a": ENTRY}, bytes(8)),
    "empty metadata": frame({"__metadata__": {}, "a": ENTRY}, bytes(8)),
    "a repeated metadata key": edited(b'{"a"', b'{"__metadata__": {"k": "1", "k": "2"}, "a"'),
    "metadata last": frame({"a": ENTRY, "__metadata__": {"k": "}"}}, bytes(8)),
    "a scalar": one(4, shape=[], data_offsets=[0, 4]),
    "empty on a boundary": frame({"a": ENTRY, "z": ENTRY | {"shape": [0], "data_offsets": [0, 0]}}, bytes(8)),
    "empty and vast": one(0, shape=[0, 2**63, 2**63], data_offsets=[0, 0]),
    "extra fields": one(note={"x": [1.5, None, -0.0, 10**30]}),
    "a large float": one(note=-1.797693134862315e308),
    "a repeated extra field": edited(b'"shape"', b'"x": 1, "x": 2, "shape"'),
    "an entry as an array": frame({"a": ["F32", [2], [0, 8]]}, bytes(8)),
    "a dtype as an object": one(dtype={"F32": None}),
    "an empty name": frame({"": ENTRY}, bytes(8)),
    "control characters": frame({"\x1b[2J\n\0": ENTRY}, bytes(8)),
    "a surrogate pair": frame({"\U0001f600": ENTRY}, bytes(8)),
    "a name like minus zero": frame({"-0,": ENTRY}, bytes(8)),
    "rank 70": one(shape=[1] * 69 + [2]),
    "deep, within the limit": nested(125),
    "a length that looks like a pickle": frame(TEXT.ljust(0x280), bytes(8)),
    "a length that looks like JSON": frame(TEXT.ljust(0x2278), bytes(8), misalign=3),
}
REJECTED = {
    "a BOM": (frame(b"\xef\xbb\xbf" + TEXT, bytes(8)), "byte order mark"),
    "NUL padding": (frame(TEXT + b"\0\0", bytes(8)), "zero bytes"),
    "bad UTF-8": (edited(b'"a"', b'"\xff"'), "not UTF-8"),
    "a lone surrogate": (edited(b'"a"', rb'"\ud800"'), "surrogate"),
    "bare NaN": (edited(b'"shape"', b'"x": NaN, "shape"'), "bare NaN"),
    "a vast float": (edited(b'"shape"', b'"x": 1e999, "shape"'), "out of range"),
    "a float that only Python can round": (edited(b'"shape"', b'"x": 1.7976931348623158e308, "shape"'), "out of range"),
    "5,000 digits": (edited(b"[2]", b"[" + b"1" * 5000 + b"]"), "not valid JSON"),
    "too deep": (nested(126), "nested"),
    "far too deep": (nested(100_000), "nested"),
    "not an object": (frame(b"[]"), "not a JSON object"),
    "a vast length": ((10**8 + 1).to_bytes(8, "little") + TEXT, "100,000,001 bytes"),
    "metadata of numbers": (frame({"__metadata__": {"k": 1}, "a": ENTRY}, bytes(8)), "strings"),
    "metadata twice": (edited(b'{"a"', b'{"__metadata__": {}, "__metadata__": {}, "a"'), "more than one"),
    "metadata that is a tensor's entry": (frame({"a": ENTRY, "__metadata__": ENTRY}, bytes(8)), "strings"),
    "a comma after the metadata": (frame(b'{"__metadata__":{},}'), "not valid JSON"),
    "a gap": (one(12, data_offsets=[4, 12]), "gap of 4 bytes"),
    "an overlap": (frame({"a": ENTRY, "b": ENTRY | {"data_offsets": [4, 12]}}, bytes(12)), "inside that of 'a'"),
    "empty inside another": (frame({"a": ENTRY, "z": ["F32", [0], [4, 4]]}, bytes(8)), "inside"),
    "shape against range": (one(shape=[3]), "which takes 12"),
    "a missing field": (frame({"a": {"dtype": "F32", "shape": [2]}}, bytes(8)), "no data_offsets"),
    "a field under another name": (edited(b'"shape"', b'"size"'), "no shape"),
    "a field in place of another": (edited(b'"data_offsets"', b'"shape"'), "more than one shape"),
    "a dtype that is a number": (one(dtype=4), "not a string"),
    "a repeated field": (edited(b'"shape"', b'"dtype": "F32", "shape"'), "more than one dtype"),
    "an unknown dtype": (one(dtype="F128"), "unknown dtype 'F128'"),
    "a lower-case dtype": (one(dtype="f32"), "only as F32"),
    "a dtype as people say it": (one(dtype="fp32"), "only as F32"),
    "a negative length": (one(shape=[-1, -2]), "shape"),
    "1.0": (one(shape=[2.0]), "shape"),
    "true": (one(shape=[True, 2]), "shape"),
    "-0": (edited(b"[0,", b"[-0,"), "data_offsets"),
    "backwards": (one(data_offsets=[8, 0]), "data_offsets"),
    "past 64 bits": (one(0, shape=[2**63, 2**63, 0], data_offsets=[0, 0]), "too large"),
    "half a byte": (one(1, dtype="F4", shape=[3], data_offsets=[0, 1]), "whole bytes"),
}


@pytest.mark.parametrize("content", ACCEPTED.values(), ids=ACCEPTED)
def test_what_the_library_accepts_is_read(content):
    assert library_opens(content)
    assert layout_of(content).flaws == []
    assert_agrees_with_the_library(content)


@pytest.mark.parametrize(("content", "cause"), REJECTED.values(), ids=REJECTED)
def test_what_the_library_rejects_is_a_bad_header_with_its_cause(content, cause):
    assert library_opens(content) is None
    (flaw,) = layout_of(content).flaws
    assert flaw.rule == "bad-header"
    assert cause in flaw.problem


@pytest.mark.parametrize("dtype", NUMPY)
@needs_every_dtype
def test_each_dtype_has_the_librarys_size(dtype):
    x = weights((3, 4), dtype)
    assert bytes(library_opens(pack({"x": x}))["x"]["data"]) == data_of(x)
    assert_agrees_with_the_library(pack({"x": x}))


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", "config": json.dumps({"a": 'b\\"'})}])
def test_what_the_library_writes_takes_the_quick_way(metadata):
    content = safetensors.numpy.save({'a"\\': weights(3), "é-0": weights((2, 0), "F16")}, metadata)
    length = int.from_bytes(content[:8], "little")
    entries, found = quick_json.decode(content[8 : 8 + length], "__metadata__")
    assert (entries.keys(), found) == ({'a"\\', "é-0"}, metadata or {})


def test_a_repeated_name_is_a_flaw_and_the_last_entry_is_read():
    layout = layout_of(frame(TEXT[:-1] + b', "a": ["I32", [2], [0, 8]]}', bytes(8)))
    assert [(flaw.rule, flaw.tensor) for flaw in layout.flaws] == [("bad-header", "a")]
    assert [tensor.dtype.name for tensor in layout.tensors] == ["I32"]


def test_each_bad_entry_is_named_and_the_good_ones_stay():
    header = {"a": ENTRY | {"dtype": "?"}, "b": ENTRY | {"data_offsets": [8, 16]}, "c": None}
    layout = layout_of(frame(header, bytes(24)))
    assert [flaw.tensor for flaw in layout.flaws] == ["a", "c"]
    assert [tensor.name for tensor in layout.tensors] == ["b"]


def test_a_file_cut_anywhere_after_its_length_is_truncated():
    for size in range(len(GOOD)):
        assert [flaw.rule for flaw in layout_of(GOOD[:size]).flaws] == ["truncated" if size >= 8 else "not-safetensors"]


def test_truncation_says_how_much_and_which_tensors():
    layout = layout_of(GOOD[:-5])
    assert "last 5 bytes" in layout.flaws[0].problem
    assert layout.flaws[0].problem.endswith("b, c")
    assert unreadable(layout) == {"b", "c"}


def test_trailing_bytes_leave_the_tensors_readable():
    layout = layout_of(GOOD + b"x")
    assert [(flaw.rule, "1 byte " in flaw.problem) for flaw in layout.flaws] == [("trailing-bytes", True)]
    assert (len(layout.tensors), unreadable(layout)) == (3, set())


@pytest.mark.parametrize("header", [{}, {"__metadata__": {"format": "pt"}}])
def test_no_tensors(header):
    assert [flaw.rule for flaw in layout_of(frame(header)).flaws] == ["no-tensors"]


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", "x")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "an empty file"),
        (bytes(100_000), "zero bytes"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!doctype HTML><html>", "web page"),
        (b'<?xml version="1.0"?><Error/>', "XML"),
        (b'{"error": "Invalid credentials"}', "JSON"),
        (b'{"a": 1,"b": {"c": 2}}', "JSON"),
        (written(zipped), "zip"),
        (pickle.dumps({"a": 1}, protocol=2), "pickle"),
        (pickle.dumps({"a": 1}, protocol=5), "pickle"),
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        (written(lambda buffer: np.save(buffer, np.ones(3))), ".npy"),
        (b"Entry not found", "'Entry not found'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(content, kind):
    (flaw,) = layout_of(content).flaws
    assert flaw.rule == "not-safetensors"
    assert kind in flaw.problem


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 84), st.sampled_from(b'\0 "-.,01289:[]{}\\aeu\xff')), max_size=3))
def test_headers_with_changed_bytes(changes):
    content = bytearray(GOOD)
    for position, byte in changes:
        content[position] = byte
    assert_agrees_with_the_library(bytes(content))


@needs_every_dtype
@settings(max_examples=600)
@given(
    entries=st.lists(
        st.tuples(
            st.sampled_from(["U8", "F16", "F4", "F6_E2M3"]), st.integers(0, 4), st.integers(0, 4), st.integers(0, 4)
        ),
        max_size=3,
    ),
    size=st.integers(0, 6),
)
def test_any_arrangement_of_ranges(entries, size):
    header = {str(i): [dtype, [n], [start, start + length]] for i, (dtype, n, start, length) in enumerate(entries)}
    assert_agrees_with_the_library(frame(header, bytes(size)))
