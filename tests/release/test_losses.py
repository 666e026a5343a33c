"""The comparison with a release allows additions, and nothing else."""

import pytest

from tests.release.surface import losses

SIGNATURE = "def (x, p=2, *, axis=None)"


@pytest.mark.parametrize(
    "later",
    [
        "def (x, p=2, keepdim=False, *, out=None, axis=None)",
        "def (x=None, p=2, axis=None)",
        "def (x, p=2, *, axis=None, **options)",
    ],
)
def test_a_signature_may_accept_more(later):
    assert list(losses(SIGNATURE, later)) == []


@pytest.mark.parametrize(
    ("later", "loss"),
    [
        ("def (x, p=2)", "axis is gone"),
        ("def (x, order=2, *, axis=None)", "p is gone"),
        ("def (x, keepdim=False, p=2, *, axis=None)", "p has moved"),
        ("def (x, p=1, *, axis=None)", "p has lost its default of 2"),
        ("def (x, p, *, axis=None)", "p has lost its default of 2"),
        ("def (x, *, p=2, axis=None)", "p has become keyword-only"),
        ("def (x, /, p=2, *, axis=None)", "x has become positional-only"),
        ("def (x, p=2, *, axis=None, out)", "out is new and required"),
    ],
)
def test_a_signature_may_not_break_a_call(later, loss):
    assert list(losses({"norm": SIGNATURE}, {"norm": later})) == [f"norm: {loss}"]


def test_tables_and_lists_may_grow_but_not_shrink_or_change():
    small = {"--device": {"choices": ["cpu"], "default": "cpu"}}
    large = {"--device": {"choices": ["npu", "cpu"], "default": "cpu"}, "--all": {}}
    assert list(losses(small, large)) == []
    assert list(losses(large, small)) == ["--device choices has lost 'npu'", "--all is gone"]
    assert list(losses({"default": "cpu"}, {"default": "npu"})) == ["default was 'cpu', and is 'npu'"]


def test_a_command_may_require_less_but_not_more():
    lenient, demanding = {"norm": {"required": []}}, {"norm": {"required": ["-p"]}}
    assert list(losses(demanding, lenient)) == []
    assert list(losses(lenient, demanding)) == ["norm required has gained '-p'"]
