"""The maps and plots of the HTML reports, in a real browser."""

import json
import math
import os

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.files import planted, save, save_shards, weights
from tests.gguf_files import quantised, write_gguf
from tests.pages import LAYERS, W, column, figure, first_cells, marked, table, tips


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_every_fault_is_on_the_map(view, tmp_path):
    healthy = {f"{side}.layers.{i}.part{k}": W for side in ("encoder", "decoder") for i in range(3) for k in range(70)}
    faults = {"encoder.layers.1.part69": -math.inf, "decoder.layers.2.part68": math.nan, "head.weight": math.inf}
    damaged = {name: planted(W, (0, 0), value) for name, value in faults.items()}
    shards = save_shards(tmp_path / "model", [healthy | damaged | {"decoder.layers.0.part67": W * 0}, {"lost": W}])
    shards[1].unlink()
    page = view("scan", "model", status=1)
    assert marked(page, "wild") == set(faults)
    assert marked(page, "error") == {*faults, "missing-shard"}
    assert marked(page, "warning") == marked(page, "zero") == {"decoder.layers.0.part67"}
    assert page.locator(".legend li").all_text_contents()[1:] == ["all zero", "NaN or Inf", "error", "warning"]


def test_a_cell_lies_under_its_layer_and_beside_its_kind_and_a_tap_names_it(view, path):
    page = view("scan", save(path, LAYERS), status=0)
    cell = page.locator('.stack i[title^="layers.10.up.weight"]')
    assert centre(cell)[0] == pytest.approx(centre(page.locator(".ticks").get_by_text("10"))[0], abs=1)
    assert centre(cell)[1] == pytest.approx(centre(page.locator(".stack span", has_text="up.weight"))[1], abs=1)
    cell.click()
    expect(page.locator("#tip")).to_have_text(f"layers.10.up.weight: {np.sqrt(np.mean((11.0 * W) ** 2)):.4g}")
    shades = [page.locator(f'i[title^="layers.{i}.up"]').get_attribute("class") for i in range(12)]
    assert (shades == sorted(shades), shades[0], shades[-1]) == (True, "h0", "h9")


def test_diff_tells_unchanged_from_changed_and_speaks_in_percent(view, tmp_path):
    a = save(tmp_path / "a.safetensors", LAYERS | {"old": W, "embed": W})
    moved = {"layers.3.up.weight": W * 5, "embed": W * 1.01}
    b = save(tmp_path / "b.safetensors", LAYERS | moved)
    page = view("diff", a, b, "--max-rel-l2", 0.1, status=1)
    assert page.title() == "FAIL: a.safetensors and b.safetensors - tensorcheck diff"
    assert marked(page, "zero") == set(LAYERS) - set(moved)
    assert marked(page, "error") == {"layers.3.up.weight", "old"}
    legend = [entry.split() for entry in figure(page, "Drift").locator(".legend li").all_text_contents()]
    assert legend[:2] == [["relative", "L2", "(log", "scale):", "1%", "25%"], ["unchanged"]]
    assert column(table(page, "Pairs"), "rel L2")[:3] == ["25%", "1%", "0%"]
    assert first_cells(table(page, "Not compared")) == ["old"]


def test_diff_marks_what_is_damaged_on_both_sides(view, path):
    damage = {"layers.1.up.weight": planted(W, (0, 0), math.nan), "layers.5.up.weight": planted(W, (0, 0), math.inf)}
    page = view("diff", save(path, LAYERS | damage), path, status=0)
    assert marked(page, "warning") == set(first_cells(table(page, "Pairs"))[:2]) == set(damage)


def test_a_merge_is_marked_only_where_it_is_wrong(view, tmp_path):
    names, a, b = ("layers.0.up", "layers.1.up"), weights((2, 32)) / 10, weights((32, 2)) / 10
    halves = {f"base_model.model.{name}.lora_{half}.weight": x for name in names for half, x in (("A", a), ("B", b))}
    save(tmp_path / "adapter/adapter_model.safetensors", halves)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    rounded = np.nextafter(W + b @ a, np.float32(1))
    sides = (
        save(tmp_path / "a.safetensors", LAYERS),
        save(tmp_path / "b.safetensors", LAYERS | {"layers.0.up.weight": rounded}),
    )
    page = view("diff", *sides, "--adapter", "adapter", status=1)
    assert marked(page, "error") == set(first_cells(table(page, "Pairs").locator("tr.error"))) == {"layers.1.up.weight"}


def test_the_map_of_a_quantised_model_has_each_weights_error(view, tmp_path):
    plain = {f"blk.{i}.ffn_up.weight": weights((8, 64), seed=i) for i in range(2)}
    codes = {name: quantised(x, kind) for (name, x), kind in zip(plain.items(), ("Q8_0", "Q4_0"), strict=True)}
    write_gguf(tmp_path / "a.gguf", plain)
    write_gguf(tmp_path / "b.gguf", codes)
    page = view("diff", "a.gguf", "b.gguf", status=1)
    cells = figure(page, "Quantisation error").locator(".stack i[title]")
    fine, coarse = (float(tip.split()[1].rstrip("%")) for tip in tips(cells))
    assert (0.3 < fine < 0.8, 6 < coarse < 12) == (True, True)  # a step of 1/127 or 1/8 of the largest, over sqrt(12)
    assert first_cells(table(page, "By layer")) == ["blk.0", "blk.1"]


def test_kl_plots_every_row(view, tmp_path):
    for seed in (0, 1):
        np.save(tmp_path / f"{seed}.npy", weights((500, 8), seed=seed))
    page = view("kl", "0.npy", "1.npy", status=0)
    assert sum(int(tip.split()[-1]) for tip in tips(page.locator("rect"))) == 500
    expect(page.locator("svg")).to_contain_text("KL in nats (log scale)")
    assert len(first_cells(table(page, "Worst rows"))) == 10
    expect(page.locator("dl")).to_contain_text("top-1 agreement")


def test_the_timeline_names_a_lone_culprit_and_plots_the_loss(view, tmp_path):
    log = []
    for step, scale, loss in (30, 1, 3.0), (200, 1, 2.0), (1000, 9, 2.5):
        save(tmp_path / f"run/checkpoint-{step}/model.safetensors", {"fc.weight": W * scale, "other.weight": W})
        log.append({"step": step, "loss": loss})
        state = {"global_step": step, "log_history": log}
        (tmp_path / f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    page = view("timeline", "run", status=1)
    source = "loss, up to step 1,000, from checkpoint-1000/trainer_state.json"
    assert page.locator("dd").all_inner_texts() == ["run/checkpoint-200", "run/checkpoint-1000", source, "fc.weight"]
    expect(figure(page, "What went first").locator(".legend")).to_contain_text("fc.weight")
    assert first_cells(table(page, "Checkpoints")) == ["checkpoint-30", "checkpoint-200", "checkpoint-1000"]
    loss = figure(page, "Loss")
    assert tips(loss.locator("circle")) == ["checkpoint-30: 3", "checkpoint-200: 2", "checkpoint-1000: 2.5"]
    for point, tick in (0, "3"), (1, "2"):
        beside = centre(loss.locator("text.tick").get_by_text(tick, exact=True))
        assert centre(loss.locator("circle").nth(point))[1] == pytest.approx(beside[1], abs=3)


def test_the_timeline_has_every_save_and_marks_cut_and_final_ones(view, tmp_path):
    names = [f"epoch={epoch}-step={step}.safetensors" for epoch in range(2) for step in (100, 200)]
    for name in names:
        save(tmp_path / "run" / name, {"fc.weight": W})
    os.truncate(tmp_path / "run" / names[1], 20)
    save(tmp_path / "run/final.safetensors", {"fc.weight": W * math.nan})
    norms = figure(view("timeline", "run", status=1), "Norm of the weights")
    points = norms.locator("circle")
    assert [tip.split(": ")[0] for tip in tips(points)] == [*names, "final.safetensors"]
    across, down = zip(*map(centre, points.all()), strict=True)
    assert list(across) == sorted(set(across))
    assert [tip.split(": ")[0] for tip in tips(norms.locator(".flag.error"))] == [names[1], "final.safetensors"]
    for point, lane in (1, "no value"), (4, "NaN/Inf"):
        assert down[point] == pytest.approx(centre(norms.locator("text.tick", has_text=lane))[1], abs=3)


def test_show_draws_one_tensors_values_and_damage(view, path):
    page = view("show", save(path, {"fc": planted(W, (slice(4, 6), 9), math.nan)}), "fc", status=1)
    assert sum(int(tip.split()[-1]) for tip in tips(page.locator("rect"))) == W.size - 2
    assert tips(page.locator(".stack i.nan")) == ["NaN, from row 4, column 9"]
    assert first_cells(table(page, "Bad values")) == ["[4, 9]", "[5, 9]"]
    assert page.locator("dd").last.inner_text() == "NaN"


def test_the_colours_of_a_fine_tune_are_scaled_to_its_matrices(view, tmp_path):
    a = {f"layers.{i}.{part}": x for i in range(12) for part, x in (("weight", W), ("bias", W[0]), ("gate", W[1] * 0))}
    b = {f"layers.{i}.weight": W * (1.01 + i / 1000) for i in range(12)}
    b |= {f"layers.{i}.{part}": W[0] * (1 + 4.0 ** (3 - i)) for i in range(12) for part in ("bias", "gate")}
    page = view("diff", save(tmp_path / "a.safetensors", a), save(tmp_path / "b.safetensors", b), status=1)
    assert (
        len(set(page.locator('.stack i[title*=".weight"]').evaluate_all("cells => cells.map(c => c.className)"))) >= 8
    )
    assert marked(page, "blank") == {f"layers.{i}.gate" for i in range(12)}
    assert "NaN or Inf" not in page.locator(".legend").inner_text()
    assert first_cells(table(page, "By layer")) == [f"layers.{i}" for i in range(12)]


def test_a_long_divergence_is_one_band_beside_the_last_good_save(view, tmp_path):
    for step in range(200):
        save(tmp_path / f"run/step-{step}.safetensors", {"fc": W * (math.nan if step >= 80 else 1)})
    flags = figure(view("timeline", "run", status=1), "Norm of the weights").locator(".flag")
    assert [tip.split(": ")[0] for tip in tips(flags)] == [
        "step-80.safetensors to step-199.safetensors",
        "step-79.safetensors",
    ]
    bad, good = (sign.bounding_box() for sign in flags.locator("text").all())
    assert good["x"] + good["width"] <= bad["x"] + 1


def test_the_map_of_a_tensor_numbers_its_columns(view, path):
    page = view("show", save(path, {"x": planted(weights((64, 640)), (3, 5), math.nan)}), "x", status=1)
    assert [label for label in page.locator(".damage .ticks b").all_text_contents() if label] == [
        "0",
        "160",
        "320",
        "480",
    ]
