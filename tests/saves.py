"""Helpers for the tests of files that real libraries write."""

import random

import numpy as np
from safetensors.numpy import load_file

import tensorcheck
from tests.files import READ, planted, run_json, weights
from tests.oracle import assert_statistics

ABOUT_VALUES = ["nan", "inf", "huge-value", "zero-hole", "constant-matrix", "empty-tensor"]


def as_numpy(tensor):
    """Gives a torch tensor's values in the same dtype, which NumPy may know only from ml_dtypes."""
    import torch

    name, dense = str(tensor.dtype).removeprefix("torch."), tensor.detach().resolve_conj().contiguous()
    kind = next(kind for kind in READ.values() if np.dtype(kind).name == name)
    return dense.clone().flatten().view(torch.uint8).numpy().view(kind).reshape(tensor.shape)


def flattened(value, name=""):
    """Gives the arrays in nested containers, by their keys joined with dots."""
    import torch

    if isinstance(value, torch.Tensor | np.ndarray):
        return {name: value if isinstance(value, np.ndarray) else as_numpy(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {k: v for key, item in items for k, v in flattened(item, f"{name}.{key}" if name else str(key)).items()}


def tensors_of(report):
    return {tensor.name: tensor for file in report.files for tensor in file.tensors}


def assert_holds(report, arrays):
    """The report has these tensors and no others, with their statistics."""
    found = tensors_of(report)
    assert found.keys() == arrays.keys()
    for name, x in arrays.items():
        assert np.dtype(READ[found[name].dtype]) == x.dtype, name
        assert_statistics(found[name], x)


def rules_of(target, **options):
    return [(finding.severity, finding.rule) for finding in tensorcheck.scan(target, **options).findings]


def flip(path, place, bit=1):
    data = bytearray(path.read_bytes())
    data[place] ^= bit
    path.write_bytes(data)


def damaged(whole, count):
    """Gives copies of some bytes, each with one random fault."""
    chance = random.Random(0)
    for _ in range(count):
        data, place = bytearray(whole), chance.randrange(len(whole))
        match chance.randrange(5):
            case 0:
                del data[place : place + chance.choice([1, 9, 99999])]
            case 1:
                data[place : place + 4] = chance.choice([bytes(4), b"\xff" * 4, chance.randbytes(4)])
            case 2:
                data[place] = chance.randrange(256)
            case _:
                data[place] ^= 1 << chance.randrange(8)
        yield bytes(data)


def lengthened(whole, count):
    """Gives copies of some bytes, each with a few random ones inserted."""
    chance = random.Random(0)
    for _ in range(count):
        place = chance.randrange(len(whole))
        yield whole[:place] + chance.randbytes(chance.choice([1, 2, 8, 32])) + whole[place:]


def large_values():
    """Gives values for several tasks, with a NaN and a huge value in each half of both axes."""
    x = planted(planted(weights((2600, 1800)).round(1), (1500, 3), np.nan), (7, 1700), np.nan)
    x[9, 1799], x[2000, 0] = 1e7, -1e7
    return x


def assert_commands_agree(path, twin, out, device):
    """`path` holds `large_values` as `w`, and so does the safetensors file `twin`."""

    def reports(command, *arguments, status=1):
        return (run_json(command, file, *arguments, "--device", device, status=status) for file in (path, twin))

    def places(report):
        return [(finding["rule"], finding["index"], finding["message"]) for finding in report["findings"]]

    ours, theirs = reports("scan", "--cast", "fp16")
    assert places(ours) == places(theirs)
    assert [index for rule, index, _ in places(ours) if rule in ("nan", "huge-value")] == [[7, 1700], [9, 1799]]
    ours, theirs = reports("show", "w")
    assert (ours["histogram"], ours["map"]) == (theirs["histogram"], theirs["map"])
    ours, theirs = reports("norm", "--axis", 0)
    assert ours["tensors"][0]["norm"] == theirs["tensors"][0]["norm"]
    ours, theirs = reports("kl", twin, "--tensor", "w")
    assert (ours["total"], ours["total"]["rows"]) == (theirs["total"], 2600)
    ours, theirs = reports("diff", twin, status=0)
    assert ours["tensors"] == theirs["tensors"]
    run_json("unscale", path, out, "--scale", 4, "--device", device, status=1)
    np.testing.assert_array_equal(load_file(out)["w"], large_values() / 4)
