"""Models of sentence-transformers, in each layout that it loads, with one file lost or cut short."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models

import tensorcheck
from tests.files import alarms, save, weights
from tests.models import TEXT

ROUTES = "query_0_Transformer", "query_1_Pooling", "document_0_Transformer", "document_1_Pooling"
LAYOUTS = {  # the class of the module at the top, if one is there, and the folders of the others
    "usual": ("Transformer", ["1_Pooling", "2_Dense", "3_LayerNorm", "4_Normalize"]),
    "older": (None, ["0_Transformer", "1_Pooling", "2_Dense"]),
    "routed": ("Router", ["1_Normalize"]),
    "static": ("StaticEmbedding", ["1_Dense"]),
    "older static": (None, ["0_StaticEmbedding", "1_Normalize"]),
}


def class_of(name):
    return f"sentence_transformers.models.{name.rpartition('_')[2]}"


def save_module(folder, name):
    kind = name.rpartition("_")[2]
    folder.mkdir(exist_ok=True)
    if kind == "Transformer":
        transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(folder)
        (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    elif kind == "Router":
        (folder / "router_config.json").write_text(json.dumps({"types": {route: class_of(route) for route in ROUTES}}))
        for route in ROUTES:
            save_module(folder / route, route)
    elif kind == "StaticEmbedding":
        save(folder / "model.safetensors", {"embedding.weight": weights((2, 32))})
        Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")).save(str(folder / "tokenizer.json"))
    else:
        (folder / "config.json").write_text('{"dimension": 32}')
    if kind in ("Dense", "LayerNorm"):
        save(folder / "model.safetensors", {"linear.weight": weights((32, 32))})


def save_model(folder, layout):
    first, others = LAYOUTS[layout]
    modules = ({"": first} if first else {}) | {name: name for name in others}
    for path, name in modules.items():
        save_module(folder / path, name)
    listed = [{"path": path, "type": class_of(name)} for path, name in modules.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {}}')
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_that_is_cut_short_fails(tmp_path, layout):
    for file in save_model(tmp_path, layout):
        assert alarms(tmp_path) == []
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        assert any(alarm.startswith("error") for alarm in alarms(tmp_path)), file
        file.write_bytes(whole)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_lost_file_fails_unless_the_loader_has_defaults_for_it(tmp_path, layout):
    for file in save_model(tmp_path, layout):
        has_defaults = "sentence" in file.name or file.parent.name.endswith("_Normalize")
        is_all_the_weights = layout == "older static" and file.suffix == ".safetensors"
        if not is_all_the_weights:
            whole = file.read_bytes()
            file.unlink()
            assert set(alarms(tmp_path)) == (set() if has_defaults else {"error bad-config"}), file
            file.write_bytes(whole)


def test_a_fault_of_the_model_is_not_repeated_for_each_folder_of_weights(tmp_path):
    save_model(tmp_path, "usual")
    (tmp_path / "1_Pooling/config.json").unlink()
    assert [finding.rule for finding in tensorcheck.scan(tmp_path).findings].count("bad-config") == 1


def test_a_transformer_that_was_copied_without_its_modules_is_whole(tmp_path):
    save_module(tmp_path, "Transformer")
    (tmp_path / "config_sentence_transformers.json").write_text('{"prompts": {}}')
    assert alarms(tmp_path) == []
