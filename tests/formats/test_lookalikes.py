"""Sound files that resemble damaged ones of another kind, or that lie where a library has put them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import tensorcheck
from tests.files import run, weights
from tests.oracle import assert_statistics


def test_an_exported_program_under_the_name_of_a_state_dict(tmp_path):
    with (tmp_path / "model.pt").open("wb") as file:
        torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), file)
    report = tensorcheck.scan(tmp_path / "model.pt")
    assert (report.verdict, [tensor.name for tensor in report.files[0].tensors]) == ("pass", ["weight", "bias"])


def test_the_logits_of_llama_cpp(tmp_path):
    (path := tmp_path / "base.kld").write_bytes(b"_logits_" + weights(100).tobytes())
    done = run("kl", path, path)
    assert (done.returncode, "llama.cpp's logits" in done.stderr) == (2, True)


@pytest.mark.filterwarnings("ignore")
def test_a_pickle_protocol_that_torch_refuses(tmp_path):
    torch.save({"weight": torch.ones(2)}, path := tmp_path / "model.pt", pickle_protocol=4)
    (finding,) = tensorcheck.scan(path).findings
    assert (finding.severity, "protocol 4" in finding.problem) == ("note", True)
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(path)


def write_onnx(path, tensor, **options):
    graph = onnx.helper.make_graph([], "graph", [], [], [tensor])
    onnx.save(onnx.helper.make_model(graph), path, size_threshold=0, **options)
    return path


@pytest.mark.parametrize("kind", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])
def test_floats_of_six_bits_in_onnx(tmp_path, kind):
    x = (50 * weights((5, 4))).astype(kind)
    (found,) = (
        tensorcheck.scan(write_onnx(tmp_path / "m.onnx", raw := onnx.numpy_helper.from_array(x, "w"))).files[0].tensors
    )
    assert_statistics(found, x)
    for other in onnx.numpy_helper.from_array(x[:, :3], "w"), onnx.helper.make_tensor("w", raw.data_type, x.shape, x):
        assert tensorcheck.scan(write_onnx(tmp_path / "m.onnx", other)).passed


@pytest.mark.unix
@pytest.mark.parametrize(("home", "verdict"), [("hub/blobs/ab", "pass"), ("elsewhere", "incomplete")])
def test_external_data_among_the_blobs_that_the_hubs_cache_shares(tmp_path, home, verdict):
    snapshot = tmp_path / "hub/models--a--b/snapshots/c"
    for folder in snapshot, tmp_path / home:
        folder.mkdir(parents=True)
    tensor = onnx.numpy_helper.from_array(np.ones((4, 4), "f"), "w")
    write_onnx(snapshot / "model.onnx", tensor, save_as_external_data=True, location="model.onnx_data")
    (snapshot / "model.onnx_data").symlink_to((snapshot / "model.onnx_data").rename(tmp_path / home / "blob"))
    assert tensorcheck.scan(snapshot).verdict == verdict
