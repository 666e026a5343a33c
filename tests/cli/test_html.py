"""The HTML reports, in a real browser."""

import math
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.files import planted, run, save, weights

W = weights((32, 32)) * 0.02
LAYERS = {f"layers.{i}.{part}.weight": W * (i + 1) for i in range(12) for part in ("up", "down")}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def view(browser, tmp_path):
    """Opens a command's report, which may raise no error and ask for no other file."""
    page, report, trouble = browser.new_page(offline=True), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url == report.as_uri() or trouble.append(request))

    def open_report(*arguments, status):
        done = run(*arguments, "-o", report, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        page.goto(report.as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


def table(page, title):
    return page.locator("section.table", has=page.get_by_role("heading", name=title, exact=True))


def first_cells(section):
    return section.locator("td:first-child").all_inner_texts()


def test_scan_shows_the_fault_first_and_its_table_sorts_and_filters(view, path):
    save(path, LAYERS | {"layers.7.up.weight": planted(W, (3, 5), math.nan)})
    page = view("scan", path, status=1)
    expect(page.locator("h1 b")).to_have_text("fail")
    expect(page.locator(".finding.error")).to_contain_text("layers.7.up.weight 1 NaN, at [3, 5]")
    expect(page.locator("svg circle")).to_have_count(23)
    expect(page.locator("svg path.bad")).to_have_count(1)
    tensors = table(page, "Tensors")
    assert first_cells(tensors)[0] == "layers.7.up.weight"
    tensors.get_by_label("Filter").fill("DOWN")
    tensors.get_by_role("button", name="tensor").click()
    assert first_cells(tensors) == [f"layers.{i}.down.weight" for i in range(12)]
    tensors.get_by_role("button", name="l2").click()
    assert first_cells(tensors) == [f"layers.{i}.down.weight" for i in reversed(range(12))]
    expect(tensors.locator("output")).to_have_text("12 of 24")


def test_a_table_of_100000_tensors_draws_only_what_is_in_view(view, path):
    save(path, {f"layers.{i // 100}.experts.{i % 100}.bias": np.float32([i / 1e4]) for i in range(100_000)})
    page = view("scan", path, status=0)
    tensors = table(page, "Tensors")
    tensors.get_by_role("button", name="max").click()
    assert first_cells(tensors)[0] == "layers.999.experts.99.bias"
    tensors.locator(".view").evaluate("view => view.scrollTo(0, view.scrollHeight)")
    tensors.locator(".view").scroll_into_view_if_needed()
    expect(tensors.locator("td:first-child").last).to_have_text("layers.0.experts.0.bias")
    expect(tensors.locator("td:first-child").last).to_be_in_viewport()
    assert page.locator("*").count() < 2000


def test_names_stay_text(view, tmp_path):
    name = "</script></title><img src=x onerror=alert(1)><!--.0.\"'&amp;"
    for step, x in enumerate((W, W * math.nan)):
        save(tmp_path / f"<i>run/checkpoint-{step}/model.safetensors", {name: x, name + "2": x})
    sides = "<i>run/checkpoint-0", "<i>run/checkpoint-1"
    for command in (["scan", sides[1]], ["timeline", "<i>run"], ["diff", *sides], ["kl", *sides]):
        page = view(*command, status=1)
        assert name in page.locator("body").inner_text()
        assert page.locator("img, i").count() == 0


def test_diff(view, tmp_path):
    a = save(tmp_path / "a.safetensors", LAYERS | {"old": W})
    b = save(tmp_path / "b.safetensors", LAYERS | {"layers.3.up.weight": W * 5})
    page = view("diff", a, b, status=1)
    expect(page.get_by_role("img", name="Drift by layer")).to_be_visible()
    expect(table(page, "Pairs").locator("tr.bad")).to_contain_text(["25%"])
    assert first_cells(table(page, "Not compared")) == ["old"]


@pytest.mark.parametrize("name", ["embed.weight", "layers.0.bias"])
def test_the_plot_of_drift_has_whatever_moved(view, tmp_path, name):
    same = {f"layers.0.{part}": W for part in "abcdefghijkl"}
    sides = (save(tmp_path / f"{scale}.safetensors", same | {name: W[0] * scale}) for scale in (1, 5))
    assert f"{name}: 4" in view("diff", *sides, status=1).locator("circle title").all_text_contents()


def test_kl_plots_every_row(view, tmp_path):
    for seed in (0, 1):
        np.save(tmp_path / f"{seed}.npy", weights((500, 8), seed=seed))
    page = view("kl", "0.npy", "1.npy", status=0)
    assert sum(int(tip.split()[-1]) for tip in page.locator("rect title").all_text_contents()) == 500
    assert len(first_cells(table(page, "Worst rows"))) == 10
    expect(page.locator("dl")).to_contain_text("top-1 agreement")


def test_timeline(view, tmp_path):
    for step, scale in ((200, 1), (1000, 9), (30, 1)):
        save(tmp_path / f"run/checkpoint-{step}/model.safetensors", {"fc.weight": W * scale})
    page = view("timeline", "run", status=1)
    assert page.locator("dd").all_inner_texts() == ["run/checkpoint-200", "run/checkpoint-1000"]
    assert first_cells(table(page, "Checkpoints")) == ["checkpoint-30", "checkpoint-200", "checkpoint-1000"]
    expect(page.get_by_role("img", name="Norm by step").locator("circle.bad")).to_have_count(1)


@pytest.mark.parametrize("command", ["scan absent", "timeline absent", "diff absent absent", "kl absent absent"])
def test_an_incomplete_job_says_why(view, command):
    expect(view(*command.split(), status=2).locator("header")).to_contain_text("absent: no such file")
