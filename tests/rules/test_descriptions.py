"""The settings and tokenizers of two models, in `diff` and with `--like`."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers

import tensorcheck
from tests.chat_models import TEMPLATE, TEXT_END, TURN_END, chat_tokenizer, edit_json, llama, save_chat_model
from tests.files import alarms, assert_refused, run, run_json, save, weights
from tests.gguf_files import write_gguf

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
ROPE = {"rope_theta": 500_000.0} | YARN


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"), rope_parameters=dict(ROPE))


@pytest.fixture
def new(base, tmp_path):
    return shutil.copytree(base, tmp_path / "new")


def differences(a, b):
    return [f"{f.severity} {f.rule}: {f.problem}" for f in tensorcheck.diff(a, b).findings]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "gemma"}, 'model_type is "llama" in A, and "gemma" in B'),
        ({"rope_parameters": YARN}, "rope_theta is 500000 in A, and 10000 in B"),
        (
            {"rope_parameters": ROPE | {"rope_type": "linear"}},
            'rope_scaling.rope_type is "yarn" in A, and "linear" in B',
        ),
        ({"rope_parameters": ROPE | {"factor": 2}}, "rope_scaling.factor is 4 in A, and 2 in B"),
        ({"rms_norm_eps": 1e-5}, "norm_eps is 1e-06 in A, and 1e-05 in B"),
        ({"hidden_act": "gelu"}, 'hidden_act is "silu" in A, and "gelu" in B'),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is false in A, and true in B"),
    ],
)
def test_a_setting_that_changes_the_output(base, new, changes, problem):
    edit_json(new / "config.json", **changes)
    assert differences(base, new) == [f"error settings-differ: {problem}"]
    assert "warning settings-differ" in alarms(new, like=base)


def test_the_spellings_of_an_older_library_are_the_same_settings(base, new):
    rope = json.loads((base / "config.json").read_text())["rope_parameters"]
    older = {"rope_theta": int(rope.pop("rope_theta")), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    older |= {"transformers_version": "4.40.2", "torch_dtype": "float16", "_name_or_path": "x", "hidden_act": "swish"}
    edit_json(new / "config.json", "rope_parameters", "head_dim", "mlp_bias", "dtype", "num_key_value_heads", **older)
    assert differences(new, base) == differences(base, new) == []
    assert transformers.AutoConfig.from_pretrained(new).rope_parameters.items() >= ROPE.items()


def test_a_second_name_that_a_newer_library_drops(tmp_path):
    config = {"model_type": "bart", "encoder_layers": 2}
    for name, more in ("a", {"num_hidden_layers": 2}), ("b", {"transformers_version": "5.1.0"}):
        save(tmp_path / name / "model.safetensors", {"w": weights(4)})
        (tmp_path / name / "config.json").write_text(json.dumps(config | more))
    assert differences(tmp_path / "a", tmp_path / "b") == []


def test_an_unknown_key_is_a_note(base, new):
    edit_json(new / "config.json", my_flag=3)
    assert differences(base, new) == ["note settings-differ: my_flag is unset in A, and 3 in B"]


def test_other_stop_tokens_and_another_template_are_warnings(base, new):
    edit_json(new / "generation_config.json", eos_token_id=[TEXT_END, TURN_END])
    (new / "chat_template.jinja").write_text(TEMPLATE.replace("role", "name"))
    changes = tensorcheck.diff(base, new).changes
    assert [(c.name, c.severity) for c in changes] == [("eos_token_id", "warning"), ("chat_template", "warning")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_documents_as_an_editor_saves_them(base, new, encoding):
    for file in *new.glob("*.json"), new / "chat_template.jinja":
        file.write_text(file.read_text("utf-8").replace("500000.0", "5e5"), encoding, newline="\r\n")
    report = tensorcheck.diff(base, new)
    assert (report.changes, report.documents) == ((), ("config", "tokenizer", "chat template"))
    assert {finding.rule for finding in report.findings} == (set() if encoding == "utf-8" else {"bad-config"})


@pytest.mark.parametrize(
    ("lost", "kind"), [("[cg]*.json", "config"), ("*token*", "tokenizer"), ("*.jinja", "chat template")]
)
def test_a_release_that_lacks_a_document(base, new, lost, kind):
    for file in new.glob(lost):
        file.unlink()
    (finding,) = tensorcheck.scan(new, like=base).findings
    assert (finding.rule, finding.problem) == ("unlike-reference", f"It has no {kind}, and the reference has one")
    assert alarms(new / "model.safetensors", like=base) == []
    report = tensorcheck.diff(base, new)
    assert (report.verdict, report.not_checked[0].reason) == ("pass", f"its {kind}, which the other side lacks")


def test_a_trainers_save_needs_no_tokenizer(base, tmp_path):
    llama(rope_parameters=dict(ROPE)).save_pretrained(tmp_path / "checkpoint-10")
    assert alarms(tmp_path / "checkpoint-10", like=base) == []


@pytest.mark.parametrize("multiple", [None, 64])
def test_tokens_that_were_added_properly_are_a_note(base, new, multiple):
    model, tokenizer = llama(rope_parameters=dict(ROPE)), chat_tokenizer()
    tokenizer.add_tokens(["<tool>", "</tool>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    model.save_pretrained(new)
    assert "error unlike-reference" in alarms(new, like=base)
    tokenizer.save_pretrained(new)
    assert alarms(new, like=base) == []
    added = [(c.name, c.a, c.b) for c in tensorcheck.diff(base, new).changes if c.kind == "token"]
    assert added == [("<tool>", None, 259), ("</tool>", None, 260)]


def test_two_tokens_that_changed_places(base, new):
    tokenizer = json.loads((new / "tokenizer.json").read_text("utf-8"))
    tokenizer["model"]["vocab"] |= {"!": 1, '"': 0}
    (new / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert differences(base, new) == [
        "error tokenizer-differs: ! has the id 0 in A, and 1 in B; 2 of 259 tokens differ"
    ]
    assert alarms(new, like=base) == ["error tokenizer-differs"]


def with_words(folder, words):
    save(folder / "model.safetensors", {"embed_tokens.weight": weights((64, 4))})
    tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0])).save(
        str(folder / "tokenizer.json")
    )
    return folder


def write_vocabulary(folder, name):
    """Gives its tokens, in the order of their ids."""
    words = ["<unk>", "a", "##b", "\u2028", "<|reserved_token_1|>"]
    if name == "tokenizer.model":
        with (folder / name).open("wb") as file:
            options = {"vocab_size": 16, "minloglevel": 2, "hard_vocab_limit": False, "user_defined_symbols": ["<x>"]}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a bé"] * 9), model_writer=file, **options)
        processor = sentencepiece.SentencePieceProcessor(str(folder / name))
        return processor.id_to_piece(list(range(len(processor))))
    text = "\r\n".join(words) if name == "vocab.txt" else json.dumps({word: n for n, word in enumerate(words)})
    (folder / name).write_bytes(text.encode())
    return words


@pytest.mark.parametrize("name", ["vocab.txt", "vocab.json", "tokenizer.model"])
def test_a_tokenizer_in_another_file_format(tmp_path, name):
    save(tmp_path / "a/model.safetensors", {"embed_tokens.weight": weights((64, 4))})
    words = [word.replace("reserved_token_1", "reserved_token_7") for word in write_vocabulary(tmp_path / "a", name)]
    assert differences(tmp_path / "a", with_words(tmp_path / "same", words)) == []
    words[1], words[3] = words[3], words[1]
    assert alarms(with_words(tmp_path / "other", words), like=tmp_path / "a") == ["error tokenizer-differs"]


def as_gguf(path, **changes):
    """The converter's names and metadata for the base, with other values."""
    names = {"attn_q": 32, "attn_k": 32, "attn_v": 32, "attn_output": 32, "ffn_gate": 48, "ffn_up": 48}
    shapes = {name: (rows, 32) for name, rows in names.items()} | {
        "ffn_down": (32, 48),
        "attn_norm": 32,
        "ffn_norm": 32,
    }
    shapes = {f"blk.{n}.{name}": shape for n in range(2) for name, shape in shapes.items()}
    shapes |= {"token_embd": (259, 32), "output": (259, 32), "output_norm": 32}
    own = {"block_count": 2, "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 5e5}
    own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    metadata = {f"llama.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.tokens": chat_tokenizer().convert_ids_to_tokens(range(259)),
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3,  # normal and control tokens
        "tokenizer.ggml.eos_token_id": TURN_END,
        "tokenizer.chat_template": TEMPLATE,
    }
    tensors = {f"{name}.weight": weights(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return write_gguf(path, tensors, metadata={key: value for key, value in (metadata | changes).items() if value})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"llama.rope.freq_base": None}, ["warning settings-differ"]),
        ({"tokenizer.ggml.eos_token_id": TEXT_END}, ["warning settings-differ"]),
        ({"tokenizer.chat_template": None}, ["error unlike-reference"]),
        ({"tokenizer.ggml.tokens": [f"t{n}" for n in range(259)]}, ["error tokenizer-differs"]),
    ],
)
def test_gguf_against_its_source(base, tmp_path, changes, expected):
    assert alarms(as_gguf(tmp_path / "model.gguf", **changes), like=base, header_only=True) == expected


def test_buffers_that_transformers_no_longer_saves(tmp_path):
    learned = {"h.0.attn.c_attn.bias": weights(4)}
    buffers = {"h.0.attn.bias": weights((1, 1, 4, 4)), "embeddings.position_ids": weights((1, 4), "I64")}
    old, new = save(tmp_path / "old.safetensors", learned | buffers), save(tmp_path / "new.safetensors", learned)
    assert alarms(new, like=old, header_only=True) == alarms(old, like=new, header_only=True) == []


def test_each_report_of_diff_shows_the_changes(base, new, tmp_path):
    edit_json(new / "config.json", hidden_act="<b>")
    assert run_json("diff", base, new, status=1)["changes"] == [
        {"kind": "setting", "place": "", "name": "hidden_act", "a": "silu", "b": "<b>", "severity": "error"}
    ]
    text = run("diff", base, new, "-o", tmp_path / "report.html").stdout
    assert text.startswith("FAIL  21 pairs, all with equal values   the settings differ")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ("hidden_act" in page, '"<b>"' in page) == (True, False)


def test_diff_can_ignore_a_rule(base, new):
    edit_json(new / "config.json", hidden_act="gelu")
    report = run_json("diff", base, new, "--ignore", "settings-differ")
    assert (report["findings"], [item["rule"] for item in report["suppressed"]]) == ([], ["settings-differ"])
    assert tensorcheck.diff(base, new, ignore=["settings-differ"]).verdict == "pass"
    assert_refused(run("diff", base, new, "--ignore", "settings-difer"), "did you mean")


@pytest.mark.parametrize(
    ("model_type", "value", "if_extra", "if_missing"),
    [
        ("bart", 0, [], []),
        ("bart", 1, ["error unlike-reference"], []),
        ("marian", 1, *[["error unlike-reference"]] * 2),
    ],
)
def test_a_bias_of_the_logits_that_only_one_side_stores(tmp_path, model_type, value, if_extra, if_missing):
    for name, more in ("without", {}), ("with", {"final_logits_bias": weights((1, 4)) * value}):
        save(tmp_path / name / "model.safetensors", {"w": weights(4)} | more)
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert alarms(tmp_path / "with", like=tmp_path / "without") == if_extra
    assert alarms(tmp_path / "without", like=tmp_path / "with") == if_missing
