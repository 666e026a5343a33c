"""Ollama's store."""

import hashlib
import json
import os

import numpy as np
import pytest

import tensorcheck
from tests.archives import flip
from tests.files import alarms, assert_refused, planted, run, weights
from tests.gguf_files import write_gguf

SOUND = weights((64, 64))
LIBRARY = "manifests/registry.ollama.ai/library"


def pull(store, way, **layers):
    """Adds a model, and gives its blobs by their kinds. A layer is an array or its bytes."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed, blobs = [], {}
    for kind, data in layers.items():
        if not isinstance(data, bytes):
            data = write_gguf(store / "new", {"fc.weight": data}, "flux").read_bytes()
            (store / "new").unlink()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = store / f"blobs/sha256-{digest}"
        blobs[kind].write_bytes(data)
        listed += [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}
        ]
    (store / way).parent.mkdir(parents=True, exist_ok=True)
    (store / way).write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs


@pytest.fixture
def blobs(tmp_path):
    return pull(tmp_path, f"{LIBRARY}/tiny/1b", model=SOUND, projector=SOUND * 2, template=b"{{ .Prompt }}")


def verdicts(store, *paths, **options):
    checkpoints = tensorcheck.scan(*paths or [store], **options).checkpoints
    return {own.path[len(str(store)) + 1 :].replace(os.sep, "/"): own.verdict for own in checkpoints}


def test_each_model_goes_by_its_name_and_tag(tmp_path, blobs):
    pull(tmp_path, "manifests/hf.co/someone/bad/Q4_0", model=planted(SOUND, (1, 2), np.nan))
    pull(tmp_path, "manifests/registry.ollama.ai/me/twin/latest", model=SOUND)
    expected = {"tiny:1b": "pass", "tiny:1b/projector": "pass"}
    assert verdicts(tmp_path) == expected | {"hf.co/someone/bad:Q4_0": "fail", "me/twin:latest": "pass"}
    assert verdicts(tmp_path, tmp_path / "tiny:1b") == verdicts(tmp_path, tmp_path / LIBRARY / "tiny/1b") == expected
    assert run("diff", tmp_path / "me/twin:latest", blobs["model"]).returncode == 0
    assert_refused(run("scan", tmp_path / "tiny:2b"), "tiny:2b")


def test_a_blob_that_no_manifest_names_is_read_too(tmp_path, blobs):
    stray = pull(tmp_path, f"{LIBRARY}/old/1b", model=planted(SOUND, (1, 2), np.nan))["model"]
    (tmp_path / LIBRARY / "old/1b").unlink()
    assert [finding.path for finding in tensorcheck.scan(tmp_path).findings] == [str(stray)]


@pytest.mark.parametrize("kind", ["model", "projector", "template"])
def test_a_blob_that_is_missing_short_or_changed(tmp_path, blobs, kind):
    assert alarms(tmp_path, verify=True) == []
    flip(blobs[kind], -4)
    assert (alarms(tmp_path), alarms(tmp_path, verify=True)) == ([], ["error checksum-mismatch"])
    os.truncate(blobs[kind], blobs[kind].stat().st_size - 1)
    assert alarms(tmp_path) == ["error truncated"]
    blobs[kind].unlink()
    assert alarms(tmp_path) == ["error missing-shard"]


@pytest.mark.parametrize("text", ["", "{", '{"layers": [{"mediaType": "x", "digest": "../../secret", "size": 1}]}'])
def test_a_damaged_manifest(tmp_path, blobs, text):
    (tmp_path / LIBRARY / "tiny/1b").write_text(text)
    assert alarms(tmp_path) == ["error bad-header"]


def test_a_model_in_the_cloud_is_listed(tmp_path, blobs):
    pull(tmp_path, f"{LIBRARY}/huge/cloud")
    assert tensorcheck.scan(tmp_path).passed
    assert_refused(run("scan", tmp_path / "huge:cloud"), "names no weights")
