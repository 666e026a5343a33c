"""Past a limit, the command refuses in 1 GB. The benchmark `limits` times it."""

import json
import resource
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tests.files import assert_refused, frame, lengthen, run, run_process

EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
INDEX = "model.safetensors.index.json"


def in_a_gigabyte(*arguments):
    if sys.platform != "linux":  # the others have no such limit
        return run_process(*arguments)
    return run_process(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)))


def members(count, value):
    return b"{%s}" % b",".join(b'"%x":%s' % (i, value) for i in range(count))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x", lambda: frame(members(1_000_002, EMPTY)), "1,000,000 tensors"),
        ("x", lambda: frame(members(1_000_001, b"0")), "1,000,000 tensors"),
        ("x", lambda: frame(b'{"a":[%s0]}' % (b"[]," * 33_000_000)), "12,000,000 items"),
        ("x", lambda: frame({"a": ["U8", [1] * 129, [0, 1]]}, b"x"), "128 axes"),
        (INDEX, lambda: b'{"weight_map":%s}' % members(1_100_000, b'"x"'), "1,000,000 tensors"),
    ],
    ids=["tensors", "entries", "items", "rank", "index"],
)
def test_past_a_limit(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content())
    for command in ("scan", "show", "norm"):
        assert_refused(in_a_gigabyte(command, tmp_path / name), name, words)


def test_vast_files_in_place_of_an_index_and_a_policy(tmp_path):
    with (tmp_path / INDEX).open("wb") as file:
        lengthen(file, 10**11)
    assert_refused(in_a_gigabyte("scan", tmp_path), "200,000,000 bytes in an index")
    assert_refused(in_a_gigabyte("scan", tmp_path, "--config", tmp_path / INDEX), "longer than")


@pytest.mark.parametrize(
    "text", ["a." * 400_000 + "a = 1", "[" + "a." * 400_000 + "a]", "a = " + "[" * 900_000], ids=len
)
def test_a_policy_that_is_nested_without_end(tmp_path, text):
    (tmp_path / "policy.toml").write_text(text)
    assert_refused(in_a_gigabyte("scan", tmp_path, "--config", tmp_path / "policy.toml"), "policy.toml: it ")


def test_at_the_limit_on_axes_with_metadata_full_of_marks(path):
    metadata = {"tags": json.dumps([{"a\\": ['"']}] * 1_100_000)}
    path.write_bytes(frame({"__metadata__": metadata, "a": ["U8", [1] * 128, [0, 1]]}, b"x"))
    assert run("scan", path, "--header-only").returncode == 0


@given(st.lists(st.text('\\",x', max_size=6), min_size=2, max_size=6), st.integers(1, 7))
def test_only_marks_outside_strings_count_wherever_the_text_is_sliced(strings, size):
    data, commas = json.dumps(strings).encode(), len(strings) - 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "SLICE_BYTES", size)
        patch.setattr(limits, "MAX_TENSORS", 0)
        limits._check(data, limits._Bound(b",", commas, 0, ""))
        with pytest.raises(ReadError):
            limits._check(data, limits._Bound(b",", commas - 1, 0, ""))
