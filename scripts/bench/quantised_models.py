"""Writes a Llama of random quantised weights, for a benchmark: python quantised_models.py KIND FOLDER [LAYERS]

KIND is a block type of GGUF, `GPTQ`, `AWQ`, `NF4`, `NVFP4`, `MXFP6`, `FP8` or `BF16`. `NVFP4_GGUF` has a scale beside
each weight. Without LAYERS it takes about 4 GB.
"""

import functools
import json
import math
import os
import sys

import gguf
import ml_dtypes
import numpy as np

WIDTH, INNER, VOCABULARY, HEADS = 4096, 11008, 4096, 32
SHAPES = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
SHAPES |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
NAMES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float16": "F16",
    "float32": "F32",
    "uint8": "U8",
    "int32": "I32",
}
CONFIGS = {
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "NF4": {"quant_method": "bitsandbytes"},
    "NVFP4": {"quant_method": "modelopt", "group_size": 16},
    "MXFP6": {"quant_method": "compressed-tensors", "num_bits": 6},
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
SCALE_BYTES = {"Q4_K": (0, 2), "Q6_K": (208,)}  # where the F16 scales lie in a block, if not at its start
RANDOM = np.random.default_rng(0)


def noise(*shape: int, spread: float = 0.02) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(spread)


def scales(*shape: int) -> np.ndarray:
    return RANDOM.uniform(0.002, 0.004, shape).astype(np.float32)


def words(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 1 << 32, shape, np.uint32).view(np.int32)


@functools.cache
def stored(kind: str, rows: int, columns: int) -> dict[str, np.ndarray]:
    """Gives one layer's tensors by their endings."""
    groups = {"scales": scales(columns // 128, rows).astype(np.float16), "qzeros": words(columns // 128, rows // 8)}
    nibbles = words(rows, columns // 8).view(np.uint8)
    match kind:
        case "GPTQ":
            return groups | {"qweight": words(columns // 8, rows), "g_idx": np.arange(columns, dtype=np.int32) // 128}
        case "AWQ":
            return groups | {"qweight": words(columns, rows // 8)}
        case "NF4":
            state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [rows, columns]}).encode()
            return {
                "weight": nibbles.reshape(-1, 1),
                "weight.absmax": scales(rows * columns // 64),
                "weight.quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
                "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
            }
        case "NVFP4":
            block_scales = (scales(rows, columns // 16) * 1e5).astype(ml_dtypes.float8_e4m3fn)
            return {"weight": nibbles, "weight_scale": block_scales, "weight_scale_2": scales(1) / 100}
        case "MXFP6":
            codes, exponents = (
                words(rows, columns * 6 // 32),
                RANDOM.integers(118, 121, (rows, columns // 32), np.uint8),
            )
            return {"weight_packed": codes.view(np.uint8), "weight_scale": exponents}
        case "NVFP4_GGUF":
            steps = RANDOM.integers(100, 120, (rows * columns // 64, 4), np.uint8)
            return {"weight": np.hstack([steps, nibbles.reshape(-1, 32)]).reshape(rows, -1), "scale": scales(1) / 100}
        case "FP8":
            codes = noise(rows, columns, spread=50).astype(ml_dtypes.float8_e4m3fn)
            return {"weight": codes, "weight_scale_inv": scales(rows // 128, columns // 128)}
        case "BF16":
            return {"weight": noise(rows, columns).astype(ml_dtypes.bfloat16)}
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = RANDOM.integers(0, 256, (rows * columns // values, size), np.uint8)
    for start in SCALE_BYTES.get(kind, (0,)):
        blocks[:, start : start + 2] = (scales(len(blocks), 1) / 10).astype(np.float16).view(np.uint8)
    if kind == "Q4_K":  # the lows of real weights centre them on 0
        blocks[:, 2:4] = (blocks[:, :2].copy().view(np.float16) * np.float16(7.5)).view(np.uint8)
    return {"weight": blocks.reshape(rows, -1)}


def type_of(kind: str, name: str) -> str:
    """Q4_K_M is a mix, which keeps more bits in some tensors."""
    if kind != "Q4_K_M":
        return kind.removesuffix("_GGUF")
    return "Q6_K" if "v_proj" in name or "down_proj" in name else "Q4_K"


def model(kind: str, layers: int) -> dict[str, np.ndarray]:
    tensors = {"model.embed_tokens.weight": noise(VOCABULARY, WIDTH).astype(np.float16)}
    if kind == "Q4_K_M":
        tensors["model.embed_tokens.weight"] = stored("Q4_K", VOCABULARY, WIDTH)["weight"]
    tensors["model.norm.weight"] = gain = 1 + noise(WIDTH)
    for layer in (f"model.layers.{i}" for i in range(layers)):
        tensors |= {f"{layer}.{name}_layernorm.weight": gain for name in ("input", "post_attention")}
        for name, shape in SHAPES.items():
            parts = stored(type_of(kind, name) if kind == "Q4_K_M" else kind, *shape)
            tensors |= {f"{layer}.{name}.{ending}": x for ending, x in parts.items()}
    return tensors


def write_safetensors(kind: str, tensors: dict[str, np.ndarray]) -> None:
    header, size = {}, 0
    for name, x in tensors.items():
        start, size = size, size + x.nbytes
        header[name] = {"dtype": NAMES[x.dtype.name], "shape": x.shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open("model.safetensors", "wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(x.view(np.uint8) for x in tensors.values())])
    with open("config.json", "w") as file:
        json.dump({"quantization_config": CONFIGS[kind]} if kind in CONFIGS else {}, file)


def write_gguf(kind: str, tensors: dict[str, np.ndarray], layers: int) -> None:
    writer, names = gguf.GGUFWriter("model.gguf", "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    sizes = {"block_count": layers, "embedding_length": WIDTH, "feed_forward_length": INNER, "context_length": 64}
    for key, size in (sizes | {"attention.head_count": HEADS, "vocab_size": VOCABULARY}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    for name, x in tensors.items():
        block_type = gguf.GGMLQuantizationType[type_of(kind, name)] if x.dtype == np.uint8 else None
        writer.add_tensor(names.get_name(name, [".weight", ".scale"]), x, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(kind: str, folder: str, layers: str = "0") -> None:
    os.chdir(folder)
    layer_bytes = sum(x.nbytes for name, x in model(kind, 1).items() if ".layers." in name)
    tensors = model(kind, count := int(layers) or math.ceil(4e9 / layer_bytes))
    if kind in (*CONFIGS, "BF16"):
        write_safetensors(kind, tensors)
    else:
        write_gguf(kind, tensors, count)
    os.sync()


if __name__ == "__main__":
    main(*sys.argv[1:])
