"""Has two ranks save one state in each way that `torch.distributed.checkpoint` has: python -m ... FOLDER"""

import sys

import torch
from torch.distributed import checkpoint, device_mesh, tensor
from torch.distributed.checkpoint.filesystem import SerializationFormat

from tests.files import weights
from tests.saves import large_values

RANKS = 2


def state():
    """Gives each tensor with the axis along which it is cut, or None if every rank has all of it."""
    table = weights((401, 64), seed=1)
    table[198:204] = 0
    return {
        "lm_head.weight": (table, 0),
        "columns.weight": (weights((30, 21), seed=2), 1),
        "one_row.weight": (weights((1, 9), seed=3), 0),  # of which the second rank has nothing
        "norm.weight": (weights(17, seed=4), None),
        **{f"layers.{i}.weight": (weights((40, 10), seed=5 + i), 0) for i in range(3)},
    }


def spread(arrays, mesh):
    def placed(x, axis):
        return tensor.distribute_tensor(x, mesh, [tensor.Replicate() if axis is None else tensor.Shard(axis)])

    return {name: placed(torch.from_numpy(x), axis) for name, (x, axis) in arrays.items()}


def save_as_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = device_mesh.init_device_mesh("cpu", (RANKS,))
    model = spread(state(), mesh)
    writers = {
        "native": checkpoint.FileSystemWriter(f"{folder}/native"),
        "inner": checkpoint.FileSystemWriter(f"{folder}/inner", serialization_format=SerializationFormat.SAFETENSORS),
        "pieces": checkpoint.HuggingFaceStorageWriter(f"{folder}/pieces", save_distributed=True),
    }
    for writer in writers.values():
        checkpoint.save(model, storage_writer=writer)
    checkpoint.save(model, checkpoint_id=f"{folder}/by_rank", use_collectives=False)
    checkpoint.save({"model": model, "step": 7, "extra": {"list": [torch.ones(2)]}}, checkpoint_id=f"{folder}/nested")
    for axis in 0, 1:
        checkpoint.save(spread({"w": (large_values(), axis)}, mesh), checkpoint_id=f"{folder}/large{axis}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(save_as_rank, (sys.argv[1],), RANKS, start_method="fork")
