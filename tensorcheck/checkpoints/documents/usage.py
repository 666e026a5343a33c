"""The settings outside a config that change a model's answers: its preprocessing, pooling, labels and first tokens."""

from collections.abc import Mapping
from typing import Any

from tensorcheck.checkpoints.documents.files import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, ConfigFiles
from tensorcheck.checkpoints.documents.sentence_models import settings_of_modules

FIRST_TOKENS = "decoder_start_token_id", "forced_bos_token_id"
OF_PREPROCESSORS = (
    *("do_resize", "do_rescale", "do_normalize", "rescale_factor", "image_mean", "image_std", "size", "crop_size"),
    *("sampling_rate", "feature_size", "hop_length", "n_fft"),
)
OF_ADAPTERS = (  # each of which is off if it is not stated
    *("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("layer_replication", "alora_invocation_tokens"),
)


def preprocessor_of(files: ConfigFiles) -> dict[str, Any]:
    """Gives the preprocessor's settings. Version 5 of transformers nests them in the processor's file."""
    processor = files.json(PROCESSOR_CONFIG)
    parts = processor.get("image_processor"), processor.get("feature_extractor"), files.json(PREPROCESSOR_CONFIG)
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def usage_of(
    files: ConfigFiles, config: Mapping[str, Any], generation: Mapping[str, Any], preprocessor: Mapping[str, Any]
) -> dict[str, Any]:
    """Gives each of those settings that is stated, in one spelling."""
    usage = {key: generation.get(key, config.get(key)) for key in FIRST_TOKENS}
    usage |= {f"preprocessor.{key}": _sides_of(preprocessor.get(key)) for key in OF_PREPROCESSORS}
    if usage["preprocessor.do_rescale"] is None and "image_mean" in preprocessor:  # older files leave it out
        usage["preprocessor.do_rescale"] = True
    if isinstance(labels := config.get("id2label"), dict):
        usage |= {f"the id of the label {label}": number for number, label in sorted(labels.items())}
    usage |= settings_of_modules(files)
    return {key: value for key, value in usage.items() if value is not None}


def _sides_of(size: Any) -> Any:
    """Gives a square picture's size as one number, as older files do. Newer ones name its sides."""
    if not isinstance(size, dict):
        return size
    sides = sorted({side for side in size.values() if isinstance(side, int)})
    return sides[0] if len(sides) == 1 else None if "longest_edge" in size else size
