"""What may hold values in a pickle, and is no tensor: lists of floats, and strings of bytes."""

import math
from typing import Any

from tensorcheck.formats import limits
from tensorcheck.formats.pickles.arrays import scalar_in
from tensorcheck.formats.pickles.standins import Payload
from tensorcheck.formats.pickles.walk import Place
from tensorcheck.patterns import regex

MIN_BYTES, MIN_FLOATS = 256, 64  # in a string or a list that is listed
OF_A_WEIGHT = regex(r"(^|\.)(weight|bias|kernel)(\.\d+)*\Z")  # the numbers are those of an object's arguments
# How the files of torch.save, new and old, of NumPy and of safetensors begin.
A_FILE_OF_TENSORS = regex(r'(?s)PK\x03\x04.*data\.pkl|\x80.{1,12}l\xfc\x9cF\xf9|\x93NUMPY|.{4}\0{4}\{"')
START_BYTES = 256


def may_hold_values(place: Place) -> bool:
    node = place.node
    if isinstance(node, Payload):
        return node.holds != "text"
    if type(node) is not list:
        return type(node) is bytes and len(node) >= MIN_BYTES
    if len(node) >= MIN_FLOATS and all(type(scalar_in(item)) is float for item in node):
        return True
    return _count_nested_floats(node) >= MIN_FLOATS and bool(OF_A_WEIGHT.search(place.name))


def surely_holds_weights(place: Place) -> bool:
    """Whether it has a weight's name, or is a file of tensors. Transformer Engine's `_extra_state` holds scales."""
    if OF_A_WEIGHT.search(place.name):
        return True
    if not isinstance(place.node, Payload) or place.purpose.is_training_state or "_extra_state" in place.name:
        return False
    start = place.node.part.read(0, START_BYTES)
    return bool(A_FILE_OF_TENSORS.match(start.decode("latin-1" if place.node.holds == "bytes" else "utf-8", "ignore")))


def _count_nested_floats(node: Any) -> int:
    """Takes each list for as long as the first of its depth, as in what `tolist` gives."""
    shape: list[int] = []
    while type(node) is list and node and len(shape) < limits.MAX_RANK:
        shape.append(len(node))
        node = node[0]
    return math.prod(shape) if len(shape) > 1 and type(node) is float else 0
