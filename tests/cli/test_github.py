"""Annotations and SARIF keep within what GitHub takes."""

import re
from collections import Counter

import numpy as np
import pytest
from sarif_pydantic import Sarif

from tensorcheck.reports import sarif
from tests.files import pack, run, save, strict_json, weights
from tests.servers import Web

NAN, DEAD = np.float32([1, np.nan]), np.zeros((2, 2), np.float32)


def annotations(*arguments, **options):
    return re.findall(r"^::(\w+) (.*?)::(.*)", run("scan", *arguments, "--format", "github", **options).stdout, re.M)


def sarif_run(*arguments, **options):
    text = run("scan", *arguments, "--format", "sarif", **options).stdout
    Sarif.model_validate_json(text)
    return strict_json(text)["runs"][0]


@pytest.mark.parametrize(("count", "last"), [(10, "9: 1 NaN"), (11, "2 more errors; see")])
def test_ten_annotations_of_a_level_are_shown(path, count, last):
    lines = annotations(save(path, {f"{i}": NAN for i in range(count)}))
    assert (len(lines), lines[-1][2].startswith(last)) == (10, True)


def test_no_rule_or_level_crowds_out_another(path):
    tensors = {f"{i}": NAN for i in range(30)} | {f"w{i}": DEAD for i in range(30)} | {"last": np.float32([np.inf])}
    lines = annotations(save(path, tensors), *(path.with_name(f"absent-{i}") for i in range(30)))
    assert Counter(level for level, _, _ in lines) == {"error": 10, "warning": 10}
    assert [properties.split()[-1] for _, properties, _ in lines[:3]] == ["everything", "nan", "inf"]
    assert [message.partition(";")[0] for _, _, message in lines[9::10]] == ["52 more errors", "21 more warnings"]


def test_a_url_is_in_the_message_and_is_no_location():
    with Web() as web:
        web.files["m.safetensors"], url = pack({"w": NAN}), f"{web.url}/m.safetensors"
        ((_, properties, message),), (result,) = annotations(url), sarif_run(url)["results"]
        web.shutdown()
    assert (properties, message.startswith(f"{url}: w: 1 NaN")) == ("title=tensorcheck nan", True)
    uri = f"http/127.0.0.1%3A{web.server_port}/m.safetensors"
    assert result["locations"][0]["physicalLocation"] == {"artifactLocation": {"uri": uri}}
    assert result["message"]["text"] == message


def test_fingerprints_tell_findings_apart_and_outlast_new_values_and_a_new_checkout(tmp_path):
    def fingerprints(top, tensors):
        for name in ("a", "b"):
            save(top / name / "model.safetensors", tensors)
        return [
            result["partialFingerprints"]["primaryLocationLineHash"] for result in sarif_run(top, cwd=top)["results"]
        ]

    both = np.float32([np.nan, np.inf])
    before = fingerprints(tmp_path / "1", {"x": both, "y": NAN})
    after = fingerprints(tmp_path / "2", {"new": NAN, "fine": weights(3), "x": both[::-1], "y": NAN.repeat(2)})
    assert (len(set(before)), len(set(after)), set(before) < set(after)) == (6, 8, True)


def test_sarif_keeps_the_worst_results_and_says_so(path, monkeypatch):
    monkeypatch.setattr(sarif, "MAX_RESULTS", 3)
    job = sarif_run(save(path, {f"w{i}": DEAD for i in range(4)} | {"last": NAN}))
    assert [result["level"] for result in job["results"]] == ["error", "warning", "warning"]
    (notice,) = job["invocations"][0]["toolExecutionNotifications"]
    assert notice["message"]["text"].startswith("only the worst 3 of 5 findings")
