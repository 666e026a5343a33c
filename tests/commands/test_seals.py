"""Each scan verifies the seals that it meets."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.errors import ReadError
from tensorcheck.storage.hashing import Hashed
from tests.files import (
    alarms,
    bytes_read,
    gaps,
    mismatches,
    pack,
    run_without,
    save,
    save_shards,
    seal,
    weights,
)
from tests.gguf_files import quantised, write_gguf
from tests.saves import flip

TESTS = Path(__file__).parents[1]
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
X = weights((256, 256))  # 16 blocks


@pytest.fixture
def model(tmp_path):
    save_shards(top := tmp_path / "model", [{"a": X, "b": -X}, {"c": X * 2}])
    (top / "config.json").write_text('{"seed": 0}')
    (top / "extras").mkdir()
    (top / "extras/notes.md").write_text("notes")
    return seal(top)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    tensors = {"w": weights((3000, 3000)), "ids": weights(9, "I64"), "x": weights((2000, 1000), "BF16")}
    return seal(save(tmp_path_factory.mktemp("large") / "model.safetensors", tensors))


def notes(report):
    return [gap.reason for gap in report.not_checked if "seal" in f"{gap.reason} {Path(gap.path or '').suffix}"]


def test_a_copy_is_verified_and_its_finding_names_the_bytes_and_the_tensor(model, tmp_path, device):
    copy = Path(shutil.copytree(model, tmp_path / "elsewhere"))
    report = tensorcheck.scan(copy, device=device)
    assert (report.findings, notes(report), report.checkpoints[0].compared) == ((), [], ("the seal: 4 files",))
    flip(copy / FIRST, 300_000)
    (finding,) = tensorcheck.scan(copy, device=device).findings
    assert (finding.rule, finding.path, finding.tensor) == ("checksum-mismatch", str(copy / FIRST), "b")
    assert finding.problem == "Bytes 294,912 to 311,295 of the file do not match the seal"
    assert tensorcheck.scan(model).passed


def test_each_tensor_of_a_shared_block_is_named(model):
    flip(model / FIRST, X.nbytes)
    found = [(finding.tensor, finding.problem.partition("; ")[2]) for finding in tensorcheck.scan(model).findings]
    assert found == [(name, "that range also holds other tensors") for name in "ab"]


@pytest.mark.parametrize("kind", ["cpu", "npu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_file_is_read_once_and_measured_as_without_a_seal(large, tmp_path, kind):
    (bare := tmp_path / large.name).write_bytes(large.read_bytes())
    sealed, plain = (tensorcheck.scan(path, device=kind) for path in (large, bare))
    assert (sealed.files[0].tensors, sealed.checkpoints[0].compared) == (plain.files[0].tensors, ("the seal: 1 file",))
    assert bytes_read(lambda: tensorcheck.scan(large, device=kind)) < 1.05 * large.stat().st_size
    shutil.copy(f"{large}.tensorcheck.seal", tmp_path)
    for place in 16 << 20, (16 << 20) + 1000, -2:
        flip(bare, place)
    assert mismatches(bare, device=kind) == [(bare.name, "w"), (bare.name, "x")]


def test_a_read_that_fails_under_the_kernel_gives_no_verdict(large, monkeypatch):
    def fail(*_):
        raise ReadError("input/output error")

    monkeypatch.setattr(Hashed, "see", fail)
    assert gaps(tensorcheck.scan(large)) == ["input/output error"]


WRITERS = {
    "m.pt": lambda path: torch.save({"a": torch.tensor(X).T, "b": torch.tensor(X)[::2, 3:]}, path),
    "m.pth": lambda path: torch.save({"a": torch.tensor(X)}, path, _use_new_zipfile_serialization=False),
    "m.npz": lambda path: np.savez_compressed(path, a=X, b=X.astype(">f4")),
    "m.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "m.gguf": lambda path: write_gguf(path, {"a": quantised(X, "Q8_0"), "b": X}),
    "m.safetensors": lambda path: shutil.copytree(TESTS / "encodings/fixtures/awq-4bit-g32", path.parent / "awq"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_flipped_bit_of_any_format_is_placed(tmp_path, name, device):
    WRITERS[name](tmp_path / name)
    (path,), chance = tmp_path.rglob(f"m*{Path(name).suffix}"), random.Random(0)
    assert mismatches(seal(tmp_path), device=device) == []
    size = path.stat().st_size
    for place in 0, size - 1, *chance.sample(range(size), 12):
        flip(path, place)
        report = tensorcheck.scan(tmp_path, device=device)
        start = place - place % 16384
        words = f"Bytes {start:,} to {min(start + 16384, size) - 1:,} of"
        assert {f.problem[: len(words)] for f in report.findings if "seal" in f.problem} == {words}
        assert not report.passed
        flip(path, place)


def test_files_that_are_gone_resized_or_added(model):
    size = (model / FIRST).stat().st_size
    (model / "config.json").unlink()
    shutil.rmtree(model / "extras")
    (model / FIRST).write_bytes((model / FIRST).read_bytes()[:300_000])
    flip(model / FIRST, 20_000)
    (model / "new.md").touch()
    (model / ".DS_Store").touch()
    report = tensorcheck.scan(model)
    assert [(Path(f.path).name, f.severity, f.problem) for f in report.findings if "seal" in f.problem] == [
        (FIRST, "error", f"It has 300,000 bytes, and was sealed with {size:,}; the missing end holds b"),
        (FIRST, "error", "Bytes 16,384 to 32,767 of the file do not match the seal"),
        ("config.json", "error", "It was sealed with 11 bytes, and is gone"),
        ("new.md", "warning", f"It is not listed in {model / 'tensorcheck.seal'}"),
        ("notes.md", "error", "It was sealed with 5 bytes, and is gone"),
    ]


def test_added_weights_are_a_warning(model):
    save(model / "later/other.safetensors", {"w": X})
    assert alarms(model) == alarms(model / "later") == alarms(model / "later/other.safetensors")
    assert alarms(model) == ["warning unsealed-file"]
    seal(model / "later")
    save(model / ".cache/other.safetensors", {"w": X})
    assert alarms(model) == alarms(model / ".cache") == []


@pytest.mark.parametrize("is_of_a_folder", [False, True])
def test_a_seal_that_has_lost_all_its_files(tmp_path, is_of_a_folder):
    save(tmp_path / "kept/model.safetensors", {"w": X})
    lost = save(tmp_path / "lost/model.safetensors", {"w": X})
    seal(lost.parent if is_of_a_folder else lost)
    lost.unlink()
    assert mismatches(tmp_path) == mismatches(lost) == [(lost.name, None)]


@pytest.mark.parametrize("damage", [b"", b"\0" * 99, b"[]", None])
@pytest.mark.parametrize("target", ["", FIRST, "extras"])
def test_a_damaged_seal_is_never_a_pass(model, damage, target):
    save(model / "extras/other.safetensors", {"w": X})
    place = model / "tensorcheck.seal"
    place.write_bytes(place.read_bytes().replace(b'"size": 11', b'"size": 12') if damage is None else damage)
    for options in {}, {"header_only": True}:
        report = tensorcheck.scan(model / target, **options)
        (reason,) = gaps(report)
        assert reason.startswith("the seal is damaged")
        assert {checkpoint.verdict for checkpoint in report.checkpoints} == {"incomplete"}


def test_one_shard_alone_says_what_is_left(model):
    flip(model / SECOND, -4)
    report = tensorcheck.scan(model / FIRST)
    assert (report.passed, notes(report)) == (True, ["4 of the files that it lists, since they were not named"])
    assert mismatches(model / SECOND) == mismatches(model / "model.safetensors.index.json") == [(SECOND, "c")]


def test_a_selection_verifies_its_tensors_the_header_and_the_documents(model):
    flip(model / FIRST, -4)
    report = tensorcheck.scan(model, include="a")
    assert (report.passed, set(notes(report))) == (
        True,
        {"the seal's hashes of what --include or --exclude leaves out"},
    )
    assert mismatches(model, include="b") == mismatches(model, include="a", verify=True) == [(FIRST, "b")]
    (model / SECOND).write_bytes(pack({"c": X * 2}).replace(b'": ', b'":\t'))
    flip(model / "config.json", -2)
    assert mismatches(model, include="a") == [(SECOND, "c"), ("config.json", None)]
    assert mismatches(model, skip_files=["*.json", FIRST]) == [(SECOND, "c")]


def test_header_only_compares_names_and_sizes(model):
    flip(model / FIRST, -4)
    report = tensorcheck.scan(model, header_only=True)
    assert report.passed
    assert set(notes(report)) == {"the seal's hashes, since only headers were read"}
    (model / "extras/notes.md").write_text("longer notes")
    assert mismatches(model, header_only=True) == [("notes.md", None)]


def test_the_cache_says_that_the_seal_was_not_checked_and_keeps_no_damaged_file(model, tmp_path):
    first, second = (tensorcheck.scan(model, cache=tmp_path / "cache") for _ in range(2))
    assert (notes(first), second.checkpoints[0].compared) == ([], ())
    assert set(notes(second)) == {"the seal's hashes, since the result is from the cache"}
    flip(model / FIRST, -4)
    assert [mismatches(model, cache=tmp_path / "cache") for _ in range(2)] == [[(FIRST, "b")]] * 2


def test_each_name_of_a_linked_file_is_held_to_its_own_seal(model, tmp_path):
    other = Path(shutil.copytree(model, tmp_path / "other"))
    flip(other / FIRST, -4)
    (seal(other, "--force") / FIRST).unlink()
    (other / FIRST).hardlink_to(model / FIRST)
    assert [(finding.path, finding.tensor) for finding in tensorcheck.scan(tmp_path).findings] == [
        (str(other / FIRST), "b")
    ]


def test_links_to_folders(model, tmp_path):
    save(tmp_path / "outside/vae.safetensors", {"w": X})
    save(model / "step-2/w.safetensors", {"w": X})
    (model / "vae").symlink_to(tmp_path / "outside")
    (model / "best").symlink_to("step-2")
    (tmp_path / "latest").symlink_to(seal(model, "--force") / "step-2")
    assert alarms(model) == alarms(tmp_path) == alarms(tmp_path / "latest") == []
    flip(model / "vae/vae.safetensors", -4)
    flip(model / "best/w.safetensors", -4)
    assert mismatches(model) == [("w.safetensors", "w"), ("vae.safetensors", "w")]
    assert mismatches([save(tmp_path / "bare/x.safetensors", {"w": X}), tmp_path / "latest"]) == [
        ("w.safetensors", "w")
    ]
    assert mismatches(model / "vae") == [("vae.safetensors", "w")]


def test_a_seal_stands_for_what_it_seals(model):
    flip(seal(model / FIRST), -4)
    assert mismatches(model / "tensorcheck.seal") == mismatches(sorted(model.glob(f"{FIRST}*"))) == [(FIRST, "b")]
    assert alarms(model / f"{FIRST}.tensorcheck.seal") == ["error checksum-mismatch"]


def test_the_nearest_seal_counts(model):
    seal(model.parent)
    flip(model / FIRST, -4)
    assert alarms(seal(model / FIRST, "--force").parent.parent) == []


def test_a_store_of_many_sealed_folders(tmp_path):
    for number in range(150):
        save(tmp_path / f"{number}/model.safetensors", {"w": weights(9, seed=number)})
        (tmp_path / f"{number}/notes.md").write_text("notes")
    assert alarms(seal(tmp_path)) == []
    flip(tmp_path / "3/model.safetensors", -4)
    flip(tmp_path / "140/notes.md", 0)
    failed = [Path(one.path).name for one in tensorcheck.scan(tmp_path).checkpoints if not one.passed]
    assert failed == ["3", "140"]


def test_timeline_does_not_resume_from_a_save_that_breaks_its_seal(tmp_path):
    for step in 1, 2, 3:
        seal(save(tmp_path / f"checkpoint-{step}/model.safetensors", {"w": X * (1 + step / 100)}).parent)
    flip(tmp_path / "checkpoint-3/model.safetensors", -4)
    assert [step.verdict for step in tensorcheck.timeline(tmp_path).steps] == ["pass", "pass", "fail"]


def test_a_scan_without_a_seal_needs_no_xxhash(path):
    save(path, {"w": X})
    assert run_without("xxhash", "scan", path, path.parent / ".").returncode == 0


def test_a_seal_of_version_1_stays_readable(tmp_path):
    copy = Path(shutil.copytree(TESTS / "formats/fixtures/seal-1", tmp_path / "copy"))
    report = tensorcheck.scan(copy, strict=True)
    assert (report.passed, report.checkpoints[0].compared) == (True, ("the seal: 2 files",))
    flip(copy / "weights.safetensors", -4)
    assert mismatches(copy) == [("weights.safetensors", "b")]


@pytest.mark.parametrize("name", ["notes.txt", "docs/notes.txt", "weights.tflite"])
def test_the_cache_hides_no_edit_of_a_file_without_tensors(tmp_path, name):
    save(tmp_path / "m/model.safetensors", {"w": X})
    (file := tmp_path / "m" / name).parent.mkdir(exist_ok=True)
    file.write_text("before")
    assert tensorcheck.scan(seal(tmp_path / "m"), cache=tmp_path / "cache").passed
    file.write_text("beyond")
    assert [mismatches(tmp_path / "m", cache=tmp_path / "cache") for _ in range(2)] == [[(file.name, None)]] * 2


def test_a_cached_file_is_held_to_a_seal_that_arrives_later(model, tmp_path):
    aside = (model / "tensorcheck.seal").rename(tmp_path / "aside")
    flip(model / FIRST, -4)
    assert tensorcheck.scan(model, cache=tmp_path / "cache").passed
    aside.rename(model / "tensorcheck.seal")
    assert mismatches(model, cache=tmp_path / "cache") == [(FIRST, "b")]
