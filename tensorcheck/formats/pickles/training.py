"""What a pickle says of the training that saved it."""

from typing import Any

from tensorcheck.formats.base import Parameter
from tensorcheck.formats.pickles.standins import fields
from tensorcheck.formats.pickles.walk import Place

MAX_METADATA = 100
WORLD_SIZES = {  # where DeepSpeed and Megatron keep the number of ranks along each axis
    ("dp_world_size",): "data",
    ("optimizer_state_dict", "partition_count"): "data",
    ("mp_world_size",): "model",
    ("args", "tensor_model_parallel_size"): "model",
    ("args", "pipeline_model_parallel_size"): "pipeline",
}


def world_sizes(root: Any) -> dict[str, int]:
    found = {}
    for keys, axis in WORLD_SIZES.items():
        value = root
        for key in keys:
            value = fields(value).get(key)
        match value:
            case (int() as size) | [int() as size, *_] if 0 < size < 1 << 20:  # a list has one for each group
                found[axis] = size
    return found


def metadata(root: Any) -> dict[str, str]:
    """Gives the numbers and short strings at the top, such as the epoch."""
    found: dict[str, str] = {}
    for key, value in fields(root).items():
        is_number = type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 64)
        if type(key) is str and (is_number or type(value) is str) and len(found) < MAX_METADATA:
            found[key] = str(value)
    return found


def parameter_groups(optimizer: Place) -> list[list[Parameter]]:
    """An optimizer numbers its parameters. Since PyTorch 2.6 it keeps their names too, if it was given them."""
    groups, prefix = fields(optimizer.node)["param_groups"], f"{optimizer.name}.state." if optimizer.name else "state."
    room, found = len(fields(fields(optimizer.node).get("state"))) * 4 + 1000, []  # since lists may be shared
    for group in groups[:room] if type(groups) is list else ():
        numbers, names = fields(group).get("params"), fields(group).get("param_names")
        if type(numbers) is not list or (room := room - len(numbers)) < 0:
            return []
        if not all(type(number) is int and number.bit_length() <= 64 for number in numbers):
            return []
        if type(names) is not list or len(names) != len(numbers) or not all(type(name) is str for name in names):
            names = [None] * len(numbers)
        found.append([Parameter(f"{prefix}{number}", name) for number, name in zip(numbers, names, strict=True)])
    return found
