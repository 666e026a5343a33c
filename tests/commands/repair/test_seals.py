"""With a seal or a checksum the original comes back bit for bit, and no checksum hides damage in silence."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest

from tensorcheck.storage.remote.objects import HEAD_BYTES
from tests.files import assert_refused, pack, planted, run, save, save_shards, weights
from tests.repairs import actions, alarms, append, flip, overwrite, reasons, repair, snapshot

SEAL, WEIGHTS = "tensorcheck.seal", "model.safetensors"
TENSORS = {f"{i}.weight": weights((96, 512), seed=i) for i in range(2)}
NAN = np.float32(np.nan).tobytes()


def seal(path, *options):
    assert run("seal", path, *options).returncode < 2


@pytest.fixture
def good(tmp_path):
    save(tmp_path / "good" / WEIGHTS, TENSORS)
    np.savez_compressed(tmp_path / "good/extra.npz", **TENSORS)
    (tmp_path / "good/docs").mkdir()
    (tmp_path / "good/docs/notes.txt").write_text("notes")
    (tmp_path / "good/empty").touch()
    seal(tmp_path / "good")
    return tmp_path / "good"


@pytest.fixture
def given(good, tmp_path):
    return shutil.copytree(good, tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


FAULTS = {
    "low bit": lambda top: flip(top / WEIGHTS, 200_000),
    "header": lambda top: overwrite(top / WEIGHTS, 0, bytes(64)),
    "cut": lambda top: os.truncate(top / WEIGHTS, 70_001),
    "emptied": lambda top: os.truncate(top / WEIGHTS, 0),
    "appended": lambda top: append(top / "extra.npz", b"more"),
    "shifted": lambda top: (top / WEIGHTS).write_bytes(b"\r" + (top / WEIGHTS).read_bytes()),
    "deflated": lambda top: flip(top / "extra.npz", 5000),
    "folder gone": lambda top: shutil.rmtree(top / "docs"),
    "empty file gone": lambda top: (top / "empty").unlink(),
    "dangling link": lambda top: ((top / WEIGHTS).unlink(), (top / WEIGHTS).symlink_to("nowhere")),
    "seal too": lambda top: (flip(top / SEAL, 300), flip(top / WEIGHTS, 999)),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_original_comes_back(good, given, out, fault):
    fault(given)
    report = repair(given, out, "--from", good)
    assert (snapshot(out), report["unmended"]) == (snapshot(good), [])
    assert report["changes"]


def test_a_server_sends_only_the_damaged_blocks(tmp_path, out, web):
    given = save(tmp_path / "in" / WEIGHTS, {"x": weights(4_000_000)}).parent
    seal(given)
    web.files = {f"models/{name}": data for name, data in snapshot(given).items()}
    block = json.loads((given / SEAL).read_text())["files"][0]["block_bytes"]
    for offset in (5 * block, 5 * block + 9, 100 * block - 1):
        flip(given / WEIGHTS, offset)
    for source in ("models", "models/", f"models/{WEIGHTS}"):
        web.replies.clear()
        report = repair(given, out, "--force", "--from", f"{web.url}/{source}?key=secret")
        assert (out / WEIGHTS).read_bytes() == web.files[f"models/{WEIGHTS}"]
        assert 0 <= web.sent() - HEAD_BYTES - 2 * block < 20  # a byte tells a file's size and version
        assert "secret" not in json.dumps(report)


def test_without_a_seal_a_server_sends_the_header_and_the_values(tmp_path, path, web):
    x = weights(4_000_000)
    web.files[WEIGHTS] = pack({"x": x})
    save(path, {"x": planted(x, [7, 2_000_000], np.nan)})
    repair(path, out := tmp_path / "out.safetensors", "--from", f"{web.url}/{WEIGHTS}")
    assert (out.read_bytes(), web.sent() - HEAD_BYTES < 5000) == (web.files[WEIGHTS], True)


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.usefixtures("waits")
def test_a_server_that_fails_is_no_source_that_lacks_the_values(good, given, out, web, sealed):
    def fail(reply):
        reply.status = 503 if len(reply.body) > 1 else reply.status

    web.files, web.meddle = snapshot(good), fail
    overwrite(given / WEIGHTS, 1000, NAN)
    if not sealed:
        (given / SEAL).unlink()
    assert_refused(run("repair", given, out, "--from", web.url + "/", "--fill", "zero"), "503")
    assert not out.exists()


def test_blocks_that_are_wrong_in_the_source_are_not_taken_and_a_second_source_can_finish(tmp_path, good, given, out):
    other = shutil.copytree(good, tmp_path / "other")
    for offset in (1000, 300_000):
        overwrite(given / WEIGHTS, offset, NAN)
    flip(other / WEIGHTS, 1000)
    report = repair(given, out, "--from", other, status=1)
    assert alarms(report) == ["error checksum-mismatch", "error nan"]
    assert "has bytes there that do not match the seal either" in reasons(report)
    assert actions(repair(out, tmp_path / "second", "--from", good)) == ["restored"]
    assert snapshot(tmp_path / "second") == snapshot(good)


def test_the_seal_of_another_save_does_not_replace_a_damaged_one(tmp_path, given, out):
    older = save(tmp_path / "older" / WEIGHTS, TENSORS | {"1.weight": weights((96, 512), seed=9)}).parent
    seal(older)
    flip(given / SEAL, 300)
    repair(given, out, "--from", older, status=2)
    assert snapshot(out) == snapshot(given)


@pytest.mark.parametrize("part", [WEIGHTS, "unet"])
def test_a_part_of_a_sealed_folder_takes_its_seal_along(tmp_path, part):
    for name in (WEIGHTS, f"unet/{WEIGHTS}"):
        save(tmp_path / "good" / name, TENSORS)
    seal(tmp_path / "good")
    given, out = shutil.copytree(tmp_path / "good", tmp_path / "in") / part, tmp_path / f"fixed-{part}"
    flip(given / WEIGHTS if given.is_dir() else given, 1000)
    assert alarms(repair(given, out, status=1)) == ["error checksum-mismatch"]
    repair(given, out, "--force", "--from", tmp_path / "good" / part)
    mended = out / WEIGHTS if out.is_dir() else out
    assert mended.read_bytes() == pack(TENSORS)
    flip(mended, 1000)
    assert run("scan", out).returncode == 1


def test_the_seal_of_a_file_that_is_replaced_goes_with_it(tmp_path, path):
    seal(out := save(tmp_path / "out.safetensors", {"old": weights(9)}))
    repair(save(path, TENSORS), out, "--force")
    assert sorted(os.listdir(tmp_path)) == [path.name, out.name]


def test_a_seal_follows_what_is_mended(given, out):
    shutil.rmtree(given)
    shards = [{f"module.{name}": planted(x, (0, 0), np.nan)} for name, x in TENSORS.items()]
    append(save_shards(given, shards, index=None)[0], b"tail")
    seal(given, "--force")
    report = repair(given, out, "--fill", "zero")
    assert (set(actions(report)), report["findings"]) == ({"zeroed", "dropped", "rebuilt", "renamed", "renewed"}, [])
    renewed = json.loads((out / SEAL).read_text())["files"]
    seal(out, "--force")
    assert sorted(renewed, key=str) == sorted(json.loads((out / SEAL).read_text())["files"], key=str)


def test_a_fill_warns_of_the_block_that_it_reseals_and_other_blocks_go_on_failing(given, out):
    overwrite(given / WEIGHTS, 1000, NAN)
    assert alarms(repair(given, out, "--fill", "zero")) == ["warning checksum-mismatch"]
    overwrite(given / WEIGHTS, 150_000, NAN)
    flip(given / WEIGHTS, 80_000)  # between the two, in the same tensor
    assert "error checksum-mismatch" in alarms(repair(given, out, "--fill", "zero", "--force", status=1))


def test_a_restored_original_keeps_its_prefix(tmp_path, out):
    good = save(tmp_path / "good" / WEIGHTS, {"module.x": weights(9000)}).parent
    seal(good)
    flip((given := shutil.copytree(good, tmp_path / "in")) / WEIGHTS, 20_000)
    repair(given, out, "--from", good)
    assert snapshot(out) == snapshot(good)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_a_list_of_sums_is_renewed_only_if_it_was_true(tmp_path, out, encoding):
    path = save(tmp_path / "in" / WEIGHTS, {"x": planted(weights(9000), 5, np.nan)})
    (path.parent / "SHA256SUMS").write_bytes(f"{sha256(path).upper()}  {WEIGHTS}\r\n".encode(encoding))
    repair(path.parent, out, "--fill", "zero")
    assert (out / "SHA256SUMS").read_bytes() == f"{sha256(out / WEIGHTS).upper()}  {WEIGHTS}\r\n".encode(encoding)
    flip(path, 1000)
    assert alarms(repair(path.parent, out, "--fill", "zero", "--force")) == ["warning checksum-mismatch"]
    assert run("scan", out, "--verify").returncode == 1


def test_a_seal_outranks_an_older_sum(good, given, out):
    (given / "SHA256SUMS").write_text(f"{sha256(given / WEIGHTS)}  {WEIGHTS}")
    save(given / WEIGHTS, {name: -x for name, x in TENSORS.items()})
    seal(given, "--force")
    assert (alarms(repair(given, out, "--from", good)), snapshot(out)) == ([], snapshot(given))


def test_the_input_may_lie_on_a_server(tmp_path, web):
    x = weights(9000)
    web.files[WEIGHTS] = pack({"x": planted(x, 5, np.nan)})
    assert run("repair", f"{web.url}/{WEIGHTS}", tmp_path / WEIGHTS, "--fill", "zero").returncode == 0
    assert (tmp_path / WEIGHTS).read_bytes() == pack({"x": planted(x, 5, 0)})


def test_a_snapshot_of_the_hugging_face_cache_becomes_plain_files_that_have_their_sums(tmp_path, good, out):
    blob = tmp_path / "models--a--b/blobs" / sha256(good / WEIGHTS)
    given = tmp_path / "models--a--b/snapshots/main"
    given.mkdir(parents=True)
    (given / WEIGHTS).symlink_to(f"../../blobs/{save(blob, TENSORS).name}")
    flip(blob, 1000)
    older = save(tmp_path / "older" / WEIGHTS, {name: -x for name, x in TENSORS.items()})
    assert alarms(repair(given, out, "--from", older, status=1)) == ["error checksum-mismatch"]
    assert snapshot(out) == snapshot(given)
    assert alarms(repair(given, out, "--from", good, "--force")) == []
    assert (sha256(out / WEIGHTS), (out / WEIGHTS).is_symlink()) == (blob.name, False)
