"""ONNX: a protobuf whose weights are initializers and `Constant` nodes. The numbers are those of onnx.proto."""

import re

from tensorcheck.formats import limits
from tensorcheck.formats.base import Folder, Header, OpenFile, damage
from tensorcheck.formats.onnx.tensors import Tensors
from tensorcheck.formats.parts import Part
from tensorcheck.formats.protobuf import Field, Wire
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Purpose
from tensorcheck.words import counted, listed


class Model:
    IR_VERSION, PRODUCER, GRAPH, OPSETS, METADATA, TRAINING, FUNCTIONS = 1, 2, 7, 8, 14, 20, 25


class Graph:
    NODES, INITIALIZERS, SPARSE_INITIALIZERS = 1, 5, 15


class Node:
    INPUTS, OUTPUTS, NAME, OPERATOR, ATTRIBUTES = 1, 2, 3, 4, 5


class Attribute:
    NAME, FLOAT, TENSOR, GRAPH, FLOATS, TENSORS, GRAPHS, SPARSE_TENSOR, SPARSE_TENSORS = 1, 2, 5, 6, 7, 10, 11, 22, 23


class Function:
    NODES, DEFAULTS = 7, 11


# What these operators are given is learned, and so is what has such a name. Anything else may be a mask or a bound.
TAKES_WEIGHTS = re.compile(r"Conv|Gemm|MatMul|Gather|Norm|LSTM|GRU|RNN|PRelu|[qQ]uantize|QLinear|Einsum")
NAMES_A_WEIGHT = re.compile(r"(?i)(weight|bias|kernel|gamma|beta)(\Z|[^a-z])")


def read_file(file: OpenFile, start: bytes, folder: Folder) -> Header:
    wire = Wire(Part.whole(file))
    reader = _Reader(wire, Tensors(wire, folder))
    header = reader.tensors.header
    try:
        is_complete = reader.model()
    except ValueError as error:
        header.flaws.append(damage(f"The protobuf is damaged: {error}"))
        is_complete = True
    reader.tensors.find_external_data()
    for tensor in header.tensors:
        is_learned = tensor.name in reader.learned or NAMES_A_WEIGHT.search(tensor.name)
        tensor.purpose = Purpose.MODEL if is_learned else Purpose.CONSTANT
    if wire.needed > file.size or not is_complete:
        missing = (
            f"at least its last {counted(wire.needed - file.size, 'byte')}" if wire.needed > file.size else "its end"
        )
        cut = reader.tensors.cut
        problem = f"The file lacks {missing}, after {counted(len(header.tensors) - len(cut), 'whole tensor')}"
        header.flaws.append(Flaw("truncated", f"{problem}; it cuts off {listed(cut)}" if cut else problem))
    limits.check_views(header.tensors, file.size + reader.tensors.external_bytes)
    return header


class _Reader:
    """It goes through the large messages as they lie, so that a file is read from its start to its end."""

    def __init__(self, wire: Wire, tensors: Tensors) -> None:
        self.wire, self.tensors = wire, tensors
        self.learned: set[str] = set()

    def model(self) -> bool:
        """Says whether it has all that a model must have. A file may end between two fields."""
        wire, metadata, version, seen = self.wire, self.tensors.header.metadata, 0, set()
        producer: list[Field] = []
        for number, field in wire.fields(wire.whole):
            seen.add(number)
            match number:
                case Model.IR_VERSION:
                    version = wire.integer([field])
                case Model.PRODUCER:
                    producer = [field]
                case Model.GRAPH:
                    self.graph(field, 0)
                case Model.OPSETS:
                    wire.message(field)  # which raises if it is damaged
                case Model.METADATA:
                    pair = wire.message(field)
                    metadata[wire.text(pair[1])] = wire.text(pair[2])
                case Model.TRAINING:
                    graphs = wire.message(field)
                    for graph in graphs[1] + graphs[2]:
                        self.graph(graph, 0)
                case Model.FUNCTIONS:
                    function = wire.message(field)
                    for node in function[Function.NODES]:
                        self.node(node, 0)
                    for default in function[Function.DEFAULTS]:
                        self.attribute(default, "default", False, 0)
        if producer:
            metadata["producer"] = wire.text(producer)
        return Model.GRAPH in seen and (Model.OPSETS in seen or version < 3)

    def graph(self, graph: Field, depth: int) -> None:
        if depth > limits.MAX_NESTING:
            raise limits.beyond(limits.MAX_NESTING, "graphs within each other")
        for number, field in self.wire.fields(graph):
            match number:
                case Graph.NODES:
                    self.node(field, depth)
                case Graph.INITIALIZERS:
                    self.tensors.add(field)
                case Graph.SPARSE_INITIALIZERS:
                    self.tensors.add_sparse(field)

    def node(self, field: Field, depth: int) -> None:
        wire, node = self.wire, self.wire.message(field)
        operator = wire.text(node[Node.OPERATOR])
        if TAKES_WEIGHTS.search(operator):
            self.learned.update(wire.text([name]) for name in node[Node.INPUTS])
        for attribute in node[Node.ATTRIBUTES]:
            owner = wire.text(node[Node.OUTPUTS][:1] or node[Node.NAME])
            self.attribute(attribute, owner, operator == "Constant", depth)

    def attribute(self, field: Field, owner: str, is_its_value: bool, depth: int) -> None:
        attribute = self.wire.message(field)
        name = owner if is_its_value else f"{owner}.{self.wire.text(attribute[Attribute.NAME])}"
        for tensor in attribute[Attribute.TENSOR] + attribute[Attribute.TENSORS]:
            self.tensors.add(tensor, name)
        for tensor in attribute[Attribute.SPARSE_TENSOR] + attribute[Attribute.SPARSE_TENSORS]:
            self.tensors.add_sparse(tensor, name)
        if attribute[Attribute.FLOATS]:
            self.tensors.add_floats(attribute[Attribute.FLOATS], name)
        elif is_its_value and attribute[Attribute.FLOAT]:
            self.tensors.add_floats(attribute[Attribute.FLOAT][-1:], name, is_scalar=True)
        for graph in attribute[Attribute.GRAPH] + attribute[Attribute.GRAPHS]:
            self.graph(graph, depth + 1)
