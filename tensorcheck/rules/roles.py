"""What a tensor is for. Its `purpose` says so if its file has a structure, and else its name and shape must.

The names are those of libraries, and never of a model. A doubt about a weight or a bias is settled for the weight.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from itertools import filterfalse
from operator import attrgetter

from tensorcheck.dtypes import Kind
from tensorcheck.patterns import regex
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.words import containing

# GPT-2's `attn.bias` is a mask, and its `c_attn.bias` is an ordinary bias.
_MASK = regex(r"(mask|(masked|attn|attention|causal)_bias|(^|[._])(IGNORE|neg_inf|fill_value)|(^|\.)attn\.bias)\Z")
_HEADS = (
    r"lm_head|lm_heads\.\d+|lm_head\.(decoder|linear)|predictions\.decoder|vocab_projector|embed_out|unembed"
    r"|output_(layer|projection)|transformer\.ff_out"
)
_EMBEDDINGS = (
    r"wte|shared|emb|embed|embeddings?|embed_(tokens(\.\d+)?|in)|(word|tok|token|text)_(emb|embd|embed|embeddings?)"
)
_ADAPTER_COPY = r"(\.(base_layer|modules_to_save|original_module)(\.\w+)?)?"
# For a name with a dot in front. A pattern that begins with one fixed character is found several times as fast.
_TOKEN_TABLE = regex(rf"\.(({_EMBEDDINGS}|{_HEADS}){_ADAPTER_COPY}|(?<=^\.)(\D*\.)?output)\.weight\Z")
_HEAD = regex(rf"(^|\.)({_HEADS})\.(?!lora_)|^((?!vision|visual)[^\d.]+\.)*(output|head|ff_out|proj_out)\.\w+\Z")
# PEFT starts an embedding's adapter the other way round, with A at zero.
_LORA_B = regex(r"(?i)(^|[._])lora([._]b|[._]up|_linear_layer\.up|_embedding_a)(\.(?!(.*\.)?bias\Z)|\Z)")
_OPTIMIZER_STATE = regex(
    r"exp_avg|momentum(_buffer|\d*\Z)|square_avg|(^|[./])(momentum|optim(izer)?|opt_state|state[./]\d+)[./]"
)
# Megatron and optax put the weight's name last.
_STATE_OF_A_WEIGHT = regex(r"(^|[./])(exp_avg(_sq)?|momentum_buffer|square_avg|opt_state|optim(izer)?[./]state)[./]")
_IN_A_MODEL = "model.", "state_dict.", "params/"
_BOOKKEEPING = regex(
    r"(?i)(^|[./_])(best|worst)(?![._](model|state|weight|net|ema|param)\w*\.)([./_]|\Z)|(^|[./_])(loss|kth_value)\Z"
    r"|(^|[./_])metrics?[./]"
)
_BOUND = regex(r"(input|output|clip|clamp)_(min|max)\Z")
_TRAINING_STATE = regex(
    r"(?i)((^|\.)(\w*optim(izer)?s?(_?\d|_[gd]|_states?(_dict)?)?|lr_schedulers?(_state_dict)?|\w*(rng|random)_states?)"
    r"|^callbacks|^loops)(\.|\Z)"
)
# Models have parts of these names too, but a trainer's hold only single numbers.
_SCHEDULE = regex(r"(?i)(^|\.)(schedulers?(_state_dict)?|(grad_|amp_|loss_)?scaler)(\.|\Z)")
_NOT_WEIGHTS = regex(
    r"(?i)(^|[./_-])(grads?|gradients?|activations?|hidden_states?|logits|latents?|embeds|features|outputs)([./_-]|\Z)"
)
_LORA = regex(r"(?i)(^|[._])lora([._](a|b|down|up)|_linear_layer\.(down|up)|_embedding_[ab])(\.|\Z)")
_COUNTER = regex(r"(?i)(^|[./_])(steps?|count(er|s)?|tracked|updates|averaged|seen|iterations?|epoch|seed)\Z")
_SCALE = regex(r"(scales?(_inv|_2)?|absmax)\Z")
_INDICES = regex(r"(ids?|idx|index|indices|labels|tokens)\Z")
_WEIGHT = regex(
    r"(?i)(weight(_[gv]|_packed|_orig)?|bias|kernel|embed(dings?)?|proj|gamma|beta|lora_[ab]|_param"
    r"|weight_[ih]h(_l\d+\w*)?|weight\.original\d?|_blocks|\bW_q|\bw[1-3]|\bA_log|(cls|mask)_token)\Z"
)

# A name that fits one of those patterns has one of these words, which are found far sooner.
_IN_TOKEN_TABLES = "emb", "lm_head", "wte", "shared.", "decoder.", "vocab_projector", "output", "ff_out"
_IN_OPTIMIZER_STATE = "_avg", "momentum", "opt", "state"
_IN_UNLEARNED = (
    *_IN_OPTIMIZER_STATE,
    *("rope_freqs", "_min", "_max"),
    *("scheduler", "scaler", "callbacks", "loops", "best", "worst", "loss", "kth_value", "metric"),
)
_IN_MASKS = "mask", "attn_bias", "attention_bias", "causal_bias", "IGNORE", "neg_inf", "fill_value", "attn.bias"
VARIANCES = "running_var", "exp_avg_sq", "moving_variance", ".in_sum2"
KERAS_NORM = "batch_normalization"
_KERAS_VARIANCE = regex(rf"{KERAS_NORM}(_\d+)?\.vars\.3\Z")

IN_GRADIENTS = "It or its file is named like gradients or activations, which may be so. As a weight, it is damaged."


def token_tables(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(filter(is_token_table, named(tensors, *_IN_TOKEN_TABLES)))


def embedding_among(tensors: Sequence[Tensor]) -> Tensor | None:
    """Gives the embedding with the most rows."""
    tables = (table for table in token_tables(tensors) if not is_head(table) and table.count)
    return max(tables, key=lambda table: table.shape[0], default=None)


def unlearned(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Gives those that `is_learned` is false of."""
    suspects = named(tensors, *_IN_UNLEARNED, any_case=True)
    integers = {dtype for dtype in {tensor.dtype for tensor in tensors} if dtype.is_integer}
    may_be_learned = Purpose.UNKNOWN, Purpose.MODEL
    suspects += [tensor for tensor in tensors if tensor.purpose not in may_be_learned or tensor.dtype in integers]
    return set(filterfalse(is_learned, suspects))


def optimizer_states(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    if Purpose.OPTIMIZER in map(attrgetter("purpose"), tensors):
        return filter(is_optimizer_state, tensors)
    return filter(is_optimizer_state, named(tensors, *_IN_OPTIMIZER_STATE))


def loras(tensors: Collection[Tensor]) -> list[Tensor]:
    """Gives the halves of LoRA pairs."""
    return list(filter(is_lora, named(list(tensors), "lora", any_case=True)))


def named(tensors: Sequence[Tensor], *words: str, any_case: bool = False) -> list[Tensor]:
    return [tensors[place] for place in containing([tensor.name for tensor in tensors], *words, any_case=any_case)]


def places_of_named_masks(tensors: Sequence[Tensor]) -> list[int]:
    places = containing([tensor.name for tensor in tensors], *_IN_MASKS)
    return [place for place in places if is_named_a_mask(tensors[place])]


def is_named_a_mask(tensor: Tensor) -> bool:
    """Whether it is named like a mask or a fill value. Only its values tell whether it is one: see `masks`."""
    return bool(_MASK.search(tensor.name))


def is_matrix(tensor: Tensor) -> bool:
    return tensor.dtype.kind is Kind.FLOAT and sum(length > 1 for length in tensor.shape) > 1


def is_token_table(tensor: Tensor) -> bool:
    """Whether it is an embedding or an output head, which has one row for each token."""
    is_table = len(tensor.shape) == 2 and tensor.dtype.kind is Kind.FLOAT
    return is_table and bool(_TOKEN_TABLE.search(f".{tensor.name[-100:]}"))


def is_head(tensor: Tensor) -> bool:
    """Whether it is a part of an output head, which may be quantised."""
    return (len(tensor.shape) > 1 or not tensor.count) and bool(_HEAD.search(tensor.name))


def is_lora_b(tensor: Tensor) -> bool:
    """Whether it is the half of a LoRA pair that starts at zero."""
    return "lora" in tensor.name.lower() and bool(_LORA_B.search(tensor.name)) and not is_optimizer_state(tensor)


def is_constant(tensor: Tensor) -> bool:
    return tensor.purpose is Purpose.CONSTANT


def is_optimizer_state(tensor: Tensor) -> bool:
    if tensor.purpose is not Purpose.UNKNOWN:
        return tensor.purpose is Purpose.OPTIMIZER
    if not _OPTIMIZER_STATE.search(tensor.name):
        return False
    return not is_weight(tensor) or bool(_STATE_OF_A_WEIGHT.search(tensor.name))


def is_training_state(tensor: Tensor) -> bool:
    """Whether a trainer keeps it beside the model: an optimizer's, a scheduler's, a generator's, or a log."""
    if tensor.purpose is not Purpose.UNKNOWN:
        return tensor.purpose.is_training_state
    if is_optimizer_state(tensor) or is_bookkeeping(tensor):
        return True
    is_named_so = _TRAINING_STATE.search(tensor.name) or (tensor.count == 1 and _SCHEDULE.search(tensor.name))
    return bool(is_named_so) and not is_weight(tensor) and not tensor.name.startswith(_IN_A_MODEL)


def is_copy_of_a_rank(tensor: Tensor) -> bool:
    """Whether it is one rank's copy of what all have. A save without collectives names those after their files."""
    return tensor.name.endswith(".distcp")


def is_bookkeeping(tensor: Tensor) -> bool:
    """Whether it is one number such as the best score so far, which starts at Inf."""
    if tensor.count != 1:
        return False
    if tensor.purpose in (Purpose.TRAINING, Purpose.LOG):
        return True
    is_named_so = _BOOKKEEPING.search(tensor.name) or tensor.name.startswith(("callbacks.", "lr_schedulers."))
    return bool(is_named_so) and not is_weight(tensor)


def is_bound(tensor: Tensor) -> bool:
    """Whether it is a bound for clipping, where Inf means that there is none."""
    return tensor.count == 1 and bool(_BOUND.search(tensor.name))


def is_rope_table(tensor: Tensor) -> bool:
    """Whether it is GGUF's vector of divisors for the rotary frequencies, in which a huge one turns a rotation off."""
    return tensor.name == "rope_freqs.weight" and len(tensor.shape) == 1


def is_learned(tensor: Tensor) -> bool:
    """Tells weights from the state of training, and from constants and integers. It cannot tell them from masks."""
    is_fixed = tensor.dtype.is_integer or is_constant(tensor) or is_bound(tensor) or is_rope_table(tensor)
    return not (is_fixed or is_training_state(tensor) or is_bookkeeping(tensor))


def is_gradient_or_activation(tensor: Tensor, path: str | None) -> bool:
    """Whether it or its file is named so. Gradients have the names of their weights."""
    is_named_so = _NOT_WEIGHTS.search(tensor.name.rpartition(".")[2]) or tensor.name.startswith(("grad.", "grads."))
    return bool(is_named_so or _NOT_WEIGHTS.search(os.path.basename(path or "")))


def is_trained(tensor: Tensor) -> bool:
    """Whether it is surely a weight of a model. In ONNX the graph shows that, and names say little."""
    return (is_weight(tensor) or (tensor.path or "").endswith(".onnx")) and is_learned(tensor)


def is_lora(tensor: Tensor) -> bool:
    return "lora" in tensor.name.lower() and bool(_LORA.search(tensor.name)) and not is_optimizer_state(tensor)


def is_variance(tensor: Tensor) -> bool:
    return any(word in tensor.name for word in VARIANCES) or bool(_KERAS_VARIANCE.search(tensor.name))


def is_statistic(tensor: Tensor) -> bool:
    """Whether it is a running mean or variance, which no optimizer trains."""
    return tensor.name.endswith(("running_mean", "running_var"))


def is_counter(tensor: Tensor) -> bool:
    return bool(_COUNTER.search(tensor.name))


def is_scale(tensor: Tensor) -> bool:
    return bool(_SCALE.search(tensor.name))


def is_indices(tensor: Tensor) -> bool:
    """Whether it is named like ids or labels, and not like packed weights."""
    return tensor.dtype.is_integer and bool(_INDICES.search(tensor.name))


def is_weight(tensor: Tensor) -> bool:
    """Whether it is named like a weight, and no structure says that it is something else."""
    return tensor.purpose in (Purpose.UNKNOWN, Purpose.MODEL) and bool(_WEIGHT.search(tensor.name))
