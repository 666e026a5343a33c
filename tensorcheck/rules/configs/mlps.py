"""Holds the matrices of MLPs and experts to the config, on both axes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.configs.fit import WIDTHS, ConfigSection, Fit, StatedSize
from tensorcheck.rules.stacks import Stack

OF_ATTENTION = regex(r"[aA]tt(n|ention)[._]")
DOWN = regex(
    r"((.*[._])?(down_proj|ffn_down(_exps|_shexp)?|fc2|w2|dense_4h_to_h|output[._]dense|mlp\.c_proj|linear_?2|fc_out|net\.2"
    r"|output_linear|ffn_output|lin2)|.*\.[wW]o)(\.weight)?"
)
UP = regex(r"(.*\.)?((gate|up)_proj|ffn_(gate|up)(_exps|_shexp)?|intermediate\.dense)(\.weight)?")
FUSED = regex(r"(.*\.)?(gate_up|up_gate)_proj(\.weight)?")
MLP_WIDTHS = regex(r"intermediate_(size|dim)|ffn_(hidden_size|dim)|d_ff\Z|n_inner|mlp_dim|feed_forward_length")
SHARED_EXPERTS = "n_shared_experts", "num_shared_experts", "moe_num_shared_experts"

Matrices = Mapping[str, list[Tensor]]  # by their names in a layer


def mlps(fit: Fit) -> Iterator[Finding]:
    for section in fit.sections:
        yield from [finding for stack in section.stacks for finding in _of_a_stack(fit, section, stack)][:1]


def _of_a_stack(fit: Fit, section: ConfigSection, stack: Stack) -> Iterator[Finding]:
    other_side = "encoder" if "decoder" in stack.name else "decoder"
    keys = [key for key in section.settings if MLP_WIDTHS.search(key) or (key == "hidden_dim" and section.size("dim"))]
    keys = [key for key in keys if other_side not in key] or (keys if section.size(*WIDTHS) else [])
    if stated := [size for size in map(section.size, keys) if size]:
        yield from _mlp(fit, section, _matrices(stack), stated)


def _matrices(stack: Stack) -> Matrices:
    by_name = defaultdict(list)
    for member in stack.distinct.values():
        for name, tensor in member.items():
            if len(tensor.shape) in (2, 3) and not OF_ATTENTION.search(name):
                by_name[re.sub(r"experts\.\d+", "experts", name)].append(tensor)
    return by_name


def _mlp(fit: Fit, section: ConfigSection, matrices: Matrices, stated: list[StatedSize]) -> Iterator[Finding]:
    """Checks that each MLP has a stated width. A model may have several, and keys for some that it lacks."""
    widths = [*filter(None, [section.number(*WIDTHS)]), *section.numbers_ending("_hidden_size")]
    named = (tensor for name, tensors in matrices.items() if DOWN.fullmatch(name) for tensor in tensors)
    inners = {tensor: inner for tensor in named if (inner := _inner(tensor, widths))}
    if not (found := inners or _unnamed(matrices, widths)):
        return
    fit.compared.append("MLP width")
    allowed = {size.number * times for size in stated for times in (1, section.number(*SHARED_EXPERTS))}
    allowed.update(widths[1:])
    rows = {tensor.shape[0] for tensors in matrices.values() for tensor in tensors}
    odd = [t for t, inner in found.items() if inner not in allowed and not _is_halved(fit, t, inner, allowed, rows)]
    unmatched = [size for size in stated if size.number not in found.values()]
    if unmatched and odd and (inners or len(odd) == len(found)) and not _derives_its_width(fit, section):
        is_of_experts = "exp" in odd[0].name
        alike = (size for size in unmatched if ("moe" in size.key or "expert" in size.key) == is_of_experts)
        yield fit.misfit(next(alike, unmatched[0]), odd[0])
    if inners and (width := section.size(*WIDTHS)):
        yield from _ups(fit, width, widths, matrices, list(inners.values()))


def _inner(down: Tensor, widths: list[int]) -> int:
    """Gives an MLP's inner width, or 0 if it leads to no stated width. Experts and GPT-2's may be transposed."""
    rows, columns = down.shape[-2:]
    if columns in widths and rows not in widths and (len(down.shape) == 3 or "c_proj" in down.name):
        return rows
    return columns if rows in widths or not widths else 0


def _unnamed(matrices: Matrices, widths: list[int]) -> dict[Tensor, int]:
    """Finds MLPs by their shapes alone: a matrix that narrows to the model's width, and one that widens from it."""
    tensors = [tensor for own in matrices.values() for tensor in own if len(tensor.shape) == 2]
    widened = {rows for rows, columns in (tensor.shape for tensor in tensors) if columns in widths[:1]}
    narrowing = (t for t in tensors if t.shape[0] in widths[:1] and t.shape[1] > t.shape[0])
    return {t: t.shape[1] for t in narrowing if t.shape[1] in widened or 2 * t.shape[1] in widened}


def _is_halved(fit: Fit, down: Tensor, inner: int, allowed: set[int], rows: set[int]) -> bool:
    """Whether the stated width counts both halves of a gated MLP, which then has them in one matrix, or has biases."""
    is_fused = 2 * inner in rows and "down_proj" not in down.name
    has_a_bias = down.name.endswith("down_proj.weight") and down.name.removesuffix("weight") + "bias" in fit.tensors
    return 2 * inner in allowed and (is_fused or has_a_bias)


def _derives_its_width(fit: Fit, section: ConfigSection) -> bool:
    """Whether the stated width is only the start of a calculation, as it may be in a model that brings its own code."""
    return fit.brings_its_code or any("adjust" in key and value for key, value in section.settings.items())


def _ups(fit: Fit, width: StatedSize, widths: list[int], matrices: Matrices, inners: list[int]) -> Iterator[Finding]:
    """Holds the matrices that widen to those that narrow."""
    has_a_gate = any("gate" in name for name in matrices)
    for name, tensors in matrices.items():
        if FUSED.fullmatch(name):
            factors = [2]
        elif UP.fullmatch(name):
            factors = [1] if has_a_gate else [1, 2]  # it may hold the gate too
        else:
            continue
        shapes = [(factor * inner, own) for inner in inners for factor in factors for own in widths]
        if len(tensors[0].shape) == 3:  # experts may be stored either way round
            shapes += [shape[::-1] for shape in shapes]
        if not any(tensor.shape[-2:] in shapes for tensor in tensors):
            yield fit.misfit(width, tensors[0], f"the shape {list(shapes[0])}")
