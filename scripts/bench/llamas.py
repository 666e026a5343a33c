"""Writes a Llama of random weights in BF16, with a shard for each layer: python llamas.py FOLDER WIDTH LAYERS [COPY]

COPY is a folder for the same model in 4 bits, as compressed-tensors packs it.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

GROUP = 128
GRID = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
PACKED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": GRID}},
    "ignore": ["lm_head"],
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = dict[str, torch.Tensor]


def shards(config: transformers.LlamaConfig) -> Iterator[Tensors]:
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    prefixes = [f"model.layers.{number}." for number in range(config.num_hidden_layers)]
    for prefix in (*prefixes, ("model.embed", "model.norm", "lm_head")):
        noise = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items() if name.startswith(prefix)}
        yield {name: (x / 100 + (x.ndim == 1)).bfloat16() for name, x in noise.items()}


def packed(tensors: Tensors) -> Tensors:
    result = {name: x for name, x in tensors.items() if "_proj" not in name}
    for name in tensors.keys() - result.keys():
        x = tensors[name].float()
        groups = x.view(len(x), -1, GROUP)
        scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
        codes = ((groups / scales).round().clamp(-8, 7) + 8).byte().view(len(x), -1)
        result[f"{name}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        result |= {f"{name}_scale": scales[..., 0].contiguous(), f"{name}_shape": torch.tensor(x.shape)}
    return result


def main(folder: str, width: str, layers: str, copy: str | None = None) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": int(width), "intermediate_size": int(width) * 43 // 16 // GROUP * GROUP}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=int(layers), architectures=["LlamaForCausalLM"])
    homes: dict[str, dict[str, str]] = {own: {} for own in (folder, copy) if own}
    for own in homes:
        config.quantization_config = PACKED if own == copy else None
        config.save_pretrained(own)
    for number, tensors in enumerate(shards(config), 1):
        name = f"model-{number:05}-of-{int(layers) + 1:05}.safetensors"
        for own, names in homes.items():
            save_file(stored := packed(tensors) if own == copy else tensors, Path(own, name))
            names |= dict.fromkeys(stored, name)
    for own, names in homes.items():
        Path(own, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))


if __name__ == "__main__":
    main(*sys.argv[1:])
