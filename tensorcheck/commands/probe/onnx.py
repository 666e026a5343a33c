"""Asks onnx's own checker about a graph, which is not run."""

from tensorcheck.errors import TensorcheckError, missing_extra, said_by
from tensorcheck.paths import is_url
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.probing import ProbeReport
from tensorcheck.rules.probing import LOAD_MISMATCH

ADVICE = "Export the model again."


def check_graph(path: str) -> ProbeReport:
    if is_url(path):
        raise TensorcheckError("onnx's checker takes only a local file; download it first")
    try:
        import onnx
    except ImportError:
        raise missing_extra("probing an ONNX file", "probe") from None
    gap = NotChecked(path=path, reason="its outputs: a graph is checked by onnx, and is not run", blocking=False)
    findings: tuple[Finding, ...] = ()
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        findings = (LOAD_MISMATCH.finding(f"onnx's checker refuses it: {said_by(error)}", path, advice=ADVICE),)
    return ProbeReport(model=path, findings=findings, not_checked=(gap,))
