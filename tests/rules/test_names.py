import json

import pytest

from tests.files import alarms, save, save_shards, weights

W = weights((32, 8))
UNTIED = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False, "vocab_size": 32}
BACKBONE = {"model.embed_tokens.weight": W, "model.layers.0.mlp.output.weight": W}


@pytest.mark.parametrize(
    ("names", "fires"),
    [
        (["_orig_mod.a", "_orig_mod.b"], True),
        (["a", "layers.0._orig_mod.b"], True),
        (["module.a", "module.b"], True),
        (["module.a", "n_averaged"], False),
        (["submodule.a"], False),
    ],
)
def test_a_wrappers_prefix(names, fires):
    assert alarms(dict.fromkeys(names, W), header_only=True) == ["warning wrapper-prefix"] * fires


@pytest.mark.parametrize(
    ("config", "extra", "fires"),
    [
        (UNTIED, None, True),
        (UNTIED | {"architectures": ["GPT2LMHeadModel"]}, None, True),
        ({"architectures": ["XForCausalLM"], "text_config": {"tie_word_embeddings": False}}, None, True),
        (UNTIED, "lm_head.dense.bias", True),
        (UNTIED, "model.embed_tokens.scales", True),
        (UNTIED, "lm_head.lora_B.weight", True),
        (UNTIED | {"vocab_size": 5}, "model.vision.head.weight", True),
        (UNTIED | {"vocab_size": 5}, "rwkv.head.weight", False),
        (UNTIED, "lm_head.weight", False),
        (UNTIED, "lm_head.qweight", False),
        (UNTIED, "embed_out.weight", False),
        (UNTIED, "to_logits.weight", False),
        (UNTIED | {"tie_word_embeddings": True}, None, False),
        (UNTIED | {"architectures": ["LlamaModel"]}, None, False),
        ({"architectures": ["LlamaForCausalLM"]}, None, False),
        (UNTIED | {"architectures": None}, None, False),
        (UNTIED | {"architectures": ["XForConditionalGeneration"]}, None, True),
    ],
)
def test_a_missing_head(tmp_path, path, config, extra, fires):
    (tmp_path / "config.json").write_text(json.dumps(config))
    save(path, BACKBONE | ({extra: W[0] if "bias" in extra else W} if extra else {}))
    others = ["config-mismatch", "broken-adapter"]  # which another vocabulary and half a LoRA pair rightly trip
    assert alarms(tmp_path, ignore=others) == alarms(path, ignore=others) == ["warning missing-head"] * fires


def test_the_head_may_be_in_another_shard_and_companions_need_none(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(UNTIED))
    first, _ = save_shards(tmp_path, [BACKBONE, {"lm_head.weight": W}])
    save(tmp_path / "adapter_model.safetensors", {"q.lora_A.weight": W.T.copy(), "q.lora_B.weight": W})
    assert alarms(tmp_path) == alarms(first) == []


def test_an_empty_head_is_not_called_absent(tmp_path, path):
    (tmp_path / "config.json").write_text(json.dumps(UNTIED))
    assert alarms(save(path, BACKBONE | {"lm_head.weight": W[0, :0]})) == ["error empty-tensor"]


def test_a_trainers_wrapper_in_the_names_of_a_lora(tmp_path):
    module = "base_model.model.layers.0._checkpoint_wrapped_module.q_proj"
    halves = {f"{module}.lora_A.weight": weights((2, 8)), f"{module}.lora_B.weight": weights((8, 2))}
    assert alarms(save(tmp_path / "adapter_model.safetensors", halves)) == ["warning wrapper-prefix"]
