import re
import shlex
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.files import run, run_json
from tests.ops.oracle import logits_kl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SESSION = re.compile(r"^```console\n\$ tensorcheck (.*)", re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    monkeypatch.chdir(tmp_path)
    assert "assert " in code
    exec(compile(code, str(page), "exec"), {})
    for command in SESSION.findall(page.read_text()):
        done = run(*shlex.split(command))
        assert done.returncode == 0, done.stdout + done.stderr
    if page.name == "walkthrough.md":
        reference, other = (load_file(f"{label}.safetensors") for label in ("f32", "bf16"))
        exact = logits_kl(reference["logits"], other["logits"])[reference["mask"] == 1]
        total = run_json("kl", "f32.safetensors", "bf16.safetensors", "--mask", "mask")["total"]
        assert [total["mean"], total["max"]] == pytest.approx([exact.mean(), exact.max()], rel=1e-4)
        assert total["mean"] > 1e-5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w/.-]+\.(?:md|png|json))", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
