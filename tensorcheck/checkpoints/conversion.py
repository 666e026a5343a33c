"""Undoes llama.cpp's conversion, so that a GGUF model's tensors pair with those from which it was made."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.dtypes import F32
from tensorcheck.encodings.rewritten import Rewritten
from tensorcheck.records.tensors import Extent, Tensor

# The architectures in which the converter interleaves the two halves of each head of q and k, and adds 1 to norm gains.
INTERLEAVED = re.compile(
    r"llama(-embed)?|arcee|arctic|baichuan|bailingmoe|chameleon|deci|deepseek|granite(moe|hybrid)?|llada|minicpm|mistral3"
    r"|olmo|smollm3|xverse"
)
PLUS_ONE = re.compile(r"gemma[23]?|gemma-embedding|nemotron|qwen3next|qwen35(moe)?")
CONV_1D = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")  # which GPT-2 stores transposed
EXPERT = re.compile(r".*?\.(\d+)\..*experts\.(?:(\d+)\.)?(\w+)(?:\.weight)?")
EXPERT_KINDS = {"w1": "gate", "gate_proj": "gate", "w3": "up", "up_proj": "up", "w2": "down", "down_proj": "down"}
DERIVED = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"  # from the config
MAX_BLOCKS, MAX_HEADS = 2000, 1024


def undo(converted: Checkpoint, original: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Lists the GGUF side's tensors under the original's names, as views that have its shapes and order."""
    model, left = _Converted(converted), dict(converted.tensors)
    undone, transposed = dict[str, Tensor](), dict[str, Tensor]()
    for name, tensor in original.tensors.items():
        if (found := model.counterpart(name, tensor)) and name not in left:
            undone[name], sources = found
            for source in sources:
                left.pop(source, None)
            if model.architecture == "gpt2" and CONV_1D.fullmatch(name) and len(tensor.shape) == 2:
                transposed[name] = tensor.transposed()
    if not undone:
        return converted, original
    undone |= model.unclaimed_experts()
    undone |= {name: tensor for name, tensor in left.items() if name not in DERIVED}
    return converted.but(tensors=undone), original.but(tensors={**original.tensors, **transposed})


class _Converted:
    def __init__(self, side: Checkpoint) -> None:
        self.tensors = side.tensors
        self.metadata = {key: value for file in side.files for key, value in file.header.metadata.items()}
        self.architecture = self.metadata.get("general.architecture", "")
        self.name_of = _name_map(self.architecture, min(self.size("block_count") or len(side.tensors), MAX_BLOCKS))
        self.taken: set[str] = set()
        self.experts: dict[str, set[int]] = {}  # that have been taken out of each stack

    def size(self, key: str) -> int:
        text = self.metadata.get(f"{self.architecture}.{key}", "")
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0

    def counterpart(self, name: str, like: Tensor) -> tuple[Tensor, list[str]] | None:
        """Gives it with the names of the tensors that it is made from."""
        if (expert := EXPERT.fullmatch(name)) and (found := self._expert(expert[1], expert[2], expert[3], like)):
            return found
        names = (own for spelling in _spellings(name) if (own := self.name_of(spelling)) in self.tensors)
        if not (own := next(names, None)) or own in self.taken:
            return None
        self.taken.add(own)
        tensor = self.tensors[own]
        if INTERLEAVED.fullmatch(self.architecture) and (kind := re.search(r"\.([qk])_proj\.(weight|bias)\Z", name)):
            heads = self.size("attention.head_count_kv") if kind[1] == "k" else 0
            tensor = _in_halves(tensor, heads or self.size("attention.head_count"))
        elif tensor.dtype is F32 and not tensor.encoding:
            if PLUS_ONE.fullmatch(self.architecture) and re.search(r"(?<!linear_attn\.)norm\.weight\Z", name):
                tensor = replace(tensor, encoding=Rewritten("plus one"))
            elif name.endswith(".A_log"):
                tensor = replace(tensor, encoding=Rewritten("minus exp"))
        is_squeezed = [n for n in tensor.shape if n != 1] == [n for n in like.shape if n != 1] and tensor.is_dense
        return replace(tensor, shape=like.shape) if is_squeezed and tensor.type_name == tensor.dtype.name else tensor, [
            own
        ]

    def _expert(self, layer: str, number: str | None, kind: str, like: Tensor) -> tuple[Tensor, list[str]] | None:
        kinds = ["gate", "up"] if kind == "gate_up_proj" and number is None else [EXPERT_KINDS.get(kind, "")]
        names = [f"blk.{layer}.ffn_{one}_exps.weight" for one in kinds]
        stacks = [self.tensors[name] for name in names if name in self.tensors]
        if self.architecture == "gpt-oss":  # whose experts are transposed and interleaved too
            return None
        if len(stacks) < len(names) or len(stacks[0].shape) != 3 or not stacks[0].count:
            return None
        if number is not None:
            if len(number) > 9 or int(number) >= stacks[0].shape[0]:
                return None
            self.experts.setdefault(names[0], set()).add(int(number))
            return _expert_of(stacks[0], int(number)), names
        joined = stacks[0] if len(stacks) == 1 else _one_above_the_other(*stacks)
        return (joined, names) if joined and joined.shape == like.shape else None

    def unclaimed_experts(self) -> Mapping[str, Tensor]:
        stacks = ((self.tensors[name], taken) for name, taken in self.experts.items())
        rest = (_expert_of(stack, i) for stack, taken in stacks for i in range(stack.shape[0]) if i not in taken)
        return {tensor.name: tensor for tensor in rest}


def _name_map(architecture: str, blocks: int) -> Callable[[str], str | None]:
    import gguf

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items() if number in gguf.MODEL_TENSORS}
    names = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.LLAMA), blocks)
    return lambda name: names.get_name(name, (".weight", ".bias"))


def _spellings(name: str) -> Iterator[str]:
    """The map knows a name with one prefix, and a save may have another."""
    plain = name.replace("language_model.", "")
    yield from (plain, f"model.{plain}", f"transformer.{plain}", plain.partition(".")[2])


def _in_halves(tensor: Tensor, heads: int) -> Tensor:
    """Row `2 * i + half` of a head was row `i` of that half."""
    if (
        not 0 < heads <= MAX_HEADS
        or len(tensor.shape) not in (1, 2)
        or not tensor.count
        or tensor.shape[0] % (2 * heads)
    ):
        return tensor
    (source, offset, _, _), (rows, *rest) = tensor.extents[0], tensor.shape
    row, size, extents = tensor.size // rows, rows // heads // 2, []
    for head in range(heads):
        for half in 0, 1:
            box = range((2 * head + half) * size, (2 * head + half + 1) * size), *map(range, rest)
            strides = 2 * row, *[tensor.bytes_for(1)] * len(rest)
            extents.append(Extent(source, offset + (2 * head * size + half) * row, strides, box))
    return replace(tensor, extents=tuple(extents))


def _expert_of(stack: Tensor, number: int) -> Tensor:
    extent = stack.extents[0]._replace(offset=stack.extents[0].offset + number * stack.size // stack.shape[0])
    return replace(stack, name=f"{stack.name}[{number}]", shape=stack.shape[1:], extents=(extent,))


def _one_above_the_other(gate: Tensor, up: Tensor) -> Tensor | None:
    if (gate.shape, gate.type_name) != (up.shape, up.type_name):
        return None
    experts, rows, columns = gate.shape
    boxes = ((range(experts), range(start, start + rows), range(columns)) for start in (0, rows))
    extents = tuple(half.extents[0]._replace(box=box) for half, box in zip((gate, up), boxes, strict=True))
    return replace(
        gate, shape=(experts, 2 * rows, columns), extents=extents, is_readable=gate.is_readable and up.is_readable
    )
