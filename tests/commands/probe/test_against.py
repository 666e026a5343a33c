"""`probe --against`"""

import re
import shutil
from copy import deepcopy
from shutil import copytree

import onnx
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file

import tensorcheck
from tests.chat_models import edit_json
from tests.commands.probe.copies import DOWN, OUT, edit_weights, faults, rounded, run_whole
from tests.files import gaps, run, run_json, save, weights
from tests.gguf_files import quantised, write_gguf
from tests.models import TEXT as TINY
from tests.ops.oracle import logits_kl

TEXT = "The ferry left the harbour a little after six, while the street lamps were still on."
GATE, UP = (DOWN.replace("down", name) for name in ("gate", "up"))
FAULTS = {
    "transposed": lambda tensors: {OUT: tensors[OUT].T},
    "permuted": lambda tensors: {DOWN: tensors[DOWN].flip(0)},
    "swapped": lambda tensors: {GATE: tensors[UP], UP: tensors[GATE]},
    "started again": lambda tensors: {DOWN: torch.randn(96, 192, generator=torch.Generator().manual_seed(1)) / 50},
    "rescaled": lambda tensors: {DOWN: tensors[DOWN] * 2},
}


def test_the_kl_is_that_of_the_two_whole_models(trained, copy, device):
    report = tensorcheck.probe(edit_weights(copy, rounded), against=trained, text=TEXT, device=device)
    wanted, own = (run_whole(folder, TEXT).logits.numpy() for folder in (trained, copy))
    assert report.passed
    assert report.kl.mean == pytest.approx(logits_kl(wanted, own).mean(), rel=1e-2)
    assert report.kl.top1_agreement == (wanted.argmax(-1) == own.argmax(-1)).mean()
    assert [layer.added_error > 0 for layer in report.layers] == [".layers." in layer.name for layer in report.layers]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_passes(trained, copy, dtype):
    edit_weights(copy, lambda tensors: {name: x.to(dtype) for name, x in tensors.items()})
    assert tensorcheck.probe(copy, against=trained, dtype=str(dtype).removeprefix("torch.")).passed


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_block_that_is_wrong_is_named(trained, copy, fault, is_rounded, device):
    edit_weights(edit_weights(copy, rounded) if is_rounded else copy, FAULTS[fault])
    assert faults(tensorcheck.probe(copy, against=trained, device=device)) == [("outputs-differ", "model.layers.2")]


def test_scales_that_were_moved_from_the_norms_into_the_matrices_pass(trained, copy):
    """AWQ does this, and to some blocks far more than to others."""

    def move(tensors):
        moved = {}
        for number, most in enumerate((1.2, 8, 1.2, 1.2)):
            block, scales = f"model.layers.{number}", torch.linspace(1, most, 96)
            moved |= {
                name: tensors[name] * scales for name in (f"{block}.mlp.{own}_proj.weight" for own in ("gate", "up"))
            }
            norm = f"{block}.post_attention_layernorm.weight"
            moved[norm] = tensors[norm] / scales
        return moved | rounded(tensors | moved, 8)

    assert tensorcheck.probe(edit_weights(copy, move), against=trained).passed


def test_a_lost_rope_base_shows_in_the_settings_and_in_the_run(trained, copy):
    edit_json(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    assert {rule for rule, _ in faults(tensorcheck.probe(copy, against=trained))} == {
        "settings-differ",
        "outputs-differ",
    }


def test_with_a_bound_only_that_counts(trained, copy):
    edit_weights(copy, FAULTS["rescaled"])
    mean = run_json("probe", copy, "--against", trained, "--max-mean", "inf")["kl"]["mean"]
    assert run("probe", copy, "--against", trained, "--max-mean", mean * 1.1).returncode == 0
    assert faults(tensorcheck.probe(copy, against=trained, max_mean=mean * 0.9)) == [("outputs-differ", None)]


def test_the_config_of_the_reference_stands_in(trained, tmp_path):
    tensors = load_file(trained / "model.safetensors")
    torch.save({f"module.{name}": torch.from_numpy(x) for name, x in tensors.items()}, tmp_path / "last.pt")
    report = tensorcheck.probe(tmp_path / "last.pt", against=trained)
    assert (report.passed, report.kl.mean) == (True, 0)


def test_a_reference_that_does_not_load_judges_nothing(trained, copy):
    report = tensorcheck.probe(trained, against=edit_weights(copy, lambda _: {DOWN: None}))
    assert report.verdict == "incomplete"
    assert "does not load" in gaps(report)[0]


@pytest.mark.parametrize("is_permuted", [True, False])
def test_a_gguf_file_is_unconverted(trained, tmp_path, is_permuted, device):
    """llama.cpp's converter interleaves the rows of q and k, and one that forgets to makes a wrong model."""
    import gguf

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4), {}
    for name, x in load_file(trained / "model.safetensors").items():
        rows = (
            x.reshape(4, 2, -1, 96).swapaxes(1, 2).reshape(x.shape)
            if is_permuted and re.search("[qk]_proj", name)
            else x
        )
        tensors[names.get_name(name, (".weight",))] = quantised(rows, "Q8_0") if x.ndim == 2 else x
    path = write_gguf(
        tmp_path / "model.gguf", tensors, metadata={"llama.block_count": 4, "llama.attention.head_count": 4}
    )
    report = tensorcheck.probe(path, against=trained, device=device)
    assert faults(report) == ([] if is_permuted else [("outputs-differ", "model.layers.0")])
    assert not is_permuted or 0 < report.kl.mean < 1e-3


@pytest.mark.parametrize("times", [0, 1, 2])
def test_a_merge_is_checked_by_its_behaviour(trained, copy, tmp_path, times, device):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(trained)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(trained), config).save_pretrained(
        tmp_path / "lora"
    )
    for _ in range(times):
        model = peft.PeftModel.from_pretrained(model, tmp_path / "lora").merge_and_unload()
    model.save_pretrained(copy)
    report = tensorcheck.probe(copy, against=trained, adapter=tmp_path / "lora", device=device)
    assert faults(report) == ([] if times == 1 else [("outputs-differ", "model.layers.0")])
    assert [layer.merged for layer in report.layers if layer.merged is not None] == pytest.approx([times] * 4, abs=0.1)


def test_a_nan_in_a_live_weight_that_does_not_run_fails():
    reference, model = (torch.nn.Sequential(torch.nn.PReLU()) for _ in range(2))
    reference.unused, model.unused = (torch.nn.Parameter(torch.tensor([1, x])) for x in (1.0, torch.nan))
    report = tensorcheck.probe(model, against=reference, inputs=torch.ones(1, 4))
    assert faults(report) == [("outputs-differ", "unused")]


def test_a_live_module_against_what_it_cannot_be_compared_with(trained, tmp_path):
    module = torch.nn.Linear(4, 4)
    for name in "first", "second":
        shutil.copytree(trained, tmp_path / "pair" / name)
    assert "the model has no such part" in gaps(tensorcheck.probe(tmp_path / "pair", against=module))
    weight = onnx.numpy_helper.from_array(module.weight.detach().numpy(), "weight")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], [weight])), tmp_path / "model.onnx")
    assert "ONNX graph is not run" in gaps(tensorcheck.probe(module, against=tmp_path / "model.onnx"))[0]


def test_a_tokenizer_that_adds_a_token_to_every_text(trained, copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    ends = tokenizers.processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 258)])
    tokenizer.backend_tokenizer.post_processor = ends
    tokenizer.add_tokens(["<a note that must not hide the error>"])
    tokenizer.save_pretrained(copy)
    assert ("tokenizer-differs", None) in faults(tensorcheck.probe(copy, against=trained))


def test_wrong_rows_that_the_inputs_do_not_reach(tmp_path):
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**TINY)).save_pretrained(tmp_path / "a")
    name = "embeddings.token_type_embeddings.weight"
    edit_weights(copytree(tmp_path / "a", tmp_path / "b"), lambda tensors: {name: tensors[name][[0, 0]]})
    assert faults(tensorcheck.probe(tmp_path / "b", against=tmp_path / "a")) == [("outputs-differ", "embeddings")]


def test_a_part_that_is_not_run_is_compared_by_its_weights(trained, copy, tmp_path):
    other = copytree(trained, tmp_path / "other")
    for seed, folder in enumerate((copy, other)):
        save(folder / "2_Dense/model.safetensors", {"linear.weight": weights((8, 96), seed=seed)})
    assert tensorcheck.probe(copy, against=copy).passed
    assert faults(tensorcheck.probe(copy, against=other)) == [("values-differ", None)]


class Detector(torch.nn.Module):
    def __init__(self, finish, classes=8):
        super().__init__()
        torch.manual_seed(0)
        self.boxes, self.classes, self.finish = torch.nn.Linear(8, 4), torch.nn.Linear(8, 8), finish
        self.classes.weight.data, self.classes.bias.data = self.classes.weight[:classes], self.classes.bias[:classes]

    def forward(self, x):
        return {"logits": self.classes(x), "boxes": self.finish(self.boxes(x))}


def test_every_output_of_a_live_module_counts():
    def passes(model):
        return tensorcheck.probe(model, against=Detector(torch.sigmoid), inputs=torch.eye(8)).passed

    assert passes(Detector(torch.sigmoid))
    assert not passes(Detector(torch.tanh))
    assert not passes(Detector(torch.sigmoid, classes=7))


def test_a_finding_that_is_ignored_does_not_end_the_comparison():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(6)))
    ported, inputs = deepcopy(model), torch.randn(8, 64)
    for block in 1, 4:
        ported[block][0].weight.data = ported[block][0].weight.data.T
    report = tensorcheck.probe(ported, against=model, inputs=inputs, ignore="outputs-differ:1")
    assert (faults(report), report.suppressed[0].count) == ([("outputs-differ", "4")], 1)
    assert tensorcheck.probe(ported, against=model, inputs=inputs, ignore="outputs-differ").passed
    ported[0][0].weight.data[0, 0] = torch.nan
    report = tensorcheck.probe(ported, against=model, inputs=inputs, ignore="bad-activation")
    assert faults(report) == [("outputs-differ", "0")]
