"""A checkpoint's declaration of its scheme, and the keys of it that are understood.

Any other key may change what the codes mean, so it stops the decoding unless it is null, false or empty.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from tensorcheck.words import spelled

SIZE_KEYS = "group_size", "q_group_size", "block_structure", "weight_block_size"
# These hold settings for single layers, under the layers' names or patterns.
BY_LAYER = "config_groups", "dynamic", "extra_config", "quantized_layers"
NESTED = "weights", "quantization"
# These say who made a model, how it was calibrated or is run, and which of its layers are left as they are.
OF_ALL = """
    quant_method method format checkpoint_format version producer provider meta backend lm_head dequantize
    ignore ignored_layers exclude_modules targets modules_to_not_convert modules_to_convert
    activation activation_scheme activation_scale_ub input_activations output_activations
    kv_cache_scheme kv_cache_quant_algo
"""
OF_CALIBRATED = """
    bits w_bit wbits group_size q_group_size sym zero_point desc_act static_groups true_sequential act_group_aware
    damp_percent damp_auto_increment pack_dtype packing_format data_type dataset tokenizer batch_size model_seqlen
    pad_token_id max_input_length cache_block_outputs block_name_to_quantize module_name_preceding_first_block
    modules_in_block_to_quantize model_name_or_path model_file_base_name use_cuda_fp16 use_exllama disable_exllama
    exllama_config do_fuse fuse_max_seq_len modules_to_fuse
    autoround_version amp iters lr minmax_lr nsamples seqlen gradient_accumulate_steps low_gpu_mem_usage scale_dtype
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning to_quant_block_names act_bits act_data_type
    act_dynamic act_group_size act_sym
"""
OF_GROUPS = """
    quantization_status global_compression_ratio run_compressed use_optimized_inference sparsity_config quant_algo
    num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype observer
    observer_kwargs
"""
OF_FP8 = "bits fmt scale_fmt weight_block_size expert_dtype weight_scale_method weight_scale_semantics"
OF_GPTQMODEL = "bits group_size desc_act sym pack_dtype"  # which it writes for each of its methods
KEYS = {
    "gptq": OF_CALIBRATED,
    "awq": OF_CALIBRATED,
    "auto-round": OF_CALIBRATED + OF_GROUPS,
    "compressed-tensors": OF_GROUPS,
    "modelopt": OF_GROUPS,
    "fp8": f"{OF_FP8} {OF_GPTQMODEL}",
    "mxfp8": OF_FP8,
    "mlx": "bits group_size mode global_scale",
    "bitsandbytes": f"""
        load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit llm_int8_threshold llm_int8_skip_modules
        llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight bnb_4bit_quant_type bnb_4bit_use_double_quant
        bnb_4bit_compute_dtype bnb_4bit_quant_storage block_size compress_statistics {OF_GPTQMODEL}
    """,
}
VALUES = {  # of the keys whose other values would mean something else
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block", "tensor_group"),
    "mode": ("affine", "mxfp4", "mxfp8", "nvfp4"),
    "weight_scale_semantics": ("inverse",),
    "scale_fmt": ("float", "ue8m0"),
    "pack_dtype": ("int32",),
}
COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4", "mxfp6")),
    *("dense", "mixed-precision"),
)


class Config:
    """A checkpoint's quantisation settings. They are unchecked JSON, so a value may be of any type."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.method = str(settings.get("quant_method") or ("mlx" if "group_size" in settings else "")).lower()

    def values(self, key: str) -> list[Any]:
        """Gives a key's values at any depth, as layers may have their own."""
        return self._by_key.get(key, [])

    @cached_property
    def sizes(self) -> set[int]:
        """The sizes of groups and blocks that it mentions."""
        found = (value for key in SIZE_KEYS for value in self.values(key))
        return {n for value in found for n in (value if type(value) is list else [value]) if type(n) is int and n}

    @cached_property
    def unknown(self) -> str | None:
        """Names the first setting that is not understood, with its value."""
        own = KEYS.get(self.method, "") if self.method else " ".join(KEYS.values())
        keys = {*OF_ALL.split(), *own.split()}
        values = VALUES | ({"format": COMPRESSED_FORMATS} if self.method == "compressed-tensors" else {})
        for key, value in self._set_in(self.settings):
            if key not in keys or (key in values and str(value).lower() not in values[key]):
                return f"the setting `{key}`: {spelled(value)}"
        return None

    def _set_in(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        pending = [settings]
        while pending:
            for key, value in pending.pop().items():
                if type(value) is dict and key in BY_LAYER:
                    pending += (own for own in value.values() if type(own) is dict)
                elif type(value) is dict and (key in NESTED or self.method == "mlx"):
                    pending.append(value)
                elif value and not (self.method == "mlx" and value is True):  # which gives a layer the defaults
                    yield key, value

    @cached_property
    def _by_key(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        pending = [self.settings]
        while pending:
            for key, value in pending.pop().items():
                found.setdefault(key, []).append(value)
                if type(value) is dict and not key.endswith("activations"):
                    pending.append(value)
        return found
