"""Writes GGUF files with the gguf package."""

import gguf
import numpy as np


def write_gguf(path, tensors, architecture="llama", metadata=None, **options):
    """A tensor is an array, or its blocks with their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if type(kind) is int:  # which the writer may not know
            writer.add_tensor(name, data.view(np.int8))
            columns = {41: data.shape[-1] // 18 * 128, 42: data.shape[-1] // 18 * 64, 43: data.shape[-1]}[kind]
            writer.tensors[-1][name].dtype, writer.tensors[-1][name].shape = kind, (*data.shape[:-1], columns)
        else:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised(x, name):
    kind = gguf.GGMLQuantizationType[name]
    return gguf.quants.quantize(x, kind), kind


# The gguf package cannot decode these. Each has a scale, and then codes from the lowest bits up.
SIMPLE_TYPES = {"Q1_0": (41, 128, [-1, 1]), "Q2_0": (42, 64, [-1, 0, 1, 2])}


def decoded(blocks, name):
    if name not in SIMPLE_TYPES:
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    _, values, levels = SIMPLE_TYPES[name]
    rows = blocks.reshape(-1, 18)
    bits = np.unpackbits(rows[:, 2:], axis=1, bitorder="little").reshape(len(rows), values, -1)
    codes = bits @ (1 << np.arange(bits.shape[-1]))
    return (rows[:, :2].copy().view(np.float16).astype("f") * np.float32(levels)[codes]).reshape(*blocks.shape[:-1], -1)


def random_blocks(name, shape, is_finite=True):
    """Gives random blocks with their type, and their values. Those that are finite are also of a modest size."""
    if name in SIMPLE_TYPES:
        kind, values, size = *SIMPLE_TYPES[name][:2], 18
    else:
        values, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    count, random = np.prod(shape) // values, np.random.default_rng(0)
    blocks = random.integers(0, 256, (count if not is_finite else 4000, size), np.uint8)
    with np.errstate(all="ignore"):
        if is_finite:
            peaks = np.abs(decoded(blocks, name)).max(axis=1)
            blocks = random.choice(blocks[(peaks > 1e-3) & (peaks < 1e3)], count)
        blocks = blocks.reshape(*shape[:-1], -1)
        return (blocks, kind), decoded(blocks, name)
