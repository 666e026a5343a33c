"""Has a format's own library write a benchmark's input: python saves.py KIND FOLDER

KIND is `pt`, `distributed`, `external`, `inline` or `pdparams`.
"""

import math
import os
import pickle
import sys

import numpy as np
from checkpoints import shapes

RANKS = 2


def arrays(most_bytes: float = math.inf) -> dict[str, np.ndarray]:
    """Gives 4 GB of F16 weights, or as many of them as fit."""
    values = (np.random.default_rng(0).standard_normal(4096**2, np.float32) * 0.02).astype(np.float16)
    found, size = {}, 0
    for name, shape in shapes("F16", 2).items():
        if (size := size + 2 * math.prod(shape)) <= most_bytes:
            found[name] = np.resize(values, shape)
    return found


def write_pt() -> None:
    import torch

    torch.save({name: torch.from_numpy(x).bfloat16() for name, x in arrays().items()}, "model.pt")


def write_rank(rank: int) -> None:
    import torch
    from torch.distributed import checkpoint, device_mesh, tensor

    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}.store", rank=rank, world_size=RANKS)
    mesh, state = device_mesh.init_device_mesh("cpu", (RANKS,)), {}
    for name, x in arrays().items():
        state[name] = tensor.DTensor.from_local(
            torch.from_numpy(x).chunk(RANKS)[rank].bfloat16(), mesh, [tensor.Shard(0)]
        )
    checkpoint.save(state, checkpoint_id=".")
    torch.distributed.destroy_process_group()


def write_distributed() -> None:
    import torch

    torch.multiprocessing.spawn(write_rank, nprocs=RANKS)


def write_onnx(is_external: bool) -> None:
    import onnx

    model = onnx.helper.make_model(onnx.helper.make_graph([], "weights", [], []))
    for name, x in arrays(math.inf if is_external else 2.1e9).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    onnx.save(model, "model.onnx", save_as_external_data=is_external, location="model.onnx_data")


def write_pdparams() -> None:
    """`paddle.save` does just this with the arrays of a state dict."""
    with open("model.pdparams", "wb") as file:
        pickle.dump(arrays(), file, protocol=4)


WRITERS = {
    "pt": write_pt,
    "distributed": write_distributed,
    "external": lambda: write_onnx(is_external=True),
    "inline": lambda: write_onnx(is_external=False),
    "pdparams": write_pdparams,
}

if __name__ == "__main__":
    os.chdir(sys.argv[2])
    WRITERS[sys.argv[1]]()
    os.sync()
