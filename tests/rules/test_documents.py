"""The files beside a model's weights: configs, tokenizers and indexes."""

import json

import pytest
import tokenizers

import tensorcheck
from tensorcheck.formats import limits
from tests.files import alarms, gaps, save, save_shards, weights
from tests.formats.test_foreign import POINTER
from tests.saves import rules_of

TABLE = {"embed_tokens.weight": weights((10, 4))}
SHARDS = [{"a.weight": weights((4, 4))}, {"b.weight": weights((4, 4))}]
DOCUMENTS = "config generation_config tokenizer tokenizer_config special_tokens_map preprocessor_config trainer_state"


@pytest.fixture
def model(tmp_path):
    save(tmp_path / "model.safetensors", TABLE)
    (tmp_path / "config.json").write_text('{"vocab_size": 10}')
    return tmp_path


@pytest.mark.parametrize("name", DOCUMENTS.split())
@pytest.mark.parametrize(
    ("data", "cause"), [(b'{"model": {', "JSON"), (b"", "empty"), (POINTER, "LFS"), (b"[1]", "JSON")]
)
def test_a_document_that_cannot_be_parsed(model, name, data, cause):
    (path := model / f"{name}.json").write_bytes(data)
    (finding,) = tensorcheck.scan(model, header_only=True).findings
    assert (finding.severity, finding.rule, finding.path, cause in finding.problem) == (
        "warning" if name == "generation_config" else "error",
        "bad-config",
        str(path),
        True,
    )


@pytest.mark.parametrize(("encoding", "cause"), [("utf-8-sig", "BOM"), ("utf-16", "UTF-16")])
def test_what_we_read_and_transformers_does_not(model, encoding, cause):
    (model / "config.json").write_text('{"vocab_size": 12, "limit": Infinity}\r\n', encoding)
    warning, error = tensorcheck.scan(model).findings
    assert (warning.severity, cause in warning.problem, error.rule) == ("warning", True, "config-mismatch")
    save_shards(model / "sharded", SHARDS)
    (index := model / "sharded/model.safetensors.index.json").write_text(index.read_text(), encoding)
    assert rules_of(model / "sharded") == [("warning", "bad-config")]


def test_the_documents_of_adapters_and_pipelines(tmp_path):
    save(tmp_path / "unet/diffusion_pytorch_model.safetensors", SHARDS[0])
    save(tmp_path / "lora/adapter_model.safetensors", SHARDS[0])
    (tmp_path / "model_index.json").write_text('{"unet": ["diffusers", "U"], "select_layers": [2, 5]}')
    (tmp_path / "tokenizer").mkdir()
    assert alarms(tmp_path) == ["error bad-config"]
    (tmp_path / "unet/config.json").write_text("{}")
    assert alarms(tmp_path) == []
    for name in (
        "unet/config.json",
        "lora/adapter_config.json",
        "tokenizer/vocab.json",
        "tokenizer/spiece.model",
        "model_index.json",
    ):
        (tmp_path / name).write_bytes(POINTER)
        assert [(f.rule, f.path) for f in tensorcheck.scan(tmp_path).findings] == [("bad-config", str(tmp_path / name))]
        (tmp_path / name).write_text("{}")


def test_a_config_past_a_limit_is_refused(model):
    (model / "config.json").write_text('{"a": [' + "0," * limits.MAX_CONFIG_ITEMS + "0]}")
    assert "items in a config" in gaps(tensorcheck.scan(model))[0]
    (model / "config.json").write_text(" " * limits.MAX_CONFIG_BYTES + "{}")
    assert "limit of 20,000,000 bytes" in gaps(tensorcheck.scan(model))[0]


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
@pytest.mark.parametrize(
    ("size", "added", "expected"),
    [(8, ["<a>", "<b>"], []), (10, ["<tool>"], ["warning"]), (11, [], ["warning"]), (10, ["<mask>"], ["note"])],
)
def test_token_ids_against_the_embedding(model, kind, size, added, expected):
    words = [f"w{i}" for i in range(size)]
    arguments = (
        ({word: i for i, word in enumerate(words)}, []) if kind == "BPE" else ([(word, -1.0) for word in words],)
    )
    tokenizer = tokenizers.Tokenizer(getattr(tokenizers.models, kind)(*arguments))
    tokenizer.add_special_tokens(added)
    tokenizer.save(str(model / "tokenizer.json"))
    assert rules_of(model, header_only=True) == [(severity, "tokenizer-mismatch") for severity in expected]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vocab.txt", "w\r\n" * 11),
        ("vocab.json", json.dumps({"w": 10})),
        ("added_tokens.json", json.dumps({"<tool>": 10})),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": {"10": {"content": "<tool>"}}})),
    ],
)
def test_the_files_of_slow_tokenizers(model, name, text):
    (model / name).write_text(text)
    assert "ids up to 10, but embed_tokens.weight has 10 rows" in tensorcheck.scan(model).findings[0].problem
    (model / name).write_text(text.replace("10", "9").removeprefix("w\r\n"))
    assert rules_of(model) == []


def test_shards_without_an_index(tmp_path):
    shards = save_shards(tmp_path, SHARDS)
    (tmp_path / "config.json").write_text("{}")
    assert rules_of(shards) == []
    (tmp_path / "model.safetensors.index.json").unlink()
    assert rules_of(tmp_path) == [("error", "missing-index")]
    (tmp_path / "config.json").unlink()
    assert rules_of(tmp_path) == [("note", "missing-index")]


@pytest.mark.parametrize("index", ["model.safetensors.index.json", None])
def test_a_single_file_that_hides_shards(tmp_path, index):
    save_shards(tmp_path, SHARDS, index=index)
    save(tmp_path / "model.fp16.safetensors", SHARDS[0])
    assert alarms(tmp_path) == []
    save(tmp_path / "model.safetensors", SHARDS[0])
    assert alarms(tmp_path) == ["warning shadowed-weights"]


def test_numbering_that_promises_more_than_a_satisfied_index(tmp_path):
    homes = {name: f"model-0000{i}-of-00004.safetensors" for i, shard in enumerate(SHARDS) for name in shard}
    paths = [save(tmp_path / file, shard) for file, shard in zip(homes.values(), SHARDS, strict=True)]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert rules_of(tmp_path) == rules_of(paths[1]) == [("note", "missing-shard")]
