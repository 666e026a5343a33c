"""What `torch.save` writes, with `torch.load` as the oracle."""

import array
import collections
import fractions
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.devices.cpu.device import Cpu
from tests.files import alarms, assert_refused, essence, gaps, planted, run, run_json, run_without, save, weights
from tests.saves import (
    ABOUT_VALUES,
    as_numpy,
    assert_commands_agree,
    assert_holds,
    damaged,
    flattened,
    flip,
    large_values,
    rules_of,
    tensors_of,
)
from tests.servers import Web

DTYPES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
)


def random(*shape, seed=0):
    return torch.from_numpy(weights(shape, seed=seed))


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def save_zipped_again(state, path):
    torch.save(state, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_without_crcs(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


SAVERS = {
    "zip": torch.save,
    "legacy": save_legacy,
    "zipped again": save_zipped_again,
    "without CRCs": save_without_crcs,
    "protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "pickle.dump": lambda state, path: path.write_bytes(pickle.dumps(state)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def views():
    base, image = random(40, 30), random(2, 3, 4, 5, seed=1)
    return {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "rows": base[7:19],
        "columns": base[:, 3:20:4],
        "one": base[5, 6],
        "none": base[:0],
        "expanded": base[3].expand(9, 30),
        "overlapping": base.as_strided((20, 20), (3, 1), 11),
        "channels_last": image.to(memory_format=torch.channels_last),
        "part": random(5000, seed=2)[100:200],
        "parameter": torch.nn.Parameter(random(3, 3)),
    }


def test_each_dtype(path, device):
    state = {name: (random(33, 7).abs() * 9).to(getattr(torch, name)) for name in DTYPES.split()}
    torch.save(state, path)
    assert_holds(tensorcheck.scan(path, device=device), flattened(torch.load(path)))


@pytest.mark.parametrize("saver", SAVERS)
def test_views_are_judged_by_their_own_values(path, device, saver):
    SAVERS[saver](views(), path)
    report = tensorcheck.scan(path, device=device)
    assert_holds(report, flattened(views()))
    assert (report.passed, gaps(report)) == (True, [])


def test_a_nan_outside_every_view_is_no_finding_and_one_inside_has_the_views_index(path):
    base = random(40, 30)
    base[0, 1] = base[12, 7] = torch.nan
    torch.save({"clean": base[20:], "spoiled": base[10:, 3::2].T}, path)
    assert [(f.rule, f.tensor, f.index) for f in tensorcheck.scan(path).findings] == [("nan", "spoiled", (2, 2))]


def test_tied_weights_are_read_once(path, reads):
    torch.save(dict.fromkeys("abc", random(9, 9)), path)
    assert list(tensors_of(tensorcheck.scan(path))) == ["a", "b", "c"]
    assert reads == ["a"]


@pytest.mark.parametrize("saver", ["zip", "legacy"])
def test_nested_state_and_a_whole_module(path, saver):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    adam = torch.optim.Adam(model.parameters())
    model(random(5, 3)).square().sum().backward()
    adam.step()
    state = {"model": model.state_dict(), "optimizer": adam.state_dict(), "list": [(random(2), 7), weights((3, 2))]}
    state["cycle"] = cycle = []
    cycle.append(cycle)
    SAVERS[saver](state, path)
    assert_holds(tensorcheck.scan(path), flattened(state | {"cycle": None}))
    model.zero_grad()
    SAVERS[saver](model, path)
    assert_holds(tensorcheck.scan(path), flattened(model.state_dict()))
    assert rules_of(path) == [("note", "unsafe-pickle")]


@pytest.mark.filterwarnings("ignore")
def test_torchscript(path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    torch.jit.trace(model, random(1, 3)).save(path)
    assert_holds(tensorcheck.scan(path), flattened(model.state_dict()))
    assert rules_of(path) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_the_stored_values_of_a_sparse_tensor(path, layout):
    dense = random(9, 8).relu()
    dense[4, 4] = torch.inf
    torch.save({"w": (sparse := dense.to_sparse(layout=layout))}, path)
    found = tensors_of(tensorcheck.scan(path))["w"]
    assert (found.count, found.posinf, found.max) == (len(sparse.values()), 1, dense[dense < torch.inf].max())
    assert alarms(path) == ["error inf"]


def as_a_file(save_to, x):
    save_to(x, file := io.BytesIO())
    return file.getvalue()


def test_what_may_hold_values_is_listed_and_blocks_only_if_it_is_all(path):
    unread = {"floats": [0.5] * 100, "fc._extra_state": as_a_file(torch.save, {"amax": random(2000)})}
    torch.save(unread | {"w": random(3)}, path)
    report = tensorcheck.scan(path)
    assert (report.verdict, [gap.reason.partition(":")[0] for gap in report.not_checked]) == ("pass", list(unread))
    torch.save(unread, path)
    assert tensorcheck.scan(path).verdict == "incomplete"


UNREAD = {
    "a dtype": lambda: {"b": torch.zeros(4, dtype=torch.uint8).view(torch.bits8)},
    "a negated view": lambda: {"b": torch.complex(random(4), random(4)).conj().imag},
    "records": lambda: {"b": np.zeros(3, "f4,f4")},
    "lists": lambda: {"b.weight": random(10, 10).tolist()},
    "an array of Python's": lambda: {"b.weight": array.array("f", [0.5] * 100)},
    "an unknown object": lambda: {"b.weight": fractions.Fraction(1, 3)},
    "a file": lambda: {"ema": as_a_file(torch.save, random(2000))},
    "an older file": lambda: {"ema": io.BytesIO(as_a_file(save_legacy, random(2000)))},
    "a NumPy file": lambda: {"ema": as_a_file(lambda x, file: np.save(file, x), weights(2000))},
}


@pytest.mark.parametrize("saver", ["zip", "protocol 5"])
@pytest.mark.parametrize("kind", UNREAD)
def test_weights_that_are_not_read_make_the_scan_incomplete(path, saver, kind):
    SAVERS[saver]({"a.weight": random(3, 3)} | UNREAD[kind](), path)
    assert tensorcheck.scan(path).verdict == "incomplete"


@pytest.mark.parametrize(("last", "verdict"), [(weights(4), "incomplete"), (random(4), "incomplete"), (7, "pass")])
def test_more_pickles_in_the_file(path, last, verdict):
    path.write_bytes(b"".join(map(pickle.dumps, ({"w": weights(4)}, "note", last))))
    assert tensorcheck.scan(path).verdict == verdict


class JaxArray:
    """Pickles itself as `jax.Array` does."""

    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        return JaxArray, (*self.values.__reduce__(), {"weak_type": False})


def test_the_arrays_of_jax(path):
    data = pickle.dumps({"dense": {"kernel": JaxArray(x := weights((4, 5)))}}, 2)
    path.write_bytes(data.replace(f"{__name__}\nJaxArray".encode(), b"jax._src.array\n_reconstruct_array"))
    assert_holds(tensorcheck.scan(path), {"dense.kernel": x})


@pytest.mark.parametrize("saver", ["zip", "zipped again"])
def test_every_command_gives_what_it_does_for_safetensors(path, tmp_path, device, saver):
    w = torch.from_numpy(large_values())
    SAVERS[saver]({"w": w if saver == "zip" else w.T.contiguous().T}, path)
    assert_commands_agree(path, save(tmp_path / "twin", {"w": large_values()}), tmp_path / "out.safetensors", device)


@pytest.mark.parametrize("way", ["cpu", "staged", "npu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_flipped_bit_that_torch_loads_is_found_by_its_crc(path, monkeypatch, way):
    if way == "staged":
        monkeypatch.setattr(Cpu, "gives_crcs", lambda self: False)
    state = {"small": random(5), "large": random(2500, 2000, seed=1), "part": random(9000, seed=2)[:10]}
    torch.save(state, path)
    whole, device = path.read_bytes(), "cpu" if way == "staged" else way
    assert rules_of(path, device=device) == []
    for name, value in ("small", 2), ("large", 0), ("large", 4_999_996), ("part", 8000):
        stored = state[name].untyped_storage()[4 * value : 4 * value + 12]
        flip(path, whole.index(bytes(stored.tolist())))
        torch.load(path)
        findings = tensorcheck.scan(path, device=device).findings
        assert [(finding.rule, finding.tensor) for finding in findings] == [("checksum-mismatch", name)]
        path.write_bytes(whole)


def test_the_other_commands_check_crcs_too(path, tmp_path):
    torch.save({"w": (w := random(30, 20))}, path)
    twin = save(tmp_path / "twin", {"w": as_numpy(w)})
    flip(path, path.read_bytes().index(as_numpy(w)[7].tobytes()))
    for arguments in ("diff", path, twin), ("norm", path), ("show", path, "w"), ("kl", twin, path, "--tensor", "w"):
        done = run(*arguments)
        assert (done.returncode > 0, "CRC-32" in done.stdout + done.stderr) == (True, True), arguments


@pytest.mark.parametrize("saver", ["zip", "legacy"])
def test_a_file_that_was_cut_says_how_much_is_left(path, saver):
    state = {name: random(300, 200, seed=seed) for seed, name in enumerate("abc")}
    SAVERS[saver](state, path)
    whole = path.read_bytes()
    path.write_bytes(whole[:300_000])
    report = tensorcheck.scan(path)
    (finding,) = report.findings
    assert (finding.rule, "300,000 of at least 72" in finding.problem) == ("truncated", True)
    assert "1 of 3 tensors are whole" in finding.problem
    (read,) = (tensor for tensor in report.files[0].tensors if tensor.max is not None)
    assert read.max == state[read.name].max()
    for size in *range(1, 700, 13), *range(len(whole) - 900, len(whole), 7):
        path.write_bytes(whole[:size])
        assert alarms(path) in (["error truncated"], ["error not-safetensors"]), size


def test_an_empty_state_dict_and_a_meta_tensor(path):
    torch.save({"state_dict": collections.OrderedDict()}, path)
    assert alarms(path) == ["error no-tensors"]
    torch.save({"a.weight": torch.empty(3, 3, device="meta"), "b.weight": random(3, 3)}, path)
    assert rules_of(path) == [("error", "empty-tensor")]
    assert tensorcheck.scan(path, ignore="empty-tensor").verdict == "incomplete"
    torch.save(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LazyLinear(3)).state_dict(), path)
    assert rules_of(path).count(("error", "empty-tensor")) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("others", [{}, {"b.weight": random(3, 3)}])
def test_a_sparse_tensor_with_no_values_is_sound(path, layout, others):
    torch.save({"a.weight": torch.zeros(5, 5).to_sparse(layout=layout)} | others, path)
    assert rules_of(path) == []


def test_inf_in_bookkeeping_is_a_note(path):
    best, bound = {"ModelCheckpoint": {"kth_value": torch.tensor(torch.inf)}}, torch.tensor(-torch.inf)
    torch.save({"state_dict": {"fc.weight": random(4, 4), "fc.input_min": bound}, "callbacks": best}, path)
    assert rules_of(path) == [("note", "inf")] * 2


def test_shards_with_their_index(tmp_path):
    files = {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate(("a.weight", "b.weight"), 1)}
    for name, file in files.items():
        torch.save({name: random(4, 4)}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    done = run("scan", "--strict", tmp_path)
    assert (done.returncode, "2 tensors" in done.stdout, "in 2 shards" in done.stdout) == (0, True, True)
    (tmp_path / files["b.weight"]).unlink()
    assert alarms(tmp_path) == ["error missing-shard"]


@pytest.mark.parametrize("saver", ["zip", "legacy", "zipped again"])
def test_at_a_url(path, saver):
    SAVERS[saver](views() | {"large": torch.from_numpy(planted(weights((2500, 2000)), (2400, 1), np.nan))}, path)
    with Web() as web:
        web.files[path.name] = path.read_bytes()
        remote = tensorcheck.scan(f"{web.url}/{path.name}")
        web.shutdown()
    assert essence(remote, web.url)[::2] == essence(tensorcheck.scan(path), path.parent)[::2]
    assert (remote.findings[0].index, web.sent() < 1.2 * path.stat().st_size) == ((2400, 1), True)


def test_the_cache_remembers_a_crc_that_failed(path, tmp_path):
    torch.save({"w": (w := random(30, 20))}, path)
    flip(path, path.read_bytes().index(as_numpy(w)[7].tobytes()))
    for _ in range(2):
        report = run_json("scan", path, "--cache", tmp_path / "cache", status=1)
        assert [finding["rule"] for finding in report["findings"]] == ["checksum-mismatch"]


def test_it_needs_no_torch(path):
    torch.save(torch.nn.Linear(3, 3), path)
    assert run_without("torch", "scan", path).returncode == 0


def test_a_zip_archive_of_something_else_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("README", "hello")
    assert_refused(run("scan", path), "a zip archive of other files")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saver", ["zip", "legacy", "zipped again", "without CRCs"])
def test_what_passes_after_random_damage_is_what_torch_loads(path, saver):
    base = random(4, 3)
    SAVERS[saver]({"a": base, "b": {"c": base.T[1:], "d": random(2).half()}}, path)
    verdicts = collections.Counter()
    for data in damaged(path.read_bytes(), 1000):
        path.write_bytes(data)
        report = tensorcheck.scan(path, ignore=ABOUT_VALUES)
        verdicts[report.verdict] += 1
        if report.passed and not report.findings:
            try:
                state = torch.load(path, weights_only=True)
            except Exception:
                verdicts["missed"] += 1
            else:
                assert_holds(report, flattened(state))
    assert verdicts["fail"] > 400
    # Where no CRC covers the pickle, some damage to it shows only when it is run.
    assert verdicts["missed"] <= (0 if saver.startswith("zip") else 10)


@pytest.mark.parametrize("name", ["epoch=2.ckpt", "part_2.bin"])
@pytest.mark.parametrize("start", [bytes(512), bytes(range(200, 256))])
def test_a_damaged_start_does_not_make_it_another_format(tmp_path, name, start):
    for file in "epoch=1.ckpt", name:
        torch.save({"w": random(99, 99)}, tmp_path / file)
    (tmp_path / name).write_bytes(start + (tmp_path / name).read_bytes()[len(start) :])
    assert alarms(tmp_path) == ["error not-safetensors"]


@pytest.mark.parametrize("weights", [{"state_dict": {}}, {"model": None, "ema": None}])
def test_an_optimizer_does_not_stand_in_for_the_weights(path, weights):
    torch.save(weights | {"optimizer": {"state": {0: {"exp_avg": random(3)}}}}, path)
    assert alarms(path) == ["error no-tensors"]
    torch.save(weights | {"ema": {"w": random(3)}}, path)
    assert alarms(path) == []


@pytest.mark.parametrize("stray", ["dataloader.pt", "notes.pt"])
def test_a_file_without_tensors_does_not_stand_in_for_the_weights(tmp_path, stray):
    (folder := tmp_path / "checkpoint-2").mkdir()
    torch.save({"state": {0: {"exp_avg": random(3)}}}, folder / "optimizer.pt")
    torch.save({"i": 5}, folder / stray)
    assert tensorcheck.scan(tmp_path).verdict == "fail"


@pytest.mark.parametrize("name", ["checkpoint.tar", "checkpoint_100.pkl", "300.state"])
def test_other_names_that_trainers_give(tmp_path, name):
    torch.save({"w": torch.tensor([torch.nan])}, tmp_path / name)
    torch.save({"w": random(3)}, tmp_path / "model.pt")
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps({}))
    report = tensorcheck.scan(tmp_path)
    assert ([f.rule for f in report.findings], [gap.path[-8:] for gap in report.not_checked]) == (["nan"], ["R-50.pkl"])


def test_the_best_model_is_no_bookkeeping(path):
    torch.save({"best_model": {"logit_scale": torch.tensor(torch.inf)}}, path)
    assert alarms(path) == ["error inf"]


def test_a_trainers_file_is_compared_by_its_weights(path, tmp_path):
    state, best = {"fc.weight": random(4, 4)}, {"kth_value": torch.tensor(torch.inf)}
    torch.save({"state_dict": state, "optimizer_states": [{"exp_avg": random(4, 4)}], "callbacks": best}, path)
    twin = save(tmp_path / "twin", flattened(state))
    assert alarms(path, like=twin) == alarms(twin, like=path) == []
    assert run_json("norm", path)["total"] == run_json("norm", twin)["total"]
    assert run_json("diff", path, twin)["rel_l2"] == 0


@pytest.mark.parametrize("protocol", [2, 4])
def test_buffers_that_are_not_persistent_are_no_weights(path, tmp_path, protocol):
    module = torch.nn.Linear(3, 3)
    module.register_buffer("causal", torch.full((9, 9), -torch.inf).triu(1), persistent=False)
    torch.save(module, path, pickle_protocol=protocol)
    assert alarms(path) == []
    assert run_json("diff", path, save(tmp_path / "twin", flattened(module.state_dict())))["rel_l2"] == 0
