"""A mask is known by its values, and no name turns damage in learned values into a silent pass."""

import random
import re
import zipfile

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.paths import slashed
from tensorcheck.rules import roles
from tests.files import NUMPY, pack, planted, run, save, weights

INF, LOWEST = np.inf, np.finfo(np.float32).min
LEARNED = weights((64, 64)) * np.float32(0.02)


def causal(fill, kept=0, dtype="F32"):
    return np.where(np.tri(64, dtype=bool), kept, fill).astype(NUMPY[dtype])


def found_in(target, **options):
    return [f"{f.severity} {f.rule}" for f in tensorcheck.scan(target, **options).findings]


@pytest.mark.parametrize("name", ["attn_bias", "w", "h.0.bias", "decoder.to_mask"])
@pytest.mark.parametrize(
    ("mask", "rule"),
    [
        (causal(-INF), "inf"),
        (causal(-INF, kept=1, dtype="BF16"), "inf"),
        (causal(LOWEST), "huge-value"),
        (causal(LOWEST, kept=1, dtype="F64"), "huge-value"),
        (causal(-65504, dtype="F16"), "saturated"),
    ],
)
def test_a_mask_of_any_name_leaves_a_note(path, device, name, mask, rule):
    assert found_in(save(path, {name: mask}), device=device) == [f"note {rule}"]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("decoder.to_mask", planted(LEARNED, (3, 3), -INF), "error inf"),
        ("decoder.to_mask", planted(LEARNED, (3, 3), LOWEST), "error huge-value"),
        ("mask", planted(causal(-INF, kept=1), (9, 2), 0.999), "error inf"),
        ("mask", planted(causal(LOWEST, kept=1), (9, 2), 0.5), "error huge-value"),
        ("mask", planted(causal(LOWEST), (9, 2), -0.5), "error huge-value"),
        ("mask", causal(-1e9), "note huge-value"),
        ("w", causal(-1e9), "warning huge-value"),
        ("mask", causal(0), "warning constant-matrix"),
        ("mask", causal(1, kept=1), "note constant-matrix"),
        ("w", causal(1, kept=1), "warning constant-matrix"),
        ("mask", causal(-INF, kept=-INF), "error inf"),
        ("logit_gain", np.float32(-INF), "error inf"),
        ("max_val", causal(-INF, kept=-INF), "error inf"),
        ("fc.weight", causal(-INF), "error inf"),
        ("fc.bias", causal(-INF)[9], "error inf"),
        ("norm.scale", causal(-INF, kept=1)[9], "error inf"),
        ("state.0.exp_avg", causal(-INF), "error inf"),
        ("time.step", planted(LEARNED, (3, 3), 1e35), "error huge-value"),
        ("best.weight", np.float32([INF]), "error inf"),
        ("rope_freqs.weight", np.float32([1, 1e30]), "note huge-value"),
        ("rope_freqs.weight", np.float32([1, -INF]), "error inf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_a_mask_and_what_is_not(name, values, expected):
    assert found_in({name: np.asarray(values)}) == [expected]


@pytest.mark.parametrize(
    ("name", "values", "is_mask"),
    [("attn_bias", causal(-INF), True), ("w", causal(-INF), True), ("to_mask", planted(LEARNED, (3, 3), -INF), False)],
    ids=["attn_bias", "w", "to_mask"],
)
def test_the_other_commands_agree(path, tmp_path, name, values, is_mask):
    tensors = {name: values, "fc.weight": LEARNED}
    save(path, tensors)
    assert [f.rule for f in tensorcheck.diff(path, path).findings] == ([] if is_mask else ["shared-inf"])
    assert tensorcheck.kl(path, path, input="histogram").passed == is_mask
    assert tensorcheck.Guard(tensors).check().bad == ([] if is_mask else [name])
    spoiled = save(tmp_path / "spoiled.safetensors", tensors | {name: planted(values, (9, 2), INF)})
    assert run("repair", spoiled, out := tmp_path / "out.safetensors", "--fill", "zero").returncode == 0
    mended = planted(values, (9, 2), 0)
    assert out.read_bytes() == pack(tensors | {name: mended if is_mask else np.nan_to_num(mended, neginf=0)})


@pytest.mark.parametrize("mask", [causal(-INF), causal(LOWEST)], ids=["inf", "lowest"])
def test_norms_leave_out_a_mask_and_keep_a_weight_that_is_named_like_one(mask):
    before, after = ({"w": mask.copy(), "to_mask": LEARNED * factor} for factor in (1, 50))
    assert tensorcheck.Guard(before).check().norm == pytest.approx(np.linalg.norm(LEARNED))
    assert tensorcheck.diff(before, after).rel_l2 == pytest.approx(49)
    findings = tensorcheck.timeline({1: before, 2: after}).findings
    assert [(f.rule, f.tensor) for f in findings if f.severity != "note"] == [("blow-up", "to_mask")]


def test_a_guard_looks_again_at_what_only_its_values_excuse():
    guard = tensorcheck.Guard({"scores": (scores := causal(-INF))})
    assert guard.check().finite
    scores[9, 2] = 0.3
    assert guard.check().bad == ["scores"]


def test_no_gradient_is_a_mask():
    parameter = torch.nn.Parameter(torch.zeros(64, 64))
    parameter.grad = torch.from_numpy(causal(-INF))
    assert tensorcheck.Guard.gradients({"to_mask": parameter}).check().bad == ["to_mask"]


def words_of_the_roles():
    """Gives every word in the module's patterns and lists, so that a new one is tried too."""
    texts = [getattr(value, "pattern", value) for name, value in vars(roles).items() if name.lstrip("_").isupper()]
    text = re.sub(r"\\+[a-zA-Z]", " ", repr([text for text in texts if isinstance(text, str | tuple)]))
    return sorted({*re.findall(r"[A-Za-z][A-Za-z_0-9]*", text), "history", "logs", "log", "metrics", "grad_norm", "0"})


def draw_names(count, seed):
    """Each word ends a name at least once over the seeds 0 to 2."""
    draw, words = random.Random(seed), words_of_the_roles()
    ends = [*words[seed::3], *(draw.choice(words) for _ in range(count))]
    for end in ends:
        text = "".join(chr(draw.choice([draw.randrange(33, 127), draw.randrange(161, 0x2FF)])) for _ in range(5))
        parts = [draw.choice([text, draw.choice(words), draw.choice(words)]) for _ in range(draw.randrange(3))]
        yield "".join(part + draw.choice("._/") for part in parts) + draw.choice([end, end, end, text])


def with_bytes(x, start, byte):
    damaged = x.copy()
    damaged.reshape(-1).view(np.uint8)[start : start + 70_000] = byte
    return damaged


def save_npz(path, tensors):
    """`np.savez` refuses the names of its own parameters."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, x in tensors.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, x)


MATRIX = weights((100, 300)) * np.float32(0.02)
# The rules of which one must fail, or be there at all if a name may excuse it with a note.
DAMAGE = {
    "NaN": (planted(MATRIX, (5, 5), np.nan), "error nan"),
    "+Inf": (planted(MATRIX, (5, 5), INF), "error inf"),
    "-Inf": (planted(MATRIX, (5, 5), -INF), "error inf"),
    "all -Inf": (np.full_like(MATRIX, -INF), "error inf"),
    "the lowest float": (planted(MATRIX, (5, 5), LOWEST), "(error|warning) huge-value"),
    "a hole": (with_bytes(MATRIX, 5000, 0), "error zero-hole"),
    "a filled hole": (with_bytes(MATRIX, 5000, 0xAA), "error filled-hole"),
    "a hole in codes": (with_bytes(weights((400, 300), "U8"), 5000, 0), "zero-hole"),
    "wiped": (np.zeros_like(MATRIX), "constant-matrix|noop-adapter"),
    "wiped codes": (np.zeros((400, 300), np.uint8), "zero-hole|missing-sibling"),
    "NaN in a vector": (planted(MATRIX[0], 5, np.nan), "nan"),
    "-Inf in a vector": (planted(MATRIX[0], 5, -INF), "inf"),
    "a lone Inf": (np.array(INF, np.float32), "inf"),
}
WRITERS = {
    "safetensors": save,
    "pt": lambda path, tensors: torch.save({name: torch.from_numpy(x) for name, x in tensors.items()}, path),
    "npz": save_npz,
}


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate(WRITERS)))
@pytest.mark.parametrize("kind", DAMAGE)
def test_no_name_hides_damage(tmp_path, seed, suffix, kind):
    """Sound tensors lie between the damaged ones, so that no finding can speak for two."""
    (values, expected), path = DAMAGE[kind], tmp_path / f"model.{suffix}"
    names, tensors = list(dict.fromkeys(draw_names(100, seed))), {}
    for number, name in enumerate(names):
        tensors |= {name: values.copy(), f"sound-{number}": weights(4, "U8") | 1}
    WRITERS[suffix](path, tensors)
    findings = tensorcheck.scan(path).findings
    told = {f.tensor for f in findings if re.search(expected, f"{f.severity} {f.rule}")}
    stored = map(slashed, names) if suffix == "npz" else names  # as Python's zipfile writes them
    assert [name for name in stored if name not in told] == []


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate(WRITERS)))
def test_no_name_hides_a_cut(tmp_path, seed, suffix):
    path = tmp_path / f"model.{suffix}"
    for name in draw_names(0, seed):
        WRITERS[suffix](path, {name: LEARNED})
        path.write_bytes(path.read_bytes()[:10_000])
        assert "error truncated" in found_in(path), name
