"""ONNX: a protobuf whose weights are initializers and `Constant` nodes."""

import re
from collections.abc import Iterator

from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.onnx.schema import (
    OPSET,
    PAIR,
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TrainingProto,
)
from tensorcheck.formats.onnx.tensors import Tensors
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.protobuf import Field, Wire
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Purpose
from tensorcheck.words import counted, listed

# What these operators are given is learned, and so is what has such a name. Anything else may be a mask or a bound.
TAKES_WEIGHTS = re.compile(r"Conv|Gemm|MatMul|Gather|Norm|LSTM|GRU|RNN|PRelu|[qQ]uantize|QLinear|Einsum")
NAMES_A_WEIGHT = re.compile(r"(?i)(weight|bias|kernel|gamma|beta)(\Z|[^a-z])")
INITIAL_STATES = slice(5, 7)  # among the inputs of a recurrent operator; they are usually zeros
COMPILED_GRAPH = "EPContext"  # ONNX Runtime's operator for a graph that a vendor's compiler has taken, with its weights
TENSOR_START = re.compile(rb"\x10[\x01-\x1f][\x22\x2a\x3a\x42\x4a\x52\x5a]")  # a dtype, then a name or values
LARGE_FIELD_BYTES = 4096


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    wire = Wire(FilePart.whole(file))
    parser = _ModelParser(wire, Tensors(wire, folder))
    header = parser.tensors.header
    try:
        is_complete = parser.model()
    except ValueError as error:
        header.flaws.append(damage(f"The protobuf is damaged: {error}"))
        is_complete = True
    parser.tensors.find_external_data()
    header.skipped += parser.unread()
    for tensor in header.tensors:
        stem = tensor.name.partition("#")[0]  # since branches may use one name, which is then numbered
        is_learned = tensor.name in parser.learned or stem in parser.learned or NAMES_A_WEIGHT.search(tensor.name)
        tensor.purpose = Purpose.MODEL if is_learned else Purpose.CONSTANT
    if wire.needed > file.size or not is_complete:
        lacking, cut = wire.needed - file.size, parser.tensors.cut
        missing = f"at least its last {counted(lacking, 'byte')}" if lacking > 0 else "its end"
        problem = f"The file lacks {missing}, after {counted(len(header.tensors) - len(cut), 'whole tensor')}"
        header.flaws.append(Flaw(Breach.TRUNCATED, f"{problem}; it cuts off {listed(cut)}" if cut else problem))
    limits.check_views(header.tensors, file.size + parser.tensors.external_bytes)
    return header


class _ModelParser:
    """Finds a model's tensors. It takes large messages as they lie, so a file is read from its start to its end."""

    def __init__(self, wire: Wire, tensors: Tensors) -> None:
        self.wire, self.tensors = wire, tensors
        self.learned: set[str] = set()  # the names of tensors
        self.compiled: list[str] = []  # the names of nodes

    def model(self) -> bool:
        """Says whether it has all that a model must have. A file may end between two fields."""
        wire, metadata, version, seen = self.wire, self.tensors.header.metadata, 0, set()
        producer: list[Field] = []
        for number, field in wire.fields(wire.whole, ModelProto.SCHEMA):
            seen.add(number)
            match number:
                case ModelProto.IR_VERSION:
                    version = wire.integer([field])
                case ModelProto.PRODUCER:
                    producer = [field]
                case ModelProto.GRAPH:
                    self.graph(field)
                case ModelProto.OPSETS:
                    wire.check(field, OPSET)
                case ModelProto.METADATA:
                    pair = wire.message(field, PAIR)
                    metadata[wire.text(pair[1])] = wire.text(pair[2])
                case ModelProto.TRAINING:
                    training = wire.message(field, TrainingProto.SCHEMA)
                    for graph in training[TrainingProto.INITIALIZATION] + training[TrainingProto.ALGORITHM]:
                        self.graph(graph)
                case ModelProto.FUNCTIONS:
                    function = wire.message(field, FunctionProto.SCHEMA)
                    for node in function[FunctionProto.NODES]:
                        self.node(node)
                    for default in function[FunctionProto.DEFAULTS]:
                        self.attribute(default, "default", is_its_value=False)
        if producer:
            metadata["producer"] = wire.text(producer)
        return ModelProto.GRAPH in seen and (ModelProto.OPSETS in seen or version < 3)

    def graph(self, graph: Field) -> None:
        for number, field in self.wire.fields(graph, GraphProto.SCHEMA):
            match number:
                case GraphProto.NODES:
                    self.node(field)
                case GraphProto.INITIALIZERS:
                    self.tensors.add(field)
                case GraphProto.SPARSE_INITIALIZERS:
                    self.tensors.add_sparse(field)

    def node(self, field: Field) -> None:
        wire, node = self.wire, self.wire.message(field, NodeProto.SCHEMA)
        operator = wire.text(node[NodeProto.OPERATOR])
        if TAKES_WEIGHTS.search(operator):
            inputs = [wire.text([name]) for name in node[NodeProto.INPUTS]]
            if operator.endswith(("LSTM", "GRU", "RNN")):
                del inputs[INITIAL_STATES]
            self.learned.update(inputs)
        if operator == COMPILED_GRAPH:
            self.compiled.append(wire.text(node[NodeProto.NAME] or node[NodeProto.OUTPUTS][:1]))
        for attribute in node[NodeProto.ATTRIBUTES]:
            is_its_value = operator == "Constant"
            fingerprint = None if is_its_value else wire.fingerprint(attribute, AttributeProto.SCHEMA)
            if fingerprint not in wire.sound:
                owner = wire.text(node[NodeProto.OUTPUTS][:1] or node[NodeProto.NAME])
                if not self.attribute(attribute, owner, is_its_value):
                    wire.remember(fingerprint)

    def attribute(self, field: Field, owner: str, is_its_value: bool) -> bool:
        """Adds its tensors. Says whether it has any, or a graph that may."""
        attribute = self.wire.message(field, AttributeProto.SCHEMA)
        if not is_its_value and AttributeProto.WITH_VALUES.isdisjoint(attribute):
            return False
        name = owner if is_its_value else f"{owner}.{self.wire.text(attribute[AttributeProto.NAME])}"
        for tensor in attribute[AttributeProto.TENSOR] + attribute[AttributeProto.TENSORS]:
            self.tensors.add(tensor, name)
        for tensor in attribute[AttributeProto.SPARSE_TENSOR] + attribute[AttributeProto.SPARSE_TENSORS]:
            self.tensors.add_sparse(tensor, name)
        if attribute[AttributeProto.FLOATS]:
            self.tensors.add_floats(attribute[AttributeProto.FLOATS], name)
        elif is_its_value and attribute[AttributeProto.FLOAT]:
            self.tensors.add_floats(attribute[AttributeProto.FLOAT][-1:], name, is_scalar=True)
        for graph in attribute[AttributeProto.GRAPH] + attribute[AttributeProto.GRAPHS]:
            self.graph(graph)
        return True

    def unread(self) -> Iterator[Skipped]:
        """Lists where else values may lie. A field is unknown if ONNX is newer, or if its number was damaged."""
        if self.compiled:
            yield Skipped(f"{listed(self.compiled)}: their weights are in a compiled graph, which is not read", True)
        if self.wire.unknown:
            size = sum(field.stop - field.start for field in self.wire.unknown)
            has_numbers = any(
                stop - start >= LARGE_FIELD_BYTES or TENSOR_START.search(self.wire.read(start, stop - start))
                for _, start, stop, _ in self.wire.unknown
            )
            yield Skipped(f"{counted(size, 'byte')} in fields that tensorcheck does not know", has_numbers)
