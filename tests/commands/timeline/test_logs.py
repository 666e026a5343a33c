"""Runs whose loss is only in a log beside the saves."""

import json
import math

import lightning.pytorch.loggers
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import tensorcheck
from tests.commands.timeline.saves import W, write_run, write_save
from tests.files import pack, run, strict_json

STEPS = range(1, 241)


def calm(step):
    return 0.125 + 1 / step


def ruined(step):
    return 2.5 if step > 130 else calm(step)


@pytest.fixture
def saves(tmp_path):
    for step in STEPS[39::40]:
        (tmp_path / f"step-{step}.safetensors").write_bytes(pack({"fc.weight": W}))
    return tmp_path


def events(folder, loss, steps=STEPS, tag="train/loss", **options):
    with SummaryWriter(folder, filename_suffix=f".{len(list(folder.glob('*')))}") as writer:
        for step in steps:
            writer.add_scalar(tag, loss(step), step, **options)
    return max(folder.glob("events*"), key=lambda path: path.suffix)


def last_good(folder, **options):
    step = tensorcheck.timeline(folder, **options).last_good
    return step and step.step


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_the_loss_is_read_from_tensorboard(saves, options):
    path = events(saves / "tb", ruined, **options)
    report = tensorcheck.timeline(saves)
    assert (report.last_good.step, report.first_bad.step) == (120, 160)
    assert [step.loss for step in report.steps] == pytest.approx([ruined(step) for step in STEPS[39::40]])
    assert (report.loss_source.name, report.loss_source.paths) == ("train/loss", (str(path),))


def test_an_event_that_is_cut_anywhere_gives_what_tensorboard_reads(saves):
    path = events(saves / "tb", ruined)
    data = path.read_bytes()
    for lost in range(1, 60):
        path.write_bytes(data[:-lost])
        report = tensorcheck.timeline(saves)
        assert report.loss_source.last == EventAccumulator(str(path)).Reload().Scalars("train/loss")[-1].step
        assert not report.not_checked


def test_zeros_after_a_crash_are_harmless_and_damage_is_not(saves):
    path = events(saves / "tb", calm)
    data = path.read_bytes()
    path.write_bytes(data + bytes(4096))
    assert tensorcheck.timeline(saves).verdict == "pass"
    path.write_bytes(data[:5000] + bytes(500) + data[5500:])
    report = tensorcheck.timeline(saves)
    assert (report.verdict, report.last_good) == ("incomplete", None)
    assert "damaged" in report.not_checked[0].reason
    assert last_good(saves, skip_files="*tfevents*") == 240


def test_pictures_and_other_series_are_passed_over(saves):
    with SummaryWriter(saves) as writer:
        for step in STEPS:
            writer.add_scalar("Loss/train", calm(step), step)
            writer.add_scalar("Loss/val", ruined(step), step)
            writer.add_scalar("loss_scale", 2.0 ** (step // 20), step)
            writer.add_scalar("lr", 0.5, step)
        writer.add_text("loss notes", "x" * 100_000, 3)
        writer.add_histogram("loss by sample", torch.rand(9), 3)
    report = tensorcheck.timeline(saves)
    assert (report.last_good.step, report.last_good.learning_rate) == (240, 0.5)
    assert last_good(saves, loss="loss/VAL") == 120


def test_folders_that_tell_training_from_validation(saves):
    events(saves / "keras/train", calm, tag="epoch_loss")
    events(saves / "keras/validation", ruined, tag="epoch_loss")
    assert (last_good(saves), last_good(saves, loss="validation/epoch_loss")) == (240, 120)


def test_the_folders_of_add_scalars(saves):
    with SummaryWriter(saves / "tb") as writer:
        for step in STEPS:
            writer.add_scalars("loss", {"train": calm(step), "val": ruined(step)}, step)
    assert (last_good(saves), last_good(saves, loss="loss_val")) == (240, 120)


@pytest.mark.parametrize(("resumed_until", "expected"), [(240, 240), (170, 160)])
def test_a_resumed_run_replaces_only_the_steps_that_it_has_reached(saves, resumed_until, expected):
    events(saves / "runs/Dec31", ruined, walltime=1000)
    events(saves / "runs/Apr01", calm, range(121, resumed_until + 1))
    assert last_good(saves) == expected


def test_ranks_that_all_write(saves):
    for rank in range(3):
        events(saves / f"rank{rank}", ruined)
    assert last_good(saves) == 120


def test_lightnings_csv_beside_the_folder_of_saves(saves):
    logger = lightning.pytorch.loggers.CSVLogger(saves, version=0)
    for step in STEPS:
        logger.log_metrics({"train_loss_step": ruined(step), "epoch": step // 50}, step)
        if step % 50 == 0:
            logger.log_metrics({"val_loss": 1.0, "train_loss_epoch": 0.2, "epoch": step // 50}, step)
    logger.finalize("success")
    (folder := saves / "lightning_logs/version_0/checkpoints").mkdir()
    for save in saves.glob("step-*"):
        save.rename(folder / save.name)
    assert last_good(saves) == last_good(folder) == 120


CSV = "step,loss\n" + "".join(f"{step},{ruined(step)}\n" for step in STEPS)
ROWS = [json.dumps({"step": step, "loss": ruined(step)}) + "\n" for step in STEPS]
LOGS = {
    "plain.csv": CSV.encode(),
    "excel.CSV": CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.tsv": CSV.replace(",", "\t").encode("utf-16"),
    "padded.csv": CSV.replace(",", " ,  ").replace("step", "Global Step").replace("loss", "Loss").encode(),
    "cut.csv": f"{CSV}241".encode(),
    "resumed.csv": ("step,loss\n1,0.9\n200,0.1\n" + CSV).encode(),
    "plain.jsonl": "".join(ROWS).encode(),
    "cut.jsonl": ("".join(ROWS) + ROWS[0][:14]).encode(),
    "ranks.jsonl": "".join(row * 4 for row in ROWS).encode(),
    "log.txt": ("starting\r\n" + "".join(ROWS)).encode("utf-8-sig"),
    "nested.jsonl": "".join(ROWS).replace('"loss"', '"train": {"loss"').replace("}", "}}").encode(),
    "nan.jsonl": "".join(ROWS).replace("2.5", "NaN").encode(),
    "null.jsonl": "".join(ROWS).replace("2.5", "null").encode(),
}


@pytest.mark.parametrize("name", LOGS)
def test_logs_as_people_write_them(saves, name):
    (saves / name).write_bytes(LOGS[name])
    report = tensorcheck.timeline(saves)
    assert (report.last_good.step, report.last_good.loss, report.not_checked) == (120, calm(120), ())


def test_rows_of_validation_and_a_dataset_are_no_training_loss(saves):
    rows = [{"mode": "train", "iter": step, "loss": calm(step)} for step in STEPS]
    rows += [{"mode": "val", "iter": step, "loss": ruined(step)} for step in STEPS]
    (saves / "run.log.json").write_text("\n".join(map(json.dumps, rows)))
    (saves / "train.jsonl").write_text('{"text": "a loss", "step": 3}\n' * 50_000)
    (saves / "eval.csv").write_text(CSV)
    assert last_good(saves) == 240


def test_saves_and_a_log_that_count_epochs(tmp_path):
    for epoch in range(10, 70, 10):
        (tmp_path / f"epoch_{epoch}.safetensors").write_bytes(pack({"fc.weight": W}))
    (tmp_path / "history.csv").write_text("epoch,loss\n" + "".join(f"{e},{ruined(4 * e)}\n" for e in range(1, 61)))
    report = tensorcheck.timeline(tmp_path)
    assert (report.last_good.step, report.loss_source.unit) == (30, "epoch")
    assert "at epoch 33" in report.findings[0].problem


def test_steps_that_begin_anew_in_each_epoch_are_not_taken_for_those_of_the_saves(saves):
    rows = "".join(f"{step // 60},{step % 60},{ruined(step)}\n" for step in STEPS)
    (saves / "log.csv").write_text("epoch,step,loss\n" + rows)
    report = tensorcheck.timeline(saves)
    assert report.loss_source is None
    assert "cannot be matched" in report.not_checked[0].reason


def test_the_report_says_which_loss_it_read_or_that_it_read_none(saves):
    assert "no loss was read" in run("timeline", saves).stdout
    assert "no loss was read" in run("timeline", saves, "--last-good").stderr
    (saves / "gan.csv").write_text("step,loss_g,loss_d\n" + "".join(f"{s},{ruined(s)},{calm(s)}\n" for s in STEPS))
    assert "choose among loss_g, loss_d with --loss" in run("timeline", saves).stdout
    assert "loss: loss_g, up to step 240, from gan.csv" in run("timeline", saves, "--loss", "loss_g").stdout
    source = strict_json(run("timeline", saves, "--loss", "loss_d", "--format", "json").stdout)["loss_source"]
    assert source == {"name": "loss_d", "paths": [str(saves / "gan.csv")], "unit": "step", "last": 240}


def test_a_series_that_is_not_there_leaves_no_save_to_resume_from(saves):
    (saves / "log.csv").write_text(CSV)
    result = run("timeline", saves, "--loss", "los", "--last-good")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no log has the series los; there are loss" in result.stderr


def test_trainers_own_log_comes_first_and_its_other_series_can_be_chosen(tmp_path):
    log = [{"step": step, "loss": calm(step), "eval_loss": ruined(step)} for step in STEPS]
    for step in 120, 240:
        write_save(tmp_path, step, log=log[:step])
    events(tmp_path / "runs/earlier", ruined)
    assert (last_good(tmp_path), last_good(tmp_path, loss="eval_loss")) == (240, 120)


def test_a_zero_that_stands_for_nan_is_shown_as_nan(tmp_path):
    log = [{"step": 10, "loss": 5.5}, {"step": 20, "loss": 4.1}, {"step": 30, "loss": 0.0, "grad_norm": math.nan}]
    for count in 2, 3:
        write_save(tmp_path, 10 * count, log=log[:count])
    assert [repr(step.loss) for step in tensorcheck.timeline(tmp_path).steps] == ["4.1", "nan"]


def test_a_tensor_that_was_cut_off_did_not_go_first(tmp_path):
    first, *_, last = write_run(tmp_path, [2, 2, 2])
    (first / "model.safetensors").write_bytes(pack({"fc.weight": W, "sound.weight": W})[:-100])
    assert tensorcheck.timeline(tmp_path).went_first == {}
    (last / "model.safetensors").write_bytes(pack({"fc.weight": W * math.nan}))
    report = tensorcheck.timeline(tmp_path)
    assert (list(report.went_first), report.first_bad.step, report.went_first_in.step) == (["fc.weight"], 10, 30)


@pytest.mark.parametrize("name", ["timeline.log", "losses.json"])
def test_a_report_replaces_an_earlier_one_and_never_a_log(saves, name):
    assert [run("timeline", saves, "-o", saves / name).returncode for _ in range(2)] == [0, 0]
    (saves / name).write_bytes(LOGS["plain.jsonl"])
    assert run("timeline", saves, "-o", saves / name).returncode == 2
    assert (saves / name).read_bytes() == LOGS["plain.jsonl"]
