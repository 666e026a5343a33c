"""LoRA adapters, alone and against a base."""

import json

import numpy as np
import peft
import pytest
import transformers

import tensorcheck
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
