"""Where the HTML reports put tensors and values, which needs no browser."""

import math
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorcheck.records.comparisons import Histogram
from tensorcheck.reports.html import plots
from tensorcheck.reports.html.heatmap import Quantity, heat_map
from tensorcheck.reports.html.markup import model_name
from tensorcheck.reports.html.stacks import Mark, arrange


def outline(names):
    stacks = arrange(Mark(name, 1.0) for name in names)
    return [(stack.title, list(stack.layers), [row.label for row in stack.rows]) for stack in stacks]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "layer4.0.conv1.weight layer1.1.conv1.weight layer1.10.downsample.0.weight layer1.2.conv1.weight fc1.bias",
            [
                ("layer*.*", ["1.1", "1.2", "1.10", "4.0"], ["conv1.weight", "downsample.0.weight"]),
                ("other tensors", [], ["fc1.bias"]),
            ],
        ),
        (
            "decoder.block.0.layer.2.wi decoder.block.1.layer.1.q encoder.block.0.layer.0.q encoder.block.1.layer.0.q",
            [
                ("encoder.block.*", ["0", "1"], ["layer.0.q"]),
                ("decoder.block.*", ["0", "1"], ["layer.1.q", "layer.2.wi"]),
            ],
        ),
        ("stages.1.blocks.0.w stages.0.blocks.1.w", [("stages.*.blocks.*", ["0.1", "1.0"], ["w"])]),
        ("denseblock2.denselayer1.w denseblock1.denselayer12.w", [("denseblock*.denselayer*", ["1.12", "2.1"], ["w"])]),
        (
            "h.0.experts.0.w1 h.0.experts.1.w1 h.1.experts.0.w2 h.1.ln_1",
            [("h.*", ["0", "1"], ["experts.*.w1", "experts.*.w2", "ln_1"])],
        ),
        ("params/layers_10/kernel params/layers_9/kernel", [("params/layers_*", ["9", "10"], ["kernel"])]),
        ("state.0.exp_avg state.1.exp_avg", [("state.*", ["0", "1"], ["exp_avg"])]),
        ("classifier.1.bias conv2.bias", [("tensors", [], ["classifier.1.bias", "conv2.bias"])]),
    ],
)
def test_models_fall_into_their_stacks(names, expected):
    assert outline(names.split()) == expected


@pytest.mark.parametrize("pattern", ["t{0}", "h.{0}.w", "h.{1}.kind{0}", "stack{0}_.{1}.w", "s{2}_.{3}.kind{4}"])
def test_a_model_past_every_limit_keeps_each_tensor_and_shows_its_fault(pattern):
    names = dict.fromkeys(pattern.format(i // 2, i % 2, i % 23, i % 151, i % 97) for i in range(6000))
    marks = [Mark(name, 1.0 + i) for i, name in enumerate(names)]
    marks[1234] = fault = Mark(marks[1234].name, 0.0, "error")
    placed = [mark for stack in arrange(marks) for row in stack.rows for cell in row.cells for mark in cell]
    assert sorted(placed) == sorted(marks)
    assert f'<i class="zero error" title="{fault.name}: 0' in heat_map("", Quantity("", ""), marks)


def test_an_outlier_does_not_flatten_the_colours():
    marks = [*(Mark(f"h.{i}.w", 1.1**i) for i in range(40)), Mark("huge", 1e30, "warning"), Mark("tiny", 1e-30)]
    drawn = heat_map("", Quantity("", ""), marks)
    assert len(set(re.findall(r'class="(h\d)" title="h', drawn))) >= 7
    assert re.search("≤ .* ≥ ", drawn)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats(), min_size=1, max_size=6))
@example([1.7e308, -1.7e308])
@example([5e-324, 1.7e308, 0.0])
@example([1234.51, 1234.53])
def test_any_values_lie_in_the_plot_and_in_their_order(values):
    drawn = plots.history("", "", "", [plots.SavePoint("", "", "", "")] * len(values), {"": values})
    heights = [float(height) for height in re.findall(r'cy="([^"]+)"', drawn)]
    assert all(plots.TOP <= height <= plots.BOTTOM for height in heights)
    finite = [(x, height) for x, height in zip(values, heights, strict=True) if x is not None and math.isfinite(x)]
    rising = [height for _, height in sorted(finite)]
    assert rising == sorted(rising, reverse=True)
    ticks = re.findall(r'class="tick"[^>]*>([^<]*)', drawn)
    assert len(set(ticks)) == len(ticks) > 0


def test_zero_has_a_line_of_its_own_on_a_log_axis():
    drawn = plots.history("", "", "norm", [plots.SavePoint("", "", "", "")] * 3, {"": [0.0, 0.48, 50.0]})
    zero = re.findall(r'cy="([^"]+)"', drawn)[0]
    assert re.findall(rf'class="tick" x="-6" y="{zero}"[^>]*>([^<]*)', drawn) == ["0"]
    assert "norm (log scale)" in drawn


def test_a_long_run_keeps_its_spike_and_its_bad_save():
    stops = [plots.SavePoint(f"s{i}", "", "error" if i == 4001 else "", "") for i in range(5000)]
    drawn = plots.history("", "", "", stops, {"": [9.0 if i == 777 else 1.0 for i in range(5000)]})
    assert ("s777: 9" in drawn, "s4001: failed" in drawn, drawn.count("<circle") <= 300) == (True, True, True)


def test_a_histogram_of_one_value_has_one_bar():
    assert plots.distribution("", "", "", Histogram([2.0, 2.0], [5]), {}, is_log=False).count("<rect") == 1


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/data/models/llama-7b/", "llama-7b"),
        ("/data/llama-7b/model-00001-of-00002.safetensors", "llama-7b/model-00001-of-00002.safetensors"),
        ("runs/7b/checkpoint-200/pytorch_model.bin", "7b/checkpoint-200/pytorch_model.bin"),
        ("/hub/models--google-t5--t5-small/snapshots/df1b051c", "google-t5--t5-small"),
        ("https://host/files/tiny-Q4_0.gguf", "tiny-Q4_0.gguf"),
    ],
)
def test_the_title_names_the_model(path, name):
    assert model_name(path) == name
