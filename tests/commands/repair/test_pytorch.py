"""PyTorch archives stay whole: `torch.load` gives the values, and `zipfile` checks the CRCs."""

import os
import zipfile
from random import Random

import pytest
import torch

from tests.files import assert_refused, run
from tests.repairs import actions, alarms, append, differing, flip, overwrite, reasons, repair


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def state(shift=0.0):
    shapes = {"a.weight": (96, 512), "a.bias": (96,), "none": (0,), "b.weight": (96, 512), "b.bias": (96,)}
    return {name: noise(*shape, seed=seed) + shift for seed, (name, shape) in enumerate(shapes.items())}


def saved(folder, contents):
    """Each lies in a folder of its own, since an archive holds its file's name."""
    folder.mkdir()
    torch.save(contents, folder / "model.pt")
    return folder / "model.pt"


def loaded(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    mapped, read = torch.load(path, mmap=True), torch.load(path)
    torch.testing.assert_close(mapped, read, rtol=0, atol=0, equal_nan=True)
    return read


def assert_holds(path, expected):
    torch.testing.assert_close(loaded(path), expected, rtol=0, atol=0, equal_nan=True)


def start_of(path, x):
    return path.read_bytes().index(x.numpy().tobytes())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "columns": lambda x: x[:, 16:48],
    "every other row": lambda x: x[1::2],
    "permuted": lambda x: x.reshape(4, 16, 64).permute(1, 2, 0),
    "expanded": lambda x: x[33].expand(200, 64),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("way", ["zero", "alike", "contiguous"])
def test_a_view_is_mended_where_its_strides_put_it(tmp_path, out, view, way):
    storage, older = noise(64, 64), noise(64, 64, seed=1)
    storage[33, 20] = storage[2, 3] = torch.nan  # the second lies outside some of the views
    given = saved(tmp_path / "in", {"w": view(storage)})
    source = saved(tmp_path / "source", {"w": view(older) if way == "alike" else view(older).contiguous()})
    report = repair(given, out, *(("--fill", "zero", "--force") if way == "zero" else ("--from", source)))
    is_bad = view(storage).isnan()
    assert_holds(out, {"w": torch.where(is_bad, 0 if way == "zero" else view(older), view(storage))})
    assert report["changes"][0]["indices"] == is_bad.nonzero().tolist()[:100]
    assert alarms(report) == []
    is_outside = view(torch.arange(4096).reshape(64, 64)).ne(2 * 64 + 3).all()
    assert torch.tensor([]).set_(loaded(out)["w"].untyped_storage()).isnan().sum() == is_outside
    assert len(differing(given, out)) <= 2 * 4 + 2 * 4  # the values, and the two statements of the CRC


def test_tied_weights_stay_tied_and_are_mended_once(tmp_path, out):
    table = noise(64, 64).bfloat16()
    table[5, 6] = torch.inf
    given = saved(tmp_path / "in", {"embed.weight": table, "head.weight": table, "head.T": table.T})
    assert actions(repair(given, out, "--fill", "zero")) == ["zeroed", "renewed"]
    mended = loaded(out)
    assert len({x.data_ptr() for x in mended.values()}) == 1
    assert torch.equal(mended["head.weight"], table.nan_to_num(posinf=0))


def test_an_archive_without_crcs_gets_none(tmp_path, out, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    x = noise(64, 64)
    x[1, 2] = torch.nan
    given = saved(tmp_path / "in", {"w": x})
    assert actions(repair(given, out, "--fill", "zero")) == ["zeroed"]
    assert torch.equal(torch.load(out)["w"], x.nan_to_num(0))


def test_a_storage_that_fails_its_crc_comes_only_from_one_that_has_that_crc(tmp_path, out):
    given, twin, older = saved(tmp_path / "in", state()), saved(tmp_path / "twin", state()), state(1)
    flip(given, start_of(given, state()["b.weight"]) + 400)
    report = repair(given, out, "--from", saved(tmp_path / "older", older), status=1)
    assert (alarms(report), out.read_bytes()) == (["error checksum-mismatch"], given.read_bytes())
    assert actions(repair(given, out, "--from", twin, "--force")) == ["restored"]
    assert out.read_bytes() == twin.read_bytes()


def test_a_new_crc_over_a_failed_one_is_a_warning_and_other_storages_go_on_failing(tmp_path, out):
    given = saved(tmp_path / "in", state())
    overwrite(given, start_of(given, state()["a.weight"]), b"\xff" * 4)
    assert alarms(repair(given, out, "--fill", "zero")) == ["warning checksum-mismatch"]
    assert loaded(out)["a.weight"][0, 0] == 0
    repair(given, out, "--fill", "zero", "--force", "--strict", status=1)
    flip(given, start_of(given, state()["b.weight"]))
    report = repair(given, out, "--fill", "zero", "--force", status=1)
    assert [f["tensor"] for f in report["findings"] if f["severity"] == "error"] == ["b.weight"]


def test_nothing_is_taken_from_a_storage_that_fails_its_own_crc(tmp_path, out):
    bad = state()
    bad["a.weight"][0, 0] = torch.nan
    source = saved(tmp_path / "source", state())
    flip(source, start_of(source, state()["a.weight"]))
    assert "fails its own CRC" in reasons(repair(saved(tmp_path / "in", bad), out, "--from", source, status=1))


def test_an_archive_that_is_cut_anywhere_after_its_pickle_is_made_whole(tmp_path, out):
    given, source = saved(tmp_path / "in", state()), saved(tmp_path / "source", state(1))
    whole, starts = given.read_bytes(), {name: start_of(given, x) for name, x in state().items() if len(x)}
    edges = [start + step for start in starts.values() for step in (-70, -20, 0, 1)]
    edges += [starts["a.bias"] + 4 * 96 + step for step in (0, 3, 8, 15, 16, 17)]
    for size in (*edges, *Random(0).sample(range(starts["a.weight"], len(whole)), 4), len(whole) - 30):
        given.write_bytes(whole[:size])
        assert alarms(repair(given, out, "--from", source, "--force")) == []
        expected = state()
        for name, start in starts.items():
            kept = max(size - start, 0) // 4
            expected[name].view(-1)[kept:] = state(1)[name].view(-1)[kept:]
        assert_holds(out, expected)
        assert all(start_of(out, expected[name]) == start for name, start in starts.items())


@pytest.mark.parametrize("byte", [b"\0", b"\xff"], ids=bytes.hex)
@pytest.mark.parametrize("span", [(10_000, 90_000), (120_000, 300_000), (250_000, None)], ids=str)
def test_a_hole_is_mended_though_it_swallows_headers_or_the_directory(tmp_path, out, span, byte):
    given, twin = saved(tmp_path / "in", state()), saved(tmp_path / "twin", state())
    starts, size = {name: start_of(given, x) for name, x in state().items() if len(x)}, given.stat().st_size
    start, stop = span[0], span[1] or size
    overwrite(given, start, byte * (stop - start))
    assert alarms(repair(given, out, "--from", twin)) == []
    assert_holds(out, state())
    assert span[1] is None or out.read_bytes() == twin.read_bytes()
    repair(given, out, "--from", saved(tmp_path / "older", state(1)), "--force")
    expected = state()
    for name, first in starts.items():
        lost = slice(max(start - first, 0) // 4, max(stop - first, 0) // 4)
        expected[name].view(-1)[lost] = state(1)[name].view(-1)[lost]
    assert_holds(out, expected)


def test_an_archive_stays_unloadable_if_lost_values_cannot_be_had(tmp_path, out):
    given = saved(tmp_path / "in", state())
    source = saved(tmp_path / "source", {name: x for name, x in state().items() if name != "b.bias"})
    os.truncate(given, 100_000)
    for options in ((), ("--from", source)):
        report = repair(given, out, "--force", *options, status=1)
        assert (alarms(report), out.read_bytes()) == (["error truncated"], given.read_bytes())


def test_a_directory_that_is_buried_or_lost_needs_no_options(tmp_path, out):
    whole = (given := saved(tmp_path / "in", state())).read_bytes()
    append(given, b"junk" * 30_000)
    assert (actions(repair(given, out)), out.read_bytes()) == (["dropped"], whole)
    os.truncate(given, len(whole) - 200)
    assert actions(repair(given, out, "--force")) == ["rebuilt"]
    assert_holds(out, state())


def test_a_compressed_archive_is_refused_by_name(tmp_path, out):
    plain, packed = saved(tmp_path / "in", {"w": torch.full((4,), torch.nan)}), tmp_path / "packed.pt"
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_refused(run("repair", packed, out, "--fill", "zero"), "compressed")


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_an_archive_that_stays_cut_fails_whatever_else_is_asked_of_it(tmp_path, out, prefix):
    tensors = {prefix + name: x for name, x in state().items()}
    tensors[f"{prefix}a.weight"][3, 4] = torch.nan
    given = saved(tmp_path / "in", tensors)
    os.truncate(given, start_of(given, tensors[f"{prefix}b.weight"]) + 1000)
    for options in (), ("--fill", "zero", "--force"):
        report = repair(given, out, *options, status=1)
        assert "error truncated" in alarms(report)
        assert ("error nan" in alarms(report)) == (not options)
        assert ("prefix stays, since its directory is damaged" in reasons(report)) == bool(prefix)
