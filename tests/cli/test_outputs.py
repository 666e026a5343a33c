"""No output takes the place of a file that the job reads, or of a part of a checkpoint."""

import os

import numpy as np
import pytest

from tests.files import assert_refused, run, run_process, save, seal, weights
from tests.repairs import snapshot

TENSORS = {"fc.weight": weights((8, 8))}
PARTS = {
    "config.json": '{"model_type": "test"}',
    "generation_config.json": "{}",
    "tokenizer_config.json": "{}",
    "merges.txt": "a b",
    "chat_template.jinja": "{{ messages }}",
    "modules.json": '[{"idx": 0}]',
    "1_Pooling/config.json": "{}",
    "modeling_test.py": "pass",
    "SHA256SUMS": f"{'0' * 64}  absent\n",
    "tensorcheck.toml": "strict = true",
}
WRITERS = {
    "report": "scan other.safetensors -o",
    "log": "scan other.safetensors --format jsonl -o",
    "trace": "scan other.safetensors --device npu --trace",
    "norms": "norm other.safetensors --write",
    "gradients": "unscale other.safetensors --scale 2",
}


@pytest.fixture
def top(tmp_path):
    save(tmp_path / "other.safetensors", {"fc.weight": weights((8, 8), seed=1)})
    save(tmp_path / "m/model.safetensors", TENSORS)
    for name, text in PARTS.items():
        (tmp_path / "m" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "m" / name).write_text(text)
    return tmp_path


def assert_nothing_changes(top, command, *words):
    before = snapshot(top)
    assert_refused(run(*command.split(), cwd=top), *words)
    assert snapshot(top) == before


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_no_part_of_a_model_is_replaced(top, writer):
    for name in *PARTS, "model.safetensors":
        assert_nothing_changes(top, f"{writer} m/{name}", "will not")


SAVES = {
    "orbax": [
        "_CHECKPOINT_METADATA",
        "commit_success.txt",
        "data/metadata",
        "a/_sharding",
        "a/array_metadatas/process_0",
    ],
    "orbax item": ["_METADATA", "_strings.json", "d/48f67fd7"],
    "zarr 2": [".zgroup", ".zattrs", "w/.zarray", "w/0.0"],
    "zarr 3": ["zarr.json", "w/c/0/0"],
    "ollama": ["manifests/host/owner/model/latest", "blobs/sha256-0-partial-0"],
    "keras": ["metadata.json", "model.weights.h5", "assets/layers/lookup/vocabulary.txt"],
    "keras shards": ["m.weights.json"],
    "distributed": [".metadata", "__0_0.distcp", "metadata.json"],
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("names", SAVES.values(), ids=SAVES)
def test_no_part_of_a_save_that_is_a_folder_is_replaced(top, writer, names):
    for name in names:
        (top / "save" / name).parent.mkdir(parents=True, exist_ok=True)
        (top / "save" / name).write_text("[1, 2]")
    (top / "link").symlink_to((top / "save" / names[-1]).parent)
    for way in *(f"save/{name}" for name in names), f"link/{os.path.basename(names[-1])}":
        assert_nothing_changes(top, f"{writer} {way}", "will not")


@pytest.mark.parametrize("suffix", ["json", "jsonl", "sarif", "html", "csv", "xml", "txt"])
def test_a_report_may_be_written_into_a_save_again_and_again(top, suffix):
    (top / "save").mkdir()
    (top / "save/zarr.json").write_text("{}")
    assert [run("scan", "m", "-o", f"save/report.{suffix}", cwd=top).returncode for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_sealed_file_and_a_blob_are_kept_even_if_they_are_earlier_outputs(top, writer):
    (top / "kept").mkdir()
    for name in "kept/out", "0123456789" * 4:
        assert run(*writer.split(), name, cwd=top).returncode == 0
    seal(top / "kept", "--force")
    assert_nothing_changes(top, f"{writer} kept/out", "sealed")
    assert_nothing_changes(top, f"{writer} {'0123456789' * 4}", "blob")


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_link_is_replaced_and_not_followed(top, writer):
    assert run(*writer.split(), "older", cwd=top).returncode == 0
    (top / "link").symlink_to("older")
    (top / "dangling").symlink_to("absent")
    before = (top / "older").stat()
    assert [run(*writer.split(), name, cwd=top).returncode for name in ("link", "dangling")] == [0, 0]
    assert os.path.samestat((top / "older").stat(), before)
    assert ((top / "link").is_symlink(), (top / "absent").exists()) == (False, False)


@pytest.mark.parametrize("options", ["scan m", "scan other.safetensors --like m", "diff other.safetensors m"])
def test_a_file_that_is_read_by_another_name_is_not_replaced(top, options):
    (top / "m/model.safetensors").rename(top / "m/model-00001-of-00001.safetensors")
    (top / "map").write_text('{"weight_map": {"fc.weight": "model-00001-of-00001.safetensors"}}'.rjust(5000))
    (top / "m/model.safetensors.index.json").symlink_to("../map")
    assert_nothing_changes(top, f"{options} -o map", "over the input")


def test_the_list_on_standard_input_is_not_replaced(top):
    (top / "list").write_text("m\n")
    with (top / "list").open() as paths:
        assert_refused(run_process("scan", "-", "-o", "list", cwd=top, stdin=paths), "input")


def test_a_log_does_not_pass_through_a_checkpoint(top):
    (top / "download").write_text("older")
    save(top / "download.partial", TENSORS)
    assert_nothing_changes(top, "scan m --format jsonl -o download", "download.partial")


@pytest.mark.parametrize("suffix", ["json", "jsonl", "sarif", "html", "csv", "xml", "txt"])
def test_a_report_may_be_written_into_a_model_again_and_again(top, suffix):
    assert [run("scan", "m", "-o", f"m/report.{suffix}", cwd=top).returncode for _ in range(2)] == [0, 0]


@pytest.mark.unix
def test_a_descriptor_that_leads_to_a_file_is_written_to(top):
    with (top / "log").open("w") as log:
        assert run_process("scan", "m", "-o", "/dev/stderr", cwd=top, stderr=log).returncode == 0
    assert "PASS" in (top / "log").read_text()


def test_unscale_repeats_itself_under_a_models_name_and_replaces_no_other_weights(top):
    command = "unscale other.safetensors model.safetensors --scale"
    assert [run(*command.split(), 2, cwd=top).returncode for _ in range(2)] == [0, 0]
    assert_nothing_changes(top, f"{command} 4", "may be a model's weights")
    save(top / "llama.safetensors", {"up.weight": np.ones(4, np.float32)})
    assert_nothing_changes(top, "unscale other.safetensors llama.safetensors --scale 2", "other tensors")
