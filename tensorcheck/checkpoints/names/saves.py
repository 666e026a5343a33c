"""The names under which training libraries save things."""

import re

from tensorcheck.formats import foreign
from tensorcheck.formats.registry import FORMATS
from tensorcheck.patterns import regex
from tensorcheck.records.documents import TRAINER_STATE


def _pattern(text: str) -> re.Pattern[str]:
    return regex(text, re.IGNORECASE | re.DOTALL)


# Each is matched against the whole name of a file.
_SNAPSHOT = "(checkpoint|ckpt|snapshot|weights)"
OTHER_FORMAT = _pattern(rf".*({foreign.ENDINGS}|(model|random_states|{_SNAPSHOT}).*\.pkl|{_SNAPSHOT}.*\.tar|\d\.state)")
PICKLE = _pattern(r".*\.(pkl|pickle)")
_SUFFIXES = *(suffix for known in FORMATS for suffix in known.suffixes), ".distcp", ".metadata", ".keras", ".nemo"
_WEIGHTS = f"({'|'.join(map(re.escape, _SUFFIXES))})"
_ARCHIVE = r"\.(zip|tgz|tar|gz|bz2|xz|zst)"
_PARTIAL = "(part|partial|filepart|tmp|temp|crdownload|download|aria2)"
UNFINISHED = _pattern(rf".*{_WEIGHTS}\.{_PARTIAL}|.*\.incomplete|sha256-[0-9a-f]{{64}}-partial")
# Weights wait under these for their rename. Other files have such names too, so only the contents tell.
TEMPORARY = _pattern(
    rf"\.tmp.*|.*\.{_PARTIAL}|.*\.te?mp{_WEIGHTS}|tmp\w{{8}}{_WEIGHTS}?"  # of safetensors, browsers and tempfile
    rf"|(?!.*({_WEIGHTS}|\.json|\.zarray|\.zgroup)\Z)"
    rf"(\..*|.*{_WEIGHTS}(_\.gstmp|\.[0-9a-f]{{8}}|[._-]tmp.*))"  # of rsync, and of the clients of object stores
)
FINISHED_NAME = _pattern(rf"\.?(.*{_WEIGHTS})_?\.\w+")  # within a temporary one
PIECE_OF_AN_ARCHIVE = _pattern(rf".*{_ARCHIVE}[._-]({_PARTIAL}|part[._-]?\w+|\d+|aa)")
ARCHIVE = _pattern(rf".*{_ARCHIVE}")
LEFTOVER = _pattern(rf".*{_WEIGHTS}(~|[._-]?part[._-]?\w+|\.(\d+|gz|zst|xz|bz2|lz4|zip|7z|bak|backup|old|orig|enc))")
TRAINING_STATE = _pattern(
    r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|rng_state|random_states|ema_state|(training_)?args|hparams)[._-].*"
    r"|(data_?loader|dl_state_dict|custom_checkpoint)[._-].*|\d+\.state|opt_state\."
    r"|.*[._]optimizer\.pth|pytorch_variables\.pth"  # of stable-baselines3
    r"|.*optim_states\.pt|distrib_optim\.pt|common\.pt|extra_state_.*\.pt|.*\.pdopt"
)
OPTIMIZER_OR_MODEL = _pattern(r"opt[\d._-].*")  # as in opt_100.pt and opt-125m.pt
# Outside the folder of a model or a save, these are more often data than weights.
_SAYS_WEIGHTS = r".*(model|weight|adapter|lora|checkpoint|ckpt|snapshot|ggml|consolidated|params\.np)"
DATA = _pattern(rf"(?!{_SAYS_WEIGHTS}).*\.(bin|npy|npz|incomplete|h5|hdf5|joblib|plan|pkl|pickle)(\.\w+)?")
SURELY_WEIGHTS = _pattern(rf"{_SAYS_WEIGHTS}.*|.*\.(onnx|gguf|pdi?params|metadata)|(best|last|final)\..*")
NUMBERED = _pattern(r"\d")  # as one of a series of saves is
# Their trainers load these with the classes that they need, so what `torch.load` would refuse is of no interest.
LOADED_BY_TRAINERS = _pattern(r"(rng_state|random_states|training_args)[._].*|.*_states\.pt")
LOADED_AS_A_MODEL = _pattern(r"((diffusion_)?pytorch|adapter|tf|flax)_model.*")  # by Hugging Face's libraries
PREFERRED_TO_AN_INDEX = regex(r"model(\.\w+)?\.safetensors|pytorch_model(\.\w+)?\.bin")  # by transformers
GIT_OBJECT = _pattern(r"[0-9a-f]{38,64}")
SAVE_MARKER = _pattern(r"trainer_state\.json|adapter_config\.json")
INTERRUPTED = _pattern(r"\.tmp\w{6}|.*\.incomplete")  # what safetensors and `hf download` leave when they are killed

# Against the name of a folder, and against the stem of a checkpoint.
SAVE_FOLDER = _pattern(r"(tmp-)?checkpoint-\d+")
_ORBAX_DRAFT = r".*\.orbax-checkpoint-tmp.*"
ORBAX_DRAFT = _pattern(_ORBAX_DRAFT)
# Such a folder is renamed once it is whole.
UNFINISHED_FOLDER = _pattern(rf"tmp-checkpoint-\d+|.*\d[._-](tmp|temp|partial|incomplete)|{_ORBAX_DRAFT}")
FOLDER_OF_EXPORTS = _pattern(r"original|onnx.*|openvino.*|coreml|gguf|tflite")
FOLDER_OF_CODE = _pattern(r"site-packages|dist-packages|node_modules|\.git")
USUAL_STEM = _pattern(r"(adapter_|(diffusion_)?pytorch_)?model")
MODEL_OF_A_FOLDER = _pattern(r"((diffusion_)?pytorch_|gptq_)?model.*|consolidated.*|weights.*")
DESCRIBED_AS_AN_ADAPTER = _pattern(r"adapter_model|adapters")
DESCRIBED_BY_CONFIG = _pattern(r"(((diffusion_)?pytorch_)?model|consolidated)(\.[^.]+)?")

CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
DESCRIPTIONS = CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, TRAINER_STATE
KEYS_OF_A_MODEL = {"architectures", "transformers_version", "_diffusers_version", "pretrained_cfg"}  # in its config
QUANTISATION = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
OPTIONAL_COMPONENTS = "safety_checker", "feature_extractor"  # of a pipeline
COMPONENT_CONFIGS = {  # by a word of a component's class; any one of these will do, and the others have a config.json
    "Scheduler": ("scheduler_config.json",),
    "Tokenizer": ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", CONFIG),
    "Processor": ("preprocessor_config.json", "processor_config.json", "tokenizer_config.json", CONFIG),
    "Extractor": ("preprocessor_config.json",),
    "Guidance": ("guider_config.json",),
    "Onnx": ("model.onnx", CONFIG),
}
HUB_BLOBS, HUB_SHARED_BLOBS = "blobs", ".huggingface-shared-blobs"  # a folder, and a mark in one
HUB_MODEL = "models--"  # begins the name of a model's folder in the Hugging Face cache
ORBAX_STEP, ORBAX_ITEM, OCDBT = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}
TREE_MARKERS = {*ZARR_MARKERS, ORBAX_ITEM, OCDBT}
CHUNK = _pattern(r"c|(c\.)?\d+(\.\d+)*")
OLLAMA_MANIFESTS, OLLAMA_BLOBS = "manifests", "blobs"
OLLAMA_MODEL = _pattern(r".*/manifests(/[^/]+){3}(/\.?)?")  # the path of a folder of tags
OLLAMA_BLOB = _pattern(r"sha256-([0-9a-f]{64})")


def is_training_state(stem: str) -> bool:
    return bool(TRAINING_STATE.fullmatch(f"{stem}."))
