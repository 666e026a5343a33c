"""Strides, boxes and encodings. A made-up format and a made-up scheme show that each plugs in as one entry."""

import json
import zlib
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.dtypes import F32, I32, U8
from tensorcheck.execution import values as reading
from tensorcheck.execution.values import Values
from tensorcheck.formats import registry
from tensorcheck.formats.base import Format, Header
from tensorcheck.records.tensors import Extent, Member, Tensor
from tensorcheck.storage import extents, members
from tensorcheck.storage.files import open_file
from tests.files import essence, planted, run_json, save, weights
from tests.oracle import assert_statistics
from tests.reading import bytes_of


@pytest.fixture
def version_of(tmp_path):
    def write(data):
        (tmp_path / "data").write_bytes(data)
        with open_file(str(tmp_path / "data")) as file:
            return file.version

    return write


def assert_any_range_is_read(data, tensor, expected):
    first = data.draw(st.integers(0, expected.size - 1))
    count = data.draw(st.integers(1, expected.size - first))
    with Values() as values:
        for form in (tensor, values.regrouped(tensor)):
            assert bytes(bytes_of(values, form, first, count)) == expected.ravel()[first : first + count].tobytes()


@pytest.fixture
def small_reads(monkeypatch):
    for module, name, size in ((extents, "MAX_READ", 64), (extents, "SLAB_BYTES", 40), (reading, "REGROUP_BYTES", 0)):
        monkeypatch.setattr(module, name, size)


SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4)


@pytest.mark.usefixtures("small_reads")
@settings(max_examples=200)
@given(data=st.data(), shape=SHAPES)
def test_a_view_with_any_strides(version_of, data, shape):
    storage = np.arange(2000, dtype=np.int32)
    strides = tuple(4 * data.draw(st.integers(0, 90)) for _ in shape)  # which may overlap, or repeat a value
    tensor = Tensor("x", I32, tuple(shape), (Extent(version_of(storage.tobytes()), 12, strides),))
    expected = np.lib.stride_tricks.as_strided(storage[3:], shape, strides)
    assert_any_range_is_read(data, tensor, expected)
    with Values() as values:
        stored = np.frombuffer(bytes_of(values, tensor.as_stored(), 0, expected.size), np.int32)
    assert sorted(stored) == sorted(expected.ravel())


@pytest.mark.usefixtures("small_reads")
@settings(max_examples=200)
@given(data=st.data(), shape=SHAPES)
def test_a_tensor_in_boxes_of_either_order(version_of, data, shape):
    expected = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    edges = [[0, *sorted(data.draw(st.lists(st.integers(0, length), max_size=2))), length] for length in shape]
    stored, places = b"", []
    for box in product(*([range(*ends) for ends in pairwise(axis)] for axis in edges)):  # some are empty
        part = np.array(expected[np.ix_(*box)], order=data.draw(st.sampled_from("CF")))
        places.append((len(stored), part.strides, box))
        stored += part.tobytes("A")
    version = version_of(stored)
    tensor = Tensor("x", I32, tuple(shape), tuple(Extent(version, *place) for place in places))
    assert_any_range_is_read(data, tensor, expected)


@settings(max_examples=30)
@given(spans=st.lists(st.tuples(st.integers(0, 2_999_999), st.integers(1, 1_500_000)), max_size=6))
def test_a_deflated_member_in_any_order_has_its_bytes_and_its_crc(version_of, deflated, spans):
    plain, packed, crc = deflated
    version = version_of(packed)
    member = Member(version.path, version, 0, len(packed), len(plain), "deflate", crc)
    tensor = Tensor("x", U8, (len(plain),), (Extent(member, 0),))
    with Values() as values:
        for first, count in spans:
            assert bytes_of(values, tensor, first, min(count, len(plain) - first)) == plain[first : first + count]
        pieces = values.pieces.pop(member, [])

        def read(offset, size):
            bytes_of(values, tensor, offset, size)
            return values.pieces[member].pop()

        assert members.is_intact(member, pieces, read)
        assert not members.is_intact(
            Member(version.path, version, 0, len(packed), len(plain), "deflate", ~crc), pieces, read
        )


@pytest.fixture(scope="module")
def deflated():
    plain = (weights(3_000_000, "U8") // 64).tobytes()
    return plain, zlib.compress(plain, 1, -zlib.MAX_WBITS), zlib.crc32(plain)


def read_halves(file, start, folder):
    """After the magic and a line of JSON come the right half of one matrix's columns, and then the left."""
    line = start[4:].partition(b"\n")[0]
    (rows, columns), offset = json.loads(line), 5 + len(line)
    halves = range(columns // 2, columns), range(columns // 2)
    offsets = offset, offset + 4 * rows * len(halves[0])
    boxes = (Extent(file.version, at, None, (range(rows), half)) for at, half in zip(offsets, halves, strict=True))
    return Header([Tensor("w", F32, (rows, columns), tuple(boxes))])


def test_a_new_format_is_one_entry(tmp_path, path, monkeypatch, device):
    halves = Format("a file of halves", (".halves",), lambda start: start.startswith(b"HALF"), read_halves)
    monkeypatch.setattr(registry, "FORMATS", [halves, *registry.FORMATS])
    x = planted(planted(weights((2500, 2001)), (2400, 3), np.nan), (2399, 2000), np.nan)
    (new := tmp_path / "new/model.halves").parent.mkdir()
    new.write_bytes(b"HALF[2500, 2001]\n" + x[:, 1000:].tobytes() + x[:, :1000].tobytes())
    report, twin = (tensorcheck.scan(file, device=device) for file in (new.parent, save(path, {"w": x})))
    assert_statistics(report.files[0].tensors[0], x)
    assert (report.files[0].tensors, report.findings[0].index) == (twin.files[0].tensors, (2399, 2000))
    assert run_json("diff", new, path, "--device", device)["tensors"][0]["changed"] == 0


def test_no_task_is_larger_than_its_device_says(tmp_path, monkeypatch):
    tensors = {f"{i}": planted(weights((300, 10 + 40 * i)), (200, 5), np.nan) for i in range(6)}
    save(tmp_path / "a.safetensors", tensors)
    np.savez(tmp_path / "b.npz", **tensors)
    expected, sizes, summarise = tensorcheck.scan(tmp_path), [], Cpu.summarise

    def recording(self, task):
        sizes.append(task.dtype.size(sum(segment.length for segment in task.segments)))
        return summarise(self, task)

    monkeypatch.setattr(Cpu, "summarise", recording)
    monkeypatch.setattr(Cpu, "task_bytes", lambda self, array=None: 100_000)
    assert essence(tensorcheck.scan(tmp_path), tmp_path)[2] == essence(expected, tmp_path)[2]
    assert max(sizes) == 100_000
