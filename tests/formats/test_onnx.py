"""ONNX as its own library writes it, with `onnx.load` as the oracle."""

import os
from itertools import permutations

import numpy as np
import onnx
import pytest
from google.protobuf import message_factory
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import tensorcheck
from tensorcheck.formats import limits
from tests.files import READ, alarms, essence, gaps, planted, run, save, weights
from tests.saves import (
    ABOUT_VALUES,
    assert_commands_agree,
    assert_holds,
    damaged,
    flip,
    large_values,
    lengthened,
    rules_of,
    tensors_of,
)
from tests.servers import Web

DTYPES = [name for name in READ if not name.startswith("F6")]
ARRAYS = {"a.weight": weights((60, 50)), "b.weight": weights((40, 30), "F16"), "ids": weights(3, "I64")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def graph_of(arrays, nodes=(), convert=numpy_helper.from_array):
    return helper.make_graph(nodes, "graph", [], [], [convert(x, name) for name, x in arrays.items()])


def store(path, arrays, nodes=(), **options):
    onnx.save(helper.make_model(graph_of(arrays, nodes)), path, **options)
    return path


def store_outside(path, arrays=ARRAYS, location="model.onnx_data"):
    return store(path, arrays, save_as_external_data=True, location=location)


def as_a_list(x, name):
    return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.flatten())


def loaded(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("convert", [numpy_helper.from_array, as_a_list])
@pytest.mark.parametrize("shape", [(3, 2), (300, 40)])
def test_each_dtype_as_bytes_and_as_a_list(path, device, convert, shape):
    onnx.save(helper.make_model(graph_of({name: weights(shape, name) for name in DTYPES}, (), convert)), path)
    assert_holds(tensorcheck.scan(path, device=device), loaded(path))


def test_constants_subgraphs_and_sparse_tensors(path):
    x = [weights((4, 3), seed=seed) for seed in range(4)]
    constant = helper.make_node("Constant", [], ["constant"], value=numpy_helper.from_array(x[0]))
    floats = helper.make_node("Constant", [], ["floats"], value_floats=x[1].ravel().tolist())
    branches = {"then_branch": graph_of({"inner": x[2]}), "else_branch": graph_of({}, [floats])}
    graph = graph_of({}, [constant, helper.make_node("If", ["c"], ["y"], **branches)])
    parts = numpy_helper.from_array(x[3][0], "sparse"), numpy_helper.from_array(indices := np.array([1, 4, 7]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [9]))
    onnx.save(helper.make_model(graph), path)
    expected = {"constant": x[0], "floats": x[1].ravel(), "inner": x[2], "sparse": x[3][0], "sparse.indices": indices}
    assert_holds(tensorcheck.scan(path), expected)


def test_a_graphs_fill_values_are_no_alarm_but_its_weights_are_judged(path):
    fills = {"low": np.float32(np.finfo(np.float32).min), "fill": np.full((8, 8), -np.inf, np.float32)}
    nodes = [helper.make_node("Where", ["c", "low", "fill"], ["y"]), helper.make_node("MatMul", ["y", "m"], ["z"])]
    assert alarms(store(path, fills | {"m": weights((8, 8))}, nodes)) == []
    assert alarms(store(path, fills | {"m": planted(weights((8, 8)), (1, 2), -np.inf)}, nodes)) == ["error inf"]
    assert alarms(store(path, {"fill": np.float32(np.nan), "m": weights((8, 8))}, nodes)) == ["error nan"]


def test_the_initial_state_of_a_recurrent_layer_is_no_weight(path):
    zeros, nodes = np.zeros((2, 1, 8), np.float32), [helper.make_node("LSTM", ["x", "w", "r", "", "", "h"], ["y"])]
    assert alarms(store(path, {"w": weights((2, 32, 8)), "h": zeros}, nodes)) == []
    assert alarms(store(path, {"w": zeros, "h": zeros}, nodes)) == ["warning constant-matrix"]


def test_a_weight_is_judged_in_each_branch_that_uses_its_name(path):
    x, nodes = weights((8, 8)), [helper.make_node("MatMul", ["x", "m"], ["y"])]
    for one, other in permutations([x, planted(x, (1, 2), -np.inf)]):
        branches = {"then_branch": graph_of({"m": one}, nodes), "else_branch": graph_of({"m": other}, nodes)}
        assert alarms(store(path, {}, [helper.make_node("If", ["c"], ["y"], **branches)])) == ["error inf"]


@pytest.mark.parametrize("location", ["model.onnx_data", "weights.bin", "data/weights"])
def test_external_data(path, location):
    (path.parent / "data").mkdir()
    report = tensorcheck.scan(store_outside(path, location=location).parent)
    assert_holds(report, ARRAYS)
    assert (report.passed, report.not_checked, len(report.files)) == (True, (), 2)
    os.truncate(data := path.parent / location, data.stat().st_size - 1)
    assert [(f.rule, f.tensor) for f in tensorcheck.scan(path).findings] == [("truncated", "b.weight")]
    data.unlink()
    assert alarms(path) == ["error missing-shard"]


@pytest.mark.parametrize("way", ["../outside", "a/../../outside", "absolute", "link"])
def test_a_path_that_leads_out_of_the_folder_is_not_read(tmp_path, way):
    (folder := tmp_path / "model").mkdir()
    model = onnx.load(store_outside(path := folder / "model.onnx"), load_external_data=False)
    outside = (folder / "model.onnx_data").rename(tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    for tensor in model.graph.initializer[:2]:
        tensor.external_data[0].value = str(outside) if way == "absolute" else way
    path.write_bytes(model.SerializeToString())
    report = tensorcheck.scan(path)
    assert (report.passed, tensors_of(report)["a.weight"].max) == (False, None)


def test_the_links_of_the_hugging_face_cache(tmp_path):
    (blobs := tmp_path / "models--a/blobs").mkdir(parents=True)
    (snapshot := tmp_path / "models--a/snapshots/0").mkdir(parents=True)
    store_outside(snapshot / "model.onnx")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    assert_holds(tensorcheck.scan(snapshot), ARRAYS)


@pytest.mark.parametrize("write", [store, store_outside])
def test_every_command_gives_what_it_does_for_safetensors(path, tmp_path, device, write):
    twin = save(tmp_path / "twin", {"w": large_values()})
    assert_commands_agree(write(path, {"w": large_values()}), twin, tmp_path / "out.safetensors", device)


def test_at_a_url(path):
    with Web() as web:
        web.files |= {file.name: file.read_bytes() for file in store_outside(path).parent.iterdir()}
        remote = tensorcheck.scan(f"{web.url}/model.onnx")
        web.shutdown()
    assert essence(remote, web.url) == essence(tensorcheck.scan(path), path.parent)


def test_an_output_does_not_replace_the_external_data(path):
    data = store_outside(path, location="weights").with_name("weights")
    before = data.read_bytes()
    assert (run("unscale", path, data, "--scale", 2).returncode, data.read_bytes()) == (2, before)


def test_a_file_that_ends_anywhere_is_an_error(path):
    whole = store(path, {"a": weights((4, 4)), "b": weights(3, "I64")}).read_bytes()
    for size in range(3, len(whole)):
        path.write_bytes(whole[:size])
        assert rules_of(path) == [("error", "truncated")], size


def test_too_many_fields_are_refused(path):
    path.write_bytes(b"\x08\x09" + b"\x12\0" * limits.MAX_FIELDS)
    assert "fields in a protobuf" in gaps(tensorcheck.scan(path))[0]


def test_what_passes_after_random_damage_is_what_onnx_loads(path):
    graph = graph_of({"a": weights((4, 3)), "b": weights(3, "F16")}, [helper.make_node("Relu", ["a"], ["y"])])
    graph.initializer.append(as_a_list(weights(5, "I32"), "c"))
    onnx.save(helper.make_model(graph), path)
    whole, failures = path.read_bytes(), 0
    for data in *damaged(whole, 1000), *lengthened(whole, 100):
        path.write_bytes(data)
        report = tensorcheck.scan(path, ignore=ABOUT_VALUES)
        failures += not report.passed
        if report.passed:
            arrays = [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
            assert_holds(report, dict(zip(tensors_of(report), arrays, strict=True)))
    assert failures > 300


def routes(descriptor=onnx.ModelProto.DESCRIPTOR, route=(), seen=None):
    """Gives each field of onnx.proto once, with the numbers of those in which it lies."""
    seen = set() if seen is None else seen
    for field in descriptor.fields:
        if field not in seen:
            seen.add(field)
            yield field, (*route, field.number)
            if field.message_type:
                yield from routes(field.message_type, (*route, field.number), seen)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def nested(route, data):
    for number in reversed(route):
        data = varint(number << 3 | 2) + varint(len(data)) + data
    return data


def is_loaded(path):
    try:
        return bool(onnx.load(path))
    except DecodeError:
        return False


@pytest.mark.parametrize("data", [b"\x80", b"\xff" * 10 + b"\1" * 6, b"\x0a\x05\x01"])
def test_damage_in_any_field_of_any_message_is_found(path, data):
    whole, refused = store(path, {"w": weights(4)}).read_bytes(), 0
    for field, route in routes():
        tensor = nested([9], bytes(4)) + b"\x10\x01" if field.containing_type.name == "TensorProto" else b""
        path.write_bytes(whole + nested(route[:-1], tensor + nested(route[-1:], data)))
        if not is_loaded(path):
            refused += 1
            assert "error bad-header" in alarms(path), field.full_name
    assert refused > 50


def test_no_field_of_any_message_is_taken_for_damage(path):
    whole, scalar = store(path, {"w": weights(4)}).read_bytes(), numpy_helper.from_array(np.float32(1))
    tensors = [route for field, route in routes() if field.message_type is onnx.TensorProto.DESCRIPTOR]
    for field, route in routes():
        if field.message_type:
            continue
        message = message_factory.GetMessageClass(field.containing_type)()
        if isinstance(message, onnx.TensorProto):
            message.CopyFrom(scalar)
        item = {field.TYPE_STRING: "a", field.TYPE_BYTES: b"abc?", field.TYPE_ENUM: 0}.get(field.type, 1)
        if field.is_repeated:
            getattr(message, field.name).append(item)
        else:
            setattr(message, field.name, item)
        data = message.SerializeToString()
        if route[:-2] in tensors:  # a tensor around it needs its value
            data, route = scalar.SerializeToString() + nested(route[-2:-1], data), route[:-1]
        path.write_bytes(whole + nested(route[:-1], data))
        report = tensorcheck.scan(path)
        assert (is_loaded(path), report.findings, report.not_checked) == (True, (), ()), field.full_name


@pytest.mark.parametrize("depth", [32, 33, 34])
def test_graphs_within_more_graphs_than_protobuf_allows(path, depth):
    whole = store(path, {"w": weights(4)}).read_bytes()
    for innermost in [], [1]:
        path.write_bytes(whole + nested([7, *[1, 5, 6] * depth, *innermost], b""))
        assert tensorcheck.scan(path).passed == is_loaded(path) == (1 + 3 * depth + len(innermost) <= 100)


def test_a_weight_whose_field_is_damaged_is_not_passed_over(path):
    whole = store(path, {"a": weights(4), "b": weights(4)}).read_bytes()
    place = whole.index(nested([5], numpy_helper.from_array(weights(4), "b").SerializeToString()))
    for bit in range(8):
        flip(path, place, 1 << bit)
        assert not tensorcheck.scan(path).passed, bit
        path.write_bytes(whole)


def test_what_may_hold_weights_and_is_not_read_makes_a_scan_incomplete(path):
    whole = store(path, ARRAYS).read_bytes()
    for data, verdict in (b"a note", "pass"), (weights(2000).tobytes(), "incomplete"):
        path.write_bytes(whole + nested([7, 99], data))
        report = tensorcheck.scan(path)
        assert (report.verdict, len(report.not_checked)) == (verdict, 1)
    compiled = helper.make_node("EPContext", [], ["y"], "npu", domain="com.microsoft", ep_cache_context="npu.bin")
    assert "compiled graph" in gaps(tensorcheck.scan(store(path, ARRAYS, [compiled])))[0]
    path.write_bytes(whole + nested([7, 5], onnx.TensorProto(data_type=99, raw_data=b"a").SerializeToString()))
    assert "type 99" in gaps(tensorcheck.scan(path))[0]


def test_weights_for_training_and_in_functions(path):
    bad, model = planted(weights(4), 1, np.nan), helper.make_model(graph_of(ARRAYS))
    model.training_info.append(helper.make_training_info(graph_of({"moment": bad}), [], graph_of({"first": bad}), []))
    nodes = [helper.make_node("Scale", [], [name], by=numpy_helper.from_array(bad)) for name in "xy"]
    default = helper.make_attribute("by", numpy_helper.from_array(bad))
    model.functions.append(helper.make_function("d", "f", [], [], nodes, [], attribute_protos=[default]))
    onnx.save(model, path)
    names = {finding.tensor for finding in tensorcheck.scan(path).findings}
    assert names == {"moment", "first", "x.by", "y.by", "default.by"}


@pytest.mark.parametrize(("old", "new"), [(b"offset", b"ofgset"), (b"a.weight", b"a.\xffeight"), (b"p\x01", b"p\x03")])
def test_a_damaged_reference_to_external_data(path, old, new):
    path.write_bytes(store_outside(path).read_bytes().replace(old, new))
    assert alarms(path) == ["error bad-header"]
