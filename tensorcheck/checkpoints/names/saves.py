"""The names under which training libraries save things."""

import re


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.DOTALL)


# Each is matched against the whole name of a file.
OTHER_FORMAT = _pattern(
    r".*\.(pt|pth|bin|ckpt|gguf|ggml|h5|keras|msgpack|onnx|tflite|nemo|pdparams|distcp|ocdbt|data-\d+-of-\d+)"
    r"|.*model.*\.pkl|.*\.(pt|pth|ckpt)\.tar"
)
UNFINISHED = _pattern(r".*\.safetensors\.(part|partial|tmp|crdownload|download|aria2)|.*\.incomplete")
TRAINING_STATE = _pattern(
    r"(optim(izer)?|scheduler|scaler|sampler|rng_state|random_states|training_args|ema_state)[._-].*"
    r"|.*optim_states\.pt"
)
# Outside the folder of a model or a save, these are more often data than weights.
DATA = _pattern(r"(?!.*(model|weight|adapter|lora|checkpoint|ckpt|ggml|params\.np)).*\.(bin|npy|npz|incomplete)")
LOADED_AS_A_MODEL = _pattern(r"((diffusion_)?pytorch|adapter|tf|flax)_model.*")  # by Hugging Face's libraries
SAVE_MARKER = _pattern(r"trainer_state\.json|adapter_config\.json")

# Against the name of a folder, and against the stem of a checkpoint.
SAVE_FOLDER = _pattern(r"(tmp-)?checkpoint-\d+")
FOLDER_OF_EXPORTS = _pattern(r"original|onnx.*|openvino.*|coreml|gguf|tflite")
FOLDER_OF_CODE = _pattern(r"site-packages|dist-packages|node_modules|\.git")
USUAL_STEM = _pattern(r"(adapter_|(diffusion_)?pytorch_)?model")
DESCRIBED_BY_CONFIG = _pattern(r"((pytorch_)?model|consolidated)(\.[^.]+)?")

CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
DESCRIPTIONS = CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, "trainer_state.json"
OPTIONAL_COMPONENTS = "safety_checker", "feature_extractor"  # of a pipeline
HUB_MODEL = "models--"  # begins the name of a model's folder in the Hugging Face cache


def is_training_state(stem: str) -> bool:
    return bool(TRAINING_STATE.fullmatch(f"{stem}."))
