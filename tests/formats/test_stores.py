"""HDF5, Flax, Zarr, Orbax and torch.export. The fixtures are what scripts/fixtures/jax_and_keras.py had them write."""

import base64
import json
import os
import pickle
import random
import shutil
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorstore
import torch

import tensorcheck
from tensorcheck import libraries
from tensorcheck.checkpoints.find import find_weights
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.storage.location import Location
from tests.archives import files_in, flip, write_archive
from tests.files import alarms, assert_refused, gaps, planted, run, run_without, save, weights
from tests.oracle import assert_statistics

FIXTURES = Path(__file__).parent / "fixtures/jax_and_keras.zip"
NAMES = "net.keras", "net.weights.h5", "flax_model.msgpack", "files", "run/100", "v2.zarr", "v3.zarr"
X = weights((70, 90))
BAD = planted(X, (69, 40), np.nan)


@pytest.fixture
def real(tmp_path):
    with zipfile.ZipFile(FIXTURES) as archive:
        archive.extractall(tmp_path / "real")
    return tmp_path / "real"


def tensors_of(report):
    return {tensor.name: tensor for file in report.files for tensor in file.tensors}


def assert_reads_the_nan(path, name):
    report = tensorcheck.scan(path)
    assert [(finding.rule, finding.tensor, finding.index) for finding in report.findings] == [("nan", name, (69, 40))]
    assert_statistics(tensors_of(report)[name], BAD)


def write_zarr(path, x, driver="zarr3", **metadata):
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=x.dtype, shape=x.shape).result().write(x).result()
    return path


def grid(*shape):
    return {"name": "regular", "configuration": {"chunk_shape": shape}}


def write_tree(folder, types):
    """Writes the `_METADATA` of an Orbax item, given each leaf's type by its name."""
    tree = {}
    for name, kind in types.items():
        keys = [{"key": key, "key_type": 1 if key.isdigit() else 2} for key in name.split(".")]
        value = {"value_type": kind, "skip_deserialize": kind in ("None", "Dict")}
        tree[str(tuple(name.split(".")))] = {"key_metadata": keys, "value_metadata": value}
    folder.mkdir(exist_ok=True)
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree}))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def largest_in(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_archived", [False, True])
def test_what_the_libraries_wrote(real, name, is_archived):
    report = tensorcheck.scan((FIXTURES if is_archived else real) / name)
    assert (report.verdict, report.findings, report.not_checked) == ("pass", (), ())
    with np.load(real / "expected.npz") as stored:
        expected = {key.removeprefix(f"{name}/"): stored[key] for key in stored if key.startswith(f"{name}/")}
    assert tensors_of(report).keys() == expected.keys()
    for key, tensor in tensors_of(report).items():
        assert_statistics(tensor, expected[key].astype(int) if key == "step" else expected[key])


def test_formats_compare_with_each_other(real):
    for pair in ("net.keras", "net.weights.h5"), ("run/100", "flax_model.msgpack"), ("files", "run/90"):
        assert run("diff", *(real / name for name in pair)).returncode == 0


@pytest.mark.parametrize(("module", "name", "extra"), [("h5py", "net.keras", "hdf5"), ("tensorstore", "run", "jax")])
def test_a_missing_extra_is_named(real, module, name, extra):
    assert_refused(run_without(module, "scan", real / name), f"pip install 'tensorcheck-cli[{extra}]'")


def test_a_missing_extra_only_lists_a_copy(real, tmp_path):
    shutil.copy(real / "net.weights.h5", save(tmp_path / "m/model.safetensors", {"w": X}).parent / "tf_model.h5")
    done = run_without("h5py", "scan", tmp_path / "m")
    assert (done.returncode, "hdf5 extra" in done.stdout, done.stdout.count("PASS")) == (0, True, 1)


def test_no_framework_is_imported(real):
    absent = "sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'flax', 'orbax', 'zarr']))"
    assert run_without("jax", "scan", real, setup=absent).returncode == 0


@pytest.mark.parametrize("name", NAMES)
def test_damage_ends_in_a_verdict(real, name):
    path, chance = real / name, random.Random(name)
    files = sorted(file for file in path.rglob("*") if file.is_file()) or [path]
    for _ in range(40):
        sound = (file := chance.choice(files)).read_bytes()
        place = chance.randrange(min(len(sound), 2000))
        file.write_bytes(sound[:place] + chance.choice([b"", chance.randbytes(1) + sound[place + 1 :]]))
        report = tensorcheck.scan(path)
        assert report.findings or report.not_checked or tensors_of(report)
        file.write_bytes(sound)


# HDF5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">f4"},
        {"chunks": (16, 90)},
        {"chunks": (32, 32)},
        {"chunks": (32, 32), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"compression": "lzf", "shuffle": True, "fletcher32": True},
    ],
)
@pytest.mark.parametrize("file_options", [{}, {"libver": "latest", "userblock_size": 8192}])
def test_the_layouts_of_hdf5(tmp_path, options, file_options):
    if file_options and h5py.version.hdf5_version_tuple < (2,):
        pytest.skip("needs HDF5 2.0")
    with h5py.File(tmp_path / "model.h5", "w", **file_options) as file:
        file.create_dataset("dense/kernel", data=BAD, **options)
        file["note"], file["alias"] = "text", h5py.SoftLink("/dense/kernel")
    assert_reads_the_nan(tmp_path, "dense.kernel")


@pytest.mark.parametrize("size", [10, 100, 5000, -1])
def test_hdf5_that_is_shorter_than_it_says(real, size):
    (path := real / "net.weights.h5").write_bytes(path.read_bytes()[:size])
    assert alarms(path) == ["error truncated"]


@pytest.mark.parametrize("chunks", [None, (10, 90)])
def test_a_dataset_that_was_not_written_is_not_read_as_its_fill(tmp_path, chunks):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        dataset = file.create_dataset("kernel", X.shape, X.dtype, chunks=chunks, fillvalue=0.5)
        if chunks:
            dataset[:60] = X[:60]
    assert alarms(tmp_path) == ["error missing-shard"]


def test_a_chunk_that_its_index_lists_and_does_not_find(tmp_path):
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.create_dataset("kernel", data=X, chunks=(32, 32))
    flip(path, path.read_bytes().index(b"TREE\x01") + 52)  # the last number of the first key, which must be 0
    with h5py.File(path) as file:
        assert not file["kernel"][:32, :32].any()
    assert alarms(path) == ["error missing-shard"]


def test_a_pointer_that_only_a_visit_follows(tmp_path):
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file.create_dataset("kernel", data=X, chunks=(32, 32))
    flip(path, path.read_bytes().index(b"TREE\x01") + 20)  # to the node's right neighbour
    assert alarms(path) == ["error bad-header"]


def test_a_chunk_that_fails_its_filter(tmp_path):
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        offset = file.create_dataset("kernel", data=X, fletcher32=True).id.get_chunk_info(0).byte_offset
    flip(path, offset + 100)
    assert alarms(path) == ["error bad-header"]


@pytest.mark.parametrize(
    ("compression", "stored", "skipped"),
    [
        ("lzf", b"\x1f" + X.tobytes()[:32], 0),
        ("gzip", zlib.compress(X.tobytes()[:32]), 0),
        ("lzf", X.tobytes()[:32], 1),
    ],
    ids=["lzf", "gzip", "skipped"],
)
def test_a_chunk_that_decodes_to_too_few_bytes(tmp_path, compression, stored, skipped):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        dataset = file.create_dataset("kernel", X.shape, X.dtype, chunks=X.shape, compression=compression)
        dataset.id.write_direct_chunk((0, 0), stored, skipped)
    assert alarms(tmp_path) == ["error truncated" if skipped else "error bad-header"]


def test_a_checksum_beneath_the_other_filters_as_netcdf_writes_it(tmp_path):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((32, 32))
    plist.set_fletcher32()
    plist.set_shuffle()
    plist.set_deflate(4)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"kernel", h5py.h5t.IEEE_F64LE, h5py.h5s.create_simple(X.shape), plist)
        h5py.Dataset(dataset)[...] = BAD
    assert_reads_the_nan(tmp_path, "kernel")


@pytest.mark.parametrize("kind", ["link", "external", "virtual"])
def test_values_in_other_files_are_refused(tmp_path, kind):
    other = str(tmp_path / "other")
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["bias"] = X[0]
        if kind == "link":
            file["kernel"] = h5py.ExternalLink(other, "/x")
        elif kind == "external":
            file.create_dataset("kernel", X.shape, X.dtype, external=[(other, 0, X.nbytes)])
        else:
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(other, "x", X.shape)
            file.create_virtual_dataset("kernel", layout)
    (reason,) = gaps(tensorcheck.scan(tmp_path))
    assert "other file" in reason


@pytest.mark.parametrize("name", ["model.safetensors", "flax_model.msgpack"])
def test_values_that_spell_the_signature_of_hdf5_do_not_change_a_format(real, name):
    save(real / "model.safetensors", {"fc.weight": X})
    data, expected = (real / name).read_bytes(), tensors_of(tensorcheck.scan(real / name)).keys()
    (real / "unnamed").write_bytes(data[:512] + b"\x89HDF\r\n\x1a\n" + data[520:])
    assert tensors_of(tensorcheck.scan(real / "unnamed")).keys() == expected


def write_layer(path, layer, is_first=False):
    """Keras begins a save with the group of the model's own variables."""
    with h5py.File(path, "w") as file:
        if is_first:
            file.create_group("vars")
        file[f"layers/{layer}/vars/0"] = X


@pytest.fixture(params=["net", "réseau (2)"])
def keras_shards(request, tmp_path):
    """The index, and then its three shards."""
    (folder := tmp_path / "m").mkdir()
    shards = [folder / f"{request.param}_{number:05}.weights.h5" for number in range(3)]
    for layer, shard in zip("abc", shards, strict=True):
        write_layer(shard, layer, is_first=layer == "a")
    homes = {"/layers/a/vars": shards[0].name, "/layers/b/vars": [shards[1].name], "/layers/c/vars": [shards[2].name]}
    (index := folder / f"{request.param}.weights.json").write_text(json.dumps({"weight_map": homes}))
    return index, *shards


def test_the_shards_of_keras_are_one_checkpoint(keras_shards):
    for target in keras_shards[0], keras_shards[0].parent:
        report = tensorcheck.scan(target)
        assert (report.passed, len(report.checkpoints), len(tensors_of(report))) == (True, 1, 3)
    assert len(tensors_of(tensorcheck.scan(keras_shards[2]))) == 1


@pytest.mark.parametrize("lost", [[1], [2], [3], [1, 2, 3], [0], [0, 2], [0, 1, 2], [0, 1, 3]])
def test_a_lost_file_of_the_shards_of_keras(keras_shards, tmp_path, lost):
    save(tmp_path / "other/model.safetensors", {"fc.weight": X})
    for number in lost:
        keras_shards[number].unlink()
    assert alarms(tmp_path) == ["error missing-index" if 0 in lost else "error missing-shard"]


@pytest.mark.parametrize("text", ["", '{"weight_map": {"/layers', "{}", '{"weight_map": {"a": ["../b.weights.h5"]}}'])
def test_a_damaged_index_of_keras(keras_shards, text):
    keras_shards[0].write_text(text)
    for target in keras_shards[0].parent, *keras_shards[:2]:
        assert alarms(target) == ["error index-mismatch"]


def test_timeline_names_the_index_of_keras(tmp_path):
    for step in 10, 20, 30:
        shards = {f"/layers/{layer}/vars": [f"step_{step}_{n:05}.weights.h5"] for n, layer in enumerate("ab")}
        (tmp_path / f"step_{step}.weights.json").write_text(json.dumps({"weight_map": shards}))
        for layer, (name,) in zip("ab", shards.values(), strict=True):
            write_layer(tmp_path / name, layer)
    (tmp_path / "step_30.weights.json").unlink()
    assert run("timeline", tmp_path, "--last-good").stdout.strip() == str(tmp_path / "step_20.weights.json")


def test_numbered_saves_of_keras_are_no_shards(tmp_path):
    for epoch in 0, 5, 10:
        write_layer(tmp_path / f"net_{epoch:05}.weights.h5", "a", is_first=True)
    (tmp_path / "class.weights.json").write_text("[0.3, 0.7]")
    report = tensorcheck.scan(tmp_path)
    assert (report.passed, len(report.checkpoints)) == (True, 3)


@pytest.mark.parametrize("names", [["vars/0", "vars/1"], ["dense/dense/kernel:0"]])
def test_a_lone_numbered_save_of_keras_is_no_shard(tmp_path, names):
    with h5py.File(tmp_path / "epoch_00001.weights.h5", "w") as file:
        file.update({name: X + number for number, name in enumerate(names)})
    write_layer(tmp_path / "net_00001.weights.h5", "a", is_first=True)
    report = tensorcheck.scan(tmp_path)
    assert (report.passed, report.not_checked) == (True, ())


@pytest.mark.parametrize("layout", ["earliest", "latest"])
@pytest.mark.parametrize(("groups", "expected"), [(["vars"], []), ([], ["error missing-index"])])
def test_a_lone_later_shard_of_keras_lacks_the_group_of_the_model(tmp_path, layout, groups, expected):
    with h5py.File(tmp_path / "m_00001.weights.h5", "w", libver=layout) as file:
        for group in groups:
            file.create_group(group)
        file["layers/b/vars/0"] = X
    assert alarms(tmp_path) == expected


def test_a_lone_shard_that_goes_on_with_the_variables_of_the_model_itself(tmp_path):
    with h5py.File(path := tmp_path / "m_00001.weights.h5", "w") as file:
        file["vars/1"] = X
    assert alarms(tmp_path) == ["error missing-index"]
    named = tensorcheck.scan(path)
    assert (named.passed, [gap.reason for gap in named.not_checked]) == (True, ["the other shards"])


def test_a_lone_first_shard_of_keras_is_no_pass_unless_it_is_named(keras_shards):
    for number in 0, 2, 3:
        keras_shards[number].unlink()
    (gap,) = tensorcheck.scan(keras_shards[0].parent).not_checked
    assert (gap.path, "rest of its shards" in gap.reason, gap.blocking) == (str(keras_shards[1]), True, True)
    assert tensorcheck.scan(keras_shards[1]).passed


def test_shards_of_keras_that_have_changed_places(keras_shards):
    index, _, second, third = keras_shards
    data = second.read_bytes()
    third.replace(second)
    third.write_bytes(data)
    assert alarms(index.parent) == ["error index-mismatch"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda index: index.update(metadata={"total_size": 3.0 * X.nbytes}), []),
        (lambda index: index.update(metadata={"total_size": 4.0 * X.nbytes}), ["error index-mismatch"]),
        (lambda index: index["weight_map"].pop("/layers/a/vars"), ["error index-mismatch"]),
        (lambda index: index["weight_map"].update({"/layers/d/vars": []}), ["error index-mismatch"]),
    ],
    ids=["whole", "interrupted", "unlisted", "lost"],
)
def test_the_index_of_keras_must_agree_with_its_shards(keras_shards, change, expected):
    stated = json.loads(keras_shards[0].read_text())
    change(stated)
    keras_shards[0].write_text(json.dumps(stated))
    assert alarms(keras_shards[0].parent) == expected


def test_a_library_that_dies_leaves_one_file_unchecked(real, monkeypatch):
    monkeypatch.setattr(libraries, "START", "import os; os._exit(139)")
    monkeypatch.setitem(libraries._idle, "h5py", [])
    report = tensorcheck.scan([real / "net.weights.h5", real / "flax_model.msgpack"])
    assert ([own.verdict for own in report.checkpoints], "h5py crashed" in gaps(report)[0]) == (
        ["incomplete", "pass"],
        True,
    )


def test_a_library_that_hangs_is_ended(monkeypatch):
    hang = "import time, tensorcheck.libraries.protocol as p; p.PATIENCE = 0.1; p.note_progress(); time.sleep(600)"
    monkeypatch.setattr(libraries, "START", hang)
    monkeypatch.setitem(libraries._idle, "h5py", [])
    with pytest.raises(ReadError, match="made no progress"):
        libraries.call("h5py", "describe", lambda *_: b"", 0)


# Flax


def test_flax_that_is_cut_short_or_goes_on(real):
    sound = (path := real / "flax_model.msgpack").read_bytes()
    path.write_bytes(sound[:2000])
    assert alarms(path) == ["error truncated"]
    path.write_bytes(sound + sound)
    assert alarms(path) == ["error trailing-bytes"]


def test_arrays_of_flax_within_each_other_are_refused(tmp_path):
    (path := tmp_path / "flax_model.msgpack").write_bytes(b"\x81\xa1a" + b"\xc7\x10\x01\x93" * 5000)
    assert "levels of nesting" in gaps(tensorcheck.scan(path))[0]


def test_flax_is_known_without_a_suffix(real, tmp_path):
    (tmp_path / "m").mkdir()
    (real / "flax_model.msgpack").rename(tmp_path / "m/checkpoint_7")
    assert "params.dense.kernel" in tensors_of(tensorcheck.scan(tmp_path / "m"))


# Zarr

BYTES, ZSTD = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd"}
SHARDS = {"name": "sharding_indexed", "configuration": {"chunk_shape": [8, 16], "codecs": [BYTES, ZSTD]}}
LAYOUTS = {
    "rows": {"chunk_grid": grid(16, 90), "codecs": [BYTES]},
    "tiles": {"chunk_grid": grid(32, 32), "codecs": [BYTES, ZSTD]},
    "turned": {
        "chunk_grid": grid(32, 32),
        "codecs": [{"name": "transpose", "configuration": {"order": [1, 0]}}, BYTES],
    },
    "shards": {"chunk_grid": grid(32, 32), "codecs": [SHARDS]},
    "blosc": {"driver": "zarr", "chunks": [32, 32]},
    "zlib": {"driver": "zarr", "chunks": [32, 32], "compressor": {"id": "zlib"}},
    "bz2": {"driver": "zarr", "chunks": [32, 32], "compressor": {"id": "bz2"}, "order": "F"},
    "checked": {"chunk_grid": grid(32, 32), "codecs": [BYTES, {"name": "gzip"}, {"name": "crc32c"}]},
    "older": {"driver": "zarr", "chunks": [32, 32], "compressor": None, "dimension_separator": "/"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_zarr_and_their_losses(tmp_path, layout):
    path = write_zarr(tmp_path / "kernel", BAD, **LAYOUTS[layout])
    assert_reads_the_nan(tmp_path, "kernel")
    os.truncate(chunk := largest_in(path), chunk.stat().st_size // 2)
    assert alarms(tmp_path) in (["error truncated"], ["error bad-header"])
    chunk.unlink()
    assert alarms(tmp_path) == ["error missing-shard"]


@pytest.mark.parametrize(("layout", "change"), [*((layout, -1) for layout in LAYOUTS), ("zlib", 4), ("checked", 4)])
def test_a_chunk_must_end_where_its_codecs_do(tmp_path, layout, change):
    chunk = largest_in(write_zarr(tmp_path / "kernel", X, **LAYOUTS[layout]))
    os.truncate(chunk, chunk.stat().st_size + change)
    assert alarms(tmp_path) in (["error truncated"], ["error bad-header"])


@pytest.mark.parametrize(
    "name", ["v2.zarr/.zgroup", "v3.zarr/zarr.json", "v2.zarr/dense/.zgroup", "v3.zarr/dense/zarr.json"]
)
def test_a_group_whose_description_is_lost(real, name):
    (real / name).unlink()
    store = real / name.split("/")[0]
    assert alarms(store) == ["error missing-shard"]
    assert alarms(shutil.make_archive(str(real / "all"), "tar", real, store.name)) == ["error missing-shard"]


def test_arrays_without_a_group_as_tensorstore_writes_them(tmp_path):
    for name in "plain", "named.zarr":
        write_zarr(tmp_path / name / "kernel", X)
    assert (alarms(tmp_path / "plain"), alarms(tmp_path / "named.zarr")) == ([], ["warning missing-shard"])
    (tmp_path / "plain/.zattrs").write_text("{}")
    assert alarms(tmp_path / "plain") == ["error missing-shard"]


def test_a_chunk_that_a_shard_lacks(tmp_path):
    write_zarr(tmp_path / "kernel", planted(X, (slice(8), slice(16)), 0), **LAYOUTS["shards"])
    assert alarms(tmp_path) == ["error missing-shard"]


@pytest.mark.parametrize("shape", [(3000, 2000), (3000, 500), (700, 2000)])
def test_chunks_that_are_larger_than_a_tile(tmp_path, shape):
    x = planted(np.tile(weights((30, 2000)), (100, 1)), (2999, 1500), np.inf)
    path = write_zarr(tmp_path / "kernel", x, chunk_grid=grid(*shape), codecs=[BYTES, ZSTD])
    report = tensorcheck.scan(path, threads=2)
    (tensor,) = report.files[0].tensors
    assert (tensor.posinf, report.findings[0].index) == (1, (2999, 1500))
    assert tensor.l2 == pytest.approx(np.linalg.norm(x[np.isfinite(x)].astype(float)), 1e-6)
    assert run("diff", path, save(tmp_path / "plain.safetensors", {"kernel": x})).returncode == 0


@pytest.mark.parametrize("name", ["v2.zarr/dense/kernel/.zarray", "v3.zarr/dense/kernel/zarr.json"])
def test_an_array_whose_description_is_lost(real, name):
    (real / name).unlink()
    assert "error missing-shard" in alarms(real / name.split("/")[0])


def test_a_chunk_that_is_a_link_out_of_the_folder_is_refused(tmp_path):
    chunk = largest_in(write_zarr(tmp_path / "kernel", X, **LAYOUTS["rows"]))
    os.symlink(chunk.rename(tmp_path / "elsewhere"), chunk)
    assert_refused(run("scan", tmp_path / "kernel"), "leads out")


def put_weights(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path.with_name("new.safetensors"), {"fc.weight": BAD}).rename(path)


@pytest.mark.parametrize("store", ["v2.zarr", "v3.zarr", "files", "run/100/default"])
@pytest.mark.parametrize("way", ["0.0", "7", "c", "dense/kernel/9.9", "dense/kernel/00.0", "dense/kernel/c/9/9"])
def test_weights_that_are_named_as_a_chunk_which_no_array_has(real, store, way):
    put_weights(real / store / way)
    assert alarms(real / store) == ["error nan"]


def test_weights_beside_an_array_of_text(real):
    edit(real / "v2.zarr/dense/kernel/.zarray", "<f4", "<U1")
    put_weights(real / "v2.zarr/dense/kernel/9.9")
    report = tensorcheck.scan(real / "v2.zarr")
    assert ([finding.rule for finding in report.findings], len(report.not_checked)) == (["nan"], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_search_opens_no_chunk_of_an_array(tmp_path, monkeypatch, layout):
    write_zarr(tmp_path / "kernel", X, **LAYOUTS[layout])
    opened, really_open = set(), Location.open
    monkeypatch.setattr(Location, "open", lambda file: opened.add(file.name) or really_open(file))
    groups, unread = find_weights([str(tmp_path)])
    assert (len(groups), unread, opened - {"zarr.json", ".zarray"}) == (1, [], set())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_chunks_that_a_resize_leaves_are_listed(tmp_path, layout):
    path = write_zarr(tmp_path / "kernel", X, **LAYOUTS[layout])
    store = {"driver": "file", "path": str(path)}
    array = tensorstore.open({"driver": LAYOUTS[layout].get("driver", "zarr3"), "kvstore": store}).result()
    array.resize(exclusive_max=[64, 90], resize_metadata_only=True).result()
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, report.findings, len(report.not_checked)) == ("pass", (), 1 if layout == "rows" else 3)


@pytest.mark.parametrize("start", [b"\x08\x07\x12", b"\x80\x02}", b"\x09\0\0\0\0\0\0\0{\0"])
def test_a_stale_chunk_whose_values_spell_a_short_signature(real, start):
    (real / "v2.zarr/dense/kernel/9.9").write_bytes(start + X.tobytes())
    report = tensorcheck.scan(real / "v2.zarr")
    assert (report.verdict, len(report.not_checked)) == ("pass", 1)


def test_an_array_of_too_many_chunks_is_refused(tmp_path):
    path = write_zarr(tmp_path / "kernel", X, **LAYOUTS["rows"]) / "zarr.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shape": [10**12, 90]}))
    assert_refused(run("scan", tmp_path), f"{limits.MAX_CHUNKS:,} chunks")


# Orbax


def test_the_data_of_an_orbax_save_is_short_or_missing(real):
    file = largest_in(real / "run/100")
    os.truncate(file, file.stat().st_size // 2)
    assert alarms(real / "run/100") == ["error truncated"]
    file.unlink()
    assert alarms(real / "run/100") == ["error missing-shard"]


@pytest.mark.parametrize(
    "way", ["run/100/default", "run/100/default/manifest.ocdbt", "run/100/default/_METADATA", "files/params.dense.bias"]
)
def test_a_part_of_an_orbax_save_is_lost(real, way):
    (shutil.rmtree if (real / way).is_dir() else os.unlink)(real / way)
    assert alarms(real / way.split("/")[0]) == ["error missing-shard"]


def test_a_save_below_a_group_of_zarr_is_not_taken_for_its_chunks(real):
    (real / "run").rename(real / "v2.zarr/run")
    assert len(tensorcheck.scan(real / "v2.zarr").checkpoints) == 3


@pytest.mark.parametrize("way", ["_sharding", "array_metadatas/process_0", "_METADATA", "_CHECKPOINT_METADATA"])
def test_a_document_of_an_orbax_save_is_cut(real, way):
    os.truncate(real / "files" / way, 20)
    assert alarms(real / "files") == ["error bad-header"]


KERNEL, BIAS = (base64.urlsafe_b64encode(f"params.dense.{own}".encode()).decode() for own in ("kernel", "bias"))


@pytest.mark.parametrize(
    ("way", "old", "new"),
    [
        ("_METADATA", '"key_type": 2', '"key_type": 3'),
        ("_METADATA", '"key_type": 2', '"key_type": 1'),
        ("_METADATA", '"skip_deserialize"', '"skip_deserializd"'),
        ("_METADATA", '"use_zarr3"', '"use_zarr2"'),
        ("_METADATA", "'bias'", "'kernel'"),
        ("_METADATA", "'bias'", "'biar'"),
        ("_METADATA", '"jax.Array"', '"scalar"'),
        ("_sharding", KERNEL, KERNEL.swapcase()),
        ("_sharding", "NamedSharding", "NamedShardinf"),
        ("_sharding", "device_str", "device_sts"),
        ("_sharding", "AxisType.Auto", "AxisType.Autn"),
        ("_sharding", "[2]", "[3]"),
        ("_sharding", r"[null, \"x\"]", r"[null, \"y\"]"),
        ("_sharding", r"[null, \"x\"]", r"[null, null, \"x\"]"),
        ("_sharding", r"\"id\": 1", r"\"id\": 0"),
        ("array_metadatas/process_0", "chunk_shape", "chunk_shapd"),
        ("_CHECKPOINT_METADATA", '"metrics": {}', '"metrics": 7'),
        ("params.dense.kernel/zarr.json", '"endian"', '"endiao"'),
        ("params.dense.kernel/zarr.json", '"level"', '"levem"'),
        ("params.dense.kernel/zarr.json", '"fill_value":0.0', '"fill_value":"NaO"'),
    ],
)
def test_valid_json_that_orbax_would_not_restore(real, way, old, new):
    edit(real / "files" / way, old, new)
    assert alarms(real / "files") == ["error bad-header"]


@pytest.mark.parametrize(("old", "new"), [("cpu:0", "TPU_7"), (r"\"id\": 1", r"\"id\": 255")])
def test_the_devices_of_another_host_are_no_fault(real, old, new):
    edit(real / "files/_sharding", old, new)
    assert alarms(real / "files") == []


@pytest.mark.parametrize("keys", [(KERNEL, BIAS), ("params.dense.kernel", "params.dense.bias")])
def test_the_empty_shardings_of_older_saves(real, keys):
    (real / "files/_sharding").write_text(json.dumps(dict.fromkeys(keys, "")))
    assert alarms(real / "files") == []


@pytest.mark.parametrize(
    ("way", "old", "new", "word"),
    [
        ("_METADATA", "np.ndarray", "np.ndarrax", "np.ndarrax"),
        ("array_metadatas/process_0", "null", '{"random_key_impl": "threefry3x32"}', "threefry3x32"),
    ],
)
def test_an_array_that_only_an_unknown_plugin_could_restore(real, way, old, new, word):
    edit(real / "files" / way, old, new)
    (reason,) = gaps(tensorcheck.scan(real / "files"))
    assert word in reason


def test_the_leaves_that_are_no_arrays(tmp_path):
    write_zarr(tmp_path / "kernel", X, "zarr")
    write_tree(tmp_path, {"kernel": "np.ndarray", "note": "string", "point": "my.Point"})
    assert alarms(tmp_path) == ["error missing-shard"]
    (tmp_path / "_strings.json").write_text('{"note": "text"}')
    assert alarms(tmp_path) == []
    assert ["my.Point" in own.reason for own in tensorcheck.scan(tmp_path).not_checked] == [True]


def test_an_item_that_was_saved_into_the_folder_of_another(real):
    shutil.copytree(real / "files", real / "inner")
    (real / "inner").rename(real / "files/ema")
    assert alarms(real / "files") == []


def test_an_item_without_arrays(real):
    write_tree(item := real / "run/100/opt_state", {"0": "None", "1": "None"})  # the state of plain SGD
    edit(item / "_METADATA", "{", '{"use_ocdbt": true, ')
    assert alarms(real / "run/100") == []
    write_tree(item, {"params": "Dict"})
    assert alarms(real / "run/100") == ["error no-tensors"]


def test_an_item_that_has_lost_its_tree_and_its_step(real):
    (real / "run/100/default/_METADATA").unlink()
    assert alarms(real / "run/100/default") == ["error missing-shard"]


@pytest.mark.parametrize("names", [("0.mu.dense.kernel", "0.nu.dense.kernel"), ("first.kernel", "second.kernel")])
def test_only_an_optimizer_that_has_taken_no_step_may_inflate_so_far(tmp_path, monkeypatch, names):
    for name in names:
        write_zarr(tmp_path / name, np.zeros((1000, 1000), np.float32), "zarr", compressor={"id": "zstd"})
    write_tree(tmp_path, dict.fromkeys(names, "np.ndarray"))
    monkeypatch.setattr(limits, "MAX_VIEWED_BYTES", 1000)
    if names[0].startswith("0.mu"):
        assert alarms(tmp_path) == []
    else:
        assert "bytes of values" in gaps(tensorcheck.scan(tmp_path))[0]


PROTO = 'name: "a{"\nlayer {\n  units: 1234\n}\nstep: 100\n'
OTHER_ITEMS = {
    "data": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
    "rng": "orbax.checkpoint._src.handlers.random_key_checkpoint_handler.JaxRandomKeyCheckpointHandler",
    "reader": "my_project.ReaderHandler",
    "proto": "orbax.checkpoint._src.handlers.proto_checkpoint_handler.ProtoCheckpointHandler",
}


@pytest.fixture
def step(real):
    """A step that has other items beside its tree."""
    step = real / "run/100"
    shutil.copytree(real / "files", step / "rng/jax_random_key")
    texts = {
        "data/metadata": "[1, 2]",
        "rng/jax_random_key_metadata/metadata": '{"typed": true}',
        "reader/state": "at 7",
        "proto/proto.pbtxt": PROTO,
    }
    for way, text in texts.items():
        (step / way).parent.mkdir()
        (step / way).write_text(text)
        (step / way).with_name("commit_success.txt").write_text("Checkpoint commit was successful")
    edit(step / "_CHECKPOINT_METADATA", '{"default"', json.dumps(OTHER_ITEMS)[:-1] + ', "default"')
    assert alarms(step) == []
    return step


@pytest.mark.parametrize(
    "way", [*OTHER_ITEMS, "data/metadata", "rng/jax_random_key", "rng/jax_random_key_metadata/metadata"]
)
def test_an_item_that_is_no_tree_is_lost(step, way):
    (shutil.rmtree if (step / way).is_dir() else os.unlink)(step / way)
    assert alarms(step) == ["error missing-shard"]
    assert run("timeline", step.parent, "--last-good").stdout.strip() == str(step.parent / "90")


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("way", ["data/metadata", "rng/jax_random_key_metadata/metadata"])
def test_an_item_of_json_is_cut(step, way, size):
    os.truncate(step / way, size)
    assert alarms(step) == ["error bad-header"]


def test_an_item_of_json_under_a_name_of_the_users(step):
    (step / "data/metadata").rename(step / "data/position")
    assert alarms(step) == []
    os.truncate(step / "data/position", 3)
    assert alarms(step) == ["error bad-header"]


def test_a_custom_handler_may_have_written_nothing(step):
    (step / "reader/state").unlink()
    assert alarms(step) == ["warning missing-shard"]


def test_items_that_only_the_users_code_can_restore_are_listed(step):
    report = tensorcheck.scan(step)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == (
        "pass",
        [str(step / "reader"), str(step / "proto")],
    )


def test_a_proto_that_is_cut(step):
    after_a_field = PROTO.index("layer"), PROTO.index("step")
    for size in range(len(PROTO)):
        (step / "proto/proto.pbtxt").write_text(PROTO[:size])
        assert alarms(step) == ([] if size in after_a_field else ["error truncated" if size else "warning truncated"])
    (step / "proto/proto.pbtxt").write_text("\0" * 9 + PROTO[9:])
    assert alarms(step) == ["error bad-header"]


@pytest.mark.parametrize(
    ("name", "data", "verdict"),
    [
        ("state", X.tobytes(), "incomplete"),
        ("more/state.bin", X.tobytes(), "incomplete"),
        ("state", pickle.dumps({"w": BAD}), "fail"),
        ("state.pkl", pickle.dumps({"position": 7})[:-3], "fail"),
        ("state.pkl", pickle.dumps({"position": 7}), "pass"),
    ],
    ids=["raw", "below", "nan", "cut", "sound"],
)
def test_the_files_of_a_custom_handler_are_read_or_block(step, name, data, verdict):
    (step / "reader/more").mkdir()
    (step / "reader" / name).write_bytes(data)
    assert tensorcheck.scan(step).verdict == verdict


@pytest.mark.parametrize("way", ["data/metadata", "proto/proto.pbtxt", "_CHECKPOINT_METADATA"])
def test_a_document_of_a_step_that_is_past_the_limit_is_not_checked(step, monkeypatch, way):
    (step / way).write_text((step / way).read_text() + " " * 10_000)
    monkeypatch.setattr(limits, "MAX_INDEX_BYTES", 10_000)
    report = tensorcheck.scan(step)
    assert (report.verdict, report.findings) == ("incomplete", ())


@pytest.mark.parametrize(("action", "way"), [("open", "data/metadata"), ("listing", "data"), ("listing", "reader")])
def test_an_item_that_cannot_be_read_is_not_taken_for_lost(step, monkeypatch, action, way):
    really = getattr(Location, action)

    def refusing(location):
        if location.path == str(step / way):
            raise ReadError("permission denied")
        return really(location)

    monkeypatch.setattr(Location, action, refusing)
    report = tensorcheck.scan(step)
    assert (report.verdict, report.findings) == ("incomplete", ())


@pytest.mark.parametrize("way", ["d/" + "a" * 32, "ocdbt.process_0/d/" + "a" * 32, "ocdbt.process_7/manifest.ocdbt"])
def test_a_file_that_is_named_as_a_part_of_ocdbt_and_is_none(real, way):
    put_weights(path := real / "run/100/default" / way)
    (reason,) = gaps(tensorcheck.scan(real / "run/100"))
    assert "a safetensors file" in reason
    path.write_bytes(X.tobytes())
    report = tensorcheck.scan(real / "run/100")
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(path)])


def test_another_database_in_the_folder_of_an_item_is_read(real):
    folder = {"driver": "file", "path": f"{real.as_posix()}/run/100/default/ema/"}
    store = {"driver": "ocdbt", "base": folder, "path": "kernel/"}
    spec = {"driver": "zarr3", "kvstore": store}
    tensorstore.open(spec, create=True, dtype=BAD.dtype, shape=BAD.shape).result().write(BAD).result()
    assert alarms(real / "run/100") == ["error nan"]


def test_a_save_that_was_not_committed(real):
    record = real / "run/90/_CHECKPOINT_METADATA"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    assert alarms(record) == alarms(record.parent) == ["error truncated"]
    assert alarms((real / "run/100").rename(real / "run/100.orbax-checkpoint-tmp")) == ["error truncated"]


def test_timeline_follows_an_orbax_run(real):
    for name in "110", "120.orbax-checkpoint-tmp-3":
        shutil.copytree(real / "run/100", real / "run" / name)
    done = run("timeline", real / "run")
    assert (done.returncode, f"last good: {real / 'run/110'}\n" in done.stdout) == (1, True)


def test_an_orbax_save_in_a_found_archive_and_under_a_seal(real, tmp_path):
    write_archive(tmp_path / "store/last.tar.gz", dict(sorted(files_in(real / "run/100").items(), reverse=True)))
    assert len(tensors_of(tensorcheck.scan(tmp_path / "store"))) == 3
    assert run("seal", real / "run/100").returncode == 0
    assert alarms(real / "run/100", verify=True) == []
    flip(largest_in(real / "run/100/default"), 500)
    assert "error checksum-mismatch" in alarms(real / "run/100")


# torch.export


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_an_exported_program(tmp_path):
    model = torch.nn.Linear(90, 70)
    model.weight, model.table = torch.nn.Parameter(torch.from_numpy(BAD.T.copy()).T), torch.ones(70)
    model.register_forward_hook(lambda module, _, out: out * module.table)
    torch.export.save(torch.export.export(model, (torch.ones(90),)), path := tmp_path / "model.pt2")
    assert_reads_the_nan(tmp_path, "weight")
    assert tensors_of(tensorcheck.scan(path)).keys() == {"weight", "bias", "table"}
    sound = path.read_bytes()
    flip(path, sound.rindex(b"PK\x06\x06") + 20)  # the number of a disk, which `zipfile` ignores
    assert "error bad-header" in alarms(path)
    path.write_bytes(sound)
    flip(path, 5000)
    assert "error checksum-mismatch" in alarms(path)


def test_an_orbax_save_that_has_lost_its_sharding(real):
    (real / "run/100/default/_sharding").unlink()
    assert "warning missing-shard" in set(alarms(real / "run/100")) - set(alarms(real / "run/90"))


def test_a_keras_archive_must_have_the_config_of_its_weights(real, tmp_path):
    with zipfile.ZipFile(real / "net.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members.pop("config.json"))
    config["config"]["layers"].append(layer := {"class_name": "Dense", "config": {"name": "one_more"}})
    cases = [({"config.json": json.dumps(config)}, {"error config-mismatch"}), ({}, {"error bad-config"})]
    config["config"]["layers"].insert(0, {"class_name": "Sequential", "config": {"layers": [layer]}})  # which shares it
    for more, expected in (*cases, ({"config.json": json.dumps(config)}, set())):
        with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
            for name, data in (members | more).items():
                archive.writestr(name, data)
        assert set(alarms(tmp_path / "other.keras")) - set(alarms(real / "net.keras")) == expected


def test_an_unzipped_keras_save_must_have_its_config_too(real, tmp_path):
    shutil.unpack_archive(real / "net.keras", folder := tmp_path / "unzipped", "zip")
    before = set(alarms(folder))
    (folder / "config.json").unlink()
    assert set(alarms(folder)) - before == {"error bad-config"}


def test_a_negative_variance_and_a_lost_layer_as_keras_names_them(tmp_path):
    with h5py.File(path := tmp_path / "net.h5", "w") as file:
        file["layers/batch_normalization_1/vars/2"] = file["layers/batch_normalization_1/vars/3"] = X[0]
        file["layers"].attrs["layer_names"] = ["batch_normalization_1", "dense"]
    assert {(finding.rule, finding.tensor) for finding in tensorcheck.scan(path).findings} == {
        ("bad-header", "layers.dense"),
        ("negative-variance", "layers.batch_normalization_1.vars.3"),
    }


@pytest.mark.parametrize("version", [2, 3])
def test_an_array_that_only_the_consolidated_metadata_has(real, version):
    store = real / f"v{version}.zarr"
    before = alarms(store)
    if version == 2:
        (store / ".zmetadata").write_text(json.dumps({"metadata": {"lost/.zarray": {}}}))
    else:
        group = json.loads((store / "zarr.json").read_text())
        group["consolidated_metadata"] = {"metadata": {"lost": {"node_type": "array"}}}
        (store / "zarr.json").write_text(json.dumps(group))
    assert sorted(alarms(store)) == sorted([*before, "error missing-shard"])


def test_keras_logs_its_epochs_from_0_and_names_its_saves_from_1(real, tmp_path):
    (run_folder := tmp_path / "run").mkdir()
    for epoch in (1, 2, 3):
        shutil.copy(real / "net.keras", run_folder / f"epoch{epoch:02}.keras")
    (run_folder / "log.csv").write_text("epoch,loss\n0,0.9\n1,0.8\n2,0.7\n")
    assert [step.loss for step in tensorcheck.timeline(run_folder).steps] == [0.9, 0.8, 0.7]
