"""`probe` of one model."""

import json
import math
import shutil

import onnx
import pytest
import torch
import torch.distributed.checkpoint
import transformers
from safetensors.torch import load_file

import tensorcheck
from tests import models
from tests.chat_models import TEXT_END, TURN_END, edit_json, llama, save_chat_model
from tests.commands.probe.copies import DOWN, SIZES, edit_weights, faults, run_whole
from tests.files import assert_refused, gaps, run, run_json, run_without
from tests.servers import Web

TEXT = "The ferry left the harbour a little after six, while the street lamps"


def test_the_loss_and_the_peaks_are_those_of_the_whole_model(trained, device):
    report = tensorcheck.probe(trained, text=TEXT, device=device)
    assert report.passed
    assert report.loss == pytest.approx(run_whole(trained, TEXT).loss.item(), rel=1e-3)
    assert report.guessing == math.log(259)
    blocks = [f"model.layers.{number}" for number in range(4)]
    assert [layer.name for layer in report.layers if "rotary" not in layer.name] == [
        *("model.embed_tokens", *blocks, "model.norm", "lm_head")
    ]
    peak = run_whole(trained, TEXT).logits.abs().max().item()
    assert (report.layers[-1].peak, report.layers[-1].headroom) == pytest.approx((peak, 65504 / peak), rel=1e-3)


@pytest.mark.parametrize("form", ["bin", "pt with a wrapper", "shards", "distributed"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_format_gives_the_same_loss(trained, copy, form):
    tensors = load_file(trained / "model.safetensors")
    (copy / "model.safetensors").unlink()
    if form == "bin":
        torch.save(
            {name: x.T.contiguous().T if x.ndim == 2 else x for name, x in tensors.items()}, copy / "pytorch_model.bin"
        )
    elif form == "pt with a wrapper":
        torch.save({"model": tensors, "step": 7}, copy / "last.pt")
    elif form == "shards":
        transformers.AutoModelForCausalLM.from_pretrained(trained).save_pretrained(copy, max_shard_size="300KB")
    else:
        torch.distributed.checkpoint.save(tensors, checkpoint_id=copy)
    report = tensorcheck.probe(copy)
    assert report.passed, report
    assert report.loss == pytest.approx(tensorcheck.probe(trained).loss, rel=1e-5)


def test_at_a_url(trained):
    with Web() as web:
        web.files |= {f"model/{path.name}": path.read_bytes() for path in trained.iterdir()}
        remote = tensorcheck.probe(f"{web.url}/model/model.safetensors")
        web.shutdown()
    assert remote.passed
    assert remote.loss == tensorcheck.probe(trained).loss


def test_a_model_that_was_never_trained_is_gibberish(tmp_path):
    assert faults(tensorcheck.probe(save_chat_model(tmp_path))) == [("gibberish", None)]


def test_another_tokenizer_is_gibberish(copy):
    document = json.loads((copy / "tokenizer.json").read_text("utf-8"))
    document["model"]["vocab"] = {token: (n * 7 + 3) % 256 for token, n in document["model"]["vocab"].items()}
    (copy / "tokenizer.json").write_text(json.dumps(document))
    assert faults(tensorcheck.probe(copy)) == [("gibberish", None)]


def test_without_a_tokenizer_the_loss_is_listed_as_not_checked(tmp_path):
    llama().save_pretrained(tmp_path)
    report = tensorcheck.probe(tmp_path)
    assert (report.passed, report.loss) == (True, None)
    assert [gap.reason for gap in report.not_checked] == ["its loss: it has no tokenizer"]


def test_finite_weights_that_overflow_only_in_f16(tmp_path, device):
    model = llama(**SIZES)
    for projection in (model.model.layers[2].mlp.gate_proj, model.model.layers[2].mlp.up_proj):
        projection.weight.data *= 3000
    model.save_pretrained(tmp_path)
    sound = tensorcheck.probe(tmp_path, device=device)
    assert sound.passed
    assert min(sound.layers, key=lambda layer: layer.headroom).name == "model.layers.2"
    assert faults(tensorcheck.probe(tmp_path, dtype="fp16", device=device)) == [
        ("bad-activation", "model.layers.2.mlp")
    ]


def test_a_nan_that_the_text_does_not_reach_fails(copy):
    name = "model.embed_tokens.weight"
    edit_weights(copy, lambda tensors: {name: tensors[name].index_fill(0, torch.tensor([200]), math.nan)})
    assert faults(tensorcheck.probe(copy)) == [("nan", name)]


@pytest.mark.parametrize(
    ("change", "severity"),
    [
        (lambda tensors: {DOWN: None}, "error"),
        (lambda tensors: {DOWN: None, DOWN.replace("down", "out"): tensors[DOWN]}, "error"),
        (lambda tensors: {DOWN: tensors[DOWN].T}, "error"),
        (lambda tensors: {DOWN.replace("weight", "bias"): torch.ones(96)}, "warning"),
        (lambda tensors: {"score.weight": tensors[DOWN][:2, :96]}, None),
    ],
)
def test_the_loader_says_what_is_missing_misshapen_or_unused(copy, change, severity):
    report = tensorcheck.probe(edit_weights(copy, change))
    assert [found.severity for found in report.findings if found.rule == "load-mismatch"] == [severity] * bool(severity)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    _, said = transformers.AutoModelForCausalLM.from_pretrained(copy, **options)
    assert report.passed == (not said["missing_keys"] and not said["mismatched_keys"])


def test_the_token_that_ends_an_answer_must_stop_the_model(trained, copy):
    ending = tensorcheck.probe(trained).ending
    assert (ending.token, ending.id, ending.stops) == ("<|im_end|>", TURN_END, True)
    for name in ("config.json", "generation_config.json"):
        edit_json(copy / name, eos_token_id=TEXT_END)
    edit_json(copy / "tokenizer_config.json", eos_token="<|endoftext|>")
    report = tensorcheck.probe(copy)
    assert (faults(report), report.ending.stops) == ([("eos-mismatch", None)], False)


def test_a_template_that_raises_is_a_finding(copy):
    (copy / "chat_template.jinja").write_text("{{ messages[0].content.absent.more }}")
    assert faults(tensorcheck.probe(copy)) == [("bad-template", None)]


@pytest.mark.parametrize("build", models.ARCHITECTURES, ids=lambda build: build.__name__)
def test_each_kind_of_model_runs_by_itself_and_agrees_with_itself_in_memory(build, tmp_path, device):
    model, _ = build()
    model.save_pretrained(tmp_path)
    report = tensorcheck.probe(tmp_path, against=model.to(device), device=device)
    assert (report.passed, report.architecture) == (True, type(model).__name__)
    assert report.output_error < 1e-5
    assert model.training


def test_a_speech_model(tmp_path):
    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 50}
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **heads)).save_pretrained(tmp_path)
    report = tensorcheck.probe(tmp_path)
    assert report.passed
    assert "input_features [1, 80, 100]" in report.inputs
    assert {"model.encoder.layers.1", "model.decoder.layers.1"} <= {layer.name for layer in report.layers}


def test_any_module_runs_on_given_inputs():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    before = torch.get_rng_state()
    assert tensorcheck.probe(model, inputs=torch.ones(1, 4)).passed
    assert torch.equal(before, torch.get_rng_state())
    model[1].weight.data[0, 0] = math.inf
    assert faults(tensorcheck.probe(model, inputs=(torch.ones(1, 4),))) == [("bad-activation", "1")]
    assert "it does not run" in gaps(tensorcheck.probe(model, inputs={"input": torch.ones(1, 5)}))[0]
    with pytest.raises(TypeError, match="inputs="):
        tensorcheck.probe(model)


@pytest.mark.parametrize("model_type", ["llama", "our_own"])
def test_no_code_of_the_checkpoint_runs(copy, tmp_path, model_type):
    (copy / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    edit_json(copy / "config.json", auto_map=classes, architectures=["Model"], model_type=model_type)
    assert_refused(run("probe", copy), "code of its own")
    edit_json(copy / "config.json", architectures=["LlamaForCausalLM"], model_type="llama")
    edit_json(copy / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "modeling.Tokenizer"]})
    assert run("probe", copy).returncode == 0
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_run_exits_2_with_the_reason(copy, tmp_path):
    alone = shutil.copy(copy / "model.safetensors", tmp_path / "alone.safetensors")
    assert_refused(run("probe", alone), "no config.json")
    assert_refused(run("probe", copy, "--dtype", "int8"), "F32, BF16 or F16")
    assert_refused(run("probe", copy, "--max-mean", 1), "--against")
    assert_refused(run_without("torch", "probe", copy), "[probe]")
    edit_json(copy / "config.json", model_type="our_own")
    assert_refused(run("probe", copy), "does not know the type `our_own`")


def test_a_text_as_windows_saves_it(trained, tmp_path):
    (tmp_path / "text.txt").write_bytes(f"\ufeff{TEXT}\r\nwere on".encode())
    report = run_json("probe", trained, "--text", tmp_path / "text.txt")
    assert report["loss"] == tensorcheck.probe(trained, text=f"{TEXT}\nwere on").loss
    assert report["inputs"] == f"{len(TEXT) + 8} tokens of the given text"


@pytest.mark.parametrize(("operator", "verdict"), [("Relu", "pass"), ("Unheard", "fail")])
def test_a_graph_goes_to_the_checker_of_onnx(tmp_path, operator, verdict):
    weight = onnx.numpy_helper.from_array(torch.ones(4).numpy(), "weight")
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4])
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["weight"], ["y"])], "g", [], [output], [weight])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx")
    assert tensorcheck.probe(tmp_path / "model.onnx").verdict == verdict


def test_a_model_that_was_not_run_does_not_pass_by_ignoring_the_cause(copy):
    edit_weights(copy, lambda tensors: {DOWN: None})
    assert tensorcheck.probe(copy).verdict == "fail"
    assert gaps(tensorcheck.probe(copy, ignore="load-mismatch")) == ["it was not run, since it does not load"]
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert tensorcheck.probe(copy).verdict == "fail"
    assert gaps(tensorcheck.probe(copy, ignore="truncated")) == ["no model could be run"]


def test_a_text_that_cannot_be_read_is_named(trained, tmp_path):
    assert_refused(run("probe", trained, "--text", tmp_path / "none.txt"), "none.txt: no such file")
