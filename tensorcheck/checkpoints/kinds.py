"""Says in a few words what a checkpoint is, as far as its headers tell."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import is_of_keras
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.names.saves import CONFIG, DESCRIBED_BY_CONFIG
from tensorcheck.formats.registry import SAFETENSORS
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import loras, roles
from tensorcheck.rules.layers import OF_A_KIND
from tensorcheck.rules.stacks import stacks_in
from tensorcheck.words import counted

MAX_PARTS = 3
# Each is known by the names of some of its tensors. The first that fits counts.
FAMILIES = {
    "Stable Diffusion checkpoint": (r"^model\.diffusion_model\.", r"^first_stage_model\."),
    "Flux transformer": (r"(^|\.)(double_blocks|single_transformer_blocks)\.",),
    "diffusion UNet": (r"(^|\.)(down|input)_blocks\.", r"(^|\.)time_embed(ding)?\."),
    "VAE": (r"(^|\.)encoder\.down", r"(^|\.)decoder\.up"),
    "CLIP model": (r"^text_model\.", r"^vision_model\."),
    "CLIP text encoder": (r"^text_model\.embeddings\.token_embedding",),
    "T5-style transformer": (r"\.SelfAttention\.relative_attention_bias",),
    "GPT-2-style transformer": (r"\.attn\.c_attn\.",),
    "Llama-style transformer": (r"\.self_attn\.q_proj\.", r"\.post_attention_layernorm\."),
    "vision transformer": (r"patch_embed", r"cls_token"),
    "BERT-style transformer": (r"\.attention\.self\.query\.",),
    "ResNet": (r"(^|\.)layer1\.0\.conv1\.",),
}
OPTIMIZERS = {
    "Adam's state": r"exp_avg_sq|(^|\.)nu\.|(^|\.)(adam|Adam)\w*\.|moment2",
    "RMSprop's state": r"square_avg",
    "the state of SGD with momentum": r"momentum_buffer",
    "an optimizer's state": "",
}
ATTENTION = re.compile(r"attn|attention|(^|[._])(to_)?[qkv](_proj)?\Z|query|value")


def kind_of(parts: Collection[Checkpoint]) -> str:
    """Gives a line such as "A GGUF file: a Llama of 30 layers in Q4_K_M"."""
    kinds = Counter(_kind_of(part) for part in parts if part.tensors)
    told = [kind if count == 1 else f"{kind} ({count:,} of them)" for kind, count in kinds.items()]
    rest = [f"{len(told) - MAX_PARTS:,} more"] if len(told) > MAX_PARTS else []
    line = "; ".join(told[:MAX_PARTS] + rest)
    return line[:1].upper() + line[1:]


def _kind_of(part: Checkpoint) -> str:
    first = part.files[0]
    form = "a safetensors file" if first.format.name == SAFETENSORS.name else first.format.name
    if len(part.files) > 1:
        form = f"{len(part.files):,} shards, each {form}"
    if part.group and (archive := part.group.location.archive):
        form += f" in {archive.name}"
    contents = " with ".join(_contents_of(part))
    return f"{form}: {contents}" if contents else form


def _contents_of(part: Checkpoint) -> Iterator[str]:
    state = {name: tensor for name, tensor in part.tensors.items() if roles.is_optimizer_state(tensor)}
    own = {name: tensor for name, tensor in part.tensors.items() if not roles.is_training_state(tensor)}
    pairs, _ = loras.pairs_among(own.values())
    adapted = {half.name for pair in pairs for half in (pair.a, pair.b)}
    rest = {name: tensor for name, tensor in own.items() if name not in adapted}
    has_a_base = not pairs or any(name.startswith(f"{pairs[0].target}.") and name.endswith("weight") for name in rest)
    if has_a_base and (model := _model(part, rest)):
        yield model
    elif has_a_base and (pairs or state) and any(map(roles.is_matrix, rest.values())):
        yield "a model"
    if pairs:
        ranks = sorted({pair.sizes[1] for pair in pairs})
        rank = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        noun = "attention layer" if all(ATTENTION.search(pair.target) for pair in pairs) else "layer"
        yield f"a LoRA of {rank} for {counted(len(pairs), noun)}"
    if state:
        yield next(kind for kind, pattern in OPTIMIZERS.items() if any(re.search(pattern, name) for name in state))


def _model(part: Checkpoint, tensors: Mapping[str, Tensor]) -> str | None:
    stacks = [stack for stack in stacks_in(tensors.items()) if OF_A_KIND.search(stack.name)]
    family = _stated_family(part) or _family_of(tensors) or (stacks and "model")
    if not family or not tensors:
        return None
    words = [f"{'an' if family[0] in 'AEIOUaeiou' else 'a'} {family}"]
    if stacks:
        words.append(f"of {counted(len(max(stacks, key=lambda stack: stack.values).members), 'layer')}")
    return " ".join([*words, f"in {_precision(part, tensors)}"])


def _stated_family(part: Checkpoint) -> str | None:
    """Gives the name that its metadata or its config has for the architecture."""
    metadata, group = part.files[0].header.metadata, part.group
    stated = metadata.get("general.architecture") or ("Keras model" if "keras_version" in metadata else None)
    if not stated and group and DESCRIBED_BY_CONFIG.fullmatch(group.stem):
        config = ConfigFiles(group.folder).json(CONFIG)
        of_keras = "Keras model" if is_of_keras(config) else None
        stated = config.get("model_type") or config.get("_class_name") or of_keras
    return stated[:1].upper() + stated[1:60] if isinstance(stated, str) else None


def _family_of(names: Collection[str]) -> str | None:
    text = "\n".join(names)
    return next((family for family, marks in FAMILIES.items() if all(re.search(m, text, re.M) for m in marks)), None)


def _precision(part: Checkpoint, tensors: Mapping[str, Tensor]) -> str:
    """Gives llama.cpp's name for a mix of block types, or else the type of most values."""
    if (stated := part.files[0].header.metadata.get("general.file_type", "")).isdecimal():
        from gguf import LlamaFileType

        if known := [kind.name for kind in LlamaFileType if str(kind.value) == stated and kind.name != "GUESSED"]:
            return known[0].removeprefix("MOSTLY_").removeprefix("ALL_")
    values = Counter[str]()
    for tensor in part.quantised.applied_to(tensors).values():
        values[tensor.type_name] += tensor.count
    return values.most_common(1)[0][0]
