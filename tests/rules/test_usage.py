"""The files around a model that decide its answers: preprocessors, sentence-transformers' modules and vocabularies."""

import json
import shutil

import pytest
import transformers

import tensorcheck
from tests.chat_models import edit_json
from tests.files import alarms, save, weights
from tests.models import TEXT

MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in (
        ("", "Transformer"),
        ("1_Pooling", "Pooling"),
        ("2_Dense", "Dense"),
        ("3_Normalize", "Normalize"),
    )
]
PICTURES = {"size": 224, "do_normalize": True, "image_mean": [0.5] * 3}


@pytest.fixture
def model(tmp_path):
    config = transformers.BertConfig(**TEXT, id2label={0: "NO", 1: "YES"})
    transformers.BertForSequenceClassification(config).save_pretrained(folder := tmp_path / "model")
    save(folder / "2_Dense/model.safetensors", {"linear.weight": weights((8, 32))})
    (folder / "1_Pooling").mkdir()
    documents = {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
    documents |= {"2_Dense/config.json": {"activation_function": "Tanh"}, "preprocessor_config.json": PICTURES}
    for name, document in (documents | {"generation_config.json": {"decoder_start_token_id": 0}}).items():
        (folder / name).write_text(json.dumps(document))
    return folder


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}),
        ("2_Dense/config.json", {"activation_function": "Identity"}),
        ("preprocessor_config.json", {"do_rescale": False}),
        ("preprocessor_config.json", {"size": {"height": 256, "width": 256}}),
        ("generation_config.json", {"decoder_start_token_id": 1}),
        ("config.json", {"id2label": {"0": "YES", "1": "NO"}}),
    ],
)
def test_a_setting_that_changes_the_answers(model, copy, name, changes):
    edit_json(copy / name, **changes)
    assert {f.rule for f in tensorcheck.diff(model, copy).findings if f.severity == "error"} == {"settings-differ"}
    assert set(alarms(copy, like=model)) == {"warning settings-differ"}


def test_newer_spellings_and_other_labels_are_no_difference(model, copy):
    edit_json(copy / "1_Pooling/config.json", "pooling_mode_mean_tokens", pooling_mode="mean")
    edit_json(copy / "config.json", id2label={"0": "CAT", "1": "DOG"})
    (copy / "preprocessor_config.json").unlink()
    assert alarms(copy, like=model) == ["error unlike-reference"]
    newer = PICTURES | {"size": {"height": 224, "width": 224}, "do_rescale": True, "rescale_factor": 1 / 255}
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": newer}))
    assert alarms(copy, like=model) == []


@pytest.mark.parametrize("lost", ["1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_a_module_of_sentence_transformers_that_is_not_whole(model, lost):
    assert alarms(model) == []
    (model / lost).unlink()
    assert "error bad-config" in alarms(model)


def test_a_preprocessor_that_makes_other_features_than_whisper_takes(model):
    edit_json(model / "config.json", model_type="whisper", num_mel_bins=80)
    for bins, expected in (80, []), (128, ["error config-mismatch"]):
        edit_json(model / "preprocessor_config.json", feature_size=bins)
        assert alarms(model) == expected


def test_a_vocabulary_of_lines_that_was_cut(model):
    for count, expected in (62, []), (30, ["warning tokenizer-mismatch"]):
        (model / "vocab.txt").write_text("\n".join(f"token{number}" for number in range(count)))
        assert alarms(model) == expected


def test_merges_that_were_cut(tmp_path):
    save(tmp_path / "model.safetensors", {"fc.weight": weights((4, 4))})
    (tmp_path / "vocab.json").write_text(json.dumps({f"token{number}": number for number in range(20_000)}))
    for count, expected in (19_700, []), (5000, ["error bad-config"]), (0, ["error bad-config"]):
        (tmp_path / "merges.txt").write_text("a b\n" * count)
        assert alarms(tmp_path) == expected


def test_a_pipelines_tokenizer_that_has_only_its_config(tmp_path):
    save(tmp_path / "model.safetensors", {"fc.weight": weights((4, 4))})
    (tmp_path / "model_index.json").write_text("{}")
    (tmp_path / "tokenizer").mkdir()
    for kind, expected in ("ByT5Tokenizer", []), ("CLIPTokenizer", ["error bad-config"]):
        (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
        assert alarms(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 16}),
        ("config_sentence_transformers.json", {"prompts": {"query": "query: "}}),
        ("config_sentence_transformers.json", {"similarity_fn_name": "dot"}),
    ],
)
def test_the_settings_of_sentence_transformers(model, copy, name, changes):
    for folder in model, copy:
        (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    newer = {"prompts": {"query": ""}, "default_prompt_name": None, "similarity_fn_name": "cosine"}
    (copy / "config_sentence_transformers.json").write_text(json.dumps(newer))
    assert alarms(copy, like=model) == []
    edit_json(copy / name, **changes)
    assert alarms(copy, like=model) == ["warning settings-differ"]


def test_a_list_of_modules_that_was_lost(model, copy):
    (copy / "modules.json").unlink()
    assert alarms(copy, like=model) == ["warning settings-differ"]
    assert alarms(model, like=copy) == []


@pytest.mark.parametrize("key", ["attention_head_dim", "shift_factor", "norm_num_groups", "qkv_bias", "image_size"])
def test_a_setting_of_diffusers_that_no_shape_shows(model, copy, key):
    for value, folder in enumerate((model, copy), 16):
        (folder / "config.json").write_text(json.dumps({"_class_name": "Model", key: value}))
    assert alarms(copy, like=model) == ["warning settings-differ"]


def test_a_config_that_was_lost_beside_the_generation_config(model):
    (model / "config.json").unlink()
    assert alarms(model) == ["error bad-config"]
    assert alarms(model / "model.safetensors") == []


@pytest.mark.parametrize(
    ("config", "other", "expected"),
    [
        ({}, "chat_template.jinja", ["error bad-config"]),
        ({}, "tokenizer.json.part", ["error bad-config"]),
        ({"tokenizer_class": "TokenizersBackend"}, "README.md", ["error bad-config"]),
        ({}, "tekken.json", []),
        ({"tokenizer_class": "MarianTokenizer"}, "source.spm", []),
        ({"tokenizer_class": "CanineTokenizer"}, "README.md", []),
    ],
)
def test_a_models_tokenizer_that_has_only_its_config(model, config, other, expected):
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | config))
    (model / other).write_text("{}")
    assert alarms(model) == expected
