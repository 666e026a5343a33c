"""Weights against their config, on folders that transformers saves."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file, save_file

import tensorcheck
from scripts import architectures
from tests.chat_models import edit_json
from tests.encodings.test_schemes import FIXTURES
from tests.files import alarms, gaps, run, weights
from tests.gguf_files import write_gguf
from tests.servers import Web

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
KINDS = "llama gpt2 bert t5 bart whisper mixtral deepseek_v3 gemma3 qwen2_vl clip vit mamba2 jamba modernbert wav2vec2"
KINDS += " UNet2DConditionModel FluxTransformer2DModel"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("models")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **SIZES)).save_pretrained(
        top / "llama"
    )
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=4, **SIZES)
    transformers.MixtralForCausalLM(config).save_pretrained(top / "mixtral")
    return top


@pytest.fixture
def folder(saved, tmp_path):
    def copy_of(kind="llama", drop=None, **changes):
        shutil.rmtree(tmp_path / kind, ignore_errors=True)
        copy = shutil.copytree(saved / kind, tmp_path / kind)
        config = json.loads((copy / "config.json").read_text()) | changes
        (copy / "config.json").write_text(
            json.dumps({key: value for key, value in config.items() if value is not None})
        )
        tensors = load_file(saved / kind / "model.safetensors")
        save_file({name: x for name, x in tensors.items() if not drop or drop not in name}, copy / "model.safetensors")
        return copy

    return copy_of


def problems(target, **options):
    return [(f.severity, f.rule, f.problem) for f in tensorcheck.scan(target, header_only=True, **options).findings]


def test_layers_whose_matrices_were_flattened(folder):
    file = (copy := folder()) / "model.safetensors"
    save_file({name: x.flatten() if ".layers." in name else x for name, x in load_file(file).items()}, file)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(copy)
    ((severity, rule, problem),) = problems(copy)
    assert (severity, rule, "have no matrix" in problem) == ("error", "config-mismatch", True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS.split())
def test_an_architecture_passes_whole_and_fails_damaged(kind):
    model = architectures.build(kind)
    assert architectures.alarms(model) == []
    for damage in architectures.DAMAGES.values():
        if broken := damage(model):
            (finding,) = architectures.alarms(broken)
            assert finding.severity == "error"
            assert finding.rule == ("wrapper-prefix" if "`module.`" in finding.problem else "config-mismatch")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"num_hidden_layers": 6}, "num_hidden_layers 6, but the weights have layers 0 to 3 in model.layers"),
        ({"drop": ".layers.2."}, "num_hidden_layers 4, but the weights have layers 0 to 1, 3 in model.layers"),
        ({"drop": ".layers."}, "num_hidden_layers 4, but the weights have no numbered layers"),
        ({"vocab_size": 100}, "vocab_size 100, but it has 96 rows"),
        ({"drop": "embed_tokens"}, "vocab_size 96, but the weights have no embedding"),
        ({"hidden_size": 64}, "hidden_size 64, but its shape is [32]"),
        ({"num_key_value_heads": 4}, "num_key_value_heads 4, but its shape is [16, 32], and it should have 32 rows"),
        ({"head_dim": 6}, "num_attention_heads 4, but its shape is [32, 32], and it should have 24 columns"),
        ({"intermediate_size": 64}, "intermediate_size 64, but its shape is [32, 48]"),
        ({"intermediate_size": 24}, "intermediate_size 24, but its shape is [32, 48]"),
        ({"intermediate_size": 96}, "intermediate_size 96, but its shape is [32, 48]"),
        ({"num_attention_heads": 2}, "num_attention_heads 2, but its shape is [32, 32], and it should have 16 columns"),
        ({"layer_types": ["full_attention"] * 3}, "num_hidden_layers 4, but layer_types of length 3"),
        ({"hidden_size": "32"}, 'hidden_size "32", where the loader takes only an integer'),
        ({"num_hidden_layers": 4.0}, "num_hidden_layers 4.0, where the loader takes only an integer"),
        ({"kind": "mixtral", "num_local_experts": 8}, "num_local_experts 8, but the weights have experts 0 to 3"),
        (
            {"kind": "mixtral", "drop": "1.block_sparse_moe.experts.2"},
            "num_local_experts 4, but the weights have experts 0 to 1, 3",
        ),
    ],
)
def test_what_transformers_cannot_load_is_one_error_that_gives_both_sides(folder, changes, problem):
    ((severity, rule, said),) = problems(model := folder(**changes))
    assert (severity, rule, said.startswith(f"config.json has {problem}")) == ("error", "config-mismatch", True), said
    try:
        _, loaded = transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
    except (RuntimeError, StrictDataclassError):
        return
    assert loaded["missing_keys"]


def test_more_layers_are_a_warning_unless_the_config_explains_them(folder):
    assert alarms(folder(num_hidden_layers=3)) == ["warning config-mismatch"]
    assert alarms(folder(num_hidden_layers=3, num_nextn_predict_layers=1)) == []


def test_each_modality_may_have_its_own_experts(folder):
    assert alarms(folder("mixtral", num_local_experts=2, moe_intermediate_size=[48, 48])) == []
    assert alarms(folder("mixtral", num_local_experts=2)) == ["error config-mismatch"]


def test_only_stated_sizes_are_compared(folder):
    assert alarms(folder(drop="embed_tokens", vocab_size=None)) == []
    assert alarms(folder(head_dim=None, num_attention_heads=8, num_key_value_heads=4)) == []


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("llama", "model.layers.0.mlp.down_proj.weight"),
        ("llama", "model.layers.2.self_attn.k_proj.weight"),
        ("llama", "model.layers.3.self_attn.v_proj.weight"),
        ("llama", "model.layers.3.input_layernorm.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
    ],
)
def test_a_layer_or_an_expert_that_lacks_a_tensor(folder, kind, lost):
    assert [(f.rule, f.tensor) for f in tensorcheck.scan(folder(kind, lost)).findings] == [("missing-sibling", lost)]


def test_the_report_says_what_was_compared(folder):
    model = folder()
    assert "compared with config.json: layers, vocabulary, width, heads, MLP width" in run("scan", model).stdout
    (model / "config.json").write_text('{"blocks_in_all": 9}')
    report = tensorcheck.scan(model)
    assert (report.passed, report.checkpoints[0].compared) == (True, ())
    assert "no known setting" in report.not_checked[0].reason


def test_a_selection_raises_no_alarm_about_the_rest(folder):
    assert alarms(folder(), include="*.layers.1.*") == []


def test_a_tied_head_that_differs(folder):
    model = folder(tie_word_embeddings=True)
    assert alarms(model) == ["warning untied-head"]
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    for dtype in torch.float32, torch.bfloat16:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].to(dtype, copy=True)
        save_file(tensors, model / "model.safetensors")
        assert alarms(model) == []


def test_quantisation_that_only_one_side_knows_of(folder, tmp_path):
    assert "declares gptq" in problems(folder(quantization_config={"quant_method": "gptq", "bits": 4}))[0][2]
    shutil.copy(FIXTURES / "awq-4bit-g32/model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "no quantization_config" in problems(tmp_path / "model.safetensors")[0][2]


def test_other_formats(folder, tmp_path):
    model = folder(num_hidden_layers=5)
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    assert alarms(model / "pytorch_model.bin") == ["error config-mismatch"]
    tensors = {f"blk.{i}.attn_q.weight": weights((8, 8)) for i in range(2)} | {"token_embd.weight": weights((5, 8))}
    for layers, words, expected in (2, 5, []), (3, 5, ["error config-mismatch"]), (2, 6, ["error config-mismatch"]):
        metadata = {"llama.block_count": layers, "llama.embedding_length": 8, "tokenizer.ggml.tokens": ["a"] * words}
        assert alarms(write_gguf(tmp_path / "m.gguf", tensors, metadata=metadata)) == expected


@pytest.mark.parametrize(("status", "verdict"), [(None, "fail"), (503, "incomplete"), (403, "pass"), (404, "pass")])
@pytest.mark.usefixtures("waits")
def test_a_config_that_cannot_be_fetched(folder, status, verdict):
    def meddle(reply):
        if status and reply.path.endswith("/config.json"):
            reply.status = status

    with Web() as web:
        web.files, web.meddle = {file.name: file.read_bytes() for file in folder(vocab_size=9).iterdir()}, meddle
        report = tensorcheck.scan(f"{web.url}/model.safetensors", header_only=True)
        web.shutdown()
    assert (report.verdict, len(gaps(report))) == (verdict, int(status == 503))


@pytest.mark.parametrize("value", [None, "x", [], {}, -1, 0, True, 10**30, 1.5, [[]], {"a": []}])
def test_any_value_of_any_key_gives_a_verdict(folder, value):
    model = folder("mixtral")
    config = json.loads((model / "config.json").read_text())
    for key in *config, "text_config", "quantization_config", "depths", "decoder_layers":
        (model / "config.json").write_text(json.dumps(config | {key: value}))
        assert tensorcheck.scan(model, header_only=True).verdict in ("pass", "fail")


@pytest.mark.parametrize(
    "kind",
    [
        "convbert",
        "glm4v_vision",
        "gte",
        "lilt",
        "mask2former",
        "mobilebert",
        "moshi",
        "recurrent_gemma",
        "AutoencoderKLLTX2Video",
        "I2VGenXLUNet",
        "StableCascadeUNet",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_architecture_with_conventions_of_its_own_passes(kind):
    assert architectures.alarms(architectures.build(kind)) == []


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("model.", "base_model.model.model.", "config-mismatch"),
        ("q_proj.", "q_proj.base_layer.", "config-mismatch"),
        (".mlp.", "._checkpoint_wrapped_module.mlp.", "config-mismatch"),
        ("model.", "model._orig_mod.", "wrapper-prefix"),
    ],
)
def test_names_that_the_loader_will_not_match(folder, old, new, rule):
    file = folder() / "model.safetensors"
    save_file({name.replace(old, new): x for name, x in load_file(file).items()}, file)
    assert alarms(file.parent) == [f"error {rule}"]
    assert transformers.AutoModelForCausalLM.from_pretrained(file.parent, output_loading_info=True)[1]["missing_keys"]


def test_the_report_names_only_what_was_held_to_the_config(folder):
    def compared(model):
        return [checkpoint.compared for checkpoint in tensorcheck.scan(model).checkpoints]

    assert compared(folder()) == [("config.json: layers, vocabulary, width, heads, MLP width, biases",)]
    assert compared(folder(head_dim=None)) == [
        ("config.json: layers, vocabulary, width, heads' ratio, MLP width, biases",)
    ]
    file = folder() / "model.safetensors"
    save_file({f"base_model.model.{name}": x for name, x in load_file(file).items()}, file)
    assert compared(file.parent) == [()]


def test_a_tied_model_may_store_only_its_head(folder):
    assert alarms(folder(drop="embed_tokens", tie_word_embeddings=True)) == []


@pytest.mark.parametrize(("count", "expected"), [(3, []), (4, ["error config-mismatch"])])
def test_gguf_may_leave_out_its_prediction_layers(tmp_path, count, expected):
    tensors = {f"blk.{n}.attn_q.weight": weights((8, 8), seed=n) for n in range(2)}
    metadata = {"llama.block_count": count, "llama.nextn_predict_layers": 1}
    assert alarms(write_gguf(tmp_path / "model.gguf", tensors, metadata=metadata)) == expected


def test_a_single_number_in_the_place_of_a_matrix(folder):
    file = folder() / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    odd = {f"model.layers.{layer}.self_attn.o_proj.weight": torch.ones(()) for layer in (1, 2, 3)}
    save_file(tensors | odd, file)
    assert alarms(file.parent) == ["error config-mismatch"]


@pytest.mark.parametrize("shape", [(), (32,), (32, 32, 1)])
def test_another_rank_in_the_place_of_one_matrix_that_no_setting_describes(folder, shape):
    file = folder() / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    tensors |= {f"model.layers.{layer}.mixer.weight": torch.randn(32, 32) / 50 for layer in range(4)}
    save_file(tensors, file)
    assert alarms(file.parent) == []
    save_file(tensors | {"model.layers.2.mixer.weight": torch.randn(shape) / 50}, file)
    assert alarms(file.parent) == ["error config-mismatch"]


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("bert", {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}, "max_position_embeddings"),
        ("gpt2", {"n_embd": 24, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}, "n_positions"),
        ("t5", {"d_model": 24, "d_ff": 32, "num_layers": 2}, "num_layers"),
        ("t5", {"d_model": 24, "d_ff": 32, "num_layers": 2}, "num_decoder_layers"),
    ],
)
def test_positions_or_the_layers_of_one_side_that_were_doubled(tmp_path, kind, settings, key):
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert alarms(tmp_path) == []
    edit_json(tmp_path / "config.json", **{key: 2 * getattr(config, key)})
    assert alarms(tmp_path) == ["error config-mismatch"]


def test_a_trainers_save_under_the_loaders_name(tmp_path):
    config = transformers.BertConfig(vocab_size=100, hidden_size=24, intermediate_size=32, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    torch.save({"state_dict": transformers.BertModel(config).state_dict()}, file := tmp_path / "model.pt")
    assert alarms(tmp_path) == []
    file.rename(tmp_path / "pytorch_model.bin")
    assert alarms(tmp_path) == ["error config-mismatch"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("distilbert", {"hidden_dim": 1024}),
        ("t5", {"d_kv": 32}),
        ("t5", {"relative_attention_num_buckets": 64}),
        ("vit", {"patch_size": 32}),
        ("vit", {"image_size": 384}),
        ("vit", {"image_size": 208}),
        ("vit", {"num_channels": 1}),
        ("clip_vision_model", {"image_size": 336}),
        ("bert", {"type_vocab_size": 1}),
        ("whisper", {"max_target_positions": 1024}),
    ],
)
def test_a_key_that_changes_one_axis(kind, changes):
    config, shapes = architectures.build(kind)
    assert architectures.shapes_for(config | changes) != shapes
    assert [f.rule for f in architectures.alarms(architectures.Model(config | changes, shapes))] == ["config-mismatch"]


def test_patches_whose_channels_come_last():
    config, shapes = architectures.build("vit")
    as_in_mlx = {name: [*shape[:1], *shape[2:], *shape[1:2]] for name, shape in shapes.items() if len(shape) == 4}
    assert architectures.alarms(architectures.Model(config, shapes | as_in_mlx)) == []


def test_patches_that_are_cut_from_a_backbones_features():
    config, shapes = architectures.build("swin2sr")
    assert shapes["embeddings.patch_embeddings.projection.weight"][1] != config["num_channels"]
    assert architectures.alarms(architectures.Model(config, shapes)) == []


@pytest.mark.parametrize(
    ("kind", "key"),
    [("llama", "attention_bias"), ("llama", "mlp_bias"), ("vit", "qkv_bias"), ("qwen2", "attention_bias")],
)
@pytest.mark.parametrize("is_set", [True, False])
def test_a_switch_for_biases_fails_if_the_loader_heeds_it(tmp_path, kind, key, is_set):
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=4, **SIZES, **{key: is_set})
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert problems(tmp_path) == []
    edit_json(tmp_path / "config.json", **{key: not is_set})
    _, loaded = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    is_heeded = bool(loaded["missing_keys"] or loaded["unexpected_keys"])
    assert is_heeded == (kind != "qwen2")
    assert [(severity, key in said) for severity, _, said in problems(tmp_path)] == [("error", True)] * is_heeded


def test_a_perceiver_is_held_to_the_width_of_its_latents():
    config = architectures.build("perceiver").config | {"d_model": 704, "d_latents": 512}
    config |= {"num_cross_attention_heads": 1, "architectures": ["PerceiverForMultimodalAutoencoding"]}
    shapes = architectures.shapes_for(config)
    assert architectures.alarms(architectures.Model(config, shapes)) == []
    assert len(architectures.alarms(architectures.Model(config | {"d_latents": 640}, shapes))) == 1


def test_a_model_whose_norms_come_last_needs_no_final_one():
    config = architectures.build("opt").config | {"do_layer_norm_before": False}
    shapes = architectures.shapes_for(config)
    assert "model.decoder.final_layer_norm.weight" not in shapes
    assert architectures.alarms(architectures.Model(config, shapes)) == []


@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
@pytest.mark.parametrize("labels", [None, {"0": "A"}])
def test_labels_of_another_number(tmp_path, kind, labels):
    config = transformers.AutoConfig.for_model(kind, num_labels=3, **SIZES)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    assert problems(tmp_path) == []
    edit_json(tmp_path / "config.json", "id2label", "label2id", **({"id2label": labels} if labels else {}))
    assert [rule for _, rule, _ in problems(tmp_path)] == ["config-mismatch"]
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)


@pytest.mark.parametrize("prefix", ["pretrained_model.", "policy.", "language_model.", "llama.", "model."])
def test_a_prefix_fails_if_the_loader_does_not_strip_it(folder, prefix):
    file = (model := folder()) / "model.safetensors"
    save_file({prefix + name: x.clone() for name, x in load_file(file).items()}, file)
    _, loaded = transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
    assert alarms(model) == (["error config-mismatch"] if loaded["missing_keys"] else [])
    edit_json(model / "config.json", architectures=["PolicyOfMyOwn"])
    assert alarms(model) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "norm"),
    [
        ("llama", "model.norm."),
        ("gpt2", "ln_f"),
        ("t5", "decoder.final_"),
        ("mamba2", "norm_f"),
        ("opt", "decoder.final_"),
    ],
)
def test_a_lost_final_norm(kind, norm):
    config, shapes = architectures.build(kind)
    rest = {name: shape for name, shape in shapes.items() if norm not in name}
    (finding,) = architectures.alarms(architectures.Model(config, rest))
    assert "the final norm" in finding.problem


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("reply", [{"error": "Entry not found"}, {"Code": 404, "Message": "No", "RequestId": "1"}])
def test_an_error_reply_in_place_of_a_config(folder, name, reply):
    ((model := folder()) / name).write_text(json.dumps(reply))
    assert alarms(model) == ["error bad-config"]
    assert alarms(folder(**reply)) == []
