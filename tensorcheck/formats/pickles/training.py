"""What the structure of a pickle says of its training: what each tensor is for, the ranks, and the step."""

from typing import Any, NamedTuple

from tensorcheck.dtypes import U8, U32
from tensorcheck.formats.base import Parameter
from tensorcheck.formats.pickles.standins import StandIn, attributes, fields, is_dict, is_module
from tensorcheck.patterns import regex
from tensorcheck.records.tensors import Purpose, Tensor

MODEL_KEYS = "state_dict", "model", "model_state_dict", "model_state", "net", "module"  # at the top of a save
WEIGHT_KEYS = "weight", "bias", "kernel"
MAX_METADATA = 100
WORLD_SIZES = {  # where DeepSpeed and Megatron keep the number of ranks along each axis
    ("dp_world_size",): "data",
    ("optimizer_state_dict", "partition_count"): "data",
    ("mp_world_size",): "model",
    ("args", "tensor_model_parallel_size"): "model",
    ("args", "pipeline_model_parallel_size"): "pipeline",
}


class Signature(NamedTuple):
    """A dict or an object that has all the `signs` keeps tensors of this purpose: under `keys`, or else anywhere."""

    purpose: Purpose
    signs: tuple[str, ...]
    keys: tuple[str, ...] = ()


SIGNATURES = (
    Signature(Purpose.OPTIMIZER, ("state", "param_groups"), ("state", "param_groups", "defaults")),
    Signature(Purpose.OPTIMIZER, ("exp_avg", "exp_avg_sq")),
    Signature(Purpose.OPTIMIZER, ("zero_stage", "partition_count")),  # DeepSpeed
    Signature(Purpose.TRAINING, ("last_epoch", "_step_count")),  # a scheduler
    Signature(Purpose.TRAINING, ("last_epoch", "num_bad_epochs")),
    Signature(Purpose.TRAINING, ("growth_factor", "_growth_tracker")),  # a loss scaler
    Signature(Purpose.TRAINING, ("pytorch-lightning_version",), ("callbacks", "loops", "lr_schedulers")),
    Signature(Purpose.LOG, ("_defaults", "_reductions")),  # torchmetrics
    Signature(Purpose.LOG, ("_log_history", "_count_history")),  # MMEngine
)
PACKAGES = {"optax.": Purpose.OPTIMIZER, "numpy.random.": Purpose.TRAINING}  # of the classes of objects
# The states of random generators: PyTorch's for the CPU, CUDA and Metal, each new and old, and NumPy's.
GENERATORS = {(U8, (5056,)), (U8, (5048,)), (U8, (16,)), (U8, (816,)), (U8, (44,)), (U8, (36,)), (U32, (624,))}
NAMES_A_LOG = regex(
    r"(?i)(^|[./_])(histor(y|ies)|metrics|meters|losses|logs|grad(ient)?_?norms?)([./_]|\Z)|(^|[./_])log[./]"
)


class Holder:
    """A container or an object, which gives each thing in it a purpose."""

    def __init__(self, node: Any, inherited: Purpose, is_root: bool) -> None:
        self.is_root, self.is_module = is_root, is_module(node)
        self.is_state_dict = inherited is Purpose.UNKNOWN and _is_state_dict(node)
        self.signature = None if self.is_state_dict else _signature_of(node)
        self.purpose = Purpose.MODEL if self.is_module else _purpose_of_class(node) or inherited

    def purpose_of_member(self, key: Any, node: Any) -> Purpose:
        """Gives the purpose of an entry or an item, or of what a module's `state_dict` has."""
        if self.signature and (not self.signature.keys or key in self.signature.keys):
            return self.signature.purpose
        if self.is_state_dict and isinstance(node, StandIn) and not is_dict(node):
            return Purpose.MODEL
        if self.purpose is Purpose.OPTIMIZER and key == "params":  # an optimizer that was pickled whole has them
            return Purpose.MODEL
        return Purpose.MODEL if self.is_root and key in MODEL_KEYS else self.purpose

    def purpose_of_attribute(self, key: Any, node: Any) -> Purpose:
        """Gives that of any other attribute. A module's are constants, since `state_dict` leaves them out."""
        return Purpose.CONSTANT if self.is_module and not self.signature else self.purpose_of_member(key, node)


def purpose_of_loose(tensor: Tensor, name: str) -> Purpose:
    """Guesses the purpose of a tensor that nothing known holds. `name` is made of the keys that lead to it."""
    if is_weight_key(name) or sum(length > 1 for length in tensor.shape) > 1:
        return Purpose.UNKNOWN
    if (tensor.dtype, tensor.shape) in GENERATORS:
        return Purpose.TRAINING
    return Purpose.LOG if NAMES_A_LOG.search(name) else Purpose.UNKNOWN


def is_weight_key(key: Any) -> bool:
    return type(key) is str and key.rpartition(".")[2] in WEIGHT_KEYS


def _is_state_dict(node: Any) -> bool:
    """Whether a dict has the attribute `_metadata`, which a module gives its state dict, or holds a weight."""
    if not is_dict(node):
        return False
    if isinstance(node, StandIn) and "_metadata" in attributes(node):
        return True
    return any(is_weight_key(key) and isinstance(value, StandIn) for key, value in fields(node).items())


def _signature_of(node: Any) -> Signature | None:
    keys = fields(node)
    for signature in SIGNATURES:
        if signature.signs[0] in keys and all(sign in keys for sign in signature.signs):
            return signature
    return None


def _purpose_of_class(node: Any) -> Purpose | None:
    if not isinstance(node, StandIn):
        return None
    return next((purpose for package, purpose in PACKAGES.items() if node.maker.startswith(package)), None)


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


def parameter_groups(name: str, optimizer: Any) -> list[list[Parameter]]:
    """Lists an optimizer's parameters. It numbers them, and since PyTorch 2.6 keeps any names that it was given."""
    groups, prefix = fields(optimizer)["param_groups"], f"{name}.state." if name else "state."
    if type(groups) is not list:
        return []
    room, found = len(fields(fields(optimizer).get("state"))) * 4 + 1000, []  # since lists may be shared
    for group in groups[:room]:
        numbers, names = fields(group).get("params"), fields(group).get("param_names")
        if type(numbers) is not list or len(numbers) > room:
            return []
        room -= len(numbers)
        if not all(type(number) is int and number.bit_length() <= 64 for number in numbers):
            return []
        if type(names) is not list or len(names) != len(numbers) or not all(type(name) is str for name in names):
            names = [None] * len(numbers)
        found.append([Parameter(f"{prefix}{number}", name) for number, name in zip(numbers, names, strict=True)])
    return found
