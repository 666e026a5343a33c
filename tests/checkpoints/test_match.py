import pytest

from tensorcheck import TensorcheckError
from tensorcheck.checkpoints.match import match


@pytest.mark.parametrize(
    ("a", "b", "pairs"),
    [
        ("w b", "module.w module.b", "w:module.w b:module.b"),
        ("base_model.model.fc.w", "fc.w", "base_model.model.fc.w:fc.w"),
        ("transformer.h.w head", "model.h.w head", "transformer.h.w:model.h.w head:head"),
        ("w model.w", "w", "w:w"),
        ("w", "student.w teacher.w", ""),
        ("encoder.w", "decoder.w", ""),
        ("layers.0.w", "layers.1.w", ""),
        ("0.w", "w", ""),
        ("norm.w a.norm.w", "m.norm.w m.a.norm.w", "norm.w:m.norm.w a.norm.w:m.a.norm.w"),
    ],
)
def test_prefixes_pair_only_where_there_is_no_doubt(a, b, pairs):
    wanted = dict(pair.split(":") for pair in pairs.split())
    assert match(a.split(), b.split()).pairs == wanted
    assert match(b.split(), a.split()).pairs == {y: x for x, y in wanted.items()}


def test_doubt_is_reported():
    assert match(["w"], ["student.w", "teacher.w"]).ambiguous == ["w"]


def test_renames_apply_at_once():
    assert match(["q.w", "k.w"], ["q.w", "k.w"], [("q", "k"), ("k", "q")]).pairs == {"q.w": "k.w", "k.w": "q.w"}
    assert match(["w"], ["student.w", "teacher.w"], [("", "teacher.")]).pairs == {"w": "teacher.w"}


def test_renames_that_cannot_be_meant():
    with pytest.raises(TensorcheckError, match="did you mean --rename gamma=weight"):
        match(["gamma"], ["weight"], [("weight", "gamma")])
    with pytest.raises(TensorcheckError, match="both a and b"):
        match(["a", "b"], ["b"], [("a", "b")])
