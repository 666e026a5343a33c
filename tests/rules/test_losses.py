import math

import numpy as np
import pytest

from tensorcheck.commands import policy_file
from tensorcheck.records.documents import Logged
from tensorcheck.rules.losses import Curve

STEPS = 400
T = np.arange(STEPS)
NAN, INF = math.nan, math.inf


def drifting(random):
    return np.convolve(random.normal(0, 0.15, STEPS + 19), 0.8 ** np.arange(20), "valid")


HEALTHY = {
    "pretraining": lambda random: 2.5 + 8 * np.exp(-T / 40) + random.normal(0, 0.1, STEPS),
    "one example in a batch": lambda random: (1 + np.exp(-T / 50)) * random.lognormal(0, 0.6, STEPS),
    "a good classifier": lambda random: 0.002 + (random.random(STEPS) < 0.1) * random.exponential(1, STEPS),
    "diffusion": lambda random: random.beta(0.6, 4, STEPS),
    "a policy's loss around zero": lambda random: random.normal(0, 0.05, STEPS) * (random.random(STEPS) < 0.6),
    "a penalty that grows from zero": lambda random: np.round(T * 1e-5 * random.lognormal(0, 0.5, STEPS), 4),
    "a log-likelihood that turns negative": lambda random: 5 - T / 20 + random.normal(0, 0.5, STEPS),
    "a large negative one": lambda random: -300 * (1 - np.exp(-T / 50)) + random.normal(0, 20, STEPS),
    "batches sorted by length": lambda random: 2.2 - T % 50 / 50 + random.normal(0, 0.1, STEPS),
    "two tasks": lambda random: np.where(random.random(STEPS) < 0.3, 3, 0.6) + random.normal(0, 0.1, STEPS),
    "data that drifts": lambda random: 1.5 * np.exp(drifting(random)),
    "batches without labels": lambda random: random.normal(2, 0.2, STEPS) * (random.random(STEPS) > 0.1),
}


def empty_curve():
    return Curve(policy_file.load(None, None, []).everywhere)


def growing(losses, every=1, norms=None):
    """Gives the curve after each entry, as a run that is watched has it."""
    curve = empty_curve()
    for place, loss in enumerate(losses):
        curve.add(Logged(every * (place + 1), float(loss), 1.0 if norms is None else norms[place]))
        yield curve


def severity(curve, step=None, before=0):
    finding = curve.judge(before, curve.log[-1].step if step is None else step, "save")
    return finding and finding.severity


def curve_of(*arguments, **options):
    *_, curve = growing(*arguments, **options)
    return curve


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_run_is_no_error_at_any_step_and_seldom_a_warning(kind):
    runs = (HEALTHY[kind](np.random.default_rng(seed)) for seed in range(5))
    severities = [severity(curve) for losses in runs for curve in growing(losses)]
    assert "error" not in severities
    assert severities.count("warning") < len(severities) / 200


@pytest.mark.parametrize("kind", HEALTHY)
def test_each_kind_of_run_fails_from_where_it_explodes(kind):
    losses = HEALTHY[kind](np.random.default_rng(0))
    losses[300:] += 1000
    curve = curve_of(losses)
    assert [severity(curve, step) == "error" for step in (290, 301, STEPS)] == [False, True, True]


def test_a_lasting_rise_is_seen_through_noise_that_is_as_large():
    losses = np.random.default_rng(0).lognormal(0, 0.6, STEPS)
    losses[300:] += 3
    assert losses[:300].max() > np.median(losses[300:])
    curve = curve_of(losses)
    assert (severity(curve, 310), severity(curve), curve.was_high_at(290)) == ("error", "error", False)


@pytest.mark.parametrize(
    ("losses", "every", "expected"),
    [
        ([3] * 30 + [5] * 30, 10, None),
        ([0.01] * 30 + [0.4] * 30, 10, None),
        ([3] * 30 + [8], 1, "note"),
        ([3] * 30 + [8] * 5, 1, "warning"),
        ([3] * 30 + [8] * 10, 1, "error"),
        ([3] * 2000 + [8] * 40, 1, "warning"),
        ([3] * 2000 + [8] * 50, 1, "error"),
        ([3, 3, 3, 8], 500, "warning"),
        ([3, 3, 3, 8, 8, 8], 500, "error"),
        ([3] * 30 + [100], 1, "note"),
        ([3] * 30 + [100, 100], 1, "error"),
        ([3, 3, 3, 100], 500, "error"),
        ([-4] * 30 + [2] * 10, 1, "error"),
        ([3] * 30 + [NAN], 1, "error"),
        ([3] * 30 + [-INF], 1, "error"),
        ([INF], 1, "error"),
        ([3] * 30 + [1e308] * 30, 1, "error"),
        (np.linspace(3, 12, 300), 1, "error"),
    ],
)
def test_how_high_and_how_long(losses, every, expected):
    assert severity(curve_of(losses, every)) == expected


@pytest.mark.parametrize("spike", [[9, 8, 7, 5, 4], [100], [NAN], [12] * 45])
def test_a_spike_that_recovers_is_a_note_on_the_next_save(spike):
    curve = curve_of([3] * 100 + spike + [3] * 5)
    end = curve.log[-1].step
    assert [severity(curve, 100), severity(curve, end, 100), severity(curve, end, end - 1)] == [None, "note", None]
    assert [curve.was_high_at(step) for step in (90, 101, end)] == [False, len(spike) > 1, False]


def test_a_diverged_loss_that_has_lucky_batches():
    """MiniLM logged these as a classifier, once its learning rate was 300 times too large."""
    wild = [2.58, 4.26, 1.85, 0.23, 5.37, 3.59, 10.28, 4.33, 7.7, 5.32, 2.64, 0.21, 8.93, 7.18, 12.14, 0, 12.24, 0.77]
    severities = [severity(curve) for curve in growing([0.7, 0.6] * 20 + wild)]
    assert set(severities[50:]) == {"error"}


def test_earlier_spikes_do_not_hide_a_divergence():
    assert severity(curve_of(([3] * 20 + [50]) * 5 + [3] * 5 + [10] * 100)) == "error"


@pytest.mark.parametrize("overflow", [INF, NAN])
@pytest.mark.parametrize("loss", [2.0, 0.0])
def test_the_overflows_of_loss_scaling_are_no_error(overflow, loss):
    norms = [overflow if place < 4 or place % 25 == 0 else 1.0 for place in range(101)]
    severities = {severity(curve) for curve in growing([loss] * 101, norms=norms)}
    assert (severities == {None}) if loss else ("error" not in severities)


@pytest.mark.parametrize(
    ("usual", "zeros", "norm", "expected"),
    [
        (3, 1, NAN, "note"),
        (3, 2, NAN, "error"),
        (0.2, 2, NAN, "warning"),
        (0.2, 10, NAN, "error"),
        (3, 2, None, "warning"),
        (3, 10, None, "error"),
        (3, 10, 0.0, None),
        (0.0001, 10, NAN, None),
        (0.01, 10, None, None),
    ],
)
def test_the_zeros_that_trainer_logs_in_place_of_nan(usual, zeros, norm, expected):
    assert severity(curve_of([usual] * 30 + [0] * zeros, norms=[1.0] * 30 + [norm] * zeros)) == expected


def test_a_run_that_goes_back_forgets_what_came_after():
    curve = curve_of([3] * 30 + [NAN] * 30)
    curve.add(Logged(26, 2.9))
    assert (severity(curve, 60), curve.at(60)) == (None, Logged(26, 2.9))
