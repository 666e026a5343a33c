"""LoRA adapters, alone and against a base."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file

import tensorcheck
from tests.chat_models import SIZES, edit_json
from tests.cli.test_merge import gpt2, llama
from tests.files import alarms, assert_refused, gaps, run, save, weights

BASE = {"unet/down.0.to_q.weight": weights((12, 8)), "text_encoder/text_model.layers.0.fc1.weight": weights((6, 8))}
STYLES = {  # each with a target in BASE, and the endings of A and B
    "PEFT": ("base_model.model.down.0.to_q", ".lora_A.weight", ".lora_B.weight"),
    "kohya": ("lora_unet_down_0_to_q", ".lora_down.weight", ".lora_up.weight"),
    "diffusers": ("unet.down.0.to_q", ".lora.down.weight", ".lora.up.weight"),
    "MLX": ("down.0.to_q", ".lora_a", ".lora_b"),
}


def lora(style, a=(4, 8), b=(12, 4)):
    target, *endings = STYLES[style]
    halves = ((ending, weights(shape)) for ending, shape in zip(endings, (a, b), strict=True) if shape)
    return {target + ending: x.T.copy() if style == "MLX" else x for ending, x in halves}


@pytest.fixture
def base(tmp_path):
    for name, x in BASE.items():
        save(tmp_path / "base" / name.split("/")[0] / "model.safetensors", {name.split("/")[1]: x})
    return tmp_path / "base"


@pytest.mark.parametrize("style", STYLES)
def test_halves_that_are_lost_or_do_not_fit(path, base, style):
    assert alarms(save(path, lora(style)), base=base, header_only=True) == []
    for broken in lora(style, b=None), lora(style, a=None), lora(style, b=(12, 5)):
        assert alarms(save(path, broken), header_only=True) == ["error broken-adapter"]
    assert alarms(save(path, lora(style, a=(4, 9)))) == []
    (finding,) = tensorcheck.scan(path, base=base).findings
    assert (
        finding.problem == "The adapter is for a weight of [12, 9], but the base's unet/down.0.to_q.weight is [12, 8]"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            llama,
            {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"], "rank_pattern": {"down_proj": 2}},
        ),
        (llama, {"target_modules": ["up_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        (gpt2, {"target_modules": ["c_attn", "c_fc"]}),
    ],
)
def test_what_peft_saves(tmp_path, make, options):
    (model := make()).save_pretrained(base := tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options)).save_pretrained(
        adapter := tmp_path / "a"
    )
    report = tensorcheck.scan(adapter, base=base, strict=True)
    assert (report.findings, len(report.checkpoints[0].compared)) == ((), 2)
    config = transformers.AutoConfig.from_pretrained(base, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    assert [f.problem[:27] for f in tensorcheck.scan(adapter, base=base).findings] == ["The base has no such weight"]
    (path := adapter / "adapter_config.json").write_text(json.dumps(json.loads(path.read_text()) | {"r": 16}))
    assert "has the rank 16, but the weights have 4" in tensorcheck.scan(adapter).findings[0].problem


def test_a_base_that_cannot_be_used_is_no_pass(path, base, tmp_path):
    assert gaps(tensorcheck.scan(base, base=base)) == ["--base was given, and no LoRA adapter was found"]
    assert_refused(run("scan", save(path, lora("PEFT")), "--base", tmp_path / "absent"), "as a base")
    renamed = {name.replace("down_0", "input_blocks_1"): x for name, x in lora("kohya").items()}
    assert "another scheme" in gaps(tensorcheck.scan(save(path, renamed), base=base))[0]


def test_adalora(path):
    def layer(name, rank, values):
        return {f"{name}.lora_A": weights((rank, 8)), f"{name}.lora_B": weights((8, rank)), f"{name}.lora_E": values}

    assert alarms(save(path, layer("q", 2, weights((2, 1))) | layer("k", 0, weights((0, 1))))) == []
    assert alarms(save(path, layer("q", 2, np.zeros((2, 1), "f")) | layer("k", 0, weights((0, 1))))) == [
        "error noop-adapter"
    ]


def saved(folder, model=None, **options):
    config = peft.LoraConfig(**{"r": 4, "init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]} | options)
    peft.get_peft_model(model or llama(), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "changes", [{"lora_alpha": 64}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 2}}, {"peft_type": "IA3"}]
)
def test_the_same_weights_with_another_scale_or_method(tmp_path, changes):
    copy = shutil.copytree(adapter := saved(tmp_path / "a"), tmp_path / "b")
    edit_json(copy / "adapter_config.json", "use_rslora", "peft_version", target_modules=["v_proj", "q_proj"])
    assert tensorcheck.diff(adapter, copy).findings == ()
    edit_json(copy / "adapter_config.json", **changes)
    assert [(f.severity, f.rule) for f in tensorcheck.diff(adapter, copy).findings] == [("error", "settings-differ")]
    assert "warning settings-differ" in alarms(copy, like=adapter)
    assert alarms(copy) == (["error broken-adapter"] if "peft_type" in changes else [])


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {"target_modules": ["q_proj"]}),
        ({}, {"layers_to_transform": [0]}),
        ({}, {"use_dora": True}),
        *(({}, {"peft_type": method}) for method in ("ADALORA", "LOHA", "PROMPT_TUNING", "lora", None)),
        ({"use_dora": True}, {"use_dora": False}),
    ],
)
def test_a_config_under_which_peft_loads_only_a_part(tmp_path, options, changes):
    assert alarms(saved(tmp_path, **options)) == []
    edit_json(tmp_path / "adapter_config.json", **changes)
    assert alarms(tmp_path) == ["error broken-adapter"]


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda name, x: (f"base_model.model.{name}", x), "broken-adapter"),
        (lambda name, x: (name.removeprefix("base_model.model."), x), "broken-adapter"),
        (lambda name, x: (f"pretrained_model.{name}", x), "broken-adapter"),
        (lambda name, x: (name, x.ravel()), "broken-adapter"),
        (lambda name, x: (name.replace("lora_", ""), x), "broken-adapter"),
        (lambda name, x: (f"module.{name}", x), "wrapper-prefix"),
    ],
)
def test_weights_of_which_peft_loads_nothing(tmp_path, spoil, rule):
    file = saved(tmp_path) / "adapter_model.safetensors"
    save(file, dict(spoil(name, x.copy()) for name, x in load_file(file).items()))
    assert alarms(tmp_path) == [f"error {rule}"]


def test_a_config_or_weights_that_lie_alone(tmp_path):
    llama().save_pretrained(merged := tmp_path / "merged")
    assert alarms(saved(merged)) == []
    (adapter := tmp_path / "adapter").mkdir()
    file = (merged / "adapter_model.safetensors").rename(adapter / "adapter_model.safetensors")
    assert alarms(merged) == alarms(adapter) == ["error bad-config"]
    assert alarms(file) == []


def test_the_untrained_copy_that_trl_keeps(tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False))
    model.add_adapter("ref", peft.LoraConfig())
    model.save_pretrained(tmp_path / "save")
    assert alarms(tmp_path) == []
    assert alarms((tmp_path / "save/ref").rename(tmp_path / "ref")) == ["error noop-adapter"]


def test_only_the_first_step_may_leave_an_adapter_untrained(tmp_path):
    for step in 1, 2:
        folder = saved(tmp_path / f"checkpoint-{step}", init_lora_weights=True)
        transformers.TrainerState(global_step=step).save_to_json(folder / "trainer_state.json")
    assert [step.verdict for step in tensorcheck.timeline(tmp_path).steps] == ["pass", "fail"]


@pytest.mark.filterwarnings("ignore")
def test_an_embedding_that_the_base_stores_under_another_name(tmp_path):
    config = transformers.T5Config(vocab_size=100, d_model=32, d_ff=32, num_layers=1, d_kv=8, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained(base := tmp_path / "base")
    assert alarms(saved(tmp_path / "a", model, target_modules=["embed_tokens"]), base=base) == []


def test_the_stacks_of_poly_are_no_pairs(tmp_path):
    config = peft.PolyConfig(target_modules=["q_proj"], init_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(tmp_path)
    assert alarms(tmp_path) == []


@pytest.mark.filterwarnings("ignore")
def test_a_saved_embedding_does_not_stand_in_for_a_lost_head(tmp_path):
    copy = shutil.copytree(
        adapter := saved(tmp_path / "a", modules_to_save=["embed_tokens", "lm_head"]), tmp_path / "b"
    )
    tensors = load_file(adapter / "adapter_model.safetensors")
    save(copy / "adapter_model.safetensors", {name: x for name, x in tensors.items() if "lm_head" not in name})
    assert alarms(copy, like=adapter) == ["error unlike-reference"]


def drop(folder, word):
    file = folder / "adapter_model.safetensors"
    save(file, {name: x.copy() for name, x in load_file(file).items() if word not in name})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({}, "layers.1."),
        ({"target_modules": ["q_proj", "v_proj", "unknown"]}, "v_proj"),
        ({"target_modules": r".*\.1\..*[qv]_proj"}, "v_proj"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "lora_embedding"),
        ({"layers_to_transform": 0}, "q_proj"),
        ({"layers_to_transform": [1, 7], "layers_pattern": "layers"}, "q_proj"),
        ({"exclude_modules": ["0.self_attn.v_proj"]}, "v_proj"),
        ({"exclude_modules": r".*\.0\..*"}, "v_proj"),
        ({"modules_to_save": ["lm_head", "unknown"]}, "lm_head"),
        ({"modules_to_save": ["norm", "mlp"], "target_modules": ["q_proj", "up_proj"]}, "model.norm"),
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_what_the_config_calls_for_in_the_base(tmp_path, options, lost, is_tied):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=is_tied)
    transformers.LlamaForCausalLM(config).save_pretrained(base := tmp_path / "base")
    adapter = saved(tmp_path / "a", transformers.LlamaForCausalLM(config), **options)
    assert alarms(adapter, base=base) == []
    drop(copy := shutil.copytree(adapter, tmp_path / "b"), lost)
    assert alarms(copy, base=base) == ["error broken-adapter"]
    assert set(alarms(copy, like=adapter)) == {"error unlike-reference"}
    assert not tensorcheck.diff(adapter, copy).passed
    with pytest.raises((KeyError, RuntimeError), match=lost):
        peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM(config), copy, strict_adapter_check="error")


def test_a_classifier_on_a_language_model(tmp_path):
    llama().save_pretrained(base := tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapter = saved(tmp_path / "a", model, task_type="SEQ_CLS", modules_to_save=["lm_head"])
    assert alarms(adapter, base=base) == []
    drop(adapter, "score")
    assert alarms(adapter, base=base) == ["error broken-adapter"]


@pytest.mark.parametrize(
    ("changes", "unused"), [({"num_hidden_layers": 1}, "layers.1."), ({"num_kv_shared_layers": 1}, "1.self_attn.v_")]
)
def test_weights_of_the_base_that_are_not_loaded_need_no_pair(tmp_path, changes, unused):
    llama().save_pretrained(base := tmp_path / "base")
    edit_json(base / "config.json", **changes)
    drop(adapter := saved(tmp_path / "a"), unused)
    assert alarms(adapter, base=base) == []


@pytest.mark.filterwarnings("ignore")
def test_a_base_whose_weights_are_renamed_as_they_load(tmp_path):
    (model := transformers.ViTModel(transformers.ViTConfig(**SIZES))).save_pretrained(base := tmp_path / "base")
    report = tensorcheck.scan(saved(tmp_path / "a", model), base=base)
    assert (report.findings, report.verdict) == ((), "incomplete")


@pytest.mark.parametrize("key", ["exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"])
@pytest.mark.parametrize("value", ["(", "a{99999999999}", 1.5, {"a": 1}, [None, ["("]]])
def test_a_selection_that_is_not_valid_gives_a_verdict(tmp_path, key, value):
    llama().save_pretrained(base := tmp_path / "base")
    adapter = saved(tmp_path / "a")
    edit_json(adapter / "adapter_config.json", **{"layers_to_transform": [0, 1], key: value})
    assert set(alarms(adapter, base=base)) <= {"error broken-adapter"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lost", ["layers.2.", "layers.2.self_attn.v_proj."])
def test_a_gap_among_the_layers_is_not_judged_without_the_base(tmp_path, lost):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 5}))
    model.save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(adapter := tmp_path / "adapter")
    assert alarms(adapter) == []
    file = adapter / "adapter_model.safetensors"
    save(file, {name: x.copy() for name, x in load_file(file).items() if lost not in name})
    report = tensorcheck.scan(adapter)
    assert report.verdict == "incomplete"
    assert "model.layers.2.self_attn.v_proj" in report.not_checked[0].reason
    assert alarms(adapter, base=base) == ["error broken-adapter"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "layers_to_transform": [0, 1, 3, 4]},
        {"target_modules": ["q_proj"], "exclude_modules": ["2.self_attn.q_proj"]},
        {"target_modules": r".*\.[0134]\.self_attn\.q_proj"},
    ],
)
def test_a_gap_that_the_config_asks_for(tmp_path, options):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 5}))
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 8
    assert alarms(tmp_path) == []
