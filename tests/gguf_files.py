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
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised(x, name):
    kind = gguf.GGMLQuantizationType[name]
    return gguf.quants.quantize(x, kind), kind


def random_blocks(name, shape, is_finite=True):
    """Gives random blocks with their type, and their values. Those that are finite are also of a modest size."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // values
    blocks = random.integers(0, 256, (count if not is_finite else 4000, size), np.uint8)
    with np.errstate(all="ignore"):
        if is_finite:
            peaks = np.abs(gguf.quants.dequantize(blocks, kind)).max(axis=1)
            blocks = random.choice(blocks[(peaks > 1e-3) & (peaks < 1e3)], count)
        blocks = blocks.reshape(*shape[:-1], -1)
        return (blocks, kind), gguf.quants.dequantize(blocks, kind)
