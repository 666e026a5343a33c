"""GGUF files as the gguf package writes them, with its reader as the oracle."""

import os
import struct

import gguf
import numpy as np
import pytest

import tensorcheck
from tensorcheck.formats import limits
from tests.files import alarms, assert_refused, essence, gaps, run, run_json, weights
from tests.gguf_files import quantised, write_gguf
from tests.saves import ABOUT_VALUES, assert_holds, damaged, lengthened, rules_of, tensors_of
from tests.servers import Web

X = weights((64, 256))
MODEL = {"a.weight": quantised(X, "Q8_0"), "b.weight": quantised(X, "Q4_0"), "c.weight": X[0]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def patched(path, place, data):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(data)
    return path


def type_place(path, name):
    """Where the type of a matrix is, after its name, its rank and its two lengths."""
    return path.read_bytes().index(name.encode()) + len(name) + 4 + 16


def test_plain_types(path, device):
    arrays = {name: weights((3, 5, 7), name) for name in ("F32", "F16", "F64", "I8", "I16", "I32", "I64", "BF16")}
    tensors = arrays | {"BF16": (arrays["BF16"].view(np.uint8), gguf.GGMLQuantizationType.BF16)}
    assert_holds(tensorcheck.scan(write_gguf(path, tensors), device=device), arrays)


def test_show_gives_the_metadata(path):
    metadata = {
        "text": "é",
        "number": 0.5,
        "flag": True,
        "few": [1, 2],
        "words": ["a" * 99] * 30_000,
        "many": [0.5] * 999,
    }
    (file,) = run_json("show", write_gguf(path, MODEL, metadata=metadata))["files"]
    assert list(file["metadata"].values()) == ["llama", "é", "0.5", "True", "[1, 2]", "[30,000 items]", "[999 items]"]
    assert [(t["dtype"], t["shape"]) for t in file["tensors"]] == [
        ("Q8_0", [64, 256]),
        ("Q4_0", [64, 256]),
        ("F32", [256]),
    ]


def test_another_alignment(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(4096)
    for name in "ab":
        writer.add_tensor(name, X[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_holds(report := tensorcheck.scan(path), {"a": X[0], "b": X[0]})
    assert report.findings == ()


@pytest.mark.parametrize(("scale", "rules"), [(np.nan, ["nan"]), (np.inf, ["inf"])])
def test_a_blocks_scale_is_judged_by_its_values(path, device, scale, rules):
    blocks, kind = quantised(np.abs(X) + 1, "Q8_0")
    blocks[40, 34:36] = np.float16([scale]).view(np.uint8)
    findings = tensorcheck.scan(write_gguf(path, {"w": (blocks, kind)}), device=device).findings
    assert [(f.rule, f.index) for f in findings] == [(rule, (40, 32)) for rule in rules]


def test_a_hole(path):
    write_gguf(path, {"w": quantised(weights((512, 1024)), "Q4_0")})
    assert alarms(patched(path, 50_000, bytes(100_000))) == ["error zero-hole"]
    assert (
        alarms(patched(write_gguf(path, {"w": quantised(weights((512, 1024)), "Q4_0")}), 50_000, bytes(30_000))) == []
    )


def test_a_file_that_ends_anywhere(path):
    whole = write_gguf(path, MODEL, metadata={"words": ["ab"] * 9}).read_bytes()
    for size in *range(4, 400, 3), 20_000, len(whole) - 1:
        path.write_bytes(whole[:size])
        assert rules_of(path) == [("error", "truncated")], size
    assert tensors_of(tensorcheck.scan(path))["b.weight"].max is not None
    path.write_bytes(whole * 2)
    assert rules_of(path) == [("warning", "trailing-bytes")]


@pytest.mark.parametrize("name", ["a.weight", "b.weight"])
def test_a_type_that_is_not_known(path, name):
    write_gguf(path, {key: MODEL[key] for key in ("a.weight", "b.weight")})
    report = tensorcheck.scan(patched(path, type_place(path, name), struct.pack("<I", 137)))
    assert (report.findings, gaps(report)) == ((), [f"{name}: their type, number 137, is not one that is decoded"])


@pytest.mark.parametrize(
    ("kind", "problem"), [("F16", "It has room for"), ("Q4_0", "takes only"), ("Q6_K", "takes only")]
)
def test_a_type_that_does_not_fit_its_room(path, kind, problem):
    patched(path, type_place(write_gguf(path, MODEL), "a.weight"), struct.pack("<I", gguf.GGMLQuantizationType[kind]))
    finding = tensorcheck.scan(path).findings[0]
    assert (finding.rule, finding.tensor, problem in finding.problem) == ("bad-header", "a.weight", True)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"a.weight", b"a.\xf7eight", "a tensor's name is not UTF-8"),
        (b"general", b"gen\xffral", "a key is not UTF-8"),
        (struct.pack("<Q", 4) + b"none", bytes(8), "a key is empty"),
        (b"none" + struct.pack("<II", 9, 5), b"none" + struct.pack("<II", 9, 13), "the type 13"),
        (b"a.weight2", b"a.weight\0", "two tensors of one name"),
        (struct.pack("<3Q", 0, 7, 7), struct.pack("<3Q", 0, 1 << 40, 1 << 40), "No tensor has the shape"),
    ],
)
def test_what_a_loader_refuses_in_a_header_that_adds_up(path, old, new, problem):
    tensors = {"a.weight": X[0], "a.weight2": X[1], "empty": np.zeros((7, 7, 0), np.float32)}
    whole = write_gguf(path, tensors, metadata={"none": [1]}).read_bytes()
    whole = whole.replace(struct.pack("<IQi", 5, 1, 1), struct.pack("<IQ", 5, 0))  # the writer refuses an empty array
    path.write_bytes(whole.replace(old, new))
    finding = tensorcheck.scan(path).findings[0]
    assert (finding.rule, problem in finding.problem) == ("bad-header", True)


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [({"w" * 64: X}, {}), ({"w": X.reshape(2, 2, 2, 8, -1)}, {}), ({"w": X}, {"nested": [[1], [2]]})],
    ids=["name", "rank", "arrays"],
)
def test_llama_cpps_own_limits_hold_only_for_its_models(path, tensors, metadata):
    assert alarms(write_gguf(path, tensors, "wan", metadata)) == []
    write_gguf(path, tensors, "qwen3", metadata | {"tokenizer.ggml.model": "gpt2"})
    assert alarms(path) == ["error bad-header"]
    assert alarms(write_gguf(path, {"w" * 63: X.reshape(2, 2, 16, -1)})) == []


@pytest.mark.parametrize("offsets", [(1024, 0), (32, 1056)])
def test_data_that_is_not_in_the_order_of_the_list_from_the_start(path, offsets):
    write_gguf(path, {"a.weight": X[:1], "b.weight": X[1:2]})
    for name, offset in zip(("a.weight", "b.weight"), offsets, strict=True):
        patched(path, type_place(path, name) + 4, struct.pack("<Q", offset))
    path.write_bytes(path.read_bytes() + bytes(min(offsets)))
    assert alarms(path) == ["error bad-header"]


def test_splits(tmp_path, path):
    write_gguf(path, MODEL, split_max_tensors=1, small_first_shard=True)
    first, second, *_ = sorted(tmp_path.iterdir())
    for target in tmp_path, first:
        report = tensorcheck.scan(target)
        assert (report.findings, report.not_checked, list(tensors_of(report))) == ((), (), list(MODEL))
    assert alarms(second) == []
    second.rename(renamed := tmp_path / "renamed.gguf")
    assert alarms(first) == alarms(renamed) == ["error missing-shard"]


@pytest.mark.parametrize("other", [0, 2])
def test_splits_whose_names_were_swapped(tmp_path, path, other):
    write_gguf(path, {f"{name}.weight": X for name in "abc"}, split_max_tensors=1)
    splits = sorted(tmp_path.iterdir())
    splits[1].rename(path)
    splits[other].rename(splits[1])
    path.rename(splits[other])
    found = {(finding.severity, finding.rule, finding.path) for finding in tensorcheck.scan(tmp_path).findings}
    assert found == {("error", "missing-shard", str(splits[number])) for number in (1, other)}


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}])
def test_a_split_from_elsewhere_that_has_the_right_tensors(tmp_path, options):
    (ours := tmp_path / "ours").mkdir()
    write_gguf(ours / "m.gguf", {f"{name}.weight": X for name in "abc"}, split_max_tensors=2)
    write_gguf(tmp_path / "m.gguf", {f"{name}.weight": X for name in ("abc" if options else "c")}, **options)
    max(tmp_path.glob("*.gguf")).replace(ours / "m-00002-of-00002.gguf")
    assert alarms(ours) == ["error missing-shard"]


def test_a_file_without_tensors(path):
    assert alarms(write_gguf(path, {})) == ["error no-tensors"]


def test_what_is_refused(path, tmp_path):
    assert_refused(run("scan", write_gguf(path, {"w": X}, endianess=gguf.GGUFEndian.BIG)), "big-endian")
    assert_refused(run("unscale", write_gguf(path, MODEL), tmp_path / "out.safetensors", "--scale", 2), "it is Q8_0")
    key = struct.pack("<Q", 1) + b"k" + struct.pack("<IIQ", 9, 8, limits.MAX_GGUF_ITEMS)
    for tensors, keys in (0, 1), (10**6, 0):
        path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + key)
        os.truncate(path, 10**8)
        assert_refused(run("scan", path), "items in a GGUF header")


def test_at_a_url(path):
    write_gguf(path, {"w": quantised(weights((4096, 4096)), "Q8_0")})
    with Web() as web:
        web.files[path.name] = path.read_bytes()
        remote = tensorcheck.scan(f"{web.url}/{path.name}")
        web.shutdown()
    assert essence(remote, web.url) == essence(tensorcheck.scan(path), path.parent)
    assert sum(len(reply.body) > 4096 for reply in web.replies) == 7  # the header, and two jobs in requests of 4 MB
    assert web.sent() < 1.1 * path.stat().st_size


@pytest.mark.filterwarnings("ignore")
def test_what_passes_after_random_damage_is_what_the_package_reads(path):
    tensors = {"a": quantised(X[:2, :32], "Q8_0"), "b": X[0, :8]}
    whole, failures = write_gguf(path, tensors, metadata={"words": ["a", "b"], "few": [1, 2]}).read_bytes(), 0
    for data in *damaged(whole, 1500), *lengthened(whole, 200):
        path.write_bytes(data)
        report = tensorcheck.scan(path, ignore=ABOUT_VALUES)
        failures += not report.passed
        if report.passed:
            theirs = gguf.GGUFReader(path).tensors
            values = [gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in theirs]
            expected = [(x.size, int(np.isnan(x).sum()), int((x == 0).sum())) for x in values]
            assert [(found.count, found.nan, found.zeros) for found in report.files[0].tensors] == expected
            del theirs, values  # Windows lets nobody write to a file that is mapped
    assert failures > 600
