"""The HTML reports on a phone and on a laptop, in light and dark."""

import math

import pytest
from playwright.sync_api import expect

from tests.files import planted, save, weights
from tests.pages import W, table

LONG = "model.vision_tower.vision_model.encoder.layers.{}.self_attention.query_key_value.weight"

# Each text that is shown, with its height on the screen, its colour, and the colour behind it.
TEXTS = """() => [...document.querySelectorAll("body *")]
  .filter((e) => e.checkVisibility() && [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()))
  .map((e) => {
    const style = getComputedStyle(e), isDrawn = e instanceof SVGElement, box = e.getBoundingClientRect();
    let behind = e;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const scale = isDrawn ? Math.hypot(e.getScreenCTM().a, e.getScreenCTM().b) : 1;
    return {
      text: e.textContent, size: parseFloat(style.fontSize) * scale, ink: isDrawn ? style.fill : style.color,
      paper: getComputedStyle(behind).backgroundColor,
      fits: !!e.closest(".view") || (box.left >= 0 && box.right <= innerWidth),
    };
  })"""


def contrast(*colours):
    """As WCAG 2 defines it."""

    def luminance(colour):
        channels = (int(channel) / 255 for channel in colour.removeprefix("rgb(").removesuffix(")").split(","))
        linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.fixture
def saves(tmp_path):
    tensors = {LONG.format(i): W for i in range(80)}
    damage = {LONG.format(79): planted(W, (1, 1), math.nan), LONG.format(3): W * 0, "head": weights((2, 3, 4, 5))}
    for step, changes in (100_000, {}), (200_000, damage):
        save(tmp_path / f"run/checkpoint-{step}/model.safetensors", tensors | changes)
    return {"good": "run/checkpoint-100000", "bad": "run/checkpoint-200000"}


@pytest.mark.parametrize(
    "command",
    ["scan run", "diff {good} {bad}", "kl {good} {bad} --input histogram", "timeline run", "show {bad} *.79.*"],
)
def test_all_text_is_legible_and_on_the_screen(view, saves, command):
    page = view(*command.format(**saves).split(), status=1)
    for width, scheme in (375, "light"), (1280, "dark"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        texts = page.evaluate(TEXTS)
        assert len(texts) > 20
        assert [t for t in texts if t["size"] < 11.9 or not t["fits"] or contrast(t["ink"], t["paper"]) < 4.5] == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [375, 1280])
def test_a_name_is_whole_and_stays_beside_its_numbers(view, saves, width):
    page = view("scan", "run", status=1)
    page.set_viewport_size({"width": width, "height": 800})
    tensors = table(page, "Tensors")
    tensors.evaluate("section => section.scrollIntoView()")
    if width == 1280:
        expect(tensors.get_by_role("button", name="l2")).to_be_in_viewport(ratio=1)
    tensors.locator(".view").evaluate("view => view.scrollTo(view.scrollWidth, 0)")
    expect(tensors.get_by_role("button", name="l1")).to_be_in_viewport(ratio=1)
    frame = tensors.locator("td div").first
    expect(frame).to_be_in_viewport(ratio=1)
    shown, whole = frame.bounding_box(), frame.locator("bdo").bounding_box()
    assert whole["width"] <= shown["width"]
    assert whole["height"] <= shown["height"]


def test_a_fault_among_80_layers_can_be_seen_on_a_phone(view, saves):
    page = view("scan", saves["bad"], status=1)
    page.set_viewport_size({"width": 375, "height": 800})
    cell = page.locator(".stack i.error")
    assert cell.bounding_box()["x"] < 368
    assert cell.evaluate("cell => parseFloat(getComputedStyle(cell, '::after').width)") >= 12
    assert page.title() == "FAIL: run/checkpoint-200000 - tensorcheck scan"
