import numpy as np
import pytest

import tensorcheck
from tests.files import planted, weights

INF = np.inf


def findings(name, values):
    return tensorcheck.scan({name: np.array(values, np.float32)}).findings


@pytest.mark.parametrize(
    ("name", "values", "severity"),
    [
        ("fc.weight", [1, INF], "error"),
        ("fc.weight", [1, -INF], "error"),
        ("causal_mask", [0, -INF], "note"),
        ("h.0.attn.bias", [0, -INF], "note"),
        ("h.0.attn.masked_bias", -INF, "note"),
        ("blocks.0.attn.IGNORE", -INF, "note"),
        ("causal_mask", [-INF, INF], "error"),
        ("causal_mask", [np.nan], "error"),
        ("h.0.attn.c_attn.bias", [0, -INF], "error"),
        ("mask.weight", [0, -INF], "error"),
        ("embeddings.mask_token", [0, -INF], "error"),
        ("observer.min_val", INF, "note"),
        ("observer.max_val", [-INF, -INF], "note"),
        ("observer.min_val", -INF, "error"),
        ("observer.max_val", INF, "error"),
        ("observer.min_val", [0.5, INF], "error"),
    ],
)
def test_an_inf_is_a_note_only_where_it_belongs(name, values, severity):
    assert [finding.severity for finding in findings(name, values)] == [severity]


def test_in_a_mask_the_error_points_at_the_positive_inf():
    (finding,) = findings("mask", [-INF, 0, INF])
    assert finding.index == (2,)


def test_a_message_says_what_where_and_what_to_do():
    x = planted(weights((4, 5, 6)), ([1, 3], [2, 0], [3, 0]), np.nan)
    x[2, 0, 1], x[2, 4, 4] = -INF, INF
    nan, inf = findings("x", x)
    assert (nan.rule, nan.index, inf.rule, inf.index) == ("nan", (1, 2, 3), "inf", (2, 0, 1))
    assert nan.message.startswith("2 NaN in 120 values, the first at [1, 2, 3]. Training diverged")
    assert inf.message.startswith("1 +Inf and 1 -Inf in 120 values, the first at [2, 0, 1]. ")
