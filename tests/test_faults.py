from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import tensorcheck
from scripts import faults, healed_faults, repaired_faults, sealed_faults
from tests.files import NUMPY, planted, save, weights

SHAPE = (128, 500)


@pytest.fixture
def model(tmp_path):
    tensors = {f"{dtype}.weight": weights(SHAPE, dtype) for dtype in ("F32", "BF16")}
    return save(tmp_path / "model.safetensors", {"steps": np.arange(5), **tensors})


@pytest.mark.parametrize("kind", faults.KINDS)
def test_planting_changes_only_its_span_and_is_undone(model, kind):
    clean, random = model.read_bytes(), Random(0)
    for _ in range(20):
        fault = faults.draw(kind, model, faults.tensors_of(model), random)
        with faults.planted(model, fault):
            assert clean != model.read_bytes() == clean[: fault.span.start] + fault.data + clean[fault.span.stop :]
        assert model.read_bytes() == clean


@pytest.mark.parametrize("dtype", faults.FLOATS)
@pytest.mark.parametrize(("kind", "magnitude"), [(faults.NAN, np.nan), (faults.INF, np.inf), (faults.FLIP, 2)])
def test_one_value_becomes_what_the_kind_says(tmp_path, dtype, kind, magnitude):
    path = save(tmp_path / "x.safetensors", {"x": np.zeros(9, NUMPY[dtype])})
    (tensor,) = tensors = faults.tensors_of(path)
    with faults.planted(path, faults.draw(kind, path, tensors, Random(0))):
        values = np.frombuffer(path.read_bytes()[tensor.span.start :], NUMPY[dtype]).astype(float)
    np.testing.assert_array_equal(np.sort(np.abs(values)), [0] * 8 + [magnitude])


@pytest.mark.parametrize(("value", "verdict"), [(0.5, faults.FAILS), (1e-20, faults.STRICT), (3, faults.MISSED)])
def test_a_flip_is_counted_by_what_the_scan_says(tmp_path, value, verdict):
    path = save(tmp_path / "x.safetensors", {"x": np.full(9, value, np.float32)})
    outcomes = list(faults.study([path], each=1, seed=0))
    (flip,) = (outcome for outcome in outcomes if outcome.kind == faults.FLIP)
    assert (flip.verdict, flip.located) == (verdict, verdict != faults.MISSED)


def test_a_finding_at_the_next_value_is_not_the_right_place(tmp_path):
    path = save(tmp_path / "x.safetensors", {"x": planted(weights(9), 4, np.nan)})
    (tensor,) = tensors = faults.tensors_of(path)
    for position in 3, 5:
        fault = faults.Fault(faults.ZEROS, tensor.span[4 * position : 4 * position + 4], bytes(4))
        assert not faults.trial(path, tensors, fault).located


def test_a_study_is_repeatable_and_leaves_its_models_alone(model):
    clean = model.read_bytes()
    outcomes = list(faults.study([model, model], each=11, seed=0))
    assert outcomes == list(faults.study([model, model], each=11, seed=0))
    assert model.read_bytes() == clean
    assert Counter(outcome.kind.split(",")[0] for outcome in outcomes) == dict.fromkeys(faults.KINDS, 11)
    for kind in faults.NAN, faults.INF, faults.CUT:
        assert f"| {kind} | 11 | 11 (100.0%) | 0 | 0 | 11 of 11 |" in faults.table(outcomes)


def test_the_table_keeps_the_verdicts_apart():
    verdicts = [faults.FAILS] + [faults.STRICT] * 3 + [faults.MISSED] * 4
    outcomes = [faults.Outcome(faults.FLIP, verdict, number < 2, "") for number, verdict in enumerate(verdicts)]
    assert faults.table(outcomes).splitlines()[2:] == [f"| {faults.FLIP} | 8 | 1 (12.5%) | 3 | 4 | 2 of 4 |"]


def test_a_model_with_a_finding_is_refused(tmp_path):
    path = save(tmp_path / "x.safetensors", {"x": planted(weights(9), 4, 1e7)})
    with pytest.raises(SystemExit, match="not clean"):
        list(faults.study([path], each=1, seed=0))


def test_a_seal_finds_and_places_faults_of_every_kind(model):
    outcomes = list(sealed_faults.study([model], count=5 * len(sealed_faults.KINDS), seed=0))
    assert [outcome.detail for outcome in outcomes if not (outcome.is_found and outcome.is_placed)] == []
    assert Counter(outcome.kind for outcome in outcomes) == dict.fromkeys(sealed_faults.KINDS, 5)
    assert sealed_faults.table(outcomes).endswith("| All | 90 | 90 | 90 |")


def test_other_bytes_or_tensors_than_those_that_changed_are_not_the_right_place(model):
    with sealed_faults.sealed_copy(model) as folder, sealed_faults.damaged(folder, faults.NAN, Random(0)) as damage:
        report = tensorcheck.scan(folder)
    renamed = [replace(tensor, name="other") for tensor in damage.tensors]
    assert sealed_faults.is_placed(report, damage)
    for wrong in {"places": damage.places + 20_000}, {"tensors": renamed}, {"path": folder}, {"sizes": (1, 2)}:
        assert not sealed_faults.is_placed(report, replace(damage, **wrong))


def test_repair_heals_each_kind_of_fault_with_only_the_damaged_blocks(model):
    outcomes = list(healed_faults.study([model], count=2 * len(sealed_faults.KINDS), seed=0))
    assert [outcome for outcome in outcomes if not (outcome.is_healed and outcome.is_frugal)] == []
    assert healed_faults.table(outcomes).endswith("| All | 36 | 36 | 36 |")


def test_no_repair_without_a_seal_passes_and_is_wrong(model):
    outcomes = list(repaired_faults.study([model], each=3, seed=0))
    results = Counter(outcome.result for outcome in outcomes)
    assert [outcome for outcome in outcomes if outcome.result == repaired_faults.WRONG] == []
    assert min(results[repaired_faults.EXACT], results[repaired_faults.AS_ASKED], results[repaired_faults.NO_PASS]) > 5


def test_the_study_of_repairs_sees_a_wrong_value(model, tmp_path):
    tensors, out = faults.tensors_of(model), tmp_path / "out.safetensors"
    repaired_faults.write_earlier_save(model, out, tensors)
    results = [repaired_faults.judge(out, model, tensors, earlier, fills=True) for earlier in (out, None)]
    assert results == [repaired_faults.AS_ASKED, repaired_faults.WRONG]
