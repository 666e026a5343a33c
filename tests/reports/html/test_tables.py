"""The tables of the HTML reports, in a real browser."""

import math
import os

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.files import planted, run, save, weights
from tests.pages import LAYERS, W, column, first_cells, marked, table

NAN, INF, ZERO = "layers.7.up.weight", "layers.10.down.weight", "layers.2.up.weight"
DAMAGED = LAYERS | {NAN: W * math.nan, INF: planted(W, (3, 5), -math.inf), ZERO: W * 0, "head.bias": W[0]}


def test_the_filter_finds_rules_severities_globs_and_shapes(view, path):
    tensors = table(view("scan", save(path, DAMAGED | {"wide": weights((32, 320))}), status=1), "Tensors")
    expected = {
        "nan": [NAN],
        "Inf": [INF],
        "-inf": [INF],
        "error": [NAN, INF],
        "warning": [ZERO],
        "constant-matrix": [ZERO],
        "error DOWN": [INF],
        "layers.1*.up.*": [f"layers.{i}.up.weight" for i in (1, 10, 11)],
        "*.bias": ["head.bias"],
        "*.bia": [],
        "[32]": ["head.bias"],
        "(32,)": ["head.bias"],
        **{shape: ["wide"] for shape in ("[32, 320]", "(32, 320)", "32x320", "32,320")},
        "32x3": [],
        "(*[\\": [],
    }
    for query, names in expected.items():
        tensors.get_by_label("Filter").fill(query)
        assert first_cells(tensors) == names, query
        expect(tensors.locator("output")).to_have_text(f"{len(names)} of 26")


def test_the_filter_finds_a_nan_that_the_policy_ignores(view, path):
    tensors = table(view("scan", save(path, DAMAGED), "--ignore", "nan", status=1), "Tensors")
    tensors.get_by_label("Filter").fill("nan")
    assert first_cells(tensors) == [NAN]


def test_problems_come_first_and_that_order_can_be_restored(view, path):
    page = view("scan", save(path, DAMAGED), status=1)
    expect(page.locator(".finding.error").last).to_contain_text(f"{INF} 1 -Inf, at [3, 5]")
    tensors = table(page, "Tensors")
    first = first_cells(tensors)
    assert first[:5] == [NAN, INF, ZERO, "head.bias", "layers.0.down.weight"]
    assert column(tensors, "l2")[:3] == column(tensors, "l1")[:3] == ["NaN", "Inf", "0"]
    error, warning, sound = (
        tensors.locator("tbody tr").nth(i).locator("td").first.evaluate("td => getComputedStyle(td).backgroundColor")
        for i in (1, 2, 3)
    )
    assert len({error, warning, sound}) == 3
    tensors.get_by_role("button", name="l2").click()
    assert first_cells(tensors)[2:4] == ["layers.11.down.weight", "layers.11.up.weight"]
    tensors.get_by_role("button", name="tensor").click()
    tensors.get_by_label("only problems").check()
    assert first_cells(tensors) == [ZERO, NAN, INF]
    tensors.get_by_label("only problems").uncheck()
    tensors.get_by_role("button", name="Restore the order").click()
    assert first_cells(tensors) == first


def test_tensors_that_were_cut_off_are_problems(view, path):
    os.truncate(save(path, LAYERS), path.stat().st_size - 2 * W.nbytes - 1)
    tensors = table(page := view("scan", path, status=1), "Tensors")
    tensors.get_by_label("only problems").check()
    assert set(first_cells(tensors)) == marked(page, "unread") == set(list(LAYERS)[-3:])


def test_failed_checkpoints_come_first_with_their_reason(view, tmp_path):
    store = {"a-good": {"fc": W}, "b-other": {"x": W}, "c-warned": {"fc": W * 0}, "d-bad": {"fc": W * math.nan}}
    for name, tensors in store.items():
        save(tmp_path / "store" / name / "model.safetensors", tensors)
    page = view("scan", "store", "--include", "fc", status=1)
    checkpoints = table(page, "Checkpoints")
    assert first_cells(checkpoints) == ["d-bad", "c-warned", "b-other", "a-good"]
    assert column(checkpoints, "verdict") == ["fail", "pass", "skip", "pass"]
    assert [reason.split(":")[0] for reason in column(checkpoints, "reason")[:2]] == ["nan", "constant-matrix"]
    assert first_cells(checkpoints.locator("tr.error")) == ["d-bad"]
    assert first_cells(checkpoints.locator("tr.warning")) == ["c-warned"]
    assert column(table(page, "Tensors"), "checkpoint") == ["d-bad", "c-warned", "a-good"]
    assert page.title() == "FAIL: 4 checkpoints in store - tensorcheck scan"


def test_a_page_of_100000_tensors_is_small_and_loses_no_fault(view, path):
    tensors = {f"layers.{i // 100}.experts.{i % 100}.bias": np.float32([i / 1e4]) for i in range(100_000)}
    page = view("scan", save(path, tensors | {"layers.501.experts.7.bias": np.float32([math.nan])}), status=1)
    assert marked(page, "error") == {"layers.501.experts.7.bias"}
    tensors = table(page, "Tensors")
    tensors.get_by_role("button", name="max").click()
    assert first_cells(tensors)[0] == "layers.999.experts.99.bias"
    tensors.get_by_role("button", name="Show 1,000 more").click()
    assert first_cells(tensors)[1019:] == ["layers.989.experts.80.bias"]
    tensors.get_by_label("Filter").fill("layers.77.*")
    expect(tensors.locator("output")).to_have_text("100 of 100,000")
    assert page.locator("*").count() < 2000


def test_names_stay_text(view, tmp_path):
    name = "</script></title><img src=x onerror=alert(1)><!--`.0.\"'&amp;`"
    for step, x in enumerate((W, W * math.nan)):
        names = name, name + "2", name.replace(".0.", ".1.")
        save(tmp_path / f"<u>run/checkpoint-{step}/model.safetensors", dict.fromkeys(names, x))
    sides = "<u>run/checkpoint-0", "<u>run/checkpoint-1"
    commands = ["scan", sides[1]], ["scan", "<u>run"], ["timeline", "<u>run"], ["diff", *sides], ["kl", *sides]
    for command in (*commands, ["kl", *sides, "--input", "histogram"], ["show", sides[1], name]):
        page = view(*command, status=1)
        assert name in page.locator("body").inner_text()
        assert "<u>run" in page.title()
        assert page.locator("img, u").count() == 0
    assert name in first_cells(table(view("show", sides[0], status=0), "Tensors"))


def test_show_lists_the_tensors(view, path):
    page = view("show", save(path, LAYERS), status=0)
    tensors = table(page, "Tensors")
    assert first_cells(tensors)[:3] == ["layers.0.down.weight", "layers.0.up.weight", "layers.1.down.weight"]
    assert set(column(tensors, "bytes")) == {"4,096"}
    assert marked(page, "h9") == set(LAYERS)


@pytest.mark.parametrize("command", ["scan", "timeline", "show", "diff absent", "kl absent"])
def test_an_incomplete_job_says_why(view, command):
    expect(view(*command.split(), "absent", status=2).locator("header")).to_contain_text("absent: no such file")


def test_a_command_says_so_if_it_lacks_the_report_that_a_name_calls_for(path, tmp_path):
    done = run("norm", save(path, LAYERS), "-o", "norm.html", cwd=tmp_path)
    assert (done.returncode, "no html report, so norm.html will hold plain text" in done.stderr) == (0, True)


@pytest.fixture
def store(tmp_path):
    for number in range(200):
        save(
            tmp_path / "store" / f"finance-v{number}" / "model.safetensors",
            {"fc": W * (math.nan if number > 190 else 1)},
        )
    return "store"


def test_the_wheel_moves_the_page_and_a_button_shows_the_other_rows(view, store):
    checkpoints = table(page := view("scan", store, status=1), "Checkpoints")
    checkpoints.locator("td").first.hover()
    page.mouse.wheel(0, 300)
    page.wait_for_function("() => scrollY >= 300")
    checkpoints.get_by_role("button", name="Show 180 more").click()
    assert len(set(first_cells(checkpoints))) == 200
    expect(checkpoints.locator(".more")).to_be_hidden()


def test_nan_does_not_find_finance_and_a_filter_holds_after_back(view, store):
    checkpoints = table(page := view("scan", store, status=1), "Checkpoints")
    checkpoints.get_by_label("Filter").fill("nan")
    expect(checkpoints.locator("output")).to_have_text("9 of 200")
    page.goto("about:blank")
    page.go_back()
    expect(checkpoints.get_by_label("Filter")).to_have_value("nan")
    expect(checkpoints.locator("output")).to_have_text("9 of 200")


def test_a_problem_that_many_checkpoints_share_is_told_once(view, store):
    (item,) = view("scan", store, status=1).locator(".finding li").all_text_contents()
    assert item.endswith("and 8 more")


def test_sorting_by_findings_leaves_the_sound_rows_last(view, path):
    tensors = table(view("scan", save(path, DAMAGED), status=1), "Tensors")
    for _ in range(2):
        tensors.get_by_role("button", name="findings").click()
        assert set(first_cells(tensors)[:3]) == {NAN, INF, ZERO}


def test_a_long_name_is_shown_whole(view, path):
    name = "encoder." + "a_long_part." * 12 + "weight"
    cell = table(view("scan", save(path, {name: W}), status=0), "Tensors").locator("td div").first
    assert cell.evaluate("div => div.scrollWidth <= div.clientWidth && div.scrollHeight <= div.clientHeight")


def test_escape_closes_the_tip(view, path):
    page = view("scan", save(path, LAYERS), status=0)
    page.locator(".stack i[title]").first.click()
    expect(page.locator("#tip")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#tip")).to_be_hidden()


def test_show_gives_no_pass_to_values_that_it_has_not_read(view, path):
    page = view("show", save(path, DAMAGED), status=0)
    expect(page.locator("h1 b")).to_have_text("no value read")
    assert "PASS" not in page.title()
