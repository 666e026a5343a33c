"""Ways to change a copy of a model, and to say what a probe found."""

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 4, "max_position_embeddings": 130}
DOWN = "model.layers.2.mlp.down_proj.weight"
OUT = "model.layers.2.self_attn.o_proj.weight"


def edit_weights(folder, change):
    """`change` takes the tensors, and gives those that are to replace them. None removes one."""
    path = next(folder.glob("*.safetensors"))
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    changed = {name: x.contiguous().clone() for name, x in (tensors | change(tensors)).items() if x is not None}
    save_file(changed, path, {"format": "pt"})
    return folder


def rounded(tensors, bits=5):
    def to_the_grid(x):
        step = x.abs().amax(1, keepdim=True) / 2 ** (bits - 1)
        return (x / step).round() * step

    return {name: to_the_grid(x) for name, x in tensors.items() if x.ndim == 2 and "layers" in name}


def faults(report):
    """Gives the errors and warnings, each with its place."""
    return [(found.rule, found.tensor) for found in report.findings if found.severity != "note"]


def run_whole(folder, text):
    """Runs a model as the library does, with all of it in memory."""
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids)
