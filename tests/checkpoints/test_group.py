import json
import os

import pytest

from tensorcheck.checkpoints.combine import load_all
from tensorcheck.checkpoints.select import Selection
from tests.files import save, save_shards, weights

INDEX = "model.safetensors.index.json"


def split(count):
    return [{f"w{i}": weights(2) for i in range(first, 12, count)} for first in range(count)]


def survey(*paths):
    """The number of files in each checkpoint, and the rules that fired."""
    inputs = load_all(list(map(str, paths)), Selection())
    assert not any(item.blocking for item in inputs.not_checked)
    return sorted(len(c.group.files) for _, c in inputs.parts), sorted({finding.rule for finding in inputs.findings})


def problems(path):
    return [finding.problem for finding in load_all([str(path)], Selection()).findings]


def test_variants_and_components_are_checkpoints_of_their_own(tmp_path):
    save_shards(tmp_path, split(3))
    save_shards(tmp_path, split(2), "model.fp16", "model.safetensors.index.fp16.json")
    save(tmp_path / "consolidated.safetensors", split(1)[0])
    save_shards(tmp_path / "unet", split(4), index=None)
    assert survey(tmp_path) == ([1, 2, 3, 4], ["missing-index"])
    assert survey(tmp_path / INDEX) == ([3], [])


def test_a_file_counts_once_however_it_is_named(tmp_path, monkeypatch):
    paths = save_shards(tmp_path, split(3))
    monkeypatch.chdir(tmp_path)
    assert survey(".", INDEX, f"./{paths[0].name}", paths[1], f"{tmp_path}/") == ([3], [])
    assert survey(INDEX, paths[0]) == ([3], [])


@pytest.mark.parametrize("index", [INDEX, None])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_missing_shard_is_named(tmp_path, index, lost):
    paths = save_shards(tmp_path, split(3), index=index)
    paths.pop(lost).unlink()
    assert survey(tmp_path) == survey(*paths) == ([2], ["missing-shard"])
    assert problems(tmp_path) == [f"1 of 3 shards is missing: model-0000{lost + 1}-of-00003.safetensors"]


def test_the_numbering_shows_a_shard_that_the_index_lacks_too(tmp_path):
    save_shards(tmp_path, [*split(2), {}])
    assert survey(tmp_path) == ([2], ["missing-shard"])


@pytest.mark.parametrize(
    ("names", "rules"),
    [
        (["m-00000-of-00002", "m-00001-of-00002", "m-00002-of-00002"], []),
        (["m-00000-of-00002", "m-00001-of-00002"], []),
        (["m-00000-of-00002", "m-00002-of-00002"], ["missing-shard"]),
        (["m-00001-of-000002", "m-00002-of-000002"], []),
        (["m-00001-of-00002.fp16", "m-00002-of-00002.fp16"], []),
        ([f"m-{i}-of-11" for i in range(1, 12)], []),
        ([f"m-{i:02}-of-11" for i in range(1, 12)], []),
        (["m-00001-of-999999999"], ["missing-shard"]),
    ],
)
def test_the_ways_in_which_shards_are_numbered(tmp_path, names, rules):
    for name in names:
        save(tmp_path / f"{name}.safetensors", {name: weights(2)})
    assert survey(tmp_path) == ([len(names)], rules)


def test_shards_that_are_named_may_be_a_part(tmp_path):
    paths = save_shards(tmp_path, split(3))
    for part in (paths[:1], paths[1:]):
        inputs = load_all(list(map(str, part)), Selection())
        assert inputs.is_sound
        assert [item.reason for item in inputs.not_checked] == [f"the other shards: this is {len(part)} of 3"]


def test_an_old_index_beside_a_new_save(tmp_path):
    for path in save_shards(tmp_path, split(4)):
        path.unlink()
    assert survey(tmp_path) == ([0], ["missing-shard"])
    single = save(tmp_path / "model.safetensors", split(1)[0])
    assert survey(tmp_path) == ([1], ["stale-index"])
    single.unlink()
    save_shards(tmp_path, split(2), index=None)
    assert survey(tmp_path) == ([2], ["stale-index"])


@pytest.mark.parametrize(
    ("stem", "shards_left", "severity"),
    [("model", 0, "warning"), ("model", 1, "error"), ("diffusion_pytorch_model", 0, "error")],
)
def test_an_old_index_is_a_warning_only_if_the_loader_passes_over_it(tmp_path, stem, shards_left, severity):
    for path in save_shards(tmp_path, split(3), stem, f"{stem}.safetensors.index.json")[shards_left:]:
        path.unlink()
    save(tmp_path / f"{stem}.safetensors", split(1)[0])
    findings = load_all([str(tmp_path)], Selection()).findings
    assert [finding.severity for finding in findings if finding.rule == "stale-index"] == [severity]


def test_an_old_split_beside_a_new_save(tmp_path):
    save_shards(tmp_path, split(3))[0].unlink()
    save_shards(tmp_path, split(2))
    assert survey(tmp_path) == ([2, 2], ["stray-shards"])


def test_shards_that_disagree_with_their_index(tmp_path):
    first, second = save_shards(tmp_path, [{"a": weights(2), "b": weights(2), "c": weights(2)}, {"d": weights(2)}])
    save(first, {"a": weights(2), "d": weights(2)})
    save(second, {"b": weights(2), "d": weights(2)})
    assert problems(tmp_path) == [
        f"It is also in {first.name}",
        f"The index places it in {first.name}, but it is in {second.name}",
        f"The index places it in {first.name}, but no shard holds it",
    ]


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "[" * 100_000, '{"weight_map": {}}', '{"weight_map": {"a": 1}}']
    + [json.dumps({"weight_map": {"a": file}}) for file in ("../m.safetensors", "/m", "a/../../m", "", "\0", "\ud800")],
    ids=lambda text: text[:40],
)
def test_an_index_that_cannot_be_followed(tmp_path, text):
    save_shards(tmp_path, split(2))
    (tmp_path / INDEX).write_text(text)
    assert survey(tmp_path) == ([2], ["index-mismatch"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_an_editor_saves_it(tmp_path, encoding):
    save_shards(tmp_path, split(2))
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=2)
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    assert survey(tmp_path) == ([2], ["bad-config"])
    assert problems(tmp_path)[0].endswith("for which transformers refuses it")


def test_the_hugging_face_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    save_shards(snapshot, split(2))
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        os.symlink(f"../../blobs/{number}", path)
    assert survey(tmp_path) == ([2], [])
