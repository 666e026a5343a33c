"""A model's token ids, tokenizer, chat template and embedding against each other."""

import json
import shutil

import jinja2
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import tensorcheck
from tensorcheck.formats import limits
from tests.chat_models import TEMPLATE, TEXT_END, TURN_END, chat_tokenizer, edit_json, save_chat_model
from tests.files import alarms, run_without, weights
from tests.gguf_files import write_gguf
from tests.servers import Web

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def the_problem(target):
    (finding,) = tensorcheck.scan(target, header_only=True).findings
    return f"{finding.severity} {finding.rule}: {finding.problem}"


def test_a_sound_model_passes_without_transformers(model):
    assert run_without("transformers", "scan", model, "--strict").returncode == 0


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("key", "value"), [("pad", 259), ("bos", 1e3), ("eos", [TURN_END, 128009])])
def test_an_id_that_the_vocabulary_lacks(model, file, key, value):
    edit_json(model / file, **{f"{key}_token_id": value})
    problem = the_problem(model)
    assert problem.startswith(f"error bad-token-id: {file} has {key}_token_id ")
    assert problem.endswith("the tokenizer has ids only up to 258")


@pytest.mark.parametrize("value", [None, -1, 258])
def test_ids_that_are_fine(model, value):
    edit_json(model / "config.json", pad_token_id=value, vision_config={"eos_token_id": 49407})
    assert alarms(model) == []


def test_without_a_tokenizer_only_the_id_that_crashes_the_loader_counts(model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    edit_json(model / "config.json", eos_token_id=300)
    assert alarms(model) == []
    transformers.AutoModelForCausalLM.from_pretrained(model)
    edit_json(model / "config.json", pad_token_id=300)
    assert alarms(model) == ["error bad-token-id"]
    with pytest.raises(AssertionError, match="Padding_idx"):
        transformers.AutoModelForCausalLM.from_pretrained(model)


@pytest.mark.parametrize(
    ("eos", "template", "expected"),
    [(2, TEMPLATE, []), (8, TEMPLATE, ["error bad-token-id"]), (2, TEMPLATE[:-4], ["error bad-template"])],
)
def test_the_metadata_of_gguf_is_its_tokenizer(tmp_path, eos, template, expected):
    metadata = {
        "tokenizer.ggml.tokens": list("abcdefgh"),
        "tokenizer.ggml.eos_token_id": eos,
        "tokenizer.chat_template": template,
    }
    assert (
        alarms(write_gguf(tmp_path / "m.gguf", {"token_embd.weight": weights((8, 4))}, metadata=metadata)) == expected
    )


def test_generation_must_stop_at_the_end_of_a_turn(model):
    edit_json(model / "generation_config.json", eos_token_id=TEXT_END)
    assert the_problem(model) == (
        "warning eos-mismatch: The chat template ends a turn with <|im_end|> (id 258), but generation_config.json "
        "stops only on 256"
    )
    edit_json(model / "generation_config.json", eos_token_id=[TEXT_END, TURN_END])
    assert alarms(model) == []


def put_template(model, home, text):
    if home != "additional_chat_templates/tools.jinja":
        (model / "chat_template.jinja").unlink()
    if home == "tokenizer_config.json":
        return edit_json(model / home, chat_template=[{"name": "default", "template": text}])
    (model / home).parent.mkdir(exist_ok=True)
    return (model / home).write_text(json.dumps({"chat_template": text}) if home.endswith(".json") else text)


@pytest.mark.parametrize(
    "home",
    ["chat_template.jinja", "tokenizer_config.json", "chat_template.json", "additional_chat_templates/tools.jinja"],
)
def test_a_template_that_is_cut_short_in_any_of_its_files(model, home):
    put_template(model, home, TEMPLATE[:-12])
    (finding,) = tensorcheck.scan(model).findings
    assert (finding.severity, finding.rule, finding.path) == ("error", "bad-template", str(model / home))
    with pytest.raises(jinja2.TemplateSyntaxError):
        chat_tokenizer().apply_chat_template(CHAT, chat_template=TEMPLATE[:-12])


@pytest.mark.parametrize(
    "text",
    [
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}",
        "{% for m in messages %}<|user|>{{ m | tojson(indent=2) }}{% endfor %}{{ strftime_now('%Y') }}",
    ],
)
def test_what_transformers_adds_to_jinja(model, text):
    (model / "chat_template.jinja").write_text(text)
    assert alarms(model) == []
    assert transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(CHAT, tokenize=False)


def test_a_template_never_runs(model):
    (model / "chat_template.jinja").write_text("{{ 9 ** (9 ** 99) }}{{ raise_exception('ran') }}{{ 1 // 0 }}")
    assert alarms(model) == []


def test_a_template_that_is_nested_too_deeply_or_too_long(model):
    (model / "chat_template.jinja").write_text("{{ " + "(" * 5000)
    assert alarms(model) == ["error bad-template"]
    (model / "chat_template.jinja").write_text("x" * (limits.MAX_TEMPLATE_CHARACTERS + 1))
    report = tensorcheck.scan(model)
    assert (report.verdict, "200,000" in report.not_checked[0].reason) == ("incomplete", True)


def test_a_template_with_a_special_token_that_the_vocabulary_lacks(model):
    edit_json(model / "tokenizer_config.json", bos_token="<s>")
    assert alarms(model) == []
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + TEMPLATE)
    assert the_problem(model).startswith("warning bad-template: The chat template uses the special <s>")


def test_a_token_without_a_row_is_an_error_once_it_is_used(model):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(model)
    assert alarms(model) == ["warning tokenizer-mismatch"]
    (model / "chat_template.jinja").write_text(TEMPLATE + "<tool>")
    assert the_problem(model).endswith("and so none for <tool>; the chat template uses <tool>")
    assert alarms(model) == ["error tokenizer-mismatch"]


@pytest.mark.parametrize(("rows", "expected"), [(slice(259, None), []), (slice(200, None), ["warning dead-rows"])])
def test_rows_past_the_last_token_may_be_zero(tmp_path, rows, expected):
    tensors = load_file(file := save_chat_model(tmp_path, vocab_size=320) / "model.safetensors")
    tensors["model.embed_tokens.weight"][rows] = 0
    save_file(tensors, file)
    assert alarms(tmp_path) == expected


def test_the_documents_are_read_at_a_url(model):
    edit_json(model / "generation_config.json", eos_token_id=TEXT_END, pad_token_id=999)
    with Web() as web:
        web.files = {file.name: file.read_bytes() for file in model.iterdir()}
        found = alarms(f"{web.url}/model.safetensors", header_only=True)
        web.shutdown()
    assert found == ["error bad-token-id", "warning eos-mismatch"]
