"""The line with which `show` says what a file is."""

import json

import pytest
import torch

from tests.archives import write_archive
from tests.files import pack, run, run_json, save, weights
from tests.gguf_files import quantised, write_gguf

X = weights((32, 32), "BF16")
LAYERS = {
    f"model.layers.{n}.{part}.weight": X for n in range(3) for part in ("self_attn.q_proj", "post_attention_layernorm")
}


def lora(*targets):
    halves = {"lora_A": weights((16, 32)), "lora_B": weights((32, 16))}
    return {f"layers.{n}.{own}.{half}.weight": x for n in range(2) for own in targets for half, x in halves.items()}


def first_line(path):
    line = run("show", path).stdout.splitlines()[0]
    assert run_json("show", path)["kind"] == line
    return line


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"x": X}, ""),
        (LAYERS, ": a Llama-style transformer of 3 layers in BF16"),
        (lora("self_attn.q_proj", "self_attn.v_proj"), ": a LoRA of rank 16 for 4 attention layers"),
        (lora("mlp.up_proj"), ": a LoRA of rank 16 for 2 layers"),
        ({"state.0.exp_avg": X, "state.0.exp_avg_sq": X}, ": Adam's state"),
    ],
)
def test_the_tensors_tell_whatever_the_name(tmp_path, tensors, words):
    assert first_line(save(tmp_path / "download (3)", tensors)) == f"A safetensors file{words}"


def test_a_config_names_the_family_also_in_an_archive(tmp_path):
    members = {"model.safetensors": pack(LAYERS), "config.json": json.dumps({"model_type": "qwen3"}).encode()}
    line = first_line(write_archive(tmp_path / "a.zip", members))
    assert line == "A safetensors file in a.zip: a Qwen3 of 3 layers in BF16"


def test_gguf_names_its_mix_of_types(tmp_path):
    tensors = {f"blk.{n}.ffn_up.weight": quantised(weights((32, 32)), "Q4_0") for n in range(2)}
    path = write_gguf(tmp_path / "blob", tensors, metadata={"general.file_type": 15})
    assert first_line(path) == "A GGUF file: a Llama of 2 layers in Q4_K_M"


def test_a_model_with_its_optimizer(tmp_path):
    optimizer = torch.optim.Adam((model := torch.nn.Linear(3, 4)).parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    assert first_line(tmp_path / "last.pt") == "A PyTorch file: a model with Adam's state"
