"""With no options, nothing is lost, and nothing that is missing is hidden."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.files import pack, save, save_shards, weights
from tests.gguf_files import write_gguf
from tests.repairs import actions, alarms, append, reasons, repair, snapshot

TENSORS = {f"layers.{i}.weight": weights((16, 16), seed=i) for i in range(3)}
SHARDS = [{name: x} for name, x in TENSORS.items()]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def given(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_healthy_folder_is_copied_as_it_is(given, out):
    save_shards(given, SHARDS)
    (given / "notes/empty").mkdir(parents=True)
    (given / "notes/.hidden").write_bytes(b"")
    report = repair(given, out)
    assert (report["changes"], snapshot(out), len(report["opened"])) == ([], snapshot(given), 3)
    assert (out / "notes/empty").is_dir()


def test_trailing_bytes_are_dropped_in_each_format_that_has_them(given, out):
    save(given / "model.safetensors", TENSORS)
    write_gguf(given / "model.gguf", {"x": weights(3)})
    np.save(given / "weights.npy", weights(5))
    torch.save({"x": torch.ones(3)}, given / "old.pt", _use_new_zipfile_serialization=False)
    whole = snapshot(given)
    for name in whole:
        append(given / name, b"again" * 20)
    report = repair(given, out)
    assert snapshot(out) == whole
    assert [(change["action"], change["count"]) for change in report["changes"]] == [("dropped", 100)] * 4


def test_a_second_pickle_in_a_file_is_not_taken_for_trailing_bytes(given, out):
    (given / "model.pdparams").write_bytes(pickle.dumps({"x": weights(5)}) + pickle.dumps({"y": weights(5)}))
    repair(given, out, status=2)  # since the second is not read
    assert snapshot(out) == snapshot(given)


@pytest.mark.parametrize("fault", ["missing", "stale", "cut", "misplaced", "incomplete", "bom"])
def test_an_index_is_rebuilt(given, out, fault):
    paths, index = save_shards(given, SHARDS), given / INDEX
    homes = {name: path.name for name, path in zip(TENSORS, paths, strict=True)}
    older = {
        "stale": dict.fromkeys(TENSORS, "model-00001-of-00002.safetensors"),
        "misplaced": dict(zip(TENSORS, reversed(homes.values()), strict=True)),
        "incomplete": dict(list(homes.items())[1:]),
    }.get(fault, homes)
    text = json.dumps({"metadata": {"total_size": 1, "note": "kept"}, "weight_map": older})
    index.write_text(text[:-9] if fault == "cut" else text, "utf-8-sig" if fault == "bom" else "utf-8")
    if fault == "missing":
        index.unlink()
    report = repair(given, out)
    metadata = {"total_size": 3 * 1024} | ({} if fault in ("missing", "cut") else {"note": "kept"})
    assert json.loads((out / INDEX).read_text()) == {"metadata": metadata, "weight_map": homes}
    assert (actions(report), report["findings"]) == (["rebuilt"], [])


def test_an_index_is_not_rebuilt_over_a_loss(given, out):
    paths = save_shards(given, SHARDS)
    save(paths[1], {"other": weights(4)})
    report = repair(given, out, status=1)
    assert "no shard holds layers.1.weight" in reasons(report)
    paths[1].unlink()
    (given / INDEX).write_text("{")
    shutil.rmtree(out)
    assert "a shard is missing" in reasons(repair(given, out, status=1))
    assert snapshot(out) == snapshot(given)


def test_an_index_is_not_turned_to_an_older_save(given, out):
    save(given / "model.safetensors", TENSORS)
    save_shards(given, SHARDS)[2].unlink()
    assert "which save is meant" in reasons(repair(given, out, status=1))
    assert snapshot(out) == snapshot(given)


@pytest.mark.parametrize("wrap", ["module.{}", "_orig_mod.{}", "module._orig_mod.{}", "_orig_mod.module.{}"])
def test_a_prefix_goes_from_the_shards_and_their_index(given, out, wrap):
    paths = save_shards(given, [{wrap.format(name): x} for name, x in TENSORS.items()])
    assert repair(given, out)["findings"] == []
    assert json.loads((out / INDEX).read_text())["weight_map"].keys() == TENSORS.keys()
    for path, (name, x) in zip(paths, TENSORS.items(), strict=True):
        assert np.array_equal(load_file(out / path.name)[name], x)
        assert (out / path.name).stat().st_size == path.stat().st_size


def test_a_module_that_is_no_wrapper_keeps_its_name(given, out):
    x = weights(4)
    save(given / "model.safetensors", {"module.é": x, 'b._orig_mod."module.w': x})
    repair(given, out)
    assert sorted(load_file(out / "model.safetensors")) == ['b."module.w', "module.é"]


def test_a_prefix_stays_if_names_would_collide_or_the_policy_allows_it(given, out):
    save(given / "a.safetensors", {"_orig_mod.w": weights(4), "w": weights(4, seed=1)})
    assert "one name" in reasons(repair(given, out))
    (given / "a.safetensors").write_bytes(pack({"module.w": weights(4)}))
    assert actions(repair(given, out, "--force", "--ignore", "wrapper-prefix")) == []


def network():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))


class Wrapper(torch.nn.Module):
    def __init__(self, name, inner):
        super().__init__()
        self.add_module(name, inner)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str)
@pytest.mark.parametrize("wrapper", ["module", "_orig_mod"])
def test_a_prefix_goes_from_a_pickle(given, out, wrapper, options):
    model, path = network(), out / "model.pt"
    wrapped = Wrapper(wrapper, model).state_dict()
    is_nested = wrapper == "_orig_mod"
    torch.save({"model": wrapped, "note": "_orig_mod.x"} if is_nested else wrapped, given / "model.pt", **options)
    assert alarms(repair(given, out)) == []
    found = torch.load(path, weights_only="pickle_protocol" not in options)
    state = found["model"] if is_nested else found
    network().load_state_dict(state, strict=True)
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)
    assert state._metadata["1"] == model.state_dict()._metadata["1"] == {"version": 2}
    assert not is_nested or found["note"] == "_orig_mod.x"
    assert not zipfile.is_zipfile(path) or zipfile.ZipFile(path).testzip() is None


def test_a_key_that_is_named_module_stays(given, out):
    torch.save({"module": network().state_dict()}, given / "model.pt")
    assert "not part of a key" in reasons(repair(given, out))
    assert snapshot(out) == snapshot(given)
