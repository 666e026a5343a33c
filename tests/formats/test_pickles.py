"""Nothing that a pickle names is imported or called, and what it would do is reported."""

import argparse
import fractions
import os
import pickle
import re
import socket
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.formats import limits
from tests.files import alarms, gaps, weights
from tests.saves import assert_holds, rules_of


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def archive(path, opcodes, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as file:
        file.writestr("archive/data.pkl", b"\x80\x02" + opcodes + b".")
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_harmful_pickle_is_an_error_and_is_not_run(path, tmp_path, protocol, is_zip):
    mark = str(tmp_path / "mark")
    for harm, call in [
        ("run a program", Calls(os.system, f"touch {mark}")),
        ("run a program", Calls(subprocess.check_call, ["touch", mark])),
        ("evaluate code", Calls(eval, f"open({mark!r}, 'w')")),
        ("evaluate code", Calls(exec, f"open({mark!r}, 'w')")),
        ("evaluate code", Calls(pickle.loads, pickle.dumps(Calls(os.mkdir, mark)))),
        ("open a file", Calls(open, mark, "w")),
        ("open a socket", Calls(socket.socket)),
    ]:
        torch.save(
            {"w": torch.ones(3), "x": call}, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
        )
        report = tensorcheck.scan(path)
        (finding,) = report.findings
        assert (finding.severity, finding.rule, harm in finding.problem) == ("error", "unsafe-pickle", True)
        assert (report.files[0].tensors[0].max, os.path.exists(mark)) == (1, False)


@pytest.mark.parametrize(
    "opcodes",
    [
        b"\x8c\x05torch\x8c\x17serialization.os.system\x93",  # by way of another module
        b"cbuiltins\ngetattr\nctorch\nhub\nX\4\0\0\0load\x86R",
        b"c__builtin__\neval\n",  # as Python 2 spells it
        b"(X\2\0\0\0idios\nsystem\n",
        b"cposix\nsystem\n0]",  # and then thrown away
        b"cposix\nsystem\n\xff",  # before the damage, so that it runs all the same
        b"ctorch.storage\n_load_from_bytes\nC\x0ecposix\nsystem\n\x85R",
    ],
)
def test_harm_in_disguise(path, opcodes):
    assert "error unsafe-pickle" in alarms(archive(path, opcodes))


def test_no_module_is_imported(path, tmp_path, monkeypatch):
    (tmp_path / "planted_module.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    report = tensorcheck.scan(archive(path, b"cplanted_module\nThing\n)R"))
    assert ("planted_module.Thing" in report.findings[0].problem, "planted_module" in sys.modules) == (True, False)


def test_the_note_names_what_torch_refuses(path):
    others = [argparse.Namespace(lr=1), fractions.Fraction(1, 3), np.float64(1), torch.nn.Linear(2, 2), range(3)]
    allowed = [torch.Size([1]), torch.device("cpu"), torch.float16, {1}, 1j, b"x", torch.ones(2, 2).to_sparse()]
    torch.save({"w": torch.ones(3), "allowed": allowed}, path)
    assert rules_of(path) == []
    torch.save({"w": torch.ones(3), "others": others, "allowed": allowed}, path)
    (note,) = tensorcheck.scan(path).findings
    named = set(re.findall(r"[\w.]+", note.problem.partition("refuses")[2]))
    assert (note.severity, named) == ("note", set(torch.serialization.get_unsafe_globals_in_checkpoint(path)))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_numpy_arrays_in_a_plain_pickle(tmp_path, protocol):
    x = weights((70, 30))
    arrays = {"c": x, "f": np.asfortranarray(x), "small": x[0, :3], "ints": weights(2000, "I16"), "none": x[:0]}
    (path := tmp_path / "model.pdparams").write_bytes(pickle.dumps(arrays | {"big": x.astype(">f4")}, protocol))
    assert_holds(tensorcheck.scan(path), arrays | {"big": x})


def test_an_array_in_a_pickle_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "model.pdparams").write_bytes(pickle.dumps({"w": np.ones(10_000_000, np.float32)}, 4))
    tensorcheck.scan(path)
    tracemalloc.start()
    report = tensorcheck.scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report.files[0].tensors[0].l1, peak < 2_000_000) == (1e7, True)


@pytest.mark.parametrize(
    ("opcodes", "what"),
    [
        (lambda: b"]" + b"Na" * (limits.MAX_STEPS // 2), "opcodes in a pickle"),
        (lambda: b"]" + (b"X\0\x10\0\0" + b"a" * 4097) * 16_000, "bytes in a pickle"),
        (lambda: b"]" + b"\x85" * 100_000, "levels of nesting"),
        (lambda: b"B\0\1\0\0" + bytes(256) + b"2\x86" * 100, "shared references"),
        (lambda: b"c" + b"a" * 400 + b"\nb\n", "characters in the name of a class"),
    ],
)
def test_past_a_limit_it_is_refused(path, opcodes, what):
    (reason,) = gaps(tensorcheck.scan(archive(path, opcodes())))
    assert what in reason


def test_a_deflated_pickle_has_a_limit(path):
    archive(path, b"N0" * (limits.MAX_UNPACKED_BYTES // 2), zipfile.ZIP_DEFLATED)
    assert "inflated bytes" in gaps(tensorcheck.scan(path))[0]


def test_a_view_cannot_stand_for_any_number_of_values(path):
    torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, path)
    assert "bytes of values" in gaps(tensorcheck.scan(path))[0]


@pytest.mark.parametrize("opcodes", [b"\x8e" + b"\xff" * 8, b"Nr\xff\xff\xff\xff0", b"\x96" + b"\x7f" * 8, b"h\7"])
def test_a_few_bytes_claim_no_memory(path, opcodes):
    assert alarms(archive(path, opcodes)) == ["error bad-header"]
