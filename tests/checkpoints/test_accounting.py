"""Every file was read, or is known to hold no tensors, or is listed. No name removes a check in silence."""

import hashlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorcheck
from tensorcheck.formats.containers import MAX_MEMBERS
from tensorcheck.formats.foreign import is_spared
from tests.archives import write_archive
from tests.files import alarms, pack, planted, run, save, weights
from tests.gguf_files import write_gguf

SOUND = weights((96, 512))
FAULTS = {
    "nan": planted(SOUND, (5, 7), np.nan),
    "+inf": planted(SOUND, (5, 7), np.inf),
    "-inf": planted(SOUND, (5, 7), -np.inf),
    "hole": planted(SOUND.ravel(), slice(1000, 30_000), 0).reshape(SOUND.shape),
    "cut": SOUND,
}
# Every kind of word by which the program tells a role, and some that mean nothing to it.
WORDS = """
    model weight bias layers 0 12 x opt optimizer optim_states state exp_avg exp_avg_sq momentum_buffer scaler scheduler
    rng_state random_states sampler ema args mask attn_bias to_mask causal_mask ids position_ids scale lora_A lora_B
    grad activations logits loss history metric running_var inv_freq embed_tokens lm_head data train download checkpoint
    adapter_model pytorch_model tokenizer config index 00001-of-00002 rank_0 best sha256 README
""".split()  # noqa: SIM905
SUFFIXES = """
    .safetensors .sft .pt .pth .bin .ckpt .gguf .npz .npy .onnx .pkl .pdparams .pdopt .tar .pth.tar .t7 .dat .zip .gz
    .h5 .msgpack .model .distcp .metadata .state .tmp .part .bak .1 .incomplete .PT .sha256sum
""".split()  # noqa: SIM905


def names(separators):
    pieces = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(separators)), min_size=1, max_size=4)
    return pieces.map(lambda pairs: "".join(word + separator for word, separator in pairs)[:-1])


FILE_NAMES = st.tuples(st.sampled_from(["", "", ".", "._"]), names("._- "), st.sampled_from(["", *SUFFIXES]))


def as_torch(tensors):
    torch.save({name: torch.from_numpy(array) for name, array in tensors.items()}, buffer := io.BytesIO())
    return buffer.getvalue()


def as_npz(tensors):
    np.savez(buffer := io.BytesIO(), **tensors)
    return buffer.getvalue()


def as_gguf(tensors):
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(Path(folder, "x"), tensors, "flux").read_bytes()


def mentions(report, path):
    """A distributed save and a set of shards go by their folder, or by a pattern in it."""
    said = [*report.findings, *report.not_checked]
    return not report.passed or any(item.path == str(path) for item in said)


@settings(max_examples=600)
@given(
    FILE_NAMES.map("".join).filter(lambda name: not is_spared(name)),
    names("._"),
    st.sampled_from([pack, as_torch, as_npz, as_gguf]),
    st.sampled_from(list(FAULTS)),
)
@example("opt-125m.pt", "fc.weight", as_torch, "hole")
@example("download (3)", "to_mask", pack, "-inf")
def test_no_name_turns_a_fault_into_a_silent_pass(file_name, tensor_name, write, fault):
    data = write({tensor_name: FAULTS[fault]})
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "sound.safetensors"), {"fc.weight": SOUND})
        (path := Path(folder, file_name)).write_bytes(data[: len(data) // 2] if fault == "cut" else data)
        assert mentions(tensorcheck.scan(folder), path)
        assert mentions(tensorcheck.scan(path), path)


@pytest.mark.parametrize("name", ["model.tar", "x.t7", "download (3)", "opt-125m.pt", "blobs/a1b2"])
@pytest.mark.parametrize("write", [pack, as_torch, as_gguf])
def test_weights_are_known_by_their_contents(tmp_path, name, write):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(write({"fc.weight": SOUND}))
    assert tensorcheck.scan(tmp_path).passed
    path.write_bytes(write({"fc.weight": FAULTS["hole"]}))
    assert alarms(tmp_path) == ["error zero-hole"]


@pytest.mark.parametrize("name", ["out.zip", "out.tar", "out.tar.gz", "out.tar.xz", "out.tar.bz2"])
def test_an_archive_in_a_store_is_read_only_if_its_first_members_show_weights(tmp_path, name):
    save(tmp_path / "one/model.safetensors", {"fc.weight": SOUND})
    pictures = {f"{number}.jpg": b"\xff\xd8\xff" for number in range(MAX_MEMBERS)}
    write_archive(tmp_path / name, pictures)
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(tmp_path / name)])
    write_archive(tmp_path / name, {"config.json": b"{}", "w": as_torch({"fc.weight": FAULTS["nan"]})} | pictures)
    assert alarms(tmp_path) == ["error nan"]


def test_ollamas_blobs_are_read(tmp_path):
    (tmp_path / "blobs").mkdir()
    for data in as_gguf({"fc.weight": FAULTS["nan"]}), b"{{ .Prompt }}":
        (tmp_path / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
    assert alarms(tmp_path) == ["error nan"]


def test_a_spared_suffix_is_not_opened_and_any_other_is_accounted_for(tmp_path):
    save(tmp_path / "model.safetensors", {"fc.weight": SOUND})
    save(tmp_path / "picture.jpg", {"fc.weight": FAULTS["nan"]})
    (tmp_path / "LICENSE").write_text("Permission is granted")
    (tmp_path / "table.xyz").write_bytes(SOUND.tobytes())
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(tmp_path / "table.xyz")])


def test_a_checkpoint_with_an_error_has_failed_whatever_else_is_unknown(tmp_path):
    save(tmp_path / "bad/model.safetensors", {"fc.weight": FAULTS["nan"]})
    save(tmp_path / "good/model.safetensors", {"fc.weight": SOUND})
    report = tensorcheck.scan(tmp_path, verify=True)
    assert (report.verdict, [one.verdict for one in report.checkpoints]) == ("incomplete", ["fail", "incomplete"])
    assert "1 failed" in run("scan", tmp_path, "--verify").stdout
