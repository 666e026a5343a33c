"""Saves in which each rank writes a file of its own."""

import argparse

import pytest
import torch

import tensorcheck
from tests.files import alarms, save, weights

STATE = {"fc.weight": torch.from_numpy(weights((4, 4)))}
LAYOUTS = {
    "DeepSpeed": ("global_step2/zero_pp_rank_{}_mp_rank_00_model_states.pt", {"module": STATE, "dp_world_size": 3}),
    "Megatron": (
        "iter_0000010/mp_rank_0{}/model_optim_rng.pt",
        {"model": STATE, "args": argparse.Namespace(tensor_model_parallel_size=3)},
    ),
    "verl": ("actor/model_world_size_3_rank_{}.pt", STATE),
    "nanotron": ("model/fc/model_weight_pp-rank-0-of-1_tp-rank-{}-of-3.safetensors", None),
}


def save_ranks(folder, pattern, state):
    paths = [folder / pattern.format(rank) for rank in range(3)]
    for path in paths:
        save(path, {"fc.weight": weights((4, 4))})
        if state:
            torch.save(state, path)
    return paths


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lost", range(3))
def test_ranks_share_names_and_a_lost_one_is_found(tmp_path, layout, lost):
    paths = save_ranks(tmp_path, *LAYOUTS[layout])
    assert alarms(tmp_path) == []
    paths.pop(lost).unlink()
    (finding,) = (finding for finding in tensorcheck.scan(tmp_path).findings if finding.severity == "error")
    assert (finding.rule, "lacks 1 other rank" in finding.problem) == ("missing-shard", True)
    assert alarms(paths[0]) == []


def test_the_index_that_vllm_copies_beside_its_ranks(tmp_path):
    save_ranks(tmp_path, "model-rank-{}-part-0.safetensors", None)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-00001-of-00002.safetensors"}}')
    assert alarms(tmp_path) == []


def test_a_ranks_empty_piece_is_no_alarm(tmp_path):
    save_ranks(tmp_path, LAYOUTS["DeepSpeed"][0], {"module": {"fc.weight": torch.empty(0)} | {"b": torch.ones(1)}})
    assert alarms(tmp_path) == []
