"""The messages of onnx.proto, with names for the fields that are read."""

from tensorcheck.formats.protobuf import FIXED_32, FIXED_64, SIZED, VARINT, Schema

PAIR = Schema(sized=(1, 2))  # a key and its value
OPSET = Schema(sized=(1,), integers=(2,))

# A type may be a sequence, a map or an optional of another type, so its fields are filled in afterwards.
TYPE = Schema(sized=(6,))
TENSOR_TYPE = Schema(integers=(1,), checked={2: Schema(checked={1: Schema(sized=(2, 3), integers=(1,))})})
WRAPPED_TYPE, MAP_TYPE = Schema(checked={1: TYPE}), Schema(integers=(1,), checked={2: TYPE})
_TYPES = {1: TENSOR_TYPE, 4: WRAPPED_TYPE, 5: MAP_TYPE, 7: PAIR, 8: TENSOR_TYPE, 9: WRAPPED_TYPE}
TYPE.checked_tags.update({number << 3 | SIZED: schema for number, schema in _TYPES.items()})
VALUE_INFO = Schema(sized=(1, 3), checked={2: TYPE, 4: PAIR})
ANNOTATION = Schema(sized=(1,), checked={2: PAIR})

# How a model is spread over several devices.
DEVICE_GROUP = Schema(integers=(1,), lists={2: VARINT})
SHARDED_AXIS = Schema(integers=(1,), checked={2: Schema(sized=(2,), integers=(1, 3))})
SHARDING = Schema(sized=(1,), lists={2: VARINT}, checked={3: DEVICE_GROUP, 4: SHARDED_AXIS})
NODE_DEVICES = Schema(sized=(1,), integers=(3,), checked={2: SHARDING})
MODEL_DEVICES = Schema(sized=(1, 3), integers=(2,))


class ModelProto:
    IR_VERSION, PRODUCER, GRAPH, OPSETS, METADATA, TRAINING, FUNCTIONS = 1, 2, 7, 8, 14, 20, 25
    SCHEMA = Schema(sized=(2, 3, 4, 6, 7, 8, 14, 20, 25), integers=(1, 5), checked={26: MODEL_DEVICES})


class TrainingProto:
    INITIALIZATION, ALGORITHM = 1, 2
    SCHEMA = Schema(sized=(1, 2), checked={3: PAIR, 4: PAIR})


class FunctionProto:
    NODES, DEFAULTS = 7, 11
    SCHEMA = Schema(sized=(1, 4, 5, 6, 7, 8, 10, 11, 13), checked={9: OPSET, 12: VALUE_INFO, 14: PAIR})


class GraphProto:
    NODES, INITIALIZERS, SPARSE_INITIALIZERS = 1, 5, 15
    SCHEMA = Schema(
        sized=(1, 2, 5, 10, 15), checked={11: VALUE_INFO, 12: VALUE_INFO, 13: VALUE_INFO, 14: ANNOTATION, 16: PAIR}
    )


class NodeProto:
    INPUTS, OUTPUTS, NAME, OPERATOR, ATTRIBUTES = 1, 2, 3, 4, 5
    SCHEMA = Schema(sized=range(1, 9), checked={9: PAIR, 10: NODE_DEVICES})


class AttributeProto:
    NAME, FLOAT, TENSOR, GRAPH, FLOATS, TENSORS, GRAPHS, SPARSE_TENSOR, SPARSE_TENSORS = 1, 2, 5, 6, 7, 10, 11, 22, 23
    WITH_VALUES = frozenset((TENSOR, GRAPH, FLOATS, TENSORS, GRAPHS, SPARSE_TENSOR, SPARSE_TENSORS))
    SCHEMA = Schema(
        sized=(1, 4, 5, 6, 9, 10, 11, 13, 21, 22, 23),
        integers=(3, 20),
        floats=(2,),
        lists={7: FIXED_32, 8: VARINT},
        checked={14: TYPE, 15: TYPE},
    )


class SparseProto:
    VALUES, INDICES = 1, 2
    SCHEMA = Schema(sized=(1, 2), lists={3: VARINT})


class TensorProto:
    SHAPE, TYPE, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 8, 9, 13, 14
    FLOATS, INT32S, STRINGS, INT64S, DOUBLES, UINT64S = 4, 5, 6, 7, 10, 11
    VARINT_LISTS = INT32S, INT64S, UINT64S  # which may be large, so they are checked as their values are read
    SCHEMA = Schema(
        sized=(6, 8, 9, 12, 13, *VARINT_LISTS),
        integers=(2, 14, *VARINT_LISTS),
        lists={1: VARINT, 4: FIXED_32, 10: FIXED_64},
        checked={3: Schema(integers=(1, 2)), 16: PAIR},
    )
