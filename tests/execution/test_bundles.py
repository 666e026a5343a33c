"""Tensors that are read in bundles and screened as columns get just the results that each gets by itself."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck
from tensorcheck.devices.base import MAX_SEGMENTS
from tensorcheck.dtypes import F32
from tensorcheck.execution import bundles
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tests.commands.test_arrays import to_torch
from tests.files import NUMPY, planted, run, save, strict_json, weights

ALPHABET = st.characters(codec="ascii")
OF_THE_UNLEARNED = (
    roles._MASK,
    roles._BOUND,
    roles._TRAINING_STATE,
    roles._SCHEDULE,
    roles._OPTIMIZER_STATE,
    roles._BOOKKEEPING,
)
POLICIES = {
    "none": "",
    "limits": "max-abs = 0.05\n[rules]\nhuge-value = { warning-above = 0.25 }",
    "scoped": '[[tensors]]\nmatch = "*.3*.fc.weight"\nmax-norm = 0.001',
    "cast": 'cast = "F8_E4M3"',
}


def small(shape, dtype, seed):
    return (weights(shape, "F32", seed) / 50).astype(NUMPY[dtype])


def faulty_tensors():
    """Gives a tensor for each rule that a sheet of finite values can trip, and some that need their own reading."""
    x, large = small((16, 16), "F32", 1), small((300, 300), "F32", 2)
    return {
        "huge.weight": planted(x, (1, 2), -1e9),
        "outlier.weight": planted(large, (1, 2), 900),
        "saturated.weight": planted(x.astype(np.float16), 3, -65504),
        "bn.running_var": x[0],
        "wide.running_var": np.linspace(0.07, 0.1, 9, dtype=np.float32),
        "position_ids": abs(x),
        "attn.k_scale": planted(abs(x[0]), 2, 0),
        "constant.weight": np.full((4, 4), 0.5, np.float32),
        "filled.weight": planted(large, slice(50, 250), np.frombuffer(b"\x3c" * 4, np.float32)[0]),
        "hole.weight": planted(large.ravel(), slice(450, 80_000), 0).reshape(large.shape),
        "minus.zero": np.array([-0.0, 0.0], np.float32),
        "embed_tokens.weight": planted(x, [2, 3], 0),
        "nan.weight": planted(x, (0, 1), np.nan),
        "empty.weight": x[:0],
    }


@pytest.fixture(scope="module")
def model():
    tensors, chance = {}, random.Random(0)
    for number, (name, x) in enumerate(faulty_tensors().items()):
        dtype = "F16" if x.dtype == np.float16 else "F32"
        around = [(f"m{number}.{i}x.fc.weight", small((chance.randint(2, 9), 5), dtype, i)) for i in range(32)]
        tensors |= dict([*around[:16], (name, x), *around[16:]])
        tensors |= {f"m{number}.ids{i}": weights(3, "I64", i) for i in range(number)}
    return tensors


@pytest.fixture
def one_by_one(monkeypatch):
    return lambda: monkeypatch.setattr(bundles, "MIN_PARTS", 10**9)


def assert_same_bits(report, expected):
    """Record by record, since pytest takes minutes to explain a difference between two long texts."""
    for found, wanted in zip(report.files[0].tensors, expected.files[0].tensors, strict=True):
        assert repr(found) == repr(wanted)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("is_live", [False, True])
def test_the_report_is_the_same(model, path, device, policy, is_live, one_by_one):
    (config := path.with_name("tensorcheck.toml")).write_text(POLICIES[policy])
    target = {name: to_torch(x, device) for name, x in model.items()} if is_live else save(path, model)
    report = tensorcheck.scan(target, config=config, device=device)
    one_by_one()
    expected = tensorcheck.scan(target, config=config, device=device)
    assert report.findings == expected.findings
    assert type(report.files[0].tensors) is tuple
    assert_same_bits(report, expected)


def test_the_model_trips_each_rule_that_has_a_screen(model, path):
    found = {finding.rule for finding in tensorcheck.scan(save(path, model)).findings}
    rules = "huge-value outlier saturated negative-variance fractional-ids bad-scale constant-matrix filled-hole"
    assert found >= {"nan", "dead-rows", *rules.split()}


def test_a_record_is_the_same_by_its_row_as_from_the_columns(model, path):
    odd = faulty_tensors() | {"ids": weights(3, "I64"), "void": np.float32([np.nan, np.inf, -np.inf])}
    from_columns = {record.name: record for record in tensorcheck.scan(save(path, model | odd)).files[0].tensors}
    for name, x in odd.items():
        (record,) = tensorcheck.scan(save(path, {name: x})).files[0].tensors
        assert repr(record) == repr(from_columns[name])


def test_a_tensor_has_the_same_findings_alone_as_among_many(model, path):
    among = tensorcheck.scan(save(path, model)).findings
    for name, x in faulty_tensors().items():
        alone = tensorcheck.scan(save(path, {name: x, "other.weight": small((2, 5), "F32", 0)})).findings
        assert [(f.rule, f.index) for f in alone] == [(f.rule, f.index) for f in among if f.tensor == name]


@pytest.mark.parametrize("options", ["--stats", "--format json", "--format jsonl", "--format csv", "--exclude *3x*"])
def test_the_command_prints_the_same(model, path, options, one_by_one):
    odd = {f'"é\n{i}': np.full(3, 1.7e308) - i * 1e300 for i in range(9)}
    printed = run("scan", save(path, model | odd), *options.split()).stdout
    one_by_one()
    parse = strict_json if options.endswith("json") else str
    assert parse(printed) == parse(run("scan", path, *options.split()).stdout)


@pytest.mark.parametrize("dtype", ["BF16", "F4", "F6_E2M3", "U64", "BOOL", "C64"])
def test_any_dtype(path, dtype, one_by_one):
    save(path, {f"t{i}": weights(4 * i + 4, dtype, i) for i in range(8)})
    report = tensorcheck.scan(path)
    one_by_one()
    assert_same_bits(report, tensorcheck.scan(path))


def test_many_parts_that_the_device_reads_by_itself(path, device):
    tensors = {f"t{i}": small(300, "F32", i % 7) + i / 1e4 for i in range(2 * MAX_SEGMENTS + 3)}
    found = tensorcheck.scan(save(path, tensors), device=device).files[0].tensors
    assert [(t.name, t.max) for t in found] == [(name, x.max()) for name, x in tensors.items()]


@settings(max_examples=150)
@given(st.from_regex(roles._TOKEN_TABLE.pattern))
def test_no_token_table_is_missed_by_the_quick_search(name):
    table = Tensor(name.removeprefix("."), F32, (4, 4))
    assert roles.token_tables([table]) == [table] * roles.is_token_table(table)


@pytest.mark.parametrize("dtype", ["F32", "BF16", "F4", "I64", "C64"])
def test_a_diff_is_the_same(tmp_path, device, dtype, one_by_one):
    a = {f"t{i}": weights((4 + 2 * (i // 20), 6), dtype, i) for i in range(50)}
    b = {name: weights(x.shape, dtype, 99) if int(name[1:]) % 3 else x for name, x in a.items() if name != "t30"}
    if dtype == "F32":
        a["t4"], b["t4"] = a["t4"] * 1e-40, planted(b["t4"], (2, 3), np.nan)
        b = {name: x.astype(np.float64) for name, x in b.items()}
    paths = save(tmp_path / "a.safetensors", a), save(tmp_path / "b.safetensors", b)

    def figures():
        report = tensorcheck.diff(*paths, atol=0.5, device=device)
        pairs = {t.name: (t.changed, t.beyond, repr(t.max_abs), t.index, t.allowed) for t in report.tensors}
        return pairs, report.findings, {t.name: t.rel_l2 for t in report.tensors}

    *exact, errors = figures()
    one_by_one()
    *expected, expected_errors = figures()
    assert exact == expected
    assert errors == pytest.approx(expected_errors, rel=1e-12, nan_ok=True)


@settings(max_examples=300)
@given(st.one_of([st.from_regex(pattern.pattern, alphabet=ALPHABET) for pattern in OF_THE_UNLEARNED]))
def test_nor_is_what_is_not_learned(name):
    tensor = Tensor(name, F32, ())
    assert bool(roles.unlearned([tensor])) != roles.is_learned(tensor)
    assert bool(roles.places_of_named_masks([tensor])) == roles.is_named_a_mask(tensor)
    assert any(roles.optimizer_states([tensor])) == roles.is_optimizer_state(tensor)
